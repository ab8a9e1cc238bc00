"""The Keras layers without state, as traced operations.

Each takes its call's arguments, and by name its weights and the settings in its config.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.tracing import formulas, indexing, norms, products, reductions, windows
from rnnstream.tracing.constants import fixed
from rnnstream.tracing.elementwise import add, apply, astype, divide, multiply, subtract, where
from rnnstream.tracing.layout import INT64, broadcast_to, expand_dims, moveaxis, reshape, swapaxes, transpose
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.tracer import UnsupportedError
from rnnstream.tracing.windows import Sliding

# Keras 3's. A Formula can be a cell's or a layer's own.
ACTIVATIONS: dict[str | None, Formula | Callable[[Any], Any]] = {
    **{name: Formula(name) for name in ("tanh", "relu", "sigmoid", "softsign", "softplus", "gelu", "silu")},
    **dict.fromkeys((None, "linear"), IDENTITY),
    **dict.fromkeys(("hard_silu", "hard_swish"), formulas.hard_swish),
    "swish": Formula("silu"),
    "elu": Formula("elu", 1),
    "selu": Formula("selu", *formulas.SELU),
    "leaky_relu": Formula("leaky_relu", 0.2),
    "exponential": Formula("exp"),
    "relu6": Formula("clip", 0, 6),
    "hard_tanh": Formula("clip", -1, 1),
    "softmax": reductions.softmax,
    "log_softmax": partial(reductions.softmax, logarithm=True),
    "mish": formulas.mish,
    "celu": formulas.celu,
    "log_sigmoid": formulas.log_sigmoid,
    "tanh_shrink": lambda x: subtract(x, apply("tanh", x)),
    "soft_shrink": lambda x: formulas.shrink(x, 0.5, 0.5),
    "hard_shrink": lambda x: formulas.shrink(x, 0.5, 0),
    "squareplus": lambda x: multiply(add(x, apply("sqrt", add(formulas.square(x), 4))), 0.5),
    "sparse_sigmoid": Formula("hard_sigmoid", 0.5, 0.5),
    "glu": formulas.glu,
}


def activate(activation: Formula | Callable[[Any], Any], x: Any) -> Any:
    return apply(activation, x) if isinstance(activation, Formula) else activation(x)


def relu(x: Any, *, max_value: Any = None, negative_slope: float = 0, threshold: float = 0) -> Any:
    y = formulas.clip(apply(Formula("threshold_relu", float(threshold)), x), None, max_value)
    return subtract(y, multiply(apply("relu", subtract(threshold, x)), negative_slope)) if negative_slope else y


def softmax(x: Any, *, axis: Any = -1, mask: Any = None, zeroes_masked: bool) -> Any:
    y = reductions.softmax(x if mask is None else where(mask, x, -1e9), axis)
    return apply("keep", y, mask) if mask is not None and zeroes_masked else y


def einsum_dense(x: Any, *, kernel: Any, bias: Any = None, equation: str, bias_axes: Any, activation: Any) -> Any:
    return activate(activation, norms.scaled(products.einsum(equation, x, kernel), None, bias))


def _channels_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of (batch, channel, *space)."""

    def layer(x: Any, data_format: str | None, *arguments: Any) -> Any:
        return (
            function(x, *arguments)
            if data_format == "channels_first"
            else moveaxis(function(moveaxis(x, -1, 1), *arguments), 1, -1)
        )

    return layer


def _space(x: Any, data_format: str | None) -> range:
    return range(2, x.ndim) if data_format == "channels_first" else range(1, x.ndim - 1)


def _windows(x: Any, data_format: str | None, padding: str, *geometry: Any) -> list[Sliding]:
    """`geometry` is the taps, strides and dilations, each a number or one for each axis."""
    axes = _space(x, data_format)
    plain = [
        Sliding(*axis) for axis in zip(*(np.broadcast_to(part, len(axes)).tolist() for part in geometry), strict=True)
    ]
    if padding == "same":
        return [window.same(x.shape[axis]) for window, axis in zip(plain, axes, strict=True)]
    return [window._replace(before={"valid": 0, "causal": window.span - 1}[padding]) for window in plain]


def convolution(
    x: Any,
    *,
    kernel: Any,
    bias: Any = None,
    strides: Any = 1,
    padding: str = "valid",
    dilation_rate: Any = 1,
    groups: int = 1,
    data_format: str | None = None,
    activation: Any = IDENTITY,
) -> Any:
    shape = _windows(x, data_format, padding, kernel.shape[:-2], strides, dilation_rate)
    w = moveaxis(kernel, [-1, -2], [0, 1])
    return activate(activation, _channels_first(windows.convolve)(x, data_format, w, bias, shape, groups))


