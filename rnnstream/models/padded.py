"""Whole sequences through a model with a hop or a latency. The input is padded to whole frames, and the output cut."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array, as_lengths, by_name
from rnnstream.engine.plan import Plan
from rnnstream.graph.frame import Port
from rnnstream.graph.lengths import T
from rnnstream.graph.program import Program
from rnnstream.graph.temporal import Counter
from rnnstream.graph.timing import ENDLESS, Timing
from rnnstream.models.arrangement import Arrangement
from rnnstream.models.binder import Binder
from rnnstream.models.recording import Frames
from rnnstream.models.state import StateLayout


class Call(NamedTuple):
    """The arguments of `run`, with each row's live steps moved to its front."""

    where: Arrangement
    inputs: list[Array]  # (time, row, feature)
    given: dict[str, Any]
    steps: dict[int, int]  # by clock
    lengths: dict[int, Array]  # of each row, by clock
    order: Array | None  # under a mask: where each (time, row) came from
    resets: Array | None
    is_ragged: bool  # if not, every row has all the steps


class OddLengthError(ValueError):
    """The graph does not hold at this length."""


def read_call(
    binder: Binder, x: Any, max_ts_length: Any, mask: Any, layout: str | None, default_layout: str, resets: Any = None
) -> Call:
    where, arrays, given = binder.arrange(x, layout, default_layout)
    names = [frame.port.name for frame in binder.inputs]
    limits = by_name("max_ts_length", max_ts_length, names) if isinstance(max_ts_length, Mapping) else None
    inputs, steps, lengths, order = [], dict[int, int](), dict[int, Array](), None
    for frame, array, limit in zip(binder.inputs, arrays, limits or [max_ts_length] * len(names), strict=True):
        clock = (frame.port.length or T).clock
        inputs.append(where.view(frame, array, where.steps if mask is not None else steps.get(clock)))
        steps[clock] = len(inputs[-1])
        own = (
            np.full(where.rows, steps[clock], np.intp) if limit is None else as_lengths(limit, steps[clock], where.rows)
        )
        if lengths.setdefault(clock, own) is not own and not np.array_equal(lengths[clock], own):
            raise ValueError(f"max_ts_length for {frame.port.name!r} differs from that of an input that it goes with.")
    if mask is not None:
        kept = where.mask(mask).view(bool)
        lengths = {clock: (kept & (np.arange(where.steps)[:, None] < own)).sum(0) for clock, own in lengths.items()}
        order = np.argsort(~kept, axis=0, kind="stable")
        inputs = [np.take_along_axis(frames, order[..., None], 0) for frames in inputs]
    if resets is not None and mask is not None:
        raise ValueError("This model takes resets or a mask, but not both. Leave the masked steps out.")
    resets = None if resets is None else where.mask(resets, "resets")
    return Call(where, inputs, given, steps, lengths, order, resets, mask is not None or max_ts_length is not None)


def _check_conditions(program: Program, call: Call) -> None:
    for condition in program.conditions:
        clock = condition.length.clock
        if call.is_ragged or not condition.holds(call.steps.get(clock, 0)):
            lengths = call.lengths.get(clock, np.zeros(0, int))
            if len(odd := lengths[(lengths > 0) & ~condition.holds(lengths)]):
                least = condition.length.holds_from()
                need = (
                    "its input to divide evenly" if condition.exact else f"at least {least} steps" if least else "fewer"
                )
                raise OddLengthError(f"The model cannot run on {odd[0]} steps: {condition.name} needs {need}.")


def buffer(timing: Timing, port: Port, frames: int, lines: Array) -> Array:
    """Zeros as the engine's (frame, row, feature)."""
    return np.zeros((len(lines), frames, timing.slots[port.value] * port.size), lines.dtype).swapaxes(0, 1)


