"""`gru` and `gru_cell`. The first resets after the recurrent product and the second before, as in ND4J."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact
from rnnstream.engine.cells import Cell, GruCell
from rnnstream.layers.recurrent import GRU
from rnnstream.models.backprop import Frames, advance, record, unwind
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

    def _parts(self, dtype: np.dtype[Any]) -> tuple[tuple[Any, Any], tuple[Any, Any], tuple[Any, Any]]:
        """The input weights, recurrent weights and biases, each as the gates' and the candidate's."""
        ru, units = gate_matrix("ru_weight", self.ru_weight, dtype, 2)
        if len(ru) <= units:
            raise ValueError(f"ru_weight must have shape (inputs + units, 2 * units), got {ru.shape}.")
        c = as_exact("c_weight", self.c_weight, dtype, (len(ru), units))
        biases = vector("ru_bias", self.ru_bias, dtype, (2 * units,)), vector("c_bias", self.c_bias, dtype, (units,))
        return (ru[:-units], c[:-units]), (ru[-units:], c[-units:]), biases

    def _cell(self, dtype: np.dtype[Any], backward: bool = False) -> Cell:
        return GruCell(*self._parts(dtype), "plain", backward, reset_after=False)

    def to_layer(self, dtype: Any = "float32") -> GRU:
        """The layer whose steps are `gru_cell`."""
        w_x, w_h, biases = self._parts(FLOAT64)
        bias = [np.zeros(w.shape[1]) if b is None else b for w, b in zip(w_h, biases, strict=True)]
        return GRU(np.hstack(w_x), np.hstack(w_h), np.hstack(bias), reset_after=False, dtype=dtype)


def gru_cell(x: Any, h_last: Any, weights: GRUWeights) -> GRUCellOutputs:
    """One step on `x` of shape (batch, inputs)."""
    x = read_x(x, "NS")
    step = check_type("weights", weights, GRUWeights)._steps.get(x.dtype)
    step = step or weights._single_step(x.dtype, x.dtype, lambda: weights._cell(x.dtype))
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
    inputs, units, frames = cell.input_size, cell.units, Frames(1, len(x), x.dtype)
    x, shape = as_exact("x", x, x.dtype, (len(x), inputs))[None], (len(x), units)
    incoming = {"dl_dr": dl_dr, "dl_du": dl_du, "dl_dc": dl_dc, "dl_dh": dl_dh}
    *dgates, dy = (state_copy(name, value, x.dtype, shape)[None] for name, value in incoming.items())
    tape = record(cell, frames, x, as_exact("h_last", h_last, x.dtype, shape).copy()).tape
    dh = np.zeros(shape, x.dtype)
    dx, d = unwind("gru", weights._cell(x.dtype, True), {}, frames, x, tape, dy, dh, np.concatenate(dgates, axis=2))
    dw, split = d["w"], 2 * units
    return GRUCellGradients(dx[0], dh, dw[:, :split], dw[:, split:], d["bias"][:split], d["bias"][split:])


def _read_gru(
    x: Any, state_name: str, h: Any, wx: Any, wh: Any, biases: Any
) -> tuple[Array, Array, tuple[Any, Any, Any], Frames]:
    x = read_x(x, "TNS")
    (steps, rows, inputs), dtype = x.shape, x.dtype
    wh, units = gate_matrix("wh", wh, dtype, 3)
    weights = (
        as_exact("wx", wx, dtype, (inputs, 3 * units)),
        as_exact("wh", wh, dtype, (units, 3 * units)),
        vector("biases", biases, dtype, (3 * units,)),
    )
    return x, as_exact(state_name, h, dtype, (rows, units)).copy(), weights, Frames(steps, rows, dtype)


def gru(x: Any, h_last: Any, wx: Any, wh: Any, biases: Any) -> Array:
    """Return the state after each step of `x`, which is (steps, batch, inputs). The columns are r, u, c."""
    x, state, weights, frames = _read_gru(x, "h_last", h_last, wx, wh, biases)
    return advance(GruCell(*weights, frames.form), frames, x, state)[0]


def gru_bp(x: Any, h_i: Any, wx: Any, wh: Any, biases: Any, dl_dh: Any) -> GRUGradients:
    """The gradients of `gru`, whose `h_last` is `h_i` here."""
    x, state, weights, frames = _read_gru(x, "h_i", h_i, wx, wh, biases)
    dy = as_exact("dl_dh", dl_dh, x.dtype, (len(x), *state.shape))
    tape, dh = record(GruCell(*weights, frames.form), frames, x, state).tape, np.zeros_like(state)
    dx, d = unwind("gru", GruCell(*weights, frames.form, True), {}, frames, x, tape, dy, dh)
    return GRUGradients(dx, dh, d["w_x"], d["w_h"], d["bias"])
