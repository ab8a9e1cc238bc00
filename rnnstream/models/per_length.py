"""The fallback for what no rule covers along time: a graph for each length, whose one frame is a whole sequence."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from rnnstream.common.arrays import Array, Shape, as_count
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.lengths import T
from rnnstream.graph.stateless import Copy
from rnnstream.models import padded
from rnnstream.models.backprop import Gradients, given_gradient, moved_back, numbered, one_or_all, read_dy
from rnnstream.models.binder import Binder
from rnnstream.models.graph_model import GraphModel
from rnnstream.models.model import Model, Result
from rnnstream.models.state import State, as_rows

CACHE_BYTES = 2**28


class Source(Protocol):
    example_lengths: list[dict[str, int]]  # the first is one at which to show its outputs and weights

    def at_lengths(self, steps: Mapping[str, int]) -> tuple[Graph, Mapping[str, Array]]:
        """Trace it with these steps for each sequence."""


class PerLengthModel(Model):
    """`ports` has outputs only where a rule has found their axes. `weights` take the place of the source's own."""

    _is_traced = True

    def __init__(
        self, source: Source, ports: Graph, reason: str, precision: Any, layout: str, weights: Mapping[str, Array]
    ) -> None:
        super().__init__(precision, layout)
        self._source, self._ports = source, Graph(inputs=ports.inputs, outputs=ports.outputs, given=ports.given)
        self._reason, self._weights = reason, weights

    @cached_property
    def _cache(self) -> tuple[dict[tuple[int, ...], tuple[GraphModel, int]], threading.Lock]:
        """The models and their bytes, the least recently used first."""
        return {}, threading.Lock()

    def _model_for(self, steps: tuple[int, ...]) -> GraphModel:
        models, lock = self._cache
        with lock:
            entry = models.pop(steps, None)
        if entry is None:
            graph, weights = self._source.at_lengths(dict(zip(self.inputs, steps, strict=True)))
            model = GraphModel(graph, {**weights, **self._weights}, self._precision)
            entry = model, _bytes_of(model)
        with lock:
            models[steps] = entry
            while len(models) > 1 and sum(size for _, size in models.values()) > CACHE_BYTES:
                del models[next(iter(models))]
        return entry[0]

    def at_length(self, steps: int) -> Model:
        """The model whose frame is a whole sequence of `steps` steps. It can be saved."""
        model = self._model_for((as_count("steps", steps),) * len(self.inputs))
        return model.with_metadata(self.metadata) if self.metadata else model

    def with_example(self, example: GraphModel) -> Self:
        """Take a model that has already been traced at the source's example length."""
        self.__dict__["_example"] = example
        return self

    @cached_property
    def _example(self) -> Model:
        return self._model_for(tuple(self._source.example_lengths[0].values()))

    def _build_graph(self) -> Graph:
        return self._example._graph

    def _named_weights(self) -> dict[str, Array]:
        return self._example._named_weights()

    def _rebuilt(self, weights: Mapping[str, Array], precision: str) -> Self:
        return self._copy(_weights=dict(weights), _precision=precision)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        raise NotImplementedError(f"This model is traced for each length, since {self._reason}. Save at_length(steps).")

    @property
    def _input_ports(self) -> list[Port]:
        return self._ports.inputs

    @property
    def _output_ports(self) -> list[Port]:
        return self._ports.outputs

    @property
    def given(self) -> dict[str, Shape]:
        return {port.name: port.shape for port in self._ports.given}

    @property
    def latency(self) -> None:
        return None

    def why_not_stream(self, carry: bool = False, delayed: bool = False) -> str | None:
        return f"It is traced for each length, since {self._reason}. Use run()."

    def _graph_for(self, width: int) -> Graph:
        raise ValueError(f"A model that is traced for each length cannot be a part of another: {self._reason}.")

    def __repr__(self) -> str:
        return f"PerLengthModel({self.inputs | self.given})"

    def run(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
        resets: Any = None,
    ) -> Result:
        return _Groups(self, x, state, max_ts_length, mask, layout, threads, resets, False).result

    def vjp(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
        resets: Any = None,
    ) -> tuple[Result, Callable[..., Gradients]]:
        groups = _Groups(self, x, state, max_ts_length, mask, layout, threads, resets, True)
        return groups.result, groups.pullback

    def _as_in_source(self, port: Port, y: Array, call: padded.Call) -> Array:
        """No rule says whether an output has a time axis, so whatever would have to move one is refused."""
        first, where = self._ports.inputs[0], call.where
        is_turned = not where.has_axes_of(first)
        has_gaps = call.order is not None and (np.diff(call.order, axis=0) < 0).any()
        if (is_turned and y.ndim > 2) or (
            (is_turned or has_gaps) and not set(call.steps.values()).isdisjoint(y.shape[1:])
        ):
            raise ValueError(
                f"Output {port.name!r} may have a time axis, and no rule finds it, since {self._reason}. So x must "
                "have the source's own layout, and a row can be cut short but cannot skip frames."
            )
        is_lone = where.batch is None or (port.batch_axis is None and where.rows == 1)
        return y[0] if is_lone else np.moveaxis(y, 0, port.batch_axis or 0)


