"""PyTorch's functions and methods as traced operations, by their names. A method's tensor is its first argument."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnstream.common.arrays import FLOAT32, FLOAT64
from rnnstream.formats.torch import neural, recurrent
from rnnstream.formats.torch.recurrent import Packing
from rnnstream.tracing import (
    elementwise,
    formulas,
    indexing,
    layout,
    norms,
    products,
    reductions,
    rows,
    sizes,
    subscripts,
    windows,
)
from rnnstream.tracing.constants import fixed, inputs_behind
from rnnstream.tracing.elementwise import add, apply, astype, divide, multiply, subtract, where
from rnnstream.tracing.layout import as_operand, broadcast_to, dtype_of, expand_dims, moveaxis, reshape, swapaxes
from rnnstream.tracing.numpy_names import FUNCTIONS as NUMPY
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.sizes import Size
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError

DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
}


class Extreme(NamedTuple):
    values: Any
    indices: Any


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    """Sizes come one by one, or as one sequence."""
    items = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
    return [item if isinstance(item, int | Size) else fixed(item).item() for item in items]


def to(x: Any, *arguments: Any, dtype: Any = None, copy: bool = False) -> Any:
    for target in (*arguments, dtype):
        if isinstance(target, str) and target.endswith("Tensor"):
            target = getattr(torch, target.rpartition(".")[2])
        if isinstance(target, type):
            target = {int: torch.int64, float: torch.float64, bool: torch.bool}.get(target) or vars(torch)[
                target.__name__
            ].dtype
        if isinstance(target, torch.dtype) or hasattr(target, "shape"):
            if isinstance(target, torch.dtype) and target not in DTYPES:
                raise UnsupportedError(f"a cast to {target}")
            wanted = DTYPES[target] if isinstance(target, torch.dtype) else dtype_of(target)
            x = x if wanted == dtype_of(x) else astype(x, wanted)
    return x


def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    fill = as_operand(fill_value)
    return broadcast_to(to(astype(fill, FLOAT32) if isinstance(fill_value, float) else fill, dtype), _listed((size,)))


def _filled(value: float) -> Callable[..., Any]:
    return lambda *shape, size=None, dtype=None: full(_listed(shape) if size is None else size, value, dtype=dtype)


def _like(x: Any, size: Any, value: Any, dtype: Any = None) -> Any:
    return full(size, value, dtype=x if dtype is None else dtype)


def arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, end, step = (
        (start, *bounds, step) if len(bounds) == 1 and end is None else (*bounds, *(start, end, step)[len(bounds) :])
    )
    if any(map(inputs_behind, (start, end, step))):
        raise UnsupportedError("a length that depends on the data (take it from the padded batch's shape)")
    numbers = indexing.arange(
        *(bound if isinstance(bound, int | float | Size) else fixed(bound).item() for bound in (start, end, step))
    )
    return to(astype(numbers, FLOAT32) if dtype_of(numbers) == FLOAT64 and dtype is None else numbers, dtype)


def as_tensor(data: Any, dtype: Any = None) -> Any:
    if isinstance(data, tuple | list) and any(isinstance(item, Tensor | Size) for item in data):
        return to(indexing.stack(data), dtype)
    if not isinstance(data, Tensor | Size):
        raise UnsupportedError("data that PyTorch must convert")
    return to(as_operand(data), dtype)


def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    first, end = start_dim % max(input.ndim, 1), end_dim % max(input.ndim, 1) + 1
    return reshape(input, [*input.shape[:first], count_of(input.shape[first:end]), *input.shape[end:]])


def unflatten(input: Any, dim: int, sizes: Any) -> Any:
    return reshape(input, [*input.shape[: dim % input.ndim], *sizes, *input.shape[dim % input.ndim + 1 :]])


def squeeze(input: Any, dim: Any = None) -> Any:
    """With no `dim`, time and the batch stay, even where they have length 1."""
    if dim is None:
        return layout.squeeze(input, [axis for axis, size in enumerate(input.shape) if size == 1])
    return layout.squeeze(
        input, [axis for axis in np.ravel(dim).tolist() if input.ndim and sizes.is_equal(input.shape[axis], 1)]
    )


def expand(x: Any, *shape: Any) -> Any:
    return broadcast_to(x, [1 if size == -1 else size for size in _listed(shape)])


def repeat(x: Any, *counts: Any) -> Any:
    x = layout.with_ndim(x, len(_listed(counts)))
    for axis, count in enumerate(_listed(counts), -len(_listed(counts))):
        x = indexing.repeat_along(x, axis, count, True)
    return x


def split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> list[Any]:
    counts, size = split_size_or_sections, tensor.shape[dim]
    if not isinstance(counts, tuple | list):
        counts = [min(counts, size - start) for start in range(0, sizes.as_int(size), counts)]
    return indexing.split(tensor, counts, dim)


def unbind(input: Any, dim: int = 0) -> list[Any]:
    return [indexing.take(input, index, dim) for index in range(sizes.as_int(input.shape[dim]))]


def roll(input: Any, shifts: Any, dims: Any) -> Any:
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(dims).tolist(), strict=True):
        input = indexing.take(input, np.roll(np.arange(sizes.as_int(input.shape[axis])), shift), axis)
    return input


def unfold(x: Any, dimension: int, size: int, step: int) -> Any:
    return windows.with_taps(x, dimension % x.ndim, windows.Sliding(size, step), 0)


def getitem(x: Any, key: Any) -> Any:
    if isinstance(x, Packing) and key == 0:
        return x.rows
    items = key if isinstance(key, tuple) else (key,)
    # Unlike NumPy, PyTorch applies plain integers before any arrays.
    is_plain = [isinstance(item, int | Size) or getattr(item, "ndim", 1) == 0 for item in items]
    if any(is_plain) and not all(
        plain or item is None or item is ... or isinstance(item, slice)
        for plain, item in zip(is_plain, items, strict=True)
    ):
        x = subscripts.getitem(
            x,
            tuple(
                item if plain or item is ... else slice(None)
                for plain, item in zip(is_plain, items, strict=True)
                if item is not None
            ),
        )
        items = tuple(item for plain, item in zip(is_plain, items, strict=True) if not plain)
    return subscripts.getitem(x, items)


def setitem(x: Any, key: Any, value: Any) -> Any:
    if isinstance(key, Tensor) and key.dtype.kind == "b":
        if np.ndim(value) if not isinstance(value, Tensor) else value.places or value.addresses.size > 1:
            raise UnsupportedError("a mask from the data, and more than one value")
        return where(expand_dims(key, range(key.ndim, x.ndim)), to(as_operand(value), x), x)
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((index for index, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (x.ndim - len(items) + (at < len(items)))
    chosen = [axis for axis, item in enumerate(items) if not (isinstance(item, slice) and item == slice(None))]
    value = broadcast_to(to(as_operand(value), x), getitem(x, tuple(items)).shape)
    if len(chosen) > 1:
        inner = [slice(None) if axis == chosen[0] else item for axis, item in enumerate(items)]
        if isinstance(items[chosen[0]], int | Size):
            del inner[chosen[0]]
        elif not isinstance(items[chosen[0]], slice):
            raise UnsupportedError("an array among several indices")
        outer = (*[slice(None)] * chosen[0], items[chosen[0]])
        return setitem(x, outer, setitem(getitem(x, outer), tuple(inner), value))
    return _put(x, chosen[0], items[chosen[0]], value) if chosen else value


def _put(x: Any, axis: int, item: Any, value: Any) -> Any:
    if isinstance(item, int | Size):
        item, value = slice(item, None if item == -1 else item + 1), expand_dims(value, axis)
    if isinstance(item, slice) and item.step in (None, 1):
        head = indexing.slice_along(x, axis, 0, item.start or 0)
        after = [] if item.stop is None else [indexing.slice_along(x, axis, head.shape[axis] + value.shape[axis])]
        return indexing.concatenate([head, value, *after], axis)
    places = np.arange(sizes.as_int(x.shape[axis]))[item if isinstance(item, slice) else fixed(item)]
    return moveaxis(subscripts.scattered(moveaxis(x, axis, 0), (places,), moveaxis(value, axis, 0)), 0, axis)


def scatter(input: Any, dim: int, index: Any, src: Any = None, value: Any = None) -> Any:
    src = value if src is None else src
    if (order := rows.order_in(index)) is not None and rows.order_in(src) == ():
        return rows.inverse(order)
    if any(
        a != b for axis, (a, b) in enumerate(zip(index.shape, input.shape, strict=True)) if axis != dim % input.ndim
    ):
        raise UnsupportedError("an index that is smaller than the tensor")
    places = expand_dims(np.arange(sizes.as_int(input.shape[dim])), range(1, input.ndim - dim % input.ndim))
    for k, chosen in enumerate(unbind(index, dim)):
        new = indexing.slice_along(src, dim, k, k + 1) if hasattr(src, "shape") else src
        input = where(apply("equal", expand_dims(chosen, dim), places), new, input)
    return input


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, dim=None, keepdim=False, *, dtype=None: to(
        function(to(input, dtype), None if dim in ((), []) else dim, keepdim), dtype
    )


def extreme(largest: bool, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    if other is not None or hasattr(dim, "shape"):
        return apply("max" if largest else "min", input, dim if other is None else other)
    values = (reductions.max if largest else reductions.min)(input, dim, keepdim)
    return values if dim is None else Extreme(values, arg_extreme(largest, input, dim, keepdim))


def arg_extreme(largest: bool, input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return NUMPY["argmax" if largest else "argmin"](input, dim, keepdims=keepdim)


def var(input: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return reductions.var(input, dim, keepdim, int(unbiased) if correction is None else correction)


def sort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Extreme:
    return Extreme(*reductions.top(input, input.shape[dim], dim, descending))


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    divisions = {None: divide, "floor": elementwise.floor_divide, "trunc": elementwise.truncating_divide}
    return divisions[rounding_mode](input, other)


def diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    return NUMPY["diff"](indexing.concatenate([x for x in (prepend, input, append) if x is not None], dim), n, dim)


def einsum(equation: str, *operands: Any) -> Any:
    return products.einsum(equation, *(operands[0] if isinstance(operands[0], tuple | list) else operands))


def _plus_product(input: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    product = multiply(products.matmul(a, b), alpha)
    return add(multiply(input, beta), product) if beta else product


def norm(input: Any, p: Any = None, dim: Any = None, keepdim: bool = False, *, ord: Any = None) -> Any:
    return norms.norm(input, 2 if {p, ord} <= {None, "fro"} else p or ord, dim, keepdim)


def linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    if ord not in (None, "fro") and (input.ndim if dim is None else np.size(dim)) > 1:
        raise UnsupportedError("a norm of a matrix")
    return norm(input, ord, dim, keepdim)


def new(x: Any, *shape: Any) -> Any:
    """A list is data, and anything else a shape."""
    return (
        to(as_operand(np.array(shape[0])), x) if shape and isinstance(shape[0], list) else _like(x, _listed(shape), 0)
    )


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    a, b = (neural.FUNCTIONS["normalize"](x, 2, dim, eps) for x in (x1, x2))
    return reductions.sum(multiply(a, b), dim)


_SAME_AS_NUMPY = (
    "tanh sqrt exp expm1 exp2 log log1p log2 log10 sin cos tan sinh cosh erf erfc floor ceil trunc sign square fmod "
    "reciprocal minimum maximum remainder floor_divide hypot logaddexp isnan isinf isfinite logical_and logical_or "
    "logical_xor logical_not bitwise_and bitwise_or bitwise_xor less less_equal greater greater_equal not_equal expit "
    "matmul dot inner outer hstack vstack deg2rad rad2deg moveaxis swapaxes arctan2 multiply subtract"
)
_NUMPY_NAMES = {"abs": "absolute", "neg": "negative", "sigmoid": "expit", "mul": "multiply", "pow": "power"}
_NUMPY_NAMES |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_NUMPY_NAMES |= {"ge": "greater_equal", "bitwise_not": "invert", "movedim": "moveaxis"}
_NUMPY_NAMES |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_NUMPY_NAMES |= dict.fromkeys(("mm", "bmm", "mv"), "matmul")
_CASTS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32", "byte": "uint8"}
# The results of these may share memory with their first argument.
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("contiguous", "detach", "cpu", "cuda", "data", "requires_grad"), lambda x, *_: x),
    **dict.fromkeys(
        ("view", "reshape"), lambda x, *sizes, shape=None: reshape(x, _listed(sizes) if shape is None else shape)
    ),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: reshape(x, other.shape)),
    **dict.fromkeys(("to", "type", "type_as"), to),
    **dict.fromkeys(("t", "T"), layout.transpose),
    **dict.fromkeys(("expand", "broadcast_to"), expand),
    **{name: partial(to, dtype=getattr(torch, dtype)) for name, dtype in (_CASTS | {"bool": "bool"}).items()},
    **{function.__name__: function for function in (getitem, flatten, unflatten, squeeze, unbind, unfold, split)},
    "split_with_sizes": split,
    "expand_as": lambda x, other: broadcast_to(x, other.shape),
    "unsqueeze": lambda input, dim: expand_dims(input, dim),
    "transpose": lambda input, dim0, dim1: swapaxes(input, dim0, dim1),
    "mT": lambda x: swapaxes(x, -1, -2),
    "permute": lambda input, *order, dims=None: layout.transpose(input, _listed(order) if dims is None else dims),
    "chunk": lambda input, chunks, dim=0: split(input, -(-sizes.as_int(input.shape[dim]) // chunks), dim),
    "narrow": lambda input, dim, start, length: indexing.slice_along(input, dim, start, start + length or None),
    "select": lambda input, dim, index: indexing.take(input, index, dim),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: NUMPY[name] for name in _SAME_AS_NUMPY.split()},
    **{name: NUMPY[theirs] for name, theirs in _NUMPY_NAMES.items()},
    **{name: partial(apply, name) for name in ("relu", "silu", "softsign")},
    **{function.__name__: function for function in (full, arange, repeat, roll, scatter, var, sort, diff, einsum)},
    **VIEWS,
    **neural.FUNCTIONS,
    **recurrent.FUNCTIONS,
    **{name: _filled(value) for name, value in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0))},
    **{
        name: lambda x, *shape, size=None, dtype=None, value=value: _like(
            x, _listed(shape) if size is None else size, value, dtype
        )
        for name, value in (("new_zeros", 0), ("new_empty", 0), ("new_ones", 1))
    },
    **{
        name: lambda input, *, dtype=None, value=value: _like(input, input.shape, value, dtype)
        for name, value in (("zeros_like", 0), ("empty_like", 0), ("zero", 0), ("ones_like", 1))
    },
    **dict.fromkeys(
        ("full_like", "fill"), lambda input, fill_value, dtype=None: _like(input, input.shape, fill_value, dtype)
    ),
    **dict.fromkeys(("tensor", "as_tensor"), as_tensor),
    **dict.fromkeys(("div", "divide", "true_divide"), div),
    **dict.fromkeys(("clamp", "clip"), lambda input, min=None, max=None: formulas.clip(input, min, max)),
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda tensors, dim=0: indexing.concatenate(tensors, dim)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _plus_product),
    **dict.fromkeys(("norm", "linalg_vector_norm"), norm),
    **{function.__name__: function for function in (linalg_norm, new, cosine_similarity)},
    **{name: _reduction(getattr(reductions, name)) for name in ("sum", "mean", "prod", "logsumexp")},
    **{
        name: _reduction(lambda x, *where, f=NUMPY[name]: f(x, where[0], keepdims=where[1]))
        for name in ("any", "all", "amax", "amin")
    },
    "new_full": lambda x, size, fill_value, dtype=None: _like(x, size, fill_value, dtype),
    "new_tensor": lambda x, data: to(as_operand(data), x),
    "clone": lambda x: x,
    "copy": lambda x, source: broadcast_to(to(source, x), x.shape),
    "add": lambda input, other, *, alpha=1: add(input, other if alpha == 1 else multiply(other, alpha)),
    "sub": lambda input, other, *, alpha=1: subtract(input, other if alpha == 1 else multiply(other, alpha)),
    "rsub": lambda input, other: subtract(other, input),
    "rsqrt": lambda input: divide(1, apply("sqrt", input)),
    "round": NUMPY["round"],
    "logit": lambda input: apply("log", divide(input, subtract(1, input))),
    "clamp_min": lambda input, min: apply("max", input, min),
    "clamp_max": lambda input, max: apply("min", input, max),
    "lerp": lambda input, end, weight: add(input, multiply(weight, subtract(end, input))),
    "addcmul": lambda input, a, b, *, value=1: add(input, multiply(multiply(a, b), value)),
    "nan_to_num": lambda input, nan=0.0, posinf=None, neginf=None: formulas.nan_to_num(
        input, nan or 0.0, posinf, neginf
    ),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, to(as_operand(value), input), input),
    "triu": lambda input, diagonal=0: where(
        formulas.triangle(input, diagonal, True), input, np.zeros((), dtype_of(input))
    ),
    "tril": lambda input, diagonal=0: where(
        formulas.triangle(input, diagonal, False), input, np.zeros((), dtype_of(input))
    ),
    "stack": lambda tensors, dim=0: indexing.stack(tensors, dim),
    "tile": repeat,
    "repeat_interleave": lambda input, repeats, dim: indexing.repeat_along(input, dim, _listed((repeats,))[0], False),
    "flip": lambda input, *axes, dims=None: indexing.flip(input, _listed(axes) if dims is None else dims),
    "index_select": lambda input, dim, index: indexing.take(input, layout.with_ndim(index, 1), dim, wraps=False),
    "gather": lambda input, dim, index: indexing.gather(input, index, dim, wraps=False),
    "take_along_dim": lambda input, indices, dim: indexing.take_along_axis(input, indices, dim),
    "max": partial(extreme, True),
    "min": partial(extreme, False),
    "argmax": partial(arg_extreme, True),
    "argmin": partial(arg_extreme, False),
    "std": lambda *arguments, **options: apply("sqrt", var(*arguments, **options)),
    "cumsum": lambda input, dim, *, dtype=None: reductions.cumsum(to(input, dtype), dim),
    "topk": lambda input, k, dim=-1, largest=True, sorted=True: Extreme(*reductions.top(input, k, dim, largest)),
    "argsort": lambda *arguments, **options: sort(*arguments, **options).indices,
}
