"""The nodes that go along time.

A source's graph speaks of positions in sequences. The timing pass says in which frame each position is computed, and
replaces the nodes of the first half of this file by those of the second.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine.core.records import Format, Kind
from rnnstream.graph.backward import Unwind
from rnnstream.graph.cells import Cell, Gru
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.graph.node import Seeded, Stateful, Timed, View, require, whole

if TYPE_CHECKING:
    from rnnstream.graph.gradient import Adjoint
    from rnnstream.graph.plan import PlanWriter

# Each running reduction's function of the new value and the total so far, and where the total starts.
RUNNING = {"sum": (Formula("add"), 0.0), "largest": (Formula("max"), -np.inf), "last": (IDENTITY, 0.0)}


@dataclass(eq=False, kw_only=True)
class OfVector(Timed):
    """Its operand is one row."""

    x: View

    def check(self) -> list[int]:
        require(self.x.rows == 1, "it takes one row")
        return [self.x.width]


@dataclass(eq=False, kw_only=True)
class Bound(OfVector):
    """`x` at its `length` positions, and zeros before and after them. Only windows read it."""

    op = "bound"


@dataclass(eq=False, kw_only=True)
class Window(Seeded):
    """Position p has x[p * stride + tap] for each tap, side by side. With `reverse`, the taps count the other way.

    The `head` positions before the first are `initial`, or else the node's own state.
    """

    op = "window"

    x: View  # a whole Bound
    taps: tuple[int, ...]
    stride: int = 1
    head: int = 0

    def check(self) -> list[int]:
        require(self.x.rows == 1 and self.taps and self.stride > 0 and self.head >= 0, "its taps are bad")
        self.check_initial(self.head * self.x.width)
        return [len(self.taps) * self.x.width]


@dataclass(eq=False, kw_only=True)
class Spread(OfVector):
    """Cuts each position into `factor` in a row."""

    op = "spread"

    factor: int

    def check(self) -> list[int]:
        require(self.factor > 0 and super().check()[0] % self.factor == 0, "its factor does not fit")
        return [self.x.width // self.factor]


@dataclass(eq=False, kw_only=True)
class Position(Timed):
    """0, 1, 2 and so on."""

    op = "position"

    def check(self) -> list[int]:
        return [1]


@dataclass(eq=False, kw_only=True)
class Fold(OfVector):
    """One of `RUNNING` over all positions. With `carry`, a stream may give its value so far."""

    op = "fold"

    reduction: str
    carry: bool = False

    def check(self) -> list[int]:
        require(self.reduction in RUNNING, "no such reduction")
        return super().check()


@dataclass(eq=False, kw_only=True)
class Running(OfVector):
    """One of `RUNNING` over the live positions so far."""

    op = "running"

    reduction: str
    live: View | None = None

    @property
    def state_size(self) -> int:
        return self.x.width

    def check(self) -> list[int]:
        require(self.reduction in RUNNING and (self.live is None or self.live.shape == (1, 1)), "bad operands")
        return super().check()

    def write(self, plan: PlanWriter) -> None:
        formula, out = RUNNING[self.reduction][0], plan.rows(self.out)
        operands = 1 if formula == IDENTITY else 2
        plan.step(Kind.RUNNING, self.x.width, self.x, self.live, out, plan.state_of(self), operands, formula)

    def gradient(self, back: Adjoint) -> None:
        d, live = back.total_or_zeros(self.out), self.live and self.live.spread(self.x.width)
        if self.reduction == "sum":
            d = back.against_time(Running(x=d, reduction="sum"))
            back.send(self.x, back.apply("keep", d, live) if live else d)
            return
        # The latest position that set the result takes its gradient.
        taken = live or back.constant(np.ones(self.x.width))
        if self.reduction == "largest":
            taken = back.apply("keep", back.apply("equal", self.x, whole(self.out, self.x.width)), taken)
        memory, later = back.recall(self)
        d = back.apply("add", later, d)
        back.send(self.x, back.apply("keep", d, taken))
        back.remember(memory, back.apply("drop", d, taken))


@dataclass(eq=False, kw_only=True)
class Recur(Seeded):
    """A cell along time, with state of its own for each row of `x`. `states` has that state after each step.

    Where `live` is 0 the state stays, and the output is zero or, with `repeat`, the last one.
    """

    op, result_fields = "recur", ("out", "states", "gates", "tape", "fresh")

    cell: Cell
    x: View
    live: View | None = None
    repeat: bool = False
    has_states: bool = False
    has_gates: bool = False
    takes_products: bool = False  # `x` has been through the cell's input weights
    states: int = -1
    gates: int = -1
    tape: int = -1

    @property
    def state_size(self) -> int:
        return self.x.rows * self.cell.state_size

    def check(self) -> list[int]:
        self.cell.check()
        self.check_initial(self.state_size)
        inputs = self.cell.gates * self.cell.units if self.takes_products else self.cell.inputs
        require(self.x.width == inputs, f"its cell takes {inputs} inputs, not {self.x.width}")
        require(self.live is None or self.live.shape == (self.x.rows, 1), "its mask does not fit")
        rows = self.x.rows
        return [
            rows * self.cell.outputs,
            self.state_size * self.has_states,
            rows * self.cell.gates_size * self.has_gates,
        ]

    def write(self, plan: PlanWriter) -> None:
        lanes = self.x.rows
        y, *others = (plan.rows(value, lanes) for value in (self.out, self.states, self.gates, self.tape))
        settings = False, False, self.repeat, False, lanes, 1, *self.cell.record(False, self.takes_products)
        plan.step(Kind.RECURRENCE, *settings, self.x, y, self.live, *others, None, None, plan.state_of(self))

    def taped(self, back: Adjoint) -> Self:
        return super().taped(back).changed(tape=back.new_value(self.x.rows * self.cell.tape_size))

    def gradient(self, back: Adjoint) -> None:
        cell, lanes = self.cell, self.x.rows
        if self.has_gates and not isinstance(cell, Gru):
            super().gradient(back)
        dy, dstates, dgates = (
            back.total_or_zeros(self.out, lanes),
            back.total(self.states, lanes),
            back.total(self.gates, lanes),
        )
        tape = whole(self.tape, lanes * cell.tape_size).split(lanes)
        node = Unwind(cell=cell, tape=tape, dy=dy, live=self.live, dstates=dstates, dgates=dgates, repeat=self.repeat)
        back.send(self.x, back.against_time(node, lanes))
        back.collect(cell.totals, tape, whole(node.products, lanes * cell.dp_size).split(lanes))


@dataclass(eq=False, kw_only=True)
class Recall(Seeded):
    """What the `Remember` that names this value was given at the position before."""

    op, result_fields = "recall", ("out", "fresh", "dinitial")

    size: int

    @property
    def state_size(self) -> int:
        return self.size

    def check(self) -> list[int]:
        self.check_initial(self.size)
        return [self.size]

    def write(self, plan: PlanWriter) -> None:
        """Its loop does the work."""

    def gradient(self, back: Adjoint) -> None:
        back.remember(back.memories[self.out], back.total_or_zeros(self.out))


@dataclass(eq=False, kw_only=True)
class Remember(Timed):
    """Closes the loop of the `Recall` that made `memory`. All three operands are whole values."""

    op = "remember"

    memory: View
    update: View
    live: View | None = None

    def check(self) -> list[int]:
        require(self.memory[1:] == self.update[1:] and self.memory[1:3] == (0, 1), "the ends of its loop differ")
        require(self.live is None or self.live[1:] == (0, 1, 1, 1, True), "its mask does not fit")
        return []

    def write(self, plan: PlanWriter) -> None:
        """Its loop does the work."""

    @property
    def has_memory(self) -> bool:
        return True

    def gradient(self, back: Adjoint) -> None:
        back.memories[self.memory.value], later = back.recall(back.makers[self.memory.value])
        if live := self.live and self.live.spread(later.width):
            back.send(self.memory, back.apply("drop", later, live))
        back.send(self.update, back.apply("keep", later, live) if live else later)


@dataclass(eq=False, kw_only=True)
class Given(Stateful):
    """An input that holds for the whole sequence, and so is kept with the state."""

    op = "given"

    size: int
    is_renewed: bool = False

    @property
    def state_size(self) -> int:
        return self.size

    def check(self) -> list[int]:
        return [self.size]

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.HELD, self.size, None, None, plan.rows(self.out), plan.state_of(self))

    def gradient(self, back: Adjoint) -> None:
        """That of its result is one of the model's."""


