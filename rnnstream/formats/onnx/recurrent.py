"""ONNX's LSTM, GRU and RNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnnstream.graph.cells import SIGMOID, TANH, FedBack, Gru, Lstm, Rnn
from rnnstream.graph.functions import Formula
from rnnstream.layers.activation import PARAMETERS, as_formula
from rnnstream.tracing.constants import weights_in
from rnnstream.tracing.elementwise import apply
from rnnstream.tracing.indexing import stack, take
from rnnstream.tracing.layout import broadcast_to, expand_dims, swapaxes, transpose
from rnnstream.tracing.recurrences import live_steps, recur
from rnnstream.tracing.subscripts import getitem
from rnnstream.tracing.tracer import UnsupportedError

# Our gates as ONNX's blocks, and which of our three activations a cell's list names.
GATE_BLOCKS: dict[type[FedBack], list[int]] = {Lstm: [0, 2, 3, 1], Gru: [1, 0, 2], Rnn: [0]}
ROLES = {Lstm: (0, 1, 2), Gru: (0, 1), Rnn: (1,)}
ACTIVATIONS = {name.replace("_", ""): name for name in PARAMETERS if "softmax" not in name}
ACTIVATIONS["thresholdedrelu"] = "threshold_relu"
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(kind: type[FedBack], count: int, names: list[str] | None, *parameters: Any) -> list[list[Formula]]:
    """For each direction. An activation that has an alpha or beta takes the next one from that list."""
    result, roles, supplies = [[SIGMOID, TANH, TANH] for _ in range(count)], ROLES[kind], list(map(iter, parameters))
    if names is None:
        return result
    if len(names) != len(roles) * count and not (kind is Rnn and len(names) == 2):
        raise ValueError(f"it names {len(names)} activations")
    for index, given in enumerate(names[: len(roles) * count]):
        if (name := ACTIVATIONS.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given}")
        own = [next(supply, None) for supply in supplies[: len(PARAMETERS[name])]]
        if None in own and name in ("affine", "scaled_tanh", "threshold_relu"):
            raise UnsupportedError(f"{given} lacking its alpha or beta, on whose defaults runtimes disagree")
        result[index // len(roles)][roles[index % len(roles)]] = as_formula(given, name, *own)
    return result


def recurrent(
    kind: type[FedBack],
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Any, ...]:
    def time_major(array: Any) -> Any:
        return swapaxes(array, 0, 1) if layout else array

    def reordered(weights: Any, side: int, blocks: list[int] = GATE_BLOCKS[kind], first: int = 0) -> Any:
        rows = first + np.add.outer(np.array(blocks) * units, np.arange(units)).reshape(-1)
        return None if weights is None else transpose(take(take(weights_in(weights), side, 0), rows, 0))

    x, directions, units = time_major(x), DIRECTIONS[direction], r.shape[-1]
    count, gates = len(directions), kind.gates * units
    shapes = (count, gates, x.shape[-1]), (count, gates, units), (count, 2 * gates), (count, 3 * units)
    for weights, shape in zip((w, r, bias, peepholes), shapes, strict=True):
        if weights is not None and weights.shape != shape:
            raise ValueError(f"it has weights of shape {weights.shape}, where {shape} belongs")
    if hidden_size not in (None, units) or not (clip is None or clip > 0):
        raise ValueError("its hidden_size or clip is impossible")
    zeros = broadcast_to(np.zeros((), np.float32), (count, x.shape[1], units))
    initial = [zeros if part is None else time_major(part) for part in ((c, h) if kind is Lstm else (h,))]
    if any(part.ndim != 3 or part.shape[::2] != (count, units) for part in initial):
        raise ValueError(f"its initial state has shapes {[part.shape for part in initial]}")
    live, ys, finals = None if lengths is None else live_steps(lengths, x.shape[0]), [], []
    for side, formulas in enumerate(_activations(kind, count, activations, activation_alpha, activation_beta)):
        options: dict[str, Any] = {"activations": tuple(formulas), "gate_clip": clip or 0.0}
        if kind is Lstm:
            options |= {"coupled": bool(input_forget), "peepholes": reordered(peepholes, side, [0, 2, 1])}
        if kind is Gru:
            options["reset_after"] = bool(linear_before_reset)
        cell = kind(w_x=reordered(w, side), w_h=reordered(r, side), **options)
        cell = cell if bias is None else cell.with_two_biases(reordered(bias, side), reordered(bias, side, first=gates))
        y, final = recur(cell, x, [getitem(part, side) for part in initial], live, directions[side])
        ys.append(y)
        # As in ONNX Runtime, a row of length 0 ends with a state of zeros.
        finals.append(final if live is None else [apply("keep", part, expand_dims(lengths, 1)) for part in final])
    states = [time_major(stack(parts)) for parts in zip(*finals, strict=True)]
    return transpose(stack(ys, 1), [2, 0, 1, 3] if layout else [0, 1, 2, 3]), *states[::-1]


OPERATORS: dict[str, Callable[..., Any]] = {kind.kind.upper(): partial(recurrent, kind) for kind in GATE_BLOCKS}
