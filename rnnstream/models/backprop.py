"""`vjp`: a caller's arrays to a recording, and its gradients back to the caller's shapes."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array, Shape, as_exact, as_lengths, by_name
from rnnstream.graph.frame import Port
from rnnstream.graph.weights import Weight, accumulate
from rnnstream.models import padded
from rnnstream.models.arrangement import Arrangement
from rnnstream.models.binder import Binder
from rnnstream.models.recording import Frames, by_weight, record, unwind
from rnnstream.models.state import State, as_rows

if TYPE_CHECKING:
    from rnnstream.models.model import Model


class Gradients(NamedTuple):
    x: Any  # shaped like x, and so a dict for several inputs; None for tokens, or if it was not asked for
    state: State
    weights: dict[str, Array]


def numbered(shape: Shape) -> Array:
    """Code that only moves elements, and fills gaps with zeros, shows on these where each one goes."""
    return np.arange(1.0, math.prod(shape) + 1).reshape(shape)


def moved_back(d: Array, moved: Array, shape: Shape) -> Array:
    """The gradient before such code, from `d` after it. `moved` is what it made of `numbered(shape)`."""
    totals = np.bincount(np.broadcast_to(moved, d.shape).astype(np.intp).ravel(), d.ravel(), math.prod(shape) + 1)
    return totals[1:].astype(d.dtype).reshape(shape)


def read_dy(dy: Any, shapes: Mapping[str, Shape], dtype: np.dtype[Any]) -> list[Array]:
    """An output that is None, or left out, has zeros."""
    names = list(shapes)
    if type(dy) is np.ndarray and len(names) == 1:
        return [as_exact("dy", dy, dtype, shapes[names[0]])]
    if dy is None or isinstance(dy, Mapping):
        dy = dict.fromkeys(names) | dict(dy or {})
    return [
        np.zeros(shapes[name], dtype)
        if d is None
        else as_exact(f"dy[{name!r}]" if names[1:] else "dy", d, dtype, shapes[name])
        for name, d in zip(names, by_name("dy", dy, names), strict=True)
    ]


def given_gradient(port: Port, d: Array, shape: Shape, batch: int | None) -> Array:
    return moved_back(d.reshape(len(d), -1), as_rows(port, numbered(shape), batch), shape)


def one_or_all(arrays: dict[str, Any]) -> Any:
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


class Pullback:
    """It holds the tape, and may be called any number of times."""

    def __init__(self, model: Model, binder: Binder, where: Arrangement, x: Any, state: Any) -> None:
        self._model, self._binder, self._where, self._weights = model, binder, where, model._weight_arrays
        arrays = x if isinstance(x, Mapping) else {binder.inputs[0].port.name: x}
        self._x_shapes = {name: np.shape(value) for name, value in arrays.items()}
        self._own_keys = tuple(state or ()) if model._program.has_learnt_start else ()
        self._shapes: dict[str, Shape] = {}  # of the outputs
        self._call: padded.Call | None = None

    def _run(self, inputs: list[Array], lines: Array, frames: Frames) -> list[Array]:
        self._frames = frames
        outputs, self._tape = record(self._model._program, self._weights, inputs, lines, frames)
        self._buffers = [y.shape for y in outputs]
        return outputs

    def __call__(self, dy: Any, dstate: Mapping[str, Any] | None = None, *, input_gradient: bool = True) -> Gradients:
        """Return the gradients of sum(dy * y) + sum(dstate * state). `dy` may be None for zeros.

        Training rarely needs the gradient of `x`; `input_gradient=False` saves its product.
        """
        model, where, call, binder = self._model, self._where, self._call, self._binder
        program, states = model._program, model._state_layout
        dys = zip(binder.outputs, read_dy(dy, self._shapes, model.dtype), self._buffers, strict=True)
        dlines = states.pack_gradient(dstate, where.batch)
        if call is None:
            buffers = [where.view(frame, d) for frame, d, _ in dys]
        else:
            dlines[padded.has_ended(program, call)[:, None] & states.derived] = 0
            buffers = [
                moved_back(d, padded.output(program, frame, numbered(shape), call), shape) for frame, d, shape in dys
            ]
        dxs, dlines, stopped, constants = unwind(
            program, self._weights, self._tape, buffers, dlines, self._frames, input_gradient
        )
        if program.has_learnt_start:
            dline = dlines.sum(0, keepdims=True) * ~states.marked(self._own_keys)
            self._through_initial_state(dline if stopped is None else dline + stopped.sum(0), constants)
        dx: dict[str, Any] = {}
        for frame, d in zip(binder.inputs, dxs, strict=False):
            d = padded.unpadded(frame.port, d, call) if call and d is not None else d
            dx[frame.port.name] = (
                None if d is None else where.restore(frame, d).reshape(self._x_shapes[frame.port.name])
            )
        for port, d in zip(program.graph.given, dxs[len(dx) :], strict=True):
            # The final state holds it too, and it came from x.
            at = program.state.in_line(port.name)
            total, dlines[:, at] = dlines[:, at] + (0 if d is None else d[0]), 0
            dx[port.name] = given_gradient(port, total, self._x_shapes[port.name], where.batch)
        dstate = states.unpack_gradient(dlines, where.batch is not None)
        return Gradients(
            one_or_all(dx) if input_gradient else None, dstate, by_weight(program, self._weights, constants)
        )

    def _through_initial_state(self, dline: Array, constants: dict[Weight, Array]) -> None:
        """It may be a weight, or what the weights make of the padding before the first step."""
        program, states = self._model._program, self._model._state_layout
        if program.timing.lead:
            frames, lines = Frames(program.timing.lead), states.before_lead.copy()
            zeros = [padded.buffer(program.timing, port, frames.steps, lines) for port in program.timing.graph.inputs]
            outputs, tape = record(program, self._weights, zeros, lines, frames)
            _, dline, _, more = unwind(
                program, self._weights, tape, list(map(np.zeros_like, outputs)), dline, frames, False
            )
            for constant, gradient in more.items():
                accumulate(constants, constant, gradient)
        arrays = states.unpack_gradient(dline, False)
        for name, constant in program.state.learnt.items():
            accumulate(constants, constant, arrays[name])


def vjp(
    model: Model, x: Any, state: Any, max_ts_length: Any, mask: Any, layout: str | None, threads: int, resets: Any
) -> tuple[Any, State, Callable[..., Gradients]]:
    program, states = model._program, model._state_layout
    if (binder := program.shared.get(model.dtype)) is None:
        binder = program.shared[model.dtype] = Binder(program.graph, model.dtype)
    if program.has_one_frame_for_each_step:
        where, arrays, given = binder.arrange(x, layout, model._layout)
        pullback, lines = Pullback(model, binder, where, x, state), states.pack(state, where.batch, given)
        lengths = None if max_ts_length is None else as_lengths(max_ts_length, where.steps, where.rows)
        # Copies, since the caller may reuse its buffers before the pullback runs.
        mask = None if mask is None else where.mask(mask).copy()
        resets = None if resets is None else states.frames_with_resets(where.mask(resets, "resets")).copy()
        inputs = [where.view(frame, array, where.steps) for frame, array in zip(binder.inputs, arrays, strict=True)]
        outputs = pullback._run(inputs, lines, Frames(where.steps, lengths, mask, resets, states.initial, threads))
        y = {frame.port.name: where.restore(frame, ys) for frame, ys in zip(binder.outputs, outputs, strict=True)}
    else:
        call = padded.read_call(binder, x, max_ts_length, mask, layout, model._layout, resets)
        where, lines = call.where, states.pack(state, call.where.batch, call.given)
        pullback = Pullback(model, binder, where, x, state)
        y, pullback._call = padded.run(program, binder, states, call, lines, threads, pullback._run), call
    pullback._shapes = {name: array.shape for name, array in y.items()}
    return one_or_all(y), states.unpack(lines, where.batch is not None), pullback
