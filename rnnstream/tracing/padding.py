"""Pads any kind of axis."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rnnstream.common.limits import LARGEST_TENSOR, check_limit
from rnnstream.graph.lengths import Length
from rnnstream.tracing import along_time, layout, sizes
from rnnstream.tracing.elementwise import where
from rnnstream.tracing.indexing import concatenate, flip, ones_along_time, slice_along, take
from rnnstream.tracing.layout import as_operand, as_tensor, reshape
from rnnstream.tracing.sizes import Dim
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import active


def pad_along(x: Operand, axis: int, before: Dim, after: Dim, mode: str = "constant", value: Any = 0) -> Any:
    """Negative amounts crop. `mode` is as for `numpy.pad`."""
    axis, front = normalize_axis_index(axis, x.ndim), sizes.as_int(before)
    if front == 0 and after == 0:
        return x
    if isinstance(x, Tensor) and x.has_time_at(axis):
        return _padded_in_time(along_time.on_own_axis(x), axis, front, sizes.length_of(after), mode, as_operand(value))
    x = layout.static_along(x, [axis], "pads") if isinstance(x, Tensor) else x
    count, back = x.shape[axis], sizes.as_int(after)
    assert isinstance(count, int)
    check_limit("The size of a padded axis", count + front + back, LARGEST_TENSOR)
    if count + front + back < 0:
        raise ValueError(f"it crops more than its axis of {count}")
    if mode != "constant":
        kept = np.arange(count)[max(-front, 0) : max(count + min(back, 0), 0)]
        return take(x, np.pad(kept, (max(front, 0), max(back, 0)), mode), axis)  # type: ignore[call-overload]
    places, fill = np.arange(-front, count + back), as_operand(value)
    if isinstance(fill, np.ndarray) and fill.dtype != object and np.isfinite(fill).all():
        fill = fill.astype(layout.dtype_of(x))
    border = (
        layout.broadcast_to(reshape(fill, [1] * x.ndim), [*x.shape[:axis], 1, *x.shape[axis + 1 :]])
        if not isinstance(x, Tensor) or isinstance(fill, Tensor)
        else None
    )
    if border is None:
        assert isinstance(x, Tensor)
        lifted = as_tensor(fill).addresses.reshape(())
        x = along_time.settled(x) if lifted else x
        shape = (*x.addresses.shape[:axis], 1, *x.addresses.shape[axis + 1 :])
        wider = x.changed(addresses=np.concatenate([x.addresses, np.broadcast_to(lifted, shape)], axis))
    else:
        wider = concatenate([x, border], axis)
    return take(wider, np.where((places >= 0) & (places < count), places, count), axis)


def _padded_in_time(x: Tensor, axis: int, before: int, after: Length, mode: str, value: Operand) -> Any:
    tracer, zero = active(), Length((0,))
    if after.growth:
        tracer.no_rule("pads by a share of the length")
    front, back = max(before, 0), after.larger(zero)
    if mode == "constant":
        padded = along_time.padded(x, front, back)
        if not isinstance(value, np.ndarray) or value.any():
            padded = where(along_time.padded(ones_along_time(x), front, back), padded, reshape(value, [])).changed(
                dtype=x.dtype
            )
        end = padded.length + after.smaller(zero)
        tracer.assume(end + min(before, 0))
        return along_time.cropped(padded, max(-before, 0), end)
    x, count = (
        _padded_in_time(x, axis, min(before, 0), after.smaller(zero), "constant", np.zeros(())),
        sizes.as_int(sizes.size_of(back)),
    )
    if mode == "edge":
        ends = [take(x, [index], axis) for index in (0, -1)]
        head, tail = (take(end, np.zeros(n, int), axis) for end, n in zip(ends, (front, count), strict=True))
    else:
        skip = int(mode == "reflect")
        first, last = (count, front) if mode == "wrap" else (front, count)
        head = slice_along(x, axis, skip, skip + first)
        tail = slice_along(x, axis, -last - skip, -skip or None) if last else slice_along(x, axis, 0, 0)
        head, tail = (tail, head) if mode == "wrap" else (flip(head, axis), flip(tail, axis))
    return concatenate([head, x, tail], axis)
