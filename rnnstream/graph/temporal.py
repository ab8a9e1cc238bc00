"""The nodes that go along time.

A source's graph speaks of positions in sequences. The timing pass says in which frame each position is computed, and
replaces the nodes of the first half of this file by those of the second.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine import memories, recurrences, steps
from rnnstream.engine.steps import Step
from rnnstream.graph.cells import Cell
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.graph.node import Seeded, Stateful, Timed, View, require

if TYPE_CHECKING:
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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        formula = RUNNING[self.reduction][0].coded
        return [memories.Running(self.x, self.live, self.out, formula, plan.state_of(self), plan.itemsize)]


@dataclass(eq=False, kw_only=True)
class Recur(Seeded):
    """A cell along time, with state of its own for each row of `x`. `states` has that state after each step.

    Where `live` is 0 the state stays, and the output is zero or, with `repeat`, the last one.
    """

    op, result_fields = "recur", ("out", "states")

    cell: Cell
    x: View
    live: View | None = None
    repeat: bool = False
    has_states: bool = False
    states: int = -1

    @property
    def state_size(self) -> int:
        return self.x.rows * self.cell.state_size

    def check(self) -> list[int]:
        self.cell.check()
        self.check_initial(self.state_size)
        require(self.x.width == self.cell.inputs, f"its cell takes {self.cell.inputs} inputs, not {self.x.width}")
        require(self.live is None or self.live.shape == (self.x.rows, 1), "its mask does not fit")
        return [self.x.rows * self.cell.outputs, self.state_size][: 1 + self.has_states]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        cell, lanes = self.cell.build(plan.read, plan.form), self.x.rows
        y, states = (
            View(value, 0, lanes, width, width) if value >= 0 else None
            for value, width in ((self.out, cell.output_size), (self.states, cell.state_size))
        )
        return [recurrences.Recur(cell, self.x, y, plan.state_of(self), self.live, self.repeat, states, lanes=lanes)]


@dataclass(eq=False, kw_only=True)
class Recall(Seeded):
    """What the `Remember` that names this value was given at the position before."""

    op = "recall"

    size: int

    @property
    def state_size(self) -> int:
        return self.size

    def check(self) -> list[int]:
        self.check_initial(self.size)
        return [self.size]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return []  # its loop does the work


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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return []


@dataclass(eq=False, kw_only=True)
class Given(Stateful):
    """An input that holds for the whole sequence, and so is kept with the state."""

    op = "given"

    size: int

    @property
    def state_size(self) -> int:
        return self.size

    def check(self) -> list[int]:
        return [self.size]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return [memories.Held(self.out, plan.state_of(self), self.size, plan.itemsize)]


# What the timing pass puts in the place of bounds, windows, spreads, positions and folds.


@dataclass(eq=False, kw_only=True)
class History(Seeded):
    """Fills each frame with pieces of this and earlier frames of `x`, of which it keeps the last `kept` elements.

    A row of `pieces` is (frames ago, source, target, length).
    """

    op = "history"

    x: View
    pieces: Array
    size: int  # of each slot of the result
    kept: int = 0

    @property
    def state_size(self) -> int:
        return self.kept

    @property
    def is_ordered(self) -> bool:
        return self.kept > 0

    def check(self) -> list[int]:
        return [self.size]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        slots, state = (plan.slots[self.x.value], plan.slots[self.out]), plan.state_of(self)
        frame = slots[0] * self.x.width
        return [memories.History(self.x, self.out, self.pieces, frame, *slots, state, self.kept, plan.itemsize)]


@dataclass(eq=False, kw_only=True)
class Counter(Timed):
    """A number that goes up or down by one at each slot."""

    op = "counter"

    change: int

    @property
    def state_size(self) -> int:
        return 2

    @staticmethod
    def state_for(count: Array) -> Array:
        return np.stack(np.divmod(count, memories.COUNTER_BASE), -1)

    def check(self) -> list[int]:
        return [1]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return [memories.Counter(self.out, self.change, plan.state_of(self), plan.itemsize)]


@dataclass(eq=False, kw_only=True)
class LastFrame(OfVector):
    """The last frame of its pass, or zeros if there is none."""

    op = "last"

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return [steps.Elementwise(self.x, None, self.out, IDENTITY.coded, plan.itemsize)]
