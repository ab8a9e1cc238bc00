"""Sorts the runs of a copy by how the kernels can move them. A run is a source, a target and a length."""

from collections import Counter

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Graph
from rnnstream.graph.node import Node
from rnnstream.graph.stateless import Copy
from rnnstream.graph.temporal import Recall, Remember

# Shorter runs are faster as single elements, and so are narrower matrices.
SHORTEST_RUN, NARROWEST_TURN = 4, 8


def split(runs: Array, may_turn: bool) -> tuple[Array, Array, Array]:
    """The runs, singles and turns of the kernels' `Moves`."""
    is_long = runs[:, 2] >= SHORTEST_RUN
    short, lengths = runs[~is_long], runs[~is_long, 2]
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    singles = np.repeat(short[:, :2], lengths, axis=0) + within[:, None]
    turns = _turns(singles.astype(np.int64)) if may_turn and len(singles) >= NARROWEST_TURN**2 else None
    return (runs[is_long], singles, runs[:0]) if turns is None else (runs[is_long], singles[:0], turns)


def _evenly_spaced(pairs: Array) -> tuple[int, Array]:
    """How many of the first are, and their spacing."""
    steps = np.diff(pairs, axis=0, append=pairs[-1:])
    return 1 + int(np.argmax((steps != steps[0]).any(1))), steps[0]


def _turns(singles: Array) -> Array | None:
    """If they all transpose matrices of one shape."""
    rows, (source_stride, step) = _evenly_spaced(singles)
    columns, (other_step, target_stride) = _evenly_spaced(singles[::rows])
    if min(rows, columns) < NARROWEST_TURN or len(singles) % (rows * columns) or source_stride < 0:
        return None
    blocks = singles.reshape(-1, columns, rows, 2)
    if (step, other_step) != (1, 1) or (blocks - blocks[:, :1, :1] != _offsets(blocks[0])).any():
        return None
    return np.hstack([blocks[:, 0, 0], np.tile([source_stride, target_stride, rows, columns], (len(blocks), 1))])


def _offsets(block: Array) -> Array:
    columns, rows = np.indices(block.shape[:2])[..., None]
    return np.asarray(columns * (block[1, 0] - block[0, 0]) + rows * (block[0, 1] - block[0, 0]))


def shifts_in_place(graph: Graph) -> dict[Node, Remember]:
    """The copies that make a memory's successor, and can do so in the memory itself once all have read it.

    Such a cache moves only towards its start, so nothing is overwritten before it is read.
    """
    closers = {node.update.value: node for node in graph.nodes if isinstance(node, Remember) and not node.live}
    if not closers:
        return {}
    readers = Counter(view.value for node in graph.nodes for view in node.operands)
    readers.update(port.value for port in graph.outputs)
    memories, shifts = {node.out for node in graph.nodes if isinstance(node, Recall)}, dict[Node, Remember]()
    for node in graph.nodes:
        if isinstance(node, Copy) and node.out in closers and readers[node.out] == 1:
            own = [(view.value, runs) for view, runs in node.by_source() if view.value in memories]
            if [value for value, _ in own] == [closers[node.out].memory.value]:
                source, target, length = own[0][1].T
                if ((source == target) | ((source > target) & (length >= SHORTEST_RUN))).all():
                    shifts[node] = closers[node.out]
    return shifts
