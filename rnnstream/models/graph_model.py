"""Models that are a graph and its weights and nothing more, as traced ones become."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rnnstream.common.arrays import Array, read_only
from rnnstream.graph import storage
from rnnstream.graph.frame import Graph
from rnnstream.graph.program import Program
from rnnstream.models.model import Model, Result
from rnnstream.models.state import State

if TYPE_CHECKING:
    from rnnstream.models.per_length import Source


class GraphModel(Model):
    """It takes over the arrays in `weights` that the graph names. `source` serves lengths that the graph cannot."""

    _is_traced = True

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        precision: Any,
        layout: str = "TNS",
        source: Source | None = None,
    ) -> None:
        super().__init__(precision, layout)
        shapes = graph.weight_shapes()
        if wrong := [name for name, shape in shapes.items() if name not in weights or weights[name].shape != shape]:
            raise ValueError(f"The weights {wrong} are missing, or have the wrong shapes.")
        self._weights = {
            name: read_only(w.astype(self.dtype, copy=False)) for name, w in weights.items() if name in shapes
        }
        self._compiled = Program(graph)
        self._source = source if self._compiled.conditions else None

    @property
    def _program(self) -> Program:
        return self._compiled

    def _build_graph(self) -> Graph:
        return self._compiled.graph

    def _named_weights(self) -> dict[str, Array]:
        return dict(self._weights)

    def _rebuilt(self, weights: Mapping[str, Array], precision: str) -> Self:
        return self._copy(_weights=dict(weights), _precision=precision)

    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        description, arrays = storage.describe(self._graph)
        return {"graph": description, "weights": list(self._weights)}, arrays | self._weights

    @cached_property
    def _per_length(self) -> Model:
        from rnnstream.models.per_length import PerLengthModel

        assert self._source
        return PerLengthModel(self._source, self._graph, "", self._precision, self._layout, self._weights)

    def _at_odd_length(self, error: ValueError, method: str, x: Any, state: Any, *arguments: Any) -> Any:
        """The source can start only from its own state ports, and gives back only those."""
        ports, initial = self.metadata.get("state_outputs", {}), self.initial_state
        state = {**initial, **(state or {})}
        if self._source is None or any(np.any(state[name] != initial[name]) for name in initial.keys() - ports):
            raise ValueError(*error.args) from None
        try:
            result = getattr(self._per_length, method)(x, {name: state[name] for name in ports}, *arguments)
        except ValueError as cause:
            raise ValueError(*error.args) from cause
        y, final = result if method == "run" else result[0]
        whole = Result(y, State({**state, **final}))
        return whole if method == "run" else (whole, result[1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._weights = {name: read_only(array) for name, array in self._weights.items()}

    def __repr__(self) -> str:
        return f"GraphModel({self.inputs | self.given} -> {self.outputs}, {len(self._graph.nodes)} nodes)"
