"""Reads an ONNX file, within the limits, into plain objects."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.common.limits import DEEPEST_NESTING, LARGEST_WEIGHT, MOST_ELEMENTS, MOST_NODES, check_limit
from rnnstream.formats.signature import Declared

OLDEST_OPSET = 7
STANDARD = ("", "ai.onnx")


class Node(NamedTuple):
    op: str  # after its domain, if that is not the standard one
    label: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    reads: list[str]  # its inputs, and what its bodies read

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]


class Body(NamedTuple):
    """A graph or subgraph, with only the nodes that its outputs need."""

    inputs: dict[str, Declared]
    outputs: list[str]
    nodes: list[Node]
    initializers: dict[str, Array]

    @property
    def reads(self) -> list[str]:
        return [*(name for node in self.nodes for name in node.reads), *self.outputs]

    def with_outputs(self, outputs: list[str]) -> Body:
        wanted, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.reads)
        return self._replace(outputs=outputs, nodes=nodes[::-1])

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_nodes()
            yield node


class OnnxFile(NamedTuple):
    body: Body
    opset: int
    metadata: dict[str, str]


def dtype_for(code: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def read_file(path: Path) -> OnnxFile:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError("It is not an ONNX model, or it is cut short.") from None
    if not model.graph.output:
        raise ValueError("It is not an ONNX model with outputs.")
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD]
    if not versions or not OLDEST_OPSET <= versions[0] <= onnx.defs.onnx_opset_version():
        raise ValueError(f"Its opset is {versions}; {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are supported.")
    if model.functions:
        from onnx.inliner import inline_local_functions

        _inlined_size(model.graph.node, {(function.domain, function.name): function for function in model.functions})
        model = inline_local_functions(model)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return OnnxFile(_Reader(path.parent).body(model.graph, 0), int(versions[0]), metadata)


def _inlined_size(nodes: Any, functions: Mapping[tuple[str, str], Any], depth: int = 0) -> int:
    check_limit("The nesting of functions", depth, DEEPEST_NESTING)
    size = 0
    for node in nodes:
        bodies = [*(a.g for a in node.attribute if a.HasField("g")), functions.get((node.domain, node.op_type))]
        size += 1 + sum(_inlined_size(body.node, functions, depth + 1) for body in bodies if body)
        check_limit("The number of nodes", size, MOST_NODES)
    return size


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim)
    dtype = dtype_for(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, shape if tensor.HasField("shape") else None)


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.nodes, self.elements = folder.resolve(), 0, 0

    def body(self, graph: onnx.GraphProto, depth: int) -> Body:
        self.nodes += len(graph.node)
        check_limit("The number of nodes", self.nodes, MOST_NODES)
        check_limit("The nesting of subgraphs", depth, DEEPEST_NESTING)
        if graph.sparse_initializer:
            raise ValueError("Sparse constants are not supported.")
        inputs, nodes = (
            {value.name: _declared(value) for value in graph.input},
            [self.node(n, depth) for n in graph.node],
        )
        body = Body(inputs, [], nodes, {}).with_outputs([output.name for output in graph.output])
        wanted = set(body.reads)
        return body._replace(initializers={t.name: self.array(t) for t in graph.initializer if t.name in wanted})

    def node(self, proto: onnx.NodeProto, depth: int) -> Node:
        op = proto.op_type if proto.domain in STANDARD else f"{proto.domain}.{proto.op_type}"
        inputs, outputs = list(proto.input), list(proto.output)
        attributes = {attribute.name: self.attribute(attribute, depth) for attribute in proto.attribute}
        node = Node(op, f"{proto.op_type} {proto.name or max(outputs, key=bool)!r}", inputs, outputs, attributes, [])
        node.reads.extend([*filter(None, inputs), *(name for body in node.bodies for name in body.reads)])
        return node

    def attribute(self, attribute: AttributeProto, depth: int) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.body(attribute.g, depth + 1)
            case AttributeProto.TENSOR:
                return self.array(attribute.t)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return helper.get_attribute_value(attribute)
        raise ValueError(f"The attribute {attribute.name!r} is sparse, or of another type that is not supported.")

    def array(self, tensor: TensorProto) -> Array:
        size = math.prod(map(abs, tensor.dims))
        self.elements += size
        check_limit("The size of a constant", size, LARGEST_WEIGHT)
        check_limit("The size of all constants", self.elements, MOST_ELEMENTS)
        if tensor.data_location == TensorProto.EXTERNAL:
            array = self.external(tensor, size)
        else:
            array = numpy_helper.to_array(tensor)
        return array.astype(FLOAT32) if tensor.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16) else array

    def external(self, tensor: TensorProto, size: int) -> Array:
        entries, dtype = {entry.key: entry.value for entry in tensor.external_data}, dtype_for(tensor.data_type)
        location, offset, length = entries.get("location", ""), int(entries.get("offset", 0)), size * dtype.itemsize
        source = (self.folder / location).resolve()
        if not source.is_relative_to(self.folder):
            raise ValueError(f"Its weights are in {location!r}, outside its folder.")
        if not source.is_file():
            raise ValueError(f"Its weights are in {location!r}, which must lie beside it.")
        if int(entries.get("length", length)) != length or not 0 <= offset <= source.stat().st_size - length:
            raise ValueError(f"{location!r} is cut short, or does not belong to it.")
        return np.fromfile(source, dtype, size, offset=offset).reshape(tensor.dims)
