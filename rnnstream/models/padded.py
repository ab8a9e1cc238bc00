"""Whole sequences through a model with a hop or a latency. The input is padded to whole frames, and the output cut."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array, as_lengths, by_name
from rnnstream.engine.plan import Plan
from rnnstream.graph.frame import Port
from rnnstream.graph.lengths import T
from rnnstream.graph.program import Program
from rnnstream.graph.state import StateMap
from rnnstream.graph.temporal import Counter
from rnnstream.graph.timing import ENDLESS, Timing
from rnnstream.models.arrangement import Arrangement
from rnnstream.models.binder import Binder


class Call(NamedTuple):
    """The arguments of `run`, with each row's live steps moved to its front."""

    where: Arrangement
    inputs: list[Array]  # (time, row, feature)
    given: dict[str, Any]
    steps: dict[int, int]  # by clock
    lengths: dict[int, Array]  # of each row, by clock
    order: Array | None  # under a mask: where each (time, row) came from


def read_call(binder: Binder, x: Any, max_ts_length: Any, mask: Any, layout: str | None, default_layout: str) -> Call:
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
        if not np.array_equal(lengths.setdefault(clock, own), own):
            raise ValueError(f"max_ts_length for {frame.port.name!r} differs from that of an input that it goes with.")
    if mask is not None:
        kept = where.mask(mask).view(bool)
        lengths = {clock: (kept & (np.arange(where.steps)[:, None] < own)).sum(0) for clock, own in lengths.items()}
        order = np.argsort(~kept, axis=0, kind="stable")
        inputs = [np.take_along_axis(frames, order[..., None], 0) for frames in inputs]
    return Call(where, inputs, given, steps, lengths, order)


def unmet_condition(program: Program, call: Call) -> str | None:
    for condition in program.conditions:
        lengths = call.lengths.get(condition.length.clock, np.zeros(0, int))
        if len(odd := lengths[(lengths > 0) & ~condition.holds(lengths)]):
            least = condition.length.holds_from()
            need = "its input to divide evenly" if condition.exact else f"at least {least} steps" if least else "fewer"
            return f"The model cannot run on {odd[0]} steps: {condition.name} needs {need}."
    return None


def _buffer(timing: Timing, port: Port, frames: int, lines: Array, make: Any) -> tuple[Array, Array]:
    """The same memory as (position, row, feature), and as the engine's (frame, row, feature)."""
    slots = timing.slots[port.value]
    memory = make((len(lines), frames, slots * port.size), lines.dtype)
    return memory.reshape(len(lines), frames * slots, port.size).swapaxes(0, 1), memory.swapaxes(0, 1)


def _set_countdowns(timing: Timing, state: StateMap, lines: Array, lengths: Mapping[int, Array] | None) -> None:
    for name, length in timing.countdowns.items():
        count = np.array(ENDLESS) if lengths is None else length(lengths[length.clock])
        lines[:, state.in_line(name)] = Counter.state_for(count)


def run(program: Program, binder: Binder, call: Call, lines: Array, threads: int) -> Any:
    """Return the outputs, and update `lines`."""
    timing, sequences = program.timing, []
    frames = max(0, *(needed(call.steps[needed.clock]) for needed in timing.frames))
    own_frames = np.max([needed(call.lengths[needed.clock]) for needed in timing.frames], axis=0, initial=0)
    own_frames *= np.any(list(call.lengths.values()), axis=0)
    for port, x in zip(timing.graph.inputs, call.inputs, strict=True):
        lengths = call.lengths[(port.length or T).clock]
        if timing.hop == 1 and (own_frames <= lengths).all() and frames <= len(x):
            sequences.append(x)
            continue
        positions, buffer = _buffer(timing, port, frames, lines, np.zeros)
        count = min(len(x), len(positions))
        live = True if (lengths == len(x)).all() else (np.arange(count)[:, None] < lengths)[..., None]
        np.copyto(positions[:count], x[:count], where=live)
        sequences.append(buffer)
    outputs = [
        _buffer(timing, port, frames, lines, np.empty) if port.length else _buffer(timing, port, 1, lines, np.zeros)
        for port in timing.graph.outputs
    ]
    _set_countdowns(timing, program.state, lines, call.lengths)
    ragged = None if (own_frames == frames).all() else own_frames.astype(np.intp)
    binder.plan.run(sequences + [buffer for _, buffer in outputs], lines, frames, ragged, None, threads)
    _set_countdowns(timing, program.state, lines, None)
    results = {
        frame.port.name: call.where.restore(frame, _cut(timing, frame.port, positions, call))
        for frame, (positions, _) in zip(binder.outputs, outputs, strict=True)
    }
    return results if len(results) > 1 else results.popitem()[1]


def _cut(timing: Timing, port: Port, y: Array, call: Call) -> Array:
    if port.length is None:
        return y
    y = y[timing.delays[port.name] :][: max(port.length(call.steps[port.length.clock]), 0)]
    lengths, time = port.length(call.lengths[port.length.clock]), np.arange(len(y))[:, None]
    if (lengths < len(y)).any():
        y[time >= lengths] = 0
    if port.flipped:
        return np.take_along_axis(y, np.where(time < lengths, lengths - 1 - time, time)[..., None], 0)
    return with_gaps(port, y, call)


def with_gaps(port: Port, y: Array, call: Call) -> Array:
    """Under a mask, an output for each frame goes back to its frame. Any other is that of the live frames."""
    if call.order is None or port.flipped or not port.length or (port.length.values, port.length.growth) != ((0,), 1):
        return y
    spread = np.zeros((len(call.order), *y.shape[1:]), y.dtype)
    np.put_along_axis(spread, call.order[: len(y), :, None], y, 0)
    return spread


def _run_without_input(timing: Timing, plan: Plan, frames: int, lines: Array, threads: int = 1) -> list[Array]:
    inputs = [_buffer(timing, port, frames, lines, np.zeros) for port in timing.graph.inputs]
    outputs = [_buffer(timing, port, frames, lines, np.zeros) for port in timing.graph.outputs]
    plan.run([buffer for _, buffer in inputs + outputs], lines, frames, None, None, threads)
    return [positions for positions, _ in outputs]


def run_lead(timing: Timing, plan: Plan, lines: Array) -> None:
    """Compute what follows from the padding before the first step."""
    _run_without_input(timing, plan, timing.lead, lines)


def flush(program: Program, binder: Binder, lines: Array, batched: bool, threads: int) -> Any:
    """A stream has taken whole frames, so what is left of each length is that length at T = 0."""
    timing, results = program.timing, {}
    _set_countdowns(timing, program.state, lines, {c.clock: np.zeros(1, int) for c in timing.countdowns.values()})
    frames = max(0, *(needed(0) for needed in timing.frames))
    for port, y in zip(
        timing.graph.outputs, _run_without_input(timing, binder.plan, frames, lines, threads), strict=True
    ):
        y = y[: port.length(0) + timing.delays[port.name]] if port.length else y
        results[port.name] = y.reshape(len(y), *[len(lines)] * batched, *port.shape)
    return results if len(results) > 1 else results.popitem()[1]
