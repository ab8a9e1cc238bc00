"""The frames that `from_function` hands to a user's function, and the NumPy functions that work on them."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array, by_name, fits
from rnnstream.graph.lengths import T
from rnnstream.models.model import Model
from rnnstream.tracing import (
    complex_values,
    elementwise,
    formulas,
    fourier,
    indexing,
    layout,
    products,
    reductions,
    subscripts,
)
from rnnstream.tracing.complex_values import Complex, is_complex, parts_of
from rnnstream.tracing.elementwise import apply, divide, multiply, negative, subtract
from rnnstream.tracing.layout import as_operand, as_tensor, reshape
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.recurrences import Call
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError, active, select


def _on_flat(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of one axis, where NumPy takes None to mean the flattened array."""

    def along(x: Any, *arguments: Any, axis: int | None = None, **options: Any) -> Any:
        return function(reshape(x, [-1]) if axis is None else x, *arguments, axis=axis or 0, **options)

    return along


def _argmax(x: Any, axis: int | None, keepdims: bool) -> Any:
    if axis is not None:
        return reductions.argmax(x, axis, keepdims)
    return reshape(reductions.argmax(reshape(x, [-1]), 0), [1] * x.ndim * keepdims)


def _dot(a: Any, b: Any) -> Any:
    return multiply(a, b) if not (a.ndim and b.ndim) else _tensordot(a, b, ([-1], [max(-2, -b.ndim)]))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip(first, second, strict=True):
        if a.shape[one] != b.shape[other]:
            raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned")
        right[other] = left[one]
    return products.contract(
        [a, b], [left, right], [name for name in left + right if (name in left) != (name in right)]
    )


def _array_split(x: Any, indices_or_sections: Any, axis: int = 0, even: bool = False) -> list[Any]:
    parts = (np.split if even else np.array_split)(np.arange(x.shape[axis]), indices_or_sections)
    return [indexing.take(x, part, axis) for part in parts]


def _pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        raise UnsupportedError(f"numpy.pad in mode {mode!r}, or with several values")
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        x = pad_along(x, axis, before, after, mode, constant_values)
    return x


def _tile(x: Any, reps: Any) -> Any:
    x = layout.with_ndim(x, np.size(reps))
    for axis, count in enumerate(np.atleast_1d(reps).tolist(), -np.size(reps)):
        x = indexing.repeat_along(x, axis, count, True)
    return x


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None or (ord == 2 and (x.ndim == 1 or isinstance(axis, int))):
        return apply("sqrt", reductions.reduce(x, "sum_squares", axis, keepdims))
    if ord not in (1, math.inf) or not (x.ndim == 1 or isinstance(axis, int)):
        raise UnsupportedError(f"numpy.linalg.norm with ord={ord!r} on these axes")
    return (reductions.sum if ord == 1 else reductions.max)(apply("abs", x), axis, keepdims)


def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = subtract(indexing.slice_along(x, axis, 1), indexing.slice_along(x, axis, 0, -1))
    return x


def _filled(x: Any, fill_value: Any, dtype: Any = None) -> Array:
    return np.full(x.shape, fill_value, dtype or x.dtype)


def _logical(function: Callable[..., Any], *operands: Any) -> Any:
    if any(layout.dtype_of(as_operand(operand)) != elementwise.BOOL for operand in operands):
        raise UnsupportedError("bitwise arithmetic on numbers")
    return function(*operands)


