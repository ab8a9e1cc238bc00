"""A model as a function of one frame and its state. The engine adds the axes of time and streams."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array, Shape


class View(NamedTuple):
    """A matrix inside a value, which is a flat array for each frame."""

    value: int
    offset: int
    rows: int
    stride: int  # from row to row
    width: int
    varies: bool = True  # if not, one element stands for its whole row


class Formula(NamedTuple):
    """An elementwise function, named as in `kernels.table.Function`."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


IDENTITY = Formula("identity")


@dataclass(eq=False)
class Node:
    """One operation. `docs/formats.md` lists the operands, options and arrays of each."""

    op: str
    inputs: tuple[View, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    name: str = ""  # for messages


class Port(NamedTuple):
    name: str
    value: int
    shape: Shape  # of one frame
    # Where a file's own arrays have time and batch. The file's batch axis, of length 1, is part of `shape`.
    time_axis: int | None = None
    batch_axis: int | None = None


def whole(value: int, size: int) -> View:
    return View(value, 0, 1, size, size)


@dataclass
class Graph:
    """Nodes stand after those that they read. Each value is an input, a constant or one node's output."""

    sizes: list[int] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    # A row's state as users see it: these arrays, flattened and joined.
    state: dict[str, Shape] = field(default_factory=dict)
    initial_state: dict[str, Array] = field(default_factory=dict)  # zeros where absent
    # Where nodes keep each of those elements, if not in the same order.
    state_order: Array | None = None

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self.state.values()))

    def add_value(self, size: int) -> View:
        self.sizes.append(size)
        return whole(len(self.sizes) - 1, size)

    def add_constant(self, array: Array) -> View:
        view = self.add_value(array.size)
        self.constants[view.value] = array.reshape(-1)
        return view

    def add_state(self, shapes: dict[str, Shape]) -> int:
        """Append arrays to the state, and return the offset of the first."""
        offset = self.state_size
        self.state.update(shapes)
        return offset

    def add(
        self,
        op: str,
        inputs: tuple[View, ...],
        width: int,
        arrays: dict[str, Array] | None = None,
        name: str = "",
        **options: Any,
    ) -> View:
        """Append a node whose one output has a row of `width` for each row of its first input."""
        rows = inputs[0].rows
        value = self.add_value(rows * width).value
        self.nodes.append(Node(op, inputs, (value,), options, arrays or {}, name))
        return View(value, 0, rows, width, width)

    def apply(self, formula: Formula | str, *operands: View) -> View:
        formula = Formula(formula) if isinstance(formula, str) else formula
        return self.add("elementwise", operands, operands[0].width, formula=formula)

    def reduce_rows(self, reduction: str, x: View, scale: float = 1.0) -> View:
        """Reduce each row to one number, and return those as an operand as wide as `x`."""
        result = self.add("reduce", (x,), 1, reduction=reduction, terms=x.width, scale=scale)
        return result._replace(width=x.width, varies=False)

    def standardise(self, x: View, epsilon: float) -> View:
        """Give each row a mean of 0 and a variance of 1."""
        centred = self.apply("sub", x, self.reduce_rows("sum", x, 1 / x.width))
        variance = self.reduce_rows("sum_squares", centred, 1 / x.width)._replace(width=1, varies=True)
        deviation = self.apply("sqrt", self.apply(Formula("affine", 1, epsilon), variance))
        return self.apply("div", centred, deviation._replace(width=x.width, varies=False))

    def softmax(self, x: View, logarithm: bool) -> View:
        shifted = self.apply("sub", x, self.reduce_rows("largest", x))
        powers = self.apply("exp", shifted)
        total = self.reduce_rows("sum", powers)
        if not logarithm:
            return self.apply("div", powers, total)
        log_total = self.apply("log", total._replace(width=1, varies=True))
        return self.apply("sub", shifted, log_total._replace(width=x.width, varies=False))

    def join(self, *parts: View) -> View:
        """Copy single rows into one new value, side by side."""
        starts = np.cumsum([0] + [part.width for part in parts])
        runs = np.array([(i, part.offset, starts[i], part.width) for i, part in enumerate(parts)], np.int32)
        sources = tuple(whole(part.value, self.sizes[part.value]) for part in parts)
        return self.add("copy", sources, int(starts[-1]), {"runs": runs})
