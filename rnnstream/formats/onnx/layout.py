"""The ONNX operators that make shapes or move elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rnnstream.common.arrays import FLOAT32
from rnnstream.tracing import indexing, sizes
from rnnstream.tracing.constants import dims_in, fixed, number_in
from rnnstream.tracing.elementwise import astype
from rnnstream.tracing.layout import broadcast_to, dtype_of, expand_dims, reshape, squeeze, transpose
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.sizes import ENDLESS
from rnnstream.tracing.tracer import UnsupportedError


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
        x = indexing.pad_along(x, axis, before, after, mode, 0 if value is None or np.shape(value) == (0,) else value)
    return x


def tile(x: Any, repeats: Any) -> Any:
    for axis, count in zip(range(x.ndim), dims_in(repeats), strict=True):
        x = indexing.repeat_along(x, axis, count, True)
    return x


def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    for other, size in enumerate(indices.shape):
        x = x if other == normalize_axis_index(axis, x.ndim) else indexing.slice_along(x, other, 0, size)
    return indexing.take_along_axis(x, indices, axis)


def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    leading = [
        expand_dims(indexing.arange(0, x.shape[axis]), [other for other in range(indices.ndim - 1) if other != axis])
        for axis in range(batch_dims)
    ]
    return indexing.getitem(x, (*leading, *(indexing.take(indices, k, -1) for k in range(indices.shape[-1]))))


def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    return indexing.scattered(x, tuple(np.moveaxis(fixed(indices), -1, 0)), updates, reduction)


def scatter_elements(x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none") -> Any:
    places: list[Any] = list(np.indices(fixed(indices).shape, sparse=True))
    places[axis] = fixed(indices)
    return indexing.scattered(x, tuple(places), updates, reduction)


def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (rows, channels, height, width), block = x.shape, blocksize
    depth, order = {"DCR": ([block, block, -1], [0, 3, 4, 1, 5, 2]), "CRD": ([-1, block, block], [0, 1, 4, 2, 5, 3])}[
        mode
    ]
    moved = transpose(reshape(x, [rows, *depth, height, width]), order)
    return reshape(moved, [rows, channels // block**2, height * block, width * block])


def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (rows, channels, height, width), block = x.shape, blocksize
    order = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}[mode]
    moved = transpose(reshape(x, [rows, channels, height // block, block, width // block, block]), order)
    return reshape(moved, [rows, channels * block**2, height // block, width // block])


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
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "ScatterND": scatter_nd,
    "ScatterElements": scatter_elements,
    "Scatter": scatter_elements,
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
}