_SAME = "tanh sqrt exp expm1 log log1p sin cos erf floor sign less less_equal equal not_equal fmod add"
_RENAMED = {"absolute": "abs", "fabs": "abs", "trunc": "truncate", "rint": "round", "expit": "sigmoid", "power": "pow"}
_RENAMED |= {"float_power": "pow", "minimum": "min", "maximum": "max", "arctan2": "atan2", "positive": "identity"}
_COMPOSED = "clip square ceil tan arcsin arccos sinh cosh arcsinh arccosh arctanh hypot logaddexp isnan isinf isfinite"
_ELEMENTWISE = "subtract multiply divide negative floor_divide remainder logical_not where"
_LAYOUT = "transpose moveaxis swapaxes expand_dims squeeze"
# By the name of each NumPy function or ufunc, with its leading parameters.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, ours) for name, ours in ({name: name for name in _SAME.split()} | _RENAMED).items()},
    **{name: getattr(formulas, name) for name in f"{_COMPOSED} logical_and logical_or logical_xor".split()},
    **{name: getattr(elementwise, name) for name in _ELEMENTWISE.split()},
    **{name: getattr(layout, name) for name in _LAYOUT.split()},
    **{name: getattr(indexing, name) for name in ("flip", "concatenate", "stack", "take_along_axis")},
    **{name: getattr(reductions, name) for name in ("sum", "max", "min", "prod", "var")},
    **{f"bitwise_{name}": partial(_logical, getattr(formulas, f"logical_{name}")) for name in ("and", "or", "xor")},
    "invert": partial(_logical, elementwise.logical_not),
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "reciprocal": lambda x: elementwise.astype(divide(1, x), x.dtype),
    "arctan": lambda x: apply("atan2", x, 1),
    "log2": lambda x: multiply(apply("log", x), 1 / math.log(2)),
    "log10": lambda x: multiply(apply("log", x), 1 / math.log(10)),
    "exp2": lambda x: apply("exp", multiply(x, math.log(2))),
    "erfc": lambda x: subtract(1, apply("erf", x)),
    "log_expit": formulas.log_sigmoid,
    "deg2rad": lambda x: multiply(x, math.pi / 180),
    "rad2deg": lambda x: multiply(x, 180 / math.pi),
    "round": lambda x, decimals=0: divide(apply("round", multiply(x, 10.0**decimals)), 10.0**decimals),
    "clip": lambda x, a_min=None, a_max=None, min=None, max=None: formulas.clip(
        formulas.clip(x, a_min, a_max), min, max
    ),
    "nan_to_num": lambda x, *, nan=0.0, posinf=None, neginf=None: formulas.nan_to_num(x, nan, posinf, neginf),
    "astype": lambda x, dtype: elementwise.astype(x, np.dtype(dtype)),
    "mean": lambda x, axis=None, *, keepdims=False: reductions.mean(x, axis, keepdims),
    "std": lambda x, axis=None, **options: apply("sqrt", reductions.var(x, axis, **options)),
    "any": lambda x, axis=None, *, keepdims=False: reductions.max(elementwise.as_truth(x), axis, keepdims),
    "all": lambda x, axis=None, *, keepdims=False: reductions.min(elementwise.as_truth(x), axis, keepdims),
    "argmax": lambda x, axis=None, *, keepdims=False: _argmax(x, axis, keepdims),
    "argmin": lambda x, axis=None, **options: FUNCTIONS["argmax"](
        negative(elementwise.astype(x, FLOAT32)), axis, **options
    ),
    "cumsum": lambda x, axis=None: _on_flat(reductions.cumsum)(x, axis=axis),
    "norm": _norm,
    "diff": _diff,
    "matmul": products.matmul,
    "dot": _dot,
    "inner": lambda a, b: _tensordot(a, b, ([-1], [-1])),
    "outer": lambda a, b: multiply(reshape(a, [-1, 1]), reshape(b, [-1])),
    "tensordot": _tensordot,
    "einsum": lambda equation, *operands, optimize=False: products.einsum(equation, *operands),
    "reshape": lambda x, shape: reshape(x, np.atleast_1d(shape).tolist()),
    "ravel": lambda x: reshape(x, [-1]),
    **dict.fromkeys(("copy", "real", "conj", "conjugate"), lambda x: x),
    "imag": partial(_filled, fill_value=0),
    "broadcast_to": lambda x, shape: layout.broadcast_to(x, np.broadcast_to(np.empty(x.shape, bool), shape).shape),
    "atleast_1d": lambda x: layout.with_ndim(x, 1),
    "atleast_2d": lambda x: layout.with_ndim(x, 2),
    "hstack": lambda parts: indexing.concatenate(
        flat := [layout.with_ndim(as_operand(x), 1) for x in parts], flat[0].ndim > 1
    ),
    "vstack": lambda parts: indexing.concatenate([layout.with_ndim(as_operand(x), 2) for x in parts]),
    "append": lambda x, y, axis=None: indexing.concatenate(
        [z if axis is not None else reshape(z, [-1]) for z in map(as_operand, (x, y))], axis or 0
    ),
    "split": partial(_array_split, even=True),
    "array_split": _array_split,
    "take": lambda x, indices, axis=None: _on_flat(indexing.take)(x, indices, axis=axis),
    "repeat": lambda x, repeats, axis=None: _on_flat(
        lambda x, axis: indexing.take(x, np.arange(x.shape[axis]).repeat(repeats), axis)
    )(x, axis=axis),
    "roll": lambda x, shift, axis=None: reshape(
        _on_flat(lambda x, axis: indexing.take(x, np.roll(np.arange(x.shape[axis]), shift), axis))(x, axis=axis),
        x.shape,
    ),
    "tile": _tile,
    "pad": _pad,
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "full_like": _filled,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x: math.prod(x.shape),
}
for _alias, _name in {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "flatten": "ravel",
    "concat": "concatenate",
}.items():
    FUNCTIONS[_alias] = FUNCTIONS[_name]
