"""A model's state as users see it, and its flat form in the engine."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rnnstream.arrays import Array, as_numbers
from rnnstream.graph.frame import Graph


class State(Mapping[str, Array]):
    """Named arrays: `state["1.c"]`, or `state.c` where the name allows. Build one as you would a dict.

    The arrays are copies, which later steps do not change. With a batch, rows are their first axis.
    """

    __slots__ = ("_arrays",)

    def __init__(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self._arrays = {name: as_numbers(name, array) for name, array in {**(arrays or {}), **named}.items()}

    def __getitem__(self, name: str) -> Array:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"The state has no {name!r}; it has {list(self._arrays)}.") from None

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(np.array_equal(self[name], other[name]) for name in self)

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}: {array.shape}' for name, array in self._arrays.items())})"


class StateLayout:
    """Converts between a `State` and the engine's array, which has one line for each row."""

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self.size, self.dtype, self._order = graph.state_size, dtype, graph.state_order
        self._parts = {}
        start = 0
        for name, shape in graph.state.items():
            self._parts[name] = (slice(start, start + math.prod(shape)), shape)
            start += math.prod(shape)
        self.initial = np.zeros((1, self.size), dtype)
        if graph.initial_state:
            zeros = {name: np.zeros(shape) for name, shape in graph.state.items()}
            self.initial = self.pack({**zeros, **graph.initial_state}, None)

    def pack(self, state: Mapping[str, Any] | None, rows: int | None, argument: str = "state") -> Array:
        """Return new lines for `rows` rows, or one line for None. A state without a batch axis serves every row."""
        lines = np.empty((1 if rows is None else rows, self.size), self.dtype)
        if state is None:
            lines[...] = self.initial
            return lines
        if not isinstance(state, Mapping):
            wanted = f"a State or a dict with the keys {list(self._parts)}"
            raise TypeError(f"{argument} must be {wanted}, got {type(state).__name__}.")
        if len(state) != len(self._parts) or any(name not in self._parts for name in state):
            raise ValueError(f"{argument} must have the keys {list(self._parts)}, got {list(state)}.")
        for name, (columns, shape) in self._parts.items():
            array = as_numbers(argument, state[name])
            if array.shape != shape and array.shape != (rows, *shape):
                wanted = f"{shape}" if rows is None else f"{(rows, *shape)} or {shape}"
                raise ValueError(f"{argument}[{name!r}] must have shape {wanted}, got {array.shape}.")
            lines[:, columns] = array.reshape(-1, columns.stop - columns.start)
        if self._order is not None:
            lines[:, self._order] = lines.copy()
        return lines

    def unpack(self, lines: Array, batched: bool) -> State:
        """The result's arrays are views of `lines`, which the caller gives up."""
        if self._order is not None:
            lines = lines[:, self._order]
        lead = (len(lines),) if batched else ()
        state = State.__new__(State)
        state._arrays = {name: lines[:, at].reshape(lead + shape) for name, (at, shape) in self._parts.items()}
        return state
