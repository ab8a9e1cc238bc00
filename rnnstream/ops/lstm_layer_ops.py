"""`lstm_layer` and its gradient. As in ND4J, `BWD` reads the last steps, and length 0 gives zeros."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact, as_lengths
from rnnstream.graph.cells import Lstm
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Reverse
from rnnstream.layers.recurrent import LSTM
from rnnstream.models.lone_cell import LoneCell
from rnnstream.models.recording import Frames
from rnnstream.ops.arguments import as_frames, check_type, gate_matrix, in_layout, read_x, vector
from rnnstream.ops.config import LSTMDirectionMode as Mode
from rnnstream.ops.config import LSTMLayerConfig

DEFAULT_CONFIG = LSTMLayerConfig()


class LSTMLayerResult(NamedTuple):
    h: Array | None
    h_last: Array | None
    c_last: Array | None


class LSTMLayerGradients(NamedTuple):
    dl_dx: Array
    dl_dwx: Array
    dl_dwr: Array
    dl_db: Array | None
    dl_dh_i: Array | None
    dl_dc_i: Array | None
    dl_dwp: Array | None


@dataclass(frozen=True, eq=False)
class LSTMLayerWeights:
    """Gates i, f, g, o and peepholes i, f, o. In a BIDIR mode each array has a first axis of 2, forward first."""

    weights: Any
    r_weights: Any
    bias: Any = None
    peephole_weights: Any = None

    def _directions(self, dtype: np.dtype[Any], config: LSTMLayerConfig) -> list[dict[str, Array]]:
        lead = (2,) * (check_type("config", config, LSTMLayerConfig).directions - 1)
        w_x, units = gate_matrix("weights", self.weights, dtype, 4, 2 + len(lead))
        arrays = {
            "w_x": as_exact("weights", w_x, dtype, lead + w_x.shape[-2:]),
            "w_h": as_exact("r_weights", self.r_weights, dtype, (*lead, units, 4 * units)),
            "bias": vector("bias", self.bias, dtype, (*lead, 4 * units)),
            "peepholes": vector("peephole_weights", self.peephole_weights, dtype, (*lead, 3 * units)),
        }
        given = {name: array for name, array in arrays.items() if array is not None}
        return [{name: array[k] for name, array in given.items()} for k in range(2)] if lead else [given]

    def to_layer(self, config: LSTMLayerConfig, dtype: Any = "float32") -> Layer:
        """The layer that `lstm_layer` computes under `config`, less ND4J's two rules for lengths.

        BIDIR_EXTRA_DIM gives the two directions side by side, as BIDIR_CONCAT does.
        """
        directions = self._directions(FLOAT64, config)
        options: dict[str, Any] = dict(zip(("gate_act", "act", "out_act"), config.activations, strict=True))
        options.update(cell_clip=config.cell_clip, dtype=dtype, layout=config.layout)
        layers = [LSTM(**{**options, **arrays}) for arrays in directions]
        if len(layers) == 2:
            return Bidirectional(layers[0], layers[1], "sum" if config.direction_mode is Mode.BIDIR_SUM else "concat")
        return Reverse(layers[0]) if config.direction_mode is Mode.BWD else layers[0]


def _cell(activations: Any, cell_clip: float, **weights: Any) -> Lstm:
    return Lstm(activations=activations, cell_clip=cell_clip, **weights)


class _Call:
    """The checked arguments of either op."""

    def __init__(self, x: Any, weights: Any, config: Any, c_last: Any, y_last: Any, max_ts_length: Any) -> None:
        self.config = check_type("config", config, LSTMLayerConfig)
        self.x = as_frames(read_x(x, config.layout), config.layout)
        (steps, self.rows, inputs), self.dtype = self.x.shape, self.x.dtype
        self.weights = check_type("weights", weights, LSTMLayerWeights)._directions(self.dtype, config)
        wanted, self.units = len(self.weights[0]["w_x"]), len(self.weights[0]["w_h"])
        if inputs != wanted:
            raise ValueError(f"x has {inputs} inputs in layout {config.layout}, but weights take {wanted}.")
        frames = Frames(steps)
        self.empty: Array | slice | None = None if steps else slice(None)
        if max_ts_length is not None:
            lengths = as_lengths(as_exact("max_ts_length", max_ts_length, FLOAT64, (self.rows,)), steps, self.rows)
            self.empty = lengths == 0
            if config.direction_mode is Mode.BWD:
                frames = Frames(steps, mask=np.arange(steps, 0, -1)[:, None] <= lengths)
            else:
                frames = Frames(steps, lengths)
        self.frames, options = frames, (tuple(config.activations), float(config.cell_clip))
        self.cells = [
            LoneCell(_cell, arrays, *options, reverse=k > 0 or config.direction_mode is Mode.BWD)
            for k, arrays in enumerate(self.weights)
        ]
        self.state = self.join("c_last", c_last, "y_last", y_last)

    def join(self, c_name: str, c: Any, y_name: str, y: Any) -> Array:
        """A state or its gradient as (direction, row, c then y). Rows of length 0 get zeros."""
        state = np.zeros((len(self.cells), self.rows, 2 * self.units), self.dtype)
        for name, value, part in zip((c_name, y_name), (c, y), self.split(state), strict=True):
            if value is not None:
                part[...] = as_exact(name, value, self.dtype, part.shape)
        if self.empty is not None:
            state[:, self.empty] = 0
        return state

    def split(self, state: Array) -> tuple[Array, Array]:
        state = state if len(state) == 2 else state[0]
        return state[..., : self.units], state[..., self.units :]

    def sequence(self, given: Any = None) -> tuple[Array, list[Array]]:
        """Return `h`, new or else its given gradient, and each direction's (time, row, unit) share of it."""
        mode, layout, units = self.config.direction_mode, self.config.layout, self.units
        sizes = {"T": len(self.x), "N": self.rows, "S": 2 * units if mode is Mode.BIDIR_CONCAT else units}
        shape = (len(self.x), 2, self.rows, units) if mode is Mode.BIDIR_EXTRA_DIM else tuple(sizes[a] for a in layout)
        h = np.empty(shape, self.dtype) if given is None else as_exact("dl_dh", given, self.dtype, shape)
        if mode is Mode.BIDIR_EXTRA_DIM:
            return h, [h[:, 0], h[:, 1]]
        frames = as_frames(h, layout)
        return h, [frames[..., :units], frames[..., units:]] if mode is Mode.BIDIR_CONCAT else [frames, frames]


