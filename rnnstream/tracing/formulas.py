"""Functions that are a few of the kernels' put together."""

import math
from typing import Any

from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.tracing.elementwise import add, apply, as_truth, divide, multiply, negative, subtract, where
from rnnstream.tracing.indexing import arange, split
from rnnstream.tracing.layout import expand_dims

SELU = FUNCTIONS["selu"].defaults


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def square(x: Any) -> Any:
    return multiply(x, x)


def ceil(x: Any) -> Any:
    return negative(apply("floor", negative(x)))


def tan(x: Any) -> Any:
    return divide(apply("sin", x), apply("cos", x))


def _cosine_of(sine: Any) -> Any:
    return apply("sqrt", multiply(subtract(1, sine), add(1, sine)))


def arcsin(x: Any) -> Any:
    return apply("atan2", x, _cosine_of(x))


def arccos(x: Any) -> Any:
    return apply("atan2", _cosine_of(x), x)


def sinh(x: Any) -> Any:
    return multiply(subtract(apply("expm1", x), apply("expm1", negative(x))), 0.5)


def cosh(x: Any) -> Any:
    return multiply(add(apply("exp", x), apply("exp", negative(x))), 0.5)


def arcsinh(x: Any) -> Any:
    # Below 1e9 the square is finite, and above it the function is a logarithm.
    size = apply("min", apply("abs", x), 1e9)
    near = apply("log1p", add(size, divide(square(size), add(1, apply("sqrt", add(square(size), 1))))))
    return multiply(apply("sign", x), add(near, apply("log", apply("max", multiply(apply("abs", x), 1e-9), 1))))


def arccosh(x: Any) -> Any:
    return apply("log1p", add(subtract(x, 1), multiply(apply("sqrt", subtract(x, 1)), apply("sqrt", add(x, 1)))))


def arctanh(x: Any) -> Any:
    return multiply(subtract(apply("log1p", x), apply("log1p", negative(x))), 0.5)


def hypot(a: Any, b: Any) -> Any:
    # Scaling by the larger keeps the squares in range.
    size = clip(apply("max", apply("abs", a), apply("abs", b)), 1e-30, 1e30)
    return multiply(size, apply("sqrt", add(square(divide(a, size)), square(divide(b, size)))))


def logaddexp(a: Any, b: Any) -> Any:
    gap = apply("drop", apply("abs", subtract(a, b)), apply("equal", a, b))
    return add(apply("max", a, b), apply("softplus", negative(gap)))


def isnan(x: Any) -> Any:
    return apply("not_equal", x, x)


def isinf(x: Any) -> Any:
    return apply("equal", apply("abs", x), math.inf)


def isfinite(x: Any) -> Any:
    return apply("less", apply("abs", x), math.inf)


def nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    largest = 3.4028234663852886e38
    x = where(apply("equal", x, math.inf), largest if posinf is None else posinf, x)
    return where(isnan(x), nan, where(apply("equal", x, -math.inf), -largest if neginf is None else neginf, x))


def logical_and(a: Any, b: Any) -> Any:
    return apply("min", as_truth(a), as_truth(b))


def logical_or(a: Any, b: Any) -> Any:
    return apply("max", as_truth(a), as_truth(b))


def logical_xor(a: Any, b: Any) -> Any:
    return apply("not_equal", as_truth(a), as_truth(b))


def triangle(x: Any, diagonal: Any, upper: bool) -> Any:
    """Which elements of the last two axes are on that diagonal or to one side of it."""
    rows, columns = add(expand_dims(arange(0, x.shape[-2]), 1), diagonal), arange(0, x.shape[-1])
    return apply("less_equal", *((rows, columns) if upper else (columns, rows)))


def gelu(x: Any, approximate: bool = False) -> Any:
    if not approximate:
        return apply("gelu", x)
    # 1 + tanh(z) is 2 sigmoid(2 z).
    gain = 2 * math.sqrt(2 / math.pi)
    return multiply(x, apply("sigmoid", multiply(x, apply(Formula("affine", 0.044715 * gain, gain), square(x)))))


def selu(x: Any, alpha: float = SELU[0], gain: float = SELU[1]) -> Any:
    return apply(Formula("selu", alpha, gain), x)


def celu(x: Any, alpha: float = 1.0) -> Any:
    return add(apply("relu", x), apply("min", multiply(apply("expm1", divide(x, alpha)), alpha), 0))


def hard_swish(x: Any) -> Any:
    return multiply(x, apply(Formula("hard_sigmoid", 1 / 6, 0.5), x))


def glu(x: Any, axis: int = -1) -> Any:
    values, gates = split(x, [x.shape[axis] // 2] * 2, axis)
    return multiply(values, apply("sigmoid", gates))


def mish(x: Any) -> Any:
    return multiply(x, apply("tanh", apply("softplus", x)))


def log_sigmoid(x: Any) -> Any:
    return negative(apply("softplus", negative(x)))


def shrink(x: Any, threshold: float, bias: float) -> Any:
    return apply("drop", subtract(x, multiply(apply("sign", x), bias)), apply("less_equal", apply("abs", x), threshold))
