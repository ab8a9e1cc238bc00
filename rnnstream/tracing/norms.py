"""The normalising layers, as every framework has them."""

import math
from typing import Any

import numpy as np

from rnnstream.tracing import reductions
from rnnstream.tracing.constants import fixed, is_fixed
from rnnstream.tracing.elementwise import add, apply, divide, multiply, subtract
from rnnstream.tracing.layout import reshape


def norm(x: Any, order: float = 2, axis: Any = None, keepdims: bool = False) -> Any:
    """Of vectors."""
    if order == 2:
        return apply("sqrt", reductions.reduce(x, "sum_squares", axis, keepdims))
    if order in (1, math.inf):
        return (reductions.sum if order == 1 else reductions.max)(apply("abs", x), axis, keepdims)
    return apply("pow", reductions.sum(apply("pow", apply("abs", x), order), axis, keepdims), 1 / order)


def scaled(x: Any, gain: Any, bias: Any) -> Any:
    x = x if gain is None else multiply(x, gain)
    return x if bias is None else add(x, bias)


def along(vector: Any, axis: int, ndim: int) -> Any:
    """So that it broadcasts along that axis."""
    return None if vector is None else reshape(vector, [-1, *[1] * (ndim - 1 - axis % ndim)])


def batch_norm(x: Any, axis: int, gain: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float) -> Any:
    """As one scale and one shift, which a product before it takes over. The statistics are not trainable."""
    mean, variance = (fixed(part).astype(np.float64) if is_fixed(part) else part for part in (mean, variance))
    factor = scaled(divide(1, apply("sqrt", add(variance, epsilon))), gain, None)
    shift = subtract(0 if bias is None else bias, multiply(mean, factor))
    return scaled(x, along(factor, axis, x.ndim), along(shift, axis, x.ndim))


def group_norm(x: Any, groups: int, gain: Any, bias: Any, epsilon: float) -> Any:
    """On (batch, channel, ...)."""
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    y = reshape(reductions.standardise(grouped, range(2, grouped.ndim), epsilon), x.shape)
    return scaled(y, along(gain, 1, x.ndim), along(bias, 1, x.ndim))


def rms_norm(x: Any, axes: Any, gain: Any, epsilon: float) -> Any:
    return scaled(divide(x, apply("sqrt", add(reductions.mean(x, axes, True, "sum_squares"), epsilon))), gain, None)
