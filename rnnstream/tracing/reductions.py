"""Sums and maxima over axes, and what is built on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rnnstream.common.arrays import FLOAT32
from rnnstream.graph.node import Node, View
from rnnstream.graph.stateless import Reduce
from rnnstream.graph.weights import Weight
from rnnstream.tracing import along_time, layout, rows
from rnnstream.tracing.elementwise import (
    add,
    apply,
    astype,
    divide,
    exact,
    is_integer,
    multiply,
    negative,
    subtract,
    where,
)
from rnnstream.tracing.formulas import isnan, logical_or, square
from rnnstream.tracing.indexing import arange, concatenate, flip, has_time_at, slice_along, take_along_axis
from rnnstream.tracing.layout import as_tensor, broadcast_to, expand_dims, moveaxis, reshape, squeeze
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.sizes import BATCH, Dim, Size, as_int
from rnnstream.tracing.tensor import Operand, Tensor, memory_order
from rnnstream.tracing.tracer import FIRST, UnsupportedError, active


@dataclass(eq=False, kw_only=True)
class Normalise(Node):
    """A softmax of each row or, with `epsilon`, its standardisation. The graph spells it out."""

    op = "normalise"

    x: View
    logarithm: bool = False
    epsilon: float | None = None

    def check(self) -> list[int]:
        return [self.x.rows * self.x.width]


def axes_of(x: Operand, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _within_frame(x: Tensor, reduction: str, axes: Sequence[int], scale: float) -> Tensor:
    addresses, tracer = x.addresses, active()
    shape = [1 if axis in axes else size for axis, size in enumerate(addresses.shape)]
    if not addresses.size:
        return x.holding(tracer.lift(np.full(shape, -np.inf if reduction == "largest" else 0.0)))
    order = [axis for axis in memory_order(addresses) if addresses.shape[axis] != 1]
    folded = [axis for axis in order if axis in axes]
    if not folded and reduction != "sum_squares" and scale == 1:
        return x
    inner = order[order.index(folded[-1]) + 1 :] if folded else []
    outer = [axis for axis in order if axis not in folded + inner]
    terms, width = (math.prod(addresses.shape[axis] for axis in group) for group in (folded, inner))
    units = [axis for axis in range(x.ndim) if axis not in order]
    matrix = addresses.transpose(units + outer + folded + inner).reshape(-1, terms * width)
    (result,) = tracer.emit(Reduce(x=FIRST, reduction=reduction, terms=terms, scale=scale), [matrix], width)
    result = result.reshape([addresses.shape[axis] for axis in outer + inner]).transpose(
        np.argsort(outer + inner).tolist()
    )
    return x.holding(result.reshape(shape))


def reduce(x: Operand, reduction: str, axis: Any = None, keepdims: bool = False, scale: float = 1.0) -> Any:
    """A "sum", "sum_squares" or "largest", times `scale`."""
    axes = axes_of(x, axis)
    if not isinstance(x, Tensor):
        x = square(x) if reduction == "sum_squares" else x
        if reduction == "largest" and x.size:
            return np.asarray(np.maximum.reduce(active().numbers(x), axes, keepdims=keepdims))
        if reduction == "largest":
            raise UnsupportedError("an empty tensor")
        for index in axes:
            x = layout.constant("sum", index, x)
        x = x if scale == 1 else multiply(x, scale)
        return x if keepdims else squeeze(x, axes)
    if x.batch and x.batch.axis in axes:
        active().cross_batch("reduces over the rows of the batch")
        x = x.without(x.batch)
    counts = is_integer(x) and reduction != "largest"
    result = _within_frame(along_time.settled(exact(x) if counts else x), reduction, axes, scale)
    if result.has_time_at(*axes):
        result = along_time.fold(result, "largest" if reduction == "largest" else "sum")
    if counts:
        result = result.changed(dtype=layout.INT64, is_exact=False)
    return result if keepdims else squeeze(result, axes)


def sum(x: Operand, axis: Any = None, keepdims: bool = False) -> Any:
    return reduce(x, "sum", axis, keepdims)


def max(x: Operand, axis: Any = None, keepdims: bool = False) -> Any:
    return reduce(x, "largest", axis, keepdims)


def min(x: Operand, axis: Any = None, keepdims: bool = False) -> Any:
    if not isinstance(x, Tensor):
        return np.asarray(np.minimum.reduce(active().numbers(x), axes_of(x, axis), keepdims=keepdims))
    return negative(max(negative(x.changed(dtype=FLOAT32)), axis, keepdims)).changed(dtype=x.dtype)


def prod(x: Operand, axis: Any = None, keepdims: bool = False) -> Any:
    x, axes = astype(x, layout.INT64) if is_integer(x) else x, axes_of(x, axis)
    for index in axes:
        x = layout.static_along(x, [index], "multiplies together") if isinstance(x, Tensor) else x
        if not x.shape[index]:
            x = pad_along(x, index, 1, 0, value=1)
        while (count := int(x.shape[index])) > 1:  # type: ignore[arg-type]
            halves = [slice_along(x, index, start, start + count // 2) for start in (0, count // 2)]
            x = concatenate([multiply(*halves), slice_along(x, index, count - count % 2)], index)
    return x if keepdims else squeeze(x, axes)


def mean(x: Operand, axis: Any = None, keepdims: bool = False, reduction: str = "sum", less: int = 0) -> Any:
    """The sum, or the sum of squares, over the count `less` this."""
    x, count = astype(x, FLOAT32) if is_integer(x) else x, count_of([x.shape[index] for index in axes_of(x, axis)])
    if isinstance(count, Size):
        total = reduce(x, reduction, axis, keepdims)
        # A row of no steps gives zeros.
        return divide(
            total, subtract(apply("max", as_tensor(layout.as_operand(count)).changed(dtype=FLOAT32), 1), less)
        )
    return reduce(x, reduction, axis, keepdims, 1 / (count - less) if count > less else math.nan)


def var(x: Operand, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Any:
    return mean(subtract(x, mean(x, axis, True)), axis, keepdims, "sum_squares", ddof)


def logsumexp(x: Operand, axis: Any = None, keepdims: bool = False) -> Any:
    peak = max(x, axis, True)
    peak = apply("keep", peak, apply("less", apply("abs", peak), math.inf))
    result = add(apply("log", sum(apply("exp", subtract(x, peak)), axis, True)), peak)
    return result if keepdims else squeeze(result, axes_of(x, axis))


def _is_within_frame(x: Operand, axes: Sequence[int]) -> bool:
    return isinstance(x, Tensor) and all(place.axis not in axes for place in x.places) and x.addresses.size > 0


def _normalised(x: Tensor, axes: Sequence[int], node: Normalise) -> Tensor:
    x = along_time.settled(x)
    order = sorted(memory_order(x.addresses), key=lambda axis: axis in axes)
    moved, width = x.addresses.transpose(order), math.prod(x.addresses.shape[axis] for axis in axes)
    (result,) = active().emit(node, [moved.reshape(-1, width)], width)
    return x.holding(result.reshape(moved.shape).transpose(np.argsort(order).tolist()))


def softmax(x: Operand, axis: Any = -1, logarithm: bool = False) -> Any:
    axes = axes_of(x, axis)
    if isinstance(x, Tensor) and _is_within_frame(x, axes):
        return _normalised(x, axes, Normalise(x=FIRST, logarithm=logarithm))
    if 0 in x.shape:
        return x
    shifted = subtract(x, max(x, axes, True))
    powers = apply("exp", shifted)
    total = sum(powers, axes, True)
    return subtract(shifted, apply("log", total)) if logarithm else divide(powers, total)


def standardise(x: Operand, axis: Any, epsilon: float) -> Any:
    axes = axes_of(x, axis)
    if isinstance(x, Tensor) and _is_within_frame(x, axes):
        return _normalised(x, axes, Normalise(x=FIRST, epsilon=epsilon))
    centred = subtract(x, mean(x, axes, True))
    return divide(centred, apply("sqrt", add(mean(centred, axes, True, "sum_squares"), epsilon)))


def argmax(x: Operand, axis: int, keepdims: bool = False, last: bool = False) -> Any:
    """Of equal maxima the first, or the `last`. As in NumPy, a NaN counts as the largest."""
    axis = normalize_axis_index(axis, x.ndim)
    x = active().numbers(x) if isinstance(x, Weight) else x
    is_peak = logical_or(apply("equal", x, max(x, axis, True)), isnan(x))
    places = reshape(arange(0, x.shape[axis]), [x.shape[axis] if index == axis else 1 for index in range(x.ndim)])
    found = (max if last else min)(where(is_peak, astype(places, FLOAT32), -1 if last else math.inf), axis, keepdims)
    return found.changed(dtype=layout.INT64, is_exact=True) if isinstance(found, Tensor) else found.astype(np.int64)


def cumsum(x: Operand, axis: int, exclusive: bool = False, reverse: bool = False) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    x = astype(x, layout.INT64) if is_integer(x) else x
    if reverse:
        return flip(cumsum(flip(x, axis), axis, exclusive), axis)
    x = pad_along(x, axis, 1, -1) if exclusive else x
    if isinstance(x, Tensor) and has_time_at(x, axis):
        return along_time.running_sum(along_time.on_own_axis(exact(x)))
    x, reach = layout.static_along(x, [axis], "adds up") if isinstance(x, Tensor) else x, 1
    while reach < x.shape[axis]:
        x, reach = add(x, pad_along(x, axis, reach, -reach)), 2 * reach
    return x


def top(x: Operand, count: Dim, axis: int, largest: bool = True) -> tuple[Any, Any]:
    """The `count` largest or smallest along an axis, in order, and their indices. Of equals the first comes first."""
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(x, Tensor) and x.shape == (count,) == (BATCH,):
        return rows.sorted_rows(x, largest)
    if x.shape[axis] == count == 1:
        return x, broadcast_to(np.zeros((), np.int64), x.shape)
    if count == 1:
        indices = argmax(x if largest else negative(astype(x, FLOAT32)), axis, True)
        return (max if largest else min)(x, axis, True), indices
    # An element's rank is the number of those that come before it.
    last, places = moveaxis(x, axis, -1), np.arange(as_int(x.shape[axis]))
    mine, theirs = expand_dims(last, -1), expand_dims(last, -2)
    ties = apply("keep", apply("equal", mine, theirs), places < places[:, None])
    ranks = sum(logical_or(apply("less", *((mine, theirs) if largest else (theirs, mine))), ties), -1)
    indices = moveaxis(argmax(apply("equal", expand_dims(ranks, -2), places[: as_int(count), None]), -1), -1, axis)
    return take_along_axis(x, indices, axis), indices