def depthwise(
    x: Any,
    *,
    kernel: Any = None,
    depthwise_kernel: Any = None,
    pointwise_kernel: Any = None,
    bias: Any = None,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    data_format: str,
    activation: Any,
    groups: int = 1,
) -> Any:
    """Alone, or as the first half of a separable convolution."""
    w = depthwise_kernel if kernel is None else kernel
    geometry = {"strides": strides, "padding": padding, "dilation_rate": dilation_rate, "data_format": data_format}
    geometry |= {"kernel": reshape(w, [*w.shape[:-2], 1, -1]), "groups": w.shape[-2] * groups}
    if pointwise_kernel is None:
        return convolution(x, **geometry, bias=bias, activation=activation)
    y = convolution(x, **geometry)
    return convolution(y, kernel=pointwise_kernel, bias=bias, data_format=data_format, activation=activation)


def transposed_convolution(
    x: Any,
    *,
    kernel: Any,
    bias: Any = None,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    data_format: str,
    activation: Any,
) -> Any:
    shape = []
    for window in _windows(x, data_format, "valid", kernel.shape[:-2], strides, dilation_rate):
        extra = window.span - window.stride
        before = max(extra, 0) // 2 if padding == "same" else 0
        shape.append(window._replace(before=before, after=extra - before if padding == "same" else min(extra, 0)))
    w = moveaxis(kernel, [-1, -2], [0, 1])
    return activate(activation, _channels_first(windows.convolve_transposed)(x, data_format, w, bias, shape))


def pool(function: Any, x: Any, *, pool_size: Any, strides: Any, padding: str, data_format: str | None = None) -> Any:
    return _channels_first(function)(
        x, data_format, _windows(x, data_format, padding, pool_size, strides or pool_size, 1)
    )


def global_average(x: Any, *, data_format: str | None = None, keepdims: bool = False, mask: Any = None) -> Any:
    axes = _space(x, data_format)
    if mask is None or x.ndim > 3:
        return reductions.mean(x, axes, keepdims)
    mask = astype(expand_dims(mask, 3 - axes[0]), np.dtype(np.float32))
    return divide(reductions.sum(apply("keep", x, mask), axes, keepdims), reductions.sum(mask, axes, keepdims))


def up_sampling(x: Any, *, size: Any, data_format: str | None = None, interpolation: str = "nearest") -> Any:
    if interpolation != "nearest":
        raise UnsupportedError(f"{interpolation} interpolation")
    for axis, count in zip(_space(x, data_format), np.ravel(size).tolist(), strict=True):
        x = indexing.repeat_along(x, axis, count, False)
    return x


def padded(x: Any, amounts: Any, data_format: str | None) -> Any:
    for axis, (before, after) in zip(_space(x, data_format), np.reshape(amounts, (-1, 2)).tolist(), strict=True):
        x = pad_along(x, axis, before, after)
    return x


def flatten(x: Any, *, data_format: str | None = None) -> Any:
    x = moveaxis(x, 1, -1) if data_format == "channels_first" else x
    return reshape(x, [x.shape[0], count_of(x.shape[1:])])


def _along(weights: Any, x: Any, axis: Any) -> Any:
    """Weights that have an axis for each of `axis`, so that they broadcast."""
    axes = reductions.axes_of(x, [] if axis is None else axis)
    if weights is None or math.prod(np.shape(weights)) == 1:
        return weights
    sizes = iter([weights.size] if len(axes) == 1 else np.shape(weights)[-len(axes) :])
    return reshape(weights, [next(sizes) if index in axes else 1 for index in range(x.ndim)])


def batch_normalization(
    x: Any, *, gamma: Any = None, beta: Any = None, moving_mean: Any, moving_variance: Any, axis: Any, epsilon: float
) -> Any:
    (only,) = np.ravel(axis).tolist()
    return norms.batch_norm(x, only, gamma, beta, moving_mean, moving_variance, epsilon=epsilon)


def layer_normalization(x: Any, *, gamma: Any = None, beta: Any = None, axis: Any, epsilon: float) -> Any:
    return norms.scaled(reductions.standardise(x, axis, epsilon), _along(gamma, x, axis), _along(beta, x, axis))


