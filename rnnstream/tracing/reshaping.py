"""The rule for a reshape: time and the batch keep their place among the flattened elements."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul

import numpy as np

from rnnstream.graph.lengths import Length
from rnnstream.tracing import along_time, sizes
from rnnstream.tracing.sizes import Dim, Size
from rnnstream.tracing.tensor import Place, Tensor
from rnnstream.tracing.tracer import active


def count_of(shape: Sequence[Dim]) -> Dim:
    return reduce(mul, shape, 1)


def _before(x: Tensor, place: Place) -> int:
    """The addresses that come before it in the flattened order."""
    return math.prod(x.addresses.shape[: place.axis + 1]) // place.inner


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    tracer, dims = active(), list(shape)
    if not x.places and not any(isinstance(dim, Size) for dim in dims):
        return x.changed(addresses=x.addresses.reshape(dims))
    if not x.addresses.size:
        tracer.no_rule("reshapes an empty tensor")
    is_written_in = x.time and not any(isinstance(dim, Size) and dim.has_time for dim in dims)
    steps = sizes.declared(x.time.size) if x.time and is_written_in else None
    if -1 in dims:
        total = count_of(x.without(x.time).shape) * steps if steps else count_of(x.shape)
        known = count_of([dim for index, dim in enumerate(dims) if index != dims.index(-1)])
        dims[dims.index(-1)] = total // known
        if not isinstance(known, Size) or not known.has_time:
            tracer.assume(_length(total) % (_length(known).constant or 1), exact=True)
    if steps and x.time:
        dims = _with_time_found(x, dims, steps)
    x, statics = _with_static_sizes(x, dims)
    ends, places = np.cumprod([1, *statics]).tolist(), list[Place]()
    for place in x.places:
        before, is_batch = _before(x, place), bool(place.size.batch)
        axes = [
            axis for axis, dim in enumerate(dims) if isinstance(dim, Size) and (dim.batch if is_batch else dim.has_time)
        ]
        if is_batch and tracer.batch_is_one:
            axes = [axis for axis, dim in enumerate(dims) if dim == 1 and ends[axis] == before][:1]
        fits = len(axes) == 1 and before % ends[axes[0]] == 0 and ends[axes[0] + 1] % before == 0
        if fits and (tracer.batch_is_one or not places or places[0].axis <= axes[0]):
            places.append(place._replace(axis=axes[0], inner=ends[axes[0] + 1] // before))
        elif is_batch or fits:
            tracer.cross_batch("reshapes elements from one row of the batch into another")
        else:
            tracer.no_rule("reshapes the steps of a sequence into another axis")
    return x.changed(addresses=x.addresses.reshape(statics), places=tuple(sorted(places, key=lambda p: p.axis)))


def _length(dim: Dim) -> Length:
    return active().canonical(dim.length) if isinstance(dim, Size) else Length((int(dim),))


def _with_time_found(x: Tensor, dims: list[Dim], steps: int) -> list[Dim]:
    """A source that fixes its length writes it as a number. Time is in the axis that spans its place."""
    assert x.time
    before, ends = _before(x, x.time), np.cumprod([1, *(_length(dim).values[0] for dim in dims)]).tolist()
    axes = [a for a in range(len(dims)) if before % ends[a] == 0 and ends[a + 1] % (before * steps) == 0]
    if not axes:
        # Several steps may have been stacked into each of fewer.
        for axis, dim in enumerate(dims):
            if ends[axis] == before and isinstance(dim, int) and 1 < dim < steps and steps % dim == 0:
                return [x.time.size // (steps // dim) if index == axis else size for index, size in enumerate(dims)]
        active().no_rule("reshapes the steps of a sequence into another axis")
    # One step fits several axes. It takes one of its own if there is any, and leaves the first to an outer batch.
    own = [axis for axis in axes if dims[axis] == steps] or axes
    axis = own[len(own) > 1 and x.places[0] is x.batch and _before(x, x.places[0]) == before]
    return [x.time.size * (dim // steps) if index == axis else dim for index, dim in enumerate(dims)]


def _with_static_sizes(x: Tensor, dims: list[Dim]) -> tuple[Tensor, list[int]]:
    """Each size less time and the batch. Where it has only a share of time, `x` first groups its steps to match."""
    tracer, statics = active(), []
    if any(isinstance(dim, Size) and dim.batch for dim in dims) != bool(x.batch and not tracer.batch_is_one):
        tracer.cross_batch("reshapes to a shape that has a fixed batch size")
    if sum(_length(dim).constant is None for dim in dims) != bool(x.time):
        tracer.no_rule("reshapes to a shape that has a fixed length")
    for length in map(_length, dims):
        if length.constant is None:
            ratio = length.rate / x.length.rate
            if ratio <= 0:
                tracer.no_rule("reshapes to a size that does not grow with the length")
            x = _grouped(x, ratio.denominator)
            sizes.unify(x.length * ratio.numerator, length)
        statics.append(ratio.numerator if length.constant is None else length.constant)
    if math.prod(statics) != x.addresses.size:
        raise ValueError(f"shape {x.shape} does not fit {tuple(dims)}")
    return x, statics


def _grouped(x: Tensor, group: int) -> Tensor:
    """With `group` steps in each, one after another in time's axis."""
    if group == 1:
        return x
    tracer, time = active(), x.time
    assert time
    if x.flipped:
        tracer.no_rule("groups the steps of a reversed sequence")
    if x.batch and x.places[0] is time and _before(x, x.batch) == _before(x, time) and x.batch.axis == time.axis:
        tracer.cross_batch("groups the steps of all rows together")
    tracer.assume(x.length % group, exact=True)
    taps, shape = along_time.taps_of(x, range(group), group, x.length // group), x.addresses.shape
    addresses = np.moveaxis(taps.reshape(group, _before(x, time), -1), 0, 1)
    addresses = addresses.reshape(*shape[: time.axis], -1, *shape[time.axis + 1 :])
    outer = x.places[: x.places.index(time) + 1]
    places = tuple(p._replace(inner=p.inner * group) if p in outer and p.axis == time.axis else p for p in x.places)
    return x.changed(addresses=addresses, places=places).with_length(x.length // group, None)
