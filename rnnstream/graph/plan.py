"""From a frame's graph to the engine's plan: a list of numbers, and the constants that those name."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, Array
from rnnstream.engine.core.records import Form, Kind, Role
from rnnstream.engine.plan import Plan
from rnnstream.graph import moves, schedule
from rnnstream.graph.frame import Graph
from rnnstream.graph.functions import Formula
from rnnstream.graph.lengths import NoRuleError
from rnnstream.graph.node import Node, Seeded, Stateful, View, whole
from rnnstream.graph.stateless import Copy
from rnnstream.graph.temporal import History, LastFrame, Recall, Remember
from rnnstream.graph.weights import Table, evaluate

DTYPES = {"float32": FLOAT32, "float64": FLOAT64, "int16": FLOAT32, "int8": FLOAT32}
FORMS = {"float32": Form.PACKED, "float64": Form.PACKED, "int16": Form.INT16, "int8": Form.INT8}
Spans = Mapping[Node, tuple[int, int]]


class Schedule:
    """A plan without its weights. In a stream every value is computed at every frame."""

    def __init__(
        self, graph: Graph, slots: list[int], spans: Spans, state_size: int, itemsize: int, streaming: bool = False
    ) -> None:
        self.dtype, self.collapsed = np.dtype(f"f{itemsize}"), set() if streaming else schedule.collapsed_values(graph)
        writer = PlanWriter(graph, slots, spans, itemsize, self.collapsed)
        self.words, self.errors = np.array(writer.plan(state_size), np.float64), tuple(writer.errors)
        self.tables = writer.tables

    def table(self, weights: Mapping[str, Array], number: int) -> Array:
        constant, is_matrix = self.tables[number]
        if is_matrix is None:
            return constant  # type: ignore[no-any-return]
        array = evaluate(constant, weights, self.dtype)
        array = array if is_matrix else array.ravel()[None]
        return array if array.flags.aligned else array.copy()

    def load(self, weights: Mapping[str, Array], form: Form) -> Plan:
        return Plan(self.words, partial(self.table, weights), self.dtype.itemsize, form, self.errors)


class Number(NamedTuple):
    """In a record: a whole value."""

    value: int


class PlanWriter:
    """What a node needs in order to write its steps. `engine/core/` says what each record holds."""

    def __init__(self, graph: Graph, slots: list[int], spans: Spans, itemsize: int, collapsed: set[int]) -> None:
        self.graph, self.slots, self.spans, self.itemsize, self.collapsed = graph, slots, spans, itemsize, collapsed
        self.shifts = moves.shifts_in_place(graph)
        self.tables: list[Table] = []
        self.errors: list[tuple[type[Exception], str]] = []
        self.words: list[float] = []
        self.numbers: dict[int, int] = {}  # in the pass in hand, of each value
        self.count, self.rate = 0, 1  # the steps of the list in hand, and the slots of the next

    def write(self, *fields: Any) -> None:
        words = self.words
        for field in fields:
            if (kind := type(field)) is View:
                words += (self.numbers[field.value], *field[1:])
            elif kind is Formula:
                words += field.coded
            elif field is None or (kind is Table and field.constant is None):
                words.append(-1)
            elif kind is Table:
                words.append(len(self.tables))
                self.tables.append(field)
            else:
                words.append(self.numbers[field.value] if kind is Number else field)

    def step(self, kind: Kind, *fields: Any) -> None:
        self.count += 1
        self.write(kind, self.rate, *fields)

    def rows(self, value: int, rows: int = 1) -> View | None:
        """A whole value, if there is one."""
        return whole(value, self.graph.sizes[value]).split(rows) if value >= 0 else None

    def state_of(self, node: Node) -> int:
        return self.spans[node][0]

    def add_error(self, kind: type[Exception], message: str) -> int:
        self.errors.append((kind, message))
        return len(self.errors)

    @staticmethod
    def integers(table: Array) -> Table | None:
        return Table(np.ascontiguousarray(table, np.int32), None) if len(table) else None

    def copy(self, source: View, target: View, runs: Array, adds: bool = False) -> None:
        """A row of `runs` is a source, a target and a length."""
        self.step(Kind.COPY, source, target, adds, *map(self.integers, moves.split(runs, not adds)))

    def history(self, node: History) -> None:
        x, out = (node.out, node.x.value) if node.is_undone else (node.x.value, node.out)
        self.step(
            Kind.HISTORY,
            node.is_undone,
            Number(x),
            Number(out),
            node.kept,
            self.state_of(node),
            self.integers(node.pieces),
        )

    def plan(self, state_size: int) -> list[float]:
        graph = self.graph
        last = {*self.shifts, *self.shifts.values()}
        ordered = [sorted(unit, key=last.__contains__) for unit in schedule.units_of(graph.nodes)]
        passes = schedule.split_into_passes(ordered, self.collapsed)
        sequences = {port.value: index for index, port in enumerate(graph.inputs + graph.outputs)}
        for units in passes.values() if len(passes) > 1 else ():
            nodes = [node for unit in units for node in unit]
            foreign = {view.value for node in nodes for view in node.operands} - {v for n in nodes for v in n.results}
            for value in sorted(foreign - sequences.keys() - graph.constants.keys()):
                sequences[value] = len(sequences)
        self.write(self.itemsize, state_size, len(sequences))
        for value in sequences:
            self.write(self.slots[value] * graph.sizes[value], value in self.collapsed)
        self.write(len(graph.inputs), len(graph.inputs + graph.outputs), len(passes))
        for key in sorted(passes, key=lambda key: key.stage):
            self.write(key.stage, key.reverse, key.collapsed)
            self._parts([node for unit in passes[key] for node in unit])
            self._values(passes[key], sequences)
            start = self._begin_list()
            for unit in passes[key]:
                self._unit(unit)
            self.words[start] = self.count
        return self.words

    def _begin_list(self) -> int:
        self.words.append(0)
        self.count = 0
        return len(self.words) - 1

    def _parts(self, nodes: list[Node]) -> None:
        parts: list[list[int]] = []
        for (offset, size), is_renewed in sorted(
            (self.spans[n], n.is_renewed) for n in nodes if isinstance(n, Stateful) and n in self.spans
        ):
            if parts and parts[-1][0] + parts[-1][1] == offset and parts[-1][2] == is_renewed:
                parts[-1][0] += size
            elif size:
                parts.append([size, offset, is_renewed])
        self.write(len(parts), *(number for part in parts for number in part))

    def _values(self, units: list[schedule.Unit], sequences: dict[int, int]) -> None:
        spans, sizes, constants = schedule.lifetimes(units, set(sequences)), self.graph.sizes, self.graph.constants
        makers = {value: node for unit in units for node in unit for value in node.results}
        memories = {node.out for node in makers.values() if isinstance(node, Recall) or node in self.shifts}
        stored = [value for value in spans if value not in constants and value not in memories]
        places = schedule.place_values(spans, {v: -(-self.slots[v] * sizes[v] * self.itemsize // 64) for v in stored})
        self.numbers = {value: number for number, value in enumerate(spans)}
        self.write(len(spans))
        for value in spans:
            if value in constants:
                self.write(Role.CONSTANT, 1, sizes[value], Table(constants[value]))
            elif value in sequences:
                is_last = isinstance(makers.get(value), LastFrame) and value in self.collapsed
                role = Role.READ if value not in makers else Role.KEEP_LAST if is_last else Role.WRITE
                self.words += (role, self.slots[value], sizes[value], places[value], sequences[value])
            else:
                self.words += (Role.LOCAL, self.slots[value], sizes[value], places.get(value, 0))

    def _unit(self, nodes: list[Node]) -> None:
        """Seeding goes by a chunk's first frame, so it stays outside any loop."""
        seeded, self.rate = [node for node in nodes if isinstance(node, Seeded)], 1
        for node in seeded:
            if node.initial:
                self.step(Kind.SEED, node.state_size, node.initial, self.rows(node.fresh), None, self.state_of(node))
        self.rate = 1 if isinstance(nodes[0], History) else self.slots[nodes[0].out]
        if len(nodes) == 1:
            nodes[0].write(self)
        else:
            self._loop(
                nodes,
                {v for n in seeded for v in (n.fresh, n.dinitial, *(x.value for x in (n.initial, n.was_fresh) if x))},
            )
        self.rate = 1
        for node in seeded:
            if node.was_fresh:
                self.step(
                    Kind.UNSEED, node.state_size, None, node.was_fresh, self.rows(node.dinitial), self.state_of(node)
                )

    def _loop(self, nodes: list[Node], seeds: set[int]) -> None:
        values = {value for node in nodes for value in (*node.results, *(view.value for view in node.operands))}
        slots = {self.slots[value] for value in values - seeds - self.graph.constants.keys()}
        if len(slots) > 1 or (slots != {1} and any(isinstance(node, History) for node in nodes)):
            raise NoRuleError("a loop holds a window or a stride, at a higher rate than a later stride")
        self.step(Kind.LOOP)
        count, start = self.count, self._begin_list()
        for node in nodes:
            if isinstance(node, Copy) and node in self.shifts:
                self._shift(node, self.shifts[node].memory)
            else:
                node.write(self)
        self.words[start], self.count = self.count, count
        recalls = {node.out: node for node in nodes if isinstance(node, Recall)}
        self.write(len(recalls))
        for node in nodes:
            if isinstance(node, Remember):
                update = node.memory if node in self.shifts.values() else node.update
                self.write(Number(node.memory.value), update, node.live, self.state_of(recalls[node.memory.value]))

    def _shift(self, node: Copy, memory: View) -> None:
        for source, runs in sorted(node.by_source(), key=lambda part: part[0].value != memory.value):
            self.copy(source, memory, runs[runs[:, 0] != runs[:, 1]] if source.value == memory.value else runs)
