"""`lstm_cell` and `lstm_block`, whose gates are in the order i, z, f, o and are all returned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact, as_lengths
from rnnstream.graph.cells import Lstm
from rnnstream.graph.weights import Constant, derive
from rnnstream.layers.recurrent import LSTM
from rnnstream.models.lone_cell import LoneCell
from rnnstream.models.recording import Frames
from rnnstream.ops.arguments import (
    CellWeights,
    as_frames,
    check_type,
    gate_matrix,
    in_layout,
    read_x,
    state_copy,
    vector,
)
from rnnstream.ops.config import LSTMConfiguration, RnnDataFormat, as_member

# The blocks that hold the layers' i, f, g and o.
GATE_BLOCKS = (0, 2, 1, 3)
PEEPHOLES = ("input_peephole_weights", "forget_peephole_weights", "output_peephole_weights")
DEFAULT_CONFIGURATION = LSTMConfiguration()


class LSTMCellOutputs(NamedTuple):
    i: Array  # input gate
    c: Array  # cell state
    f: Array  # forget gate
    o: Array  # output gate
    z: Array  # candidate
    h: Array  # tanh(c), which is not the hidden state
    y: Array  # o h, the hidden state


@dataclass(frozen=True, eq=False)
class LSTMLayerOutputs:
    """The seven outputs of `lstm_cell` at every step, in `data_format`. Iterating gives them in this order."""

    i: Array
    c: Array
    f: Array
    o: Array
    z: Array
    h: Array
    y: Array
    data_format: RnnDataFormat
    length: int  # the steps that ran

    @property
    def all_outputs(self) -> LSTMCellOutputs:
        return LSTMCellOutputs(self.i, self.c, self.f, self.o, self.z, self.h, self.y)

    @property
    def output(self) -> Array:
        return self.y

    @property
    def state(self) -> Array:
        return self.c

    @property
    def last_output(self) -> Array:
        """(batch, units): y at the last step that ran, or zeros if none did."""
        return self._last(self.y)

    @property
    def last_state(self) -> Array:
        return self._last(self.c)

    def _last(self, sequence: Array) -> Array:
        frames = as_frames(sequence, self.data_format.name)
        return np.array(frames[self.length - 1]) if self.length else np.zeros(frames.shape[1:], frames.dtype)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.all_outputs)


@dataclass(frozen=True, eq=False)
class LSTMWeights(CellWeights):
    """`weights` is (inputs + units, 4 units), inputs first. Peepholes are (units,), and `bias` may be a row."""

    weights: Any
    input_peephole_weights: Any = None
    forget_peephole_weights: Any = None
    output_peephole_weights: Any = None
    bias: Any = None

    def _parts(self, dtype: np.dtype[Any], config: LSTMConfiguration) -> tuple[Array, Array, Array | None, Any]:
        w, units = gate_matrix("weights", self.weights, dtype, 4)
        if len(w) <= units:
            raise ValueError(f"weights must have shape (inputs + units, 4 * units), got {w.shape}.")
        peepholes = None
        if check_type("config", config, LSTMConfiguration).peep_hole:
            if missing := [name for name in PEEPHOLES if getattr(self, name) is None]:
                raise ValueError(f"peep_hole is set, so the weights need {missing}.")
            peepholes = tuple(vector(name, getattr(self, name), dtype, (units,)) for name in PEEPHOLES)
        return w[:-units], w[-units:], vector("bias", self.bias, dtype, (4 * units,), (1, 4 * units)), peepholes

    def _cell(self, dtype: np.dtype[Any], config: LSTMConfiguration) -> LoneCell:
        w_x, w_h, bias, peepholes = self._parts(dtype, config)
        arrays = {"w_x": w_x, "w_h": w_h, "bias": None if bias is None else bias.reshape(-1)}
        arrays |= dict(zip("ifo", peepholes or (), strict=False))
        return LoneCell(
            _block_cell, arrays, max(float(config.clipping_cell_value), 0), float(config.forget_bias), gates=True
        )

    def to_layer(self, config: LSTMConfiguration, dtype: Any = "float32") -> LSTM:
        """The layer whose steps are `lstm_cell` under `config`."""
        w_x, w_h, bias, peepholes = self._parts(FLOAT64, config)
        units = len(w_h)
        columns = np.arange(4 * units).reshape(4, units)[list(GATE_BLOCKS)].reshape(-1)
        bias = np.zeros(4 * units) if bias is None else bias.reshape(-1)[columns]
        bias[units : 2 * units] += config.forget_bias
        clip, layout = max(config.clipping_cell_value, 0), as_member("", config.data_format, RnnDataFormat).name
        return LSTM(
            w_x[:, columns], w_h[:, columns], bias, peepholes=peepholes, cell_clip=clip, dtype=dtype, layout=layout
        )


def _block_cell(
    clip: float, forget_bias: float, w_x: Constant, w_h: Constant, bias: Any = None, **peepholes: Constant
) -> Lstm:
    joined = derive("concatenate", 0, *peepholes.values()) if peepholes else None
    return Lstm(
        w_x=w_x, w_h=w_h, bias=bias, peepholes=joined, cell_clip=clip, forget_bias=forget_bias, order=GATE_BLOCKS
    )


def lstm_cell(
    x: Any, c_last: Any, y_last: Any, weights: LSTMWeights, config: LSTMConfiguration = DEFAULT_CONFIGURATION
) -> LSTMCellOutputs:
    """One step on `x` of shape (batch, inputs). `(c, y)` feed the next."""
    x = read_x(x, "NS")
    check_type("config", config, LSTMConfiguration)
    key = (x.dtype, bool(config.peep_hole), config.forget_bias, config.clipping_cell_value)
    step = check_type("weights", weights, LSTMWeights)._steps.get(key)
    step = step or weights._single_step(key, x.dtype, weights._cell(x.dtype, config))
    return LSTMCellOutputs(*step.run(x, ("c_last", "y_last"), (c_last, y_last)))


def lstm_block(
    x: Any,
    weights: LSTMWeights,
    config: LSTMConfiguration = DEFAULT_CONFIGURATION,
    *,
    c_last: Any = None,
    y_last: Any = None,
    max_ts_length: Any = None,
) -> LSTMLayerOutputs:
    """Run `lstm_cell` over time. `max_ts_length` is one length for the whole batch; later outputs are zero."""
    data_format = as_member("data_format", check_type("config", config, LSTMConfiguration).data_format, RnnDataFormat)
    x = as_frames(read_x(x, data_format.name), data_format.name)
    (steps, rows, inputs), dtype = x.shape, x.dtype
    frames, length = Frames(steps), steps
    if max_ts_length is not None:
        length = as_lengths(as_exact("max_ts_length", max_ts_length, FLOAT64, (), (1,)), steps, 1).item()
        frames = Frames(steps, np.full(rows, length, np.intp))
    lone = check_type("weights", weights, LSTMWeights)._cell(dtype, config)
    cell = lone.cell
    if inputs != cell.inputs:
        raise ValueError(f"x has {inputs} inputs in layout {data_format.name}, but weights take {cell.inputs}.")
    parts = [
        state_copy(name, part, dtype, (rows, cell.units)) for name, part in (("c_last", c_last), ("y_last", y_last))
    ]
    y, gates = lone.advance(frames, x, np.concatenate(parts, axis=1))
    i, c, f, o, z, h = (
        in_layout(gates[..., k * cell.units : (k + 1) * cell.units], data_format.name) for k in range(6)
    )
    return LSTMLayerOutputs(i, c, f, o, z, h, in_layout(y, data_format.name), data_format, length)
