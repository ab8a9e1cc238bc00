"""The layers between blocks of one channel's samples and overlapping frames."""

from typing import Any

import numpy as np

from rnnstream.common.arrays import as_count
from rnnstream.graph.frame import Graph, StateArray
from rnnstream.graph.node import Part, View
from rnnstream.graph.temporal import Bound, Recall, Remember, Window
from rnnstream.layers.base import Layer, Signal


class Overlapping(Layer):
    _needs_time = True

    def __init__(self, size: int, hop: int, *, dtype: Any = "float32", layout: str = "TNS") -> None:
        super().__init__(dtype, layout, size=as_count("size", size), hop=as_count("hop", hop))
        if hop > size:
            raise ValueError(f"hop must be at most the size, {size}, got {hop}.")
        self._input_size, self._output_size = (int(size), int(hop))[:: -1 if isinstance(self, SlidingWindow) else 1]


class SlidingWindow(Overlapping):
    """Takes `hop` samples and gives the last `size`, oldest first, starting from zeros."""

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        size, hop = self._options.values()
        graph.overlaps.append(0)
        if not (earlier := (size - 1) // hop):
            return x
        graph.state[prefix + "x"] = StateArray((earlier, hop))
        options: dict[str, Any] = {"length": x.sequence_length, "name": self._label(prefix)}
        bound, taps = graph.add(Bound(x=x.view, **options)), tuple(range(-earlier, 1))
        y = graph.add(Window(x=bound, taps=taps, reverse=x.reverse, state=(Part(prefix + "x"),), **options))
        return x._replace(live=None).with_view(
            graph.join(View(y.value, y.width - size, 1, size, size)) if size % hop else y
        )


class OverlapAdd(Overlapping):
    """Takes `size` samples, adds the overlap of earlier frames, and gives the `hop` that are complete."""

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        size, hop = self._options.values()
        graph.overlaps.append(overlap := size - hop)
        if not overlap:
            return x
        graph.state[prefix + "overlap"] = StateArray((overlap,))
        options: dict[str, Any] = {"length": x.sequence_length, "reverse": x.reverse, "name": self._label(prefix)}
        memory = graph.add(Recall(size=overlap, state=(Part(prefix + "overlap"),), **options))
        total = graph.apply("add", x.view, graph.join(memory, graph.add_constant(np.zeros(hop))))
        graph.add(Remember(memory=memory, update=graph.join(View(total.value, hop, 1, overlap, overlap)), **options))
        return x._replace(live=None).with_view(graph.join(View(total.value, 0, 1, hop, hop)))