class _Groups:
    """One call, in which the rows of each length run together, as one frame."""

    def __init__(
        self,
        model: PerLengthModel,
        x: Any,
        state: Any,
        max_ts_length: Any,
        mask: Any,
        layout: str | None,
        threads: int,
        resets: Any,
        records: bool,
    ) -> None:
        if resets is not None:
            raise ValueError("A model that is traced for each length takes no resets. Run each episode as a row.")
        self.model, self.binder = model, Binder(model._ports, model.dtype)
        call = self.call = padded.read_call(self.binder, x, max_ts_length, mask, layout, model._layout)
        clocks, where = [(port.length or T).clock for port in model._ports.inputs], call.where
        longest = model._model_for(tuple(call.steps[clock] for clock in clocks))
        self.states, self.ports = longest._state_layout, longest._graph.outputs
        arrays = self.states.split(self.states.pack(state, where.batch), True)
        self.results = {port.name: np.zeros((where.rows, *port.features), model.dtype) for port in self.ports}
        self.groups: list[tuple[Array, dict[str, Shape], Any]] = []
        for steps, rows in _by_length(call, clocks):
            one = model._model_for(tuple(steps))
            frames = self.frames_of(rows, steps)
            arguments = {name: frames[name][None] for name in one.inputs}, {k: v[rows] for k, v in arrays.items()}
            (y, final), pullback = (
                one.vjp(*arguments, threads=threads) if records else (one.run(*arguments, threads=threads), None)
            )
            parts = dict(zip(one.outputs, y.values() if isinstance(y, dict) else [y], strict=True))
            self.groups.append((rows, {port.name: port.features for port in one._graph.outputs}, pullback))
            for name, shape in self.groups[-1][1].items():
                # A shorter row may have a longer output.
                if any(missing := [max(a - b, 0) for a, b in zip(shape, self.results[name].shape[1:], strict=True)]):
                    self.results[name] = np.pad(self.results[name], [(0, 0), *((0, n) for n in missing)])
                self.results[name][:, *map(slice, shape)][rows] = parts[name].reshape(len(rows), *shape)
            for name, array in final.items():
                arrays[name][rows] = array
        self.result = Result(one_or_all(self.arranged(self.results)), self.as_state(arrays))

    def as_state(self, arrays: dict[str, Array]) -> State:
        return State(arrays if self.call.where.batch is not None else {name: a[0] for name, a in arrays.items()})

    def frames_of(self, rows: Array, steps: list[int]) -> dict[str, Array]:
        call, frames = self.call, {}
        for port in self.model._ports.given:
            values = as_rows(port, call.given[port.name], call.where.batch)
            frames[port.name] = np.broadcast_to(values, (call.where.rows, port.size))[rows].reshape(-1, *port.shape)
        for port, sequence, count in zip(self.model._ports.inputs, call.inputs, steps, strict=True):
            window = sequence[:count, rows].reshape(count, len(rows), *port.shape)
            frames[port.name] = np.moveaxis(window, 0, (port.time_axis or 0) + 1)
        return frames

    def arranged(self, results: dict[str, Array]) -> dict[str, Array]:
        outputs = self.binder.outputs
        # Without time, an output's shape may still depend on the length.
        if outputs and all(f.port.length or results[f.port.name][0].size == f.port.size for f in outputs):
            return {frame.port.name: _arranged(frame, results[frame.port.name], self.call) for frame in outputs}
        return {port.name: self.model._as_in_source(port, results[port.name], self.call) for port in self.ports}

    def pullback(self, dy: Any, dstate: Mapping[str, Any] | None = None, *, input_gradient: bool = True) -> Gradients:
        call, model, ports = self.call, self.model, self.model._ports
        moved = self.arranged({name: numbered(y.shape) for name, y in self.results.items()})
        dys = zip(moved, read_dy(dy, {name: y.shape for name, y in moved.items()}, model.dtype), strict=True)
        dy = {name: moved_back(d, moved[name], self.results[name].shape) for name, d in dys}
        arrays = self.states.split(self.states.pack_gradient(dstate, call.where.batch), True)
        dxs = {port.name: np.zeros(x.shape, model.dtype) for port, x in zip(ports.inputs, call.inputs, strict=True)}
        dxs |= {port.name: np.zeros((1, call.where.rows, port.size), model.dtype) for port in ports.given}
        weights = {name: np.zeros_like(w) for name, w in model.weights.items()}
        for rows, shapes, pullback in self.groups:
            own = {name: dy[name][:, *map(slice, shape)][rows][None] for name, shape in shapes.items()}
            dx, before, more = pullback(own, {k: v[rows] for k, v in arrays.items()}, input_gradient=input_gradient)
            weights |= {name: weights[name] + more[name] for name in more.keys() & weights.keys()}
            for name, array in before.items():
                arrays[name][rows] = array
            for port in ports.inputs + ports.given:
                if (d := dx.get(port.name) if isinstance(dx, dict) else dx) is not None:
                    d = np.moveaxis(d[0], (port.time_axis or 0) + 1, 0) if port.length else d
                    dxs[port.name][: len(d), rows] = d.reshape(len(d), len(rows), -1)
        dx = {
            f.port.name: call.where.restore(f, padded.with_gaps(f.port, dxs[f.port.name], call))
            for f in self.binder.inputs
        }
        dx |= {
            p.name: given_gradient(p, dxs[p.name][0], np.shape(call.given[p.name]), call.where.batch)
            for p in ports.given
        }
        return Gradients(one_or_all(dx) if input_gradient else None, self.as_state(arrays), weights)


