"""The nodes that see each position alone. Most make each row of their result from the same row of their operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_VOCABULARY, MOST_ELEMENTS
from rnnstream.engine.core.records import Kind
from rnnstream.graph.backward import Chain, Unlookup, Unscan
from rnnstream.graph.cells import Cell, Outer
from rnnstream.graph.functions import FUNCTIONS, IDENTITY, Formula
from rnnstream.graph.node import Node, View, require, whole
from rnnstream.graph.weights import Constant, Table, Weight, derive
from rnnstream.kernels.structs import Reduction

if TYPE_CHECKING:
    from rnnstream.graph.gradient import Adjoint
    from rnnstream.graph.plan import PlanWriter


def check_formula(formula: Formula, operands: int) -> None:
    require(FUNCTIONS[formula.name].operands == operands, f"{formula.name} does not take {operands} operands")
    require(not (math.isnan(formula.alpha) or math.isnan(formula.beta)), "a parameter is not a number")


@dataclass(eq=False, kw_only=True)
class Product(Node):
    """activation(x @ w + bias). With three axes, `w` holds the blocks along a matrix's diagonal."""

    op = "product"

    x: View
    w: Constant
    bias: Constant | None = None
    activation: Formula = IDENTITY

    @property
    def columns(self) -> int:
        return int(math.prod(self.w.shape[:-2]) * self.w.shape[-1])

    def check(self) -> list[int]:
        fits = self.w.ndim in (2, 3) and self.w.size and self.x.width == math.prod(self.w.shape[:-1])
        require(fits and (self.bias is None or self.bias.shape == (self.columns,)), "its weights do not fit")
        check_formula(self.activation, 1)
        return [self.x.rows * self.columns]

    def write(self, plan: PlanWriter) -> None:
        groups, w = (
            (1, self.w) if self.w.ndim == 2 else (self.w.shape[0], derive("reshape", (self.x.width, -1), self.w))
        )
        out = plan.rows(self.out, self.x.rows)
        plan.step(Kind.PRODUCT, self.x, None, out, self.activation, groups, Table(self.bias), Table(w, True))

    def taped(self, back: Adjoint) -> Node:
        if self.activation == IDENTITY:
            return self
        return Elementwise(formula=self.activation, a=back.add(self.changed(activation=IDENTITY)), out=self.out)

    def gradient(self, back: Adjoint) -> None:
        d = back.total_or_zeros(self.out, self.x.rows)
        w = derive("transpose", (0, 2, 1) if self.w.ndim == 3 else (1, 0), self.w)
        back.send(self.x, back.add(Product(x=d, w=w), d.rows))
        if isinstance(self.w, Weight):
            back.collect(self.weight_totals, back.finite(self.x), d)
        if isinstance(self.bias, Weight):
            back.collect(lambda _, d: [(self.bias, d.sum(0))], d)

    def weight_totals(self, outer: Outer, x: Array, d: Array) -> list[tuple[Constant, Array]]:
        if self.w.ndim == 2:
            return [(self.w, outer(x, d))]
        groups = (np.split(rows, self.w.shape[0], 1) for rows in (x, d))
        return [(self.w, np.stack([outer(*pair) for pair in zip(*groups, strict=True)]))]


