"""The fallback for what no rule covers along time: a graph for each length, whose one frame is a whole sequence."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from rnnstream.common.arrays import Array, Shape, as_count
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.lengths import T
from rnnstream.graph.stateless import Copy
from rnnstream.models import padded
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
    ) -> Result:
        binder = Binder(self._ports, self.dtype)
        call = padded.read_call(binder, x, max_ts_length, mask, layout, self._layout)
        clocks, where = [(port.length or T).clock for port in self._ports.inputs], call.where
        longest = self._model_for(tuple(call.steps[clock] for clock in clocks))
        states, ports = longest._state_layout, longest._graph.outputs
        start = states.split(states.pack(state, where.batch), True)
        results = {port.name: np.zeros((where.rows, *port.features), self.dtype) for port in ports}
        lengths = np.stack([call.lengths[clock] for clock in clocks], axis=1)
        for steps in np.unique(lengths[lengths.any(1)], axis=0):
            chosen = np.flatnonzero((lengths == steps).all(1))
            parts, finals = self._run_rows(
                call, chosen, steps.tolist(), {k: v[chosen] for k, v in start.items()}, threads
            )
            for name, part in parts.items():
                # A shorter row may have a longer output.
                if any(missing := np.maximum(np.subtract(part.shape[1:], results[name].shape[1:]), 0)):
                    results[name] = np.pad(results[name], [(0, 0), *((0, n) for n in missing)])
                results[name][:, *map(slice, part.shape[1:])][chosen] = part
            for name, final in finals.items():
                start[name][chosen] = final
        # Without time, an output's shape may still depend on the length.
        if binder.outputs and all(f.port.length or results[f.port.name][0].size == f.port.size for f in binder.outputs):
            y = {frame.port.name: _arranged(frame, results[frame.port.name], call) for frame in binder.outputs}
        else:
            y = {port.name: self._as_in_source(port, results[port.name], call) for port in ports}
        final_state = State(start if where.batch is not None else {name: array[0] for name, array in start.items()})
        return Result(y if len(y) > 1 else y[ports[0].name], final_state)

    def _run_rows(
        self, call: padded.Call, rows: Array, steps: list[int], state: dict[str, Array], threads: int
    ) -> tuple[dict[str, Array], State]:
        """Rows of one length."""
        model, frames = self._model_for(tuple(steps)), {}
        for port in self._ports.given:
            values = as_rows(port, call.given[port.name], call.where.batch)
            frames[port.name] = np.broadcast_to(values, (call.where.rows, port.size))[rows].reshape(-1, *port.shape)
        for port, sequence, count in zip(self._ports.inputs, call.inputs, steps, strict=True):
            window = sequence[:count, rows].reshape(count, len(rows), *port.shape)
            frames[port.name] = np.moveaxis(window, 0, (port.time_axis or 0) + 1)
        stream = model.stream(len(rows), state=state, threads=threads)
        y = stream.step({name: frames[name] for name in model.inputs})
        ys = zip(model._graph.outputs, y.values() if isinstance(y, dict) else [y], strict=True)
        return {port.name: part.reshape(len(rows), *port.features) for port, part in ys}, stream.state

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
