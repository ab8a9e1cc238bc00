"""What every model can do, whether it was built from layers or loaded from a file."""

import json
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from rnnstream.common import container
from rnnstream.common.arrays import Array, Shape, as_count, as_exact, as_lengths, read_only
from rnnstream.engine.plan import Plan
from rnnstream.engine.replay import Replay, form_of, is_read_in_place
from rnnstream.graph.compile import compile_graph, frame_by_frame
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.schedule import collapsed_values
from rnnstream.graph.steps import DTYPES
from rnnstream.models.pool import Pool
from rnnstream.models.runner import Runner
from rnnstream.models.sequences import Sequences, check_layout
from rnnstream.models.state import State, StateLayout
from rnnstream.models.stream import Stream

MOST_REPLAYS = 256


class Result(NamedTuple):
    y: Any  # an array, or a dict of arrays by name if the model has several outputs
    state: State


class Gradients(NamedTuple):
    x: Array | None  # None for tokens, or if it was not asked for
    state: State
    weights: dict[str, Array]


def check_precision(precision: Any) -> str:
    try:
        name = precision if isinstance(precision, str) and precision in DTYPES else np.dtype(precision).name
    except TypeError:
        name = ""
    if name not in DTYPES:
        raise ValueError(f"The precision must be one of {list(DTYPES)}, got {precision!r}.")
    return name


