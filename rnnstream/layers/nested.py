"""Any model as a layer, so that the combinators can take it."""

from collections.abc import Mapping
from typing import Any

from rnnstream.common.arrays import Array
from rnnstream.graph import storage
from rnnstream.graph.frame import Graph
from rnnstream.graph.lengths import T
from rnnstream.graph.node import Timed
from rnnstream.layers.base import Layer, Signal
from rnnstream.models.model import Model


class Nested(Layer):
    """Its frames lose the source's own batch axis. Its inputs that hold for a whole sequence keep their names."""

    def __init__(self, graph: Graph, weights: Mapping[str, Array], dtype: Any, layout: str = "TNS") -> None:
        super().__init__(dtype, layout)
        if len(graph.inputs) > 1 or len(graph.outputs) > 1:
            raise ValueError("A part must take one sequence and give one output. Join other models in from_function.")
        self._inner, (source,), (target,) = graph, graph.inputs, graph.outputs
        for name, shape in graph.weight_shapes().items():
            self._keep(name, weights[name], shape)
        self._input_size, self._output_size, self._input_shape = source.size, target.size, source.features
        self._collapses = target.length is None
        self._needs_time = any(isinstance(node, Timed) for node in graph.nodes)

    @staticmethod
    def of(model: Model) -> Nested:
        return Nested(model._graph_for(0), model.weights, model.precision, model.layout)

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        if x.live is not None:
            raise ValueError(f"A mask computed from the data cannot reach into {self!r}. Pass mask= instead.")
        given, wanted = (
            [n for n in shape if n > 1] for shape in (x.shape or [x.view.width], self._inner.inputs[0].shape)
        )
        if given != wanted:
            raise ValueError(f"{self!r} takes frames of shape {tuple(wanted)}, but gets {tuple(given)}.")
        ((y, length),) = graph.include(self._inner, [x.view], prefix, x.length or T, x.reverse)
        return x._replace(view=y, length=x.length and length, shape=self._inner.outputs[0].features)

    def _tree(self, prefix: str, arrays: dict[str, Array]) -> dict[str, Any]:
        description, more = storage.describe(self._inner, prefix)
        arrays |= more
        return super()._tree(prefix, arrays) | {"graph": description}
