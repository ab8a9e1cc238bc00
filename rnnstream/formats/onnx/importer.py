"""From an ONNX file to a model, or to an error that says which arguments it needs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, Array, as_numbers
from rnnstream.formats.advice import MissingArgumentsError
from rnnstream.formats.onnx.file import Body, OnnxFile, read_file
from rnnstream.formats.onnx.interpreter import Interpreter
from rnnstream.formats.onnx.layout import MOVES
from rnnstream.formats.onnx.recurrent import OPERATORS as CELLS
from rnnstream.formats.signature import Declared, OpenShapeError, Request, settle
from rnnstream.graph.weights import Weight
from rnnstream.models.model import Model
from rnnstream.tracing.constants import NotConstantError
from rnnstream.tracing.elementwise import astype, is_supported
from rnnstream.tracing.pairing import ForgetsError, UnprovedStateError, check_remembers, choose_pairs
from rnnstream.tracing.source import Source, Trace
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import BatchError, UnsupportedError, active
from rnnstream.tracing.walk import InconsistentError

WHAT_SHAPES_MEAN = (
    "time_axis names an axis as time. shapes fixes the sizes instead: an input of that shape is then one frame, and "
    "only state ports carry anything from one frame to the next."
)


class OnnxSource(Source):
    def __init__(self, file: OnnxFile, request: Request) -> None:
        body = file.body
        request.check_names(body.inputs, [name for name in body.inputs if name not in body.initializers])
        self.file, self.request = file, request
        self.constants = {name: _constant(name, body.inputs[name], value) for name, value in request.constants.items()}
        declared = variable_inputs(body, request)
        for name, (dtype, _) in declared.items():
            if dtype is None or not is_supported(dtype):
                raise UnsupportedError(f"It uses what rnnstream does not support: the type of input {name!r}.")
            declared[name] = declared[name]._replace(
                dtype=dtype if dtype.kind in "iub" or dtype == FLOAT64 else FLOAT32
            )
        super().__init__(*settle(declared, request, {*(request.state or ()), *_initial_states(body)}))

    def run(self, inputs: dict[str, Tensor]) -> Mapping[str, Operand]:
        active().prefers_float64 = any(port.dtype == FLOAT64 for port in self.inputs)
        interpreter = Interpreter(self.file.opset)
        with interpreter.listing_all():
            results = interpreter.walk(self.file.body, {}, {**inputs, **self.constants})
        if not all(isinstance(result, Tensor | Weight | np.ndarray) for result in results):
            raise UnsupportedError(
                "It uses what rnnstream does not support: an output that is a sequence or quantised."
            )
        return dict(zip(self.file.body.outputs, results, strict=True))

    def choose_pairs(self, trace: Trace) -> Mapping[str, str]:
        if self.request.state is None and not trace.is_of_one_length:
            check_remembers(trace)
        return choose_pairs(trace, [port.name for port in self.sequences], self.pairs or self.request.state)


def variable_inputs(body: Body, request: Request) -> dict[str, Declared]:
    used = set(body.reads) - body.initializers.keys() - request.constants.keys()
    return {name: declared for name, declared in body.inputs.items() if name in used}


def _constant(name: str, declared: Declared, value: Any) -> Array:
    array = as_numbers(f"constants[{name!r}]", value)
    if declared.dtype is None:
        raise ValueError(f"Input {name!r} is not a tensor.")
    array = astype(array, declared.dtype) if is_supported(declared.dtype) else array.astype(declared.dtype)
    return array.reshape(1) if array.ndim == 0 and declared.shape == (1,) else array


def _initial_states(body: Body) -> set[str]:
    """The names that reach a cell's lengths or initial state through nothing but layout operators."""
    found: set[str] = set()
    for node in reversed(list(body.all_nodes())):
        if node.op in CELLS:
            found.update(node.inputs[4:7])
        elif node.op in MOVES and found.intersection(node.outputs):
            found.update(node.inputs[MOVES[node.op]])
    # A sequence may give its first step as the initial state, but then it feeds a cell too.
    return found - set(list(body.inputs)[:1])


def load_onnx(path: Path, precision: str | None, **arguments: Any) -> Model:
    file, request = read_file(path), Request(**arguments)
    try:
        model = OnnxSource(file, request).model(precision)
    except ValueError as error:
        Adviser(str(path), file, request).explain(error)
    metadata: dict[str, Any] = {**file.metadata, **model.metadata}
    if (rate := np.ravel(request.constants.get("sr", []))).size == 1:
        metadata["sample_rate"] = int(rate[0])
    elif str(metadata.get("sample_rate")).isdecimal():
        metadata["sample_rate"] = int(metadata["sample_rate"])
    return model.with_metadata(metadata) if metadata else model


