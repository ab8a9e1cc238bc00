"""The functions of torch.nn.functional, other than the recurrent ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnnstream.graph.functions import Formula
from rnnstream.tracing import formulas, indexing, norms, products, reductions, sizes, windows
from rnnstream.tracing.constants import weights_in
from rnnstream.tracing.elementwise import add, apply, divide, multiply, where
from rnnstream.tracing.layout import dtype_of, expand_dims, squeeze, swapaxes, transpose
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.tracer import UnsupportedError
from rnnstream.tracing.windows import Sliding


def _windows(space: int, taps: Any, stride: Any, dilation: Any, padding: Any) -> list[Sliding]:
    settings = taps, stride or taps, dilation, *[0 if isinstance(padding, str) else padding] * 2
    plain = [Sliding(*axis) for axis in zip(*(np.broadcast_to(s, space).tolist() for s in settings), strict=True)]
    return [w._replace(before=(w.span - 1) // 2, after=w.span // 2) for w in plain] if padding == "same" else plain


def _batched(function: Callable[..., Any], x: Any, space: int, *arguments: Any) -> Any:
    return function(x, *arguments) if x.ndim > space + 1 else squeeze(function(expand_dims(x, 0), *arguments), 0)


def conv(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    shape = _windows(weight.ndim - 2, weight.shape[2:], stride, dilation, padding)
    return _batched(windows.convolve, input, len(shape), weights_in(weight), weights_in(bias), shape, groups)


def conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    shape = _windows(weight.ndim - 2, weight.shape[2:], stride, dilation, padding)
    shape = [
        w._replace(after=w.after - int(extra))
        for w, extra in zip(shape, np.broadcast_to(output_padding, len(shape)), strict=True)
    ]
    return _batched(windows.convolve_transposed, input, len(shape), weights_in(weight), weights_in(bias), shape, groups)


def _rounded(x: Any, shape: list[Sliding], ceil_mode: bool) -> list[Sliding]:
    return [w.rounded_up(size) if ceil_mode else w for w, size in zip(shape, x.shape[-len(shape) :], strict=True)]


def max_pool(
    space: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        raise UnsupportedError("return_indices")
    return _batched(
        windows.max_pool,
        input,
        space,
        _rounded(input, _windows(space, kernel_size, stride, dilation, padding), ceil_mode),
    )


def avg_pool(
    space: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> Any:
    if divisor_override:
        raise UnsupportedError("divisor_override")
    shape = _windows(space, kernel_size, stride, 1, padding)
    counted = [(w.before, w.after) for w in shape] if count_include_pad else None
    return _batched(windows.average_pool, input, space, _rounded(input, shape, ceil_mode), counted)


def adaptive_pool(
    reduce: Callable[..., Any], space: int, input: Any, output_size: Any, return_indices: bool = False
) -> Any:
    if return_indices:
        raise UnsupportedError("return_indices")
    counts = output_size if isinstance(output_size, tuple | list) else [output_size] * space
    for axis, count in enumerate(counts, -space):
        if count == 1:
            input = reduce(input, axis, True)
        elif count not in (None, input.shape[axis]):
            size = sizes.as_int(input.shape[axis])
            parts = [
                indexing.slice_along(input, axis, k * size // count, -(-(k + 1) * size // count)) for k in range(count)
            ]
            input = indexing.concatenate([reduce(part, axis, True) for part in parts], axis)
    return input


def interpolate(input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **others: Any) -> Any:
    wanted = size if scale_factor is None else scale_factor
    for axis, amount in enumerate(wanted if isinstance(wanted, tuple | list) else [wanted] * (input.ndim - 2), 2):
        count = amount // input.shape[axis] if scale_factor is None else amount
        is_whole = count * input.shape[axis] == amount if scale_factor is None else count == int(count)
        if not (mode.startswith("nearest") and is_whole) or any(others.values()):
            raise UnsupportedError("more than a repetition")
        input = indexing.repeat_along(input, axis, int(count), False)
    return input


def pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    for axis in range(len(pad) // 2):
        ours = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        input = pad_along(input, -1 - axis, pad[2 * axis], pad[2 * axis + 1], ours, 0 if value is None else value)
    return input


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0,
    eps: float = 1e-5,
) -> Any:
    if training:
        y = reductions.standardise(input, [0, *range(2, input.ndim)], eps)
        return norms.scaled(y, norms.along(weight, 1, y.ndim), norms.along(bias, 1, y.ndim))
    return norms.batch_norm(input, 1, weight, bias, running_mean, running_var, epsilon=eps)


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0,
    eps: float = 1e-5,
) -> Any:
    if use_input_stats:
        return norms.group_norm(input, input.shape[1], weight, bias, eps)
    return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return norms.scaled(reductions.standardise(input, range(-np.size(normalized_shape), 0), eps), weight, bias)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    epsilon = float(np.finfo(dtype_of(input)).eps) if eps is None else eps
    return norms.rms_norm(input, range(-np.size(normalized_shape), 0), weight, epsilon)


def weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    return multiply(v, divide(g, norms.norm(v, 2, [axis for axis in range(v.ndim) if axis != dim], True)))


def embedding(input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    if max_norm is not None:
        raise UnsupportedError("max_norm")
    return indexing.take(weight, input, 0, wraps=False)


def one_hot(tensor: Any, num_classes: int) -> Any:
    return indexing.take(np.eye(num_classes, dtype=np.int64), tensor, 0, wraps=False)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Any:
    if p and training and train:
        raise UnsupportedError("training=True")
    return input


def softmax(input: Any, dim: int, dtype: Any = None, *, logarithm: bool = False) -> Any:
    # Without `dim`, PyTorch goes by the number of axes.
    return reductions.softmax(input, int(input.ndim not in (0, 1, 3)) if dim is None else dim, logarithm)


def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    y = apply("softplus", input) if beta == 1 else divide(apply("softplus", multiply(input, beta)), beta)
    return y if threshold >= 20 else where(apply("less", threshold, multiply(input, beta)), input, y)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    scores = products.matmul(multiply(query, scale or 1 / math.sqrt(query.shape[-1])), swapaxes(key, -1, -2))
    attn_mask = formulas.triangle(scores, 0, False) if is_causal else attn_mask
    if attn_mask is not None:
        scores = where(attn_mask, scores, -math.inf) if dtype_of(attn_mask).kind == "b" else add(scores, attn_mask)
    shares = reductions.softmax(scores)
    # A query that may see nothing gets zeros.
    shares = (
        shares
        if attn_mask is None
        else apply("keep", shares, apply("not_equal", reductions.max(scores, -1, True), -math.inf))
    )
    return products.matmul(dropout(shares, dropout_p), value)


_SPATIAL: dict[str, Callable[[int], Callable[..., Any]]] = {
    "conv": lambda space: conv,
    "conv_transpose": lambda space: conv_transpose,
    "max_pool": lambda space: partial(max_pool, space),
    "avg_pool": lambda space: partial(avg_pool, space),
    "adaptive_avg_pool": lambda space: partial(adaptive_pool, reductions.mean, space),
    "adaptive_max_pool": lambda space: partial(adaptive_pool, reductions.max, space),
    "dropout": lambda space: dropout,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"{name}{space}d": make(space) for name, make in _SPATIAL.items() for space in (1, 2, 3)},
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_alpha_dropout"), dropout),
    **{f.__name__: f for f in (interpolate, pad, batch_norm, instance_norm, layer_norm, rms_norm, weight_norm)},
    **{f.__name__: f for f in (embedding, one_hot, softmax, softplus)},
    "linear": lambda input, weight, bias=None: norms.scaled(products.matmul(input, transpose(weight)), None, bias),
    "bilinear": lambda a, b, weight, bias=None: norms.scaled(
        products.einsum("...i,oij,...j->...o", a, weight, b), None, bias
    ),
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5: norms.group_norm(
        input, num_groups, weight, bias, eps
    ),
    "normalize": lambda input, p=2, dim=1, eps=1e-12: divide(input, apply("max", norms.norm(input, p, dim, True), eps)),
    "log_softmax": partial(softmax, logarithm=True),
    "scaled_dot_product_attention": attention,
    "gelu": lambda input, approximate="none": formulas.gelu(input, approximate == "tanh"),
    "elu": lambda input, alpha=1.0: apply(Formula("elu", alpha), input),
    "celu": lambda input, alpha=1.0: formulas.celu(input, alpha),
    "leaky_relu": lambda input, negative_slope=0.01: apply(Formula("leaky_relu", negative_slope), input),
    "prelu": lambda input, weight: apply("prelu", input, norms.along(weight, min(1, input.ndim - 1), input.ndim)),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: apply(Formula("clip", min_val, max_val), input),
    "threshold": lambda input, threshold, value: where(apply("less_equal", input, threshold), value, input),
    "softshrink": lambda input, lambd=0.5: formulas.shrink(input, lambd, lambd),
    "hardshrink": lambda input, lambd=0.5: formulas.shrink(input, lambd, 0),
    "glu": lambda input, dim=-1: formulas.glu(input, dim),
    "relu6": partial(apply, Formula("clip", 0, 6)),
    "hardsigmoid": partial(apply, Formula("hard_sigmoid", 1 / 6, 0.5)),
    "hardswish": formulas.hard_swish,
    "selu": formulas.selu,
    "mish": formulas.mish,
    "log_sigmoid": formulas.log_sigmoid,
}
