"""The rules for moving along time. In all of them `x` has time on an axis of its own."""

from collections.abc import Sequence

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.lengths import Length, T
from rnnstream.graph.temporal import Bound, Fold, Position, Running, Spread, Window
from rnnstream.tracing import sizes
from rnnstream.tracing.sizes import ENDLESS, Dim, Size
from rnnstream.tracing.tensor import Head, Place, Tensor, Timeline
from rnnstream.tracing.tracer import FIRST, SECOND, ZERO, Link, active, values_in

# Taking the first or last n steps costs n times the sequence, and holds only for lengths from n on.
MOST_END_STEPS = 1024


def _distinct(addresses: Array) -> tuple[Array, Array]:
    """In memory order, so that a node which reads them needs no copy."""
    places, where = np.unique(addresses, return_inverse=True)
    return places, where.reshape(addresses.shape)


def taps_of(x: Tensor, offsets: Sequence[int], stride: int, length: Length) -> Array:
    """For each offset, the addresses of a sequence whose position p is x[p * stride + offset]."""
    tracer, line = active(), x.timeline or Timeline(x.length)
    taps, stride = tuple(line.shift + line.stride * offset for offset in offsets), stride * line.stride
    is_inside = min(taps) >= 0 and max(((length - 1) * stride + (max(taps) + 1) - line.source).values) <= 0
    if is_inside and ((taps, stride) == ((0,), 1) or not tracer.is_timed(x.addresses)):
        return np.broadcast_to(x.addresses, (len(taps), *x.addresses.shape))
    is_zero = x.addresses == ZERO
    if is_zero.all():
        return np.zeros((len(taps), *x.addresses.shape), np.int64)
    tracer.reserve(len(taps) * x.addresses.size)
    places = np.unique(x.addresses[~is_zero])
    key = ("bound", places.tobytes(), line.source, id(line.head))
    if key not in tracer.shared:
        tracer.shared[key] = tracer.emit(Bound(x=FIRST, length=line.source), [places[None]], len(places))[0], line.head
    window, operands = Window(x=FIRST, taps=taps, stride=stride, length=length), [tracer.shared[key][0]]
    if line.head:
        operands.append(line.head.addresses[:, np.searchsorted(line.head.places, places)].reshape(1, -1))
        window.head, window.initial = len(line.head.addresses), SECOND
    (result,) = tracer.emit(window, operands, len(taps) * len(places))
    return np.where(is_zero, ZERO, result.reshape(len(taps), -1)[:, np.searchsorted(places, x.addresses)])


def settled(x: Tensor) -> Tensor:
    """With addresses that hold its positions as they are."""
    return x if x.timeline is None else x.changed(addresses=taps_of(x, [0], 1, x.length)[0], timeline=None)


def on_own_axis(x: Tensor) -> Tensor:
    """Where each step holds several entries of time's axis, those become the steps of a faster sequence."""
    tracer, time = active(), x.time
    assert time
    if x.batch and x.batch.axis == time.axis:
        tracer.cross_batch("runs along an axis that holds both time and the batch")
        x = x.without(x.batch)
    factor = x.addresses.shape[time.axis]
    if factor == 1:
        return x
    if factor != time.inner or x.flipped:
        tracer.no_rule("runs along an axis in which time is not outermost")
    x = settled(x)
    rows, length = np.moveaxis(x.addresses, time.axis, 0), x.length * factor
    order = np.argsort(rows[0].reshape(-1), kind="stable")
    row = rows.reshape(factor, -1)[:, order].reshape(1, -1)
    (result,) = tracer.emit(Spread(x=FIRST, factor=factor, length=length), [row], len(order))
    addresses = np.moveaxis(result[0, np.argsort(order)].reshape(rows[:1].shape), 0, time.axis)
    places = tuple(Place(time.axis, Size(length)) if place.axis == time.axis else place for place in x.places)
    return x.changed(addresses=addresses, places=places)


def position(length: Length) -> Tensor:
    """0, 1, ... along a time axis of this length."""
    (addresses,) = active().emit(Position(length=length), [], 1)
    return Tensor(addresses[0], np.dtype(np.int64), (Place(0, Size(length)),))


def fold(x: Tensor, reduction: str, reverse: bool = False) -> Tensor:
    """One of `RUNNING` over time, whose axis stays with length 1."""
    x = settled(x)
    if reduction != "sum" and not active().is_timed(x.addresses):
        return x.without(x.time)
    places, where = _distinct(x.addresses)
    node = Fold(x=FIRST, reduction=reduction, length=x.length, reverse=reduction == "last" and reverse != x.flipped)
    return x.without(x.time).holding(active().emit(node, [places[None]], len(places))[0][0, where])


def running_sum(x: Tensor) -> Tensor:
    x = settled(x)
    places, where = _distinct(x.addresses)
    node = Running(x=FIRST, reduction="sum", length=x.length, reverse=x.flipped)
    return x.holding(active().emit(node, [places[None]], len(places))[0][0, where])


def cropped(x: Tensor, start: int, end: Length, step: int = 1) -> Tensor:
    """x[start:end:step], where both are inside it."""
    if x.flipped:
        if step > 1:
            active().no_rule("strides through a reversed sequence")
        unflipped = cropped(x.changed(flipped=False), sizes.as_int(sizes.size_of(x.length - end)), x.length - start)
        return unflipped.changed(flipped=True)
    line, length = x.timeline or Timeline(x.length), (end - start + (step - 1)) // step
    line = line._replace(shift=line.shift + start * line.stride, stride=line.stride * step)
    return x.with_length(length, None if x.timeline is None and (start, step) == (0, 1) else line)


