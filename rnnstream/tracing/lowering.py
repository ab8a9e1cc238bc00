"""From a finished trace to a graph: its ports, and who keeps each element of state."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.demand import rates_of
from rnnstream.graph.frame import Graph, Port, StateArray
from rnnstream.graph.lengths import NoRuleError
from rnnstream.graph.node import Part, Seeded
from rnnstream.graph.temporal import Fold, Recur
from rnnstream.graph.weights import Weight, part_of
from rnnstream.tracing.builder import Builder
from rnnstream.tracing.loops import close_loop
from rnnstream.tracing.simplify import Idioms, fuse_into_products, needed
from rnnstream.tracing.tracer import OFFSET, VALUE_SHIFT, BatchError, Loop, Op, Tracer, values_in


class Memory(NamedTuple):
    """An array of state that a source takes as an input, and returns changed."""

    old: Array
    new: Array
    initial: Array | None = None


def lower(
    tracer: Tracer,
    inputs: list[tuple[Port, Array]],
    outputs: list[tuple[Port, Array]],
    memories: Mapping[str, Memory],
    along_time: bool,
) -> Graph:
    """Each port comes with its frame's addresses. Unless the trace went `along_time`, it was of one frame."""
    frames, loops, roots = [frame for _, frame in outputs], list(tracer.loops), set[Op]()
    if along_time:
        roots = _keepers(tracer, memories)
    elif memories:
        old = np.concatenate([memory.old.reshape(-1) for memory in memories.values()])
        loops.append(Loop(old, np.concatenate([memory.new.reshape(-1) for memory in memories.values()]), old))
    ops, aliases = list(map(Idioms(tracer).rewritten, tracer.ops)), dict[int, Array]()
    while loops:
        loop = loops.pop()
        later = [part for other in loops for part in (other.new, other.initial)]
        ops = close_loop(tracer, loop, ops, [*frames, *later, *[loop.initial] * loop.has_own_start], roots, aliases)
    ops = needed(ops, frames, roots)
    builder, names = Builder(tracer, aliases), {min(values_in(memory.old)): name for name, memory in memories.items()}
    graph = builder.graph
    graph.state = {name: StateArray(memory.old.shape, memory.initial) for name, memory in memories.items()}
    ops = fuse_into_products(tracer, [_with_state(tracer, graph, names, op) for op in ops], frames)
    read = set().union(*(op.sources for op in ops), *map(values_in, frames))
    if numbered := read & tracer.row_numbers.keys():
        raise BatchError(f"{tracer.row_numbers[min(numbered)][1]} numbers or sorts the rows of the batch")
    if stray := [name for value, name in names.items() if value in read and value not in aliases]:
        raise NoRuleError(f"it reads its state {stray[0]!r} other than to continue from it")
    for port, frame in inputs:
        length = port.length and tracer.canonical(port.length)
        view = graph.add_value(frame.size) if length else graph.add_given(port)
        builder.values[min(values_in(frame))] = view.value
        graph.inputs += [port._replace(value=view.value, length=length)] * bool(length)
    # A stream of whole sequences can give their running ends too.
    carry = tracer.carries or any(port.length for port, _ in outputs)
    for op in ops:
        if isinstance(op.node, Recur):
            op.node = op.node.changed(has_states=op.outputs[-1] in read and len(op.outputs) > 1)
        builder.add(Op(op.node.changed(carry=carry), op.operands, op.outputs) if isinstance(op.node, Fold) else op)
    for port, frame in outputs:
        length = port.length and tracer.canonical(port.length)
        graph.outputs.append(port._replace(value=builder.whole_value(frame).value, length=length))
    if not along_time and any(isinstance(node, Fold) for node in graph.nodes):
        # A model that was called has kept its last frame.
        rates = rates_of(graph)
        graph.outputs = [port if port.value in rates else port._replace(length=None) for port in graph.outputs]
    graph.conditions += [
        replace(condition, length=tracer.canonical(condition.length)) for condition in tracer.conditions
    ]
    if missing := graph.state.keys() - {part.name for node in graph.nodes for part in getattr(node, "state", ())}:
        raise NoRuleError(f"nothing continues from its state {min(missing)!r}")
    return graph


def _keepers(tracer: Tracer, memories: Mapping[str, Memory]) -> set[Op]:
    """Along time, each element of state must be exactly what some node passes from step to step."""
    if not memories:
        return set()
    old = np.concatenate([np.empty(0, np.int64), *(link.old for link in tracer.links)])
    new = np.concatenate([np.empty(0, np.int64), *(link.new for link in tracer.links)])
    successors = dict(zip(old.tolist(), new.tolist(), strict=True))
    for name, memory in memories.items():
        if [successors.get(address) for address in memory.old.reshape(-1).tolist()] != memory.new.reshape(-1).tolist():
            raise NoRuleError(f"its state {name!r} is not the final state of what starts from it")
    values = {min(values_in(memory.old)) for memory in memories.values()}
    return {link.op for link in tracer.links if link.op and values & values_in(link.old)}


def _with_state(tracer: Tracer, graph: Graph, names: Mapping[int, str], op: Op) -> Op:
    """A node that starts from the model's state or from a constant keeps state that users see. Any other is seeded."""
    node = op.node
    if not isinstance(node, Seeded) or node.initial is None:
        return op
    index, parts = node.initial.value, list[Part]()
    initial = op.operands[index].reshape(-1)
    if values_in(initial) <= names.keys():
        for run in np.split(initial, np.flatnonzero(np.diff(initial >> VALUE_SHIFT)) + 1):
            name, elements = names[int(run[0]) >> VALUE_SHIFT], run & OFFSET
            is_whole = len(run) == tracer.sizes[int(run[0]) >> VALUE_SHIFT] and bool((np.diff(run) == 1).all())
            parts.append(Part(name, None if is_whole else elements))
    elif tracer.is_constant(initial):
        sizes = node.cell.state if isinstance(node, Recur) else {"state": len(initial)}
        numbers = tracer.constant_at(initial.reshape(-1, sum(sizes.values())))
        count = tracer.shared["own states"] = tracer.shared.get("own states", -1) + 1
        for name, edges in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            array = part_of(numbers, 1, *edges)
            graph.state[f"{count}.{name}"] = StateArray(
                array.shape, array if isinstance(array, Weight) or array.any() else None
            )
        for row in range(numbers.shape[0]):
            for name, size in sizes.items():
                parts.append(Part(f"{count}.{name}", np.arange(size) + row * size if numbers.shape[0] > 1 else None))
    else:
        return op
    operands = [*op.operands[:index], np.zeros((1, 1), np.int64), *op.operands[index + 1 :]]
    return Op(node.changed(initial=None, state=tuple(parts)), operands, op.outputs)
