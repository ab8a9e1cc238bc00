"""From an ONNX file to a model: tracing one frame, or a short sequence from which the frame is found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rnnstream.common.arrays import Array, Shape
from rnnstream.formats.advice import MissingArgumentsError
from rnnstream.formats.onnx.call import UnsupportedError
from rnnstream.formats.onnx.file import attributes, opset_of, read_model
from rnnstream.formats.onnx.interpreter import Interpreter, MissingConstantError
from rnnstream.formats.onnx.lengths import Visit, check_no_thresholds
from rnnstream.formats.onnx.pairing import evident_pairs
from rnnstream.formats.onnx.signature import Blank, Request, Signature, declared_shape
from rnnstream.graph.frame import Graph, Port
from rnnstream.models.graph_model import GraphModel, WindowModel
from rnnstream.models.model import Model
from rnnstream.tracing.lowering import lower
from rnnstream.tracing.simplify import needed
from rnnstream.tracing.tracer import LONGEST_TRACE, Memory, NotFrameWiseError, Tensor, TooShortError, Tracer

SHORTEST_PROBE = 7
WINDOW_PROBES = (64, 1024, 16000)


def load_onnx(path: Path, precision: Any, **arguments: Any) -> Model:
    model = import_onnx(read_model(path), Request(str(path), **arguments), precision)
    rate = np.ravel(arguments.get("constants", {}).get("sr", []))
    return model.with_metadata({"sample_rate": int(rate[0])}) if rate.size == 1 else model


def import_onnx(proto: onnx.ModelProto, request: Request, precision: Any) -> Model:
    source = Source(proto, Signature(proto.graph, request))
    if request.time_axis is not None:
        model = _sequence_model(source, precision)
        _check_rows_apart(source, model.with_precision("float32") if precision == "int16" else model)
        return model
    model = GraphModel(source.frame_graph(), precision)
    return model.with_metadata({"state_outputs": source.pairs}) if source.pairs else model


def _sequence_model(source: "Source", precision: Any) -> Model:
    ports = source.ports()
    layout = {0: "TNS", 1: "NTS"}.get(ports[0].time_axis or 0, "NST")
    try:
        return GraphModel(source.streaming_graph(), precision, layout)
    except NotFrameWiseError as error:
        reason = str(error)
    *shorter, longest = [source.signature.declared_steps] if source.signature.declared_steps else WINDOW_PROBES
    for steps in shorter:
        try:
            return WindowModel(source.window_graph, steps, ports, reason, precision, layout)
        except ValueError:
            continue  # too short for its strides
    return WindowModel(source.window_graph, longest, ports, reason, precision, layout)


def _check_rows_apart(source: "Source", model: Model) -> None:
    """We run each row alone. Where the file leaves the batch size open, that must be what it means by a batch."""
    signature, request = source.signature, source.signature.request
    ports = [port for port in source.ports() if port.batch_axis is not None and port.name not in request.shapes]
    if len(ports) < len(signature.time_axes):
        return
    steps = model.example_steps if isinstance(model, WindowModel) else signature.declared_steps or SHORTEST_PROBE
    shapes = {p.name: signature.shape_at(p.name, steps, p.batch_axis) for p in ports}
    rng = np.random.default_rng(0)
    x = {name: rng.random(shape) for name, shape in shapes.items()}
    for port in ports:
        if signature.is_integer(port.name):
            x[port.name] = x[port.name].round()
        else:
            # NaN shows in all that it touches, even through a maximum or a threshold.
            np.moveaxis(x[port.name], port.batch_axis or 0, 0)[1] = np.nan
    try:
        wide = Source(
            source.model, Signature(source.model.graph, replace(request, shapes={**request.shapes, **shapes}))
        )
        together = GraphModel(wide.lowered(wide.trace(steps, as_window=True)), model.precision).stream().step(x)
    except (ValueError, IndexError):
        return  # the file has no batch of two
    apart = model.run(x).y
    for name in model.outputs:
        a, b = (np.ravel(y[name] if isinstance(y, dict) else y) for y in (apart, together))
        finite = np.isfinite(a)
        if a.size != b.size or not np.allclose(a[finite], b[finite], 0, 1e-3 * np.abs(a[finite]).max(initial=0)):
            single = {name: signature.shape_at(name, steps) for name in shapes}
            problem = f"The rows of a batch affect each other or interleave in {name!r}, so its size must be fixed."
            request.refuse(problem, {"shapes": {**request.shapes, **single}})


@dataclass
class Trace:
    tracer: Tracer
    inputs: dict[str, Array]  # one frame's addresses
    outputs: dict[str, Array]
    visits: list[Visit]


@dataclass
class Source:
    model: onnx.ModelProto
    signature: Signature
    pairs: dict[str, str] = field(default_factory=dict)  # as the last trace had them

    def ports(self) -> list[Port]:
        """The inputs that have a time axis."""
        ports = []
        for name, time in self.signature.time_axes.items():
            shape, batch = self.signature.shapes[name], int(time == 0)
            is_free = isinstance([*(declared_shape(self.signature.inputs[name]) or ()), 0, 0][batch], str)
            has_batch = shape[batch : batch + 1] == (1,) and (
                time or len(shape) > 2 or is_free or self.signature.is_integer(name)
            )
            ports.append(Port(name, 0, shape[:time] + shape[time + 1 :], time, batch if has_batch else None))
        if not ports:
            raise ValueError("No input is left to carry the time axis.")
        return ports

    def trace(self, steps: int = 0, as_window: bool = False, shapes: Mapping[str, Shape] | None = None) -> Trace:
        signature, tracer = self.signature, Tracer(0 if as_window else steps, "the inputs")
        frames, tensors = {}, {}
        for name, shape in (shapes or signature.shapes).items():
            time = None if as_window else signature.time_axes.get(name)
            shape = tuple(size or steps for axis, size in enumerate(shape) if axis != time)
            frames[name] = tracer.new_value(math.prod(shape)).reshape(shape)
            if tracer.steps and time is None:
                tracer.once.add(len(tracer.sizes) - 1)
            tensors[name] = Tensor(
                frames[name] if time is None else tracer.over_time(frames[name], time), signature.is_integer(name)
            )
        interpreter = Interpreter(tracer, opset_of(self.model))
        try:
            results = interpreter.run(self.model.graph, {**tensors, **signature.constants})
        except MissingConstantError as error:
            if any(frames[name].size > 8 for name in error.inputs):
                raise UnsupportedError(f"{error}: shapes and branches must not depend on the data.") from None
            signature.request.refuse(f"{error}.", {"constants": signature.with_constants(sorted(error.inputs))})
        outputs = {port.name: result.addresses for port, result in zip(self.model.graph.output, results, strict=True)}
        return Trace(tracer, frames, outputs, interpreter.visits)

    def state_pairs(self, trace: Trace) -> Mapping[str, str]:
        request = self.signature.request
        candidates = {name: frame for name, frame in trace.inputs.items() if name not in self.signature.time_axes}
        if request.state is not None:
            for source, target in request.state.items():
                if source not in candidates or target not in trace.outputs:
                    raise ValueError(
                        f"state pairs {source!r} with {target!r}, but the variable inputs are {list(candidates)} "
                        f"and the outputs {list(trace.outputs)}."
                    )
                if candidates[source].size != trace.outputs[target].size:
                    raise ValueError(
                        f"state pairs {source!r} of shape {candidates[source].shape} "
                        f"with {target!r} of shape {trace.outputs[target].shape}."
                    )
            return request.state
        if len(trace.inputs) == 1:
            return {}
        pairs = evident_pairs(trace.tracer, candidates, trace.outputs)
        likely, rest = dict(pairs), [name for name in trace.inputs if name not in pairs]
        # Exporters put the frame before the state, and keep the order of both.
        for source in (
            reversed(rest[1:] if rest[0] in candidates else [name for name in rest if name in candidates])
            if rest
            else ()
        ):
            fitting = [
                o
                for o, a in trace.outputs.items()
                if o not in likely.values() and a.shape == trace.inputs[source].shape
            ]
            if fitting:
                likely[source] = fitting[-1]
        if likely != pairs:
            ordered = {name: likely[name] for name in trace.inputs if name in likely}
            request.refuse(
                "The graph does not show for certain which inputs are state.", {"state": ordered}, {"state": {}}
            )
        return pairs

    def lowered(self, trace: Trace, ports: list[Port] | None = None) -> Graph:
        pairs, tracer = self.state_pairs(trace), trace.tracer
        self.pairs = dict(pairs)
        own, tracer.memories = tracer.memories, {}
        for source, target in pairs.items():
            tracer.memories[source] = Memory(trace.inputs[source], trace.outputs[target])
        tracer.memories.update(own)
        frames = [Port(name, 0, frame.shape) for name, frame in trace.inputs.items() if name not in pairs]
        if ports and (loose := [port.name for port in frames if port.name not in self.signature.time_axes]):
            shown = {name: Blank(f"numpy.zeros({trace.inputs[name].shape})") for name in loose}
            problem = f"{loose} start a recurrence, but no output continues them."
            self.signature.request.refuse(problem, {"constants": {**self.signature.request.constants, **shown}})
        # Where the state is the only result, it is the output too.
        outputs = {name: a for name, a in trace.outputs.items() if name not in pairs.values()} or trace.outputs
        if not frames:
            raise ValueError("No input is left to carry the frames.")
        return lower(tracer, [(port, trace.inputs[port.name]) for port in ports or frames], outputs)

    def frame_graph(self) -> Graph:
        trace = self.trace()
        self.check_memory(trace)
        return self.lowered(trace)

    def check_memory(self, trace: Trace) -> None:
        for op in needed(trace.tracer.ops, trace.outputs.values()):
            is_one_step = op.kind == "scan" and op.options["length"] == 1 and not op.options.get("along_time")
            if is_one_step and trace.tracer.is_constant(op.operands[1]):
                problem = f"{op.name} sees one step at a time and has no state input, so it would forget each frame."
                self.signature.request.refuse(problem, {"time_axis": self.working_time_axis()})

    def working_time_axis(self) -> int:
        shape = next(iter(self.signature.shapes.values()))
        axes = [axis for axis, size in enumerate(shape) if size == 1] or [0]
        for axis in axes:
            try:
                signature = Signature(self.model.graph, replace(self.signature.request, time_axis=axis))
                if any(
                    op.options.get("along_time")
                    for op in Source(self.model, signature).trace(SHORTEST_PROBE).tracer.ops
                ):
                    return axis
            except (ValueError, NotFrameWiseError):
                continue
        # The length 1 is written into the graph. Follow the first recurrent node's time axis back to the input.
        axis = 0
        for node in reversed(
            list(takewhile(lambda node: node.op_type not in ("LSTM", "GRU", "RNN"), self.model.graph.node))
        ):
            order = attributes(node).get("perm", []) if node.op_type == "Transpose" else []
            axis = order[axis] if len(order) == len(shape) else axis
        return axis if axis in axes else axes[-1]

    def streaming_graph(self) -> Graph:
        """Two lengths must give the same frame, or something in the graph depends on the length."""
        steps, declared = SHORTEST_PROBE, self.signature.declared_steps
        while True:
            try:
                trace, longer = self.trace(steps), self.trace(steps + 1)
                self.check_memory(trace)
                check_no_thresholds(trace.visits, longer.visits, steps)
                graph = self.lowered(trace, self.ports())
                if not _same(graph, self.lowered(longer, self.ports())):
                    raise NotFrameWiseError("its arithmetic depends on the length of the sequence")
                break
            except TooShortError as error:
                if not steps < error.steps < LONGEST_TRACE or steps > SHORTEST_PROBE + 4096:
                    raise
                steps = max(error.steps, steps + steps // 2)
            except (UnsupportedError, MissingArgumentsError):
                raise
            except ValueError as error:
                if not 0 < declared < LONGEST_TRACE:
                    raise NotFrameWiseError(f"it does not run on {steps} steps: {error}".rstrip(".")) from None
                # The exporter wrote its example's length into the graph.
                steps, trace = declared, self.trace(declared)
                graph = self.lowered(trace, self.ports())
                break
        graph.outputs = self.with_batch_axes(graph.outputs, trace, steps)
        return graph

    def window_graph(self, steps: int) -> Graph:
        trace = self.trace(steps, as_window=True)
        (first, *others), request = self.signature.time_axes, self.signature.request
        for name in others if request.state is None else ():
            given = trace.inputs[name]
            if given.ndim != trace.inputs[first].ndim and given.shape in [a.shape for a in trace.outputs.values()]:
                problem = f"{name!r} may be state, which has no time axis."
                request.refuse(problem, {"time_axis": None}, {"state": {}})
        graph = self.lowered(trace)
        graph.outputs = self.with_batch_axes(graph.outputs, trace, steps)
        return graph

    def with_batch_axes(self, outputs: list[Port], trace: Trace, steps: int) -> list[Port]:
        """Find each output's batch axis: its only one of length 1, or else the one that a batch of 2 changes."""
        inputs = self.ports()
        if any(port.batch_axis is None for port in inputs):
            return outputs
        shapes = {port.name: trace.outputs[port.name].shape for port in outputs}
        axes = {p.name: [a for a, n in enumerate(shapes[p.name]) if n == 1 and a != p.time_axis] for p in outputs}
        if any(len(found) > 1 for found in axes.values()):
            doubled = {p.name: self.signature.shape_at(p.name, steps, p.batch_axis) for p in inputs}
            try:
                wider = self.trace(steps, True, {**self.signature.shapes, **doubled}).outputs
                axes = {name: [a for a in found if wider[name].shape[a] == 2] for name, found in axes.items()}
            except (ValueError, IndexError):
                # The batch size is written into the graph, so go by where the input has it.
                axes = {name: sorted(found, key=lambda a: a != inputs[0].batch_axis) for name, found in axes.items()}
        return [port._replace(batch_axis=next(iter(axes[port.name]), None)) for port in outputs]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b, equal_nan=True)
    if hasattr(a, "__dict__"):
        return _same(vars(a), vars(b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return len(a) == len(b) and all(map(_same, a, b)) if isinstance(a, list) else bool(a == b)
