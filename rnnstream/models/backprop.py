"""Runs single steps over whole sequences, and cells forward and back. Training and `ops` build on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine.cells import Cell
from rnnstream.engine.plan import plan_of_step
from rnnstream.engine.recurrences import Recur, Unwind
from rnnstream.engine.steps import Elementwise, Step
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.functions import Formula
from rnnstream.graph.node import View, whole
from rnnstream.graph.plan import PlanWriter
from rnnstream.graph.program import Program

# From this many steps on, packing a cell's matrices once beats reading them in place at each step.
FEWEST_STEPS_TO_PACK = 6


@dataclass
class Tape:
    """What passes between layers beside the frames: state going forward, or gradients going back."""

    state: dict[str, Array]
    weights: dict[str, Array] = field(default_factory=dict)
    unwanted: Array | None = None  # an input whose gradient nobody will read


Pullback: TypeAlias = Callable[[Tape, Array], Array]


@dataclass
class Frames:
    """Which frames of a call's (time, row, feature) arrays are live, and their order.

    Frames that are not live may hold anything on the way in, and are zero on the way out.
    """

    steps: int
    rows: int
    dtype: np.dtype[Any]
    lengths: Array | None = None
    mask: Array | None = None
    threads: int = 1
    reverse: bool = False

    @property
    def form(self) -> str:
        """How to hold a matrix that serves this call alone."""
        return "packed" if self.steps >= FEWEST_STEPS_TO_PACK else "plain"

    @property
    def ragged(self) -> bool:
        return self.lengths is not None or self.mask is not None

    @cached_property
    def live(self) -> Array:
        live = np.ones((self.steps, self.rows), bool) if self.mask is None else self.mask.astype(bool)
        return live if self.lengths is None else live & (np.arange(self.steps)[:, None] < self.lengths)

    @cached_property
    def positions(self) -> Array:
        """How many of its row's live frames come before each frame, in this direction."""
        way = -1 if self.reverse else 1
        return np.asarray(np.cumsum(self.live[::way], axis=0)[::way] - self.live)

    def turned(self) -> "Frames":
        return replace(self, reverse=not self.reverse)

    def collapsed(self) -> "Frames":
        return replace(self, steps=1, lengths=None, mask=None)

    def live_rows(self, array: Array) -> Array:
        """The live frames as the contiguous rows of a matrix."""
        rows = array[self.live] if self.ragged else array.reshape(self.steps * self.rows, array.shape[2])
        return rows if rows.strides[1] == rows.itemsize and rows.strides[0] > 0 else rows.copy()

    def spread(self, rows: Array) -> Array:
        """The inverse of `live_rows`."""
        if not self.ragged:
            return rows.reshape(self.steps, self.rows, rows.shape[1])
        array = np.zeros((self.steps, self.rows, rows.shape[1]), self.dtype)
        array[self.live] = rows
        return array

    def outer_sum(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """a.T @ b for two results of `live_rows`."""
        from rnnstream.engine.blas import outer_sum

        out = np.empty((a.shape[1], b.shape[1]), self.dtype) if out is None else out
        outer_sum(a, b, out, self.threads)
        return out

    def sweep(
        self, step: Step, inputs: list[Array], outputs: Sequence[int | Array], state: Array | None = None
    ) -> list[Array]:
        """Run a step whose values are `inputs`, then `outputs`: arrays to fill, or the widths of new ones."""
        results = [np.empty((self.steps, self.rows, o), self.dtype) if isinstance(o, int) else o for o in outputs]
        state = np.empty((self.rows, 0), self.dtype) if state is None else state
        sizes = [[array.shape[2] for array in arrays] for arrays in (inputs, results)]
        plan = plan_of_step(step, sizes[0], sizes[1], state.shape[1], self.reverse)
        plan.run(inputs + results, state, self.steps, self.lengths, self.mask, self.threads)
        return results

    def combine(self, operation: str, a: Array, b: Array) -> Array:
        width = a.shape[2]
        step = Elementwise(whole(0, width), whole(1, width), 2, Formula(operation).coded, self.dtype.itemsize)
        return self.sweep(step, [a, b], [width])[0]

    def apply(self, lower: Callable[[Graph, View], View], x: Array) -> Array:
        """Run the stateless nodes that `lower` adds to a graph."""
        graph = Graph()
        source = graph.add_value(x.shape[2])
        result = lower(graph, source)
        graph.inputs, graph.outputs = [Port("x", source.value, ())], [Port("y", result.value, ())]
        y, state = np.empty((self.steps, self.rows, result.width), self.dtype), np.empty((self.rows, 0), self.dtype)
        plan = PlanWriter(Program(graph).schedule(self.dtype.itemsize, False), {}, self.dtype.name).plan()
        plan.run([x, y], state, self.steps, self.lengths, self.mask, self.threads)
        return y


def as_is(array: Array | None) -> Array | None:
    return array


def advance(
    cell: Cell, frames: Frames, x: Array, state: Array, out: Array | None = None, gates: bool = False
) -> list[Array]:
    """Run a cell, updating `state` in place. Return its output, in `out` if given, and its gates if asked."""
    outputs = [cell.output_size if out is None else out, *[cell.gates_size] * gates]
    return frames.sweep(Recur(cell, 0, 1, 0, gates=2 if gates else None), [x], outputs, state)


class Recording(NamedTuple):
    y: Array
    tape: Array


def record(cell: Cell, frames: Frames, x: Array, state: Array) -> Recording:
    """Run a cell, updating `state` in place, and keep what `unwind` needs."""
    step = Recur(cell, 0, 1, 0, tape=2)
    return Recording(*frames.sweep(step, [x], [cell.output_size, cell.state_size + cell.tape_size], state))


def unwind(
    kind: str,
    cell: Cell,
    weights: Mapping[str, Any],
    frames: Frames,
    x: Array,
    tape: Array,
    dy: Array,
    dstate: Array,
    dgates: Array | None = None,
    wants_dx: bool = True,
) -> tuple[Array, dict[str, Array]]:
    """Return the gradients of `x` and of the cell's weights, and update `dstate` in place.

    `cell` is built with `backward=True`. `weights` only tells which optional ones it has.
    The gradient "w" is "w_x" on top of "w_h". Without `wants_dx`, that of `x` is left unfinished.
    """
    inputs = [tape, dy] if dgates is None else [tape, dy, dgates]
    step = Unwind(cell, 0, 1, None if dgates is None else 2, len(inputs), len(inputs) + 1, wants_dx)
    dp, dx = frames.turned().sweep(step, inputs, [cell.dp_size, cell.input_size], dstate)
    dp, last = frames.live_rows(dp), frames.live_rows(tape[..., : cell.state_size])
    units, y_last = cell.units, last[:, cell.state_size - cell.output_size :]
    gates, extra = dp[:, : cell.product_size], dp[:, cell.product_size :]
    dw = np.empty((cell.input_size + cell.output_size * (kind != "sru"), cell.product_size), frames.dtype)
    dw_x, dw_h = dw[: cell.input_size], dw[cell.input_size :]
    gradients = {"w": dw, "w_x": frames.outer_sum(frames.live_rows(x), gates, dw_x), "w_h": dw_h, "bias": gates.sum(0)}
    if kind == "sru":
        gradients["bias"] = gradients["bias"][units:]
    elif kind == "gru":
        d_candidate = extra if cell.reset_after else gates[:, 2 * units :]
        frames.outer_sum(y_last, gates[:, : 2 * units], dw_h[:, : 2 * units])
        frames.outer_sum(y_last if cell.reset_after else extra, d_candidate, dw_h[:, 2 * units :])
        if "candidate_bias" in weights:
            gradients["candidate_bias"] = d_candidate.sum(0)
    else:
        frames.outer_sum(y_last, gates, dw_h)
    if "peepholes" in weights:
        d_i, d_f, _, d_o = np.split(gates, 4, axis=1)
        pairs = [(d_i, last[:, :units]), (d_f, last[:, :units]), (d_o, extra[:, :units])]
        gradients["peepholes"] = np.concatenate([np.einsum("fu,fu->u", *pair) for pair in pairs])
    if "projection" in weights:
        gradients["projection"] = frames.outer_sum(extra[:, units : 2 * units], extra[:, 2 * units :])
    return dx, gradients