@dataclass(eq=False, kw_only=True)
class PairProduct(Node):
    """a @ b, where each row of the two is a whole matrix and `depth` is their shared axis."""

    op = "pair_product"

    a: View
    b: View
    depth: int
    # Whether each is stored transposed.
    turns_a: bool = False
    turns_b: bool = False

    def check(self) -> list[int]:
        a, b, depth = self.a, self.b, self.depth
        require(depth > 0 and a.rows == b.rows and a.width % depth == b.width % depth == 0, "its operands do not fit")
        return [a.rows * (a.width // depth) * (b.width // depth)]

    def write(self, plan: PlanWriter) -> None:
        out = plan.rows(self.out, self.a.rows)
        plan.step(Kind.PAIR_PRODUCT, self.a, self.b, out, self.depth, self.turns_a, self.turns_b)

    def gradient(self, back: Adjoint) -> None:
        def product(first: tuple[View, bool], second: tuple[View, bool], depth: int, is_turned: bool) -> View:
            (a, turns_a), (b, turns_b) = (
                ((x, not turns) for x, turns in (second, first)) if is_turned else (first, second)
            )
            return back.add(PairProduct(a=a, b=b, depth=depth, turns_a=turns_a, turns_b=turns_b), a.rows)

        d = back.total_or_zeros(self.out, self.a.rows), False
        a, b = (back.finite(self.a), not self.turns_a), (back.finite(self.b), not self.turns_b)
        back.send(self.a, product(d, b, self.b.width // self.depth, self.turns_a))
        back.send(self.b, product(a, d, self.a.width // self.depth, self.turns_b))


@dataclass(eq=False, kw_only=True)
class Elementwise(Node):
    op, takes_spread_views = "elementwise", True

    formula: Formula
    a: View
    b: View | None = None

    @property
    def hides_garbage(self) -> bool:
        return self.formula.name in ("keep", "drop")

    def check(self) -> list[int]:
        check_formula(self.formula, 1 if self.b is None else 2)
        require(self.a.varies if self.b is None else self.a.shape == self.b.shape, "its operands do not fit")
        return [self.a.rows * self.a.width]

    def write(self, plan: PlanWriter) -> None:
        plan.step(Kind.ELEMENTWISE, self.a, self.b, plan.rows(self.out, self.a.rows), self.formula)

    def gradient(self, back: Adjoint) -> None:
        formula, a = self.formula, self.a
        d = back.total_or_zeros(self.out, a.rows)
        if self.b is not None:
            for operand, derivative in zip((a, self.b), FUNCTIONS[formula.name].derivatives, strict=True):
                if derivative and back.wants(operand):
                    back.send(operand, derivative(back.apply, d, a, self.b))
        elif formula.name in ("identity", "affine"):
            back.send(
                a, d if formula.name == "identity" or formula.alpha == 1 else back.apply(formula._replace(beta=0), d)
            )
        else:
            back.send(a, back.add(Chain(formula=formula, x=a, d=d), a.rows))


@dataclass(eq=False, kw_only=True)
class Reduce(Node):
    """Folds each row, seen as (terms, width), over its terms, and scales it. With `factors` the sum is weighted."""

    op = "reduce"

    x: View
    reduction: str  # "sum", "sum_squares" or "largest"
    terms: int
    scale: float = 1.0
    factors: Constant | None = None

    def check(self) -> list[int]:
        require(self.terms > 0 and self.x.width % self.terms == 0, "its terms do not fit")
        require(self.reduction.upper() in Reduction.__members__, "no such reduction")
        width = self.x.width // self.terms
        require(self.factors is None or self.factors.shape == (self.terms, width), "its factors do not fit")
        return [self.x.rows * width]

    def write(self, plan: PlanWriter) -> None:
        reduction, out = Reduction[self.reduction.upper()], plan.rows(self.out, self.x.rows)
        plan.step(Kind.REDUCE, self.x, None, out, reduction, self.scale, Table(self.factors))

    def gradient(self, back: Adjoint) -> None:
        x, scale = self.x, self.scale * (2 if self.reduction == "sum_squares" else 1)
        d = back.total_or_zeros(self.out, x.rows)
        d = d if scale == 1 else back.apply(Formula("affine", scale), d)
        if self.reduction == "largest":
            # Equal terms share it.
            largest = back.add(self.changed(scale=1.0), x.rows) if scale != 1 else d._replace(value=self.out)
            is_largest = back.apply("equal", x, back.repeated(largest, self.terms))
            d = back.apply("div", d, back.add(Reduce(x=is_largest, reduction="sum", terms=self.terms), x.rows))
            back.send(x, back.apply("keep", back.repeated(d, self.terms), is_largest))
            return
        d = back.repeated(d, self.terms)
        if self.factors is not None:
            factors = back.constant(self.factors, x.rows)
            back.send(factors, back.apply("times", d, x))
            d = back.apply("times", d, factors)
        back.send(x, back.apply("times", d, x) if self.reduction == "sum_squares" else d)


@dataclass(eq=False, kw_only=True)
class Checked(Node):
    """It fails on some values of `x`, though not on 0."""

    x: View


@dataclass(eq=False, kw_only=True)
class Lookup(Checked):
    """Each row of `table` has entries of `width`, and `x` chooses one. With `wraps`, -1 is the last."""

    op = "lookup"

    table: View
    width: int
    wraps: bool = False

    @property
    def entries(self) -> int:
        return self.table.width // self.width

    def check(self) -> list[int]:
        require(self.width > 0 and self.table.width % self.width == 0, "its table does not fit")
        require(self.x.shape == (self.table.rows, 1) and self.entries <= LARGEST_VOCABULARY, "its indices do not fit")
        return [self.x.rows * self.width]

    def write(self, plan: PlanWriter) -> None:
        span = f"from {-self.entries if self.wraps else 0} to {self.entries - 1}"
        failure = plan.add_error(
            IndexError, f"An index is out of range: it must be a whole number {span} for {self.name}."
        )
        plan.step(Kind.LOOKUP, self.x, self.table, plan.rows(self.out, self.x.rows), self.wraps, failure)

    def gradient(self, back: Adjoint) -> None:
        d, table = back.total_or_zeros(self.out, self.x.rows), self.table
        constant = back.graph.constants.get(table.value)

        def totals(_: Outer, indices: Array, rows: Array) -> list[tuple[Constant | None, Array]]:
            gradient = np.zeros(back.graph.sizes[table.value], rows.dtype)
            entries = gradient[table.offset :][: table.width].reshape(-1, self.width)
            np.add.at(entries, indices[:, 0].astype(np.intp), rows)
            return [(constant, gradient)]

        if isinstance(constant, Weight) and (table.rows == 1 or not table.stride):
            back.collect(totals, self.x, d)
        elif back.wants(table):
            back.send(table, back.add(Unlookup(x=self.x, d=d, width=table.width), d.rows))


@dataclass(eq=False, kw_only=True)
class Exact(Checked):
    """Passes integers on, and fails on one that is too large for the model's floats."""

    op = "exact"

    def check(self) -> list[int]:
        return [self.x.rows * self.x.width]

    def write(self, plan: PlanWriter) -> None:
        limit = '2^24. Use with_precision("float64"), which reaches 2^53' if plan.itemsize == 4 else "2^53"
        failure = plan.add_error(
            ValueError, f"An integer at {self.name} is too large: they are exact only below {limit}."
        )
        plan.step(Kind.EXACT, self.x, None, plan.rows(self.out, self.x.rows), failure)

    def gradient(self, back: Adjoint) -> None:
        back.send(self.x, back.total_or_zeros(self.out, self.x.rows))


@dataclass(eq=False, kw_only=True)
class Copy(Node):
    """Fills a value from others. A row of `runs` is the number of a source, an offset in it, a target and a length."""

    op = "copy"

    sources: tuple[View, ...]  # whole values
    runs: Array

    @property
    def operands(self) -> list[View]:
        return list(self.sources)

    def with_operands(self, change: Callable[[View], View]) -> Self:
        return self.changed(sources=tuple(map(change, self.sources)))

    def check(self) -> list[int]:
        runs = self.runs
        require(runs.dtype == np.int32 and runs.ndim == 2 and len(runs) and runs.min() >= 0, "its runs are bad")
        require(all(source[1:3] == (0, 1) for source in self.sources), "it takes whole values")
        which, source, target, length = runs.astype(np.int64).T
        sizes = np.array([view.width for view in self.sources], np.int64)
        require((source + length <= sizes[which]).all(), "it reads past the end of a value")
        require(np.array_equal(target, np.cumsum(length) - length), "its runs do not fill its result in order")
        return [int(length.sum())]

    def by_source(self) -> list[tuple[View, Array]]:
        ordered = self.runs[np.argsort(self.runs[:, 0], kind="stable")]
        groups = np.split(ordered[:, 1:], np.searchsorted(ordered[:, 0], np.arange(1, len(self.sources))))
        return list(zip(self.sources, groups, strict=True))

    def write(self, plan: PlanWriter) -> None:
        for source, runs in self.by_source():
            plan.copy(source, whole(self.out, plan.graph.sizes[self.out]), runs)

    def gradient(self, back: Adjoint) -> None:
        d = back.total_or_zeros(self.out)
        for source, runs in self.by_source():
            if len(runs) == 1:
                start, target, length = runs[0].tolist()
                back.send(View(source.value, start, 1, length, length), View(d.value, target, 1, length, length))
            else:
                back.send(source, d, runs[:, [1, 0, 2]])


@dataclass(eq=False, kw_only=True)
class Scan(Node):
    """A cell along an axis inside the frame. `x` and `live` are (rows, count, size), and the states (rows, size)."""

    op, result_fields = "scan", ("out", "final", "tape")

    cell: Cell
    x: View
    initial: View
    live: View | None = None
    rows: int
    count: int
    backwards: bool = False
    final: int = -1
    tape: int = -1

    def check(self) -> list[int]:
        self.cell.check()
        cells, state = self.rows * self.count, self.rows * self.cell.state_size
        require(min(self.rows, self.count) > 0 and cells * self.cell.w_x.shape[1] <= MOST_ELEMENTS, "a bad size")
        require((self.x.shape, self.initial.shape) == ((1, cells * self.cell.inputs), (1, state)), "bad operands")
        require(self.live is None or self.live.shape == (1, cells), "its mask does not fit")
        return [cells * self.cell.outputs, state]

    def write(self, plan: PlanWriter) -> None:
        cells = self.rows * self.count
        settings = False, False, False, self.backwards, self.rows, self.count, *self.cell.record()
        x, y, live = self.x.split(cells), plan.rows(self.out, cells), self.live and self.live.split(cells)
        tape, final = plan.rows(self.tape, cells), plan.rows(self.final)
        plan.step(Kind.RECURRENCE, *settings, x, y, live, None, None, tape, None, self.initial, final)

    def taped(self, back: Adjoint) -> Node:
        return self.changed(tape=back.new_value(self.rows * self.count * self.cell.tape_size))

    def gradient(self, back: Adjoint) -> None:
        cell, cells = self.cell, self.rows * self.count
        dy, dfinal = back.total_or_zeros(self.out, cells), back.total_or_zeros(self.final)
        tape, live = whole(self.tape, cells * cell.tape_size).split(cells), self.live and self.live.split(cells)
        node = Unscan(
            cell=cell, tape=tape, dy=dy, live=live, dfinal=dfinal, count=self.count, backwards=not self.backwards
        )
        back.send(self.x, back.add(node))
        back.send(self.initial, whole(node.dinitial, dfinal.width))
        back.collect(cell.totals, back.finite(tape), whole(node.products, cells * cell.dp_size).split(cells))
