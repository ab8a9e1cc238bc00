"""From a frame's graph and a set of weights to the engine's plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, Array
from rnnstream.engine import memories
from rnnstream.engine.driver import Pass, Role
from rnnstream.engine.plan import MOST_PORTS, Plan
from rnnstream.engine.steps import Step
from rnnstream.graph import schedule
from rnnstream.graph.lengths import NoRuleError
from rnnstream.graph.node import Node, Seeded, Stateful
from rnnstream.graph.state import StateMap
from rnnstream.graph.temporal import History, LastFrame, Recall, Remember
from rnnstream.graph.timing import Timing
from rnnstream.graph.weights import Constant, evaluate

DTYPES = {"float32": FLOAT32, "float64": FLOAT64, "int16": FLOAT32}


class ScheduledPass(NamedTuple):
    key: schedule.PassKey
    units: list[schedule.Unit]
    values: list[tuple[Role, int, int, int, int, object]]  # as `Pass` takes them, but for the constants
    constants: list[int]
    state: list[tuple[int, int]]


class Schedule:
    """All of a plan that does not depend on the weights. In a stream every value is computed at every frame."""

    def __init__(self, timing: Timing, state: StateMap, itemsize: int, streaming: bool) -> None:
        self.graph, self.slots, self.state, self.itemsize = timing.graph, timing.slots, state, itemsize
        self.collapsed = set() if streaming else schedule.collapsed_values(self.graph)
        passes = schedule.split_into_passes(schedule.units_of(self.graph.nodes), self.collapsed)
        self.sequences = {port.value: index for index, port in enumerate(self.graph.inputs + self.graph.outputs)}
        self.temporaries = []
        for units in passes.values() if len(passes) > 1 else ():
            nodes = [node for unit in units for node in unit]
            foreign = {view.value for node in nodes for view in node.operands} - {v for n in nodes for v in n.results}
            for value in sorted(foreign - self.sequences.keys() - self.graph.constants.keys()):
                self.sequences[value] = len(self.sequences)
                self.temporaries.append((self.frame_size(value), value in self.collapsed))
        if len(self.sequences) > MOST_PORTS:
            raise ValueError(f"It has {len(self.sequences)} ports and stored sequences; the limit is {MOST_PORTS}.")
        self.stages = [
            [self._pass(key, units) for key, units in passes.items() if key.stage == stage]
            for stage in sorted({key.stage for key in passes})
        ]

    def frame_size(self, value: int) -> int:
        return self.slots[value] * self.graph.sizes[value]

    def _pass(self, key: schedule.PassKey, units: list[schedule.Unit]) -> ScheduledPass:
        spans, constants = schedule.lifetimes(units, set(self.sequences)), self.graph.constants
        makers = {value: node for unit in units for node in unit for value in node.results}
        stored = [value for value in spans if value not in constants and not isinstance(makers.get(value), Recall)]
        sizes = {value: -(-self.frame_size(value) * self.itemsize // 64) * 64 for value in stored}
        values: list[tuple[Role, int, int, int, int, object]] = [(Role.LOCAL, 0, 1, 0, 0, None)] * (max(spans) + 1)
        for value, place in schedule.place_values(spans, sizes).items():
            role = Role.LOCAL
            if value in self.sequences:
                is_last = isinstance(makers.get(value), LastFrame) and value in self.collapsed
                role = Role.READ if value not in makers else Role.KEEP_LAST if is_last else Role.WRITE
            values[value] = (role, self.frame_size(value), self.slots[value], place, self.sequences.get(value, 0), None)
        state = [span for unit in units for node in unit if (span := self.state.spans.get(node, (0, 0)))[1]]
        if sum(size for _, size in state) == self.state.size:
            state = [(0, self.state.size)]
        return ScheduledPass(key, units, values, [value for value in spans if value in constants], state)


class PlanWriter:
    """What a node needs in order to make its steps."""

    def __init__(self, scheduled: Schedule, weights: Mapping[str, Array], precision: str) -> None:
        self.scheduled, self.weights, self.dtype = scheduled, weights, DTYPES[precision]
        self.itemsize, self.slots = self.dtype.itemsize, scheduled.slots
        self.form = "int16" if precision == "int16" else "packed"
        self.errors: list[tuple[type[Exception], str]] = []

    def read(self, constant: Constant | None) -> Any:
        """A matrix may have any strides. A vector is contiguous."""
        if constant is None:
            return None
        array = evaluate(constant, self.weights, self.dtype)
        is_fit = array.flags.aligned and (array.ndim > 1 or array.flags.c_contiguous)
        return array if is_fit else array.copy()

    def state_of(self, node: Stateful) -> int:
        return self.scheduled.state.spans[node][0]

    def add_error(self, kind: type[Exception], message: str) -> int:
        self.errors.append((kind, message))
        return len(self.errors)

    def plan(self) -> Plan:
        stages = tuple(tuple(map(self._pass, stage)) for stage in self.scheduled.stages)
        return Plan(stages, self.scheduled.temporaries, self.scheduled.state.size, self.itemsize, tuple(self.errors))

    def _pass(self, one: ScheduledPass) -> Pass:
        values = list(one.values)
        for value in one.constants:
            array = np.ascontiguousarray(self.read(self.scheduled.graph.constants[value]))
            values[value] = (Role.CONSTANT, 0, 1, 0, 0, array)
        steps: list[Step] = []
        for unit in one.units:
            # Seeding reads a chunk's first frame, so it stays outside any loop.
            steps += [
                memories.Seed(node.initial, self.state_of(node), node.state_size, self.itemsize)
                for node in unit
                if isinstance(node, Seeded) and node.initial
            ]
            slots = 1 if isinstance(unit[0], History) else self.slots[unit[0].out]
            steps += [step.in_slots(slots) for step in (unit[0].steps(self) if len(unit) == 1 else [self._loop(unit)])]
        return Pass(tuple(steps), values, one.state, self.scheduled.state.size, self.itemsize, *one.key[1:])

    def _loop(self, nodes: list[Node]) -> Step:
        recalls = {node.out: node for node in nodes if isinstance(node, Recall)}
        closers = [node for node in nodes if isinstance(node, Remember)]
        seeds = {node.initial.value for node in nodes if isinstance(node, Seeded) and node.initial}
        values = {value for node in nodes for value in (*node.results, *(view.value for view in node.operands))}
        slots = {self.slots[value] for value in values - seeds - self.scheduled.graph.constants.keys()}
        if len(slots) > 1 or (slots != {1} and any(isinstance(node, History) for node in nodes)):
            raise NoRuleError("a loop holds a window or a stride, at a higher rate than a later stride")
        rows = [
            (memory.value, update.value, live.value if live else -1, self.state_of(recalls[memory.value]), memory.width)
            for memory, update, live in ((node.memory, node.update, node.live) for node in closers)
        ]
        moving = np.array(sorted(values - recalls.keys()), np.intp)
        body = tuple(step for node in nodes for step in node.steps(self))
        return memories.Loop(body, moving, np.array(rows, np.intp), self.itemsize)
