"""`sru`, whose sequences have time last, and `sru_cell`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact
from rnnstream.graph.cells import Sru
from rnnstream.layers.recurrent import SRU
from rnnstream.models.lone_cell import LoneCell
from rnnstream.models.recording import Frames
from rnnstream.ops.arguments import CellWeights, as_frames, check_type, in_layout, read_x, vector


class SRUOutputs(NamedTuple):
    h: Array
    c: Array


class SRUGradients(NamedTuple):
    dl_dx: Array
    dl_dw: Array
    dl_db: Array
    dl_dc_i: Array


@dataclass(frozen=True, eq=False)
class SRUWeights(CellWeights):
    """`weights` is (units, 3 units) in the order z, f, r, or its transpose. `bias` is (2 units,) or (1, 2 units)."""

    weights: Any
    bias: Any

    def _parts(self, dtype: np.dtype[Any]) -> tuple[Array, Array | None]:
        w = as_exact("weights", self.weights, dtype)
        if w.ndim != 2 or not w.size or max(w.shape) != 3 * min(w.shape):
            raise ValueError(f"weights must have shape (units, 3 * units) or (3 * units, units), got {w.shape}.")
        units = min(w.shape)
        return w if len(w) == units else w.T, vector("bias", self.bias, dtype, (2 * units,), (1, 2 * units))

    def _cell(self, dtype: np.dtype[Any], gates: bool = True) -> LoneCell:
        w, bias = self._parts(dtype)
        return LoneCell(
            Sru, {"w_x": w, "bias": np.zeros(2 * len(w), dtype) if bias is None else bias.reshape(-1)}, gates=gates
        )

    def to_layer(self, dtype: Any = "float32") -> SRU:
        w, bias = self._parts(FLOAT64)
        return SRU(w, None if bias is None else bias.reshape(-1), dtype=dtype)


def sru_cell(x: Any, c_last: Any, weights: SRUWeights) -> SRUOutputs:
    """One step on `x` of shape (batch, units)."""
    x = read_x(x, "NS")
    step = check_type("weights", weights, SRUWeights)._steps.get(x.dtype)
    step = step or weights._single_step(x.dtype, x.dtype, weights._cell(x.dtype))
    c, h = step.run(x, ("c_last",), (c_last,))
    return SRUOutputs(h, c)


def _read_sru(
    x: Any, initial_c: Any, weights: SRUWeights, mask: Any, gates: bool
) -> tuple[Array, Array, Array | None, LoneCell, Frames]:
    x = read_x(x, "NST")
    rows, _, steps = x.shape
    frames = Frames(steps)
    cell = check_type("weights", weights, SRUWeights)._cell(x.dtype, gates)
    x = as_frames(as_exact("x", x, x.dtype, (rows, cell.cell.units, steps)), "NST")
    state = as_exact("initial_c", initial_c, x.dtype, (rows, cell.cell.units)).copy()
    if mask is not None:
        mask = as_exact("mask", mask, x.dtype, state.shape)
        x = x * mask
    return x, state, mask, cell, frames


def sru(x: Any, initial_c: Any, weights: SRUWeights, *, mask: Any = None) -> SRUOutputs:
    """Run `x` of shape (batch, units, steps). `mask`, (batch, units), multiplies every frame."""
    x, state, _, cell, frames = _read_sru(x, initial_c, weights, mask, True)
    h, c = cell.advance(frames, x, state)
    return SRUOutputs(in_layout(h, "NST"), in_layout(c, "NST"))


def sru_bp(
    x: Any, initial_c: Any, weights: SRUWeights, c: Any, dl_dc_last: Any, dl_dh: Any, *, mask: Any = None
) -> SRUGradients:
    """The gradients of `sru`, whose output `c` is used as given."""
    x, state, mask, cell, frames = _read_sru(x, initial_c, weights, mask, False)
    units, shape = cell.cell.units, in_layout(x, "NST").shape
    c, dy = (as_frames(as_exact(name, a, x.dtype, shape), "NST") for name, a in (("c", c), ("dl_dh", dl_dh)))
    dc = as_exact("dl_dc_last", dl_dc_last, x.dtype, state.shape).copy()
    _, tape = cell.record(frames, x, state)
    # A row of the tape starts with z, the arguments of f and r, c, and the previous c.
    tape[..., 3 * units : 4 * units], tape[1:, :, 4 * units : 5 * units] = c, c[:-1]
    dx, d = cell.unwind(frames, tape, [dy], dc)
    dw = d["w_x"] if len(weights.weights) == units else d["w_x"].T
    db = d["bias"] if weights.bias is None else d["bias"].reshape(np.shape(weights.bias))
    return SRUGradients(in_layout(dx if mask is None else dx * mask, "NST"), dw, db, dc)
