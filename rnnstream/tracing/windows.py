"""Convolution and pooling on (batch, channel, *space) tensors: a gather of windows, then a product or a reduction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32
from rnnstream.graph.moves import SHORTEST_RUN
from rnnstream.graph.stateless import Reduce
from rnnstream.graph.weights import Constant
from rnnstream.tracing import along_time, fourier, layout, reductions, sizes
from rnnstream.tracing.elementwise import add, apply, divide, where, with_axis_innermost
from rnnstream.tracing.indexing import has_time_at, ones_along_time, repeat_along, take
from rnnstream.tracing.layout import as_tensor, expand_dims, moveaxis, reshape, transpose
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.products import product
from rnnstream.tracing.sizes import Dim, Size
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import FIRST, active


class Sliding(NamedTuple):
    """Along one axis, tap k of output o reads position o * stride + k * dilation - before."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, size: Dim) -> Dim:
        return (size + self.before + self.after - self.span) // self.stride + 1

    def same(self, size: Dim, extra_before: bool = False) -> Sliding:
        """Padded so that there is an output for each stride, begun or whole."""
        total = sizes.larger((-(-size // self.stride) - 1) * self.stride + self.span - size, 0)
        before = sizes.as_int(total - total // 2 if extra_before else total // 2)
        return self._replace(before=before, after=total - before)

    def rounded_up(self, size: Dim) -> Sliding:
        """With a last, partial window, unless that would start in the padding."""
        outputs = sizes.smaller(
            self._replace(after=self.after + self.stride - 1).outputs(size), -(-(size + self.before) // self.stride)
        )
        return self._replace(after=(outputs - 1) * self.stride + self.span - size - self.before)


def with_taps(x: Operand, axis: int, window: Sliding, fill: float) -> Any:
    """With the outputs along `axis`, and a new last axis of taps."""
    tracer = active()
    if min(window[:3]) < 1:
        raise ValueError("its kernel, strides or dilations are impossible")
    if not (isinstance(x, Tensor) and x.has_time_at(axis)):
        x = pad_along(x, axis, window.before, window.after, value=fill)
        x = layout.static_along(x, [axis], "slides a window over") if isinstance(x, Tensor) else x
        count = sizes.as_int(window._replace(before=0, after=0).outputs(x.shape[axis]))
        if count < 1:
            raise ValueError(f"an axis of length {x.shape[axis]} is shorter than its window")
        tracer.reserve(count * window.taps)
        places = np.arange(count)[:, None] * window.stride + np.arange(window.taps) * window.dilation
        return moveaxis(take(x, places, axis), axis + 1, -1)
    x = along_time.on_own_axis(x)
    if fill and (window.before != 0 or window.after != 0):
        return where(with_taps(ones_along_time(x), axis, window, 0), with_taps(x, axis, window, 0), fill)
    if x.flipped and window.stride > 1:
        tracer.no_rule("strides through a reversed sequence")
    length, padded = sizes.length_of(window.outputs(x.shape[axis])), pad_along(x, axis, window.before, window.after)
    tracer.assume(length - 1)
    taps = along_time.taps_of(padded, range(0, window.span, window.dilation), window.stride, length)
    return padded.with_length(length, None).changed(addresses=np.moveaxis(taps[:: -1 if x.flipped else 1], 0, -1))


def patches(x: Operand, windows: Sequence[Sliding], fill: float = 0) -> Any:
    """(batch, channel, *outputs, *taps). Time comes first, so that its history holds frames and not their windows."""
    order = sorted(range(len(windows)), key=lambda index: not has_time_at(x, 2 + index))
    for index in order:
        x = with_taps(x, 2 + index, windows[index], fill)
    return transpose(x, [*range(2 + len(windows)), *(2 + len(windows) + order.index(i) for i in range(len(windows)))])


def convolve(x: Operand, w: Constant, bias: Constant | None, windows: Sequence[Sliding], groups: int = 1) -> Any:
    """`w` is (outputs, channels / groups, *taps)."""
    space, (outputs, inputs) = len(windows), w.shape[:2]
    x = layout.static_along(as_tensor(x), [1], "takes as channels")
    if x.shape[1] != inputs * groups or outputs % groups or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit {x.shape[1]} channels")
    if inputs * groups >= SHORTEST_RUN and math.prod(w.shape[2:]) > 1:
        # Turning the input round once is cheaper than doing so for each tap.
        x = with_axis_innermost(x, 1)
    # (batch, *outputs, *taps, channel)
    gathered = along_time.settled(moveaxis(patches(x, windows), 1, -1))
    lead, taps = gathered.addresses.shape[: 1 + space], math.prod(w.shape[2:])
    rows = gathered.addresses.reshape(math.prod(lead), taps, groups, inputs)
    w = transpose(reshape(w, [groups, outputs // groups, inputs, taps]), [0, 3, 2, 1])
    if inputs * groups == 1 and (spectrum := fourier.instead_of_product(rows.reshape(len(rows), -1), w)):
        y = (spectrum if bias is None else add(spectrum, bias)).addresses
    elif groups == outputs == x.shape[1] > 1:
        node = Reduce(x=FIRST, reduction="sum", terms=taps, factors=transpose(reshape(w, [groups, taps])))
        (y,) = active().emit(node, [rows.reshape(len(rows), -1)], outputs)
        y = y if bias is None else add(Tensor(y), bias).addresses
    else:
        y = product(rows.swapaxes(1, 2).reshape(len(rows), -1), reshape(w, [groups, taps * inputs, -1]), bias)
    return moveaxis(gathered.holding(y.reshape(*lead, outputs)), -1, 1)


def convolve_transposed(
    x: Operand, w: Constant, bias: Constant | None, windows: Sequence[Sliding], groups: int = 1
) -> Any:
    """`w` is (channels, outputs / groups, *taps). Here `before` and `after` crop the result.

    A stride of s becomes s times the channels of a plain convolution, which are then interleaved.
    """
    space, plain = len(windows), []
    w = layout.swapaxes(reshape(w, [groups, -1, *w.shape[1:]]), 1, 2)
    w = reshape(w, [-1, *w.shape[2:]])
    outputs = w.shape[0]
    for axis, window in enumerate(windows, 2):
        taps, stride, dilation = window[:3]
        if stride > 1:
            spread = -(-window.span // stride)
            places = np.arange(spread * stride)
            is_tap = (places % dilation == 0) & (places < window.span)
            phases = take(
                pad_along(w, axis, 0, 1), np.where(is_tap, places // dilation, taps).reshape(spread, stride), axis
            )
            phases = moveaxis(phases, axis + 1, 1)
            w, taps, dilation = reshape(phases, [-1, *phases.shape[2:]]), spread, 1
        w, reach = take(w, np.arange(taps)[::-1], axis), (taps - 1) * dilation
        # Whole strides that the crops drop are never computed.
        last = (window.span - window.after - 1) // stride
        plain.append(Sliding(taps, 1, dilation, reach - window.before // stride, last))
    strides = [window.stride for window in windows]
    y = convolve(x, w, None if bias is None else repeat_along(bias, 0, math.prod(strides), False), plain, groups)
    lengths = y.shape[2:]
    y = reshape(y, [y.shape[0], outputs, *strides, *lengths])
    y = transpose(y, [0, 1, *(axis + k for axis in range(2, 2 + space) for k in (space, 0))])
    y = reshape(y, [*y.shape[:2], *(length * stride for length, stride in zip(lengths, strides, strict=True))])
    for axis, window in enumerate(windows, 2):
        y = pad_along(y, axis, -(window.before % window.stride), -((window.after - window.span) % window.stride))
    return y


def max_pool(x: Operand, windows: Sequence[Sliding]) -> Any:
    return reductions.max(patches(x, windows, -math.inf), range(-len(windows), 0))


def average_pool(x: Operand, windows: Sequence[Sliding], counted: Sequence[tuple[Dim, Dim]] | None = None) -> Any:
    """The padding does not count, except as much before and after each axis as `counted` has."""
    total = reductions.sum(patches(x, windows), range(-len(windows), 0))
    for axis, (window, (before, after)) in enumerate(zip(windows, counted or [(0, 0)] * len(windows), strict=True), 2):
        rest = window._replace(before=window.before - before, after=window.after - after)
        if rest.before == 0 and sizes.is_at_least(0, rest.after):
            total = divide(total, float(window.taps))
            continue
        size = x.shape[axis] + before + after
        ones = layout.broadcast_to(np.ones(1, FLOAT32), [size]) if isinstance(size, Size) else np.ones(size, FLOAT32)
        ones = ones.changed(flipped=x.flipped) if isinstance(ones, Tensor) and isinstance(x, Tensor) else ones
        counts = apply("max", reductions.sum(with_taps(ones, 0, rest, 0), -1), 1)
        total = divide(total, expand_dims(counts, range(1, x.ndim - axis)))
    return total
