"""Where a graph's named state lies in the engine's line for one row."""

import math

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_TENSOR, check_limit
from rnnstream.graph.frame import Graph
from rnnstream.graph.node import Node, Seeded, Stateful, require
from rnnstream.graph.weights import Weight


class StateMap:
    """Users see the named arrays, flattened and joined. Nodes hold those elements in their own order, some twice."""

    def __init__(self, graph: Graph) -> None:
        self.arrays, self.columns, self.visible = graph.state, dict[str, slice](), 0
        for name, array in graph.state.items():
            require(all(size > 0 for size in array.shape), f"The state {name!r} is empty.")
            require(array.initial is None or array.initial.shape == array.shape, f"The initial {name!r} is bad.")
            self.columns[name] = slice(self.visible, self.visible + math.prod(array.shape))
            self.visible += math.prod(array.shape)
        check_limit("The size of the state", self.visible, LARGEST_TENSOR)
        self.learnt = {name: a.initial for name, a in graph.state.items() if isinstance(a.initial, Weight)}
        self.spans: dict[Node, tuple[int, int]] = {}  # the offset and size of each node's
        self.size, held, in_order = 0, list[tuple[slice, Array | None]](), True
        for node in graph.nodes:
            if isinstance(node, Stateful):
                start = self.size
                for name, elements in node.state:
                    columns = self.columns[name]
                    in_order &= elements is None and columns.start == self.size
                    held.append((columns, elements))
                    self.size += columns.stop - columns.start if elements is None else len(elements)
                is_seeded = isinstance(node, Seeded) and node.initial is not None
                require(self.size - start == node.state_size + is_seeded, f"The state of {node.name} has a wrong size.")
                self.spans[node] = (start, self.size - start)
        check_limit("The size of the state", self.size, LARGEST_TENSOR)
        # The visible element that each of the line's holds, and one of the line's for each visible one.
        self.sources: Array | None = None
        self.places: Array | None = None
        if not (in_order and self.size == self.visible):
            everything = np.arange(self.visible)
            parts = [everything[at][slice(None) if some is None else some] for at, some in held]
            self.sources = np.concatenate([np.empty(0, int), *parts])
            found, self.places = np.unique(self.sources, return_index=True)
            require(len(found) == self.visible, "No node keeps some of the state.")

    def in_line(self, name: str) -> slice | Array:
        """Where the line holds an array."""
        columns = self.columns[name]
        return columns if self.places is None else self.places[columns]
