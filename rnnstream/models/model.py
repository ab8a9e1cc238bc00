"""What every model can do, whether it was built from layers or loaded from a file."""

import json
import math
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from rnnstream.common import container
from rnnstream.common.arrays import Array, Shape, as_count, as_exact, check_layout, read_only
from rnnstream.engine.plan import Plan
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.plan import DTYPES, FORMS
from rnnstream.graph.program import Program
from rnnstream.models import backprop, padded, portable
from rnnstream.models.backprop import Gradients, one_or_all
from rnnstream.models.binder import Binder
from rnnstream.models.pool import Pool
from rnnstream.models.state import State, StateLayout
from rnnstream.models.stream import Stream


class Result(NamedTuple):
    y: Any  # an array, or a dict of arrays by name if the model has several outputs
    state: State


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

    _is_traced = False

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
        return MappingProxyType(self._weight_arrays)

    @property
    def _input_ports(self) -> list[Port]:
        return self._graph.inputs

    @property
    def _output_ports(self) -> list[Port]:
        """Empty where no rule has found their axes."""
        return self._graph.outputs

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shape of one frame of each input that is a sequence."""
        return {port.name: port.shape for port in self._input_ports}

    @property
    def given(self) -> dict[str, Shape]:
        """The shape of each input that holds for a whole sequence."""
        return {port.name: port.shape for port in self._graph.given}

    @property
    def hop(self) -> int:
        """The steps of input after which the model repeats. A stream takes a multiple of it."""
        return self._program.timing.hop

    @property
    def latency(self) -> int | None:
        """The steps of its first output by which the model looks ahead, or None if that is unbounded."""
        return self._program.latency

    @property
    def delay(self) -> int | None:
        """For a model from samples to samples: by how many its stream is late. None if that is not known."""
        if "delay" in self._metadata:
            return as_count('metadata["delay"]', self._metadata["delay"], 0)
        sizes, overlaps = (
            [list(map(math.prod, side.values())) for side in (self.inputs, self.outputs)],
            self._graph.overlaps,
        )
        if self.latency is None or len(sizes[0]) != 1 or len(sizes[1]) != 1 or sum(map(bool, overlaps)) > 1:
            return None
        return self.latency * sizes[1][0] + sum(overlaps) if sum(overlaps) or sizes == [[1], [1]] else None

    @property
    def outputs(self) -> dict[str, Shape]:
        return {port.name: port.shape for port in self._graph.outputs}

    @property
    def initial_state(self) -> State:
        state = self._state_layout.unpack(self._state_layout.initial.copy(), False)
        for port in self._graph.given:
            del state._arrays[port.name]
        return state

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return a model with some or all weights replaced by copies of these."""
        merged, dtype = self._weight_arrays.copy(), self.dtype
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict with keys from {list(merged)}, got {type(weights).__name__}.")
        for name, array in weights.items():
            if name not in merged:
                raise KeyError(f"The model has no weight {name!r}; it has {list(merged)}.")
            merged[name] = read_only(as_exact(name, array, dtype, merged[name].shape).copy("K"))
        model = self._rebuilt(merged, self._precision)
        model.__dict__["_weight_arrays"] = merged
        return model

    def with_precision(self, precision: Any) -> Self:
        """Return the model in "float32", "float64", "int16" or "int8"."""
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
            draft.write_bytes(portable.pack(self, description, arrays))

    def _copy(self, **changes: Any) -> Self:
        copy = type(self).__new__(type(self))
        copy.__dict__ = self.__getstate__() | changes
        if "_program" in self.__dict__ and copy._precision == self._precision:
            copy.__dict__["_program"] = self._program
        return copy

    def run(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
        resets: Any = None,
    ) -> Result:
        """Run whole sequences, and return their outputs and final state.

        Parameters
        ----------
        x : array_like
            A batch in `layout`, or one sequence of shape (steps, *frame). Several inputs are a dict by name.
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
        resets : boolean array_like, optional
            Shaped like `mask`. A row starts each frame that is marked True from the initial state.
        """
        program, threads = self._program, as_count("threads", threads)
        if program.has_one_frame_for_each_step:
            y, lines, batched = self._binder.run(x, state, max_ts_length, mask, resets, layout, self._layout, threads)
            return Result(y, self._state_layout.unpack(lines, batched))
        call = padded.read_call(self._binder, x, max_ts_length, mask, layout, self._layout, resets)
        states = self._state_layout
        lines = states.pack(state, call.where.batch, call.given)
        try:
            y = padded.run(program, self._binder, states, call, lines, threads)
        except padded.OddLengthError as error:
            return self._at_odd_length(error, "run", x, state, max_ts_length, mask, layout, threads, resets)  # type: ignore[no-any-return]
        return Result(one_or_all(y), states.unpack(lines, call.where.batch is not None))

    def _at_odd_length(self, error: ValueError, method: str, x: Any, state: Any, *arguments: Any) -> Any:
        raise ValueError(*error.args) from None

    def __call__(self, x: Any) -> Any:
        """Inside `from_function`: advance by one frame. Each call there has its own state."""
        for value in x.values() if isinstance(x, Mapping) else [x]:
            if hasattr(value, "call_model"):
                return value.call_model(self, x)
        raise TypeError("A model can be called only on a frame inside from_function. Use run() or stream().")

    def vjp(
        self,
        x: Any,
        state: Mapping[str, Any] | None = None,
        max_ts_length: Any = None,
        mask: Any = None,
        layout: str | None = None,
        threads: int = 1,
        resets: Any = None,
    ) -> tuple[Result, Callable[..., Gradients]]:
        """Run as `run` does, and also return `pullback(dy, dstate=None)`, which gives the gradients."""
        if FORMS[self._precision] != FORMS["float32"]:
            raise NotImplementedError('vjp needs float32 or float64. Train with_precision("float32").')
        try:
            y, final, pullback = backprop.vjp(
                self, x, state, max_ts_length, mask, layout, as_count("threads", threads), resets
            )
        except padded.OddLengthError as error:
            return self._at_odd_length(error, "vjp", x, state, max_ts_length, mask, layout, threads, resets)  # type: ignore[no-any-return]
        return Result(y, final), pullback

    def to_torch(self) -> Any:
        """Return a module of stock PyTorch modules with the same weights, whose `forward(x)` gives `run(x).y`."""
        raise NotImplementedError("to_torch needs a model made of layers. An imported one has its source for that.")

    def stream(
        self,
        batch: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        given: Mapping[str, Any] | None = None,
        threads: int = 1,
        carry: bool = False,
        delayed: bool = False,
    ) -> Stream:
        """Open a stream, whose frames have a leading axis of `batch` rows if that is given.

        `given` has the inputs that hold for the whole sequence.
        `carry=True` lets a model that ends in `Last` stream, with an output for every frame.
        `delayed=True` lets one that looks ahead stream: its outputs come `latency` steps late, after zeros.
        """
        return Stream(self, self._open(carry, delayed), batch, state, given, threads)

    def pool(self, threads: int = 1, *, carry: bool = False, delayed: bool = False) -> Pool:
        """Open a pool, in which streams come and go, and any of them advance together as one batch."""
        return Pool(self, self._open(carry, delayed), threads)

    def why_not_stream(self, carry: bool = False, delayed: bool = False) -> str | None:
        """The reason why `stream` would refuse this model, or None."""
        program = self._program
        if program.why_unbounded:
            return f"{program.why_unbounded}. Use run()."
        if program.why_windowed and not carry:
            return program.why_windowed + " It also looks ahead, so that needs delayed=True." * bool(program.delay)
        if program.delay and not delayed:
            return (
                f"{program.who_looks_ahead} looks ahead. Use run(), or stream(delayed=True) for outputs that come "
                f"{program.delay} steps late."
            )
        return None

    def _can_stream(self) -> bool:
        return self.why_not_stream(delayed=True) is None

    def _open(self, carry: bool, delayed: bool) -> Binder:
        if reason := self.why_not_stream(carry, delayed):
            raise ValueError(f"This model cannot stream: {reason}")
        return self._stream_binder

    @cached_property
    def _weight_arrays(self) -> dict[str, Array]:
        return self._named_weights()

    @cached_property
    def _program(self) -> Program:
        return Program(self._build_graph())

    @property
    def _graph(self) -> Graph:
        return self._program.graph

    def _graph_for(self, width: int) -> Graph:
        """For frames of this width, which matters to a layer that has no size of its own."""
        return self._graph

    @cached_property
    def _state_layout(self) -> StateLayout:
        states = StateLayout(self._program, self.dtype, self._weight_arrays, self._is_traced)
        if self._program.timing.lead:
            states.initial = states.initial.copy()
            padded.run_lead(self._program.timing, self._plan, states.initial)
        return states

    def _new_plan(self, streaming: bool) -> Plan:
        scheduled = self._program.schedule(self.dtype.itemsize, streaming)
        return scheduled.load(self._weight_arrays, FORMS[self._precision])

    @cached_property
    def _plan(self) -> Plan:
        return self._new_plan(False)

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self._graph, self.dtype, self._plan, self._state_layout)

    @cached_property
    def _stream_binder(self) -> Binder:
        timing, has_collapsed = self._program.timing, self._program.schedule(self.dtype.itemsize, False).collapsed
        plan = self._new_plan(True) if has_collapsed else self._plan
        return Binder(timing.graph, self.dtype, plan, self._state_layout, timing.slots)

    def __del__(self) -> None:
        """States that outlive the model must not keep its weights, which they need only for their fingerprint."""
        if "_state_layout" in self.__dict__ and not sys.is_finalizing():
            self.__dict__.pop("_binder", None)
            self.__dict__.pop("_stream_binder", None)
            if still_used := weakref.ref(self.__dict__.pop("_state_layout"))():
                still_used.let_go_of_weights()

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights are particular to this processor, so they are left out and rebuilt."""
        state = self.__dict__.copy()
        for name in _cached_names(type(self)).intersection(state):
            del state[name]
        return state


@cache
def _cached_names(kind: type) -> set[str]:
    return {name for name in dir(kind) if isinstance(getattr(kind, name, None), cached_property)}
