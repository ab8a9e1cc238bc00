"""What all nodes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from rnnstream.common.arrays import Array
from rnnstream.graph.cells import Cell
from rnnstream.graph.lengths import Length, T
from rnnstream.graph.weights import Constant, Weight

if TYPE_CHECKING:
    from rnnstream.graph.gradient import Adjoint
    from rnnstream.graph.plan import PlanWriter


class View(NamedTuple):
    """A matrix inside a value, which is a flat array at each position of its sequence."""

    value: int
    offset: int
    rows: int
    stride: int  # from row to row
    width: int
    varies: bool = True  # if not, one element stands for its whole row

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    def spread(self, width: int) -> View:
        """Each row's one element, standing for a row of `width`."""
        return self._replace(width=width, varies=False)

    def split(self, rows: int) -> View:
        """One row as several."""
        return View(self.value, self.offset, rows, self.width // rows, self.width // rows)


def whole(value: int, size: int) -> View:
    return View(value, 0, 1, size, size)


class Part(NamedTuple):
    """Some of a model's state: these elements of the array `name`, or all of them."""

    name: str
    elements: Array | None = None


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


@dataclass(eq=False, kw_only=True)
class Node(ABC):
    """One operation. Its operands are those of its fields that are views. Once in a graph, it does not change."""

    op: ClassVar[str]
    result_fields: ClassVar[tuple[str, ...]] = ("out",)  # which hold the values that it makes
    takes_spread_views: ClassVar[bool] = False

    out: int = -1
    name: str = ""  # for messages

    @abstractmethod
    def check(self) -> list[int]:
        """Raise unless its fields fit each other, and return the size of each result."""

    def write(self, plan: PlanWriter) -> None:
        raise NotImplementedError(f"The timing pass replaces {self.op} nodes, so they have no steps.")

    def taped(self, back: Adjoint) -> Node:
        """What takes its place in a run that will be differentiated."""
        return self

    def gradient(self, back: Adjoint) -> None:
        """Add the nodes that take the gradients of its results to those of its operands and weights."""
        raise NotImplementedError(f"{self.name or 'The model'} has a {self.op} node, which has no gradient.")

    def with_results_read(self, values: set[int]) -> Self:
        """It may save the work for its other results."""
        return self

    @property
    def has_memory(self) -> bool:
        """Whether a gradient may reach it through the state."""
        return False

    @property
    def hides_garbage(self) -> bool:
        """Whether an operand may be NaN without a result being so."""
        return getattr(self, "live", None) is not None

    @property
    def operands(self) -> list[View]:
        return [field for field in vars(self).values() if type(field) is View]

    @property
    def results(self) -> list[int]:
        return [value for field in self.result_fields if (value := getattr(self, field)) >= 0]

    @property
    def constants(self) -> list[Constant]:
        """Those that it holds itself. Others are values, which it reads."""
        found: list[Constant] = []
        self.with_constants(lambda constant: found.append(constant) or constant)  # type: ignore[func-returns-value]
        return found

    def changed(self, **fields: Any) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(vars(self), **fields)
        return copy

    def with_operands(self, change: Callable[[View], View]) -> Self:
        return self.changed(**{name: change(field) for name, field in vars(self).items() if type(field) is View})

    def with_constants(self, change: Callable[[Constant], Constant]) -> Self:
        changes = {name: change(field) for name, field in vars(self).items() if isinstance(field, Weight)}
        cells = {name: field.with_constants(change) for name, field in vars(self).items() if isinstance(field, Cell)}
        return self.changed(**changes, **cells)


@dataclass(eq=False, kw_only=True)
class Stateful(Node):
    """`state` lists what it keeps, in the order in which its steps hold it."""

    state: tuple[Part, ...] = ()
    is_renewed: bool = True  # by a reset

    @property
    def state_size(self) -> int:
        return 0


@dataclass(eq=False, kw_only=True)
class Timed(Stateful):
    """A node that goes along time, over `length` positions. Any other sees each position alone."""

    length: Length = T
    reverse: bool = False

    @property
    def has_memory(self) -> bool:
        return self.state_size > 0

    @property
    def is_ordered(self) -> bool:
        """Whether it must see its positions in order, so that its pass must go its way."""
        return True


@dataclass(eq=False, kw_only=True)
class Seeded(Timed):
    """Its state may start from `initial`, which holds for the whole sequence. One more element then says if it has."""

    initial: View | None = None
    fresh: int = -1  # on a tape: 1 in each frame where it did
    # On the way back: those frames, and the gradient of `initial` at them.
    was_fresh: View | None = None
    dinitial: int = -1

    def taped(self, back: Adjoint) -> Self:
        return self.changed(fresh=back.new_value(1, 1)) if self.initial else self

    def check_initial(self, size: int) -> None:
        require(self.initial is None or self.initial.shape == (1, size), "its initial state has the wrong size")