# What the timing pass puts in the place of bounds, windows, spreads, positions and folds.


@dataclass(eq=False, kw_only=True)
class History(Seeded):
    """Fills each frame with pieces of this and earlier frames of `x`, of which it keeps the last `kept` elements.

    A row of `pieces` is (frames ago, source, target, length).
    """

    op, result_fields = "history", ("out", "fresh", "dinitial")

    x: View
    pieces: Array
    size: int  # of each slot of the result
    kept: int = 0
    is_undone: bool = False  # it takes the gradient of such a result to that of its operand

    @property
    def state_size(self) -> int:
        return self.kept

    @property
    def is_ordered(self) -> bool:
        return self.kept > 0

    def check(self) -> list[int]:
        return [self.size]

    def write(self, plan: PlanWriter) -> None:
        plan.history(self)

    def gradient(self, back: Adjoint) -> None:
        d, rate = back.total(self.out), back.rate
        if d is None:
            d = back.dense(back.constant(np.zeros(self.size)))
        back.rate = back.slots[self.x.value], False
        node = History(x=d, pieces=self.pieces, size=self.x.width, kept=self.kept, is_undone=True)
        back.send(self.x, back.against_time(node))
        back.rate = rate


@dataclass(eq=False, kw_only=True)
class Counter(Timed):
    """A number that goes up or down by one at each slot."""

    op = "counter"

    change: int

    @property
    def state_size(self) -> int:
        return 2

    @staticmethod
    def state_for(count: Array | int) -> Array:
        return np.array(divmod(count, int(Format.COUNTER_BASE))).T

    def check(self) -> list[int]:
        return [1]

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.COUNTER, 1, None, None, plan.rows(self.out), plan.state_of(self), self.change)

    def gradient(self, back: Adjoint) -> None:
        """A count depends on nothing."""


@dataclass(eq=False, kw_only=True)
class LastFrame(OfVector):
    """The last frame of its pass, or zeros if there is none."""

    op = "last"

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.ELEMENTWISE, self.x, None, plan.rows(self.out), IDENTITY)

    def gradient(self, back: Adjoint) -> None:
        d, back.rate = back.total_or_zeros(self.out), (1, False)
        frames_after = back.with_own_state(Counter(change=1, reverse=not self.reverse))
        back.send(self.x, back.apply("drop", d, frames_after.spread(d.width)))
