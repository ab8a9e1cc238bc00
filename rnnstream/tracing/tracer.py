"""Records nodes whose operands are still matrices of addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array
from rnnstream.common.limits import LARGEST_TENSOR, MOST_ELEMENTS, MOST_NODES, check_limit
from rnnstream.graph.lengths import Condition, Length, NoRuleError, T
from rnnstream.graph.node import Node, Timed, View
from rnnstream.graph.temporal import Fold
from rnnstream.graph.weights import Constant, Weight, derive, evaluate, named

# An address is value << VALUE_SHIFT | offset.
VALUE_SHIFT = 32
OFFSET = (1 << VALUE_SHIFT) - 1
ZERO = 0  # the address of a constant 0
# In a recorded node, these stand for its first, second and third operand.
FIRST, SECOND, THIRD = (View(index, 0, 0, 0, 0) for index in range(3))


class UnsupportedError(ValueError):
    """Its message is a phrase that names what is not supported."""


class BatchError(ValueError):
    """Something may cross from one row of the batch to another."""


def values_in(addresses: Array) -> set[int]:
    values = addresses.reshape(-1) >> VALUE_SHIFT
    return {*values[:1].tolist(), *values[1:][values[1:] != values[:-1]].tolist()}


def addresses_of(value: int, size: int) -> Array:
    return np.arange(value << VALUE_SHIFT, (value << VALUE_SHIFT) + size, dtype=np.int64)


class Finder:
    """Finds addresses among many, in time that hardly grows with those."""

    def __init__(self, among: Array) -> None:
        self.among, self.order = among, np.argsort(among, kind="stable")
        self.sorted, self.values = among[self.order], values_in(among)

    def search(self, wanted: Array) -> tuple[Array, Array]:
        """Where each first stands, and whether it is there at all."""
        positions = self.order[np.minimum(np.searchsorted(self.sorted, wanted), len(self.among) - 1)]
        return positions, self.among[positions] == wanted


def as_range(indices: Array) -> range | Array:
    """Evenly spaced indices as a range, which selects a view."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if not (len(indices) and step and (np.diff(indices) == step).all()):
        return indices
    return range(int(indices[0]), int(indices[-1]) + step, step)


def select(constant: Constant, indices: Array, axis: int = 0) -> Any:
    chosen = as_range(indices)
    is_all = isinstance(chosen, range) and chosen == range(constant.shape[axis])
    return constant if is_all else derive("take", (axis, chosen), constant)


@dataclass(eq=False)
class Op:
    node: Node
    operands: list[Array]
    outputs: tuple[int, ...]

    @cached_property
    def sources(self) -> set[int]:
        return set().union(*map(values_in, self.operands))


class Link(NamedTuple):
    """Proof that `new` is what follows `old` as the state of `op`."""

    old: Array
    new: Array
    op: Op | None


@dataclass
class Loop:
    """State that a program keeps itself: where it is read, where its successor is, and where it starts."""

    old: Array
    new: Array
    initial: Array
    has_own_start: bool = False  # `initial` is computed, and not simply `old` as an input
    length: Length = T
    reverse: bool = False


