"""`gru` and `gru_cell`. The first resets after the recurrent product and the second before, as in ND4J."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact
from rnnstream.graph.cells import Gru
from rnnstream.graph.weights import Constant, derive, part_of
from rnnstream.layers.recurrent import GRU
from rnnstream.models.lone_cell import LoneCell
from rnnstream.models.recording import Frames
from rnnstream.ops.arguments import CellWeights, check_type, gate_matrix, read_x, state_copy, vector


class GRUCellOutputs(NamedTuple):
    r: Array
    u: Array
    c: Array
    h: Array


class GRUGradients(NamedTuple):
    dl_dx: Array
    dl_dh_i: Array
    dl_dwx: Array
    dl_dwh: Array
    dl_db: Array


class GRUCellGradients(NamedTuple):
    dl_dx: Array
    dl_dh_last: Array
    dl_dwru: Array
    dl_dwc: Array
    dl_dbru: Array
    dl_dbc: Array


@dataclass(frozen=True, eq=False)
class GRUWeights(CellWeights):
    """`ru_weight` is (inputs + units, 2 units), r then u, and `c_weight` (inputs + units, units). Inputs come first."""

    ru_weight: Any
    c_weight: Any
    ru_bias: Any = None
    c_bias: Any = None

    def _arrays(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        ru, units = gate_matrix("ru_weight", self.ru_weight, dtype, 2)
        if len(ru) <= units:
            raise ValueError(f"ru_weight must have shape (inputs + units, 2 * units), got {ru.shape}.")
        arrays: dict[str, Any] = {"ru": ru, "c": as_exact("c_weight", self.c_weight, dtype, (len(ru), units))}
        for name, size in ("ru_bias", 2 * units), ("c_bias", units):
            bias = getattr(self, name)
            arrays[name] = np.zeros(size, dtype) if bias is None else vector(name, bias, dtype, (size,))
        return arrays

    def _cell(self, dtype: np.dtype[Any]) -> LoneCell:
        return LoneCell(_in_two_parts, self._arrays(dtype), gates=True)

    def to_layer(self, dtype: Any = "float32") -> GRU:
        """The layer whose steps are `gru_cell`."""
        return GRU(**_in_two_parts(**self._arrays(FLOAT64)).weights, reset_after=False, dtype=dtype)


def _in_two_parts(ru: Constant, c: Constant, ru_bias: Constant, c_bias: Constant) -> Gru:
    edges = (0, inputs := c.shape[0] - c.shape[1]), (inputs, c.shape[0])
    w_x, w_h = (derive("concatenate", 1, part_of(ru, 0, *edge), part_of(c, 0, *edge)) for edge in edges)
    return Gru(w_x=w_x, w_h=w_h, bias=derive("concatenate", 0, ru_bias, c_bias), reset_after=False, is_in_two=True)


def gru_cell(x: Any, h_last: Any, weights: GRUWeights) -> GRUCellOutputs:
    """One step on `x` of shape (batch, inputs)."""
    x = read_x(x, "NS")
    step = check_type("weights", weights, GRUWeights)._steps.get(x.dtype)
    step = step or weights._single_step(x.dtype, x.dtype, weights._cell(x.dtype))
    return GRUCellOutputs(*step.run(x, ("h_last",), (h_last,)))


def gru_cell_bp(
    x: Any,
    h_last: Any,
    weights: GRUWeights,
    *,
    dl_dr: Any = None,
    dl_du: Any = None,
    dl_dc: Any = None,
    dl_dh: Any = None,
) -> GRUCellGradients:
    """The gradients of `gru_cell`. Each incoming gradient is independent of the others, and zero by default."""
    x = read_x(x, "NS")
    cell = check_type("weights", weights, GRUWeights)._cell(x.dtype)
    inputs, units, frames = cell.cell.inputs, cell.cell.units, Frames(1)
    x, shape = as_exact("x", x, x.dtype, (len(x), inputs))[None], (len(x), units)
    incoming = {"dl_dr": dl_dr, "dl_du": dl_du, "dl_dc": dl_dc, "dl_dh": dl_dh}
    *dgates, dy = (state_copy(name, value, x.dtype, shape)[None] for name, value in incoming.items())
    _, tape = cell.record(frames, x, as_exact("h_last", h_last, x.dtype, shape).copy())
    dh = np.zeros(shape, x.dtype)
    dx, d = cell.unwind(frames, tape, [dy, np.concatenate(dgates, axis=2)], dh, of_cell=True)
    dw, split = np.concatenate([d["w_x"], d["w_h"]]), 2 * units
    return GRUCellGradients(dx[0], dh, dw[:, :split], dw[:, split:], d["bias"][:split], d["bias"][split:])


def _read_gru(x: Any, state_name: str, h: Any, wx: Any, wh: Any, biases: Any) -> tuple[Array, Array, LoneCell, Frames]:
    x = read_x(x, "TNS")
    (steps, rows, inputs), dtype = x.shape, x.dtype
    wh, units = gate_matrix("wh", wh, dtype, 3)
    weights = {
        "w_x": as_exact("wx", wx, dtype, (inputs, 3 * units)),
        "w_h": as_exact("wh", wh, dtype, (units, 3 * units)),
        "bias": np.zeros(3 * units, dtype) if biases is None else vector("biases", biases, dtype, (3 * units,)),
    }
    return x, as_exact(state_name, h, dtype, (rows, units)).copy(), LoneCell(Gru, weights), Frames(steps)


def gru(x: Any, h_last: Any, wx: Any, wh: Any, biases: Any) -> Array:
    """Return the state after each step of `x`, which is (steps, batch, inputs). The columns are r, u, c."""
    x, state, cell, frames = _read_gru(x, "h_last", h_last, wx, wh, biases)
    return cell.advance(frames, x, state)[0]


def gru_bp(x: Any, h_i: Any, wx: Any, wh: Any, biases: Any, dl_dh: Any) -> GRUGradients:
    """The gradients of `gru`, whose `h_last` is `h_i` here."""
    x, state, cell, frames = _read_gru(x, "h_i", h_i, wx, wh, biases)
    dy = as_exact("dl_dh", dl_dh, x.dtype, (len(x), *state.shape))
    tape, dh = cell.record(frames, x, state)[1], np.zeros_like(state)
    dx, d = cell.unwind(frames, tape, [dy], dh)
    return GRUGradients(dx, dh, d["w_x"], d["w_h"], d["bias"])
