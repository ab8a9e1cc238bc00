"""What all layers share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rnnstream.common.arrays import Array, Shape, as_count, as_exact, read_only
from rnnstream.common.extras import require
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.lengths import Length, T
from rnnstream.graph.node import View
from rnnstream.graph.weights import Weight, named
from rnnstream.models.model import Model


class Signal(NamedTuple):
    """What flows from layer to layer while they are lowered."""

    view: View
    reverse: bool = False
    live: View | None = None  # a mask computed from the data, as Keras has it
    repeat: bool = True  # whether a cell that skips such a frame repeats its output, or outputs zero
    length: Length | None = T  # None after `Last`
    shape: Shape | None = None  # of a frame, if it has other than one axis

    @property
    def sequence_length(self) -> Length:
        if self.length is None:
            raise ValueError("A layer that needs a sequence follows one that gives a single frame.")
        return self.length

    def with_view(self, view: View) -> Signal:
        return self._replace(view=view, shape=None)


# The annotation is quoted because numpy.random is slow to import.
def uniform(rng: np.random.Generator, fan: int, *shape: int) -> Array:
    """Weights drawn as PyTorch draws them."""
    bound = as_count("A layer's size", fan) ** -0.5
    return rng.uniform(-bound, bound, shape)


class Layer(Model):
    """A subclass keeps its weights in `_arrays`, its settings in `_options` and any layers in `_children`."""

    _takes_tokens = False
    _collapses = False  # its output has no time axis
    _needs_time = False  # its input must have one
    _input_shape: Shape | None = None  # of a frame, if it has other than one axis

    def __init__(self, dtype: Any, layout: Any, **options: Any) -> None:
        super().__init__(dtype, layout)
        self._options = options
        self._arrays: dict[str, Array] = {}
        self._children: dict[str, Layer] = {}
        # None for a layer that takes any width and keeps it.
        self._input_size: int | None = None
        self._output_size: int | None = None

    @property
    def input_size(self) -> int | None:
        return self._input_size

    @property
    def output_size(self) -> int | None:
        return self._output_size

    def _keep(self, name: str, value: Any, *shapes: Shape, ndim: int = 0) -> Array:
        """Store a copy of a weight that has one of `shapes`, or else `ndim` axes."""
        array = as_exact(name, value, self.dtype, *shapes)
        if not shapes and (array.ndim != ndim or not array.size):
            raise ValueError(f"{name} must have {ndim} axes and not be empty, got shape {array.shape}.")
        self._arrays[name] = read_only(array.copy("K" if name[0] == "w" else "C"))
        return self._arrays[name]

    def _keep_optional(self, name: str, value: Any, *shapes: Shape) -> None:
        if value is not None:
            self._keep(name, value, *shapes)

    def _weight(self, name: str, prefix: str) -> Weight:
        return named(prefix + name, self._arrays[name].shape)

    def _optional_weight(self, name: str, prefix: str) -> Weight | None:
        return self._weight(name, prefix) if name in self._arrays else None

    @abstractmethod
    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        """Add this layer's nodes to `graph`. `prefix` starts the names of its state and weights."""

    def _label(self, prefix: str) -> str:
        return f"{type(self).__name__} {prefix[:-1]!r}" if prefix else type(self).__name__

    def _build_graph(self) -> Graph:
        if self._input_size is None:
            raise ValueError(f"{self!r} has no input size of its own. Put it in a Sequential with a layer that has.")
        return self._graph_for(self._input_size)

    def _can_stream(self) -> bool:
        return self._input_size is not None and super()._can_stream()

    def _graph_for(self, width: int) -> Graph:
        if self._input_size not in (None, width):
            raise ValueError(f"{self!r} takes {self._input_size} inputs, but gets {width}.")
        graph = Graph()
        x = graph.add_value(width)
        y = self._lower(graph, Signal(x, shape=self._input_shape), "")
        graph.inputs = [Port("x", x.value, (x.width,) if self._input_shape is None else self._input_shape)]
        graph.outputs = [Port("y", y.view.value, (y.view.width,) if y.shape is None else y.shape, length=y.length)]
        return graph

    def _named_weights(self) -> dict[str, Array]:
        weights = dict(self._arrays)
        for prefix, child in self._children.items():
            weights.update({prefix + name: array for name, array in child._named_weights().items()})
        return weights

    def _rebuilt(self, weights: Mapping[str, Array], precision: str, prefix: str = "") -> Self:
        copy = self._copy(_precision=precision)
        copy._arrays = {name: weights[prefix + name] for name in self._arrays}
        copy._children = {
            key: child._rebuilt(weights, precision, prefix + key) for key, child in self._children.items()
        }
        return copy

    def _tree(self, prefix: str, arrays: dict[str, Array]) -> dict[str, Any]:
        """`arrays` gains any that the description needs besides the weights."""
        children = {key: child._tree(prefix + key, arrays) for key, child in self._children.items()}
        return {
            "type": type(self).__name__,
            "options": self._options,
            "weights": list(self._arrays),
            "children": children,
        }

    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        arrays = self._named_weights()
        return {"layer": self._tree("", arrays)}, arrays

    def to_torch(self) -> Any:
        return require("rnnstream.integrations.torch.converted", "torch").Converted(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._arrays = {name: read_only(array) for name, array in self._arrays.items()}

    def __repr__(self) -> str:
        sizes = [] if self._input_size is None else [f"{self._input_size} -> {self._output_size}"]
        return f"{type(self).__name__}({', '.join([*map(repr, self._children.values())] or sizes)})"
