"""Functions of each element, with broadcasting."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, Array
from rnnstream.common.limits import LARGEST_WEIGHT
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.graph.lengths import NoRuleError
from rnnstream.graph.stateless import Elementwise, Exact
from rnnstream.graph.weights import Weight, derive
from rnnstream.tracing import layout, sizes
from rnnstream.tracing.layout import as_operand, dtype_of
from rnnstream.tracing.sizes import Size
from rnnstream.tracing.tensor import Operand, Tensor, memory_order
from rnnstream.tracing.tracer import FIRST, SECOND, ZERO, UnsupportedError, active

BOOL = np.dtype(bool)
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# These take integers to integers. Constants go through NumPy, whose integers are exact at any size.
ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "pow": np.power, "fmod": np.fmod},
    **{"min": np.minimum, "max": np.maximum, "abs": np.abs, "sign": np.sign, "relu": lambda x: np.maximum(x, 0)},
    **{"less": np.less, "less_equal": np.less_equal, "equal": np.equal, "not_equal": np.not_equal},
    **{"keep": lambda x, c: np.where(c, x, x.dtype.type(0)), "drop": lambda x, c: np.where(c, x.dtype.type(0), x)},
    **dict.fromkeys(("identity", "floor", "truncate", "round"), np.positive),
}
GROWING = ("add", "sub", "mul", "pow")
# Of each short float: the bits after the point, the smallest number that has them all, and the largest.
SHORT_FLOATS = {"float16": (10, 2.0**-14, 65504.0), "bfloat16": (7, 2.0**-119, 3.3895313892515355e38)}


def is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.name in SHORT_FLOATS or (dtype.type.__module__ == "numpy" and dtype.kind in "fiub")


def is_integer(x: Operand) -> bool:
    return dtype_of(x).kind in "iub"


def _emit(node: Elementwise | Exact, tensors: list[Tensor], dtype: np.dtype[Any]) -> Tensor:
    """The result lies in memory as its largest operand does, so that a chain of these needs no copies."""
    tracer = active()
    shape = np.broadcast_shapes(*(x.addresses.shape for x in tensors))
    tracer.reserve(math.prod(shape))
    spread = [np.broadcast_to(x.addresses, shape) for x in tensors]
    lead = 0
    if len(tensors) > 1:
        lead = max((0, 1), key=lambda k: (not tracer.is_constant(tensors[k].addresses), tensors[k].addresses.size))
    order = memory_order(spread[lead])
    (result,) = tracer.emit(node, [addresses.transpose(order).reshape(-1, 1) for addresses in spread], 1)
    return tensors[0].holding(
        result.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist()), dtype
    )


def with_axis_innermost(x: Tensor, axis: int) -> Tensor:
    """The same, copied if need be, so that elements along this axis are neighbours in memory."""
    tracer, moved = active(), np.moveaxis(x.addresses, axis, -1)
    if (np.diff(moved) == 1).mean() > 0.5 or tracer.is_constant(moved) or (x.timeline and x.timeline.head):
        return x
    is_zero = moved == ZERO
    addresses = np.zeros(moved.shape, np.int64)
    addresses[~is_zero] = tracer.emit(Elementwise(formula=IDENTITY, a=FIRST), [moved[~is_zero][:, None]], 1)[0][:, 0]
    return x.changed(addresses=np.moveaxis(addresses, -1, axis))


def exact(x: Tensor) -> Tensor:
    """Integers travel as floats. This makes a call fail where one is too large for that."""
    if x.is_exact or x.dtype.kind not in "iu" or x.dtype.itemsize <= 2:
        return x
    if active().is_constant(x.addresses):
        active().needs_float64 = f"{active().name} has integers of 2^24 or more"
        return x
    return _emit(Exact(x=FIRST), layout.aligned([x]), x.dtype).changed(is_exact=True)


def wrapped(x: Tensor) -> Tensor:
    """The result of arithmetic, in the range of its integer type."""
    if x.dtype.kind not in "iu" or (x.dtype.kind == "i" and x.dtype.itemsize >= 4):
        return x
    if x.dtype.itemsize >= 4:
        raise UnsupportedError(f"arithmetic in {x.dtype}")
    lowest, wide = int(np.iinfo(x.dtype).min), exact(x.changed(dtype=layout.INT64)).changed(dtype=FLOAT32)
    return add(remainder(subtract(wide, lowest), 256**x.dtype.itemsize), lowest).changed(dtype=x.dtype)  # type: ignore[no-any-return]


def _with_number(function: str, number: float, number_first: bool) -> Formula | None:
    """The function of one operand that a binary function becomes when the other is a number."""
    if not math.isfinite(number) or (number_first and function in ("pow", "prelu")):
        return None
    return {
        "add": Formula("affine", 1, number),
        "sub": Formula("affine", -1, number) if number_first else Formula("affine", 1, -number),
        "mul": Formula("affine", number),
        "min": Formula("clip", -math.inf, number),
        "max": Formula("clip", number, math.inf) if number else Formula("relu"),
        "prelu": Formula("leaky_relu", number),
        "pow": {1.0: IDENTITY, 0.5: Formula("sqrt")}.get(number),
    }.get(function)


def _result_type(name: str, given: tuple[Any, ...], operands: list[Operand]) -> np.dtype[Any]:
    """As in NumPy, a Python number takes the type of the other operand."""
    if name in COMPARISONS:
        return BOOL
    kinds = [item if type(item) in (bool, int, float) else dtype_of(x) for item, x in zip(given, operands, strict=True)]
    dtype = np.result_type(*kinds[: 1 if name in ("keep", "drop") else 2])
    return dtype if dtype.kind == "f" or name in ON_INTEGERS else FLOAT32


def _of_constants(formula: Formula, operands: list[Any], dtype: np.dtype[Any]) -> Any:
    tracer = active()
    if any(isinstance(operand, Weight) for operand in operands) and dtype != BOOL:
        return derive("apply", formula, *operands)
    arrays = [tracer.numbers(operand) for operand in operands]
    tracer.reserve(math.prod(np.broadcast_shapes(*(array.shape for array in arrays))), LARGEST_WEIGHT)
    if dtype.kind != "f":
        return np.asarray(ON_INTEGERS[formula.name](*arrays)).astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        return formula.compute(FLOAT64 if dtype == FLOAT64 else FLOAT32, *arrays).astype(dtype, copy=False)


def apply(formula: Formula | str, *given: Any) -> Any:
    """One of `FUNCTIONS`."""
    formula = Formula(formula) if isinstance(formula, str) else formula
    name, operands = formula.name, [as_operand(item) for item in given]
    dtype = _result_type(name, given, operands)
    if any(map(sizes.is_symbolic, operands)) and all(map(sizes.are_whole, operands)) and name in sizes.ARITHMETIC:
        return sizes.compute(sizes.ARITHMETIC[name], *operands)  # type: ignore[arg-type]
    if any(map(sizes.is_symbolic, operands)) and name in COMPARISONS and all(map(sizes.have_whole_values, operands)):
        with suppress(NoRuleError):
            return sizes.compute(sizes.ARITHMETIC[name], *(astype(x, layout.INT64) for x in operands))
    if not any(isinstance(operand, Tensor) or sizes.is_symbolic(operand) for operand in operands):
        return _of_constants(formula, operands, dtype)
    if dtype == BOOL and name in GROWING:
        return apply({"add": "max", "sub": "not_equal", "mul": "min"}[name], *operands)
    tensors = layout.aligned(operands)
    on_integers = all(map(is_integer, operands)) and (dtype.kind != "f" or name == "div")
    # Rounding keeps the order of numbers, so comparing with an exact one is right at any size.
    if on_integers and name not in ("keep", "drop") and not (dtype == BOOL and any(x.is_exact for x in tensors)):
        tensors = [exact(x) for x in tensors]
    result = _simplified(formula, operands, tensors, dtype) or _emit(
        Elementwise(formula=formula, a=FIRST, b=SECOND if len(tensors) > 1 else None), tensors, dtype
    )
    if name in GROWING:
        return wrapped(result) if on_integers else result
    return (
        result.changed(is_exact=dtype == BOOL or all(x.is_exact for x in tensors))
        if on_integers or dtype == BOOL
        else result
    )


def _simplified(
    formula: Formula, operands: list[Operand], tensors: list[Tensor], dtype: np.dtype[Any]
) -> Tensor | None:
    if formula in (IDENTITY, Formula("affine", 1, 0)):
        return tensors[0].changed(dtype=dtype)
    for index, operand in enumerate(operands if len(operands) == 2 else ()):
        if formula.name == "pow" and index and isinstance(operand, Weight):
            operand = active().numbers(operand)
        if (
            isinstance(operand, np.ndarray)
            and operand.size
            and operand.dtype != object
            and (operand == operand.flat[0]).all()
        ):
            shape, number = np.broadcast_shapes(*(x.addresses.shape for x in tensors)), float(operand.flat[0])
            other = tensors[1 - index].holding(np.broadcast_to(tensors[1 - index].addresses, shape), FLOAT32)
            if formula.name == "pow" and index and number in (2, 3):
                square = multiply(other, other)
                return (square if number == 2 else multiply(square, other)).changed(dtype=dtype)  # type: ignore[no-any-return]
            if simpler := _with_number(formula.name, number, index == 0):
                return apply(simpler, other).changed(dtype=dtype)  # type: ignore[no-any-return]
    return None


def add(a: Any, b: Any) -> Any:
    return apply("add", a, b)


def subtract(a: Any, b: Any) -> Any:
    return apply("sub", a, b)


def multiply(a: Any, b: Any) -> Any:
    return apply("mul", a, b)


def divide(a: Any, b: Any) -> Any:
    return apply("div", a, b)


def negative(x: Any) -> Any:
    return multiply(x, -1)


def _integer_division(a: Any, b: Any, on_constants: Callable[..., Any], rounding: str) -> Any:
    x, y = as_operand(a), as_operand(b)
    if sizes.are_whole(x) and sizes.are_whole(y):
        return _whole_quotient(on_constants, x, y)
    dtype, quotient = _result_type("mul", (a, b), [x, y]), apply(rounding, divide(a, b))
    return quotient.changed(dtype=dtype, is_exact=True) if isinstance(quotient, Tensor) else quotient


def _whole_quotient(function: Callable[..., Any], x: Any, y: Any) -> Array:
    result = sizes.compute(function, x, y)
    return result if sizes.is_symbolic(result) else result.astype(dtype_of(x))


def floor_divide(a: Any, b: Any) -> Any:
    return _integer_division(a, b, lambda x, y: x // y, "floor")


def truncating_divide(a: Any, b: Any) -> Any:
    def quotient(x: Any, y: Any) -> Any:
        if isinstance(x, Size):
            active().assume(x.length)
        return x // y if isinstance(x, Size) or (x < 0) == (y < 0) else -(-x // y)

    return _integer_division(a, b, quotient, "truncate")


def remainder(a: Any, b: Any) -> Any:
    """With the sign of `b`."""
    if sizes.are_whole(as_operand(a)) and sizes.are_whole(as_operand(b)):
        return subtract(a, multiply(floor_divide(a, b), b))
    rest = apply("fmod", a, b)
    return add(rest, apply("keep", b, apply("less", multiply(apply("sign", rest), apply("sign", b)), 0)))


def as_truth(x: Any) -> Any:
    return x if dtype_of(as_operand(x)) == BOOL else apply("not_equal", x, 0)


def logical_not(x: Any) -> Any:
    return apply("equal", x, 0)


def where(condition: Any, a: Any, b: Any) -> Any:
    truth: Any = as_operand(condition)
    operands: list[Any] = [as_operand(a), as_operand(b)]
    dtype = _result_type("mul", (a, b), operands)
    if all(isinstance(x, np.ndarray) for x in (truth, *operands)):
        active().reserve(math.prod(np.broadcast_shapes(*(x.shape for x in (truth, *operands)))), LARGEST_WEIGHT)
        chosen = np.where(as_truth(truth), *operands)
        return sizes.as_array(chosen) if chosen.dtype == object else chosen.astype(dtype)
    if isinstance(truth, np.ndarray) and any(isinstance(x, Tensor) for x in operands):
        mask, first, second = layout.aligned([np.asarray(as_truth(truth)), *operands])
        active().reserve(math.prod(np.broadcast_shapes(*(x.addresses.shape for x in (mask, first, second)))))
        addresses = np.where(mask.addresses, first.addresses, second.addresses)
        return first.changed(addresses=addresses, dtype=dtype, is_exact=first.is_exact and second.is_exact)
    is_zero = [isinstance(x, np.ndarray) and not x.ndim and x.dtype != object and not x for x in operands]
    parts = [
        apply(name, x, truth) for name, x, zero in zip(("keep", "drop"), operands, is_zero, strict=True) if not zero
    ]
    if not any(isinstance(part, Tensor) for part in parts):
        return add(*parts) if len(parts) > 1 else parts[0] if parts else apply("keep", a, truth)
    floats = [layout.as_tensor(part).changed(dtype=FLOAT32) for part in parts]
    return (add(*floats) if len(floats) > 1 else floats[0]).changed(dtype=dtype)


def astype(x: Operand, dtype: np.dtype[Any]) -> Any:
    """Floats of 32 bits or more are all computed in the model's precision."""
    source = dtype_of(x)
    if dtype == BOOL:
        return as_truth(x)
    if not is_supported(dtype):
        raise UnsupportedError(f"a cast to {dtype.name}")
    if isinstance(x, np.ndarray) and x.dtype != object:
        with np.errstate(all="ignore"):
            return x.astype(dtype).astype(FLOAT32) if dtype.name in SHORT_FLOATS else x.astype(dtype, copy=False)
    if isinstance(x, np.ndarray) and dtype.kind in "if" and dtype.itemsize >= 4:
        number = float if dtype.kind == "f" else int
        return sizes.compute(lambda s: replace(s, is_float=number is float) if isinstance(s, Size) else number(s), x)
    if dtype.name in SHORT_FLOATS and dtype != source:
        digits, smallest, largest = SHORT_FLOATS[dtype.name]
        short = apply(Formula("shorten", digits, smallest), astype(x, FLOAT32))
        return where(apply("less", largest, apply("abs", short)), multiply(short, math.inf), short)
    if dtype.kind == "f":
        return x if isinstance(x, Weight) else layout.as_tensor(x).changed(dtype=dtype)
    if isinstance(x, Weight):
        return astype(active().numbers(x), dtype)
    whole = layout.as_tensor(apply("truncate", x) if source.kind == "f" else x)
    fits = source.kind != "f" and np.can_cast(source, dtype)
    whole = whole.changed(dtype=dtype, is_exact=whole.is_exact or (fits and source.itemsize <= 2))
    return whole if fits else wrapped(whole if dtype.itemsize < 4 or source.kind == "f" else exact(whole))
