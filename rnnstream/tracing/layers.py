"""Runs layers on a traced window, by unrolling their frame graph over its steps."""

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Node, View
from rnnstream.layers.base import Layer
from rnnstream.tracing import arithmetic
from rnnstream.tracing.tracer import ZERO, Tensor, Tracer


def trace_layer(tracer: Tracer, layer: Layer, x: Array) -> Array:
    """`x` is (steps, features), or tokens, or one vector. The layer must compute no mask of its own."""
    is_sequence = x.ndim == 2 - layer._takes_tokens
    frames = x.reshape(len(x) if is_sequence else 1, -1)
    graph = layer._graph_for(frames.shape[1])
    values = {value: tracer.lift(constant)[None] for value, constant in graph.constants.items()}
    values[graph.inputs[0].value] = frames

    def read(view: View) -> Array:
        return values[view.value][:, view.offset + np.arange(view.width) * view.varies]

    for node in graph.nodes:
        values[node.outputs[0]] = _unrolled(tracer, node, [read(view) for view in node.inputs])
    y = values[graph.outputs[0].value]
    return y if is_sequence and not layer._collapses else y[0]


def _unrolled(tracer: Tracer, node: Node, operands: list[Array]) -> Array:
    x, options, way = operands[0], node.options, -1 if node.options.get("reverse") else 1
    match node.op:
        case "product":
            y = arithmetic.product(tracer, x, node.arrays["w"], node.arrays.get("bias"))
            return arithmetic.apply(tracer, options["activation"], Tensor(y)).addresses
        case "elementwise":
            return arithmetic.apply(tracer, options["formula"], *map(Tensor, operands)).addresses
        case "recur":
            cell = {key: value for key, value in options.items() if key not in ("state", "reverse", "repeat")}
            return arithmetic.recur(tracer, x[:, None], None, None, node.arrays, cell, way < 0)[0][:, 0]
        case "delay":
            span = max(options["delays"])
            tracer.reserve((span + len(x) * len(options["delays"])) * x.shape[1])
            padded = np.pad(x[::way], ((span, 0), (0, 0)), constant_values=ZERO)
            return np.hstack([padded[span - delay :][: len(x)] for delay in options["delays"]])[::way]
        case "last":
            return x[::way][-1:]
        case "copy":
            return np.hstack(operands)
    width = node.arrays["table"].shape[1] if node.op == "lookup" else 1
    return tracer.emit(node.op, operands, [width], node.arrays, **options)[0]
