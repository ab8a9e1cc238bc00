"""Cells and other models, called on traced tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.cells import Cell
from rnnstream.graph.frame import Graph
from rnnstream.graph.node import Node
from rnnstream.graph.stateless import Scan
from rnnstream.graph.temporal import Recur
from rnnstream.tracing import along_time, layout
from rnnstream.tracing.elementwise import apply, where
from rnnstream.tracing.indexing import arange, concatenate, is_whole_length, slice_along, take
from rnnstream.tracing.sizes import Dim
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import FIRST, SECOND, THIRD, Link, active


@dataclass(eq=False, kw_only=True)
class Call(Node):
    """Another model, which the graph includes."""

    op = "call"

    graph: Graph
    prefix: str  # of its weights
    state_prefix: str

    def check(self) -> list[int]:
        return [port.size for port in self.graph.outputs]


def live_steps(lengths: Any, steps: Dim) -> Any:
    """Which of (steps, rows) are within each row's length, or None if all are."""
    if lengths.ndim != 1:
        raise ValueError(f"its lengths have shape {lengths.shape}")
    if is_whole_length(lengths, steps):
        return None
    if isinstance(steps, int):
        # Looking each length up among the valid ones makes any other an error.
        lengths = take(np.arange(steps + 1), lengths, 0, wraps=False)
    return apply("less", layout.expand_dims(arange(0, steps), 1), lengths)


def ending_in(final: Array, y: Array) -> Array:
    """After one step the final y is the output, and one address for both shows who reads it."""
    return np.concatenate([final[:, : final.shape[1] - y.shape[1]], y], axis=1)


def recur(
    cell: Cell,
    x: Operand,
    initial: Sequence[Operand] | None = None,
    live: Operand | None = None,
    backwards: bool = False,
    repeat: bool = False,
) -> tuple[Any, list[Any]]:
    """Run a cell along the first axis of (steps, rows, inputs). Return its outputs and each part of its final state.

    The parts of `initial` are (rows, size), and `live` is (steps, rows). A step that is not live leaves the state as
    it is, and outputs zeros or, with `repeat`, the last output.
    """
    tracer, x = active(), layout.static_along(layout.as_tensor(x), [2], "takes as features")
    cell.check()
    if x.ndim != 3 or x.shape[2] != cell.inputs or not x.addresses.size:
        raise ValueError(f"its input has shape {x.shape}, where its weights take {cell.inputs} features")
    if x.batch and x.batch.axis == 0:
        tracer.cross_batch("carries its state from one row of the batch to the next")
        x = x.without(x.batch)
    x = along_time.on_own_axis(x) if x.has_time_at(0) else x
    start = np.zeros((1, cell.state_size)) if initial is None else concatenate(initial, -1)
    flags = np.ones((1, 1)) if live is None else live
    x, start, flags = layout.aligned([x, layout.expand_dims(start, 0), layout.expand_dims(flags, -1)], 2)
    steps, rows = np.broadcast_shapes(*(t.addresses.shape[:2] for t in (x, start, flags)))
    tracer.reserve(steps * rows * cell.w_x.shape[1])
    inputs = np.broadcast_to(x.addresses, (steps, rows, cell.inputs))
    operands = [np.broadcast_to(start.addresses[0], (rows, cell.state_size))]
    operands += [] if live is None else [np.broadcast_to(flags.addresses[..., 0], (steps, rows)).T]
    mask, has_y = None if live is None else THIRD, "y" in cell.state
    if x.has_time_at(0):
        if tracer.is_timed(operands[0]):
            tracer.no_rule("has an initial state for each step")
        node = Recur(cell=cell, x=FIRST, initial=SECOND, live=mask, repeat=repeat and has_y, has_states=True)
        node.length, node.reverse = x.length, backwards != x.flipped
        y, states = tracer.emit(
            node, [inputs[0], operands[0].reshape(1, -1), *operands[1:]], cell.outputs, cell.state_size
        )
        op, states = tracer.ops[-1], ending_in(states, y) if live is None and has_y else states
        ends = np.cumsum(list(cell.state.values()))[:-1]
        finals = [along_time.fold(x.holding(part[None]), "last", backwards) for part in np.split(states, ends, axis=1)]
        final = concatenate(finals, -1)
        tracer.links.append(Link(operands[0].reshape(-1), final.addresses.reshape(-1), op))
        outputs = x.holding(y[None])
    else:
        node_in_frame = Scan(cell=cell, x=FIRST, initial=SECOND, live=mask, rows=rows, count=steps, backwards=backwards)
        sequences = inputs.transpose(1, 0, 2).reshape(rows, -1)
        y, states = tracer.emit(node_in_frame, [sequences, *operands], steps * cell.outputs, cell.state_size)
        states = ending_in(states, y) if steps == 1 and live is None and has_y else states
        tracer.links.append(Link(operands[0].reshape(-1), states.reshape(-1), tracer.ops[-1]))
        outputs, final = x.holding(y.reshape(rows, steps, -1).transpose(1, 0, 2)), x.holding(states[None])
        if repeat and live is not None and has_y:
            outputs = _repeated(outputs, slice_along(start, 2, -cell.outputs), flags, backwards)
    final, starts = layout.squeeze(final, 0), np.cumsum([0, *cell.state.values()]).tolist()
    return outputs, [slice_along(final, 1, low, high) for low, high in pairwise(starts)]


def _repeated(y: Tensor, last: Tensor, live: Tensor, backwards: bool) -> Any:
    """With the last live output in the place of each zero one."""
    way, results = -1 if backwards else 1, []
    for step in range(len(y.addresses))[::way]:
        last = where(slice_along(live, 0, step, step + 1), slice_along(y, 0, step, step + 1), last)
        results.append(last)
    return concatenate(results[::way])
