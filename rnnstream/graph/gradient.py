"""Differentiates a frame's graph. The result is two more graphs, which the same driver runs.

The first is the original, with outputs added for whatever the second reads: the tape. The second goes against time,
and its state is the gradient of the first's, in the same places. What belongs to the weights is summed over all
frames afterwards, where the products are large enough for BLAS.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.backward import Sum
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.graph.lengths import T
from rnnstream.graph.node import Node, Seeded, Stateful, Timed, View, whole
from rnnstream.graph.plan import Schedule
from rnnstream.graph.schedule import collapsed_values
from rnnstream.graph.state import StateMap
from rnnstream.graph.stateless import Copy, Elementwise
from rnnstream.graph.temporal import Counter, LastFrame, Recall, Remember, Running
from rnnstream.graph.timing import Timing
from rnnstream.graph.weights import Constant

type Term = tuple[View, View | Array]  # a gradient, and where in a value's it belongs


class Total(NamedTuple):
    """`compute` takes `Outer`, and for each operand a matrix with the rows of all frames."""

    operands: tuple[View, ...]
    compute: Callable[..., Iterable[tuple[Constant | None, Array]]]


class Adjoint:
    """What a node needs in order to add its gradient. Both graphs number their values alike."""

    def __init__(self, timing: Timing, state: StateMap) -> None:
        source = self.source = timing.graph
        self.graph, self.slots = Graph(list(source.sizes), dict(source.constants)), list(timing.slots)
        self.spans, self.totals = dict(state.spans), list[Total]()
        self.primal_state = self.state_size = state.size
        self.terms: dict[int, dict[tuple[int, bool], list[Term]]] = {}  # by slots, and whether they are collapsed
        self.memories: dict[int, View] = {}
        self.rate = 1, False  # of the node in hand
        self.has_garbage = any(isinstance(n, Counter) or n.hides_garbage for n in source.nodes)
        for node in source.nodes:
            self.rate = self.slots[node.out], False
            taped = node.taped(self)
            self.graph.nodes.append(taped)
            if node in self.spans:
                self.spans[taped] = self.spans[node]
        self.forward, self.collapsed = self.graph.nodes, collapsed_values(self.graph)
        self.makers = {node.out: node for node in self.forward if isinstance(node, Recall)}
        self.graph.nodes, self.primal_size = [], len(self.graph.sizes)
        self.dys = [self.incoming(port) for port in source.outputs]
        for node in reversed(self.forward):
            self.node, made = node, node.memory.value if isinstance(node, Remember) else node.out
            self.rate = self.slots[made], made in self.collapsed
            if not self.terms.keys().isdisjoint(node.results) or node.has_memory:
                node.gradient(self)
        self.dxs = [self.own(self.total(port.value)) for port in source.inputs + source.given]
        for value in self.terms.keys() & self.graph.constants.keys():
            self.collect_constant(value)
        self.recipes = source.recipes()
        self.tape = self.tape_for(self.needed(True))
        self._schedules: dict[tuple[int, bool | None], tuple[Schedule, list[int]]] = {}

    # For the nodes.

    def new_value(self, size: int, slots: int | None = None) -> int:
        self.slots.append(slots or self.rate[0])
        return self.graph.add_value(size).value

    def add(self, node: Node, rows: int = 1) -> View:
        view = self.graph.add(node, rows)
        self.slots += [self.rate[0]] * (len(self.graph.sizes) - len(self.slots))
        return view

    def constant(self, constant: Constant, rows: int = 1) -> View:
        """The same for each row."""
        self.slots.append(1)
        return self.graph.add_constant(constant)._replace(rows=rows, stride=0)

    def apply(self, formula: Formula | str, a: View, b: View | None = None) -> View:
        if b is None and not a.varies:
            return self.apply(formula, a._replace(width=1, varies=True)).spread(a.width)
        return self.add(
            Elementwise(formula=Formula(formula) if isinstance(formula, str) else formula, a=a, b=b), a.rows
        )

    def finite(self, x: View) -> View:
        """Where a slot holds garbage its gradient is zero, but a product with a NaN would not be."""
        return self.apply("finite", x) if self.has_garbage else x

    def repeated(self, x: View, terms: int) -> View:
        """Each row of a whole value, several times side by side."""
        if x.width == 1 or terms == 1:
            return x.spread(terms) if terms > 1 else x
        targets = np.arange(x.rows * terms, dtype=np.int32)
        runs = np.stack([0 * targets, targets // terms * x.width, targets * x.width, 0 * targets + x.width], 1)
        return self.add(Copy(sources=(whole(x.value, x.rows * x.width),), runs=runs), x.rows)

    def wants(self, x: View) -> bool:
        return not isinstance(self.graph.constants.get(x.value), np.ndarray)

    def send(self, x: View, gradient: View, runs: Array | None = None) -> None:
        """Add to the gradient of an operand, or of these runs of it."""
        if not self.wants(x):
            return
        if not x.varies:
            x, gradient = x._replace(width=1, varies=True), self.add_up_rows(gradient)
        self.terms.setdefault(x.value, {}).setdefault(self.rate, []).append((gradient, x if runs is None else runs))

    def add_up_rows(self, x: View) -> View:
        total = self.graph.reduce_rows("sum", x if x.varies else self.dense(x))
        self.slots.append(self.rate[0])
        return total

    def total(self, value: int, rows: int = 1) -> View | None:
        """A result's gradient as a whole value, or None if nothing reads it."""
        if value not in self.terms:
            return None
        rate, parts = self.rate, []
        for own, terms in self.terms[value].items():
            self.rate = own
            part = self.summed(terms, self.graph.sizes[value])
            parts.append(self.over_frames(part) if value in self.collapsed and not self.rate[1] else part)
        part = parts[0] if len(parts) == 1 else self.apply("add", *parts)
        self.terms[value], self.rate = {(self.slots[value], value in self.collapsed): [(part, part)]}, rate
        return part.split(rows)

    def total_or_zeros(self, value: int, rows: int = 1) -> View:
        return self.total(value, rows) or self.constant(np.zeros(self.graph.sizes[value] // rows), rows)

    def against_time(self, node: Timed, rows: int = 1, primal: Timed | None = None) -> View:
        """Add a node whose state is the gradient of the state of `primal`, by default the node in hand."""
        source = primal or self.node
        assert isinstance(source, Timed)
        node.reverse, self.spans[node] = not source.reverse, self.spans[source]
        view = self.add(node, rows)
        if isinstance(source, Seeded) and source.initial and isinstance(node, Seeded):
            node.was_fresh, node.dinitial = whole(source.fresh, 1), self.new_value(source.initial.width, 1)
            rate, self.rate = self.rate, (1, False)
            self.send(source.initial, whole(node.dinitial, source.initial.width))
            self.rate = rate
        return view

    def recall(self, primal: Timed) -> tuple[View, View]:
        """Open a loop on the gradient of a node's state. Return the memory, and a copy that may outlive the step."""
        memory = self.against_time(Recall(size=primal.state_size), primal=primal)
        return memory, self.apply(IDENTITY, memory)

    def remember(self, memory: View, update: View) -> None:
        assert isinstance(self.node, Timed)
        self.add(Remember(memory=memory, update=whole(update.value, memory.width), reverse=not self.node.reverse))

    def with_own_state(self, node: Stateful) -> View:
        node.is_renewed, self.spans[node] = False, (self.state_size, node.state_size)
        self.state_size += node.state_size
        return self.add(node)

    def collect(self, compute: Callable[..., Iterable[tuple[Constant | None, Array]]], *operands: View) -> None:
        def as_matrix(x: View) -> View:
            is_even = x.rows == 1 or (x.offset + x.width <= x.stride and x.rows * x.stride == self.graph.sizes[x.value])
            is_ours = x.value not in self.graph.constants and x.value not in self.dys
            return x if is_even and is_ours else self.dense(x)

        self.totals.append(Total(tuple(map(as_matrix, operands)), compute))

    # The pass itself.

    def incoming(self, port: Port) -> int:
        self.rate = self.slots[port.value], port.value in self.collapsed
        value = self.new_value(port.size)
        self.send(whole(port.value, port.size), whole(value, port.size))
        return value

    def dense(self, x: View) -> View:
        return self.apply(IDENTITY, x) if x.varies else self.apply("add", x, self.constant(np.zeros(x.width), x.rows))

    def own(self, x: View | None) -> int | None:
        """A value that can be an output, and is no other's."""
        if x is None:
            return None
        self.rate = self.slots[x.value], False
        is_alone = len(self.source.inputs + self.source.given) == 1
        return x.value if is_alone and x.value not in self.dys else self.dense(x).value

    def summed(self, terms: list[Term], size: int) -> View:
        def is_whole(x: View | Array) -> bool:
            return (
                isinstance(x, View) and x.varies and x.rows * x.width == size and (x.rows == 1 or x.stride == x.width)
            )

        wholes = [
            whole(g.value, size)
            for g, at in terms
            if is_whole(at) and is_whole(g) and self.graph.sizes[g.value] == size
        ]
        if len(wholes) < len(terms):
            gradients, targets = zip(*((g if g.varies else self.dense(g), at) for g, at in terms), strict=True)
            return self.add(Sum(terms=gradients, targets=targets, size=size))
        total = wholes[0]
        for other in wholes[1:]:
            total = self.apply("add", total, other)
        return total

    def over_frames(self, x: View) -> View:
        running = self.with_own_state(Running(x=x, reduction="sum", reverse=True))
        return self.add(LastFrame(x=running, reverse=True))

    def collect_constant(self, value: int) -> None:
        constant = self.graph.constants[value]
        for rate, terms in self.terms[value].items():
            self.rate = rate
            self.collect(lambda _, d: [(constant, d.sum(0))], self.summed(terms, constant.size))

    def outputs(self, wants_dx: bool) -> list[int]:
        """The gradients of the inputs, and what the totals read."""
        values = [value for value in self.dxs if value is not None and wants_dx]
        values += [x.value for total in self.totals for x in total.operands if x.value >= self.primal_size]
        return list(dict.fromkeys(values))

    def needed(self, wants_dx: bool) -> list[Node]:
        values, nodes = set(self.outputs(wants_dx)), []
        for node in reversed(self.graph.nodes):
            if (node.has_memory and getattr(node, "is_renewed", True)) or not values.isdisjoint(node.results):
                nodes.append(pruned := node.with_results_read(values))
                values.update(view.value for view in node.operands)
                if node in self.spans:
                    self.spans[pruned] = self.spans[node]
        return nodes[::-1]

    def tape_for(self, nodes: list[Node]) -> dict[int, int]:
        """For each value that the way back reads, the one that holds it. Ports and memories are copied."""
        views = [view for node in nodes for view in node.operands] + [
            view for total in self.totals for view in total.operands
        ]
        read = {view.value for view in views if view.value < self.primal_size}
        passing = {port.value for port in self.source.inputs + self.source.outputs}
        passing |= self.makers.keys()
        tape = {value: value for value in sorted(read - self.graph.constants.keys())}
        for value in tape.keys() & passing:
            size = self.graph.sizes[value]
            tape[value] = self.new_value(size, self.slots[value])
            self.forward.append(Elementwise(formula=IDENTITY, a=whole(value, size), out=tape[value]))
        return tape

    def port(self, value: int, is_collapsed: bool) -> Port:
        return Port("", value, (self.graph.sizes[value],), length=None if is_collapsed else T)

    def forward_schedule(self, itemsize: int) -> Schedule:
        """Its outputs are the source's, and then the tape."""
        if (itemsize, None) not in self._schedules:
            outputs = [*self.source.outputs, *(self.port(value, False) for value in self.tape.values())]
            graph = replace(self.graph, nodes=self.forward, inputs=self.source.inputs, outputs=outputs)
            self._schedules[itemsize, None] = Schedule(graph, self.slots, self.spans, self.primal_state, itemsize), []
        return self._schedules[itemsize, None][0]

    def backward_schedule(self, itemsize: int, wants_dx: bool) -> tuple[Schedule, list[int]]:
        """Its inputs are the gradients of the source's outputs, and then the tape. The list has all its ports."""
        if (itemsize, wants_dx) not in self._schedules:
            likes = [port.value for port in self.source.outputs] + list(self.tape)
            values = [*self.dys, *self.tape]
            inputs = [self.port(value, like in self.collapsed) for value, like in zip(values, likes, strict=True)]
            outputs = [self.port(value, False) for value in self.outputs(wants_dx)]
            graph = replace(self.graph, nodes=self.needed(wants_dx), inputs=inputs, outputs=outputs)
            schedule = Schedule(graph, self.slots, self.spans, self.state_size, itemsize)
            self._schedules[itemsize, wants_dx] = schedule, [port.value for port in inputs + outputs]
        return self._schedules[itemsize, wants_dx]
