"""Keras models that mix or resample their steps, traced as one window of (time, feature)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Graph, Port
from rnnstream.layers.base import Layer
from rnnstream.tracing import arithmetic, windows
from rnnstream.tracing.layers import trace_layer
from rnnstream.tracing.lowering import lower
from rnnstream.tracing.tracer import Tensor, Tracer


class Reshaping(NamedTuple):
    """A layer that no frame-by-frame layer can stand for."""

    reason: str
    trace: Callable[[Tracer, Array], Array]


Part: TypeAlias = Layer | Reshaping


def first(setting: Any) -> int:
    """Keras writes a 1-D setting as a number or as a list of one."""
    return int(np.ravel(setting)[0])


def trace_window(parts: Sequence[Part], port: Port, steps: int) -> Graph:
    tracer, shape = Tracer(), (1, steps, *port.shape[1:])
    frame = tracer.new_value(math.prod(shape))
    x = frame.reshape(shape[1:])
    for part in parts:
        tracer.name = part.reason.split()[0] if isinstance(part, Reshaping) else repr(part)
        x = part.trace(tracer, x) if isinstance(part, Reshaping) else trace_layer(tracer, part, x)
    graph = lower(tracer, [(Port("x", 0, shape), frame)], {"y": x[None]})
    graph.outputs = [graph.outputs[0]._replace(batch_axis=0)]
    return graph


def _window(size: int, taps: int, config: dict[str, Any]) -> windows.Window:
    stride, dilation = first(config["strides"] or taps), first(config.get("dilation_rate", 1))
    if min(taps, stride, dilation) < 1:
        raise ValueError(f"{config['name']} has an impossible window.")
    padding = {
        "valid": (0, 0),
        "causal": ((taps - 1) * dilation, 0),
        "same": windows.same_padding(size, taps, stride, dilation),
    }
    return windows.sliding(size, taps, stride, dilation, *padding[config["padding"]])


def conv(config: dict[str, Any], weights: list[Array], tracer: Tracer, x: Array) -> Array:
    w, bias = (*weights, None)[:2]
    assert w is not None
    window = _window(len(x), len(w), config)
    return np.asarray(
        windows.convolve(tracer, Tensor(x.T[None]), w.T, bias, [window], config.get("groups", 1)).addresses[0].T
    )


def pool(average: bool, config: dict[str, Any], weights: list[Array], tracer: Tracer, x: Array) -> Array:
    window = _window(len(x), first(config["pool_size"]), config)
    return np.asarray(
        windows.pool(tracer, Tensor(x.T[None]), [window], [(0, len(x))] if average else None).addresses[0].T
    )


def global_pool(average: bool, config: dict[str, Any], weights: list[Array], tracer: Tracer, x: Array) -> Array:
    y = arithmetic.reduce(tracer, "sum" if average else "largest", Tensor(x), [0], 1 / len(x) if average else 1.0)
    return y.addresses[None] if config.get("keepdims") else y.addresses


def flatten(config: dict[str, Any], weights: list[Array], tracer: Tracer, x: Array) -> Array:
    return x.reshape(-1)


def repeat(config: dict[str, Any], weights: list[Array], tracer: Tracer, x: Array) -> Array:
    tracer.reserve(config["n"] * x.size)
    return np.tile(x, (config["n"], 1))


def flip(tracer: Tracer, x: Array) -> Array:
    return x[::-1]


LAYERS: dict[str, Callable[..., Array]] = {
    "MaxPooling1D": partial(pool, False),
    "AveragePooling1D": partial(pool, True),
    "GlobalMaxPooling1D": partial(global_pool, False),
    "GlobalAveragePooling1D": partial(global_pool, True),
    "Flatten": flatten,
    "RepeatVector": repeat,
}
