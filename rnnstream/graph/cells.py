"""The cells: their weights, options and state. Matrices are (inputs, gates), with the gates in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from rnnstream.common.arrays import Array, Shape
from rnnstream.engine.core.records import CellKind
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.graph.weights import Constant, Table, derive, part_of

SIGMOID, TANH = Formula("sigmoid"), Formula("tanh")
# Gives a.T @ b, or puts it into a third array.
type Outer = Callable[..., Array]


class Parts(NamedTuple):
    """A cell as the engine takes it."""

    w_x: Constant
    bias: Constant | None = None
    w_x_rest: Constant | None = None  # where the input weights come as two matrices, side by side
    bias_rest: Constant | None = None
    w_h: Constant | None = None
    w_last: Constant | None = None  # a projection, or the candidate's part of w_h
    vector: Constant | None = None  # a bias that no product adds
    peepholes: tuple[Constant | None, ...] = (None, None, None)
    order: tuple[int, ...] = ()  # the block of each gate
    activations: tuple[Formula, ...] = (SIGMOID, TANH, TANH)
    gate_clip: float = 0
    cell_clip: float = 0
    forget_bias: float = 0
    coupled: bool = False
    reset_after: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell(ABC):
    kind: ClassVar[str]
    gates: ClassVar[int]

    w_x: Constant
    bias: Constant | None = None

    @property
    def inputs(self) -> int:
        return int(self.w_x.shape[0])

    @property
    def units(self) -> int:
        return int(self.w_x.shape[-1]) // self.gates

    @property
    def outputs(self) -> int:
        return self.units

    @property
    def state(self) -> dict[str, int]:
        """The size of each part, in the engine's order."""
        return {"y": self.outputs}

    @property
    def state_size(self) -> int:
        return sum(self.state.values())

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The shape that each weight must have, if it is there."""

    @property
    def gates_size(self) -> int:
        """Of the activated gates that ND4J's ops return."""
        return self.units

    @property
    def tape_size(self) -> int:
        """A row is what the backward update needs, the state before the step, 1, and x. It fills whole vectors."""
        return (self.kept_size + self.state_size + self.inputs + 16) // 16 * 16

    @property
    def kept_size(self) -> int:
        return 4 * self.units

    @property
    def dp_size(self) -> int:
        """A row is the gradient of the input product, and then what else the weights' gradients need."""
        return self.gates * self.units

    @abstractmethod
    def parts(self, backward: bool) -> Parts: ...

    @abstractmethod
    def gradients(self, outer: Outer, state: Array, seen: Array, dp: Array) -> dict[str, Array]:
        """By weight. `seen` has what the products saw at each step: the last output if they do, 1, and x."""

    @cached_property
    def _tape_columns(self) -> tuple[slice, slice, dict[str, Any]]:
        start, end = self.kept_size, self.kept_size + self.state_size
        return slice(start, end), slice(end - self.state.get("y", 0), end + 1 + self.inputs), self.weights

    def totals(self, outer: Outer, tape: Array, dp: Array) -> list[tuple[Constant, Array]]:
        state, seen, weights = self._tape_columns
        gradients = self.gradients(outer, tape[:, state], tape[:, seen], dp)
        return [(weight, gradients[name]) for name, weight in weights.items()]

    def record(self, backward: bool = False, takes_products: bool = False) -> list[Any]:
        parts = self.parts(backward)
        fields = [
            CellKind[self.kind.upper()],
            self.units,
            self.gates * self.units if takes_products else self.inputs,
            self.outputs,
            *(parts.order or range(self.gates)),
        ]
        fields += [*parts.activations, *parts[-5:], Table(parts.vector), *map(Table, parts.peepholes)]
        for w, bias in (
            (None, None) if takes_products else (parts.w_x, parts.bias),
            (parts.w_x_rest, parts.bias_rest),
            (parts.w_h, None),
            (parts.w_last, None),
        ):
            fields += [
                Table(derive("transpose", (1, 0), w) if backward and w is not None else w, True),
                Table(None if backward else bias),
            ]
        return fields

    @property
    def weights(self) -> dict[str, Any]:
        return {name: weight for name in self.shapes() if (weight := getattr(self, name)) is not None}

    def with_constants(self, change: Callable[[Constant], Constant]) -> Self:
        changes: dict[str, Any] = {name: change(weight) for name, weight in self.weights.items()}
        return replace(self, **changes)

    def check(self) -> None:
        for name, shape in self.shapes().items():
            if (weight := getattr(self, name)) is not None and (weight.shape != shape or not weight.size):
                raise ValueError(f"its {name} has shape {weight.shape}, where {shape} belongs")


