"""The timing pass: from sequences of any rate and length to one frame that repeats.

A frame takes `hop` steps of input. A value at rate r has r * hop slots in it, and each slot holds one position.
Slots outside a sequence hold garbage, so whatever reads beyond its own position is told by counters which are real.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_TENSOR, LONGEST_HOP, check_limit
from rnnstream.graph.delays import ANY_TIME, certain_from, earliest_delays, is_read_past_end, postpone_early_values
from rnnstream.graph.demand import demands_of, rates_of, sequence_operands, values_held_for_sequences
from rnnstream.graph.frame import Graph, Port, StateArray
from rnnstream.graph.lengths import Condition, Length, NoRuleError, T
from rnnstream.graph.node import Node, Part, Seeded, Timed, View, require, whole
from rnnstream.graph.schedule import collapsed_values
from rnnstream.graph.stateless import Checked
from rnnstream.graph.temporal import (
    RUNNING,
    Bound,
    Counter,
    Fold,
    Given,
    History,
    LastFrame,
    Position,
    Recall,
    Recur,
    Remember,
    Running,
    Spread,
    Window,
)

ENDLESS = 2**43  # positions; where a stream's countdowns start


@dataclass
class Timing:
    graph: Graph  # of one frame
    slots: list[int]  # of each value
    hop: int = 1
    lead: int = 0  # frames of no input that come before the first
    delays: dict[str, int] = field(default_factory=dict)  # of each output that is a sequence
    frames: list[Length] = field(default_factory=lambda: [T])  # a sequence takes the most of these
    # The state that counts the slots which are left, and how many there are at the start.
    countdowns: dict[str, Length] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)  # besides those of the source's graph

    @property
    def resamples(self) -> bool:
        return any(self.slots[port.value] > 1 for port in self.graph.inputs + self.graph.outputs)


def resolve(graph: Graph) -> Timing:
    timed = [node for node in graph.nodes if isinstance(node, Timed)]
    if is_one_frame(graph, timed):
        return Timing(graph, [1] * len(graph.sizes), delays={port.name: 0 for port in graph.outputs})
    lengths = {node.length for node in timed} | {port.length or T for port in graph.inputs + graph.outputs}
    windows = [node for node in timed if isinstance(node, Window)]
    if lengths != {T} or any(max(node.taps) > 0 or node.stride > 1 for node in windows):
        # Only where no sequence has a delay can a window keep its history in a reverse pass.
        turned = {n: n.changed(taps=tuple(-tap for tap in n.taps), reverse=False) for n in windows if n.reverse}
        require(not any(node.head or node.stride > 1 for node in turned), "a window cannot be reversed")
        graph = replace(graph, nodes=[turned.get(node, node) for node in graph.nodes])  # type: ignore[call-overload]
    return _Resolver(graph, math.lcm(*(length.period for length in lengths))).timing()


def is_one_frame(graph: Graph, timed: list[Timed]) -> bool:
    """Most graphs are already, and small ones are built often."""
    for node in timed:
        if not isinstance(node, Recur | Recall | Remember) or node.length != T or getattr(node, "initial", None):
            return False
    own = {value for node in graph.nodes if not isinstance(node, Recall) for value in node.results}
    has_own_outputs = len(own & {port.value for port in graph.outputs}) == len(graph.outputs)
    return has_own_outputs and all(p.length == T for p in graph.inputs + graph.outputs) and not collapsed_values(graph)


def pieces_of(sources: Array, frame: int, width: int) -> Array:
    """A `History`'s pieces, from where each run of `width` elements starts, counted from this frame's first."""
    lags, offsets = np.divmod(sources.reshape(-1), frame)
    starts = np.flatnonzero((np.diff(offsets, prepend=-1) != width) | (np.diff(lags, prepend=1) != 0))
    lengths = np.diff(starts, append=len(offsets)) * width
    return np.stack([-lags[starts], offsets[starts], starts * width, lengths], axis=1).astype(np.intp)


class _Resolver:
    def __init__(self, source: Graph, hop: int) -> None:
        if hop > LONGEST_HOP:
            raise NoRuleError(f"its strides repeat only after {hop} steps")
        self.source, self.hop, self.rates = source, hop, rates_of(source)
        self.demands = demands_of(source, self.rates)
        # Frames before the first are run once for all streams, so nothing that varies may reach them.
        held = values_held_for_sequences(source, self.rates)
        may_lead = not any(isinstance(n, Given | Fold) and n.out in held for n in source.nodes)
        may_lead &= not any(isinstance(node, Timed) and node.reverse for node in source.nodes)
        self.delays = earliest_delays(source, self.rates, self.demands, ANY_TIME if may_lead else 0)
        postpone_early_values(source, self.delays)
        early = [
            (self.delays[v] + max(first, 0)) // self.slots_at(self.rates[v]) for v, (first, _) in self.demands.items()
        ]
        self.lead = max(-min(early, default=0), 0)
        self.output_delays = self.delays_of_outputs()
        self.frames = self.frames_needed()
        self.graph, self.slots = Graph(state=dict(source.state)), list[int]()
        self.views: dict[int, View] = {}  # our whole value for each of the source's
        self.made: dict[tuple[object, ...], View] = {}
        self.countdowns: dict[str, Length] = {}
        self.conditions: list[Condition] = []

    def slots_at(self, rate: Fraction) -> int:
        return rate.numerator * self.hop // rate.denominator

    def delay_of(self, node: Node) -> int:
        if node.out in self.delays:
            return self.delays[node.out]
        assert isinstance(node, Timed)
        return max(certain_from(node.length), 0, *(self.delays.get(v.value, 0) for v in sequence_operands(node)))

    def delays_of_outputs(self) -> dict[str, int]:
        """They all wait for the latest, so that they stay in step."""
        sequences = [(port, port.length) for port in self.source.outputs if port.length]
        waits = [max(self.delays.get(p.value, 0), certain_from(length), 0) / length.rate for p, length in sequences]
        return {port.name: math.ceil(max(waits) * length.rate) for port, length in sequences}

    def frames_needed(self) -> list[Length]:
        spans = {(port.length, self.output_delays[port.name]) for port in self.source.outputs if port.length}
        spans |= {
            (n.length, self.delay_of(n)) for n in self.source.nodes if isinstance(n, Recur | Running | Fold | Remember)
        }
        by_clock: dict[int, Length] = {}
        for length, delay in spans:
            slots = self.slots_at(length.rate)
            frames = (length + (delay + slots - 1)) // slots
            by_clock[length.clock] = frames.larger(by_clock.get(length.clock, frames))
        return list(by_clock.values()) or [(T + (self.hop - 1)) // self.hop]

    def timing(self) -> Timing:
        for port in self.source.inputs:
            view = self.views[port.value] = self.graph.add_value(port.size)
            self.slots.append(self.hop)
            self.graph.inputs.append(port._replace(value=view.value))
        for node in self.source.nodes:
            self.place(node)
        for port in self.source.outputs:
            self.graph.outputs.append(port._replace(value=self.output(port).value))
        self.graph.given = [port._replace(value=self.views[port.value].value) for port in self.source.given]
        self.slots += [1] * (len(self.graph.sizes) - len(self.slots))
        frame_sizes = [slots * size for slots, size in zip(self.slots, self.graph.sizes, strict=True) if slots > 1]
        check_limit("The size of a frame", max(frame_sizes, default=0), LARGEST_TENSOR)
        return Timing(
            self.graph,
            self.slots,
            self.hop,
            self.lead,
            self.output_delays,
            self.frames,
            self.countdowns,
            self.conditions,
        )

    def counted(self, view: View, slots: int) -> View:
        """Note that the values made since the last time have `slots`."""
        self.slots += [slots] * (len(self.graph.sizes) - len(self.slots))
        return view

    def derived_state(self, kind: str, shape: tuple[int, ...], initial: Array | None = None) -> Part:
        name = f"{kind}.{len(self.graph.state)}"
        while name in self.graph.state:
            name += "_"
        self.graph.state[name] = StateArray(shape, initial, "derived")
        return Part(name)

    def add(self, node: Node, slots: int) -> View:
        if isinstance(node, Seeded) and node.initial:
            state = node.state or (self.derived_state("seeded", (node.state_size,)),)
            node.state = (*state, self.derived_state("started", (1,)))
        return self.counted(self.graph.add(node), slots)

    def history(self, x: View, sources: Array, size: int, template: Window | None = None) -> View:
        """Slots of `size`, made of the positions of `x` in `sources`, which count from this frame's first slot."""
        check_limit("The size of a window", sources.size * x.width, LARGEST_TENSOR)
        span = max(-int(sources.min()), template.head if template else 0, 0)
        check_limit("The size of a history", span * x.width, LARGEST_TENSOR)
        pieces = pieces_of(sources * x.width, self.slots[x.value] * x.width, x.width)
        node = History(x=x, pieces=pieces, size=size, kept=span * x.width)
        if template:
            node.name, node.reverse, node.state = template.name, template.reverse, template.state
            node.initial = template.initial and self.operand(template.initial)
        if not (template and template.head):
            if node.state:
                self.graph.state[node.state[0].name] = StateArray((span, x.width))
                if not span:
                    del self.graph.state[node.state[0].name]
            node.state = (node.state or (self.derived_state("history", (span, x.width)),)) if span else ()
        return self.add(node, sources.size * x.width // size)

    def operand(self, view: View, delay: int | None = None, slots: int = 1) -> View:
        """As a node with this delay and these slots must read it."""
        if view.value not in self.views:
            self.views[view.value] = self.counted(self.graph.add_constant(self.source.constants[view.value]), 1)
        x = self.views[view.value]
        if delay is not None and view.value in self.rates:
            if lag := delay - self.delays[view.value]:
                x = self.shared(("late", x, lag), lambda: self.history(x, np.arange(slots) - lag, x.width))
        elif slots > 1 and view.value not in self.source.constants:
            x = self.repeated(x, slots)
        return view if x.value == view.value else View(x.value, *view[1:])

    def sequence(self, view: View, delay: int, slots: int) -> View:
        """The same, with slots of its own even if it is constant."""
        if view.value in self.rates:
            return self.operand(view, delay, slots)
        return view._replace(
            value=self.repeated(self.operand(whole(view.value, self.source.sizes[view.value])), slots).value
        )

    def repeated(self, x: View, slots: int) -> View:
        return self.shared(("repeated", x, slots), lambda: self.history(x, np.zeros(slots, int), x.width))

    def shared(self, key: tuple[object, ...], make: Callable[[], View]) -> View:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]

    def counter(self, kind: str, start: int, change: int, slots: int) -> View:
        """One that is at `start` in the first frame's first slot."""
        state = self.derived_state(kind, (2,), Counter.state_for(np.array(start - change * self.lead * slots)))
        return self.add(Counter(change=change, state=(state,), is_renewed=change > 0), slots)

    def within(self, first: int | None, end: Length | None, delay: int, slots: int) -> View | None:
        """A value that is 0 before position `first` and from position `end` on, if any slot can be there."""
        if first is not None and first + delay + self.lead * slots <= 0:
            first = None
        if end is not None and len(self.frames) == 1 and self.frames[0].clock == end.clock:
            end = end if max((self.frames[0] * slots - end - delay).values) > 0 else None
        if first is None and end is None:
            return None

        def flag() -> View:
            counts = [] if first is None else [self.counter("position", 1 - first - delay, 1, slots)]
            if end is not None:
                counts.append(self.counter("remaining", ENDLESS, -1, slots))
                self.countdowns[list(self.graph.state)[-1]] = end + delay
            least = self.graph.apply("min", *counts) if len(counts) > 1 else counts[0]
            return self.counted(self.graph.apply("relu", least), slots)

        return self.shared(("within", None if first is None else first + delay, end and end + delay, slots), flag)

    def kept_where(self, x: View, flag: View | None, slots: int) -> View:
        if flag is None:
            return x
        return self.counted(self.graph.apply("keep", x, View(flag.value, 0, x.rows, 0, x.width, False)), slots)

    def place(self, node: Node) -> None:
        rate = node.length.rate if isinstance(node, Timed) else self.rates.get(node.out)
        slots, delay = (self.slots_at(rate), self.delay_of(node)) if rate else (1, 0)
        if isinstance(node, Window):
            self.views[node.out] = self.window(node, delay, slots)
            return
        if isinstance(node, Spread):
            x = self.sequence(node.x, delay // node.factor, slots // node.factor)
            pieces = self.history(self.own(x), np.arange(slots // node.factor), x.width // node.factor)
            late = delay % node.factor
            self.views[node.out] = self.history(pieces, np.arange(slots) - late, pieces.width) if late else pieces
            return
        initial = node.initial if isinstance(node, Seeded) else None
        read = self.sequence if isinstance(node, Bound | Remember) else self.operand
        placed = node.with_operands(lambda view: self.operand(view) if view is initial else read(view, delay, slots))
        match placed:
            case Bound(x=x, length=length):
                end = length if is_read_past_end(node, self.demands) else None  # type: ignore[arg-type]
                flag = self.within(0 if self.demands[node.out].first < 0 else None, end, delay, slots)
                self.views[node.out] = self.own(self.kept_where(x, flag, slots))
                return
            case Position():
                self.views[node.out] = self.counter("position", -delay, 1, slots)
                return
            case Fold():
                self.views[node.out] = self.fold(placed, self.within(0, placed.length, delay, slots), slots)
                return
            case Recur() | Running() | Remember():
                if flag := self.within(0, placed.length, delay, slots):
                    rows = placed.x.rows if isinstance(placed, Recur) else 1
                    everywhere = View(flag.value, 0, rows, int(rows == 1), 1)
                    placed.live = self.kept_where(placed.live, flag, slots) if placed.live else everywhere
                if isinstance(placed, Running):
                    placed.state = (self.total_of(placed),)
            case Checked() if node.out in self.demands:
                placed.x = self.kept_where(placed.x, self.within(*self.demands[node.out], delay, slots), slots)
        self.add(placed, slots)
        self.views |= {
            v: whole(ours, self.graph.sizes[ours]) for v, ours in zip(node.results, placed.results, strict=True)
        }

    def own(self, x: View) -> View:
        """As a whole value."""
        return x if x.width == self.graph.sizes[x.value] else self.counted(self.graph.join(x), self.slots[x.value])

    def window(self, node: Window, delay: int, slots: int) -> View:
        x, source_delay = self.operand(node.x), self.delays[node.x.value]
        require(x.width == self.graph.sizes[x.value] and self.slots[x.value] == slots * node.stride, "a bad window")
        sources = np.add.outer((np.arange(slots) - delay) * node.stride + source_delay, node.taps)
        require(sources.max() < slots * node.stride, "a window reads ahead of its frame")
        if node.head and (source_delay or self.lead or sources.min() < -node.head):
            raise NoRuleError(f"{node.name} does not simply continue from the steps that it is given")
        if node.head and not node.initial:
            if [frames(0) for frames in self.frames] != [0]:
                raise NoRuleError(f"{node.name} keeps a cache, but the model runs past its input's end")
            self.conditions += [Condition(T % self.hop, True, node.name)] * (self.hop > 1)
        if not node.state and not node.head and sources.shape == (self.slots[x.value], 1) and not sources[0, 0]:
            return x
        return self.history(x, sources, len(node.taps) * x.width, node)

    def total_of(self, node: Running) -> Part:
        return self.derived_state("total", (node.x.width,), np.full(node.x.width, RUNNING[node.reduction][1]))

    def fold(self, node: Fold, live: View | None, slots: int) -> View:
        x = node.x
        if live or node.reduction != "last":
            running = Running(x=x, reduction=node.reduction, live=live, reverse=node.reverse, name=node.name)
            running.state = (self.total_of(running),)
            x = self.add(running, slots)
        if self.slots[x.value] > 1:
            x = self.history(self.own(x), np.array([0 if node.reverse else slots - 1]), x.width)
        return self.add(LastFrame(x=x, reverse=node.reverse, name=node.name), 1)

    def output(self, port: Port) -> View:
        """A value of its own, which is zero before its first position."""
        x, slots = whole(port.value, port.size), 1
        if port.length:
            delay, slots = self.output_delays[port.name], self.slots_at(port.length.rate)
            require(self.rates.get(port.value, port.length.rate) == port.length.rate, f"{port.name!r} has a bad length")
            x = self.kept_where(
                self.sequence(x, delay, slots), self.within(0, None, delay, slots) if delay else None, slots
            )
        else:
            require(port.value not in self.rates, f"{port.name!r} is a sequence, but has no length")
            x = self.operand(x)
        taken = {other.value for other in self.graph.inputs + self.graph.outputs} | self.graph.constants.keys()
        taken |= {node.out for node in self.graph.nodes if isinstance(node, Recall)}
        return self.counted(self.graph.join(x), slots) if x.value in taken else x
