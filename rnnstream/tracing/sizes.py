"""Sizes that depend on the length or on the batch. They stay symbolic, also where a source computes with them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnnstream.common.arrays import MOST_AXES, Array
from rnnstream.graph.lengths import Length
from rnnstream.tracing.tracer import active

ENDLESS = 10**9  # exporters write "to the end" as a bound of at least this


@dataclass(frozen=True)
class Size:
    """`length`, times the batch size if `batch` is 1."""

    length: Length
    batch: int = 0
    is_float: bool = field(default=False, compare=False)  # the source has cast it

    @property
    def has_time(self) -> bool:
        return self.length.constant is None

    def __add__(self, other: Dim) -> Dim:
        a, b, batch = _alike(self, other)
        return size_of(a + b, batch)

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __mul__(self, other: Dim) -> Dim:
        (a, first), (b, second) = _parts(self), _parts(other)
        if first and second:
            active().cross_batch("pairs the rows of the batch with each other")
        if a.constant is None and b.constant is None:
            active().no_rule("pairs the steps of a sequence with each other")
        return size_of(b * a.constant if a.constant is not None else a * (b.constant or 0), first or second)

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __floordiv__(self, other: Dim) -> Dim:
        (a, first), (b, second) = _parts(self), _parts(other)
        if b.constant is None:
            ratio = a.rate / b.rate if b.rate else None
            if not ratio or a * ratio.denominator != b * ratio.numerator:
                active().no_rule("divides by the length")
            a, b = Length((ratio.numerator,)), Length((ratio.denominator,))
        quotient = a // (b.constant or 0)
        if second > first or (first > second and quotient * (b.constant or 0) != a):
            active().cross_batch("divides the batch")
            first = second
        return size_of(quotient, first * (not second))

    def __rfloordiv__(self, other: int) -> Dim:
        return Size(Length((other,))) // self

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __ge__(self, other: Dim) -> bool:
        return _decided(self, other)

    def __lt__(self, other: Dim) -> bool:
        return not _decided(self, other)

    def __le__(self, other: Dim) -> bool:
        return _decided(other, self)

    def __gt__(self, other: Dim) -> bool:
        return not _decided(other, self)

    def __repr__(self) -> str:
        return " ".join([f"({self.length})"] * (self.length.constant != 1) + ["B"] * bool(self.batch))


type Dim = int | Size
BATCH = Size(Length((1,)), 1)


def size_of(length: Length, batch: int = 0) -> Dim:
    return Size(length, batch) if length.constant is None or (batch and length.constant) else length.constant


def _parts(size: Dim) -> tuple[Length, int]:
    if isinstance(size, Size):
        return active().canonical(size.length), size.batch
    return Length((operator.index(size),)), 0


def length_of(size: Dim) -> Length:
    """For a size that must not depend on the batch."""
    length, batch = _parts(size)
    if batch:
        active().cross_batch("depends on the batch size")
    return length


def _alike(a: Dim, b: Dim) -> tuple[Length, Length, int]:
    (first, batch), (second, other) = _parts(a), _parts(b)
    if bool(batch) == bool(other) or a == 0 or b == 0:
        return first, second, batch or other
    return length_of(a), length_of(b), 0


def is_at_least(a: Dim, b: Dim) -> bool | None:
    """For every length and batch size, or None if that depends on them."""
    tracer, (first, batch), (second, other) = active(), _parts(a), _parts(b)
    if first.constant is None and second.constant is None and first.clock != second.clock:
        return None
    if (second.constant or 0) >= ENDLESS or (first.constant or 0) >= ENDLESS:
        return (first.constant or 0) >= (second.constant or 0)

    def always(length: Length) -> bool:
        start = length.holds_from()
        return start is not None and start <= tracer.shortest(length.clock)

    # More rows move the difference one way, so one row decides only if they cannot bring it back.
    spread = first * bool(batch) - second * bool(other)
    if always(first - second) and always(spread):
        return True
    return False if always(second - first - 1) and always(spread * -1) else None


def _decided(a: Dim, b: Dim) -> bool:
    decision = is_at_least(a, b)
    if decision is None:
        if not any(isinstance(size, Size) and size.has_time for size in (a, b)):
            active().cross_batch("depends on the batch size")
        active().no_rule(f"depends on whether {a} reaches {b}")
    return decision


def larger(a: Dim, b: Dim) -> Dim:
    if is_at_least(a, b) is None and _parts(a)[0].rate == _parts(b)[0].rate and _parts(a)[1] == _parts(b)[1] == 0:
        return size_of(length_of(a).larger(length_of(b)))
    return a if is_at_least(a, b) or not _decided(b, a) else b


def smaller(a: Dim, b: Dim) -> Dim:
    return -larger(-a, -b)


def is_equal(a: Dim, b: Dim) -> bool:
    if _parts(a) == _parts(b):
        return True
    return False if False in (is_at_least(a, b), is_at_least(b, a)) else _decided(a, b) and _decided(b, a)


def declared(size: Dim) -> int | None:
    """At the one length and batch size that the source takes, if it fixes them."""
    tracer, (length, batch) = active(), _parts(size)
    if batch or (length.constant is None and length.clock not in tracer.declared_steps):
        return None
    return int(length(tracer.declared_steps.get(length.clock, 0)))


def as_int(size: Dim) -> int:
    """Where a rule needs a number. One that only cycles with the length is taken at a whole number of hops."""
    tracer, length = active(), length_of(size)
    if length.growth:
        tracer.no_rule("depends on the length")
    number = int(length(tracer.declared_steps.get(length.clock, 0)))
    tracer.assume(length - number, exact=True)
    return number


def unify(a: Length, b: Length) -> Length:
    """The source runs only where these two are equal."""
    tracer = active()
    a, b = tracer.canonical(a), tracer.canonical(b)
    if a.clock != b.clock:
        if len({tracer.declared_steps.get(length.clock) for length in (a, b)}) > 1 or a.rate != b.rate:
            tracer.no_rule("joins two inputs that differ in length")
        tracer.same_clock[max(a.clock, b.clock)] = min(a.clock, b.clock)
        a, b = tracer.canonical(a), tracer.canonical(b)
    if a != b:
        tracer.assume(a - b, exact=True)
    return a


def is_symbolic(operand: Any) -> bool:
    return isinstance(operand, np.ndarray) and operand.dtype == object


def as_array(sizes: Any) -> Array:
    """An array of objects while any is symbolic, and of numbers after."""
    array = np.asarray(sizes, object)
    return (
        array
        if any(isinstance(item, Size) for item in array.flat)
        else np.array(array.tolist(), None if array.size else int)
    )


# What each function does with sizes.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": smaller,
    "max": larger,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": is_equal,
    "not_equal": lambda a, b: not is_equal(a, b),
    "abs": lambda a: larger(a, -a),
    **dict.fromkeys(("identity", "floor", "truncate", "round"), lambda a: a),
}


def compute(function: Callable[..., Any], *arrays: Array) -> Array:
    return as_array(np.frompyfunc(function, len(arrays), 1)(*(array.astype(object) for array in arrays)))


def are_whole(operand: Any) -> bool:
    """Whether it holds only integers and sizes."""
    if is_symbolic(operand):
        return not any(isinstance(item, float) or getattr(item, "is_float", False) for item in operand.flat)
    return isinstance(operand, np.ndarray) and operand.dtype.kind in "iu"


def have_whole_values(operand: Any) -> bool:
    """Whatever their type. Some exporters cast sizes to floats in order to compare them."""
    is_small = isinstance(operand, np.ndarray) and operand.size <= MOST_AXES
    return is_small and all(
        isinstance(item, Size) or (abs(item) < ENDLESS and item == int(item)) for item in operand.flat
    )