class Model(ABC):
    """A network and its weights. It never changes, so threads and streams may share it."""

    def __init__(self, precision: Any, layout: Any) -> None:
        self._precision, self._layout = check_precision(precision), check_layout(layout)
        self._metadata: dict[str, Any] = {}

    @abstractmethod
    def _describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What `save` writes: a description for JSON, and arrays."""

    @abstractmethod
    def _build_graph(self) -> Graph: ...

    @abstractmethod
    def _named_weights(self) -> dict[str, Array]: ...

    @abstractmethod
    def _rebuilt(self, weights: Mapping[str, Array], precision: str) -> Self:
        """A copy with all these weights, whose names and shapes are known to be right."""

    @property
    def precision(self) -> str:
        return self._precision

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of outputs and state."""
        return DTYPES[self._precision]

    @property
    def layout(self) -> str:
        """The order of axes that `run` and `vjp` expect by default: T is time, N the batch, S the features."""
        return self._layout

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Notes from the file, such as "sample_rate"."""
        return MappingProxyType(self._metadata)

    @property
    def weights(self) -> Mapping[str, Array]:
        """Read-only arrays by name."""
        return MappingProxyType(self._named_weights())

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shape of one frame of each input."""
        return {port.name: port.shape for port in self._input_ports}

    @property
    def outputs(self) -> dict[str, Shape]:
        return {port.name: port.shape for port in self._graph.outputs}

    @property
    def initial_state(self) -> State:
        return self._state_layout.unpack(self._state_layout.initial.copy(), False)

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return a model with some or all weights replaced by copies of these."""
        merged = self._named_weights()
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict with keys from {list(merged)}, got {type(weights).__name__}.")
        for name, array in weights.items():
            if name not in merged:
                raise KeyError(f"The model has no weight {name!r}; it has {list(merged)}.")
            merged[name] = read_only(as_exact(name, array, self.dtype, merged[name].shape).copy("K"))
        return self._rebuilt(merged, self._precision)

    def with_precision(self, precision: Any) -> Self:
        """Return the model in "float32", "float64" or "int16"."""
        precision = check_precision(precision)
        dtype = DTYPES[precision]
        weights = {
            name: array if array.dtype == dtype else read_only(array.astype(dtype))
            for name, array in self._named_weights().items()
        }
        return self._rebuilt(weights, precision)

    def with_layout(self, layout: str) -> Self:
        """Return the model with another default layout."""
        return self._copy(_layout=check_layout(layout))

    def with_metadata(self, metadata: Mapping[str, Any]) -> Self:
        """Return the model with these notes added. They must be fit for JSON, and `save` keeps them."""
        return self._copy(_metadata=json.loads(json.dumps({**self._metadata, **metadata})))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file that `load` reads on any machine. A failed save leaves the old file as it was."""
        if (suffix := os.path.splitext(path)[1]).lower() in container.FOREIGN_SUFFIXES:
            raise ValueError(
                f"Cannot save {path}: {suffix} names another format. Choose a name ending in .safetensors."
            )
        description, arrays = self._describe()
        description.update(precision=self._precision, layout=self._layout, metadata=self._metadata)
        with container.AtomicFile(path) as draft:
            draft.write_bytes(container.pack("model", description, arrays))

    def _copy(self, **changes: Any) -> Self:
        copy = type(self).__new__(type(self))
        copy.__dict__.update(self.__getstate__(), **changes)
        return copy

    def run(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
    ) -> Result:
        """Run whole sequences, and return their outputs and final state.

        Parameters
        ----------
        x : array_like
            A batch in `layout`, or one sequence of shape (steps, *frame).
        state : State or dict, optional
            Where to start; left unchanged. `initial_state` by default.
        max_ts_length : int or array_like of shape (batch,), optional
            Each row's length. Later frames are never read, and their outputs are zero.
        mask : boolean array_like, optional
            Shaped like `x` without its features. A row skips the frames marked False.
        layout : {"TNS", "NTS", "NST"}, optional
            `self.layout` by default.
        threads : int
            The most threads to use. The result does not depend on it.
        """
        states, threads = self._state_layout, as_count("threads", threads)
        form = form_of(x, layout) if mask is None else None
        if replay := self._replays.get(form):
            lengths = None if max_ts_length is None else as_lengths(max_ts_length, replay.steps, replay.rows)
            lines = states.pack(state, replay.batch)
            return Result(replay.run(x, lines, lengths, threads), states.unpack(lines, replay.batch is not None))
        graph, dtype = self._graph, self.dtype
        call = Sequences(graph.inputs, x, layout, self._layout, max_ts_length, mask, dtype)
        lines = states.pack(state, None if call.batch is None else call.rows)
        results, frames = {}, call.inputs
        for port in graph.outputs:
            results[port.name], written = call.new_output(port, port.value in self._collapsed, dtype)
            frames.append(written)
        self._plan.run(frames, lines, call.steps, call.lengths, call.mask, threads)
        y, batched = results if len(results) > 1 else results[port.name], call.batch is not None
        if form and len(frames) == 2 and is_read_in_place(x, frames[0]):
            if len(self._replays) >= MOST_REPLAYS:
                self._replays.clear()
            self._replays[form] = Replay(self._plan, frames, results[port.name], port.value in self._collapsed, batched)
        return Result(y, states.unpack(lines, batched))

    def vjp(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
    ) -> tuple[Result, Callable[..., Gradients]]:
        """Run as `run` does, and also return `pullback(dy, dstate=None)`, which gives the gradients."""
        raise NotImplementedError("vjp needs a model made of layers; an imported graph only runs forward.")

    def stream(
        self, batch: int | None = None, *, state: Mapping[str, Any] | None = None, threads: int = 1, carry: bool = False
    ) -> Stream:
        """Open a stream, whose frames have a leading axis of `batch` rows if that is given.

        `carry=True` lets a model that ends in `Last` stream, with an output for every frame.
        """
        return Stream(self, self._open(carry), batch, state, threads)

    def pool(self, threads: int = 1, *, carry: bool = False) -> Pool:
        """Open a pool, in which streams come and go, and any of them advance together as one batch."""
        return Pool(self, self._open(carry), threads)

    def why_not_stream(self, carry: bool = False) -> str | None:
        """The reason why `stream` would refuse this model, or None."""
        for node in self._graph.nodes:
            if node.options.get("reverse"):
                return f"{node.name} reads its input backwards, so it needs frames that have not arrived. Use run()."
        for node in self._graph.nodes:
            if node.op == "last" and not (carry or node.options.get("carry")):
                return (
                    f"{node.name} keeps only a window's last step, so the model was trained on windows from a fresh "
                    "state. Use run() on each window, or stream(carry=True) to carry the state on regardless."
                )
        return None

    def _open(self, carry: bool) -> Runner:
        if reason := self.why_not_stream(carry):
            raise ValueError(f"This model cannot stream: {reason}")
        return self._runner

    @property
    def _input_ports(self) -> list[Port]:
        return self._graph.inputs

    @cached_property
    def _graph(self) -> Graph:
        return self._build_graph()

    @cached_property
    def _collapsed(self) -> set[int]:
        return collapsed_values(self._graph)

    @cached_property
    def _state_layout(self) -> StateLayout:
        return StateLayout(self._graph, self.dtype, self._named_weights())

    @cached_property
    def _plan(self) -> Plan:
        return compile_graph(self._graph, self._precision)

    @cached_property
    def _replays(self) -> dict[Hashable, Replay]:
        """Reading the arguments of `run` takes longer than a small model does, so it is done once for each form."""
        return {}

    @cached_property
    def _runner(self) -> Runner:
        plan = compile_graph(frame_by_frame(self._graph), self._precision) if self._collapsed else self._plan
        return Runner(plan, self._graph.inputs, self._graph.outputs, self._state_layout)

    def __del__(self) -> None:
        """States that outlive the model must not keep its weights, which they need only for their fingerprint."""
        if "_state_layout" in self.__dict__ and not sys.is_finalizing():
            self.__dict__.pop("_runner", None)
            if still_used := weakref.ref(self.__dict__.pop("_state_layout"))():
                still_used.let_go_of_weights()

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights are particular to this processor, so they are left out and rebuilt."""
        cached = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in cached}
