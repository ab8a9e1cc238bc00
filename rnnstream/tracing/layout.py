"""Operations that only move elements. On constants they give constants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.graph.weights import Weight, derive
from rnnstream.tracing import along_time, sizes
from rnnstream.tracing.reshaping import reshaped
from rnnstream.tracing.sizes import Dim, Size
from rnnstream.tracing.tensor import Operand, Place, Tensor
from rnnstream.tracing.tracer import Link, active, values_in

INT64 = np.dtype(np.int64)


def as_operand(value: Any) -> Operand:
    if isinstance(value, Tensor | Weight | np.ndarray):
        return value
    return sizes.as_array(value) if isinstance(value, Size | tuple | list) else np.asarray(value)


def dtype_of(x: Operand) -> np.dtype[Any]:
    return (INT64 if sizes.are_whole(x) else FLOAT32) if sizes.is_symbolic(x) else x.dtype


def as_tensor(x: Operand) -> Tensor:
    tracer = active()
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Weight) or not sizes.is_symbolic(x):
        is_exact = isinstance(x, np.ndarray) and x.dtype.kind in "iub" and bool(np.all(abs(x.astype(float)) < 2**24))
        return Tensor(tracer.lift(x), x.dtype, is_exact=is_exact)

    def address(size: Any) -> int:
        length = sizes.length_of(size) if isinstance(size, Size) else None
        if length is None or not length.growth:
            return int(tracer.lift(np.array(size if length is None else sizes.as_int(size))))
        # As a number, a length is the count of its steps.
        if ("count", length) not in tracer.shared:
            ones = Tensor(tracer.lift(np.ones(1)), places=(Place(0, Size(length)),))
            tracer.assume(length)
            tracer.shared["count", length] = along_time.fold(ones, "sum").addresses[0]
        return int(tracer.shared["count", length])

    return Tensor(np.array([address(size) for size in x.flat], np.int64).reshape(x.shape), dtype_of(x))


def constant(step: str, setting: Any, *operands: Any) -> Any:
    result = derive(step, setting, *operands)
    return sizes.as_array(result) if sizes.is_symbolic(result) else result


def reshape(x: Operand, shape: Sequence[Dim]) -> Any:
    dims = [dim if isinstance(dim, Size) else int(dim) for dim in shape]
    if isinstance(x, Tensor) or any(isinstance(dim, Size) for dim in dims):
        return reshaped(as_tensor(x), dims)
    return constant("reshape", tuple(dims), x)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Any:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    if not isinstance(x, Tensor):
        return x if order == tuple(range(x.ndim)) else constant("transpose", order, x)
    return x.moved(x.addresses.transpose(order), [order.index(axis) for axis in range(x.ndim)])


def moveaxis(x: Operand, source: Any, destination: Any) -> Any:
    sources, targets = normalize_axis_tuple(source, x.ndim), normalize_axis_tuple(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return transpose(x, order)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Any:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(x, order)


def expand_dims(x: Operand, axis: Any) -> Any:
    ndim = x.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, ndim)
    kept = [index for index in range(ndim) if index not in added]
    shape = x.addresses.shape if isinstance(x, Tensor) else x.shape
    shape = tuple(1 if index in added else shape[kept.index(index)] for index in range(ndim))
    return x.moved(x.addresses.reshape(shape), kept) if isinstance(x, Tensor) else reshape(x, shape)


def static_along(x: Tensor, axes: Sequence[int], what: str) -> Tensor:
    """For an operation that has no rule for time or the batch along these axes."""
    if x.batch and x.batch.axis in axes:
        active().cross_batch(f"{what} the rows of the batch")
        x = x.without(x.batch)
    if x.has_time_at(*axes):
        active().no_rule(f"{what} the steps of a sequence")
    return x


def squeeze(x: Operand, axis: Any = None) -> Any:
    if axis is None:
        axis = [index for index, size in enumerate(x.shape) if sizes.is_equal(size, 1)]
    axes = normalize_axis_tuple(axis, x.ndim)
    kept = [index for index in range(x.ndim) if index not in axes]
    if isinstance(x, Tensor):
        x = static_along(x, axes, "squeezes out")
        return x.moved(x.addresses.squeeze(axes), [kept.index(a) if a in kept else None for a in range(x.ndim)])
    if any(x.shape[index] != 1 for index in axes):
        raise ValueError(f"it squeezes axes {axes} of shape {x.shape}")
    return reshape(x, [x.shape[index] for index in kept])


def with_ndim(x: Operand, ndim: int) -> Any:
    return expand_dims(x, range(ndim - x.ndim)) if x.ndim < ndim else x


def _less_written_length(x: Tensor, axis: int, size: Size) -> Tensor:
    """A source that fixes its length may repeat something that many times."""
    tracer, count = active(), x.addresses.shape[axis]
    first = x.addresses.take([0], axis)
    if not size.has_time:
        tracer.cross_batch("pairs the rows of the batch with an axis of fixed size")
    if sizes.declared(size) == count and (x.addresses == first).all() and x.addresses.min() >= 0:
        return x.changed(addresses=first)
    if sizes.declared(size) != count or not tracer.is_constant(x.addresses):
        tracer.no_rule("pairs the steps of a sequence with an axis of fixed size")
    numbers = tracer.numbers(tracer.constant_at(x.addresses))
    if not (numbers == numbers.take([0], axis)).all():
        tracer.no_rule("has a constant for each step")
    return x.changed(addresses=first)


def _folded_like(constant: Tensor, others: list[Tensor]) -> Tensor:
    """A constant that is repeated along an axis of both time and the batch fits however they are folded there."""
    time, batch = constant.time, constant.batch
    if not (time and batch and time.axis == batch.axis and constant.addresses.shape[time.axis] == 1):
        return constant
    for x in others:
        if x.shape[time.axis] == constant.shape[time.axis] and not active().is_constant(x.addresses):
            shape = tuple(x.addresses.shape[a] if a == time.axis else n for a, n in enumerate(constant.addresses.shape))
            return constant.changed(addresses=np.broadcast_to(constant.addresses, shape), places=x.places)
    return constant


def aligned(operands: Sequence[Operand], except_axis: int | None = None) -> list[Tensor]:
    """Tensors of one rank with the same facts, whose addresses broadcast. `except_axis` is left as it is."""
    tracer, ndim = active(), max(operand.ndim for operand in operands)
    tensors = [along_time.settled(with_ndim(as_tensor(operand), ndim)) for operand in operands]
    if not any(x.places for x in tensors):
        return tensors
    tensors = [_folded_like(x, tensors) if tracer.is_constant(x.addresses) else x for x in tensors]
    if len({(x.time.inner, x.addresses.shape[x.time.axis]) for x in tensors if x.time}) > 1:
        tensors = [along_time.on_own_axis(x) if x.time else x for x in tensors]
    timed = [x for x in tensors if x.time]
    if len({x.time.axis for x in timed if x.time}) > 1:
        tracer.no_rule("pairs the steps of a sequence with each other")
    directions = {x.flipped for x in timed if tracer.is_timed(x.addresses)}
    if len(directions) > 1:
        tracer.no_rule("joins a sequence with a reversed one")
    for x in timed[1:]:
        sizes.unify(timed[0].length, x.length)
    layouts = {
        (
            tuple((p.axis, p.inner, p.size.has_time) for p in x.places if p.axis == x.batch.axis),
            x.addresses.shape[x.batch.axis],
        )
        for x in tensors
        if x.batch
    }
    # A constant fits the rows in any order.
    batched = sorted((x for x in tensors if x.batch), key=lambda x: tracer.is_constant(x.addresses))
    orders = {x.batch.order for x in batched if x.batch and not tracer.is_constant(x.addresses)}
    if (
        len(layouts) > 1
        or len(orders) > 1
        or any(
            x.time and x.batch is None and x.time.axis == b.batch.axis for x in timed for b in batched[:1] if b.batch
        )
    ):
        tracer.cross_batch("pairs the rows of the batch with each other")
        tensors, batched = [x.without(x.batch) if x.batch else x for x in tensors], []
        timed = [x for x in tensors if x.time]
    both = [x for x in batched if x.time]
    found = both[0].places if both else [p for group in (batched, timed) for x in group[:1] for p in x.places]
    found = [p._replace(order=min(orders)) if p.size.batch and orders else p for p in found]
    places = tuple(sorted(found, key=lambda place: place.axis))
    for place in places:
        owner = next(x for x in tensors if any(p.axis == place.axis for p in x.places))
        for index, x in enumerate(tensors):
            if (
                place.axis != except_axis
                and x.addresses.shape[place.axis] > 1
                and all(p.axis != place.axis for p in x.places)
            ):
                if place.size.batch and tracer.batch_is_one:
                    places = tuple(p for p in places if p is not place)
                else:
                    tensors[index] = _less_written_length(x, place.axis, owner.shape[place.axis])  # type: ignore[arg-type]
    return [x.changed(places=places, flipped=True in directions) for x in tensors]


def broadcast_to(x: Operand, shape: Sequence[Dim]) -> Any:
    """Sizes of 1 in `shape` leave an axis as it is."""
    tracer, places = active(), []
    for axis, dim in enumerate(shape):
        if isinstance(dim, Size) and dim.batch and dim.has_time:
            places += [Place(axis, sizes.BATCH), Place(axis, Size(dim.length))]
        elif isinstance(dim, Size):
            places.append(Place(axis, dim if dim.has_time else sizes.BATCH))
    statics = tuple(
        int(dim) if not isinstance(dim, Size) else 1 if dim.has_time else dim.length.values[0] for dim in shape
    )
    if not isinstance(x, Tensor) and not any(isinstance(dim, Size) for dim in shape):
        return constant("broadcast", np.broadcast_shapes(x.shape, statics), x)
    if len(places) > len({bool(place.size.batch) for place in places}):
        tracer.cross_batch("pairs the rows of the batch with each other") if places[-1].size.batch else None
        tracer.no_rule("pairs the steps of a sequence with each other")
    places = [place._replace(inner=statics[place.axis]) for place in places]
    for place in places:
        if place.size.has_time:
            tracer.assume(place.size.length)
    x = with_ndim(as_tensor(x), len(shape))
    # Along an axis that already has its size, time and the batch stay as they are laid out.
    kept = {axis for axis, dim in enumerate(shape) if isinstance(dim, Size) and x.shape[axis - len(shape)] == dim}
    statics = tuple(1 if axis in kept else size for axis, size in enumerate(statics))
    target = Tensor(np.broadcast_to(np.int64(0), statics), places=tuple(p for p in places if p.axis not in kept))
    x, target = aligned([x, target])
    full = np.broadcast_shapes(x.addresses.shape, target.addresses.shape)
    tracer.reserve(math.prod(full))
    return x.changed(addresses=np.broadcast_to(x.addresses, full))


def joined_along_static_axis(operands: Sequence[Operand], axis: int) -> Any:
    if not any(isinstance(operand, Tensor) for operand in operands):
        arrays = [
            a.astype(object) if any(map(sizes.is_symbolic, operands)) and isinstance(a, np.ndarray) else a
            for a in operands
        ]
        return constant("concatenate", axis, *arrays)
    tensors = aligned([static_along(as_tensor(x), [axis], "joins") for x in operands], axis)
    if len({x.ndim for x in operands}) > 1:
        raise ValueError(f"it joins shapes {[x.shape for x in operands]}")
    for place in tensors[0].places:
        if any(x.shape[place.axis] == 1 and sizes.declared(tensors[0].shape[place.axis]) != 1 for x in operands):
            static_along(tensors[0], [place.axis], "joins an axis of length 1 with")
    tracer = active()
    tracer.reserve(sum(x.addresses.size for x in tensors))
    dtype = np.result_type(*(x.dtype for x in tensors))
    addresses: Array = np.concatenate([x.addresses for x in tensors], normalize_axis_index(axis, tensors[0].ndim))
    head = tensors[0].addresses
    if len(tensors) == 2 and not tensors[0].time and head.size and values_in(head) <= tracer.inputs.keys():
        # What ends such a join is what a cache at its start would go on with.
        tail = addresses.take(range(-head.shape[axis], 0), axis)
        tracer.joins.append(Link(head.reshape(-1), tail.reshape(-1), None))
    return tensors[0].changed(addresses=addresses, dtype=dtype, is_exact=all(x.is_exact for x in tensors))
