"""Convolution and pooling on (batch, channel, *space) tensors: a gather of windows, then a product or reduction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.tracing.arithmetic import apply, product
from rnnstream.tracing.tracer import UNKNOWABLE, ZERO, NotFrameWiseError, Tensor, TooShortError, Tracer, time_axis_of

# Groups narrower than a vector gain nothing by staying apart, while one block-diagonal matrix is small.
NARROW_GROUP, SMALL_MATRIX = 16, 2**16


class Window(NamedTuple):
    """Along one axis, tap k of output o reads position o * stride + k * dilation - before."""

    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def positions(self) -> Array:
        return np.arange(self.outputs)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before


def sliding(size: int, taps: int, stride: int, dilation: int, before: int, after: int, ceil: bool = False) -> Window:
    room = size + before + after - (taps - 1) * dilation - 1
    outputs = (-(-room // stride) if ceil else room // stride) + 1
    if ceil and (outputs - 1) * stride >= size + before:
        outputs -= 1
    if outputs < 1:
        raise ValueError(f"an axis of length {size} is shorter than its window")
    return Window(taps, outputs, stride, dilation, before)


def same_padding(size: int, taps: int, stride: int, dilation: int, extra_before: bool = False) -> tuple[int, int]:
    total = max((-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
    return (total - total // 2, total // 2) if extra_before else (total // 2, total - total // 2)


class Patches:
    """`rows` is (batch and output positions, taps, channel)."""

    def __init__(self, tracer: Tracer, x: Tensor, windows: Sequence[Window], fill: int = ZERO) -> None:
        self.outputs, self.times = [window.outputs for window in windows], None
        windows, space = list(windows), len(windows)
        time = time_axis_of(x.addresses) if tracer.steps else None
        if time is not None and time >= 2:
            window = windows[time - 2]
            if (span := (window.taps - 1) * abs(window.dilation) + 3) > tracer.steps and window.taps > 1:
                raise TooShortError(tracer.name, span)
            if window.stride != 1 or window.outputs < tracer.steps:
                raise NotFrameWiseError(f"{tracer.name} changes the length of the sequence")
            windows[time - 2] = window._replace(outputs=tracer.steps)
        self.shape = (x.shape[0], *(window.outputs for window in windows))
        taps = math.prod(window.taps for window in windows)
        tracer.reserve(math.prod(self.shape) * taps * x.shape[1])
        if time is not None and time >= 2:
            self.times = np.indices(self.shape)[time - 1].reshape(-1)
        padded = np.pad(np.moveaxis(x.addresses, 1, -1), [(0, 0), *[(0, 1)] * space, (0, 0)], constant_values=fill)
        indices: list[Any] = [slice(None)]
        for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
            positions, shape = window.positions(), [1] * (2 * space)
            shape[axis], shape[space + axis] = positions.shape
            indices.append(np.where((positions >= 0) & (positions < size), positions, size).reshape(shape))
        self.rows = padded[tuple(indices)].reshape(-1, taps, x.shape[1])

    def restore(self, rows: Array) -> Tensor:
        """Turn (batch and output positions, channel) back into a tensor."""
        missing = [(0, wanted - made) for wanted, made in zip(self.outputs, self.shape[1:], strict=True)]
        result = np.pad(rows.reshape(*self.shape, -1), [(0, 0), *missing, (0, 0)], constant_values=UNKNOWABLE)
        return Tensor(np.moveaxis(result, -1, 1))


def convolve(tracer: Tracer, x: Tensor, w: Array, bias: Array | None, windows: Sequence[Window], groups: int) -> Tensor:
    """`w` is (outputs, channels / groups, *taps)."""
    patches = Patches(tracer, x, windows)
    (count, taps, channels), (outputs, inputs) = patches.rows.shape, w.shape[:2]
    if channels != inputs * groups or outputs % groups or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit {channels} channels")
    w = w.reshape(groups, outputs // groups, inputs, taps).transpose(0, 3, 2, 1)
    if groups == channels == outputs > 1:
        rows, factors = patches.rows.reshape(count, -1), {"factors": w.reshape(groups, taps).T}
        (y,) = tracer.emit("reduce", [rows], [outputs], factors, patches.times, reduction="sum", terms=taps, scale=1.0)
        return patches.restore(y if bias is None else apply(tracer, "add", Tensor(y), bias).addresses)
    if outputs // groups < NARROW_GROUP and w.size * groups <= SMALL_MATRIX:
        w, groups = np.einsum("gtio,gh->tgiho", w, np.eye(groups, dtype=w.dtype))[None], 1
    biases = [None] * groups if bias is None else np.split(bias, groups)
    parts = [
        product(tracer, rows.reshape(count, -1), matrix.reshape(-1, outputs // groups), part, patches.times)
        for rows, matrix, part in zip(np.split(patches.rows, groups, axis=2), w, biases, strict=True)
    ]
    return patches.restore(np.concatenate(parts, axis=1))


def convolve_transposed(
    tracer: Tracer, x: Tensor, w: Array, bias: Array | None, windows: Sequence[Window], groups: int
) -> Tensor:
    """`w` is (channels, outputs / groups, *taps). Here a window says which outputs an input position feeds.

    A stride of s becomes s times the channels of a plain convolution, which are then interleaved.
    """
    space, plain = len(windows), []
    w = w.reshape(groups, len(w) // groups, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // groups, *w.shape[2:])
    outputs = len(w)
    for axis, (taps, size, stride, dilation, before) in enumerate(windows, 2):
        if stride > 1:
            spread = -(-((taps - 1) * dilation + 1) // stride)
            tracer.reserve(w.size // taps * spread * stride)
            phases = np.zeros((*np.moveaxis(w, axis, -1).shape[:-1], spread * stride), w.dtype)
            phases[..., : taps * dilation : dilation] = np.moveaxis(w, axis, -1)
            phases = np.moveaxis(phases.reshape(*phases.shape[:-1], spread, stride), -1, 1)
            w, taps, dilation = np.moveaxis(phases.reshape(-1, *phases.shape[2:]), -1, axis), spread, 1
        first = before // stride
        plain.append(Window(taps, -(-(before + size) // stride) - first, 1, -dilation, -first))
    strides = [window.stride for window in windows]
    y = convolve(tracer, x, w, None if bias is None else np.repeat(bias, math.prod(strides)), plain, groups).addresses
    y = y.reshape(len(y), outputs, *strides, *y.shape[2:])
    y = y.transpose(0, 1, *(axis + k for axis in range(2, 2 + space) for k in (space, 0)))
    y = y.reshape(len(y), outputs, *(window.outputs * stride for window, stride in zip(plain, strides, strict=True)))
    kept: Any = (..., *(slice(v.before % v.stride, v.before % v.stride + v.outputs) for v in windows))
    return Tensor(y[kept])


def pool(tracer: Tracer, x: Tensor, windows: Sequence[Window], counted: Sequence[tuple[int, int]] | None) -> Tensor:
    """The maximum, or the mean over the positions in each axis's `counted` range."""
    patches = Patches(tracer, x, windows, int(tracer.lift(np.array(-np.inf))) if counted is None else ZERO)
    count, taps, channels = patches.rows.shape
    options = {"reduction": "largest" if counted is None else "sum", "terms": taps, "scale": 1.0}
    y = patches.restore(
        tracer.emit("reduce", [patches.rows.reshape(count, -1)], [channels], None, patches.times, **options)[0]
    )
    if counted is None:
        return y
    counts = np.ones(())
    for window, (low, high) in zip(windows, counted, strict=True):
        counts = np.multiply.outer(counts, ((window.positions() >= low) & (window.positions() < high)).sum(1))
    return apply(tracer, "mul", y, 1 / np.maximum(counts, 1))
