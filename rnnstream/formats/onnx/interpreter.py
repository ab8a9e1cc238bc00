"""Walks an ONNX graph: folds what is constant, resolves `If`, and traces the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_TENSOR, LARGEST_WEIGHT
from rnnstream.formats.onnx.call import Call, NotConstantError, UnsupportedError
from rnnstream.formats.onnx.file import STANDARD, attributes, label, live_nodes, reads, subgraphs, to_array
from rnnstream.formats.onnx.lengths import Visit
from rnnstream.formats.onnx.operators import OPERATORS
from rnnstream.tracing.tracer import Operand, Tensor, TooShortError, Tracer, time_axis_of

# Operators that only move elements, and which of their inputs hold them. They run on addresses.
ALL = range(2**31)
LAYOUT_OPERATORS: dict[str, Any] = {"Concat": ALL, "ScatterND": (0, 2), "Where": (1, 2)}
LAYOUT_OPERATORS |= dict.fromkeys(
    ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "GatherND"), (0,)
)
LAYOUT_OPERATORS |= dict.fromkeys(("Expand", "Tile", "Identity", "DepthToSpace", "SpaceToDepth"), (0,))
SHAPE_OPERATORS = ("Shape", "Size")
# Shape inference cannot size these, and they are no larger than a few times their input.
BOUNDED = ("NonZero", "Unique", "Compress", "Squeeze", "Slice", "Split", "Reshape")
TYPES = {f"tensor({name.lower()})": getattr(TensorProto, name) for name in ("FLOAT", "INT64", "INT32", "BOOL")}
RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@dataclass(frozen=True)
class Unknown:
    """The result of a node that could not be traced. The walk goes on, to find every such node."""

    constant: bool = False


class MissingConstantError(ValueError):
    def __init__(self, node: str, inputs: frozenset[str]) -> None:
        super().__init__(f"{node} needs a constant where it depends on {sorted(inputs)}")
        self.inputs = inputs


class Interpreter:
    def __init__(self, tracer: Tracer, opset: int) -> None:
        self.tracer, self.opset = tracer, opset
        self.unsupported: dict[str, str] = {}  # what, and the first node that has it
        self.origins: dict[str, frozenset[str]] = {}  # the inputs that each tensor depends on
        self.visits: list[Visit] = []  # kept along a time axis only

    def run(self, graph: GraphProto, inputs: Mapping[str, Operand]) -> list[Tensor]:
        self.origins = {name: frozenset([name]) for name, value in inputs.items() if isinstance(value, Tensor)}
        results = self.walk(graph, {}, inputs)
        if self.unsupported:
            listing = "; ".join(f"{what} (at {where})" for what, where in self.unsupported.items())
            raise UnsupportedError(f"It uses what rnnstream does not support: {listing}.")
        return [Tensor(self.tracer.lift(result)) for result in results]

    def walk(self, graph: GraphProto, outer: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[Any]:
        scope = {**outer, **{tensor.name: to_array(tensor) for tensor in graph.initializer}, **inputs}
        for node in live_nodes(graph):
            self.tracer.name = label(node)
            if missing := [name for name in node.input if name and name not in scope]:
                raise ValueError(f"{label(node)} reads {missing}, which nothing before it makes.")
            origins = frozenset().union(*(self.origins.get(name, ()) for name in reads(node)))
            for name, result in zip(node.output, self.evaluate(node, scope), strict=False):
                scope[name], self.origins[name] = result, frozenset() if isinstance(result, np.ndarray) else origins
        if missing := [output.name for output in graph.output if output.name not in scope]:
            raise ValueError(f"Nothing makes the outputs {missing}.")
        return [scope[output.name] for output in graph.output]

    def refuse(self, node: NodeProto, what: str) -> list[Unknown]:
        self.unsupported.setdefault(what, label(node))
        return [Unknown()] * len(node.output)

    def evaluate(self, node: NodeProto, scope: Mapping[str, Any]) -> list[Any]:
        op, arguments = node.op_type, [scope[name] if name else None for name in node.input]
        unknown = [argument for argument in arguments if isinstance(argument, Unknown)]
        variable = any(isinstance(a, Tensor) or a == Unknown() for a in arguments if not isinstance(a, np.ndarray))
        if node.domain not in STANDARD:
            return self.refuse(node, f"{node.domain}.{op}")
        if op == "If" and len(arguments) == 1:
            if variable:
                raise MissingConstantError(label(node), self.origins[node.input[0]])
            if unknown:
                return [Unknown()] * len(node.output)
            return self.walk(
                attributes(node)["then_branch" if np.asarray(arguments[0]).item() else "else_branch"], scope, {}
            )
        traceable = op in OPERATORS or op in LAYOUT_OPERATORS or op in SHAPE_OPERATORS
        if subgraphs(node) or op in RANDOM or not onnx.defs.has(op) or (variable and not traceable):
            return self.refuse(node, op)
        if unknown:
            return [Unknown(not variable or op in SHAPE_OPERATORS)] * len(node.output)
        if op == "Constant" and node.attribute[0].HasField("t"):
            return [to_array(node.attribute[0].t)]
        if self.tracer.steps:
            self.visits.append(Visit(node, arguments))
        try:
            return self.compute(node, arguments, variable)
        except UnsupportedError as error:
            return self.refuse(node, f"{op} with {error}")
        except NotConstantError as error:
            origins = self.origins[node.input[error.index]]
            if op in ("Reshape", "Slice", "Expand", "Tile", "Pad", "Split", "Squeeze", "Unsqueeze"):
                raise MissingConstantError(label(node), origins) from None
            return self.refuse(
                node, f"{op} whose input {error.index} depends on {sorted(origins)}, and is not constant"
            )
        except (ValueError, TypeError, IndexError, KeyError, RuntimeError, ArithmeticError, AssertionError) as error:
            raise ValueError(f"{label(node)} is inconsistent: {error}") from error
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ValueError(f"{label(node)} is inconsistent: {str(error).splitlines()[0]}") from None

    def compute(self, node: NodeProto, arguments: list[Any], variable: bool) -> list[Any]:
        op, call = node.op_type, Call(self.tracer, arguments, attributes(node), self.opset, list(node.output))
        if op in SHAPE_OPERATORS:
            sizes = np.array(arguments[0].shape, np.int64)
            return [np.array(sizes.prod()) if op == "Size" else sizes[call.get("start", 0) : call.get("end")]]
        shapes = self.infer_shapes(node, arguments)
        for shape in shapes:
            self.tracer.reserve(math.prod(shape or ()), LARGEST_TENSOR if variable else LARGEST_WEIGHT)
        looks_up = op == "Gather" and isinstance(arguments[1], Tensor)
        moves = op in LAYOUT_OPERATORS and op != "ScatterND" and not looks_up
        if variable and not moves:
            results = OPERATORS[op](call)
            results = results if isinstance(results, list) else [results]
        else:
            for index in range(len(arguments)):
                if variable and index not in LAYOUT_OPERATORS[op]:
                    call.constant(index)
            if None in shapes and op not in BOUNDED:
                raise UnsupportedError("an output whose size cannot be foreseen")
            results = self.move(node, call) if variable else self.fold(node, arguments)
        if op in ("Pad", "Concat") and variable and self.tracer.steps:
            # Padding longer than the traced sequence could hide a delay.
            axis = time_axis_of(results[0].addresses)
            if axis is not None and results[0].shape[axis] > 2 * self.tracer.steps - 3:
                raise TooShortError(self.tracer.name, results[0].shape[axis] - self.tracer.steps + 3)
        return list(results)

    def infer_shapes(self, node: NodeProto, arguments: list[Any]) -> list[tuple[int, ...] | None]:
        """Check the node against its schema, and foresee its outputs' shapes before any memory goes to them."""
        schema, types, data = onnx.defs.get_schema(node.op_type, self.opset), {}, {}
        if not schema.min_input <= len(arguments) <= schema.max_input:
            raise ValueError(f"it has {len(arguments)} inputs")
        slots = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(arguments))]
        fixed = {slot.type_str: a.dtype for slot, a in zip(slots, arguments, strict=True) if isinstance(a, np.ndarray)}
        for name, slot, argument in zip(node.input, slots, arguments, strict=True):
            if isinstance(argument, np.ndarray):
                kind = helper.np_dtype_to_tensor_dtype(argument.dtype)
                if argument.size <= 256:
                    data[name] = numpy_helper.from_array(argument, name)
            elif slot.type_str in fixed:
                kind = helper.np_dtype_to_tensor_dtype(fixed[slot.type_str])
            else:
                # A traced tensor has no type of its own, so it takes one that the slot allows.
                kind = next((TYPES[allowed] for allowed in TYPES if allowed in slot.types), TensorProto.FLOAT)
            if argument is not None:
                types[name] = helper.make_tensor_type_proto(kind, argument.shape)
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        shapes: list[tuple[int, ...] | None] = []
        for name in filter(None, node.output):
            tensor = inferred[name].tensor_type if name in inferred else None
            known = tensor and tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
            shapes.append(tuple(abs(d.dim_value) for d in tensor.shape.dim) if tensor and known else None)
        return shapes

    def fold(self, node: NodeProto, arguments: list[Any]) -> list[Array]:
        # One tensor may be both data and index, so the inputs are renamed by position.
        alone = helper.make_node(node.op_type, [name and f"in{k}" for k, name in enumerate(node.input)], node.output)
        alone.attribute.extend(node.attribute)
        feeds = {name: argument for name, argument in zip(alone.input, arguments, strict=True) if name}
        inputs, outputs = (list(map(helper.make_empty_tensor_value_info, names)) for names in (feeds, node.output))
        # The evaluator heeds the opset only for a whole graph.
        evaluator = ReferenceEvaluator(helper.make_graph([alone], "", inputs, outputs), {"": self.opset})
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in evaluator.run(None, feeds)]

    def move(self, node: NodeProto, call: Call) -> list[Tensor]:
        slots, arguments = LAYOUT_OPERATORS[node.op_type], call.arguments
        integer = any(isinstance(argument, Tensor) and argument.integer for argument in arguments)
        addresses = [self.tracer.lift(argument) if k in slots else argument for k, argument in enumerate(arguments)]
        return [Tensor(result.astype(np.int64, copy=False), integer) for result in self.fold(node, addresses)]
