"""The cells: their weights, options and state. Matrices are (inputs, gates), with the gates in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from rnnstream.common.arrays import Array, Shape
from rnnstream.engine import cells as engine
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.graph.weights import Constant, derive

SIGMOID, TANH = Formula("sigmoid"), Formula("tanh")
# Gives a constant's array as the engine takes it, and passes None on.
Read: TypeAlias = Callable[[Any], Any]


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

    @abstractmethod
    def build(self, read: Read, form: str, backward: bool = False) -> engine.Cell:
        """`form` is as for `Matrix`."""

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

    def _arguments(self, read: Read, form: str, backward: bool) -> tuple[Array, Array, Array | None, str, bool, Any]:
        coded = tuple(formula.coded for formula in self.activations)
        return read(self.w_x), read(self.w_h), read(self.bias), form, backward, coded


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(FedBack):
    """Gates i, f, g, o. Peepholes i, f, o."""

    kind, gates = "lstm", 4

    peepholes: Constant | None = None
    projection: Constant | None = None
    cell_clip: float = 0.0
    coupled: bool = False  # f = 1 - i

    @property
    def outputs(self) -> int:
        return self.units if self.projection is None else int(self.projection.shape[-1])

    @property
    def state(self) -> dict[str, int]:
        return {"c": self.units, "y": self.outputs}

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | {"peepholes": (3 * self.units,), "projection": (self.units, self.outputs)}

    def build(self, read: Read, form: str, backward: bool = False) -> engine.Cell:
        return engine.LstmCell(
            *self._arguments(read, form, backward),
            peepholes=None if self.peepholes is None else tuple(read(self.peepholes).reshape(3, -1)),
            projection=read(self.projection),
            cell_clip=self.cell_clip,
            gate_clip=self.gate_clip,
            coupled=self.coupled,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(FedBack):
    """Gates r, u, c."""

    kind, gates = "gru", 3

    candidate_bias: Constant | None = None
    reset_after: bool = True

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

    def build(self, read: Read, form: str, backward: bool = False) -> engine.Cell:
        arguments = self._arguments(read, form, backward)
        return engine.GruCell(*arguments, read(self.candidate_bias), self.reset_after, self.gate_clip)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rnn(FedBack):
    kind, gates = "rnn", 1

    def build(self, read: Read, form: str, backward: bool = False) -> engine.Cell:
        return engine.RnnCell(*self._arguments(read, form, backward), self.gate_clip)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sru(Cell):
    """Blocks z, f, r. The bias is for the last two."""

    kind, gates = "sru", 3

    @property
    def state(self) -> dict[str, int]:
        return {"c": self.units}

    def shapes(self) -> dict[str, Shape]:
        return {"w_x": (self.units, 3 * self.units), "bias": (2 * self.units,)}

    def build(self, read: Read, form: str, backward: bool = False) -> engine.Cell:
        return engine.SruCell(read(self.w_x), read(self.bias), form, backward)


CELLS: dict[str, type[Cell]] = {cell.kind: cell for cell in (Lstm, Gru, Rnn, Sru)}