@dataclass(frozen=True, eq=False, kw_only=True)
class FedBack(Cell):
    """A cell whose gates see its last output."""

    w_h: Constant
    activations: tuple[Formula, ...] = (SIGMOID, TANH, TANH)  # of the gates, the candidate, and an LSTM's c
    gate_clip: float = 0.0  # limits the arguments of the first two; 0 is off

    def shapes(self) -> dict[str, Shape]:
        columns = self.gates * self.units
        return {"w_x": (self.inputs, columns), "w_h": (self.outputs, columns), "bias": (columns,)}

    def check(self) -> None:
        super().check()
        if [FUNCTIONS[formula.name].in_cells for formula in self.activations] != [True] * 3:
            raise ValueError(f"a cell cannot have the activations {self.activations}")

    def with_two_biases(self, of_inputs: Constant, of_outputs: Constant) -> Self:
        """As cuDNN has them: one for each product."""
        return replace(self, bias=derive("apply", Formula("add"), of_inputs, of_outputs))

    def parts(self, backward: bool) -> Parts:
        return Parts(self.w_x, self.bias, w_h=self.w_h, activations=self.activations, gate_clip=self.gate_clip)

    def gradients(self, outer: Outer, state: Array, seen: Array, dp: Array) -> dict[str, Array]:
        return self._by_weight(outer(seen, dp[:, : self.w_x.shape[1]]))

    def _by_weight(self, dw: Array) -> dict[str, Array]:
        outputs = self.w_h.shape[0]
        return {"w_h": dw[:outputs], "bias": dw[outputs], "w_x": dw[outputs + 1 :]}


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(FedBack):
    """Gates i, f, g, o. Peepholes i, f, o."""

    kind, gates = "lstm", 4

    peepholes: Constant | None = None
    projection: Constant | None = None
    cell_clip: float = 0.0
    coupled: bool = False  # f = 1 - i
    # For ND4J's ops, which read their weights in place.
    forget_bias: float = 0.0
    order: tuple[int, ...] = (0, 1, 2, 3)  # the block of each gate

    @property
    def outputs(self) -> int:
        return self.units if self.projection is None else int(self.projection.shape[-1])

    @property
    def state(self) -> dict[str, int]:
        return {"c": self.units, "y": self.outputs}

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | {"peepholes": (3 * self.units,), "projection": (self.units, self.outputs)}

    @property
    def gates_size(self) -> int:
        return 6 * self.units

    @property
    def dp_size(self) -> int:
        """After the gates come c, if it has peepholes, and o h and the gradient of y, if it has a projection."""
        return (
            (4 + (self.peepholes is not None)) * self.units
            if self.projection is None
            else 6 * self.units + self.outputs
        )

    def parts(self, backward: bool) -> Parts:
        parts, units = super().parts(backward), self.units
        if self.peepholes is not None:
            parts = parts._replace(
                peepholes=tuple(part_of(self.peepholes, 0, k * units, (k + 1) * units) for k in range(3))
            )
        return parts._replace(
            w_last=self.projection,
            order=self.order,
            cell_clip=self.cell_clip,
            forget_bias=self.forget_bias,
            coupled=self.coupled,
        )

    def gradients(self, outer: Outer, state: Array, seen: Array, dp: Array) -> dict[str, Array]:
        gradients, units = super().gradients(outer, state, seen, dp), self.w_x.shape[1] // 4
        if self.peepholes is not None:
            d_i, d_f, _, d_o, c = (dp[:, k * units : (k + 1) * units] for k in (*self.order, 4))
            pairs = (d_i, state[:, :units]), (d_f, state[:, :units]), (d_o, c)
            gradients["peepholes"] = np.concatenate([np.einsum("fu,fu->u", *pair) for pair in pairs])
        if self.projection is not None:
            gradients["projection"] = outer(dp[:, 5 * units : 6 * units], dp[:, 6 * units :])
        return gradients


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(FedBack):
    """Gates r, u, c."""

    kind, gates = "gru", 3

    candidate_bias: Constant | None = None
    reset_after: bool = True
    is_in_two: bool = False  # ND4J has the candidate's weights apart, and they are read in place

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | {"candidate_bias": (self.units,)}

    def with_two_biases(self, of_inputs: Constant, of_outputs: Constant) -> Self:
        if not self.reset_after:
            return super().with_two_biases(of_inputs, of_outputs)
        # The reset gate scales the candidate's second bias, so that part cannot join the first.
        units = self.units
        gates, candidate = (
            derive("take", (0, part), of_outputs) for part in (range(2 * units), range(2 * units, 3 * units))
        )
        gates = derive("concatenate", 0, gates, np.zeros(units, gates.dtype))
        return replace(super().with_two_biases(of_inputs, gates), candidate_bias=candidate)

    @property
    def gates_size(self) -> int:
        return 3 * self.units

    @property
    def dp_size(self) -> int:
        """After the gates comes the gradient of the candidate's recurrent product or, with the reset first, r y."""
        return 4 * self.units

    def parts(self, backward: bool) -> Parts:
        def halves(w: Constant | None) -> list[Any]:
            edges = (0, 2 * self.units), (2 * self.units, 3 * self.units)
            return [None if w is None else part_of(w, w.ndim - 1, *edge) for edge in edges]

        parts = super().parts(backward)._replace(vector=self.candidate_bias, reset_after=self.reset_after)
        if self.is_in_two:
            (w_x, w_x_rest), (bias, bias_rest) = halves(self.w_x), halves(self.bias)
            parts = parts._replace(w_x=w_x, w_x_rest=w_x_rest, bias=bias, bias_rest=bias_rest)
        if backward or not self.reset_after:
            w_h, w_last = halves(self.w_h)
            parts = parts._replace(w_h=w_h, w_last=w_last)
        return parts

    def gradients(self, outer: Outer, state: Array, seen: Array, dp: Array) -> dict[str, Array]:
        units = self.units
        dw, d_c, extra = (
            np.empty((seen.shape[1], 3 * units), dp.dtype),
            dp[:, 2 * units : 3 * units],
            dp[:, 3 * units :],
        )
        outer(seen, dp[:, : 2 * units], dw[:, : 2 * units])
        if self.reset_after:
            candidate_bias = outer(seen[:, : units + 1], extra, dw[: units + 1, 2 * units :])[units].copy()
        else:
            outer(extra, d_c, dw[:units, 2 * units :])
        bias = outer(seen[:, units:], d_c, dw[units:, 2 * units :])[0]
        return self._by_weight(dw) | {"candidate_bias": candidate_bias if self.reset_after else bias.copy()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Rnn(FedBack):
    kind, gates = "rnn", 1

    @property
    def kept_size(self) -> int:
        return self.units


@dataclass(frozen=True, eq=False, kw_only=True)
class Sru(Cell):
    """Blocks z, f, r. The bias is for the last two."""

    kind, gates = "sru", 3

    @property
    def state(self) -> dict[str, int]:
        return {"c": self.units}

    def shapes(self) -> dict[str, Shape]:
        return {"w_x": (self.units, 3 * self.units), "bias": (2 * self.units,)}

    def parts(self, backward: bool) -> Parts:
        return Parts(self.w_x, vector=self.bias)

    def gradients(self, outer: Outer, state: Array, seen: Array, dp: Array) -> dict[str, Array]:
        dw = outer(seen, dp)
        return {"bias": dw[0, self.units :], "w_x": dw[1:]}


CELLS: dict[str, type[Cell]] = {cell.kind: cell for cell in (Lstm, Gru, Rnn, Sru)}