@dataclass
class Tracer:
    declared_steps: dict[int, int] = field(default_factory=dict)  # by clock, where a source has written in its length
    batch_is_one: bool = False  # a source with one row has nothing to cross
    name: str = "the inputs"  # of the source's node in hand
    sizes: list[int] = field(default_factory=lambda: [1])
    constants: dict[int, Constant] = field(default_factory=lambda: {0: np.zeros(1)})
    weights: dict[str, Array] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    timed: set[int] = field(default_factory=set)  # the values that are sequences
    inputs: dict[int, str] = field(default_factory=dict)  # the name of each value that is one
    row_numbers: dict[int, tuple[tuple[int, ...], str]] = field(default_factory=dict)  # their order, and who made them
    links: list[Link] = field(default_factory=list)
    joins: list[Link] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    same_clock: dict[int, int] = field(default_factory=dict)
    needs_float64: str = ""  # the reason, if it does
    prefers_float64: bool = False  # the source computes in it
    shared: dict[Any, Any] = field(default_factory=dict)  # results that need making only once
    elements: int = 0
    is_in_loop: bool = False
    carries: bool = False  # the source keeps its state from call to call, even if it gives only the last step

    @contextmanager
    def active(self) -> Iterator[Tracer]:
        token = _ACTIVE.set(self)
        try:
            yield self
        finally:
            _ACTIVE.reset(token)

    def copy(self) -> Tracer:
        """What it goes on to record leaves this one as it is."""
        return Tracer(**{name: copy(value) for name, value in vars(self).items()})

    @contextmanager
    def inside_loop(self, is_inside: bool = True) -> Iterator[None]:
        """In the body of a loop along time, nothing else may go along time."""
        was_inside, self.is_in_loop = self.is_in_loop, is_inside
        try:
            yield
        finally:
            self.is_in_loop = was_inside

    def no_rule(self, what: str) -> NoReturn:
        raise NoRuleError(f"{self.name} {what}")

    def cross_batch(self, what: str) -> None:
        """Return only if the batch is one row, and may be treated as any other axis of length 1."""
        if not self.batch_is_one:
            raise BatchError(f"{self.name} {what}")

    def canonical(self, length: Length) -> Length:
        while length.clock in self.same_clock:
            length = replace(length, clock=self.same_clock[length.clock])
        return length

    def assume(self, length: Length, exact: bool = False) -> None:
        """That `length` is not negative, or is 0. Where that fails, the graph does not apply."""
        always = length.constant == 0 if exact else length.holds_from() in (0, 1)
        if not always and not any((known.length, known.exact) == (length, exact) for known in self.conditions):
            if length.constant is not None or (exact and (length.growth or 0 not in length.values)):
                self.no_rule("works at one length at most")
            self.conditions.append(Condition(length, exact, self.name))

    def shortest(self, clock: int) -> int:
        """The least T that is left after what has been assumed."""
        known = [c.length for c in self.conditions if not c.exact and self.canonical(c.length).clock == clock]
        return max([1, *(length.holds_from() or 0 for length in known)])

    def reserve(self, elements: int, limit: int = LARGEST_TENSOR) -> None:
        check_limit(f"The size of a tensor at {self.name}", elements, limit)
        self.elements += elements
        check_limit("The size of all tensors", self.elements, MOST_ELEMENTS)

    def new_value(self, size: int, timed: bool = False) -> Array:
        self.reserve(size)
        check_limit("The number of values", len(self.sizes), 8 * MOST_NODES)
        self.sizes.append(size)
        if timed:
            self.timed.add(len(self.sizes) - 1)
        return addresses_of(len(self.sizes) - 1, size)

    def weight(self, name: str, array: Array) -> Weight:
        """A trainable array. Another that has its name gets a longer one."""
        while self.weights.setdefault(name, array) is not array:
            name += "_"
        return named(name, array.shape)

    def numbers(self, constant: Constant) -> Array:
        """A constant as it is now. Training does not change the result."""
        return evaluate(constant, self.weights, FLOAT64) if isinstance(constant, Weight) else constant

    def constant_value(self, constant: Constant) -> int:
        key = ("constant", id(constant))
        if key not in self.shared:
            self.shared[key] = len(self.sizes), constant
            self.constants[len(self.sizes)] = derive("reshape", (constant.size,), constant)
            self.sizes.append(constant.size)
        return int(self.shared[key][0])

    def lift(self, constant: Constant) -> Array:
        """A constant's addresses."""
        if isinstance(constant, Weight):
            self.reserve(constant.size)
            return addresses_of(self.constant_value(constant), constant.size).reshape(constant.shape)
        numbers = constant[tuple(slice(None) if stride else slice(1) for stride in constant.strides)]
        numbers = np.asarray(numbers.flat[0] if numbers.size and (numbers == numbers.flat[0]).all() else numbers)
        if not numbers.any():
            return np.broadcast_to(np.int64(ZERO), constant.shape)
        self.reserve(numbers.size)
        addresses = addresses_of(self.constant_value(numbers.astype(np.float64)), numbers.size).reshape(numbers.shape)
        return np.broadcast_to(np.where(numbers == 0, ZERO, addresses), constant.shape)

    def is_constant(self, addresses: Array) -> bool:
        return values_in(addresses) <= self.constants.keys()

    def is_timed(self, addresses: Array) -> bool:
        return not self.timed.isdisjoint(values_in(addresses))

    def constant_at(self, addresses: Array) -> Any:
        """The constant that has these addresses."""
        flat, values = addresses.reshape(-1), sorted(values_in(addresses))
        line, offsets = self.constants[values[0]], flat & OFFSET
        if len(values) > 1:
            line = derive("concatenate", 0, *(self.constants[value] for value in values))
            starts = np.cumsum([0, *(self.sizes[value] for value in values)])
            offsets = offsets + starts[np.searchsorted(values, flat >> VALUE_SHIFT)]
        return derive("reshape", addresses.shape, select(line, offsets))

    def emit(self, node: Node, operands: list[Array], *widths: int) -> list[Array]:
        """Record a node. Each result has a row of its width for each row of the first operand."""
        rows = len(operands[0]) if operands else 1
        if not rows or not all(widths):
            return [np.full((rows, width), ZERO, np.int64) for width in widths]
        if self.is_in_loop and isinstance(node, Timed):
            self.no_rule("goes along time inside a loop along time")
        node.name = node.name or self.name
        op = Op(node, operands, tuple(range(len(self.sizes), len(self.sizes) + len(widths))))
        timed = not isinstance(node, Fold) and (isinstance(node, Timed) or not self.timed.isdisjoint(op.sources))
        self.ops.append(op)
        return [self.new_value(rows * width, timed).reshape(rows, width) for width in widths]


_ACTIVE: ContextVar[Tracer] = ContextVar("tracer")


def active() -> Tracer:
    try:
        return _ACTIVE.get()
    except LookupError:
        raise RuntimeError("A traced frame cannot be used after from_function has returned.") from None
