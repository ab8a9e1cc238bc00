"""A graph, and all that follows from it whatever its weights are."""

from functools import cached_property
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.demand import rates_of, values_held_for_sequences
from rnnstream.graph.frame import Graph
from rnnstream.graph.gradient import Adjoint
from rnnstream.graph.lengths import T
from rnnstream.graph.node import Timed
from rnnstream.graph.plan import Schedule
from rnnstream.graph.state import StateMap
from rnnstream.graph.temporal import Fold, Window
from rnnstream.graph.timing import resolve


class Program:
    """Models that differ only in their weights share one."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.timing = graph, resolve(graph)
        self.state, self.conditions = StateMap(self.timing.graph), graph.conditions + self.timing.conditions
        self.shared: dict[Any, Any] = {}  # for what its models can share
        self._schedules: dict[tuple[int, bool], Schedule] = {}

    def __reduce__(self) -> tuple[type[Program], tuple[Graph]]:
        return Program, (self.graph,)

    def schedule(self, itemsize: int, streaming: bool) -> Schedule:
        if (itemsize, streaming) not in self._schedules:
            self._schedules[itemsize, streaming] = Schedule(
                self.timing.graph, self.timing.slots, self.state.spans, self.state.size, itemsize, streaming
            )
        return self._schedules[itemsize, streaming]

    @cached_property
    def adjoint(self) -> Adjoint:
        return Adjoint(self.timing, self.state)

    @cached_property
    def has_learnt_start(self) -> bool:
        """Whether the initial state depends on the weights."""
        return bool(self.timing.lead or self.state.learnt)

    @cached_property
    def why_no_resets(self) -> str | None:
        """Episodes must not meet other than through the state."""
        held = values_held_for_sequences(self.graph, rates_of(self.graph)) if self.folds else set()
        for fold in self.folds:
            if fold.reverse or fold.out in held:
                return f"{fold.name} takes in the whole sequence"
        if any(self.timing.delays.values()) or self.delay or any(port.flipped for port in self.graph.outputs):
            return "its outputs do not come with their own steps"
        return None

    @cached_property
    def has_one_frame_for_each_step(self) -> bool:
        """Then the driver alone can see to lengths and masks, and `run` needs no padding."""
        timing, ports = self.timing, self.graph.inputs + self.graph.outputs
        in_step = all(port.length in (T, None) and not port.flipped for port in ports)
        return in_step and timing.hop == 1 and timing.frames == [T] and not (timing.countdowns or self.conditions)

    @cached_property
    def countdown_columns(self) -> Array:
        everywhere = np.arange(self.state.size)
        return np.concatenate([everywhere[:0], *(everywhere[self.state.in_line(n)] for n in self.timing.countdowns)])

    @cached_property
    def folds(self) -> list[Fold]:
        return [node for node in self.graph.nodes if isinstance(node, Fold)]

    @cached_property
    def why_unbounded(self) -> str | None:
        """Why some output needs the whole sequence, other than by being its last step."""
        for port in self.graph.outputs:
            if port.flipped:
                return f"its output {port.name!r} is in reverse order"
        for node in self.graph.nodes:
            if isinstance(node, Timed) and node.reverse and not isinstance(node, Fold):
                return f"{node.name} reads its input backwards, so it needs frames that have not arrived"
        held = values_held_for_sequences(self.graph, rates_of(self.graph)) if self.folds else set()
        for fold in self.folds:
            if fold.reverse:
                return f"{fold.name} takes the first step, which is found in a pass of its own over the whole sequence"
            if fold.reduction != "last" or fold.out in held:
                return f"{fold.name} needs the whole sequence, and so frames that have not arrived"
        return None

    @cached_property
    def why_windowed(self) -> str | None:
        for fold in self.folds:
            if not fold.carry:
                return (
                    f"{fold.name} keeps only a window's last step, so the model was trained on windows from a fresh "
                    "state. Use run() on each window, or stream(carry=True) to carry the state on regardless."
                )
        return None

    @cached_property
    def delay(self) -> int:
        """Of a stream's first output, in its own steps."""
        if self.timing.delays:
            return next(iter(self.timing.delays.values()))
        return max(max(frames(0), 0) for frames in self.timing.frames)

    @cached_property
    def latency(self) -> int | None:
        return None if self.why_unbounded or self.why_windowed else self.delay

    @cached_property
    def who_looks_ahead(self) -> str:
        windows = (node.name for node in self.graph.nodes if isinstance(node, Window) and max(node.taps) > 0)
        return next(windows, "it")
