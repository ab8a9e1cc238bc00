"""From any program on traced tensors to a model. Each reader of a format is such a source."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.graph.frame import Graph, Port
from rnnstream.graph.lengths import Length, NoRuleError, T
from rnnstream.models.graph_model import GraphModel
from rnnstream.models.model import Model
from rnnstream.models.per_length import PerLengthModel
from rnnstream.tracing import along_time, layout
from rnnstream.tracing.elementwise import exact
from rnnstream.tracing.lowering import Memory, lower
from rnnstream.tracing.sizes import BATCH, Size
from rnnstream.tracing.tensor import Operand, Place, Tensor
from rnnstream.tracing.tracer import BatchError, Tracer, active
from rnnstream.tracing.walk import InconsistentError

# A source that no rule covers is traced at the first of these that it takes, to show its ports and what is unsupported.
EXAMPLE_LENGTHS = (64, 1024, 16000)


class Input(NamedTuple):
    """`shape` has 1 for the batch. For time it has the length that the source has written in, or else 0."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any] = FLOAT32
    time_axis: int | None = None
    batch_axis: int | None = None
    clock: int = 0  # inputs with the same one have the same length


class Trace(NamedTuple):
    tracer: Tracer
    inputs: dict[str, Array]  # one frame's addresses
    outputs: dict[str, Tensor]
    is_of_one_length: bool


class Source(ABC):
    """Without any time axis, its inputs are one frame."""

    def __init__(self, inputs: list[Input], batch_is_one: bool = False) -> None:
        self.inputs, self.batch_is_one = inputs, batch_is_one
        self.sequences = [port for port in inputs if port.time_axis is not None]
        self.example_lengths = [
            {p.name: p.shape[p.time_axis or 0] or n for p in self.sequences} for n in EXAMPLE_LENGTHS
        ]
        self.pairs: Mapping[str, str] = {}  # for each input that is state, the output that is its next value

    @abstractmethod
    def run(self, inputs: dict[str, Tensor]) -> Mapping[str, Operand]:
        """The program, under the active tracer."""

    def choose_pairs(self, trace: Trace) -> Mapping[str, str]:
        return self.pairs

    def trace(self, steps: Mapping[str, int] | None = None) -> Trace:
        """With `steps`, time is an ordinary axis of that length in each sequence."""
        written = {port.clock: port.shape[port.time_axis or 0] for port in self.sequences if steps is None}
        return self.record(
            Tracer({clock: count for clock, count in written.items() if count}, self.batch_is_one), steps
        )

    def record(self, tracer: Tracer, steps: Mapping[str, int] | None = None) -> Trace:
        frames, tensors = {}, {}
        with tracer.active():
            for name, shape, dtype, time, batch, clock in self.inputs:
                shape = tuple((steps[name] if steps else 1) if axis == time else n for axis, n in enumerate(shape))
                is_sequence = steps is not None or not self.sequences or time is not None
                frames[name] = tracer.new_value(math.prod(shape), is_sequence).reshape(shape)
                tracer.inputs[len(tracer.sizes) - 1] = name
                places = [Place(batch, BATCH)] if batch is not None else []
                places += [Place(time, Size(Length(T.values, 1, clock)))] if time is not None and steps is None else []
                tensors[name] = Tensor(frames[name], dtype, tuple(sorted(places, key=lambda place: place.axis)))
            outputs = {}
            for name, result in self.run(tensors).items():
                tracer.name = f"output {name!r}"
                outputs[name] = along_time.settled(exact(layout.as_tensor(result)))
        return Trace(tracer, frames, outputs, steps is not None)

    def lowered(self, trace: Trace, along: bool) -> Graph:
        self.pairs = pairs = self.choose_pairs(trace)
        memories = {name: Memory(trace.inputs[name], trace.outputs[pairs[name]].addresses) for name in pairs}
        with trace.tracer.active():
            for name in pairs:
                if (batch := trace.outputs[pairs[name]].batch) and batch.order:
                    raise BatchError(f"its state {name!r} has the rows of the batch in another order")
                if trace.outputs[pairs[name]].time:
                    raise NoRuleError(f"its state {name!r} continues from a sequence")
            ports = (
                self.input_ports() if along else [Port(name, 0, frame.shape) for name, frame in trace.inputs.items()]
            )
            inputs = [(port, trace.inputs[port.name]) for port in ports if port.name not in pairs]
            if not any(port.length for port, _ in inputs):
                raise ValueError("No input is left to carry the frames.")
            # Where the state is the only result, it is the output too.
            names = [name for name in trace.outputs if name not in pairs.values()] or list(trace.outputs)
            outputs = [self._output(name, trace.outputs[name], along, trace.tracer) for name in names]
            return lower(trace.tracer, inputs, outputs, memories, along)

    def input_ports(self) -> list[Port]:
        ports = []
        for name, shape, _, time, batch, clock in self.inputs:
            frame = tuple(size for axis, size in enumerate(shape) if axis != time)
            ports.append(Port(name, 0, frame, time, batch, None if time is None else Length(T.values, 1, clock)))
        return ports

    def _output(self, name: str, y: Tensor, along: bool, tracer: Tracer) -> tuple[Port, Array]:
        tracer.name = f"output {name!r}"
        if not y.addresses.size:
            raise InconsistentError(f"Its {tracer.name} is empty.")
        if y.batch and y.batch.order:
            raise BatchError(f"{tracer.name} has the rows of the batch in another order")
        if not self.sequences:
            return Port(name, 0, y.addresses.shape), y.addresses
        first = self.sequences[0]
        y = _with_batch_apart(y, first.time_axis == 0)
        y = along_time.on_own_axis(y) if y.time else y
        shape, time, batch = y.addresses.shape, y.time and y.time.axis, y.batch and y.batch.axis
        if batch is None and first.batch_axis is not None and self.batch_is_one:
            # The one row has been written into a shape, so go by where the input has it.
            units = [axis for axis, size in enumerate(shape) if size == 1 and axis != time]
            batch = first.batch_axis if first.batch_axis in units else next(iter(units), None)
        frame, length = tuple(size for axis, size in enumerate(shape) if axis != time), y.length if y.time else None
        return Port(name, 0, frame, time, batch, length if along else T, y.flipped), y.addresses

    def at_lengths(self, steps: Mapping[str, int]) -> tuple[Graph, Mapping[str, Array]]:
        trace = self.trace(steps)
        return self.lowered(trace, False), trace.tracer.weights

    def model(self, precision: str | None, default_layout: str | None = None) -> Model:
        """By default it is in float32, unless the source needs more."""
        time = self.sequences[0].time_axis if self.sequences else 0
        arrangement = default_layout or {0: "TNS", 1: "NTS"}.get(time or 0, "NST")
        try:
            trace = self.trace()
            graph = self.lowered(trace, bool(self.sequences))
            return self.noted(
                GraphModel(graph, trace.tracer.weights, _precision_for(trace, precision), arrangement, self)
            )
        except (NoRuleError, InconsistentError) as error:
            if not self.sequences:
                raise
            reason = str(error)
        while True:
            try:
                trace = self.trace(self.example_lengths[0])
                graph = self.lowered(trace, False)
                break
            except InconsistentError:
                self.example_lengths = [steps for steps in self.example_lengths if steps != self.example_lengths[0]]
                if not self.example_lengths:
                    raise
        ports = [port for port in self.input_ports() if port.name not in self.pairs]
        inputs = Graph(
            inputs=[port for port in ports if port.length], given=[port for port in ports if not port.length]
        )
        model = PerLengthModel(self, inputs, reason, _precision_for(trace, precision), arrangement, {})
        return self.noted(model).with_example(GraphModel(graph, trace.tracer.weights, model.precision))

    def noted[Kind: Model](self, model: Kind) -> Kind:
        """With what the source states in its metadata."""
        notes: dict[str, Any] = {"state_outputs": dict(self.pairs)} if self.pairs else {}
        if self.sequences and (window := self.sequences[0].shape[self.sequences[0].time_axis or 0]):
            notes["window"] = window
        return model.with_metadata(notes) if notes else model