def group_normalization(
    x: Any, *, gamma: Any = None, beta: Any = None, groups: int, axis: int, epsilon: float, mask: Any = None
) -> Any:
    if mask is not None:
        raise UnsupportedError("a mask")
    y = norms.group_norm(moveaxis(x, axis, 1), x.shape[axis] if groups < 0 else groups, gamma, beta, epsilon)
    return moveaxis(y, 1, axis)


def normalization(x: Any, *, mean: Any, variance: Any, count: Any = None, axis: Any, invert: bool = False) -> Any:
    mean, spread = _along(fixed(mean), x, axis), np.maximum(np.sqrt(_along(fixed(variance), x, axis)), 1e-7)
    return add(multiply(x, spread), mean) if invert else multiply(subtract(x, mean), 1 / spread)


def unit_normalization(x: Any, *, axis: Any = -1) -> Any:
    return divide(x, apply("max", norms.norm(x, 2, axis, True), 1e-12))


def dot(pair: list[Any], *, axes: Any, normalize: bool = False) -> Any:
    first, second = np.broadcast_to(axes, 2).tolist()
    a, b = (unit_normalization(x, axis=axis) if normalize else x for x, axis in zip(pair, (first, second), strict=True))
    left, right = list(range(a.ndim)), [0, *range(a.ndim, a.ndim + b.ndim - 1)]
    right[second] = left[first]
    y = products.contract([a, b], [left, right], [name for name in left + right[1:] if name != left[first]])
    return y if y.ndim > 1 else expand_dims(y, 1)


def merged(function: Callable[..., Any], operands: list[Any]) -> Any:
    """An operand of lower rank gains axes after the batch."""
    ndim = max(x.ndim for x in operands)
    return reduce(function, [expand_dims(x, range(1, 1 + ndim - x.ndim)) for x in operands])


def _attend(scores: Any, value: Any, mask: Any, causal: bool, zeroes_masked: bool) -> tuple[Any, Any]:
    if causal:
        earlier = apply(
            "less_equal", indexing.arange(0, scores.shape[-1]), expand_dims(indexing.arange(0, scores.shape[-2]), 1)
        )
        mask = earlier if mask is None else formulas.logical_and(mask, earlier)
    weights = softmax(scores, mask=mask, zeroes_masked=zeroes_masked)
    return products.matmul(weights, value), weights


def attention(
    inputs: list[Any],
    *,
    scale: Any = None,
    concat_score_weight: Any = None,
    score_mode: str = "dot",
    mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    causal: bool = False,
    is_from: Callable[..., bool],
) -> Any:
    (query, value, *_), key, (query_mask, value_mask, *_) = inputs, inputs[-1], mask or (None, None)
    if score_mode == "dot":
        scores = norms.scaled(products.matmul(query, swapaxes(key, -1, -2)), scale, None)
    else:
        pairs, is_additive = add(expand_dims(query, -2), expand_dims(key, -3)), score_mode == "additive"
        inner, outer = (None, scale) if is_additive else (scale, concat_score_weight)
        scores = reductions.sum(norms.scaled(apply("tanh", norms.scaled(pairs, inner, None)), outer, None), -1)
    value_mask = None if value_mask is None else expand_dims(value_mask, -2)
    y, weights = _attend(scores, value, value_mask, causal or use_causal_mask, is_from(3, 16))
    y = y if query_mask is None else apply("keep", y, expand_dims(query_mask, -1))
    return [y, weights] if return_attention_scores else y


def multi_head_attention(
    query: Any,
    value: Any,
    key: Any = None,
    *,
    weights: dict[str, Any],
    attention_axes: Any = None,
    query_mask: Any = None,
    value_mask: Any = None,
    key_mask: Any = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    dropout: float = 0,
    is_from: Callable[..., bool],
) -> Any:
    if query.ndim != 3 or np.ravel(attention_axes or 1).tolist() != [1]:
        raise UnsupportedError("other axes than time")

    def projected(x: Any, part: str) -> Any:
        y = products.einsum("bhtd,hdo->bto" if part == "output" else "bti,ihd->bthd", x, weights[f"{part}_kernel"])
        y = norms.scaled(y, None, weights.get(f"{part}_bias"))
        return y if part == "output" else swapaxes(y, 1, 2)

    q, k = projected(query, "query"), projected(value if key is None else key, "key")
    scores = products.matmul(multiply(q, q.shape[-1] ** -0.5), swapaxes(k, 2, 3))
    masks = [expand_dims(m, axis) for m, axis in ((query_mask, -1), (value_mask, -2), (key_mask, -2)) if m is not None]
    masks = [expand_dims(m, -3) if m.ndim < 4 else m for m in masks + [attention_mask] * (attention_mask is not None)]
    mask = reduce(formulas.logical_and, masks) if masks else None
    # A masked query attends evenly, unless it goes through a Softmax layer of Keras 3.10 or later.
    zeroes_masked = is_from(3, 10) and (dropout > 0 or return_attention_scores)
    y, shares = _attend(scores, projected(value, "value"), mask, use_causal_mask, zeroes_masked)
    return [projected(y, "output"), shares] if return_attention_scores else projected(y, "output")


