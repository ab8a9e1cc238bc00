"""Slices, gathers and joins along one axis of any kind. Along time, each is made of the others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.common.limits import LARGEST_VOCABULARY, LARGEST_WEIGHT, check_limit
from rnnstream.graph.lengths import Length
from rnnstream.graph.stateless import Lookup
from rnnstream.graph.weights import derive
from rnnstream.tracing import along_time, layout, rows, sizes
from rnnstream.tracing.elementwise import add, apply, multiply, subtract, where
from rnnstream.tracing.layout import as_operand, as_tensor, expand_dims, moveaxis, reshape, squeeze
from rnnstream.tracing.sizes import BATCH, ENDLESS, Dim, Size
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import FIRST, SECOND, VALUE_SHIFT, active, as_range


def has_time_at(x: Operand, axis: int) -> bool:
    return isinstance(x, Tensor) and x.has_time_at(axis)


def _chosen(x: Operand, indices: range | Array, axis: int) -> Any:
    """Along a static axis, by indices that are in range."""
    if not isinstance(x, Tensor):
        return layout.constant("take", (axis, indices), x)
    x = layout.static_along(x, [axis], "chooses among")
    active().reserve(
        0 if isinstance(indices, range) else x.addresses.size // max(x.addresses.shape[axis], 1) * len(indices)
    )
    return x.changed(addresses=derive("take", (axis, indices), x.addresses))


def slice_along(x: Operand, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    size = x.shape[axis]
    if (
        step == 1
        and start in (None, 0)
        and (stop is None or stop == size or (not isinstance(stop, Size) and stop >= ENDLESS))
    ):
        return x
    if isinstance(x, Tensor) and x.has_time_at(axis):
        return along_time.sliced(along_time.on_own_axis(x), start, stop, step)
    if isinstance(stop, Size) and stop.has_time and stop.length.rate > 0 and step == 1 and not isinstance(size, Size):
        # A table with a row for each step, such as a positional encoding.
        first = sizes.as_int(start or 0)
        if first >= 0:
            active().assume(Length((size,)) - sizes.length_of(stop))
            return take(x, arange(first, stop), axis)
    count = x.addresses.shape[axis] if isinstance(x, Tensor) else x.shape[axis]
    low, high = (None if bound is None else sizes.as_int(bound) for bound in (start, stop))
    return _chosen(x, range(count)[low:high:step], axis)


def flip(x: Operand, axis: Any = None) -> Any:
    for index in normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim):
        x = slice_along(x, index, step=-1)
    return x


def arange(start: Any, stop: Any, step: Any = 1) -> Any:
    if not any(isinstance(item, Size) for item in (start, stop, step)):
        active().reserve(max(math.ceil((stop - start) / step), 0), LARGEST_WEIGHT)
        return np.arange(start, stop, step)
    if any(not isinstance(item, Size) and item != int(item) for item in (start, stop, step)) or isinstance(step, Size):
        active().no_rule("counts to the length in uneven steps")
    start, stop, step = (item if isinstance(item, Size) else int(item) for item in (start, stop, step))
    if stop == BATCH and (start, step) == (0, 1):
        return rows.numbers()
    count = sizes.length_of(-((start - stop) // step))
    if count.constant is not None:
        return add(np.arange(count.constant) * step, start)
    if count.rate <= 0:
        active().no_rule("counts away from the length")
    active().assume(count)
    return add(multiply(along_time.position(count), step), start)


def _step_at(x: Tensor, index: Dim, axis: int) -> Any:
    return slice_along(x, axis, index, None if index == -1 else index + 1)


def take(x: Operand, indices: Any, axis: int, wraps: bool = True) -> Any:
    """With `wraps`, negative indices count from the end."""
    axis, chosen = normalize_axis_index(axis, x.ndim), as_operand(indices)
    is_on_rows = isinstance(x, Tensor) and x.batch and x.batch.axis == axis
    if is_on_rows and isinstance(chosen, Tensor) and (picked := from_own_rows(as_tensor(x), chosen, axis)) is not None:
        return picked
    if isinstance(chosen, Tensor) or (sizes.is_symbolic(chosen) and not has_time_at(x, axis)):
        return _looked_up(x, as_tensor(chosen), axis, wraps)
    numbers = active().numbers(chosen)
    flat = numbers.reshape(-1) if numbers.dtype == object else numbers.reshape(-1).astype(np.int64)
    if isinstance(x, Tensor) and x.has_time_at(axis):
        if len(flat) > along_time.MOST_END_STEPS // 16 or not len(flat):
            active().no_rule("picks many steps out of a sequence")
        picked = concatenate([_step_at(x, index, axis) for index in flat.tolist()], axis)
    else:
        count = x.addresses.shape[axis] if isinstance(x, Tensor) else x.shape[axis]
        if isinstance(x, Tensor):
            x = layout.static_along(x, [axis], "chooses among")
        if len(flat) and not -count * wraps <= flat.min() <= flat.max() < count:
            raise IndexError(f"an index is out of range for an axis of {count}")
        picked = _chosen(x, as_range(np.where(flat < 0, flat + count, flat)), axis)
    if not numbers.ndim:
        return squeeze(picked, axis)
    return (
        picked
        if numbers.ndim == 1
        else reshape(picked, [*picked.shape[:axis], *numbers.shape, *picked.shape[axis + 1 :]])
    )


def from_own_rows(x: Tensor, indices: Tensor, axis: int) -> Any:
    """Along an axis that starts with the batch, by indices that reorder the rows, or that stay within each row."""
    if x.shape[axis] == BATCH and indices.ndim == 1 and (order := rows.order_in(indices)) is not None:
        return rows.reordered(x, order)
    if active().batch_is_one or (within := rows.within_own_row(indices, x.shape[axis] // BATCH)) is None:
        return None
    assert within.batch
    y = moveaxis(x, axis, 0)
    y = expand_dims(
        reshape(y, [BATCH, y.shape[0] // BATCH, *y.shape[1:]]),
        [a for a in range(within.ndim) if a != within.batch.axis],
    )
    if y.shape[within.ndim] == 1 and not within.addresses.any():
        y = layout.aligned([squeeze(y, within.ndim), expand_dims(within, range(-x.ndim + 1, 0))])[0]
        y = layout.broadcast_to(y, [*within.shape, *[1] * (x.ndim - 1)])
    else:
        y = squeeze(take_along_axis(y, expand_dims(within, range(-x.ndim, 0)), within.ndim, False), within.ndim)
    return moveaxis(y, range(within.ndim), range(axis, axis + within.ndim))


def _looked_up(x: Operand, indices: Tensor, axis: int, wraps: bool) -> Any:
    tracer, count = active(), indices.ndim
    if isinstance(x, Tensor) or sizes.is_symbolic(x):
        # Each index meets every other axis of x.
        spread = expand_dims(indices, [*range(axis), *range(axis + count, x.ndim + count - 1)])
        table = moveaxis(expand_dims(as_tensor(x), range(axis + 1, axis + 1 + count)), axis, -1)
        return squeeze(take_along_axis(table, expand_dims(spread, -1), -1, wraps), -1)
    entries, indices = moveaxis(x, axis, 0), along_time.settled(indices)
    check_limit("The number of rows to look up", x.shape[axis], LARGEST_VOCABULARY)
    # A table may be too large for addresses, so its first stands for all of it.
    table, width = np.array([[tracer.constant_value(entries) << VALUE_SHIFT]]), math.prod(entries.shape[1:])
    node = Lookup(x=FIRST, table=SECOND._replace(width=entries.size), width=width, wraps=wraps)
    (result,) = tracer.emit(node, [indices.addresses.reshape(-1, 1), table], width)
    found = indices.holding(result.reshape(indices.addresses.shape + entries.shape[1:]), x.dtype)
    found = (
        found.changed(is_exact=as_tensor(np.array(abs(x).max(), x.dtype)).is_exact)
        if isinstance(x, np.ndarray)
        else found
    )
    return moveaxis(found, range(count), range(axis, axis + count))


def take_along_axis(x: Operand, indices: Any, axis: int, wraps: bool = True) -> Any:
    axis, indices = normalize_axis_index(axis, x.ndim), as_operand(indices)
    if not isinstance(x, Tensor) and not isinstance(indices, Tensor):
        places = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis)
        return take(reshape(x, [-1]), places, 0)
    if isinstance(x, Tensor) and x.has_time_at(axis):
        return _steps_at(along_time.on_own_axis(x), indices, axis, wraps)
    table = moveaxis(layout.static_along(as_tensor(x), [axis], "chooses among"), axis, -1)
    chosen, table = layout.aligned([expand_dims(moveaxis(indices, axis, -1), -1), expand_dims(table, -2)], x.ndim)
    shape = np.broadcast_shapes(chosen.addresses.shape, (*table.addresses.shape[:-1], 1))
    if isinstance(indices, np.ndarray) and active().is_constant(chosen.addresses):
        numbers = np.broadcast_to(active().constant_at(chosen.addresses), shape).astype(np.int64)
        result = np.take_along_axis(table.addresses, numbers, -1)
    else:
        entries = table.addresses.shape[-1]
        active().reserve(math.prod(shape) * entries)
        operands = [np.broadcast_to(chosen.addresses, shape), np.broadcast_to(table.addresses, (*shape[:-1], entries))]
        node = Lookup(x=FIRST, table=SECOND, width=1, wraps=wraps)
        (result,) = active().emit(node, [a.reshape(-1, a.shape[-1]) for a in operands], 1)
    found = table.changed(addresses=result.reshape(shape))
    return moveaxis(squeeze(found, -1), -1, axis)


def gather(x: Operand, indices: Any, axis: int, wraps: bool = True) -> Any:
    """As `take_along_axis`, but the other axes are cut to those of the indices, and do not broadcast."""
    for other, size in enumerate(indices.shape):
        x = x if other == normalize_axis_index(axis, x.ndim) else slice_along(x, other, 0, size)
    return take_along_axis(x, indices, axis, wraps)


def _steps_at(x: Tensor, indices: Operand, axis: int, wraps: bool) -> Any:
    """Steps that the data chooses, such as each row's last: the sum over time of all that match."""
    if isinstance(indices, Tensor) and indices.time:
        active().no_rule("reorders the steps of a sequence")
    shape = [size if index == axis else 1 for index, size in enumerate([*x.shape, 1])]
    wanted, steps = expand_dims(moveaxis(indices, axis, -1), axis), reshape(arange(0, x.shape[axis]), shape)
    steps = flip(subtract(x.shape[axis] - 1, steps), axis) if x.flipped else steps
    if wraps:
        wanted = add(wanted, apply("keep", x.shape[axis], apply("less", wanted, 0)))
    matches = as_tensor(apply("equal", steps, wanted))
    found = along_time.fold(apply("keep", expand_dims(x, -1), matches), "sum")
    # Looking up the number of matches less one fails unless there is a match.
    checked = _looked_up(
        np.ones(1, FLOAT32), subtract(along_time.fold(matches.changed(dtype=FLOAT32), "sum"), 1), 0, False
    )
    return moveaxis(squeeze(apply("keep", found, checked), axis), -1, axis)


