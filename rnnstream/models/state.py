"""A model's state as users see it, and its flat form in the engine."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rnnstream.common import container
from rnnstream.common.arrays import Array, as_numbers, fits
from rnnstream.graph.frame import Port
from rnnstream.graph.program import Program
from rnnstream.graph.weights import evaluate

# In bytes. Keeping these costs less than hashing them at each step of online training.
SMALL_WEIGHTS = 2**16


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
    def from_bytes(cls, data: bytes) -> State:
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

    def __copy__(self) -> State:
        return _restored(self._arrays, self._origin)

    def __deepcopy__(self, memo: object) -> State:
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


def _restored(arrays: dict[str, Array], origin: StateLayout | str | None) -> State:
    state = State(arrays)
    state._origin = origin
    return state


class StateLayout:
    """Converts between a `State` and the engine's array, which has one line for each row."""

    def __init__(self, program: Program, dtype: np.dtype[Any], weights: Mapping[str, Array], is_traced: bool) -> None:
        self._map, self._given, self._weights, self._is_traced = program.state, program.graph.given, weights, is_traced
        self.size, self.dtype, self._program = self._map.size, dtype, program
        visible = np.zeros((1, self._map.visible), dtype)
        for name, array in self._map.arrays.items():
            if array.initial is not None:
                visible[0, self._map.columns[name]] = evaluate(array.initial, weights, dtype).reshape(-1)
        self.initial = self.before_lead = self._in_line_order(visible)

    def _in_line_order(self, visible: Array) -> Array:
        return visible if self._map.sources is None else visible.take(self._map.sources, 1)

    def marked(self, names: Iterable[str]) -> Array:
        """Which elements of a line belong to these arrays."""
        visible = np.zeros((1, self._map.visible), bool)
        for name in names:
            visible[0, self._map.columns[name]] = True
        return np.asarray(self._in_line_order(visible)[0])

    def _with_role(self, role: str) -> Array:
        return self.marked(name for name, array in self._map.arrays.items() if array.role == role)

    @cached_property
    def derived(self) -> Array:
        """The elements that say where a stream is in its sequence, as opposed to the source's own state."""
        return self._with_role("derived")

    @cached_property
    def renewed(self) -> Array:
        """The elements that a reset returns to their initial value."""
        return ~self._with_role("given")

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their weights and state, whatever their precision."""
        import hashlib  # slow to import, and most programs never need it

        digest = hashlib.sha256(repr([(name, array.shape) for name, array in self._map.arrays.items()]).encode())
        for _, array in sorted(self._weights.items()):
            digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.hexdigest()[:20]

    def let_go_of_weights(self) -> None:
        if sum([array.nbytes for array in self._weights.values()]) > SMALL_WEIGHTS:
            self.fingerprint  # noqa: B018
            self._weights = {}

    def pack(
        self,
        state: Mapping[str, Any] | None,
        rows: int | None,
        given: Mapping[str, Any] | None = None,
        earlier: Array | None = None,
    ) -> Array:
        """Return new lines for `rows` rows, or one line for None. A state without a batch axis serves every row.

        Inputs that hold for the whole sequence come from `given`, else from `state`, else from the `earlier` lines.
        """
        if type(state) is State and not (self._given or given) and earlier is None and self._map.places is None:
            origin = state._origin
            # Its arrays are views of its lines.
            if type(origin) is StateLayout and origin._map is self._map and hasattr(state, "_lines"):
                lines, batched = state._lines
                if (len(lines) if batched else None) == rows:
                    return lines.astype(self.dtype, order="C")
        lines = self.initial.repeat(len(earlier) if earlier is not None else 1 if rows is None else rows, 0)
        if self._given and earlier is not None:
            lines = np.where(self.renewed, lines, earlier)
        if state is not None:
            visible = lines if self._map.places is None else lines[:, self._map.places]
            lines = self._in_line_order(self._fill(visible, state, rows, "state"))
        if self._given or given:
            self._put_given(lines, given or {}, (state or ()) if earlier is None else self._map.arrays, rows)
        return lines

    def _fill(self, visible: Array, state: Mapping[str, Any], rows: int | None, argument: str) -> Array:
        self._check_keys(state, argument)
        for name in state:
            array, shape = as_numbers(argument, state[name]), self._map.arrays[name].shape
            if array.shape != shape and array.shape != (rows, *shape):
                wanted = f"{shape}" if rows is None else f"{(rows, *shape)} or {shape}"
                raise ValueError(f"{argument}[{name!r}] must have shape {wanted}, got {array.shape}.")
            visible[:, self._map.columns[name]] = array.reshape(-1, math.prod(shape))
        return visible

    def check_origin(self, state: Mapping[str, Any], argument: str) -> None:
        saved = state._origin if isinstance(state, State) and isinstance(state._origin, str) else None
        # 0.1.0 wrote shorter fingerprints. Of a traced model it hashed arrays that only its own tracer made.
        if saved and not self.fingerprint.startswith(saved) and not (self._is_traced and len(saved) == 16):
            raise ValueError(
                f"{argument} was saved from a model with other weights. Pass dict(state) to use it anyway."
            )

    def _check_keys(self, state: Mapping[str, Any], argument: str) -> None:
        arrays = self._map.arrays
        if not isinstance(state, Mapping):
            raise TypeError(
                f"{argument} must be a State or a dict with the keys {list(arrays)}, got {type(state).__name__}."
            )
        self.check_origin(state, argument)
        missing = [name for name, array in arrays.items() if array.role == "carried" and name not in state]
        if missing or any(name not in arrays for name in state):
            raise ValueError(f"{argument} must have the keys {list(arrays)}, got {list(state)}.")

    def _put_given(self, lines: Array, given: Mapping[str, Any], known: Container[str], rows: int | None) -> None:
        names = [port.name for port in self._given]
        if (
            not isinstance(given, Mapping)
            or given.keys() - names
            or any(n not in given and n not in known for n in names)
        ):
            got = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise ValueError(f"given must be a dict of the inputs that hold for a whole sequence, {names}; got {got}.")
        for port in self._given:
            if port.name in given:
                lines[:, self._map.in_line(port.name)] = as_rows(port, given[port.name], rows)

    def unpack(self, lines: Array, batched: bool) -> State:
        """The result's arrays are views of `lines`, which the caller gives up."""
        state = State.__new__(State)
        state._origin, state._lines = self, (lines, batched)
        return state

    def pack_gradient(self, dstate: Mapping[str, Any] | None, rows: int | None) -> Array:
        """Where a line holds an element twice, the state is read from the first."""
        lines = np.zeros((1 if rows is None else rows, self.size), self.dtype)
        if dstate is not None:
            visible, places = np.zeros((len(lines), self._map.visible), self.dtype), self._map.places
            lines[:, slice(None) if places is None else places] = self._fill(visible, dstate, rows, "dstate")
        return lines

    def unpack_gradient(self, lines: Array, batched: bool) -> State:
        if self._map.places is not None:
            visible = np.zeros((len(lines), self._map.visible), self.dtype)
            np.add.at(visible, (slice(None), self._map.sources), lines)
            lines = self._in_line_order(visible)
        return self.unpack(lines, batched)

    def frames_with_resets(self, resets: Array, frames: int | None = None) -> Array:
        """From a flag for each step to one for each of the engine's frames."""
        if reason := self._program.why_no_resets:
            raise ValueError(f"This model takes no resets, since {reason}. Run each episode as a row of its own.")
        hop = self._program.timing.hop
        if hop > 1 and np.count_nonzero(resets[::hop]) < np.count_nonzero(resets):
            raise ValueError(f"resets can be True only at a multiple of the model's hop, {hop}.")
        flags = resets[::hop][:frames]
        return (
            np.ascontiguousarray(flags)
            if frames is None
            else np.pad(flags, ((0, frames - len(flags)), (0, 0))).copy("C")
        )

    def split(self, lines: Array, batched: bool) -> dict[str, Array]:
        if self._map.places is not None:
            lines = lines[:, self._map.places]
        lead, arrays = (len(lines),) if batched else (), self._map.arrays
        return {name: lines[:, at].reshape(lead + arrays[name].shape) for name, at in self._map.columns.items()}


def as_rows(port: Port, value: Any, rows: int | None) -> Array:
    """An input that holds for a whole sequence, as (rows, size), or as (1, size) if it serves every row."""
    array = as_numbers(port.name, value)
    wanted = tuple(rows or 1 if axis == port.batch_axis else size for axis, size in enumerate(port.shape))
    if port.batch_axis is not None and array.shape == wanted:
        array = np.moveaxis(array, port.batch_axis, 0)
    elif not (fits(array.shape, port.shape) or (array.shape[:1] == (rows,) and fits(array.shape[1:], port.shape))):
        raise ValueError(f"{port.name!r} holds for a whole sequence, and must have shape {wanted}, got {array.shape}.")
    return array.reshape(-1, port.size)
