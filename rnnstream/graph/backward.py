"""The nodes that only the graph of a gradient has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from rnnstream.common.arrays import Array
from rnnstream.engine.core.records import Kind
from rnnstream.graph.cells import Cell
from rnnstream.graph.functions import Formula
from rnnstream.graph.node import Node, Seeded, View, whole

if TYPE_CHECKING:
    from rnnstream.graph.plan import PlanWriter


@dataclass(eq=False, kw_only=True)
class Chain(Node):
    """The gradient `d`, taken back through a function whose argument was `x`."""

    op = "chain"

    formula: Formula
    x: View
    d: View

    def check(self) -> list[int]:
        return [self.x.rows * self.x.width]

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.CHAIN, self.x, self.d, plan.rows(self.out, self.x.rows), self.formula)


@dataclass(eq=False, kw_only=True)
class Sum(Node):
    """Zeros, to which each term is added at its target: a view of the result, or runs of (source, target, length)."""

    op = "sum"

    terms: tuple[View, ...]
    targets: tuple[View | Array, ...]
    size: int

    @property
    def operands(self) -> list[View]:
        return list(self.terms)

    def with_operands(self, change: Callable[[View], View]) -> Self:
        return self.changed(terms=tuple(map(change, self.terms)))

    def check(self) -> list[int]:
        return [self.size]

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.CLEAR, result := whole(self.out, self.size))
        for term, target in zip(self.terms, self.targets, strict=True):
            if isinstance(target, View):
                target = target._replace(value=self.out)
                plan.step(Kind.ELEMENTWISE, target, term, target, Formula("add"))
            else:
                plan.copy(term, result, target, adds=True)


@dataclass(eq=False, kw_only=True)
class Unlookup(Node):
    """For each row, a table of zeros with `d` as the entry that `x` chooses."""

    op = "unlookup"

    x: View
    d: View
    width: int  # of a table

    def check(self) -> list[int]:
        return [self.x.rows * self.width]

    def write(self, plan: PlanWriter) -> None:
        failure = plan.add_error(IndexError, "An index is out of range.")
        plan.step(Kind.UNLOOKUP, self.x, self.d, plan.rows(self.out, self.x.rows), True, failure)


@dataclass(eq=False, kw_only=True)
class Unwinding(Node):
    """Undoes a cell's steps. It gives the gradients of x, if that is wanted, and of the cell's products."""

    cell: Cell
    tape: View
    dy: View
    live: View | None = None
    products: int = -1
    wants_dx: bool = True

    def check(self) -> list[int]:
        return [self.dy.rows * self.cell.inputs, self.dy.rows * self.cell.dp_size]

    def with_results_read(self, values: set[int]) -> Self:
        return self.changed(wants_dx=self.out in values)

    def operands_of_step(self, plan: PlanWriter, *others: View | None) -> list[View | None]:
        dx, dp = (plan.rows(value, self.dy.rows) for value in (self.out, self.products))
        return [dx, self.dy, self.live, *others, self.tape, dp]


@dataclass(eq=False, kw_only=True)
class Unwind(Unwinding, Seeded):
    """Along time. Its state is the gradient of the cell's."""

    op, result_fields = "unwind", ("out", "products", "dinitial")

    dstates: View | None = None
    dgates: View | None = None
    repeat: bool = False

    @property
    def state_size(self) -> int:
        return self.dy.rows * self.cell.state_size

    def write(self, plan: PlanWriter) -> None:
        settings = True, self.wants_dx, self.repeat, False, self.dy.rows, 1, *self.cell.record(True)
        operands = self.operands_of_step(plan, self.dstates, self.dgates)
        plan.step(Kind.RECURRENCE, *settings, *operands, None, plan.state_of(self))


@dataclass(eq=False, kw_only=True)
class Unscan(Unwinding):
    """Inside the frame."""

    op, result_fields = "unscan", ("out", "products", "dinitial")

    dfinal: View
    count: int
    backwards: bool
    dinitial: int = -1

    def check(self) -> list[int]:
        return [*super().check(), self.dfinal.width]

    def write(self, plan: PlanWriter) -> None:
        settings = True, self.wants_dx, False, self.backwards, self.dy.rows // self.count, self.count
        operands = *self.operands_of_step(plan, None, None), self.dfinal, plan.rows(self.dinitial)
        plan.step(Kind.RECURRENCE, *settings, *self.cell.record(True), *operands)
