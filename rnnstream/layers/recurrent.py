"""The recurrent layers. Matrices are [in, gates], with the gates in contiguous blocks."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from rnnstream.common.arrays import Shape, as_exact
from rnnstream.graph import cells
from rnnstream.graph.frame import Graph, StateArray
from rnnstream.graph.node import Part
from rnnstream.graph.temporal import Recur
from rnnstream.graph.weights import Constant, derive
from rnnstream.layers.activation import ACROSS_FEATURES, as_formula
from rnnstream.layers.base import Layer, Signal, uniform

ACTIVATION_ROLES = {"gate_act": cells.SIGMOID, "act": cells.TANH, "out_act": cells.TANH}


class Recurrent(Layer):
    _kind: ClassVar[type[cells.Cell]]
    _input_weight: ClassVar[str] = "w_x"
    _needs_time = True

    def __init__(self, w_x: Any, dtype: Any, layout: str, **options: Any) -> None:
        for role in options.keys() & ACTIVATION_ROLES.keys():
            options[role] = as_formula(role, options[role])
            if options[role].name in ACROSS_FEATURES:
                raise ValueError(f"{role} must act on each unit alone, got {options[role].name}.")
        super().__init__(dtype, layout, **options)
        gates, name = self._kind.gates, self._input_weight
        self._input_size, columns = self._keep(name, w_x, ndim=2).shape
        if columns % gates:
            raise ValueError(f"{name} must have shape (inputs, {gates} * units), got {self._arrays[name].shape}.")
        self._output_size = self._units = columns // gates

    @property
    def hidden_size(self) -> int:
        return int(self._units)

    @classmethod
    def random(cls, input_size: int, hidden_size: int, seed: Any = 0, **options: Any) -> Self:
        """Return a layer with weights drawn as PyTorch draws them. `options` go to the constructor."""
        rng, columns = np.random.default_rng(seed), cls._kind.gates * hidden_size
        fed_back = hidden_size if options.get("projection") is None else np.shape(options["projection"])[-1]
        shapes = {"w_x": (input_size, columns), "w_h": (fed_back, columns), "bias": (columns,)}
        if cls._kind is cells.Gru and options.get("reset_after", True):
            shapes["candidate_bias"] = (hidden_size,)
        return cls(**{**{name: uniform(rng, hidden_size, *shape) for name, shape in shapes.items()}, **options})

    def _state_shapes(self) -> dict[str, Shape]:
        return {"y": (self._units,)}

    def _keep_recurrence(self, w_h: Any, bias: Any, initial_state: Mapping[str, Any] | None) -> None:
        columns = self._kind.gates * self._units
        self._keep("w_h", w_h, (self._output_size or 0, columns))
        self._keep_optional("bias", bias, (columns,))
        self._keep_initial_state(initial_state)

    def _keep_initial_state(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            shapes = self._state_shapes()
            if not isinstance(state, Mapping) or state.keys() != shapes.keys():
                raise ValueError(f"initial_state must be a dict with the keys {list(shapes)}.")
            self._options["initial_state"] = {
                name: as_exact(f"initial_state[{name!r}]", state[name], self.dtype, shape).tolist()
                for name, shape in shapes.items()
            }

    def _cell(self, weights: Mapping[str, Constant]) -> cells.Cell:
        """This layer's cell, on arrays or weights of the same names as its own."""
        fields = {name: value for name, value in self._options.items() if name not in ACTIVATION_ROLES}
        fields.pop("initial_state", None)
        if issubclass(self._kind, cells.FedBack):
            fields["activations"] = tuple(self._options.get(*role) for role in ACTIVATION_ROLES.items())
        fields |= {"w_x" if name == self._input_weight else name: weight for name, weight in weights.items()}
        if "peepholes" in fields:
            fields["peepholes"] = derive("reshape", (-1,), fields["peepholes"])
        return self._kind(**fields)

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        cell, initial = (
            self._cell({name: self._weight(name, prefix) for name in self._arrays}),
            self._options.get("initial_state"),
        )
        for name, size in cell.state.items():
            graph.state[prefix + name] = StateArray((size,), initial and np.array(initial[name]))
        node = Recur(cell=cell, x=x.view, live=x.live, repeat=x.repeat and "y" in cell.state, reverse=x.reverse)
        node.state, node.length = tuple(Part(prefix + name) for name in cell.state), x.sequence_length
        node.name = self._label(prefix)
        return x.with_view(graph.add(node))


