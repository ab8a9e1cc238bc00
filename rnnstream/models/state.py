"""A model's state as users see it, and its flat form in the engine."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rnnstream.common import container
from rnnstream.common.arrays import Array, as_numbers
from rnnstream.graph.frame import Graph


class State(Mapping[str, Array]):
    """Named arrays: `state["1.c"]`, or `state.c` where the name allows. Build one as you would a dict.

    The arrays are copies, which later steps do not change. With a batch, rows are their first axis.
    """

    __slots__ = ("_arrays", "_lines", "_origin")

    def __init__(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self._arrays = {name: as_numbers(name, array) for name, array in {**(arrays or {}), **named}.items()}
        # The layout that made this state or, once it has been saved, the fingerprint of its model.
        self._origin: StateLayout | str | None = None
        self._lines: tuple[Array, bool]  # the engine's form, in a state that a layout made

    def to_bytes(self) -> bytes:
        """A versioned form without pickle. It restores only into the model that it came from."""
        return self._to_bytes_with({})

    def _to_bytes_with(self, notes: Mapping[str, Array]) -> bytes:
        """`from_bytes` passes over the notes, which are arrays under other names than the state's."""
        return container.pack("state", {"model": self._fingerprint(), "names": list(self)}, {**self._arrays, **notes})

    @classmethod
    def from_bytes(cls, data: bytes) -> "State":
        try:
            metadata, arrays = container.read_safetensors(bytes(data))
            description = container.unpack("state", metadata, arrays)
            return _restored({name: arrays[name] for name in description["names"]}, description["model"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot restore the state: {error}") from None

    def _fingerprint(self) -> str | None:
        return self._origin.fingerprint if isinstance(self._origin, StateLayout) else self._origin

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._arrays, self._fingerprint())

    def __copy__(self) -> "State":
        return _restored(self._arrays, self._origin)

    def __deepcopy__(self, memo: object) -> "State":
        return _restored({name: array.copy() for name, array in self._arrays.items()}, self._origin)

    def __getitem__(self, name: str) -> Array:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"The state has no {name!r}; it has {list(self._arrays)}.") from None

    def __getattr__(self, name: str) -> Any:
        if name == "_arrays" and isinstance(self._origin, StateLayout):
            # Most final states are never read, so they are split on demand.
            self._arrays = self._origin.split(*self._lines)
            return self._arrays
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


def _restored(arrays: dict[str, Array], origin: "StateLayout | str | None") -> State:
    state = State(arrays)
    state._origin = origin
    return state


class StateLayout:
    """Converts between a `State` and the engine's array, which has one line for each row."""

    def __init__(self, graph: Graph, dtype: np.dtype[Any], weights: Mapping[str, Array]) -> None:
        self._weights = weights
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

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their weights and state, whatever their precision."""
        import hashlib  # slow to import, and most programs never need it

        digest = hashlib.sha256(repr([(name, shape) for name, (_, shape) in self._parts.items()]).encode())
        for _, array in sorted(self._weights.items()):
            digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.hexdigest()[:16]

    def let_go_of_weights(self) -> None:
        self.fingerprint  # noqa: B018
        self._weights = {}

    def pack(self, state: Mapping[str, Any] | None, rows: int | None, argument: str = "state") -> Array:
        """Return new lines for `rows` rows, or one line for None. A state without a batch axis serves every row."""
        if state is None:
            return self.initial.repeat(1 if rows is None else rows, 0)
        lines = np.empty((1 if rows is None else rows, self.size), self.dtype)
        if not isinstance(state, Mapping):
            wanted = f"a State or a dict with the keys {list(self._parts)}"
            raise TypeError(f"{argument} must be {wanted}, got {type(state).__name__}.")
        if isinstance(state, State) and isinstance(state._origin, str) and state._origin != self.fingerprint:
            raise ValueError(
                f"{argument} was saved from a model with other weights. Pass dict(state) to use it anyway."
            )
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
        state = State.__new__(State)
        state._origin, state._lines = self, (lines, batched)
        return state

    def split(self, lines: Array, batched: bool) -> dict[str, Array]:
        if self._order is not None:
            lines = lines[:, self._order]
        lead = (len(lines),) if batched else ()
        return {name: lines[:, at].reshape(lead + shape) for name, (at, shape) in self._parts.items()}
