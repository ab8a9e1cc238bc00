"""Quantised files. Weights are turned back into floats, and activations are rounded only where the file fixes how."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.formats.onnx.convolutions import conv
from rnnstream.formats.onnx.file import dtype_for
from rnnstream.formats.onnx.recurrent import recurrent
from rnnstream.graph.cells import Lstm
from rnnstream.tracing import formulas, norms, products
from rnnstream.tracing.constants import fixed, is_fixed
from rnnstream.tracing.elementwise import add, apply, astype, divide, multiply, subtract
from rnnstream.tracing.layout import dtype_of, swapaxes
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError, active


class Unrounded(NamedTuple):
    """`x` times the scale of a DynamicQuantizeLinear to this `power`, plus its zero point if it is `shifted`.

    Those two come from the range of the whole batch and sequence. They are never computed, so they must cancel.
    """

    x: Any
    origin: object
    power: int
    shifted: bool = False


def dynamic_quantize(x: Any) -> tuple[Unrounded, ...]:
    origin, one, zero = object(), np.ones((), FLOAT32), np.zeros((), np.uint8)
    return Unrounded(x, origin, -1, True), Unrounded(one, origin, 1), Unrounded(zero, origin, 0, True)


def with_unrounded(op: str, compute: Callable[..., Any], operands: list[Any]) -> Any:
    marked = {index: x for index, x in enumerate(operands) if isinstance(x, Unrounded)}
    origins, shifted = {x.origin for x in marked.values()}, [index for index, x in marked.items() if x.shifted]
    if len(origins) > 1 or shifted != _SHIFTED_OPERANDS.get(op):
        raise UnsupportedError("an operand from DynamicQuantizeLinear")
    if op == "DequantizeLinear":
        compute, operands = multiply, operands[:2]
    result = compute(*(x.x if isinstance(x, Unrounded) else x for x in operands))
    power = sum(x.power for x in marked.values())
    return Unrounded(result, origins.pop(), power) if power else result


_SHIFTED_OPERANDS = {"MatMulInteger": [0, 2], "ConvInteger": [0, 2], "DequantizeLinear": [0, 2], "Mul": [], "Cast": []}


def _spread(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, so that it broadcasts."""
    numbers = np.zeros((), FLOAT32) if parameter is None else fixed(parameter).astype(FLOAT32)
    if block_size and numbers.size > 1:
        return numbers.take(np.arange(x.shape[axis]) // block_size, axis)
    return (
        numbers.reshape(())
        if numbers.size == 1
        else numbers
        if numbers.ndim > 1
        else norms.along(numbers, axis, x.ndim)
    )


def dequantize(
    x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    scale, zero = (_spread(parameter, x, axis, block_size) for parameter in (scale, zero))
    if not is_fixed(x):
        return multiply(subtract(astype(x, FLOAT32), zero), scale)
    weights = (fixed(x).astype(FLOAT32) - zero) * scale
    return active().weight(active().name.partition(" ")[2].strip("'"), weights) if weights.ndim else weights


def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = dtype_for(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else dtype_of(zero)
    if dtype.kind not in "iu":
        raise UnsupportedError(f"a result in {dtype.name}")
    scale, zero = (_spread(parameter, x, axis, block_size) for parameter in (scale, zero))
    y = formulas.clip(
        add(apply("round", divide(x, scale)), zero), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    )
    return y.changed(dtype=dtype) if isinstance(y, Tensor) else astype(y, dtype)


def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return products.matmul(dequantize(a, 1, a_zero, axis=-2), dequantize(b, 1, b_zero, axis=-1))


def linear_matmul(a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, *output: Any) -> Any:
    return quantize(
        products.matmul(dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1)), *output
    )


def linear_conv(*operands: Any, **geometry: Any) -> Any:
    x, w, output = dequantize(*operands[:3]), dequantize(*operands[3:6], axis=0), operands[6:8]
    bias = dequantize(operands[8], fixed(operands[1]) * fixed(operands[4]), axis=0) if operands[8:] else None
    return quantize(conv(x, w, bias, **geometry), *output)


def dynamic_lstm(x: Any, w: Any, r: Any, *rest: Any, **attributes: Any) -> Any:
    """Its matrices are transposed, with a scale for each direction or for each of its columns."""

    def matrix(weights: Any, *parameters: Any) -> Any:
        return swapaxes(dequantize(weights, *(fixed(p).reshape(len(weights), 1, -1) for p in parameters)), 1, 2)

    return recurrent(Lstm, x, matrix(w, *rest[5:7]), matrix(r, *rest[7:9]), *rest[:5], **attributes)


OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantize,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "ConvInteger": lambda x, w, x_zero=None, w_zero=None, **geometry: conv(
        dequantize(x, 1, x_zero), dequantize(w, 1, w_zero, axis=0), **geometry
    ),
    "QLinearMatMul": linear_matmul,
    "QLinearConv": linear_conv,
    "com.microsoft.DynamicQuantizeLSTM": dynamic_lstm,
    "com.microsoft.DynamicQuantizeMatMul": lambda a, b, scale, zero=None, bias=None: norms.scaled(
        products.matmul(a, dequantize(b, scale, zero, axis=-1)), None, bias
    ),
}
