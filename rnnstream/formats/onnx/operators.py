"""The ONNX operators that compute, as traced operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from rnnstream.formats.onnx.call import Call, UnsupportedError
from rnnstream.formats.onnx.convolutions import conv, conv_transpose, pool
from rnnstream.formats.onnx.file import FLOATS
from rnnstream.formats.onnx.recurrent import recurrent
from rnnstream.graph.frame import Formula
from rnnstream.tracing import arithmetic
from rnnstream.tracing.arithmetic import along_axes, apply
from rnnstream.tracing.tracer import Operand, Tensor

# Our function for each operator of one operand, with the defaults of its alpha and beta.
UNARY = {
    **{
        op: Formula(op.lower())
        for op in ("Sqrt", "Abs", "Exp", "Log", "Sigmoid", "Tanh", "Relu", "Softplus", "Softsign")
    },
    "Neg": Formula("affine", -1),
    "HardSigmoid": Formula("hard_sigmoid", 0.2, 0.5),
    "LeakyRelu": Formula("leaky_relu", 0.01),
    "ThresholdedRelu": Formula("threshold_relu", 1),
    "Elu": Formula("elu", 1),
}
BINARY = {op: op.lower() for op in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "PRelu")} | {"Sum": "add"}


def is_integer(operand: Operand) -> bool:
    return operand.integer if isinstance(operand, Tensor) else operand.dtype.kind in "iub"


def unary(formula: Formula, call: Call) -> Tensor:
    formula = Formula(formula.name, call.get("alpha", formula.alpha), call.get("beta", formula.beta))
    return Tensor(apply(call.tracer, formula, call.tensor()).addresses, call.tensor().integer)


def binary(function: str, call: Call) -> Tensor:
    result = functools.reduce(lambda a, b: apply(call.tracer, function, a, b), call.arguments)
    integer = is_integer(call.arguments[0])
    if integer and function in ("div", "pow"):
        result = apply(call.tracer, "truncate", result)
    return Tensor(result.addresses, integer)


def clip(call: Call) -> Tensor:
    x = call.tensor()
    for function, bound in (("max", call.get("min", call.optional(1))), ("min", call.get("max", call.optional(2)))):
        if bound is not None:
            x = apply(call.tracer, function, x, bound if isinstance(bound, Tensor) else np.asarray(bound))
    return Tensor(x.addresses, call.tensor().integer)


def cast(call: Call) -> Tensor:
    x, target = call.tensor(), call.get("to")
    if target in FLOATS or (target is None and not is_integer(call.arguments[1])):
        return Tensor(x.addresses)
    if target == TensorProto.BOOL:
        return Tensor(apply(call.tracer, "not_equal", x, np.zeros(())).addresses, True)
    if target not in (TensorProto.INT32, TensorProto.INT64):
        raise UnsupportedError("a target that is no float, int32, int64 or bool")
    return x if x.integer else Tensor(apply(call.tracer, "truncate", x).addresses, True)


def dropout(call: Call) -> list[Any]:
    if call.constant(2, False):
        raise UnsupportedError("training_mode")
    return [call.tensor(), np.ones(call.tensor().shape, bool)]


def scatter(call: Call) -> Tensor:
    data, reduction = call.tensor().addresses.copy(), call.get("reduction", "none")
    places = np.arange(data.size).reshape(data.shape)[tuple(np.moveaxis(call.constant(1), -1, 0))]
    if places.shape != call.arguments[2].shape or reduction not in ("none", "add", "mul", "min", "max", "mean"):
        raise ValueError("its updates or its reduction are impossible")
    places, updates = places.reshape(-1), call.tensor(2).addresses.reshape(-1)
    if reduction == "none":
        data.flat[places] = updates
        return Tensor(data, call.tensor().integer)
    if reduction == "mean" and call.tensor().integer:
        raise UnsupportedError("a mean of integers")
    counts = np.bincount(places, minlength=data.size).reshape(data.shape) + 1.0
    while len(places):
        # One update for each place at a time.
        distinct, first = np.unique(places, return_index=True)
        operands = Tensor(data.flat[distinct]), Tensor(updates[first])
        data.flat[distinct] = apply(call.tracer, reduction.replace("mean", "add"), *operands).addresses
        places, updates = np.delete(places, first), np.delete(updates, first)
    return (
        apply(call.tracer, "div", Tensor(data), counts) if reduction == "mean" else Tensor(data, call.tensor().integer)
    )


def pad(call: Call) -> Tensor:
    x, mode = call.tensor().addresses, call.get("mode", "constant")
    axes, amounts = call.axes(call.constant(3, range(x.ndim))), np.zeros((x.ndim, 2), int)
    amounts[axes] = np.reshape(call.get("pads", call.constant(1)), (2, -1)).T
    x = x[
        tuple(
            slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, amounts, strict=True)
        )
    ]
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise UnsupportedError(f"mode {mode!r}")
    fill = call.optional(2)
    fill = call.tracer.lift(np.asarray(call.get("value", 0.0)) if fill is None or not math.prod(fill.shape) else fill)
    options = {"constant_values": fill.item()} if mode == "constant" else {}
    return Tensor(np.pad(x, np.maximum(amounts, 0), mode, **options), call.tensor().integer)


def gather(call: Call) -> Tensor:
    (axis,) = call.axes(call.get("axis", 0))
    indices = call.tensor(1)
    rows = arithmetic.look_up(call.tracer, np.moveaxis(call.constant(0), axis, 0), indices, wraps=True)
    count = len(indices.shape)
    return Tensor(np.moveaxis(rows.addresses, range(count), range(axis, axis + count)), rows.integer)


def gemm(call: Call) -> Tensor:
    k, n, *rows = range(len(call.arguments[0].shape) + 1)
    left = [*rows[:-1], k, *rows[-1:]] if call.get("transA") else [*rows, k]
    y = arithmetic.einsum(call.tracer, call.arguments[:2], [left, [n, k] if call.get("transB") else [k, n]], [*rows, n])
    y, c, beta = (
        apply(call.tracer, Formula("affine", call.get("alpha", 1.0)), y),
        call.optional(2),
        call.get("beta", 1.0),
    )
    if c is None or not beta:
        return y
    return apply(
        call.tracer,
        "add",
        y,
        apply(call.tracer, Formula("affine", beta), c) if isinstance(c, Tensor) else np.asarray(beta * c),
    )


def einsum(call: Call) -> Tensor:
    if len(call.arguments) > 2:
        raise UnsupportedError("more than two operands")
    inputs, arrow, output = call.get("equation").replace(" ", "").partition("->")
    terms, letters = inputs.split(","), sorted(set(filter(str.isalpha, inputs)))
    hidden = [len(x.shape) - len(term.replace("...", "")) for x, term in zip(call.arguments, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(letter for letter in letters if inputs.count(letter) == 1)

    def labels(term: str, count: int) -> list[int]:
        head, dots, tail = term.partition("...")
        middle = range(len(letters) + max(hidden) - count, len(letters) + max(hidden)) if dots else ()
        return [*map(letters.index, head), *middle, *map(letters.index, tail)]

    return arithmetic.einsum(call.tracer, call.arguments, list(map(labels, terms, hidden)), labels(output, max(hidden)))


def reduce(op: str, call: Call) -> Tensor:
    x, axes = call.tensor(), call.axes(call.get("axes", call.constant(1, [])))
    if op.startswith("Global"):
        axes = list(range(2, len(x.shape)))
    elif not axes and not call.get("noop_with_empty_axes"):
        axes = list(range(len(x.shape)))
    if op == "ReduceMin":
        x = apply(call.tracer, UNARY["Neg"], x)
    reduction = (
        "largest" if "Max" in op or "Min" in op else "sum_squares" if op in ("ReduceL2", "ReduceSumSquare") else "sum"
    )
    scale = 1 / max(math.prod(x.shape[axis] for axis in axes), 1) if "Mean" in op or "Average" in op else 1.0
    if call.tensor().integer and (scale != 1 or op == "ReduceL2"):
        raise UnsupportedError("integers")
    y = arithmetic.reduce(call.tracer, reduction, x, axes, scale)
    if op in ("ReduceMin", "ReduceL2"):
        y = apply(call.tracer, UNARY["Neg" if op == "ReduceMin" else "Sqrt"], y)
    return Tensor(np.expand_dims(y.addresses, axes) if call.get("keepdims", 1) else y.addresses, call.tensor().integer)


def softmax(logarithm: bool, call: Call) -> Tensor:
    # Before opset 13 it spans all the axes from `axis` on.
    x, (axis,) = call.tensor(), call.axes(call.get("axis", -1 if call.opset >= 13 else 1))
    axes = [axis] if call.opset >= 13 else list(range(axis, len(x.shape)))
    return along_axes(call.tracer, "softmax", x, axes, logarithm=logarithm)


def per_channel(call: Call, values: Any) -> Any:
    return values.reshape(-1, *[1] * (len(call.arguments[0].shape) - 2))


def batch_normalization(call: Call) -> Tensor:
    call.one_output("training outputs")
    if call.get("training_mode"):
        raise UnsupportedError("training_mode")
    gain, bias, mean, variance = (per_channel(call, call.weights(index).astype(float)) for index in range(1, 5))
    gain = gain / np.sqrt(variance + call.get("epsilon", 1e-5))
    return apply(call.tracer, "add", apply(call.tracer, "mul", call.tensor(), gain), bias - mean * gain)


def instance_normalization(call: Call) -> Tensor:
    x = call.tensor()
    y = along_axes(call.tracer, "standardise", x, range(2, len(x.shape)), epsilon=call.get("epsilon", 1e-5))
    y = apply(call.tracer, "mul", y, per_channel(call, call.weights(1)))
    return apply(call.tracer, "add", y, per_channel(call, call.weights(2)))


def layer_normalization(call: Call) -> list[Tensor]:
    tracer, x, epsilon = call.tracer, call.tensor(), call.get("epsilon", 1e-5)
    axes = list(range(call.axes(call.get("axis", -1))[0], len(x.shape)))
    y = apply(tracer, "mul", along_axes(tracer, "standardise", x, axes, epsilon=epsilon), call.arguments[1])
    results = [y if call.optional(2) is None else apply(tracer, "add", y, call.arguments[2])]
    if any(call.outputs[1:]):

        def mean(reduction: str, x: Tensor) -> Tensor:
            total = arithmetic.reduce(tracer, reduction, x, axes, 1 / math.prod(x.shape[axes[0] :]))
            return Tensor(np.expand_dims(total.addresses, axes))

        results.append(mean("sum", x))
        variance = apply(
            tracer, Formula("affine", 1, epsilon), mean("sum_squares", apply(tracer, "sub", x, results[1]))
        )
        results.append(apply(tracer, "div", np.ones(()), apply(tracer, "sqrt", variance)))
    return results


REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")
OPERATORS: dict[str, Callable[[Call], Any]] = {
    **{op: functools.partial(unary, formula) for op, formula in UNARY.items()},
    **{op: functools.partial(binary, function) for op, function in BINARY.items()},
    **{op: functools.partial(reduce, op) for op in (*REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool")},
    **{op: functools.partial(recurrent, op.lower()) for op in ("LSTM", "GRU", "RNN")},
    "Reciprocal": lambda call: apply(call.tracer, "div", np.ones(()), call.tensor()),
    "Clip": clip,
    "Cast": cast,
    "CastLike": cast,
    "Dropout": dropout,
    "Pad": pad,
    "Gather": gather,
    "ScatterND": scatter,
    "MatMul": lambda call: arithmetic.matmul(call.tracer, *call.arguments),
    "Gemm": gemm,
    "Einsum": einsum,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": functools.partial(pool, False),
    "AveragePool": functools.partial(pool, True),
    "Softmax": functools.partial(softmax, False),
    "LogSoftmax": functools.partial(softmax, True),
    "BatchNormalization": batch_normalization,
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
}
