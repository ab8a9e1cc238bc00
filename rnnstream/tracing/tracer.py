"""Records operations on arrays of addresses, and finds the one frame that a sequence repeats."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rnnstream.common.arrays import Array, Shape
from rnnstream.common.limits import LARGEST_TENSOR, MOST_ELEMENTS, MOST_NODES, check_limit

# An address is (time + 1, value, offset), where 0 for the first field means that it has no time.
VALUE_SHIFT, TIME_SHIFT = 28, 48
OFFSET, PLACE = (1 << VALUE_SHIFT) - 1, (1 << TIME_SHIFT) - 1
LONGEST_TRACE = 2**14
ZERO = 0  # the address of a constant 0
UNKNOWABLE = -1  # stands for outputs past the end of the sequence, which a graph must cut off unread


class NotFrameWiseError(Exception):
    """The program is not the same function at each step, or reads more than a fixed way ahead."""


class TooShortError(NotFrameWiseError):
    """The traced sequence is too short to show a whole receptive field."""

    def __init__(self, name: str, steps: int) -> None:
        super().__init__(f"{name} spans more steps than the sequence has")
        self.steps = steps


@dataclass(frozen=True)
class Tensor:
    addresses: Array
    integer: bool = False

    @property
    def shape(self) -> Shape:
        return self.addresses.shape


Operand: TypeAlias = Tensor | Array


def values_in(addresses: Array) -> set[int]:
    values = (addresses.reshape(-1) & PLACE) >> VALUE_SHIFT
    return {*values[:1].tolist(), *np.unique(values[1:][values[1:] != values[:-1]]).tolist()}


def addresses_of(value: int, size: int) -> Array:
    return np.arange(size, dtype=np.int64) + (value << VALUE_SHIFT)


def time_axis_of(addresses: Array) -> int | None:
    """The axis along which time changes, if there is exactly one."""
    times = addresses >> TIME_SHIFT
    latest = [times.max(tuple(a for a in range(times.ndim) if a != axis), initial=0) for axis in range(times.ndim)]
    axes = [axis for axis, line in enumerate(latest) if len(np.unique(line[line > 0])) > 1]
    return axes[0] if len(axes) == 1 else None


@dataclass(eq=False)
class Op:
    """A node of one frame, whose operands are still matrices of addresses."""

    kind: str
    operands: list[Array]
    outputs: tuple[int, ...]
    arrays: dict[str, Array]
    options: dict[str, Any]
    name: str

    @cached_property
    def sources(self) -> set[int]:
        return set().union(*map(values_in, self.operands))


@dataclass
class Memory:
    """An array of state: where it is read, and where its successor is."""

    old: Array
    new: Array
    initial: Array | None = None


@dataclass
class Tracer:
    steps: int = 0  # of the traced sequence; 0 if there is no time axis
    name: str = ""  # of the source's node in hand
    sizes: list[int] = field(default_factory=lambda: [1])
    constants: dict[int, Array] = field(default_factory=lambda: {0: np.zeros(1)})
    ops: list[Op] = field(default_factory=list)
    memories: dict[str, Memory] = field(default_factory=dict)
    # Values that exist once for the sequence: last frames, and inputs that hold the initial state.
    once: set[int] = field(default_factory=set)
    elements: int = 0

    def reserve(self, elements: int, limit: int = LARGEST_TENSOR) -> None:
        check_limit(f"The size of a tensor at {self.name}", elements, limit)
        self.elements += elements
        check_limit("The size of all tensors", self.elements, MOST_ELEMENTS)

    def new_value(self, size: int) -> Array:
        self.reserve(size)
        check_limit("The number of values", len(self.sizes), 8 * MOST_NODES)
        self.sizes.append(size)
        return addresses_of(len(self.sizes) - 1, size)

    def over_time(self, frame: Array, axis: int = 0) -> Array:
        """The addresses of `frame` at every step, along a new axis."""
        self.reserve(self.steps * frame.size)
        times = np.arange(1, self.steps + 1, dtype=np.int64) << TIME_SHIFT
        return np.asarray(np.moveaxis(np.add.outer(times, frame), 0, axis))

    def lift(self, operand: Operand) -> Array:
        """Return the addresses of a tensor or constant. Equal constants of one array share an address."""
        if isinstance(operand, Tensor):
            return operand.addresses
        numbers, where = np.unique(operand, return_inverse=True)
        addresses = self.new_value(len(numbers))
        self.constants[len(self.sizes) - 1] = numbers.astype(np.float64)
        return np.where(numbers == 0, ZERO, addresses)[where.reshape(-1)].reshape(operand.shape)

    def is_constant(self, addresses: Array) -> bool:
        return values_in(addresses) <= self.constants.keys()

    def numbers_at(self, addresses: Array) -> Array:
        numbers = np.empty(addresses.shape)
        for value in values_in(addresses):
            here = addresses >> VALUE_SHIFT == value
            numbers[here] = self.constants[value][addresses[here] & OFFSET]
        return numbers

    def record(
        self, kind: str, operands: list[Array], widths: list[int], arrays: dict[str, Array], options: dict[str, Any]
    ) -> list[Array]:
        """Add an op on operands that have no time. Each output has a row for each of theirs."""
        rows = len(operands[0])
        results = [self.new_value(rows * width).reshape(rows, width) for width in widths]
        outputs = tuple(range(len(self.sizes) - len(widths), len(self.sizes)))
        self.ops.append(Op(kind, operands, outputs, arrays, options, self.name))
        if kind == "last" or self.ops[-1].sources & self.once:
            self.once.update(outputs)
        return results

    def emit(
        self,
        kind: str,
        operands: list[Array],
        widths: list[int],
        arrays: dict[str, Array] | None = None,
        times: Array | None = None,
        **options: Any,
    ) -> list[Array]:
        """Add an op that makes each row of its outputs from the same row of each operand.

        `times` gives each row's step, where that is not the latest among its operands.
        """
        if not operands[0].size or not all(widths):
            return [np.full((len(operands[0]), width), ZERO, np.int64) for width in widths]
        operands, order = self.one_frame(operands, times)
        results = self.record(kind, operands, widths, arrays or {}, options)
        if order is None:
            return results
        return [self.over_time(result).reshape(len(order), -1)[np.argsort(order)] for result in results]

    def one_frame(self, operands: list[Array], times: Array | None = None) -> tuple[list[Array], Array | None]:
        """Return the operands' rows at one step, and the order that sorts all their rows by step.

        The order is None where the operands are not a sequence.
        """
        if not self.steps:
            return operands, None
        rows = np.concatenate(operands, axis=1)
        if rows.min() < 0:
            raise NotFrameWiseError(f"{self.name} reads steps past the end of its input")
        stamps, order = rows >> TIME_SHIFT, None
        if self.steps > 2 and np.isin(stamps, (0, 1, self.steps)).all():
            frame = self._ends(rows)
        elif not stamps.any():
            frame = rows
        else:
            times = stamps.max(1) - 1 if times is None else times
            order = np.argsort(times, kind="stable")
            if not np.array_equal(times[order], np.repeat(np.arange(self.steps), len(rows) // self.steps)):
                raise NotFrameWiseError(f"{self.name} does not give one result for each step")
            frame = self._repeated_frame(rows[order].reshape(self.steps, -1)).reshape(-1, rows.shape[1])
        return np.split(frame, np.cumsum([operand.shape[1] for operand in operands[:-1]]).astype(int), axis=1), order

    def _ends(self, rows: Array) -> Array:
        """Keep the first and last frames' elements until the sequence is over."""
        rows = rows.copy()
        for stamp in (1, self.steps):
            if (here := rows >> TIME_SHIFT == stamp).any():
                places, where = np.unique(rows[here] & PLACE, return_inverse=True)
                (kept,) = self.record("last", [places[None]], [len(places)], {}, {"reverse": stamp == 1})
                rows[here] = kept[0, where]
        return rows

    def _repeated_frame(self, grid: Array) -> Array:
        """Each column of (step, element) must be one constant, or one element a fixed number of steps away."""
        step = np.argmax(grid, axis=0)
        sample = np.take_along_axis(grid, step[None], 0)[0]
        timed, frame = sample > PLACE, sample & PLACE
        delays = np.where(timed, step + 1 - (sample >> TIME_SHIFT), 0)
        source = np.arange(self.steps)[:, None] - delays
        expected = np.where((source >= 0) & (source < self.steps), frame + ((source + 1) << TIME_SHIFT), ZERO)
        if not np.array_equal(grid, np.where(timed, expected, frame)) or values_in(frame[~timed]) & self.once:
            raise NotFrameWiseError(f"{self.name} is not the same function of the input at each step")
        for sign in (1, -1):
            if (here := sign * delays > 0).any():
                places, place = np.unique(frame[here], return_inverse=True)
                taps, tap = np.unique(sign * delays[here], return_inverse=True)
                self.reserve(int(taps[-1]) * len(places))
                options = {"delays": taps.tolist(), "reverse": sign < 0}
                (delayed,) = self.record("delay", [places[None]], [len(taps) * len(places)], {}, options)
                frame[here] = delayed.reshape(len(taps), -1)[tap, place]
        return np.asarray(frame)