# In these, NumPy has `dtype` or `out` after the axis.
_KEYWORDS_AFTER_AXIS = ("sum", "max", "min", "amax", "amin", "prod", "var")


def _users_frames() -> Iterator[FrameType]:
    """From the innermost, down to where tracing began."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "rnnstream.tracing.function":
        if not str(frame.f_globals.get("__name__")).startswith(("rnnstream.", "numpy.", "scipy.")):
            yield frame
        frame = frame.f_back


def refuse(what: str) -> NoReturn:
    where = [f" at {frame.f_code.co_filename}, line {frame.f_lineno}" for frame in _users_frames()][:1]
    raise TypeError(f"from_function cannot trace {what}{''.join(where)}.") from None


def _variable_for(thing: object) -> str | None:
    """The name under which the user's code holds it, itself or as an attribute or item."""
    for frame in _users_frames():
        for name, value in [*frame.f_locals.items(), *((n, frame.f_globals.get(n)) for n in frame.f_code.co_names)]:
            if value is thing:
                return name
            inner = (
                value
                if isinstance(value, dict)
                else dict(enumerate(value))
                if isinstance(value, list | tuple)
                else getattr(value, "__dict__", {})
            )
            if found := [key for key, item in inner.items() if item is thing and not inspect.ismodule(value)]:
                return f"{name}.{found[0]}"
    return None


def _name_for(thing: object, kind: str) -> str:
    """One for each array or model, however often it is used."""
    names = active().shared.setdefault("names", {})
    if id(thing) not in names:
        name, taken = _variable_for(thing) or f"{kind}.{len(names)}", {name for name, _ in names.values()}
        while name in taken:
            name += "_"
        names[id(thing)] = name, thing
    return str(names[id(thing)][0])


