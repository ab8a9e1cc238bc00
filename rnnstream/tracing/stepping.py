"""A program's own loop over the steps of its sequences. Along time its body is traced once, and becomes state."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rnnstream.common.limits import MOST_NODES, check_limit
from rnnstream.tracing import along_time, layout
from rnnstream.tracing.cell_patterns import Matcher, NoMatchError
from rnnstream.tracing.indexing import stack, take
from rnnstream.tracing.recurrences import recur
from rnnstream.tracing.sizes import Dim, Size
from rnnstream.tracing.tensor import Place, Tensor
from rnnstream.tracing.tracer import Link, Loop, active, values_in

# From the state and one step of each sequence, the next state and one step of each result.
Body = Callable[[list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]


def scan(
    body: Body, initial: Sequence[Any], sequences: Sequence[Any], steps: Dim, reverse: bool = False
) -> tuple[list[Any], list[Any]]:
    """Return the final state and the results. Steps are on the first axis, and results stay with their steps."""
    if isinstance(steps, Size):
        if steps.batch:
            active().cross_batch("loops over the rows of the batch")
        return _along_time(body, initial, sequences, steps, reverse)
    check_limit("The number of steps in a loop that is unrolled", steps, MOST_NODES)
    if steps < 1:
        raise ValueError("its loop has no steps")
    if steps > 1 and len(sequences) == 1 and (found := _as_one_cell(body, initial, sequences[0], reverse)):
        return found
    state, results, way = list(initial), [], -1 if reverse else 1
    for step in range(steps)[::way]:
        following, outputs = body(state, [take(sequence, step, 0) for sequence in sequences])
        state = list(following)
        results.append(outputs)
    return state, [stack(column[::way]) for column in zip(*results, strict=True)]


def _as_one_cell(
    body: Body, initial: Sequence[Any], sequence: Any, reverse: bool
) -> tuple[list[Any], list[Any]] | None:
    """If the body is exactly one cell on (rows, features), that runs along the axis on the cell's kernel."""
    tracer, first = active(), len(active().ops)
    operands = [layout.as_tensor(layout.as_operand(x)) for x in (take(sequence, 0, 0), *initial)]
    if not initial or any(x.ndim != 2 or len(x.addresses) != 1 or x.time for x in operands):
        return None
    frame, *old = (x.holding(tracer.new_value(x.addresses.size)[None]) for x in operands)
    new, results = ([layout.as_tensor(x).addresses.tobytes() for x in xs] for xs in body(list(old), [frame]))
    matcher = Matcher(tracer, tracer.ops[first:])
    for spelled in filter(None, map(matcher.cell_at, tracer.ops[first:])):
        parts = [part.tobytes() for part in spelled.new]
        if sorted(parts) != sorted(new) or not set(results) <= set(parts[-1:]):
            continue
        order = [new.index(part) for part in parts]
        if all(
            own is None or np.array_equal(own, old[k].addresses[0]) for own, k in zip(spelled.old, order, strict=True)
        ):
            with suppress(NoMatchError):
                x, cell = spelled.cell(old[order[-1]].addresses[0])
                if np.array_equal(x, frame.addresses[0]):
                    y, final = recur(cell, sequence, [initial[k] for k in order], backwards=reverse)
                    return [final[order.index(k)] for k in range(len(order))], [y] * len(results)
    return None


def one_step_of(sequence: Any, steps: Size) -> Tensor:
    """Inside the body, where time has no axis."""
    with active().inside_loop(False):
        x = layout.as_tensor(sequence)
        x = along_time.on_own_axis(x) if x.has_time_at(0) else x
        x = layout.aligned([x, Tensor(np.zeros((1,) * x.ndim, np.int64), places=(Place(0, steps),))])[0]
    return layout.squeeze(x.without(x.time), 0).changed(flipped=x.flipped)  # type: ignore[no-any-return]


def _along_time(
    body: Body, initial: Sequence[Any], sequences: Sequence[Any], steps: Size, reverse: bool
) -> tuple[list[Any], list[Any]]:
    tracer, starts = active(), [layout.as_tensor(layout.as_operand(part)) for part in initial]
    if steps.length(1) < 1:
        tracer.assume(steps.length - 1)  # the last state of no steps would be the first
    frames = [one_step_of(sequence, steps) for sequence in sequences]
    directions = {frame.flipped for frame in frames if tracer.is_timed(frame.addresses)} or {False}
    if len(directions) > 1 or any(tracer.is_timed(start.addresses) for start in starts):
        tracer.no_rule("loops over sequences that do not run alike")
    (flipped,) = directions
    old = [x.holding(tracer.new_value(x.addresses.size, True).reshape(x.addresses.shape)) for x in starts]
    start = len(tracer.ops)
    with tracer.inside_loop():
        following, outputs = body(list(old), [frame.changed(flipped=False) for frame in frames])
    new, results = ([layout.as_tensor(layout.as_operand(part)) for part in parts] for parts in (following, outputs))
    if any(x.time for x in new + results) or [x.shape for x in new] != [x.shape for x in old]:
        tracer.no_rule("has a loop whose state changes its shape")

    def over_time(x: Tensor) -> Tensor:
        wider: Tensor = layout.expand_dims(x, 0)
        return wider.changed(places=(Place(0, steps), *wider.places), flipped=flipped)

    finals = [layout.squeeze(along_time.fold(over_time(x), "last", reverse), 0) for x in new]
    read = set().union(*(op.sources for op in tracer.ops[start:]), *(values_in(x.addresses) for x in new + results))
    # What the body never reads is only a result.
    if kept := [k for k, x in enumerate(old) if values_in(x.addresses) & read]:
        before, after, first, last = (
            np.concatenate([xs[k].addresses.ravel() for k in kept]) for xs in (old, new, starts, finals)
        )
        tracer.loops.append(Loop(before, after, first, True, steps.length, reverse != flipped))
        tracer.links.append(Link(first, last, None))
    return finals, list(map(over_time, results))
