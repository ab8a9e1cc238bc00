"""Reads an ONNX file within the limits, and answers questions about its graph."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from rnnstream.common.arrays import Array
from rnnstream.common.limits import DEEPEST_NESTING, LARGEST_WEIGHT, MOST_ELEMENTS, MOST_NODES, check_limit

OLDEST_OPSET = 9
STANDARD = ("", "ai.onnx")
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def all_graphs(graph: GraphProto, depth: int = 0) -> Iterator[GraphProto]:
    check_limit("The nesting of subgraphs", depth, DEEPEST_NESTING)
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner, depth + 1)


def reads(node: NodeProto) -> list[str]:
    """The names that a node reads, itself or in its subgraphs."""
    inner = [
        name for g in subgraphs(node) for name in (*(r for n in g.node for r in reads(n)), *(o.name for o in g.output))
    ]
    return [name for name in (*node.input, *inner) if name]


def live_nodes(graph: GraphProto) -> list[NodeProto]:
    wanted, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def label(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')!r}"


def attributes(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return (
            value.decode()
            if isinstance(value, bytes)
            else list(map(plain, value))
            if isinstance(value, list)
            else value
        )

    return {attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def to_array(tensor: TensorProto) -> Array:
    array = numpy_helper.to_array(tensor)
    return array.astype(np.float32) if tensor.data_type == TensorProto.BFLOAT16 else array


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD]
    if not versions or not OLDEST_OPSET <= versions[0] <= onnx.defs.onnx_opset_version():
        raise ValueError(f"Its opset is {versions}; {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are supported.")
    return int(versions[0])


def _inlined_size(nodes: Any, functions: dict[tuple[str, str], Any], depth: int = 0) -> int:
    check_limit("The nesting of functions", depth, DEEPEST_NESTING)
    size = 0
    for node in nodes:
        bodies = [body.node for body in (*subgraphs(node), functions.get((node.domain, node.op_type))) if body]
        size += 1 + sum(_inlined_size(body, functions, depth + 1) for body in bodies)
        check_limit("The number of nodes", size, MOST_NODES)
    return size


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise ValueError("It is not an ONNX model, or it is cut short.") from None
    if not model.graph.output:
        raise ValueError("It is not an ONNX model with outputs.")
    opset_of(model)
    _inlined_size(model.graph.node, {(function.domain, function.name): function for function in model.functions})
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    graphs = list(all_graphs(model.graph))
    held = [attribute for graph in graphs for node in graph.node for attribute in node.attribute]
    if any(graph.sparse_initializer for graph in graphs) or any(a.HasField("sparse_tensor") for a in held):
        raise ValueError("Sparse constants are not supported.")
    tensors = [t for graph in graphs for t in graph.initializer] + [a.t for a in held if a.HasField("t")]
    sizes = [math.prod(map(abs, tensor.dims)) for tensor in tensors]
    check_limit("The size of a constant", max(sizes, default=0), LARGEST_WEIGHT)
    check_limit("The size of all constants", sum(sizes), MOST_ELEMENTS)
    for tensor, size in zip(tensors, sizes, strict=True):
        if external_data_helper.uses_external_data(tensor):
            _load_external_data(tensor, size, path.parent)
    return model


def _load_external_data(tensor: TensorProto, size: int, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, length = entries.get("location", ""), size * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    source = (folder / location).resolve()
    if not source.is_relative_to(folder.resolve()):
        raise ValueError(f"Its weights are in {location!r}, outside its folder.")
    if not source.is_file():
        raise ValueError(f"Its weights are in {location!r}, which must lie beside it.")
    offset = int(entries.get("offset", 0))
    if int(entries.get("length", length)) != length or not 0 <= offset <= source.stat().st_size - length:
        raise ValueError(f"{location!r} is cut short, or does not belong to it.")
    with source.open("rb") as file:
        file.seek(offset)
        tensor.raw_data, tensor.data_location = file.read(length), TensorProto.DEFAULT
