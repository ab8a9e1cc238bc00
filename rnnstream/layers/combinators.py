"""Layers made of other layers, and those that only choose among frames."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT64
from rnnstream.graph.frame import Graph
from rnnstream.graph.functions import Formula
from rnnstream.graph.node import View
from rnnstream.graph.temporal import Fold
from rnnstream.layers.base import Layer, Signal
from rnnstream.layers.nested import Nested
from rnnstream.models.model import Model, check_precision

MERGES = ("concat", "sum", "mul", "mean")
FLOAT32_RANGE = (2.0**-126, 2.0**127)


class Container(Layer):
    """Its precision and layout are those of its layers, unless it is given its own."""

    def __init__(self, models: dict[str, Model], dtype: Any, layout: str | None, **options: Any) -> None:
        for model in models.values():
            if not isinstance(model, Model):
                raise TypeError(f"{type(self).__name__} takes rnnstream models, got {type(model).__name__}.")
        children = {key: model if isinstance(model, Layer) else Nested.of(model) for key, model in models.items()}
        weighted = [child for child in children.values() if child._input_size is not None] or list(children.values())
        precisions = sorted({child.precision for child in weighted})
        if dtype is None and len(precisions) > 1:
            raise ValueError(f"The layers mix the precisions {precisions}. Pass dtype= to choose one.")
        precision = precisions[0] if dtype is None else check_precision(dtype)
        if layout is None:
            # TNS is what a layer has when nobody chose, so any other choice wins over it.
            layouts = sorted({child.layout for child in children.values()} - {"TNS"})
            if len(layouts) > 1:
                raise ValueError(f"The layers mix the layouts {layouts}. Pass layout= to choose one.")
            layout = layouts[0] if layouts else "TNS"
        super().__init__(precision, layout, **options)
        self._children = {
            key: child if child.precision == precision else child.with_precision(precision)
            for key, child in children.items()
        }
        first = next(iter(children.values()))
        self._input_size, self._output_size = first._input_size, first._output_size
        self._takes_tokens, self._input_shape = first._takes_tokens, first._input_shape
        self._collapses = any(child._collapses for child in children.values())
        self._needs_time = any(child._needs_time for child in children.values())


class Sequential(Container):
    """Layers one after another. Their state and weights are named "0.c", "1.w_x" and so on."""

    def __init__(self, *models: Model, dtype: Any = None, layout: str | None = None) -> None:
        if not models:
            raise ValueError("Sequential needs at least one layer.")
        super().__init__({f"{index}.": model for index, model in enumerate(models)}, dtype, layout)
        layers = list(self._children.values())
        collapsed = layers[0]._collapses
        for index, layer in enumerate(layers[1:], 1):
            if layer._takes_tokens:
                raise ValueError(f"Layer {index}, {layer!r}, takes tokens, so it must come first.")
            if collapsed and layer._needs_time:
                raise ValueError(f"Layer {index}, {layer!r}, needs a sequence, but follows Last.")
            collapsed |= layer._collapses
            if layer._input_size is not None:
                if self._output_size not in (None, layer._input_size):
                    raise ValueError(
                        f"Layer {index}, {layer!r}, takes {layer._input_size} inputs, but gets {self._output_size}."
                    )
                self._input_size, self._output_size = self._input_size or layer._input_size, layer._output_size

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._children.values())

    def __getitem__(self, index: int) -> Layer:
        return list(self)[index]

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        for key, layer in self._children.items():
            if (
                x.shape is not None
                and not isinstance(layer, Container | Nested | Last)
                and x.view.width not in (1, *x.shape)
            ):
                raise ValueError(
                    f"{layer!r} takes frames of one axis, but gets {x.shape}. Reshape them in from_function."
                )
            x = layer._lower(graph, x, prefix + key)
        return x


class Residual(Container):
    """x + layer(x). The layer's state and weights keep their names."""

    def __init__(self, layer: Model, *, dtype: Any = None, layout: str | None = None) -> None:
        super().__init__({"": layer}, dtype, layout)
        if self._input_size != self._output_size or self._collapses or self._takes_tokens:
            raise ValueError(f"Residual needs a layer whose output is shaped like its input, got {layer!r}.")

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        y = self._children[""]._lower(graph, x, prefix)
        _check_same_length(self, x, y)
        return x._replace(view=graph.apply("add", x.view, y.view))