TRAINING_ONLY: tuple[str, ...] = (
    "Dropout",
    "GaussianNoise",
    "GaussianDropout",
    "AlphaDropout",
    "ActivityRegularization",
)
TRAINING_ONLY += ("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D")
MERGES = {"Add": add, "Subtract": subtract, "Multiply": multiply}
MERGES |= {"Maximum": partial(apply, "max"), "Minimum": partial(apply, "min")}
_SPATIAL: dict[str, Callable[..., Any]] = {
    "Conv{}": convolution,
    "DepthwiseConv{}": depthwise,
    "SeparableConv{}": depthwise,
    "Conv{}Transpose": transposed_convolution,
    "MaxPooling{}": partial(pool, windows.max_pool),
    "AveragePooling{}": partial(pool, windows.average_pool),
    "GlobalAveragePooling{}": global_average,
    "GlobalMaxPooling{}": lambda x, *, data_format=None, keepdims=False: reductions.max(
        x, _space(x, data_format), keepdims
    ),
    "UpSampling{}": up_sampling,
    "ZeroPadding{}": lambda x, *, padding, data_format=None: padded(x, padding, data_format),
    "Cropping{}": lambda x, *, cropping, data_format=None: padded(x, np.negative(cropping), data_format),
}
# A mask passes through these unchanged.
MASK_KEEPING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(TRAINING_ONLY, lambda x: x),
    "Dense": lambda x, *, kernel, bias=None, activation: activate(
        activation, norms.scaled(products.matmul(x, kernel), None, bias)
    ),
    "Activation": lambda x, *, activation: activate(activation, x),
    "ReLU": relu,
    "LeakyReLU": lambda x, *, alpha=None, negative_slope=None: apply(
        "prelu", x, alpha if negative_slope is None else negative_slope
    ),
    "PReLU": lambda x, *, alpha: apply("prelu", x, alpha),
    "ELU": lambda x, *, alpha: apply(Formula("elu", alpha), x),
    "ThresholdedReLU": lambda x, *, theta: apply(Formula("threshold_relu", theta), x),
    "Softmax": lambda x, *, axis, mask=None, is_from: softmax(
        x, axis=axis, mask=mask if is_from(2, 4) else None, zeroes_masked=is_from(3, 10)
    ),
    "BatchNormalization": batch_normalization,
    "LayerNormalization": layer_normalization,
    "GroupNormalization": group_normalization,
    "UnitNormalization": unit_normalization,
    "MultiHeadAttention": multi_head_attention,
}
# And from Keras 3 on, through these.
MASK_KEEPING_IN_3: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Normalization": normalization,
    "Rescaling": lambda x, *, scale, offset: add(multiply(x, scale), offset),
}
LAYERS: dict[str, Callable[..., Any]] = {
    **MASK_KEEPING,
    **MASK_KEEPING_IN_3,
    **{name.format(f"{rank}D"): function for name, function in _SPATIAL.items() for rank in (1, 2, 3)},
    **{name: partial(merged, function) for name, function in MERGES.items()},
    "Average": lambda operands: divide(merged(add, operands), len(operands)),
    "Concatenate": lambda operands, *, axis: indexing.concatenate(operands, axis),
    "Dot": dot,
    "Embedding": lambda x, *, embeddings, mask_zero=False: indexing.take(embeddings, astype(x, INT64), 0, wraps=False),
    "Masking": lambda x, *, mask_value: apply("keep", x, reductions.max(apply("not_equal", x, mask_value), -1, True)),
    "EinsumDense": einsum_dense,
    "RMSNormalization": lambda x, *, scale, axis, epsilon: norms.rms_norm(x, axis, scale, epsilon),
    "Flatten": flatten,
    "Reshape": lambda x, *, target_shape: reshape(x, [x.shape[0], *target_shape]),
    "Permute": lambda x, *, dims: transpose(x, [0, *dims]),
    "RepeatVector": lambda x, *, n: broadcast_to(expand_dims(x, 1), [1, n, 1]),
    "Attention": attention,
    "AdditiveAttention": partial(attention, score_mode="additive"),
}