def _as_weight(array: Array) -> Any:
    """A view, such as `w.T`, shares the weight of the array that it looks into."""
    base = array.base
    is_view = (
        isinstance(base, np.ndarray)
        and base.dtype == array.dtype
        and base.flags.c_contiguous
        and not _variable_for(array)
    )
    if not (is_view and isinstance(base, np.ndarray) and _variable_for(base)):
        name = _name_for(array, "constant")
        if not np.array_equal(active().weights.setdefault(name, array.copy()), array, equal_nan=True):
            refuse(f"a change to {name} after it was first used")
        return active().weight(name, active().weights[name])
    first = (array.ctypes.data - base.ctypes.data) // array.itemsize
    places = first + sum(
        np.indices(array.shape, sparse=True)[axis] * (stride // array.itemsize)
        for axis, stride in enumerate(array.strides)
    )
    return reshape(select(reshape(_as_weight(base), [-1]), np.ravel(places)), array.shape)


def unwrapped(value: Any) -> Any:
    """An argument as the tracer's operations take it."""
    if isinstance(value, Frame):
        if value.tracer is not active():
            refuse("a frame that was kept from another trace")
        return value.tensor
    if isinstance(value, Complex):
        refuse("a complex result or state (stack its .real and .imag)")
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim and value.size:
        return _as_weight(value)
    if isinstance(value, np.ndarray | np.generic | complex) and np.asarray(value).dtype.kind not in "fiub":
        refuse(f"an array of {np.asarray(value).dtype}")
    return type(value)(map(unwrapped, value)) if type(value) in (tuple, list) else value


def _call(name: str, function: Callable[..., Any] | None, *arguments: Any, **options: Any) -> Any:
    if function is None or options.pop("out", None) is not None:
        refuse(name if function is None else f"{name} in place (assign its result to a name)")
    arguments, options = unwrapped(arguments), {key: unwrapped(value) for key, value in options.items()}
    try:
        inspect.signature(function).bind(*arguments, **options)
        if name.removeprefix("numpy.") in _KEYWORDS_AFTER_AXIS and len(arguments) > 2:
            raise TypeError
    except TypeError:
        refuse(f"{name} with these arguments")
    line = next(_users_frames(), None)
    active().name = f"{name} at line {line.f_lineno}" if line else name
    try:
        result = function(*arguments, **options)
    except UnsupportedError as error:
        refuse(str(error))
    except TypeError, AttributeError:
        refuse(f"{name} with these arguments")
    return list(map(_wrapped, result)) if isinstance(result, list) else _wrapped(result)


def _call_complex(name: str, *arguments: Any, **options: Any) -> Any:
    function = complex_values.FUNCTIONS.get(name.removeprefix("numpy."))
    try:
        if function and options.get("out") is None:
            return function(*arguments, **options)
    except TypeError:
        pass
    refuse(f"{name} on these complex values")


def _fourier(name: str, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    settings = n, axis, name.startswith("i"), "r" in name, norm
    parts = _call(f"numpy.fft.{name}", lambda parts: fourier.fft(parts, *settings), parts_of(a))
    return Complex(*parts) if len(parts) > 1 else parts[0]


def _wrapped(result: Any) -> Any:
    return result if isinstance(result, np.ndarray | tuple | int) else Frame(as_tensor(result))


class Frame(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array whose values are not known yet."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.tracer = tensor, active()
        self.shape, self.ndim, self.dtype = tensor.addresses.shape, tensor.ndim, tensor.dtype
        self.size = tensor.addresses.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        operands = [
            item if isinstance(item, Frame | Complex | int | float | complex) else np.asarray(item) for item in inputs
        ]
        if is_complex(operands):
            return _call_complex(name, *operands, **options)
        return _call(name, FUNCTIONS.get(ufunc.__name__) if method == "__call__" else None, *operands, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function.__module__ == "numpy.fft" and function.__name__ in ("fft", "ifft", "rfft", "irfft"):
            return _fourier(function.__name__, *arguments, **options)
        if is_complex(arguments):
            return _call_complex(f"{function.__module__}.{function.__name__}", *arguments, **options)
        is_ours = function.__module__ == "numpy" or function is np.linalg.norm
        return _call(
            f"{function.__module__}.{function.__name__}",
            FUNCTIONS.get(function.__name__) if is_ours else None,
            *arguments,
            **options,
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("real", "imag"):
            return getattr(np, name)(self)
        if name in ("T", "mT"):
            return self.transpose() if name == "T" else self.swapaxes(-1, -2)
        if name in ("reshape", "transpose"):
            return lambda *sizes, **options: _call(
                name, FUNCTIONS[name], self, *([sizes] if len(sizes) > 1 else sizes), **options
            )
        return partial(_call, name, FUNCTIONS.get(name), self) if name in FUNCTIONS else refuse(f"the attribute {name}")

    def __getitem__(self, key: Any) -> Any:
        return _call("indexing", subscripts.getitem, self, key)

    def __len__(self) -> int:
        return len(self.tensor.addresses)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        refuse("an assignment into a frame (use numpy.concatenate or numpy.where)")

    def __bool__(self) -> NoReturn:
        refuse("a branch on the data (use numpy.where)")

    def __float__(self) -> NoReturn:
        refuse("a frame as a Python number (use NumPy's functions, and not math's)")

    __int__ = __complex__ = __float__

    def __index__(self) -> int:
        raise TypeError("a frame is no index")  # NumPy then asks for an array

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse("a frame as a plain array (numpy.stack joins frames, and an Embedding looks one up in a table)")

    def __repr__(self) -> str:
        return f"<frame of shape {self.shape}>"

    def call_model(self, model: Model, x: Any) -> Any:
        tracer, graph = active(), model._graph_for(self.size)
        if any(port.length not in (T, None) for port in graph.outputs):
            refuse(f"{model!r}, which changes the number of steps (join it with Sequential)")
        frames = []
        for port, value in zip(graph.inputs, by_name("x", x, [port.name for port in graph.inputs]), strict=True):
            frame = as_tensor(as_operand(unwrapped(value))).addresses
            if not (fits(frame.shape, port.shape) or fits(port.shape, frame.shape)):
                raise ValueError(f"{model!r} takes frames of shape {port.shape}, got {frame.shape}.")
            frames.append(frame.reshape(1, -1))
        name, calls = _name_for(model, "model"), tracer.shared.setdefault("calls", [])
        node = Call(
            graph=graph, prefix=f"{name}.", state_prefix=f"{name}.{calls.count(name)}." if name in calls else f"{name}."
        )
        calls.append(name)
        tracer.weights |= {node.prefix + key: array for key, array in model.weights.items()}
        results = tracer.emit(node, frames, *(port.size for port in graph.outputs))
        # A layer with no size of its own keeps the shape that it is given.
        shapes = (
            [port.shape for port in graph.outputs] if model.__dict__.get("_input_size", 0) is not None else [self.shape]
        )
        outputs = {
            port.name: Frame(Tensor(y.reshape(shape)))
            for port, y, shape in zip(graph.outputs, results, shapes, strict=True)
        }
        return outputs if len(outputs) > 1 else outputs.popitem()[1]
