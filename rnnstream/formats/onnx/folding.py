"""Operators that the table lacks, on constants, through the onnx package's own evaluator."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_WEIGHT
from rnnstream.formats.onnx.file import Node
from rnnstream.tracing.tracer import UnsupportedError, active

# Shape inference cannot size these, and they are no larger than a few times their input.
BOUNDED = ("NonZero", "Unique", "Compress")


def fold(node: Node, opset: int, arguments: list[Array | None]) -> tuple[Array, ...]:
    # One tensor may be both data and index, so the inputs are named by position.
    feeds = {f"in{index}": array for index, array in enumerate(arguments) if array is not None}
    attributes: dict[str, Any] = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
    }
    names = [f"in{index}" * (array is not None) for index, array in enumerate(arguments)]
    proto = helper.make_node(node.op, names, [f"out{index}" for index in range(len(node.outputs))], **attributes)
    try:
        _reserve_results(proto, opset, feeds)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(str(error).splitlines()[0]) from None
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, proto.output))
    # The evaluator heeds the opset only for a whole graph.
    evaluator = ReferenceEvaluator(helper.make_graph([proto], "", inputs, outputs), {"": opset})
    with np.errstate(all="ignore"):
        return tuple(map(np.asarray, evaluator.run(None, feeds)))


def _reserve_results(proto: onnx.NodeProto, opset: int, feeds: dict[str, Array]) -> None:
    """Foresee their sizes, before any memory goes to them."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    }
    data = {name: numpy_helper.from_array(array, name) for name, array in feeds.items() if array.size <= 256}
    schema, imports = onnx.defs.get_schema(proto.op_type, opset), [helper.make_opsetid("", opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    for name in proto.output if proto.op_type not in BOUNDED else ():
        tensor = inferred[name].tensor_type if name in inferred else None
        if not (tensor and tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)):
            raise UnsupportedError("an output whose size cannot be foreseen")
        active().reserve(math.prod(abs(dim.dim_value) for dim in tensor.shape.dim), LARGEST_WEIGHT)
