"""Settles an ONNX graph's inputs from the caller's arguments, or prints the call that would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from rnnstream.common.arrays import Array, Shape, as_count, as_numbers
from rnnstream.formats.advice import MissingArgumentsError
from rnnstream.formats.onnx.file import FLOATS, all_graphs, attributes, live_nodes, reads, to_array
from rnnstream.formats.onnx.interpreter import LAYOUT_OPERATORS


@dataclass(repr=False)
class Blank:
    """A value in a suggested call that only the caller knows."""

    text: str = "<fill in>"

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Request:
    """The arguments of `load`."""

    path: str
    state: Mapping[str, str] | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Any] = field(default_factory=dict)
    time_axis: int | Mapping[str, int] | None = None

    def refuse(self, problem: str, *suggestions: dict[str, Any]) -> NoReturn:
        calls = [
            {
                k: v
                for k, v in (vars(self) | changes).items()
                if k != "path" and v is not None and (v != {} or k == "state")
            }
            for changes in suggestions
        ]
        raise MissingArgumentsError(self.path, problem, calls)


def declared_shape(value: ValueInfoProto) -> list[int | str] | None:
    """Sizes, or names for the free ones; "" where a free one has no name."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def initial_state_inputs(graph: GraphProto) -> set[str]:
    """The names that reach a recurrent node's initial state through nothing but layout operators."""
    found: set[str] = set()
    for node in reversed([node for inner in all_graphs(graph) for node in inner.node]):
        if node.op_type in ("LSTM", "GRU", "RNN"):
            found.update(node.input[5:7])
        elif node.op_type in LAYOUT_OPERATORS and found & {*node.output}:
            found.update(name for index, name in enumerate(node.input) if index in LAYOUT_OPERATORS[node.op_type])
    return found - {""}


