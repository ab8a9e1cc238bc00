"""Operands that must be known while tracing: shapes, axes, and the weights of cells and convolutions."""

from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.weights import Weight
from rnnstream.tracing import sizes
from rnnstream.tracing.layout import as_operand
from rnnstream.tracing.simplify import needed
from rnnstream.tracing.sizes import Size
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError, active, values_in


class NotConstantError(ValueError):
    def __init__(self, node: str, inputs: list[str]) -> None:
        super().__init__(f"{node} needs a constant where it depends on {inputs}")
        self.inputs = inputs


def inputs_behind(x: Any) -> list[str]:
    if not isinstance(x, Tensor):
        return []
    tracer = active()
    read = values_in(x.addresses).union(*(op.sources for op in needed(tracer.ops, [x.addresses])))
    return [name for value, name in tracer.inputs.items() if value in read]


def is_fixed(x: Any) -> bool:
    """Whether it is known once the length and the batch size are."""
    return isinstance(x, np.ndarray | Weight | Tensor) and not inputs_behind(x)


def _constant(x: Any) -> Any:
    tracer, x = active(), as_operand(x)
    if not isinstance(x, Tensor):
        return x
    if inputs := inputs_behind(x):
        raise NotConstantError(tracer.name, inputs)
    if x.batch:
        tracer.cross_batch("needs a constant that has the batch's size")
    if x.time or not tracer.is_constant(x.addresses):
        tracer.no_rule("needs a constant that depends on the length")
    constant = tracer.constant_at(x.addresses) if x.addresses.size else np.empty(x.addresses.shape)
    return constant if isinstance(constant, Weight) else constant.astype(x.dtype)


def weights_in(x: Any) -> Any:
    """A constant that stays trainable."""
    try:
        return None if x is None else _constant(x)
    except NotConstantError as error:
        raise UnsupportedError(f"weights that depend on {error.inputs}") from None


def fixed(x: Any) -> Array:
    """Its numbers."""
    numbers = active().numbers(_constant(x))
    if sizes.is_symbolic(numbers):
        return sizes.compute(lambda size: sizes.as_int(size) if isinstance(size, Size) else size, numbers)
    return numbers.astype(x.dtype) if isinstance(x, Weight) else numbers


def dims_in(x: Any) -> list[Any]:
    """As a list, in which sizes stay symbolic."""
    return active().numbers(_constant(list(x) if isinstance(x, range) else x)).reshape(-1).tolist()


def number_in(x: Any) -> Any:
    (number,) = dims_in(x)
    return number
