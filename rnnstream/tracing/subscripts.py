"""NumPy's rules for a key of several parts, in reading and in writing."""

import math
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.tracing import layout, sizes
from rnnstream.tracing.elementwise import BOOL, add, apply, multiply
from rnnstream.tracing.indexing import concatenate, from_own_rows, slice_along, take, take_along_axis
from rnnstream.tracing.layout import as_operand, expand_dims, moveaxis, reshape, squeeze
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import UnsupportedError, active


def getitem(x: Operand, key: Any) -> Any:
    items = [
        item if item is None or item is ... or isinstance(item, slice) else as_operand(item)
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    items = [
        part for item in items for part in (_true_places(item) if getattr(item, "dtype", None) == BOOL else [item])
    ]
    given = sum(item is not None and item is not ... for item in items)
    if given > x.ndim:
        raise IndexError(f"{given} indices are too many for shape {x.shape}")
    at = next((index for index, item in enumerate(items) if item is ...), len(items))
    # Even an ellipsis that stands for no axes keeps the arrays around it apart.
    sides = [any(isinstance(item, Tensor | np.ndarray) for item in side) for side in (items[:at], items[at + 1 :])]
    items[at : at + 1] = [slice(None)] * (x.ndim - given)
    arrays: dict[int, Any] = {}
    for axis, item in enumerate(items):
        if item is None:
            x = expand_dims(x, axis)
        elif isinstance(item, slice):
            x = slice_along(x, axis, item.start, item.stop, sizes.as_int(1 if item.step is None else item.step))
        else:
            arrays[axis] = item
    return _indexed(x, arrays, all(sides)) if arrays else x


def _true_places(mask: Any) -> tuple[Array, ...]:
    if isinstance(mask, Tensor):
        raise UnsupportedError("a boolean index from the data, whose result has no fixed size (use where)")
    return np.nonzero(mask)


def _for_each_row(x: Operand, wide: dict[int, Any]) -> Any:
    """x[arange(B), indices] and the like, with the axes of the indices first."""
    batch = x.batch.axis if isinstance(x, Tensor) and x.batch else None
    own = wide.get(batch) if batch is not None else None
    if own is None or (isinstance(own, Tensor) == active().batch_is_one):
        return None
    ((axis, indices),) = (item for item in wide.items() if item[0] != batch)
    rowwise = (
        from_own_rows(moveaxis(x, [batch, axis], [0, 1]), own, 0)
        if isinstance(own, Tensor)
        else take(moveaxis(x, [batch, axis], [0, 1]), own, 0)
    )
    if rowwise is None:
        return None
    ndim = max(own.ndim, indices.ndim)
    indices = expand_dims(layout.with_ndim(indices, ndim), range(1 - x.ndim, 0))
    return squeeze(take_along_axis(layout.with_ndim(rowwise, indices.ndim), indices, ndim), ndim)


def _indexed(x: Operand, arrays: dict[int, Any], are_apart: bool) -> Any:
    """NumPy's indexing by several arrays, which broadcast."""
    axes = list(arrays)
    target = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) and not are_apart else 0
    for axis in reversed([axis for axis in axes if not arrays[axis].ndim]):
        x = take(x, arrays[axis], axis)
    wide = {
        axis - sum(other < axis and not arrays[other].ndim for other in axes): arrays[axis]
        for axis in axes
        if arrays[axis].ndim
    }
    if not wide:
        return x
    if len(wide) == 2 and (paired := _for_each_row(x, wide)) is not None:
        return moveaxis(paired, range(count := paired.ndim - x.ndim + 2), range(target, target + count))
    x, flat = moveaxis(x, list(wide), range(target, target + len(wide))), next(iter(wide.values()))
    if len(wide) > 1:
        flat, counts = 0, [sizes.as_int(size) for size in x.shape[target : target + len(wide)]]
        for indices, count in zip(wide.values(), counts, strict=True):
            flat = add(multiply(flat, count), take(np.arange(count), indices, 0))
        x = reshape(x, [*x.shape[:target], math.prod(counts), *x.shape[target + len(wide) :]])
    return take(x, flat, target)


def scattered(x: Operand, indices: tuple[Array, ...], updates: Operand, reduction: str = "none") -> Any:
    """`x` with `x[indices] = updates`, or with the two joined by "add", "mul", "min", "max" or "mean"."""
    lead, rest = [sizes.as_int(size) for size in x.shape[: len(indices)]], x.shape[len(indices) :]
    places = np.arange(math.prod(lead)).reshape(lead)[indices]
    if places.shape != updates.shape[: places.ndim] or reduction not in ("none", "add", "mul", "min", "max", "mean"):
        raise ValueError("its updates or its reduction are impossible")
    y, updates = reshape(x, [math.prod(lead), *rest]), reshape(updates, [places.size, *rest])
    places, pending = places.reshape(-1), np.arange(places.size)
    while len(pending):
        # A reduction takes one update for each place at a time.
        now = pending if reduction == "none" else pending[np.unique(places[pending], return_index=True)[1]]
        new, sources = take(updates, now, 0), np.arange(math.prod(lead))
        if reduction != "none":
            new = apply(reduction.replace("mean", "add"), take(y, places[now], 0), new)
        sources[places[now]] = len(sources) + np.arange(len(now))
        y, pending = take(concatenate([y, new]), sources, 0), np.setdiff1d(pending, now, True)
    if reduction == "mean":
        if layout.dtype_of(x).kind != "f":
            raise UnsupportedError("a mean of integers")
        y = apply("div", y, expand_dims(np.bincount(places, minlength=math.prod(lead)) + 1.0, range(1, y.ndim)))
    return reshape(y, x.shape)
