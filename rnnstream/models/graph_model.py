"""Models that are a frame graph and nothing more, as imported files become."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from rnnstream.common.arrays import Array, as_count, as_readable, read_only
from rnnstream.graph.check import check_graph
from rnnstream.graph.frame import Graph, Node, Port, View
from rnnstream.models.model import Model, Result
from rnnstream.models.sequences import by_port


class GraphModel(Model):
    """Its weights are named after their node, as in "3.w_h", and its other constants "constant.7"."""

    def __init__(self, graph: Graph, precision: Any, layout: str = "TNS") -> None:
        super().__init__(precision, layout)
        check_graph(graph)
        self._source = graph
        self._source = self._with({name: read_only(w.astype(self.dtype)) for name, w in self._named_weights().items()})

    def _build_graph(self) -> Graph:
        return self._source

    def _named_weights(self) -> dict[str, Array]:
        weights = {f"constant.{value}": array for value, array in self._source.constants.items()}
        for index, node in enumerate(self._source.nodes):
            weights.update({f"{index}.{name}": array for name, array in node.arrays.items() if node.op != "copy"})
        return weights

    def _with(self, weights: Mapping[str, Array]) -> Graph:
        nodes = [
            replace(node, arrays={name: weights.get(f"{index}.{name}", array) for name, array in node.arrays.items()})
            for index, node in enumerate(self._source.nodes)
        ]
        return replace(
            self._source, nodes=nodes, constants={v: weights[f"constant.{v}"] for v in self._source.constants}
        )

    def _rebuilt(self, weights: Mapping[str, Array], precision: str) -> Self:
        return self._copy(_source=self._with(weights), _precision=precision)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._source = self._with({name: read_only(array) for name, array in self._named_weights().items()})

    def __repr__(self) -> str:
        return f"GraphModel({self.inputs} -> {self.outputs}, {len(self._source.nodes)} nodes)"

    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        graph, arrays = self._source, self._named_weights()
        arrays.update(
            {f"{index}.runs": node.arrays["runs"] for index, node in enumerate(graph.nodes) if node.op == "copy"}
        )
        arrays.update({f"initial.{name}": array for name, array in graph.initial_state.items()})
        if graph.state_order is not None:
            arrays["state.order"] = graph.state_order
        nodes = [
            {key: getattr(node, key) for key in ("op", "inputs", "outputs", "options", "name")} for node in graph.nodes
        ]
        ports = {"inputs": graph.inputs, "outputs": graph.outputs}
        return {"graph": {"sizes": graph.sizes, **ports, "state": graph.state, "nodes": nodes}}, arrays


def read_graph(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Graph:
    """The inverse of `GraphModel._describe`. The result is unchecked."""
    groups: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        owner, _, key = name.partition(".")
        groups.setdefault(owner, {})[key] = array
    nodes = [
        Node(
            n["op"],
            tuple(View(*v) for v in n["inputs"]),
            tuple(n["outputs"]),
            n["options"],
            groups.get(str(k), {}),
            n["name"],
        )
        for k, n in enumerate(description["nodes"])
    ]
    inputs, outputs = (
        [Port(name, value, tuple(shape), *axes) for name, value, shape, *axes in description[side]]
        for side in ("inputs", "outputs")
    )
    return Graph(
        description["sizes"],
        {int(value): array for value, array in groups.get("constant", {}).items()},
        nodes,
        inputs,
        outputs,
        {name: tuple(shape) for name, shape in description["state"].items()},
        groups.get("initial", {}),
        groups.get("state", {}).get("order"),
    )


class WindowModel(Model):
    """A model that is not one function repeated along its time axis, so it is traced anew for each length.

    `trace` gives the graph whose one frame is a whole sequence of that many steps. `ports` describe the inputs.
    """

    def __init__(
        self, trace: Callable[[int], Graph], steps: int, ports: list[Port], reason: str, precision: Any, layout: str
    ) -> None:
        super().__init__(precision, layout)
        self._trace, self.example_steps, self._ports, self._reason = trace, steps, ports, reason
        self.__setstate__({})
        self.at_length(steps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        trace, precision = self._trace, self._precision
        self._models = lru_cache(16)(lambda steps: GraphModel(trace(steps), precision))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_models"}

    def at_length(self, steps: int) -> GraphModel:
        """The model whose frame is a whole sequence of `steps` steps. It can be saved."""
        model = self._models(as_count("steps", steps))
        return model.with_metadata(self.metadata) if self.metadata else model

    def _build_graph(self) -> Graph:
        return self.at_length(self.example_steps)._graph

    def _named_weights(self) -> dict[str, Array]:
        return self.at_length(self.example_steps)._named_weights()

    def _rebuilt(self, weights: Mapping[str, Array], precision: str) -> Self:
        return self._copy(_precision=precision)

    def _copy(self, **changes: Any) -> Self:
        copy = super()._copy(**changes)
        copy.__setstate__({})
        return copy

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        raise NotImplementedError("This model's weights depend on its length. Use at_length(steps).with_weights.")

    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        raise NotImplementedError(
            f"This model is traced anew for each length, since {self._reason}. Save at_length(steps) instead."
        )

    @property
    def _input_ports(self) -> list[Port]:
        return self._ports

    def why_not_stream(self, carry: bool = False) -> str | None:
        return f"{self._reason}. Use run()."

    def __repr__(self) -> str:
        return f"WindowModel({self.inputs})"

    def run(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
    ) -> Result:
        if max_ts_length is not None or mask is not None or layout not in (None, self.layout):
            raise ValueError(f"This model takes whole sequences in its own layout only, since {self._reason}.")
        windows, sizes = {}, set()
        for port, given in zip(self._ports, by_port("x", x, self._ports), strict=True):
            array, time = as_readable(port.name, given, self.dtype), port.time_axis or 0
            single = port.batch_axis is not None and array.ndim == len(port.shape)
            array = np.expand_dims(array, port.batch_axis or 0) if single else array
            if array.ndim != len(port.shape) + 1:
                raise ValueError(f"{port.name} must have {len(port.shape) + 1} axes, got shape {np.shape(given)}.")
            sizes.add(array.shape[time])
            batch = port.batch_axis
            windows[port.name] = (
                array[None] if batch is None else np.expand_dims(np.moveaxis(array, batch, 0), batch + 1)
            )[None]
        if len(sizes) > 1:
            raise ValueError(f"The inputs must have one length, got {sorted(sizes)}.")
        model = self._models(sizes.pop())
        y, final = model.run(windows if len(windows) > 1 else windows[port.name], state, threads=threads)
        results = {}
        for port in model._graph.outputs:
            rows = (y[port.name] if isinstance(y, dict) else y)[0]
            if port.batch_axis is not None:
                results[port.name] = rows[0] if single else np.moveaxis(rows, 0, port.batch_axis)
            else:
                results[port.name] = rows[0] if len(rows) == 1 else rows
        return Result(results if len(results) > 1 else results[port.name], final)
