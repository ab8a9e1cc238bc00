"""The table of ONNX operators. Each takes a node's inputs by position and its attributes by name.

An attribute that an operator has no parameter for is refused, so none is ignored.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from rnnstream.formats.onnx import control, convolutions, layout, quantised, recurrent, spectra
from rnnstream.formats.onnx.file import dtype_for
from rnnstream.graph.functions import Formula
from rnnstream.tracing import formulas, norms, products, reductions
from rnnstream.tracing.constants import dims_in, fixed, number_in
from rnnstream.tracing.elementwise import (
    add,
    apply,
    astype,
    divide,
    is_integer,
    logical_not,
    multiply,
    negative,
    remainder,
    truncating_divide,
    where,
)
from rnnstream.tracing.layout import broadcast_to, dtype_of, expand_dims, moveaxis, reshape, swapaxes
from rnnstream.tracing.tracer import UnsupportedError


def like(y: Any, x: Any) -> Any:
    """ONNX keeps integers as integers where NumPy would go on in floats."""
    return astype(y, dtype_of(x)) if is_integer(x) else y


def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two concern only the 8-bit floats, which `astype` refuses."""
    return astype(x, dtype_for(to))


def dropout(x: Any, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> tuple[Any, Any]:
    if training_mode is not None and number_in(training_mode):
        raise UnsupportedError("training_mode")
    return x, broadcast_to(np.ones((), bool), x.shape)


def is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    ends = (np.inf if detect_positive else np.nan, -np.inf if detect_negative else np.nan)
    return formulas.logical_or(*(apply("equal", x, end) for end in ends))


def gemm(a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    y = products.matmul(swapaxes(a, -1, -2) if transA else a, swapaxes(b, -1, -2) if transB else b)
    y = y if alpha == 1 else multiply(y, alpha)
    return y if c is None or not beta else add(y, c if beta == 1 else multiply(c, beta))


def one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    count, (off, on) = int(number_in(depth)), fixed(values)
    chosen = expand_dims(astype(indices, np.dtype(np.int64)), -1)
    is_on = formulas.logical_or(*(apply("equal", chosen, np.arange(count) - wrap) for wrap in (0, count)))
    return moveaxis(where(is_on, on, off), -1, axis)


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def operator(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = [] if axes is None else dims_in(axes)
        return like(function(x, chosen if chosen or noop_with_empty_axes else None, bool(keepdims)), x)

    return operator


def arg_max(x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    return reductions.argmax(x, axis, bool(keepdims), bool(select_last_index))


def hardmax(x: Any, *, axis: int = -1) -> Any:
    return one_hot(reductions.argmax(x, axis), x.shape[axis], np.array([0, 1], np.float32), axis=axis)


def axes_from(x: Any, axis: int) -> range:
    return range(np.lib.array_utils.normalize_axis_index(axis, x.ndim), x.ndim)


def batch_normalization(
    x: Any, *parameters: Any, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Any:
    if training_mode:
        raise UnsupportedError("training_mode")
    return norms.batch_norm(x, 1, *parameters, epsilon=epsilon)


def layer_normalization(
    x: Any, gain: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Any, ...]:
    axes = axes_from(x, axis)
    y = norms.scaled(reductions.standardise(x, axes, epsilon), gain, bias)
    return y, reductions.mean(x, axes, True), divide(1, apply("sqrt", add(reductions.var(x, axes, True), epsilon)))


def lp_normalization(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = norms.norm(x, p, axis, True)
    return apply("keep", divide(x, norm), norm)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


_KERNELS = "Abs Cos Erf Exp Floor Log Relu Round Sigmoid Sign Sin Softplus Softsign Sqrt Tanh"
_BINARY = {"Add": "add", "Sub": "sub", "Mul": "mul", "PRelu": "prelu"}
_BINARY |= {"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal"}
_FORMULAS = {"Acos": "arccos", "Acosh": "arccosh", "Asin": "arcsin", "Asinh": "arcsinh", "Atanh": "arctanh"}
_FORMULAS |= {"HardSwish": "hard_swish", "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"}
_FORMULAS |= {op: op.lower() for op in ("Ceil", "Cosh", "Sinh", "Tan", "Mish", "IsNaN")}
OPERATORS: dict[str, Callable[..., Any]] = {
    **layout.OPERATORS,
    **convolutions.OPERATORS,
    **recurrent.OPERATORS,
    **control.OPERATORS,
    **quantised.OPERATORS,
    **{op: _plain(partial(apply, op.lower())) for op in _KERNELS.split()},
    **{op: partial(lambda name, a, b: apply(name, a, b), name) for op, name in _BINARY.items()},
    **{op: getattr(formulas, name) for op, name in _FORMULAS.items()},
    "Neg": negative,
    "Not": logical_not,
    "Reciprocal": lambda x: divide(1, x),
    "Atan": lambda x: apply("atan2", x, 1),
    "IsInf": is_inf,
    "Elu": lambda x, *, alpha=1.0: apply(Formula("elu", alpha), x),
    "Celu": lambda x, *, alpha=1.0: formulas.celu(x, alpha),
    "Selu": lambda x, *, alpha=formulas.SELU[0], gamma=formulas.SELU[1]: formulas.selu(x, alpha, gamma),
    "Gelu": lambda x, *, approximate="none": formulas.gelu(x, {"none": False, "tanh": True}[approximate]),
    "Swish": lambda x, *, alpha=1.0: multiply(x, apply("sigmoid", multiply(x, alpha))),
    "LeakyRelu": lambda x, *, alpha=0.01: apply(Formula("leaky_relu", alpha), x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: apply(Formula("threshold_relu", alpha), x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: apply(Formula("hard_sigmoid", alpha, beta), x),
    "Shrink": lambda x, *, lambd=0.5, bias=0.0: like(formulas.shrink(x, lambd, bias), x),
    "Div": lambda a, b: truncating_divide(a, b) if is_integer(a) else divide(a, b),
    "Mod": lambda a, b, *, fmod=0: apply("fmod", a, b) if fmod else remainder(a, b),
    "Pow": lambda a, b: like(apply("pow", a, b), a),
    "Greater": lambda a, b: apply("less", b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "Sum": _variadic(add),
    "Min": _variadic(partial(apply, "min")),
    "Max": _variadic(partial(apply, "max")),
    "Mean": lambda *operands: divide(reduce(add, operands), len(operands)),
    "Where": where,
    "Clip": lambda x, min=None, max=None: formulas.clip(x, min, max),
    "Cast": cast,
    "CastLike": lambda x, other, *, saturate=1, round_mode="up": astype(x, dtype_of(other)),
    "Dropout": dropout,
    "OneHot": one_hot,
    "Trilu": lambda x, k=0, *, upper=1: where(formulas.triangle(x, number_in(k), bool(upper)), x, 0),
    "MatMul": products.matmul,
    "Gemm": gemm,
    "Einsum": lambda *operands, equation: products.einsum(equation, *operands),
    "ReduceSum": reduction(reductions.sum),
    "ReduceMean": reduction(reductions.mean),
    "ReduceMax": reduction(reductions.max),
    "ReduceMin": reduction(reductions.min),
    "ReduceProd": reduction(reductions.prod),
    "ReduceL1": reduction(lambda x, *where: norms.norm(x, 1, *where)),
    "ReduceL2": reduction(lambda x, *where: norms.norm(x, 2, *where)),
    "ReduceSumSquare": reduction(lambda x, *where: reductions.reduce(x, "sum_squares", *where)),
    "ReduceLogSum": reduction(lambda x, *where: apply("log", reductions.sum(x, *where))),
    "ReduceLogSumExp": reduction(reductions.logsumexp),
    "GlobalAveragePool": lambda x: reductions.mean(x, range(2, x.ndim), True),
    "GlobalMaxPool": lambda x: reductions.max(x, range(2, x.ndim), True),
    "TopK": lambda x, k, *, axis=-1, largest=1, sorted=1: reductions.top(x, number_in(k), axis, bool(largest)),
    "ArgMax": arg_max,
    "ArgMin": lambda x, **options: arg_max(negative(astype(x, np.dtype(float))), **options),
    "CumSum": lambda x, axis, *, exclusive=0, reverse=0: like(
        reductions.cumsum(x, number_in(axis), exclusive, reverse), x
    ),
    "Softmax": lambda x, *, axis=-1: reductions.softmax(x, axis),
    "LogSoftmax": lambda x, *, axis=-1: reductions.softmax(x, axis, True),
    "Hardmax": hardmax,
    "BatchNormalization": batch_normalization,
    "InstanceNormalization": lambda x, gain, bias, *, epsilon=1e-5: norms.group_norm(
        x, x.shape[1], gain, bias, epsilon
    ),
    "GroupNormalization": lambda x, gain, bias, *, num_groups, epsilon=1e-5, stash_type=1: norms.group_norm(
        x, num_groups, gain, bias, epsilon
    ),
    "LayerNormalization": layer_normalization,
    "RMSNormalization": lambda x, gain, *, axis=-1, epsilon=1e-5, stash_type=1: norms.rms_norm(
        x, axes_from(x, axis), gain, epsilon
    ),
    "DFT": spectra.dft,
    "STFT": spectra.stft,
    "LpNormalization": lp_normalization,
}
# What an operator did before an opset.
EARLIER: dict[str, tuple[int, Callable[..., Any]]] = {
    "Softmax": (13, lambda x, *, axis=1: reductions.softmax(x, axes_from(x, axis))),
    "LogSoftmax": (13, lambda x, *, axis=1: reductions.softmax(x, axes_from(x, axis), True)),
    "DFT": (20, lambda x, length=None, *, axis=1, **options: spectra.dft(x, length, axis, **options)),
    "Hardmax": (13, lambda x, *, axis=1: reshape(hardmax(layout.flatten(x, axis=axis)), x.shape)),
}