def _by_length(call: padded.Call, clocks: list[int]) -> list[tuple[list[int], Array]]:
    """The steps of each input, and the rows that have those."""
    if not call.is_ragged:
        steps = [call.steps[clock] for clock in clocks]
        return [(steps, np.arange(call.where.rows))] if any(steps) and call.where.rows else []
    lengths = np.stack([call.lengths[clock] for clock in clocks], axis=1)
    return [(s, np.flatnonzero((lengths == s).all(1))) for s in np.unique(lengths[lengths.any(1)], axis=0).tolist()]


def _arranged(frame: Any, y: Array, call: padded.Call) -> Array:
    """`y` has its rows first, and then the source's other axes."""
    port = frame.port
    if port.length is None:
        return call.where.restore(frame, y.reshape(1, len(y), -1))
    y = np.moveaxis(y, port.time_axis + (port.batch_axis is None or port.time_axis < port.batch_axis), 0)
    return call.where.restore(frame, padded.with_gaps(port, y.reshape(*y.shape[:2], port.size), call))


def _bytes_of(model: GraphModel) -> int:
    """Each packs its own weights, and has tables that grow with its length."""
    graph = model._graph
    constants = [*graph.constants.values(), *model.weights.values()]
    tables = sum(
        8 * int(np.minimum(node.runs[:, 3], 4).sum()) + node.runs.nbytes
        for node in graph.nodes
        if isinstance(node, Copy)
    )
    return 2 * model.dtype.itemsize * sum(constant.size for constant in constants) + tables + 2000 * len(graph.nodes)