def _positions(port: Port, frames: Array) -> Array:
    """As (position, row, feature). It is a view of a `buffer`."""
    steps, rows, size = frames.shape
    return frames.swapaxes(0, 1).reshape(rows, steps * size // port.size, port.size).swapaxes(0, 1)


class Countdowns(NamedTuple):
    """The steps that are left of each length, and where a line holds them."""

    columns: Array
    counts: Array

    @classmethod
    def of(cls, program: Program, lengths: Mapping[int, Any] | None) -> Countdowns:
        countdowns = program.timing.countdowns
        counts = [Counter.state_for(ENDLESS if lengths is None else n(lengths[n.clock])) for n in countdowns.values()]
        return cls(program.countdown_columns, np.concatenate(counts, -1) if counts else np.zeros(0))

    def put(self, lines: Array) -> None:
        lines[:, self.columns] = self.counts


class Extent(NamedTuple):
    """What follows from a call's lengths alone."""

    frames: int
    ragged: Array | None  # those of each row
    at_start: Countdowns
    at_end: Countdowns


def _extent(program: Program, call: Call) -> Extent:
    """Calls tend to repeat their length, and this takes as long as a short sequence, so the last is kept."""
    steps, extent = program.shared.get(Extent, (None, None))
    if call.is_ragged or steps != call.steps:
        _check_conditions(program, call)
        needs, ragged = program.timing.frames, None
        frames = max(0, *(needed(call.steps[needed.clock]) for needed in needs)) * any(call.steps.values())
        if call.is_ragged:
            ragged = np.max([needed(call.lengths[needed.clock]) for needed in needs], axis=0, initial=0)
            ragged = (ragged * np.any(list(call.lengths.values()), axis=0)).astype(np.intp)
        at_start = Countdowns.of(program, call.lengths if call.is_ragged else call.steps)
        extent = Extent(frames, ragged, at_start, extent.at_end if extent else Countdowns.of(program, None))
        if not call.is_ragged and call.where.rows:
            program.shared[Extent] = call.steps, extent
    return extent  # type: ignore[no-any-return]


def has_ended(program: Program, call: Call) -> Array:
    """A row that was padded has, so only the source's own state goes on."""
    remainders = sum(length % program.timing.hop for length in call.lengths.values())
    return np.asarray(remainders + (program.latency != 0), bool)


def run(
    program: Program,
    binder: Binder,
    states: StateLayout,
    call: Call,
    lines: Array,
    threads: int,
    execute: Callable[[list[Array], Array, Frames], list[Array]] | None = None,
) -> dict[str, Array]:
    """Return the outputs, and update `lines`."""
    (frames, ragged, at_start, at_end), timing, sequences = _extent(program, call), program.timing, []
    if program.latency != 0 and np.count_nonzero((lines != states.initial) & states.derived):
        raise ValueError("This state is from the middle of a stream, and run() on this model starts a sequence.")
    for port, x in zip(timing.graph.inputs, call.inputs, strict=True):
        lengths = call.lengths[(port.length or T).clock]
        if timing.hop == 1 and frames <= len(x) and (ragged is None or (ragged <= lengths).all()):
            sequences.append(x)
            continue
        sequences.append(buffer(timing, port, frames, lines))
        positions = _positions(port, sequences[-1])[: len(x)]
        live = (np.arange(len(positions))[:, None] < lengths)[..., None] if call.is_ragged else True
        np.copyto(positions, x[: len(positions)], where=live)
    resets = None if call.resets is None else states.frames_with_resets(call.resets, frames)
    at_start.put(lines)
    limits = Frames(frames, ragged, None, resets, states.initial, threads)
    outputs = execute(sequences, lines, limits) if execute else binder.plan.run(sequences, [], lines, *limits)
    if program.latency != 0:
        np.copyto(lines, states.initial, where=states.derived)
    else:
        at_end.put(lines)
        np.copyto(lines, states.initial, where=has_ended(program, call)[:, None] & states.derived)
    return {frame.port.name: output(program, frame, y, call) for frame, y in zip(binder.outputs, outputs, strict=True)}


def output(program: Program, frame: Any, frames: Array, call: Call) -> Array:
    """From the engine's frames to the caller's array."""
    port = frame.port
    if port.length is None:
        return call.where.restore(frame, frames)
    count = max(port.length(call.steps[port.length.clock]), 0)
    y = _positions(port, frames)[program.timing.delays[port.name] :][:count]
    if len(y) < count:
        y = np.zeros((count, *y.shape[1:]), y.dtype)
    if call.is_ragged or port.flipped:
        lengths, time = port.length(call.lengths[port.length.clock]), np.arange(len(y))[:, None]
        y[time >= lengths] = 0
        if port.flipped:
            y = np.take_along_axis(y, np.where(time < lengths, lengths - 1 - time, time)[..., None], 0)
    return call.where.restore(frame, with_gaps(port, y, call))


def unpadded(port: Port, frames: Array, call: Call) -> Array:
    """An input's gradient, from the engine's frames to (time, row, feature)."""
    clock, positions = (port.length or T).clock, _positions(port, frames)
    d = np.zeros((call.steps[clock], *positions.shape[1:]), frames.dtype)
    count = min(len(d), len(positions))
    np.copyto(d[:count], positions[:count], where=(np.arange(count)[:, None] < call.lengths[clock])[..., None])
    return with_gaps(port, d, call)


def with_gaps(port: Port, y: Array, call: Call) -> Array:
    """Under a mask, an output for each frame goes back to its frame. Any other is that of the live frames."""
    if call.order is None or port.flipped or not port.length or (port.length.values, port.length.growth) != ((0,), 1):
        return y
    spread = np.zeros((len(call.order), *y.shape[1:]), y.dtype)
    np.put_along_axis(spread, call.order[: len(y), :, None], y, 0)
    return spread


def _run_without_input(timing: Timing, plan: Plan, frames: int, lines: Array, threads: int = 1) -> list[Array]:
    outputs = plan.run(
        [buffer(timing, port, frames, lines) for port in timing.graph.inputs], [], lines, frames, threads=threads
    )
    return [_positions(port, y) for port, y in zip(timing.graph.outputs, outputs, strict=True)]


def run_lead(timing: Timing, plan: Plan, lines: Array) -> None:
    """Compute what follows from the padding before the first step."""
    _run_without_input(timing, plan, timing.lead, lines)


def flush(program: Program, binder: Binder, lines: Array, batched: bool, threads: int) -> Any:
    """A stream has taken whole frames, so what is left of each length is that length at T = 0."""
    timing, results = program.timing, {}
    Countdowns.of(program, {length.clock: 0 for length in timing.countdowns.values()}).put(lines)
    frames = max(0, *(needed(0) for needed in timing.frames))
    for port, y in zip(
        timing.graph.outputs, _run_without_input(timing, binder.plan, frames, lines, threads), strict=True
    ):
        y = y[: port.length(0) + timing.delays[port.name]] if port.length else y
        results[port.name] = y.reshape(len(y), *[len(lines)] * batched, *port.shape)
    return results if len(results) > 1 else results.popitem()[1]
