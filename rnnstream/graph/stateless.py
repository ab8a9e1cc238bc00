"""The nodes that see each position alone. Most make each row of their result from the same row of their operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_VOCABULARY, MOST_ELEMENTS
from rnnstream.engine import recurrences, steps
from rnnstream.engine.matrix import Matrix
from rnnstream.engine.steps import Step
from rnnstream.graph.cells import Cell
from rnnstream.graph.functions import FUNCTIONS, IDENTITY, Formula
from rnnstream.graph.node import Node, View, require
from rnnstream.graph.weights import Constant
from rnnstream.kernels.table import Reduction

if TYPE_CHECKING:
    from rnnstream.graph.plan import PlanWriter

# Shorter runs of a copy are faster as single elements.
SHORTEST_RUN = 4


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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        w, bias = plan.read(self.w), plan.read(self.bias)
        blocks = w if w.ndim == 3 else [w]
        biases = [None] * len(blocks) if bias is None else bias.reshape(len(blocks), -1)
        matrices = tuple(Matrix(block, part, plan.form) for block, part in zip(blocks, biases, strict=True))
        return [steps.Product(self.x, self.out, matrices, self.activation.coded)]


@dataclass(eq=False, kw_only=True)
class PairProduct(Node):
    """a @ b, where each row of the two is a whole matrix and `depth` is their shared axis."""

    op = "pair_product"

    a: View
    b: View
    depth: int

    def check(self) -> list[int]:
        a, b, depth = self.a, self.b, self.depth
        require(depth > 0 and a.rows == b.rows and a.width % depth == b.width % depth == 0, "its operands do not fit")
        return [a.rows * (a.width // depth) * (b.width // depth)]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return [steps.PairProduct(self.a, self.b, self.out, self.depth, plan.itemsize)]


@dataclass(eq=False, kw_only=True)
class Elementwise(Node):
    op, takes_spread_views = "elementwise", True

    formula: Formula
    a: View
    b: View | None = None

    def check(self) -> list[int]:
        check_formula(self.formula, 1 if self.b is None else 2)
        require(self.a.varies if self.b is None else self.a.shape == self.b.shape, "its operands do not fit")
        return [self.a.rows * self.a.width]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        return [steps.Elementwise(self.a, self.b, self.out, self.formula.coded, plan.itemsize)]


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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        factors = None if self.factors is None else np.ascontiguousarray(plan.read(self.factors))
        reduction = Reduction[self.reduction.upper()]
        return [steps.Reduce(self.x, self.out, reduction, self.terms, self.scale, factors, plan.itemsize)]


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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        span = f"from {-self.entries if self.wraps else 0} to {self.entries - 1}"
        failure = plan.add_error(
            IndexError, f"An index is out of range: it must be a whole number {span} for {self.name}."
        )
        return [steps.Lookup(self.x, self.table, self.out, self.width, self.wraps, failure, plan.itemsize)]


@dataclass(eq=False, kw_only=True)
class Exact(Checked):
    """Passes integers on, and fails on one that is too large for the model's floats."""

    op = "exact"

    def check(self) -> list[int]:
        return [self.x.rows * self.x.width]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        limit = '2^24. Use with_precision("float64"), which reaches 2^53' if plan.itemsize == 4 else "2^53"
        failure = plan.add_error(
            ValueError, f"An integer at {self.name} is too large: they are exact only below {limit}."
        )
        return [steps.Exact(self.x, self.out, failure, plan.itemsize)]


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

    def steps(self, plan: "PlanWriter") -> list[Step]:
        by_source = self.runs[np.argsort(self.runs[:, 0], kind="stable")]
        groups = np.split(by_source[:, 1:], np.searchsorted(by_source[:, 0], np.arange(1, len(self.sources))))
        copies: list[Step] = []
        for source, runs in zip(self.sources, groups, strict=True):
            is_long = runs[:, 2] >= SHORTEST_RUN
            short, lengths = runs[~is_long], runs[~is_long, 2]
            within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            singles = np.repeat(short[:, :2], lengths, axis=0) + within[:, None]
            runs, singles = (np.ascontiguousarray(table, np.int32) for table in (runs[is_long], singles))
            copies.append(steps.Copy(source.value, self.out, runs, singles, plan.itemsize))
        return copies


@dataclass(eq=False, kw_only=True)
class Scan(Node):
    """A cell along an axis inside the frame. `x` and `live` are (rows, count, size), and the states (rows, size)."""

    op, result_fields = "scan", ("out", "final")

    cell: Cell
    x: View
    initial: View
    live: View | None = None
    rows: int
    count: int
    backwards: bool = False
    final: int = -1

    def check(self) -> list[int]:
        self.cell.check()
        cells, state = self.rows * self.count, self.rows * self.cell.state_size
        require(min(self.rows, self.count) > 0 and cells * self.cell.w_x.shape[1] <= MOST_ELEMENTS, "a bad size")
        require((self.x.shape, self.initial.shape) == ((1, cells * self.cell.inputs), (1, state)), "bad operands")
        require(self.live is None or self.live.shape == (1, cells), "its mask does not fit")
        return [cells * self.cell.outputs, state]

    def steps(self, plan: "PlanWriter") -> list[Step]:
        cell, operands = self.cell.build(plan.read, plan.form), (self.x, self.initial, self.live)
        return [recurrences.Scan(cell, *operands, self.out, self.final, self.rows, self.count, self.backwards)]
