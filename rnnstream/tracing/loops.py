"""Closes a program's loops. A cell whose state nothing else touches takes it over, and so runs on whole chunks."""

from typing import NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.stateless import Scan
from rnnstream.graph.temporal import Recall, Recur, Remember
from rnnstream.tracing.cell_patterns import Matcher, NoMatchError
from rnnstream.tracing.recurrences import ending_in
from rnnstream.tracing.simplify import needed
from rnnstream.tracing.tracer import FIRST, SECOND, VALUE_SHIFT, Finder, Loop, Op, Tracer, addresses_of


def _positions(finder: Finder, wanted: Array) -> Array:
    """They must all be there, and be distinct."""
    positions, found = finder.search(wanted)
    if not found.all() or len(np.unique(wanted)) < len(wanted):
        raise NoMatchError
    return positions


class Claim(NamedTuple):
    cell: Op
    elements: Array  # of the loop's state, in the cell's order


def close_loop(
    tracer: Tracer, loop: Loop, ops: list[Op], results: list[Array], roots: set[Op], aliases: dict[int, Array]
) -> list[Op]:
    """Return the ops that `results`, `roots` and this loop need.

    `roots` gains the ops that keep its state, and `aliases` the addresses that stand for the elements of its old state.
    """
    old, new, matcher = Finder(loop.old), Finder(loop.new), Matcher(tracer, ops)
    claims, taken = {}, np.zeros(len(loop.old), bool)
    for op in ops:
        if not new.values.isdisjoint(op.outputs):
            try:
                claim = _claim(matcher, loop, op, old, new)
            except NoMatchError:
                continue
            if not taken[claim.elements].any():
                claims[op], taken[claim.elements] = claim, True
    while True:
        free = np.ones(len(loop.old), bool)
        for claim in claims.values():
            free[claim.elements] = False
        cells = {claim.cell for claim in claims.values()}
        kept = needed(
            [claims[op].cell if op in claims else op for op in ops], [*results, loop.new[free]], roots | cells
        )
        is_read = np.zeros(len(loop.old), bool)
        reads = [a for op in kept if op.sources & old.values for a in op.operands[: 1 if op in cells else None]]
        for addresses in (*results, loop.new[free], *reads):
            positions, found = old.search(addresses.reshape(-1))
            is_read[positions[found]] = True
        shared = [op for op, claim in claims.items() if is_read[claim.elements].any()]
        if not shared:
            break
        claims = {op: claim for op, claim in claims.items() if op not in shared}
    elements = _history_order(old, loop.new, np.flatnonzero(free))
    roots |= cells
    if not len(elements):
        return kept
    memory, size = tracer.new_value(len(elements), timed=True), len(elements)
    recall = Recall(size=size, initial=FIRST, length=loop.length, reverse=loop.reverse, name="its state")
    remember = Remember(memory=FIRST, update=SECOND, length=loop.length, reverse=loop.reverse, name="its state")
    readers = [index for index, op in enumerate(kept) if op.sources & old.values and op not in cells]
    start = min(readers, default=len(kept)) if loop.has_own_start else 0
    kept.insert(start, Op(recall, [loop.initial[elements][None]], (len(tracer.sizes) - 1,)))
    homes = np.full(len(loop.old), -1)
    homes[elements] = memory
    for value in old.values:
        aliases[value] = homes[old.search(addresses_of(value, tracer.sizes[value]))[0]]
    roots.add(closer := Op(remember, [memory[None], loop.new[elements][None]], ()))
    return [*kept, closer]


def _claim(matcher: Matcher, loop: Loop, op: Op, old: Finder, new: Finder) -> Claim:
    node = op.node
    if isinstance(node, Scan) and node.count == 1 and node.live is None:
        elements, x, cell = _positions(old, op.operands[1].reshape(-1)), op.operands[0], node.cell
        y, states = (addresses_of(value, matcher.tracer.sizes[value]).reshape(len(x), -1) for value in op.outputs)
        if not np.array_equal(loop.new[elements], ending_in(states, y).reshape(-1)):
            raise NoMatchError
    elif spelled := matcher.cell_at(op):
        parts = [_positions(new, part) for part in spelled.new]
        if any(k is not None and not np.array_equal(k, loop.old[at]) for k, at in zip(spelled.old, parts, strict=True)):
            raise NoMatchError
        elements, (inputs, cell) = np.concatenate(parts), spelled.cell(loop.old[parts[-1]])
        x = inputs[None]
    else:
        raise NoMatchError
    recur = Recur(cell=cell, x=FIRST, initial=SECOND, has_states=len(op.outputs) > 1, name=node.name)
    recur.length, recur.reverse = loop.length, loop.reverse
    return Claim(Op(recur, [x, loop.initial[elements][None]], op.outputs), elements)


def _history_order(old: Finder, new: Array, elements: Array) -> Array:
    """Order state by age, then by where it was computed, so that shifting a cache is a few long copies."""
    origin, is_shifted = old.search(new)
    age, origin = is_shifted.astype(np.int64), np.where(is_shifted, origin, np.arange(len(new)))
    for _ in range(12 * bool(len(elements))):
        age, origin = age + age[origin], origin[origin]
    source = new[origin][elements]
    return elements[np.lexsort((source, -age[elements], source >> VALUE_SHIFT))]
