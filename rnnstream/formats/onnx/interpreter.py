"""Walks an ONNX graph under the tracer."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from rnnstream.common.arrays import Array
from rnnstream.formats.onnx.control import WITH_BODIES, UnknownResultError, known_results
from rnnstream.formats.onnx.file import Body, Node
from rnnstream.formats.onnx.operators import EARLIER, OPERATORS
from rnnstream.formats.onnx.quantised import Unrounded, with_unrounded
from rnnstream.tracing.constants import fixed, is_fixed
from rnnstream.tracing.tracer import UnsupportedError, active
from rnnstream.tracing.walk import UNKNOWN, Walk

RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@cache
def _schema(op: str, opset: int) -> tuple[range, set[str]] | None:
    """How many inputs it takes, and its attributes."""
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None
    return range(schema.min_input, schema.max_input + 1), set(schema.attributes)


class Interpreter(Walk):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def walk(self, body: Body, outer: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[Any]:
        own = {name: _as_weight(name, array, 1) for name, array in body.initializers.items() if name not in inputs}
        scope: MutableMapping[str, Any] = ChainMap({**own, **inputs}, outer) if outer else {**own, **inputs}  # type: ignore[arg-type]
        for node in body.nodes:
            if missing := [name for name in node.inputs if name and name not in scope]:
                raise ValueError(f"{node.label} reads {missing}, which nothing before it makes.")
            arguments = [scope[name] if name else None for name in node.inputs]
            results = self.step(node.label, node.op, partial(self.evaluate, node, arguments, scope))
            scope.update(dict.fromkeys(node.outputs, UNKNOWN) if results is UNKNOWN else results)
        if missing := [name for name in body.outputs if name not in scope]:
            raise ValueError(f"Nothing makes the outputs {missing}.")
        if any(isinstance(scope[name], Unrounded) for name in body.outputs):
            raise ValueError("An output needs the range that DynamicQuantizeLinear would find.")
        return [scope[name] for name in body.outputs]

    def evaluate(self, node: Node, arguments: list[Any], scope: Mapping[str, Any]) -> Any:
        op, attributes, schema = node.op, node.attributes, _schema(node.op, self.opset)
        known = [argument for argument in arguments if argument is not None]
        can_fold = schema and not node.bodies and op not in RANDOM
        if op not in OPERATORS and op not in WITH_BODIES and not (can_fold and all(map(is_fixed, known))):
            raise UnsupportedError
        if schema and (len(arguments) not in schema[0] or attributes.keys() - schema[1]):
            raise ValueError(f"it has {len(arguments)} inputs and the attributes {list(attributes)}")
        if any(scope.get(name) is UNKNOWN for name in node.reads):
            return UNKNOWN
        if any(isinstance(argument, Unrounded) for argument in arguments):
            results: Any = [with_unrounded(op, lambda *operands: OPERATORS[op](*operands, **attributes), arguments)]
            return dict(zip(node.outputs, results, strict=True))
        if op in WITH_BODIES:
            run = known_results(lambda body, inputs: self.walk(body, scope, inputs))
            try:
                results = WITH_BODIES[op](run, scope, *arguments, **attributes)
            except UnknownResultError:
                return UNKNOWN
        elif op in OPERATORS:
            function = EARLIER[op][1] if op in EARLIER and self.opset < EARLIER[op][0] else OPERATORS[op]
            results = function(*arguments, **attributes | ({"num_outputs": len(node.outputs)} if op == "Split" else {}))
        else:
            from rnnstream.formats.onnx.folding import fold  # slow to import

            results = fold(node, self.opset, [None if argument is None else fixed(argument) for argument in arguments])
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"more than {len(results)} of its outputs")
        if op == "Constant":
            results = (_as_weight(node.outputs[0], results[0], 2),) if results[0].any() else results
        return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


def _as_weight(name: str, array: Array, smallest: int) -> Any:
    """Arrays of floats are trainable. Scalars are settings, and so is a Constant node of one number or of zeros."""
    is_weight = array.dtype in (np.float32, np.float64) and array.ndim and array.size >= smallest
    return active().weight(name, array) if is_weight else array
