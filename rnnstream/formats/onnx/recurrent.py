"""ONNX's LSTM, GRU and RNN."""

from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.formats.onnx.call import Call, UnsupportedError
from rnnstream.graph.frame import Formula
from rnnstream.graph.steps import DEFAULT_ACTIVATIONS
from rnnstream.layers.activation import PARAMETERS, as_formula
from rnnstream.tracing.arithmetic import apply, look_up, recur
from rnnstream.tracing.tracer import PLACE, ZERO, Tensor, time_axis_of

# Our gates, as ONNX's blocks.
GATE_BLOCKS = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2], "rnn": [0]}
# Which of our three activations each cell's list names.
ROLES = {"lstm": (0, 1, 2), "gru": (0, 1), "rnn": (1,)}
ACTIVATIONS = {name.replace("_", ""): name for name in PARAMETERS if "softmax" not in name}
ACTIVATIONS["thresholdedrelu"] = "threshold_relu"
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(kind: str, call: Call, directions: int) -> list[list[Formula]]:
    """Each activation that has an alpha or beta takes the next one from that list."""
    names, roles = call.get("activations"), ROLES[kind]
    result = [list(DEFAULT_ACTIVATIONS) for _ in range(directions)]
    if names is None:
        return result
    if len(names) != len(roles) * directions and not (kind == "rnn" and len(names) == 2):
        raise ValueError(f"it names {len(names)} activations")
    supplies = [iter(call.get("activation_alpha", [])), iter(call.get("activation_beta", []))]
    for index, given in enumerate(names[: len(roles) * directions]):
        if (name := ACTIVATIONS.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given}")
        parameters = [next(supply, None) for supply in supplies[: len(PARAMETERS[name])]]
        if None in parameters and name in ("affine", "scaled_tanh", "threshold_relu"):
            raise UnsupportedError(f"{given} lacking its alpha or beta, on whose defaults runtimes disagree")
        result[index // len(roles)][roles[index % len(roles)]] = as_formula(given, name, *parameters)
    return result


def _arrays(kind: str, call: Call, direction: int) -> dict[str, Array]:
    def reordered(array: Array, blocks: list[int]) -> Array:
        parts = np.split(array, len(blocks))
        return np.concatenate([parts[block] for block in blocks]).T

    blocks = GATE_BLOCKS[kind]
    arrays = {name: reordered(call.weights(index)[direction], blocks) for name, index in (("w_x", 1), ("w_h", 2))}
    if call.optional(3) is not None:
        bias, recurrent_bias = (
            reordered(half, blocks).astype(float) for half in np.split(call.weights(3)[direction], 2)
        )
        if kind == "gru" and call.get("linear_before_reset"):
            candidate = recurrent_bias[2 * len(arrays["w_h"]) :]
            arrays["candidate_bias"], candidate[:] = candidate.copy(), 0
        arrays["bias"] = bias + recurrent_bias
    if call.optional(7) is not None:
        arrays["peepholes"] = reordered(call.weights(7)[direction], [0, 2, 1])
    return arrays


def _live(call: Call, x: Array) -> Array | None:
    """The (length, rows) addresses of which steps count, if not all do."""
    lengths, tracer = call.optional(4), call.tracer
    if isinstance(lengths, Tensor) and (time_axis_of(x) == 0 or (lengths.addresses > PLACE).any()):
        raise UnsupportedError("sequence_lens along time_axis (export without it, and pass max_ts_length to run)")
    if lengths is None or (isinstance(lengths, np.ndarray) and (lengths == len(x)).all()):
        return None
    if isinstance(lengths, Tensor):
        # Looking each length up in the list of valid ones makes any other an error at run time.
        lengths = look_up(tracer, np.arange(len(x) + 1), lengths, wraps=False)
        return apply(tracer, "less", np.arange(len(x))[:, None], lengths).addresses
    if lengths.min() < 0 or lengths.max() > len(x):
        raise ValueError(f"its sequence_lens are not from 0 to {len(x)}")
    return tracer.lift(np.arange(len(x))[:, None] < lengths)


def recurrent(kind: str, call: Call) -> list[Tensor]:
    def time_major(addresses: Array) -> Array:
        return addresses.swapaxes(0, 1) if call.get("layout") else addresses

    tracer, x, directions = (
        call.tracer,
        time_major(call.tensor().addresses),
        DIRECTIONS[call.get("direction", "forward")],
    )
    (_, rows, inputs), units, count = x.shape, call.weights(2).shape[-1], len(directions)
    gates = len(GATE_BLOCKS[kind]) * units
    state_shape = (rows, count, units) if call.get("layout") else (count, rows, units)
    shapes = [
        (count, gates, inputs),
        (count, gates, units),
        (count, 2 * gates),
        (rows,),
        state_shape,
        state_shape,
        (count, 3 * units),
    ]
    for index, shape in enumerate(shapes, 1):
        if call.optional(index) is not None and call.arguments[index].shape != shape:
            raise ValueError(f"its input {index} has shape {call.arguments[index].shape}, where {shape} belongs")
    if call.get("hidden_size", units) != units or not call.get("clip", 1) > 0 or not x.size:
        raise ValueError("its hidden_size, clip or input is impossible")
    initial = [
        np.full((count, rows, units), ZERO, np.int64)
        if call.optional(index) is None
        else time_major(call.tensor(index).addresses)
        for index in ((6, 5) if kind == "lstm" else (5,))
    ]
    options: dict[str, Any] = {"cell": kind, "gate_clip": call.get("clip", 0.0)}
    options |= {
        "lstm": {"coupled": bool(call.get("input_forget"))},
        "gru": {"reset_after": bool(call.get("linear_before_reset"))},
    }.get(kind, {})
    live, ys, finals = _live(call, x), [], []
    for k, (backwards, activations) in enumerate(zip(directions, _activations(kind, call, count), strict=True)):
        state = np.concatenate([part[k] for part in initial], axis=1)
        y, final = recur(
            tracer, x, state, live, _arrays(kind, call, k), {**options, "activations": activations}, backwards
        )
        ys.append(y)
        # As in ONNX Runtime, a row of length 0 ends with a state of zeros.
        finals.append(
            final if live is None else apply(tracer, "mul", Tensor(final), Tensor(live[0][:, None])).addresses
        )
    y, parts = np.stack(ys, axis=1), np.split(np.stack(finals), len(initial), axis=2)[::-1]
    return [Tensor(y.transpose(2, 0, 1, 3) if call.get("layout") else y), *(Tensor(time_major(part)) for part in parts)]
