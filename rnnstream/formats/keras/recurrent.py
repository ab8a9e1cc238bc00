"""Keras's recurrent layers, on (batch, time, ...)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnstream.formats.keras.cells import KINDS, from_cudnn, keras_cell
from rnnstream.formats.keras.layers import convolution
from rnnstream.graph.cells import SIGMOID, FedBack
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.tracing import reductions
from rnnstream.tracing.elementwise import add, apply, multiply, where
from rnnstream.tracing.indexing import flip, split, take
from rnnstream.tracing.layout import broadcast_to, expand_dims, reshape, swapaxes
from rnnstream.tracing.recurrences import recur
from rnnstream.tracing.stepping import scan
from rnnstream.tracing.tracer import UnsupportedError, active

# Takes time-major steps, Keras's list of states or None, a mask or None, and whether to go backwards and to repeat
# outputs. Gives the outputs and the final states.
Core = Callable[[Any, Sequence[Any] | None, Any, bool, bool], tuple[Any, list[Any]]]


def _core_of(cell: FedBack) -> Core:
    def core(x: Any, states: Sequence[Any] | None, live: Any, backwards: bool, repeat: bool) -> tuple[Any, list[Any]]:
        y, final = recur(cell, x, states and states[::-1], live, backwards, repeat)
        return y, final[::-1]

    return core


def cell(
    kind: str,
    *,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    activation: Any = None,
    recurrent_activation: Any = SIGMOID,
    reset_after: bool = False,
) -> Core:
    weights = KINDS[kind.removeprefix("CuDNN").removesuffix("Cell")], kernel, recurrent_kernel, bias
    if kind.startswith("CuDNN"):
        return _core_of(from_cudnn(*weights))
    if not all(isinstance(act, Formula) and FUNCTIONS[act.name].in_cells for act in (activation, recurrent_activation)):
        raise UnsupportedError("this activation")
    options = {"activation": activation, "recurrent_activation": recurrent_activation}
    return _core_of(keras_cell(*weights, **options, reset_after=reset_after))


def stacked(cores: list[tuple[Core, int]]) -> Core:
    """Each comes with the number of its states."""

    def core(x: Any, states: Sequence[Any] | None, live: Any, backwards: bool, repeat: bool) -> tuple[Any, list[Any]]:
        finals: list[Any] = []
        for inner, count in cores:
            x, final = inner(x, states and states[len(finals) : len(finals) + count], live, backwards, repeat)
            finals += final
        return x, finals

    return core


def conv_lstm_cell(
    *,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    activation: Any,
    recurrent_activation: Any,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    data_format: str,
    activate: Callable[..., Any],
) -> Core:
    axis, filters = 1 if data_format == "channels_first" else -1, kernel.shape[-1] // 4
    geometry = {"strides": strides, "padding": padding, "dilation_rate": dilation_rate, "data_format": data_format}

    def step(states: list[Any], frames: list[Any]) -> tuple[list[Any], list[Any]]:
        recurrent = convolution(states[0], kernel=recurrent_kernel, padding="same", data_format=data_format)
        i, f, g, o = split(add(frames[0], recurrent), [filters] * 4, axis)
        i, f, o = (activate(recurrent_activation, gate) for gate in (i, f, o))
        c = add(multiply(f, states[1]), multiply(i, activate(activation, g)))
        new = [multiply(o, activate(activation, c)), c]
        for live in frames[1:]:
            new = [where(expand_dims(live, range(1, c.ndim)), *pair) for pair in zip(new, states, strict=True)]
        return new, new[:1]

    def core(x: Any, states: Sequence[Any] | None, live: Any, backwards: bool, repeat: bool) -> tuple[Any, list[Any]]:
        gates = convolution(reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]]), kernel=kernel, bias=bias, **geometry)
        gates = reshape(gates, [*x.shape[:2], *gates.shape[1:]])
        shape = list(gates.shape[1:])
        shape[axis] = filters
        states = states or [broadcast_to(np.zeros((), np.float32), shape)] * 2
        final, (y,) = scan(step, states, [gates] + [live] * (live is not None), x.shape[0], backwards)
        return y if repeat or live is None else apply("keep", y, expand_dims(live, range(2, y.ndim))), final

    return core


def recurrent(
    core: Core,
    x: Any,
    initial_state: Sequence[Any] | None,
    mask: Any,
    *,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
) -> list[Any]:
    if time_major:
        raise UnsupportedError("time_major")
    live = None if mask is None else swapaxes(mask, 0, 1)
    y, states = core(swapaxes(x, 0, 1), initial_state, live, go_backwards, not zero_output_for_mask)
    if live is not None and initial_state and not zero_output_for_mask:
        # Before the first live step there is no output to repeat.
        y = apply("keep", y, expand_dims(reductions.cumsum(live, 0, reverse=go_backwards), range(2, y.ndim)))
    y = flip(y, 0) if go_backwards else y
    active().carries |= stateful
    return [swapaxes(y, 0, 1) if return_sequences else take(y, -1, 0), *(states if return_state else ())]
