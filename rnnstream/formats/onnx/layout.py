"""The ONNX operators that make shapes or move elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rnnstream.common.arrays import FLOAT32
from rnnstream.tracing import along_time, indexing, rows, sizes, subscripts
from rnnstream.tracing.constants import dims_in, fixed, number_in
from rnnstream.tracing.elementwise import astype
from rnnstream.tracing.layout import (
    aligned,
    broadcast_to,
    dtype_of,
    expand_dims,
    reshape,
    squeeze,
    transpose,
)
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.sizes import ENDLESS
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError, active


def reshape_to(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    return reshape(x, [x.shape[axis] if dim == 0 and not allowzero else dim for axis, dim in enumerate(dims_in(shape))])


def strided_slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    count = len(dims_in(starts))
    settings = starts, ends, range(count) if axes is None else axes, [1] * count if steps is None else steps
    for start, end, axis, step in zip(*map(dims_in, settings), strict=True):
        if step < 0 and isinstance(start, int) and isinstance(x.shape[axis], int):
            start = max(start, -x.shape[axis])
        # ONNX Runtime takes the largest integer to mean the end that the step leads to.
        x = indexing.slice_along(x, axis, start, None if isinstance(end, int) and end >= ENDLESS else end, step)
    return x


def split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Any, ...]:
    size = x.shape[axis]
    part = -(-size // num_outputs)
    counts = [*[part] * (num_outputs - 1), size - part * (num_outputs - 1)] if split is None else dims_in(split)
    return tuple(indexing.split(x, counts, axis))


def pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise UnsupportedError(f"mode {mode!r}")
    amounts, axes = dims_in(pads), range(x.ndim) if axes is None else dims_in(axes)
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        x = pad_along(x, axis, before, after, mode, 0 if value is None or np.shape(value) == (0,) else value)
    return x


def tile(x: Any, repeats: Any) -> Any:
    for axis, count in zip(range(x.ndim), dims_in(repeats), strict=True):
        x = indexing.repeat_along(x, axis, count, True)
    return x


def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    leading = [
        expand_dims(indexing.arange(0, x.shape[axis]), [other for other in range(indices.ndim - 1) if other != axis])
        for axis in range(batch_dims)
    ]
    return subscripts.getitem(x, (*leading, *(indexing.take(indices, k, -1) for k in range(indices.shape[-1]))))


def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    parts = [indexing.take(indices, k, -1) for k in range(indices.shape[-1])]
    if isinstance(x, Tensor) and isinstance(indices, Tensor) and not x.flipped:
        # PyTorch's `x[:, k] = y` lists every row and step, each of which stays where it is.
        own = [p.axis for p in x.places if p.axis < len(parts) and rows.counts_along(parts[p.axis], x.shape[p.axis])]
        _, spread = aligned([expand_dims(parts[0], range(parts[0].ndim, updates.ndim)), updates])
        if len(own) == len(x.places) == len(indices.places) == len(spread.places) and not spread.flipped:
            zeros = np.zeros(parts[0].addresses.shape, np.int64)
            places = tuple(zeros if k in own else fixed(part.changed(places=())) for k, part in enumerate(parts))
            return _within_each_frame(along_time.settled(x), places, spread, reduction)
    return subscripts.scattered(x, tuple(map(fixed, parts)), updates, reduction)


def scatter_elements(x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none") -> Any:
    if (order := rows.order_in(indices)) is not None and rows.order_in(updates) == () and reduction == "none":
        return rows.inverse(order)
    axis, free = normalize_axis_index(axis, x.ndim), indices.places if isinstance(indices, Tensor) else ()
    scatter: Callable[..., Any] = subscripts.scattered
    if free and all(p.axis != axis and indices.shape[p.axis] == x.shape[p.axis] for p in free):
        x, _, updates = aligned([x, indices, updates], axis)
        indices, scatter = indices.changed(places=()), _within_each_frame
    places: list[Any] = list(np.indices(fixed(indices).shape, sparse=True))
    places[axis] = fixed(indices)
    return scatter(x, tuple(places), updates, reduction)


def _within_each_frame(x: Tensor, places: tuple[Any, ...], updates: Tensor, reduction: str) -> Any:
    if x.batch and updates.batch and x.batch.order != updates.batch.order:
        active().cross_batch("pairs the rows of the batch with each other")
    y = subscripts.scattered(x.changed(places=()), places, updates.changed(places=()), reduction)
    return y.changed(places=x.places)


def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, channels, height, width), block = x.shape, blocksize
    depth, order = {"DCR": ([block, block, -1], [0, 3, 4, 1, 5, 2]), "CRD": ([-1, block, block], [0, 1, 4, 2, 5, 3])}[
        mode
    ]
    moved = transpose(reshape(x, [batch, *depth, height, width]), order)
    return reshape(moved, [batch, channels // block**2, height * block, width * block])


def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, channels, height, width), block = x.shape, blocksize
    order = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}[mode]
    moved = transpose(reshape(x, [batch, channels, height // block, block, width // block, block]), order)
    return reshape(moved, [batch, channels * block**2, height // block, width // block])


def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    wanted: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = 0,
    **others: Any,
) -> Any:
    """Only where it repeats each element a whole number of times."""
    rule = coordinate_transformation_mode, nearest_mode.partition("_")[0]
    repeats = mode == "nearest" and rule in (("asymmetric", "floor"), ("half_pixel", "round"))
    if not repeats or any(value not in (0, "stretch") for value in others.values()) or wanted is scales:
        raise UnsupportedError("more than a repetition")
    counts = dims_in(scales) if wanted is None else [a // b for a, b in zip(dims_in(wanted), x.shape, strict=True)]
    for axis, count in zip(range(x.ndim), counts, strict=True):
        if count != int(count) or count < 1 or (wanted is not None and count * x.shape[axis] != dims_in(wanted)[axis]):
            raise UnsupportedError("more than a repetition")
        x = indexing.repeat_along(x, axis, int(count), False)
    return x


def constant(**value: Any) -> Any:
    ((name, content),) = value.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise UnsupportedError(name)
    return content if name == "value" else np.array(content, FLOAT32 if "float" in name else np.int64)


def range_of(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    return astype(indexing.arange(*map(number_in, (start, limit, delta))), dtype_of(delta))


def flatten(x: Any, *, axis: int = 1) -> Any:
    return reshape(x, [count_of(x.shape[:axis]), count_of(x.shape[axis:])])


# The inputs of each whose elements it only moves.
MOVES = {"Concat": slice(None), "Where": slice(1, 3), "ScatterND": slice(0, 3, 2)}
MOVES |= dict.fromkeys(
    ["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Identity"], slice(1)
)
MOVES |= dict.fromkeys(("GatherND", "Expand", "Tile", "Cast"), slice(1))

OPERATORS: dict[str, Callable[..., Any]] = {
    "Constant": constant,
    "ConstantOfShape": lambda shape, *, value=None: broadcast_to(
        np.zeros((), FLOAT32) if value is None else value.reshape(()), dims_in(shape)
    ),
    "Range": range_of,
    "Shape": lambda x, *, start=0, end=None: sizes.as_array(x.shape[start:end]),
    "Size": lambda x: sizes.as_array(count_of(x.shape)),
    "Identity": lambda x: x,
    "Reshape": reshape_to,
    "Flatten": flatten,
    "Squeeze": lambda x, axes=None: squeeze(x, None if axes is None else dims_in(axes) or None),
    "Unsqueeze": lambda x, axes: expand_dims(x, dims_in(axes)),
    "Transpose": lambda x, *, perm=None: transpose(x, perm),
    "Expand": lambda x, shape: broadcast_to(x, dims_in(shape)),
    "Tile": tile,
    "Slice": strided_slice,
    "Split": split,
    "Concat": lambda *parts, axis: indexing.concatenate(parts, axis),
    "Pad": pad,
    "Gather": lambda x, indices, *, axis=0: indexing.take(x, indices, axis),
    "GatherElements": lambda x, indices, *, axis=0: indexing.gather(x, indices, axis),
    "GatherND": gather_nd,
    "ScatterND": scatter_nd,
    "ScatterElements": scatter_elements,
    "Scatter": scatter_elements,
    "ReverseSequence": lambda x, lengths, *, batch_axis=1, time_axis=0: indexing.reversed_within(
        x, lengths, time_axis, batch_axis
    ),
    "Resize": resize,
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
}