def _precision_for(trace: Trace, precision: str | None) -> str:
    reason = trace.tracer.needs_float64
    if reason and precision not in (None, "float64"):
        raise ValueError(f'{reason}, which float32 would round. Load it with dtype="float64".')
    return precision or ("float64" if reason or trace.tracer.prefers_float64 else "float32")


def _with_batch_apart(y: Tensor, time_is_first: bool) -> Tensor:
    """Where a source folds the batch into another axis, a batch of several rows gets an axis of its own."""
    batch = y.batch
    if not batch or y.shape[batch.axis] in (BATCH, 1):
        return y
    size, on_axis = y.addresses.shape[batch.axis], [place for place in y.places if place.axis == batch.axis]
    # Where the arrangement of a call would put it anyway, one row keeps the source's own shape.
    is_leading = y.places[0] is batch and batch.axis == 0 and batch.inner == size and not (y.time and time_is_first)
    if is_leading or (time_is_first and on_axis == [y.time, batch] and batch.inner == size):
        return y.without(batch)
    factors: list[Any] = []
    for place in on_axis:
        factors += [size // place.inner] * (size > place.inner) + [
            1 if place is batch and active().batch_is_one else place.size
        ]
        size = place.inner
    return layout.reshape(y, [*y.shape[: batch.axis], *factors, *[size] * (size > 1), *y.shape[batch.axis + 1 :]])  # type: ignore[no-any-return]