class Adviser:
    """It prints a call only once that has loaded, and where the file leaves no other meaning."""

    def __init__(self, path: str, file: OnnxFile, request: Request) -> None:
        self.path, self.file, self.request = path, file, request
        self.declared = variable_inputs(file.body, request) if isinstance(request.constants, Mapping) else {}

    def explain(self, error: ValueError) -> NoReturn:
        request, calls = self.request, []
        match error:
            case OpenShapeError():
                problem, calls = f"{error} {WHAT_SHAPES_MEAN}{self.switches()}", self.along_free_axes()
            case BatchError():
                problem = f"The rows of a batch affect each other, or its free axis is no batch: {error}."
                problem += f" {WHAT_SHAPES_MEAN}{self.doubt_about_time()}"
                calls = self.along_free_axes() or self.with_one_row()
            case ForgetsError():
                calls = self.along_free_axes()
                problem = f"{error} With state={{}} it loads as it is, and starts afresh at each frame."
                if not calls and (axes := self.unit_axes_with_memory()):
                    problem += (
                        f" If it was exported from a model of sequences, time_axis={axes[0]} carries its state on."
                    )
            case UnprovedStateError():
                problem, calls = str(error), self.working([replace(request, state=error.proved)] * bool(error.proved))
            case NotConstantError() if all(math.prod(_sizes(self.declared[name])) <= 8 for name in error.inputs):
                problem = f"{error}. Fix that with constants.{self.switches()}"
            case NotConstantError():
                raise UnsupportedError(f"{error}: shapes and indices must not depend on the data.") from None
            case InconsistentError() if self.doubt_about_time():
                problem = f"{error}.{self.doubt_about_time()}"
            case _:
                raise error
        raise MissingArgumentsError(self.path, problem, [call.arguments() for call in calls]) from None

    def doubt_about_time(self) -> str:
        first, *others = self.declared
        ranks = {name: len(declared.shape or ()) for name, declared in self.declared.items()}
        odd = [name for name in others if ranks[name] != ranks[first] and name not in (self.request.state or ())]
        if not (odd and isinstance(self.request.time_axis, int)):
            return ""
        return f" {odd[0]!r} may be state, or hold for a whole sequence. If so, give time_axis as a dict of the others."

    def loaded(self, request: Request) -> Model | None:
        try:
            return OnnxSource(self.file, request).model(None)
        except ValueError:
            return None

    def working(self, requests: list[Request]) -> list[Request]:
        return [request for request in requests if self.loaded(request)]

    def along_free_axes(self) -> list[Request]:
        """Each free axis of the first input that has any, as time. Other inputs have it where they have its name."""
        requests = []
        for first, declared in [(name, d) for name, d in self.declared.items() if d.free][:1]:
            for axis in declared.free:
                size = (declared.shape or ())[axis]
                axes = {
                    name: d.shape.index(size)
                    for name, d in self.declared.items()
                    if size and d.shape and size in d.shape
                }
                wanted = axes | {first: axis} if set(axes.values()) - {axis} else axis
                if wanted != self.request.time_axis:
                    requests.append(replace(self.request, time_axis=wanted, shapes={}))
        return self.working(requests)

    def with_one_row(self) -> list[Request]:
        if self.request.time_axis is None or self.doubt_about_time():
            return []  # the axis may be time, along which one row would forget
        shapes = {name: _sizes(declared) for name, declared in self.declared.items() if declared.free}
        return self.working([replace(self.request, shapes={**shapes, **self.request.shapes})])

    def unit_axes_with_memory(self) -> list[int]:
        shape = next(iter(self.declared.values())).shape or ()
        return [
            axis for axis, size in enumerate(shape) if size == 1 and self.loaded(replace(self.request, time_axis=axis))
        ]

    def switches(self) -> str:
        """What the file compares its inputs with, which is what they may have to be fixed to."""
        nodes, found = list(self.file.body.all_nodes()), {}
        constants: dict[str, Any] = {n.outputs[0]: n.attributes.get("value") for n in nodes if n.op == "Constant"}
        for name, other in (node.inputs for node in nodes if node.op == "Equal" and len(node.inputs) == 2):
            value = np.ravel(self.file.body.initializers.get(other, constants.get(other, ())))
            if name in self.declared and len(value) == 1:
                found[name] = f" It compares {name!r} with {value[0]}."
        return "".join(found.values())


def _sizes(declared: Declared) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in declared.shape or ())
