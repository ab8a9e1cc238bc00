"""Our own file, as `Model.save` writes it."""

from collections.abc import Mapping
from typing import Any

from rnnstream.common import container
from rnnstream.common.arrays import Array
from rnnstream.common.limits import DEEPEST_NESTING, check_limit
from rnnstream.formats.version1 import read_version_1
from rnnstream.graph import storage
from rnnstream.layers import activation, audio, combinators, feedforward, recurrent
from rnnstream.layers.base import Layer
from rnnstream.layers.nested import Nested
from rnnstream.models.graph_model import GraphModel
from rnnstream.models.model import Model

LAYERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(recurrent.LSTM, recurrent.GRU, recurrent.SRU, recurrent.RNN, activation.Activation),
        *(feedforward.Dense, feedforward.Conv1d, feedforward.Embedding, feedforward.LayerNorm, feedforward.Scale),
        *(combinators.Sequential, combinators.Residual, combinators.Reverse, combinators.Bidirectional),
        *(combinators.Last, combinators.Masking, audio.SlidingWindow, audio.OverlapAdd),
    )
}


def load_native(metadata: Mapping[str, str], arrays: dict[str, Array]) -> Model:
    description = container.unpack("model", metadata, arrays)
    precision, layout = description["precision"], description["layout"]
    model: Model
    if "graph" in description:
        read = read_version_1 if metadata["version"] == "1" else storage.read
        in_order = {name: arrays[name] for name in description.get("weights", arrays)}
        model = GraphModel(read(description["graph"], arrays), in_order | arrays, precision, layout)
    else:
        model = _layer(description["layer"], arrays, "", precision, 0).with_layout(layout)
        if stray := [name for name in arrays if "#" not in name]:
            raise ValueError(f"The weights {stray} belong to no layer.")
    return model.with_metadata(description["metadata"])


def _layer(description: Mapping[str, Any], arrays: dict[str, Array], prefix: str, precision: str, depth: int) -> Layer:
    """Layers are rebuilt by their constructors, which check them as they check any caller's."""
    check_limit("The nesting of layers", depth, 4 * DEEPEST_NESTING)
    children = [
        _layer(child, arrays, prefix + key, precision, depth + 1) for key, child in description["children"].items()
    ]
    weights = {name: arrays.pop(prefix + name) for name in description["weights"]}
    if "graph" in description:
        return Nested(storage.read(description["graph"], arrays), weights, precision)
    layer: Layer = LAYERS[description["type"]](*children, **weights, **description["options"], dtype=precision)
    return layer
