"""`rnnstream inspect`."""

import argparse
from collections import Counter
from collections.abc import Mapping

from rnnstream.formats.load import load
from rnnstream.graph.node import Node
from rnnstream.graph.stateless import Scan
from rnnstream.graph.temporal import Recur
from rnnstream.layers.base import Layer
from rnnstream.models.model import Model


def listing(items: Mapping[str, object]) -> str:
    # Names come from the file, so their control characters must not reach the terminal.
    return ", ".join(f"{repr(name)[1:-1]} {value!r}" for name, value in items.items()) or "none"


def kind_of(node: Node) -> str:
    if not isinstance(node, Recur | Scan):
        return node.op
    where = " within the frame" * isinstance(node, Scan)
    return f"{node.cell.kind.upper()}({node.cell.inputs} -> {node.cell.outputs}){where}"


def layers_of(model: Model) -> str:
    if isinstance(model, Layer):
        return repr(model)
    kinds = Counter(map(kind_of, model._graph.nodes))
    return ", ".join(
        f"{count} {kind}" for kind, count in kinds.items() if kind not in ("recall", "remember", "bound", "given")
    )


def main(options: argparse.Namespace) -> None:
    model = load(options.model, **options.loading)
    state, count = model.initial_state, sum(array.size for array in model.weights.values())
    reason = model.why_not_stream()
    lines = {
        "inputs": listing(model.inputs),
        "given": listing(model.given),
        "outputs": listing(model.outputs),
        "state": listing({name: array.shape for name, array in state.items()}),
        "layers": layers_of(model),
        "size": f"{count:,} weights; {sum(array.nbytes for array in state.values()):,} bytes of state for each stream",
        "precision": model.precision,
        "layout": model.layout,
        "metadata": listing(model.metadata),
        "window": model.metadata.get("window", "any length"),
        "hop": model.hop,
        "latency": "unbounded" if model.latency is None else model.latency,
        "delay": "not known" if model.delay is None else f"{model.delay} samples",
        "streams": "yes" if reason is None else f"no: {reason}",
    }
    for name, text in lines.items():
        print(f"{name + ':':11}{text}")