class Reverse(Container):
    """Runs a layer from each row's last live frame to its first. Outputs stay with their frames."""

    def __init__(self, layer: Model, *, dtype: Any = None, layout: str | None = None) -> None:
        super().__init__({"": layer}, dtype, layout)

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        return self._children[""]._lower(graph, x._replace(reverse=not x.reverse), prefix)._replace(reverse=x.reverse)


class Bidirectional(Container):
    """Runs `forward` forward and `backward` in reverse, and merges them by "concat", "sum", "mul" or "mean"."""

    def __init__(
        self, forward: Model, backward: Model, merge: str = "concat", *, dtype: Any = None, layout: str | None = None
    ) -> None:
        if merge not in MERGES:
            raise ValueError(f"merge must be one of {list(MERGES)}, got {merge!r}.")
        super().__init__({"forward.": forward, "backward.": backward}, dtype, layout, merge=merge)
        forward, backward = self._children.values()
        ends = [(half._input_size, half._takes_tokens, half._collapses) for half in (forward, backward)]
        if forward._output_size is None or backward._output_size is None or ends[0] != ends[1]:
            raise ValueError(
                f"The two directions must take the same input and end alike, got {forward!r}, {backward!r}."
            )
        if merge == "concat":
            self._output_size = forward._output_size + backward._output_size
        elif forward._output_size != backward._output_size:
            raise ValueError(f"merge={merge!r} needs outputs of one size, got {forward!r} and {backward!r}.")

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        # Keras zeroes the masked outputs of a bidirectional sequence, and repeats them elsewhere.
        inner = x._replace(repeat=self._collapses)
        a = self._children["forward."]._lower(graph, inner, prefix + "forward.")
        b = self._children["backward."]._lower(graph, inner._replace(reverse=not x.reverse), prefix + "backward.")
        _check_same_length(self, a, b)
        merge = self._options["merge"]
        y = graph.join(a.view, b.view) if merge == "concat" else graph.apply(_operation(merge), a.view, b.view)
        return x._replace(live=a.live, length=a.length).with_view(
            graph.apply(Formula("affine", 0.5), y) if merge == "mean" else y
        )


def _check_same_length(layer: Layer, a: Signal, b: Signal) -> None:
    if a.length != b.length:
        raise ValueError(f"{layer!r} joins sequences of {a.length} and {b.length} steps.")


def _operation(merge: str) -> str:
    return "mul" if merge == "mul" else "add"


class Last(Layer):
    """Keeps each row's last live frame, or zeros if it has none. Later layers run once for each row.

    With `carry`, the model streams without `stream(carry=True)`.
    """

    _collapses = _needs_time = True

    def __init__(self, *, carry: bool = False, dtype: Any = "float32", layout: str = "TNS") -> None:
        super().__init__(dtype, layout, carry=bool(carry))

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        last = Fold(x=x.view, reduction="last", reverse=x.reverse, length=x.sequence_length, name=self._label(prefix))
        return x._replace(view=graph.add(last.changed(**self._options)), live=None, length=None)


class Masking(Layer):
    """As in Keras: a frame whose features all equal `value` becomes zeros, and later recurrent layers skip it.

    NaN equals NaN here. With None, later layers skip nothing, whatever earlier ones did.
    """

    def __init__(self, value: float | None = 0.0, *, dtype: Any = "float32", layout: str = "TNS") -> None:
        super().__init__(dtype, layout, value=None if value is None else float(value))

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        if self._options["value"] is None:
            return x._replace(live=None)
        value = self._options["value"]

        def differs_from(number: float) -> View:
            constant = graph.add_constant(np.array(number)).spread(x.view.width)
            return graph.apply("not_equal", x.view, constant)

        if math.isnan(value):
            differs = graph.apply(Formula("affine", -1, 1), graph.apply("not_equal", x.view, x.view))
        else:
            differs = differs_from(value)
            if self.dtype == FLOAT64 and FLOAT32_RANGE[0] < abs(value) < FLOAT32_RANGE[1]:
                # Float32 input holds the value rounded.
                differs = graph.apply("min", differs, differs_from(float(np.float32(value))))
        live = graph.reduce_rows("largest", differs)
        return x._replace(view=graph.apply("keep", x.view, live.spread(x.view.width)), live=live)