def concatenate(operands: Sequence[Any], axis: int = 0) -> Any:
    parts = [as_operand(operand) for operand in operands]
    axis = normalize_axis_index(axis, max(part.ndim for part in parts))
    parts = [part for part in parts if part.shape[axis : axis + 1] != (0,) and part.shape != (0,)] or parts[:1]
    sequences = [index for index, part in enumerate(parts) if has_time_at(part, axis)]
    if len(parts) == 1 or not sequences:
        return parts[0] if len(parts) == 1 else layout.joined_along_static_axis(parts, axis)
    if len(sequences) > 1:
        active().no_rule("joins two sequences end to end")
    before, x, after = (
        parts[: sequences[0]],
        along_time.on_own_axis(as_tensor(parts[sequences[0]])),
        parts[sequences[0] + 1 :],
    )
    if before:
        x = _with_end(x, concatenate(before, axis), axis, True)
    return _with_end(x, concatenate(after, axis), axis, False) if after else x


def _with_end(x: Tensor, end: Operand, axis: int, is_head: bool) -> Any:
    """`x` with a few steps before or after it, which have no time of their own."""
    tracer, end = active(), layout.static_along(as_tensor(end), [axis], "joins")
    count, first = end.addresses.shape[axis], slice_along(end, axis, 0, 1)
    if end.time:
        tracer.no_rule("pairs the steps of a sequence with each other")
    if first.addresses.shape != x.addresses.shape:
        raise ValueError(f"it joins shapes {x.shape} and {end.shape}")
    if x.batch != end.batch:
        tracer.cross_batch("joins rows of the batch with an axis of fixed size")
    amounts = (count, Length((0,))) if is_head else (0, Length((count,)))
    if not end.addresses.any():
        return along_time.padded(x, *amounts)
    if is_head and (continued := along_time.continued(end, x)):
        return continued
    padded = along_time.padded(x, *amounts)
    inside = along_time.padded(ones_along_time(x), *amounts)
    if (end.addresses == first.addresses).all():
        return where(inside, padded, first)
    if x.flipped:
        tracer.no_rule("joins steps to a reversed sequence")
    # At the tail, the steps outside count from 1.
    outside = along_time.running_sum(subtract(1, inside))
    return where(
        inside, padded, take_along_axis(end, apply("min", apply("max", subtract(outside, 1), 0), count - 1), axis)
    )