class Signature:
    """`shapes` has each variable input's shape, with 0 along its time axis."""

    def __init__(self, graph: GraphProto, request: Request) -> None:
        self.graph, self.request = graph, request
        declared, defaults = {value.name: value for value in graph.input}, {tensor.name for tensor in graph.initializer}
        timed = request.time_axis if isinstance(request.time_axis, Mapping) else {}
        for argument, names in (
            ("state", request.state),
            ("constants", request.constants),
            ("shapes", request.shapes),
            ("time_axis", timed),
        ):
            if not isinstance(names or {}, Mapping):
                raise TypeError(f"{argument} must be a dict by input name, got {names!r}.")
            if unknown := set(names or ()) - declared.keys():
                known = [name for name in declared if name not in defaults]
                raise ValueError(f"{argument} names {sorted(unknown)}, but the inputs are {known}.")
        self.constants = {name: self._constant(declared[name], value) for name, value in request.constants.items()}
        used = {name for node in live_nodes(graph) for name in reads(node)} | {output.name for output in graph.output}
        self.inputs = {
            name: value for name, value in declared.items() if name in used - defaults - self.constants.keys()
        }
        self.state_inputs = set(
            initial_state_inputs(graph) & self.inputs.keys() if request.state is None else request.state
        )
        self.time_axes = self._time_axes()
        self.declared_steps = 0
        self.shapes = self._shapes()

    def is_integer(self, name: str) -> bool:
        return self.inputs[name].type.tensor_type.elem_type not in FLOATS

    def shape_at(self, name: str, steps: int, doubled: int | None = None) -> Shape:
        """An input's shape for a sequence of `steps`, with 2 rows along the axis `doubled`."""
        return tuple(2 if axis == doubled else size or steps for axis, size in enumerate(self.shapes[name]))

    @staticmethod
    def _constant(declared: ValueInfoProto, value: Any) -> Array:
        array = as_numbers(f"constants[{declared.name!r}]", value)
        array = array.astype(helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type))
        return array.reshape(1) if array.ndim == 0 and declared_shape(declared) == [1] else array

    def _time_axes(self) -> dict[str, int]:
        wanted = self.request.time_axis
        if wanted is None:
            return {}
        axes = {}
        for name in [name for name in self.inputs if name not in self.state_inputs]:
            rank = len(self.request.shapes.get(name, declared_shape(self.inputs[name]) or ()))
            axis = wanted.get(name) if isinstance(wanted, Mapping) else wanted
            if axis is None or not -rank <= as_count("time_axis", axis, -64) < rank:
                self.request.refuse(
                    f"Input {name!r} has {rank} axes, and time_axis names none of them. "
                    "An input without time must be state or constant.",
                    {"constants": {**self.request.constants, name: Blank()}},
                )
            axes[name] = int(axis) % rank
        lengths = {name: shape[axis] for name, axis in axes.items() if (shape := declared_shape(self.inputs[name]))}
        fixed = [name for name, length in lengths.items() if isinstance(length, int)]
        if 0 < len(fixed) < len(lengths):
            self.request.refuse(
                f"Input {fixed[0]!r} has a fixed size along time_axis, where another input has any length. "
                "An input without time must be state or constant.",
                {"constants": {**self.request.constants, fixed[0]: Blank()}},
            )
        return axes

    def _shapes(self) -> dict[str, Shape]:
        """The one guess made here is safe: a lone free axis in a batch's place gets the batch size, by default 1."""
        given: dict[str, Any] = {}
        named: dict[str, int] = {}
        sizes: Any
        batch = 1
        for name, shape in self.request.shapes.items():
            given[name] = sizes = [as_count(f"A size in shapes[{name!r}]", size) for size in shape]
            declared = declared_shape(self.inputs[name]) if name in self.inputs else None
            if declared is not None:
                if len(declared) != len(sizes) or any(
                    d != n and isinstance(d, int) for d, n in zip(declared, sizes, strict=True)
                ):
                    raise ValueError(f"shapes[{name!r}] is {tuple(sizes)}, but the file declares {tuple(declared)}.")
                named.update({d: n for d, n in zip(declared, sizes, strict=True) if d and isinstance(d, str)})
                batch = sizes[0] if sizes and isinstance(declared[0], str) and self.time_axes.get(name) != 0 else batch
        shapes: dict[str, Any] = {}
        for position, (name, value) in enumerate(self.inputs.items()):
            sizes = given.get(name, declared_shape(value))
            if sizes is None:
                shapes[name] = Blank()
                continue
            time = self.time_axes.get(name)
            if time is not None:
                self.declared_steps = sizes[time] if isinstance(sizes[time], int) else self.declared_steps
            sizes = [0 if axis == time else named.get(size, size) for axis, size in enumerate(sizes)]
            free = [axis for axis, size in enumerate(sizes) if isinstance(size, str)]
            for axis in free:
                is_batch = "batch" in sizes[axis].lower() or (
                    axis == (time == 0) and (time is not None or len(sizes) < 3)
                )
                is_batch |= len(free) == 1 and (axis == 0 or position > 0 or name in self.state_inputs)
                if is_batch and sizes[axis]:
                    named[sizes[axis]] = batch
                sizes[axis] = batch if is_batch else Blank()
            shapes[name] = tuple(sizes)
        self._check_complete(shapes)
        return shapes

    def _check_complete(self, shapes: dict[str, Any]) -> None:
        tokens = {
            node.input[1]
            for graph in all_graphs(self.graph)
            for node in graph.node
            if node.op_type == "Gather" and node.input[1:]
        }
        switches = [
            name for name, shape in shapes.items() if shape == () and self.is_integer(name) and name not in tokens
        ]
        unsized = {name: shape for name, shape in shapes.items() if "<fill in>" in repr(shape)}
        if not (switches or unsized):
            return
        changes: dict[str, Any] = {"constants": self.with_constants(switches)}
        sized = {name: tuple(size or 1 for size in s) if isinstance(s, tuple) else s for name, s in unsized.items()}
        suggestions = [{**changes, "shapes": {**self.request.shapes, **sized}}]
        first = next(iter(unsized.values()), None)
        if (
            (self.request.time_axis is None or self.declared_steps)
            and isinstance(first, tuple)
            and (len(first) > 2 or self.is_integer(next(iter(unsized))))
        ):
            names = declared_shape(self.inputs[next(iter(unsized))]) or []
            free = [axis for axis, size in enumerate(first) if isinstance(size, Blank)]
            timely = [
                axis for axis in free if str(names[axis]).lower().startswith(("t", "seq", "frame", "len", "step"))
            ]
            suggestions.insert(0, {**changes, "time_axis": (timely or free)[-1]})
        problems = [f"{name!r} must be constant" for name in switches] + [
            f"the shape of {name!r} is open" for name in unsized
        ]
        self.request.refuse(f"The file leaves too much unsaid: {' and '.join(problems)}.", *suggestions)

    def with_constants(self, names: Any) -> dict[str, Any]:
        """The caller's constants, and for each of `names` the value that the graph compares it with."""
        nodes = [node for graph in all_graphs(self.graph) for node in graph.node]
        tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        tensors |= {
            n.output[0]: attributes(n)["value"] for n in nodes if n.op_type == "Constant" and "value" in attributes(n)
        }
        constants = {**self.request.constants, **{name: Blank() for name in names}}
        for node in nodes:
            if node.op_type == "Equal" and len(node.input) == 2 and node.input[0] in names and node.input[1] in tensors:
                constants[node.input[0]] = np.squeeze(to_array(tensors[node.input[1]])).tolist()
        return constants