def lstm_layer(
    x: Any,
    weights: LSTMLayerWeights,
    config: LSTMLayerConfig = DEFAULT_CONFIG,
    *,
    c_last: Any = None,
    y_last: Any = None,
    max_ts_length: Any = None,
) -> LSTMLayerResult:
    """Run an LSTM in one or both directions. An output whose `ret_` flag is not set is None."""
    call = _Call(x, weights, config, c_last, y_last, max_ts_length)
    h, shares = call.sequence()
    adds = config.direction_mode is Mode.BIDIR_SUM
    for k, cell in enumerate(call.cells):
        (y,) = cell.advance(call.frames, call.x, call.state[k], *([] if k and adds else [shares[k]]))
    if adds:
        shares[0] += y
    c, y = call.split(call.state)
    return LSTMLayerResult(
        h if config.ret_full_sequence else None, y if config.ret_last_h else None, c if config.ret_last_c else None
    )


def lstm_layer_bp(
    x: Any,
    weights: LSTMLayerWeights,
    config: LSTMLayerConfig = DEFAULT_CONFIG,
    *,
    c_last: Any = None,
    y_last: Any = None,
    max_ts_length: Any = None,
    dl_dh: Any = None,
    dl_dh_last: Any = None,
    dl_dc_last: Any = None,
) -> LSTMLayerGradients:
    """The gradients of `lstm_layer`. That of an optional argument is None where the argument was not given."""
    call = _Call(x, weights, config, c_last, y_last, max_ts_length)
    dh, shares = call.sequence(dl_dh)
    if dl_dh is None:
        dh[...] = 0
    dstate = call.join("dl_dc_last", dl_dc_last, "dl_dh_last", dl_dh_last)
    results = []
    for k, cell in enumerate(call.cells):
        _, tape = cell.record(call.frames, call.x, call.state[k])
        results.append(cell.unwind(call.frames, tape, [shares[k]], dstate[k]))
    dx, d = results[0]
    if len(results) == 2:
        dx, d = dx + results[1][0], {name: np.stack([d[name], results[1][1][name]]) for name in d}
    dc, dy = call.split(dstate)
    return LSTMLayerGradients(
        in_layout(dx, config.layout),
        d["w_x"],
        d["w_h"],
        d.get("bias"),
        None if y_last is None else dy,
        None if c_last is None else dc,
        d.get("peepholes"),
    )