class LSTM(Recurrent):
    """Long short-term memory, with the gates in the order i, f, g, o. Its state is `c` and `y`.

    Parameters
    ----------
    w_x, w_h, bias : array_like of shape (inputs, 4 units), (outputs, 4 units) and (4 units,)
    peepholes : array_like of shape (3 units,) or (3, units), optional
        For i, f and o. The first two see the old c, and the last the new one.
    projection : array_like of shape (units, outputs), optional
        Applied to y before it is returned and fed back.
    cell_clip : float
        Limits c to [-cell_clip, cell_clip]; 0 is off.
    gate_act, act, out_act : str or Activation
        For the three gates, the candidate g, and c on its way out.
    """

    _kind = cells.Lstm

    def __init__(
        self,
        w_x: Any,
        w_h: Any,
        bias: Any = None,
        *,
        peepholes: Any = None,
        projection: Any = None,
        cell_clip: float = 0,
        gate_act: Any = "sigmoid",
        act: Any = "tanh",
        out_act: Any = "tanh",
        initial_state: Mapping[str, Any] | None = None,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        if not float(cell_clip) >= 0:
            raise ValueError(f"cell_clip must be positive, or 0 for no clipping, got {cell_clip}.")
        super().__init__(w_x, dtype, layout, cell_clip=float(cell_clip), gate_act=gate_act, act=act, out_act=out_act)
        if projection is not None:
            units, self._output_size = self._keep("projection", projection, ndim=2).shape
            if units != self._units:
                raise ValueError(f"projection must have shape ({self._units}, outputs), got {np.shape(projection)}.")
        self._keep_recurrence(w_h, bias, initial_state)
        self._keep_optional("peepholes", peepholes, (3 * self._units,), (3, self._units))

    def _state_shapes(self) -> dict[str, Shape]:
        return {"c": (self._units,), "y": (self._output_size or 0,)}


class GRU(Recurrent):
    """Gated recurrent unit, with the gates in the order r, u, c. Its state is `y`.

    y = u y + (1 - u) c. With `reset_after`, c = act(x w_c + bias_c + r (y w_hc + candidate_bias)),
    as in PyTorch. Without it, c = act(x w_c + bias_c + (r y) w_hc + candidate_bias).
    """

    _kind = cells.Gru

    def __init__(
        self,
        w_x: Any,
        w_h: Any,
        bias: Any = None,
        *,
        candidate_bias: Any = None,
        reset_after: bool = True,
        gate_act: Any = "sigmoid",
        act: Any = "tanh",
        initial_state: Mapping[str, Any] | None = None,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        super().__init__(w_x, dtype, layout, reset_after=bool(reset_after), gate_act=gate_act, act=act)
        self._keep_recurrence(w_h, bias, initial_state)
        self._keep_optional("candidate_bias", candidate_bias, (self._units,))


class RNN(Recurrent):
    """y = act(x w_x + y w_h + bias). Its state is `y`."""

    _kind = cells.Rnn

    def __init__(
        self,
        w_x: Any,
        w_h: Any,
        bias: Any = None,
        *,
        act: Any = "tanh",
        initial_state: Mapping[str, Any] | None = None,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        super().__init__(w_x, dtype, layout, act=act)
        self._keep_recurrence(w_h, bias, initial_state)


class SRU(Recurrent):
    """Simple recurrent unit, as wide as its input. Its state is `c`.

    `w` is (units, 3 units) in the order z, f, r, and `bias` is (2 units,) for f and r.
    c = f c + (1 - f) z, and y = r tanh(c) + (1 - r) x.
    """

    _kind = cells.Sru
    _input_weight = "w"

    def __init__(
        self,
        w: Any,
        bias: Any = None,
        *,
        initial_state: Mapping[str, Any] | None = None,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        super().__init__(w, dtype, layout)
        if self._input_size != self._units:
            raise ValueError(f"w must have shape (units, 3 * units), got {self._arrays['w'].shape}.")
        self._keep_optional("bias", bias, (2 * self._units,))
        self._keep_initial_state(initial_state)

    @classmethod
    def random(cls, input_size: int, hidden_size: int | None = None, seed: Any = 0, **options: Any) -> Self:
        if hidden_size not in (None, input_size):
            raise ValueError(f"An SRU is as wide as its input, got {input_size} inputs and {hidden_size} units.")
        rng, units = np.random.default_rng(seed), input_size
        return cls(uniform(rng, units, units, 3 * units), uniform(rng, units, 2 * units), **options)

    def _state_shapes(self) -> dict[str, Shape]:
        return {"c": (self._units,)}


def layer_of(cell: cells.FedBack, dtype: Any = "float64") -> Recurrent:
    """From a cell on arrays, with no options but its activations and a GRU's `reset_after`."""
    gate_act, act, out_act = cell.activations
    if isinstance(cell, cells.Lstm):
        return LSTM(**cell.weights, gate_act=gate_act, act=act, out_act=out_act, dtype=dtype)
    if isinstance(cell, cells.Gru):
        return GRU(**cell.weights, reset_after=cell.reset_after, gate_act=gate_act, act=act, dtype=dtype)
    return RNN(**cell.weights, act=act, dtype=dtype)