def padded(x: Tensor, before: int, after: Length) -> Tensor:
    """With zeros. How many come after may cycle with the length."""
    if x.flipped:
        unflipped = padded(x.changed(flipped=False), sizes.as_int(sizes.size_of(after)), Length((before,)))
        return unflipped.changed(flipped=True)
    line = x.timeline or Timeline(x.length)
    if line.stride > 1 or (before and line.shift > (-len(line.head.addresses) if line.head else 0)):
        x = settled(x)
        line = Timeline(x.length)
    line = line._replace(shift=line.shift - before, source=line.source.smaller(x.length + line.shift))
    return x.with_length(x.length + before + after, line)


def continued(head: Tensor, x: Tensor) -> Tensor | None:
    """`head` and then `x`, if `head` is an input as it came, and so may be the cache that `x` continues."""
    tracer, x = active(), settled(x)
    assert x.time
    places, where = _distinct(x.addresses)
    if (
        x.flipped
        or len(places) < x.addresses.size
        or ZERO in places[:1]
        or not values_in(head.addresses) <= tracer.inputs.keys()
    ):
        return None
    rows = np.moveaxis(head.addresses, x.time.axis, 0)
    history = Head(places, rows.reshape(len(rows), -1)[:, np.argsort(where.reshape(-1))])
    return x.with_length(x.length + len(rows), Timeline(x.length, -len(rows), 1, history))


def end_steps(x: Tensor, count: int, first: bool) -> Tensor:
    """The first or last `count` steps, along an ordinary axis."""
    tracer, line = active(), x.timeline
    assert x.time
    axis, cache = x.time.axis, line and line.head
    is_cache = bool(line and cache and len(cache.addresses) == count and x.length + line.shift == line.source)
    if count > MOST_END_STEPS and not is_cache:
        tracer.no_rule(f"takes {count} steps from one end")
    tracer.assume(x.length - count)
    length = x.length - (count - 1)
    taps = np.moveaxis(taps_of(x, range(count), 1, length).squeeze(axis + 1), 0, axis)
    ends = fold(
        x.with_length(length, None).changed(addresses=np.flip(taps, axis) if x.flipped else taps), "last", first
    )
    if cache and is_cache and not first and not x.flipped and line and line.stride == 1:
        old = cache.addresses[:, np.searchsorted(cache.places, x.addresses.squeeze(axis))]
        tracer.links.append(Link(np.moveaxis(old, 0, axis).reshape(-1), ends.addresses.reshape(-1), None))
    return ends.changed(dtype=x.dtype, is_exact=x.is_exact)


def _bound(index: Dim, length: Length) -> Length:
    """A slice's bound as a position, for sequences that are long enough to hold it."""
    tracer, bound = active(), sizes.length_of(index)
    if abs(bound.constant or 0) >= ENDLESS:
        return length * (bound.values[0] > 0)
    if bound.rate < 0 or (not bound.rate and min(bound.values) < 0):
        tracer.assume(bound * -1 - 1)
        bound += length
    if bound.clock != length.clock and bound.constant is None:
        tracer.no_rule("cuts one input at the length of another")
    tracer.assume(bound)
    if bound.rate == length.rate:
        return bound.smaller(length)
    if bound.rate:
        tracer.no_rule("takes a share of the sequence")
    return bound


def _as_written(index: Dim, x: Tensor, is_end: bool) -> Dim:
    """A source that fixes its length writes numbers where it meant that length, or the last step."""
    assert x.time
    steps, whole = sizes.declared(x.time.size), Size(Length(T.values, 1, x.length.clock))
    if steps is None or isinstance(index, Size):
        return index
    if is_end and index > 0:
        return ENDLESS if index >= steps else whole if index == sizes.declared(whole) and x.length.rate == 1 else index
    if not is_end and x.timeline and x.timeline.head and index == sizes.declared(whole):
        return index - steps  # what is left is the next cache
    return -1 if 0 < index == steps - 1 else index


def sliced(x: Tensor, start: Dim | None, stop: Dim | None, step: int) -> Tensor:
    tracer, length = active(), x.length
    assert x.time
    if step < 0:
        low = Length((0,)) if stop is None or sizes.is_at_least(-ENDLESS, stop) else _bound(stop, length) + 1
        high = (
            length
            if start is None or sizes.is_at_least(start, ENDLESS)
            else _bound(_as_written(start, x, False), length) + 1
        )
        part = _between(x, low, high.smaller(length) if high.rate else high)
        if part.time:
            return sliced(part.changed(flipped=not part.flipped), None, None, -step)
        return part.changed(
            addresses=np.flip(part.addresses, x.time.axis).take(
                range(0, part.addresses.shape[x.time.axis], -step), x.time.axis
            )
        )
    low = Length((0,)) if start is None else _bound(_as_written(start, x, False), length)
    part = _between(x, low, length if stop is None else _bound(_as_written(stop, x, True), length))
    if part.time:
        return cropped(part, 0, part.length, step) if step > 1 else part
    tracer.reserve(part.addresses.size)
    return part.changed(addresses=part.addresses.take(range(0, part.addresses.shape[x.time.axis], step), x.time.axis))


def _between(x: Tensor, low: Length, high: Length) -> Tensor:
    tracer = active()
    assert x.time
    if high.rate and not low.rate:
        tracer.assume(high - low)
        return cropped(x, sizes.as_int(sizes.size_of(low)), high)
    if low.rate and not high.rate:
        tracer.no_rule("takes steps that only a short sequence has")
    count, axis = max(sizes.as_int(sizes.size_of(high - low)), 0), x.time.axis
    if not count:
        return x.without(x.time).changed(addresses=x.addresses.take([], axis))
    if high.rate:
        return end_steps(cropped(x, 0, high), count, False)
    tracer.assume(x.length - high)
    return end_steps(cropped(x, sizes.as_int(sizes.size_of(low)), x.length), count, True)
