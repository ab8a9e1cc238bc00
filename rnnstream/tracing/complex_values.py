"""Complex values in `from_function`. Each is two real ones, on which NumPy's own functions are called."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np


def is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    return isinstance(value, Complex | complex) or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c"
    )


def parts_of(value: Any) -> list[Any]:
    """The real part and, if there is one, the imaginary part."""
    return [value.real, value.imag] if is_complex(value) else [value]


def _part(value: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return [_part(item, index) for item in value]
    return parts_of(value)[index] if is_complex(value) or not index else np.zeros(np.shape(value), bool)


def _linear(function: Callable[..., Any], operands: int = 1, first: int = 0) -> Callable[..., Any]:
    def by_parts(*arguments: Any, **options: Any) -> Any:
        head, own, tail = arguments[:first], arguments[first : first + operands], arguments[first + operands :]
        real, imag = (function(*head, *(_part(x, k) for x in own), *tail, **options) for k in (0, 1))
        return list(map(Complex, real, imag, strict=False)) if isinstance(real, list) else Complex(real, imag)

    return by_parts


def _bilinear(function: Callable[..., Any]) -> Callable[..., Any]:
    def by_parts(a: Any, b: Any) -> Complex:
        if not (is_complex(a) and is_complex(b)):
            return Complex(*(function(x, y) for x in parts_of(a) for y in parts_of(b)))
        return Complex(
            function(a.real, b.real) - function(a.imag, b.imag), function(a.real, b.imag) + function(a.imag, b.real)
        )

    return by_parts


def _divide(a: Any, b: Any) -> Any:
    if is_complex(b):
        a, b = _multiply(a, np.conjugate(b)), b.real * b.real + b.imag * b.imag
    return Complex(a.real / b, a.imag / b)


def _power(z: Any, exponent: Any) -> Any:
    if not (isinstance(exponent, int) and 0 < exponent <= 16):
        raise TypeError
    return reduce(_multiply, [z] * exponent)


def _exp(z: Any) -> Any:
    size = np.exp(z.real)
    return Complex(size * np.cos(z.imag), size * np.sin(z.imag))


_multiply = _bilinear(np.multiply)
_LINEAR = "negative sum mean cumsum diff reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip roll"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _linear(getattr(np, name)) for name in f"{_LINEAR} concatenate stack split take repeat tile".split()},
    **{name: _linear(getattr(np, name), 2) for name in ("add", "subtract")},
    **{name: _bilinear(getattr(np, name)) for name in ("multiply", "matmul", "dot", "outer")},
    **dict.fromkeys(("conjugate", "conj"), lambda z: Complex(z.real, -z.imag)),
    "pad": lambda z, pad_width, mode="constant": _linear(np.pad)(z, pad_width, mode),
    "where": _linear(np.where, 2, 1),
    "divide": _divide,
    "power": _power,
    "square": lambda z: _multiply(z, z),
    "exp": _exp,
    "absolute": lambda z: np.sqrt(z.real * z.real + z.imag * z.imag),
    "angle": lambda z: np.arctan2(z.imag, z.real),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "shape": lambda z: z.shape,
}


class Complex(np.lib.mixins.NDArrayOperatorsMixin):
    """At least one part is a frame, which dispatches for both."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag, self.shape, self.ndim = real, imag, np.shape(real), np.ndim(real)
        self._frame = imag if isinstance(real, np.ndarray | np.generic) else real

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        return self._frame.__array_ufunc__(*arguments, **options)

    def __array_function__(self, *arguments: Any) -> Any:
        return self._frame.__array_function__(*arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("reshape", "transpose", "flatten"):
            return partial(_linear(lambda part, *arguments: getattr(part, name)(*arguments)), self)
        return np.transpose(self) if name == "T" else partial(getattr(np, name), self)

    def __getitem__(self, key: Any) -> Complex:
        return Complex(self.real[key], self.imag[key])

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Complex]:
        return map(Complex, self.real, self.imag, strict=False)

    def __bool__(self) -> bool:
        return bool(self._frame)