def ones_along_time(x: Tensor) -> Tensor:
    assert x.time
    return Tensor(active().lift(np.ones((1,) * x.ndim)), FLOAT32, (x.time,), None, x.flipped)


def stack(operands: Sequence[Any], axis: int = 0) -> Any:
    return concatenate([expand_dims(as_operand(operand), axis) for operand in operands], axis)


def split(x: Operand, counts: Sequence[Dim], axis: int) -> list[Any]:
    """Into parts of these sizes."""
    parts, start = [], 0
    if not sizes.is_equal(sum(counts), x.shape[axis]):
        raise ValueError(f"it splits an axis of {x.shape[axis]} into {list(counts)}")
    for count in counts:
        parts.append(slice_along(x, axis, start, start + count))
        start += count  # type: ignore[assignment]
    return parts


def repeat_along(x: Operand, axis: int, count: Dim, whole: bool) -> Any:
    """Repeat the whole axis, as `numpy.tile` does, or each element of it."""
    axis = normalize_axis_index(axis, x.ndim)
    if count == 1:
        return x
    wider = expand_dims(x, axis + (not whole))
    wider = layout.broadcast_to(wider, [count if index == axis + (not whole) else 1 for index in range(wider.ndim)])
    return reshape(wider, [size * count if index == axis else size for index, size in enumerate(x.shape)])


def reversed_within(x: Operand, lengths: Any, axis: int, batch_axis: int) -> Any:
    """Each row's first `lengths` steps in reverse, and the rest as they are."""
    size = x.shape[axis]
    if is_whole_length(lengths, size):
        return flip(x, axis)
    steps = expand_dims(arange(0, size), [other for other in range(x.ndim) if other != axis])
    ends = expand_dims(lengths, [other for other in range(x.ndim) if other != batch_axis])
    return take_along_axis(x, where(apply("less", steps, ends), subtract(subtract(ends, 1), steps), steps), axis)


def is_whole_length(lengths: Any, size: Dim) -> bool:
    tracer, addresses = active(), as_tensor(lengths).addresses
    if (addresses == as_tensor(as_operand(size)).addresses).all():
        return True
    return tracer.is_constant(addresses) and bool(
        (tracer.numbers(tracer.constant_at(addresses)) == sizes.declared(size)).all()
    )
