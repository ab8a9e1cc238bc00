"""A model as nodes over values, with its ports and state."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from rnnstream.common.arrays import Shape
from rnnstream.common.limits import LARGEST_TENSOR, LARGEST_WEIGHT, MOST_NODES, check_limit
from rnnstream.graph.functions import Formula
from rnnstream.graph.lengths import Condition, Length, T
from rnnstream.graph.node import Node, Part, Timed, View, require, whole
from rnnstream.graph.stateless import Copy, Elementwise, Reduce
from rnnstream.graph.temporal import Given, Position
from rnnstream.graph.weights import Constant, Weight, parts_of, renamed


class Port(NamedTuple):
    name: str
    value: int
    shape: Shape  # of one frame
    # Where a source's own arrays have time and batch. Its batch axis, of length 1, is part of `shape`.
    time_axis: int | None = None
    batch_axis: int | None = None
    length: Length | None = T  # None if it has one value for the whole sequence
    flipped: bool = False  # an output that the source returns last position first

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def features(self) -> Shape:
        """A frame's shape in a batch, where the batch takes the place of the source's own batch axis."""
        if self.batch_axis is None:
            return self.shape
        axis = self.batch_axis - (self.time_axis is not None and self.time_axis < self.batch_axis)
        return self.shape[:axis] + self.shape[axis + 1 :]


class StateArray(NamedTuple):
    shape: Shape
    initial: Constant | None = None  # zeros if absent
    # Carried state is the source's own. The timing pass adds what is derived.
    role: Literal["carried", "given", "derived"] = "carried"


@dataclass
class Graph:
    """Nodes stand after those that they read. Each value is an input, a constant or one node's result."""

    sizes: list[int] = field(default_factory=list)
    constants: dict[int, Constant] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    given: list[Port] = field(default_factory=list)
    state: dict[str, StateArray] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    # For each layer between blocks of samples and frames: the samples by which it delays them.
    overlaps: list[int] = field(default_factory=list)

    def add_value(self, size: int, limit: int = LARGEST_TENSOR) -> View:
        require(size > 0, "a value is empty")
        check_limit("The size of a value", size, limit)
        self.sizes.append(size)
        return whole(len(self.sizes) - 1, size)

    def add_constant(self, constant: Constant) -> View:
        view = self.add_value(constant.size, LARGEST_WEIGHT)
        self.constants[view.value] = constant
        return view

    def add_given(self, port: Port) -> View:
        """Models that are put together share the inputs that have one name."""
        for other in self.given:
            if other.name == port.name:
                require(other.features == port.features, f"two inputs named {port.name!r} differ in shape")
                return whole(other.value, port.size)
        require(port.name not in self.state, f"{port.name!r} names both an input and state")
        self.state[port.name] = StateArray(port.shape, role="given")
        view = self.add(Given(size=port.size, state=(Part(port.name),), name=port.name))
        self.given.append(port._replace(value=view.value, length=None))
        return view

    def add(self, node: Node, rows: int = 1) -> View:
        """Check a node and give it its results. Return the first, as `rows` rows. The engine trusts what passes."""
        check_limit("The number of nodes", len(self.nodes), 8 * MOST_NODES)
        for value, offset, count, stride, width, varies in node.operands:
            require(0 <= value < len(self.sizes) and min(offset, stride) >= 0 < min(count, width), "a bad view")
            require(offset + (count - 1) * stride + (width if varies else 1) <= self.sizes[value], "it reads too far")
            require(varies or node.takes_spread_views, "an operand must have all its elements")
        sizes = node.check()
        for name, size in zip(node.result_fields, [*sizes, 0, 0], strict=False):
            setattr(node, name, self.add_value(size).value if size or (name == "out" and sizes) else -1)
        self.nodes.append(node)
        width = sizes[0] // rows if sizes else 0
        return View(node.out, 0, rows, width, width)

    def apply(self, formula: Formula | str, a: View, b: View | None = None) -> View:
        formula = Formula(formula) if isinstance(formula, str) else formula
        return self.add(Elementwise(formula=formula, a=a, b=b), a.rows)

    def reduce_rows(self, reduction: str, x: View, scale: float = 1.0) -> View:
        return self.add(Reduce(x=x, reduction=reduction, terms=x.width, scale=scale), x.rows)

    def standardise(self, x: View, epsilon: float) -> View:
        """Give each row a mean of 0 and a variance of 1."""
        centred = self.apply("sub", x, self.reduce_rows("sum", x, 1 / x.width).spread(x.width))
        variance = self.reduce_rows("sum_squares", centred, 1 / x.width)
        deviation = self.apply("sqrt", self.apply(Formula("affine", 1, epsilon), variance))
        return self.apply("div", centred, deviation.spread(x.width))

    def softmax(self, x: View, logarithm: bool) -> View:
        shifted = self.apply("sub", x, self.reduce_rows("largest", x).spread(x.width))
        powers = self.apply("exp", shifted)
        total = self.reduce_rows("sum", powers)
        if logarithm:
            return self.apply("sub", shifted, self.apply("log", total).spread(x.width))
        return self.apply("div", powers, total.spread(x.width))

    def join(self, *parts: View) -> View:
        """Copy single rows into one new value, side by side."""
        starts = np.cumsum([0] + [part.width for part in parts])
        runs = np.array([(i, part.offset, starts[i], part.width) for i, part in enumerate(parts)], np.int32)
        return self.add(Copy(sources=tuple(whole(part.value, self.sizes[part.value]) for part in parts), runs=runs))

    def recipes(self) -> list[Weight]:
        """Each weight, and each constant that is computed from some, after its operands."""
        seen: set[int] = set()
        constants = [*self.constants.values(), *(constant for node in self.nodes for constant in node.constants)]
        constants += [array.initial for array in self.state.values() if array.initial is not None]
        return [part for constant in constants for part in parts_of(constant, seen)]

    def weight_shapes(self) -> dict[str, Shape]:
        """The named weights that the graph reads."""
        shapes: dict[str, Shape] = {}
        for part in (part for part in self.recipes() if not part.operands):
            require(shapes.setdefault(part.setting, part.shape) == part.shape, f"{part.setting!r} has two shapes")
        return shapes

    def copy_nodes(
        self,
        source: Graph,
        nodes: Iterable[Node],
        values: dict[int, int],
        change: Callable[[Node], Node] | None = None,
    ) -> None:
        """Add nodes of another graph, and the constants that they read. `values` gains our number for each of its."""

        def moved(view: View) -> View:
            if view.value not in values:
                values[view.value] = self.add_constant(source.constants[view.value]).value
            return View(values[view.value], *view[1:])

        for node in nodes:
            copy = (change(node) if change else node).with_operands(moved)
            self.add(copy)
            values.update(zip(node.results, copy.results, strict=False))

    def include(
        self,
        other: Graph,
        inputs: list[View],
        prefix: str,
        length: Length = T,
        reverse: bool = False,
        state_prefix: str | None = None,
    ) -> list[tuple[View, Length | None]]:
        """Run another graph on whole values of `length` positions, and return its outputs with their lengths.

        Its weights get `prefix`, and so does its state, unless that has its own.
        """
        ports, state_prefix = other.inputs + other.outputs, prefix if state_prefix is None else state_prefix
        if any(port.flipped or (port.length or T).clock for port in ports):
            raise ValueError("A model whose inputs differ in length, or whose output is reversed, cannot be a part.")
        if reverse and any(isinstance(n, Timed) and (n.length != T or isinstance(n, Position)) for n in other.nodes):
            raise ValueError("A model that counts its steps or changes their number cannot run in reverse.")

        def adapted(node: Node) -> Node:
            node = node.with_constants(lambda constant: renamed(constant, prefix))
            if isinstance(node, Timed):
                state = tuple(part._replace(name=state_prefix + part.name) for part in node.state)
                return node.changed(state=state, length=node.length.after(length), reverse=node.reverse != reverse)
            return node

        values = {port.value: view.value for port, view in zip(other.inputs, inputs, strict=True)}
        values |= {port.value: self.add_given(port).value for port in other.given}
        self.state |= {
            state_prefix + name: array._replace(
                initial=None if array.initial is None else renamed(array.initial, prefix)
            )
            for name, array in other.state.items()
            if array.role != "given"
        }
        self.overlaps += other.overlaps
        self.conditions += [replace(c, length=c.length.after(length)) for c in other.conditions]
        source = replace(other, constants={value: renamed(c, prefix) for value, c in other.constants.items()})
        self.copy_nodes(source, (node for node in other.nodes if not isinstance(node, Given)), values, adapted)
        return [(whole(values[p.value], p.size), p.length and p.length.after(length)) for p in other.outputs]
