"""Reads .h5 and .keras files into one form: a chain of layers, each with its config and weights."""

import io
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.extras import require
from rnnstream.common.limits import DEEPEST_NESTING, LARGEST_FILE, LARGEST_TEXT, MOST_ELEMENTS, MOST_NODES, check_limit

h5py = require("h5py", "keras")

MODELS = ("Sequential", "Functional", "Model")
# Keras 3 writes the computation of a mask into the graph, as these operations.
MASK_OPERATIONS = ("NotEqual", "Any")


class Entry(NamedTuple):
    kind: str
    config: dict[str, Any]
    weights: list[Array]


class KerasFile(NamedTuple):
    version: str  # empty if the file does not say
    input_shape: list[int | None]  # without the batch axis
    entries: list[Entry]


def read_keras(path: Path) -> KerasFile:
    try:
        if not zipfile.is_zipfile(path):
            with h5py.File(path, "r") as file:
                if "model_config" not in file.attrs:
                    raise ValueError("It holds weights only, with no model config. Save the whole model.")
                config = json.loads(file.attrs["model_config"])
                return _contents(file.attrs.get("keras_version"), config, _Reader(file["model_weights"], True))
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                check_limit(
                    f"The size of {member.filename}",
                    member.file_size,
                    LARGEST_TEXT if member.filename.endswith("json") else LARGEST_FILE,
                )
            if "model.weights.h5" not in archive.namelist():
                raise ValueError("It has no model.weights.h5. Sharded weights are not supported.")
            version, config = (
                json.loads(archive.read("metadata.json")).get("keras_version"),
                json.loads(archive.read("config.json")),
            )
            with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
                return _contents(version, config, _Reader(file, False))
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zipfile.zlib.error) as error:  # type: ignore[attr-defined]
        raise ValueError(f"It is not a whole Keras file: {error}") from None


def _contents(version: Any, model: dict[str, Any], reader: "_Reader") -> KerasFile:
    if model["class_name"] not in MODELS:
        raise ValueError(
            f"{model['class_name']} is a custom model, whose code the file does not hold. Export it to ONNX."
        )
    entries = list(reader.entries(model, reader.root, 0))
    configs = [entry.config for entry in entries[:1]] + [model["config"] if isinstance(model["config"], dict) else {}]
    shapes = [
        c[key] for c in configs for key in ("batch_shape", "batch_input_shape", "build_input_shape") if c.get(key)
    ]
    version = version.decode() if isinstance(version, bytes) else str(version or "")
    return KerasFile(version, list(shapes[0][1:]) if shapes else [], [e for e in entries if e.kind != "InputLayer"])


def _sources(layer: dict[str, Any]) -> list[str]:
    """The layers that feed this one, in either version's form. Masks, which follow the data, are left out."""
    names = []
    for node in layer.get("inbound_nodes", []):
        if isinstance(node, dict):
            arguments = [node["args"], *(value for key, value in node["kwargs"].items() if key != "mask")]
            names += re.findall(r'"keras_history": \["(.*?)", \d+, \d+\]', json.dumps(arguments))
        else:
            for link in node if isinstance(node[0], list) else [node]:
                names += [link[0], *(str(value) for value in dict(*link[3:]).values() if isinstance(value, list))]
    return names


def _chain(model: dict[str, Any]) -> list[dict[str, Any]]:
    config = model["config"]
    layers: list[dict[str, Any]] = config if isinstance(config, list) else config["layers"]
    check_limit("The number of layers", len(layers), MOST_NODES)
    if model["class_name"] != "Sequential":
        layers = [layer for layer in layers if layer["class_name"] not in MASK_OPERATIONS]
        names = [json.dumps(layer["name"])[1:-1] for layer in layers]
        outputs = np.array(config["output_layers"], object).reshape(-1, 3)[:, 0].tolist()
        links = [[json.dumps(n)[1:-1] if "\\" not in n else n for n in _sources(layer)] for layer in layers]
        if links != [[], *([name] for name in names[:-1])] or outputs != [layers[-1]["name"]]:
            forks = [
                layer["name"] for layer, link, name in zip(layers[1:], links[1:], names, strict=False) if link != [name]
            ]
            raise ValueError(f"Its layers are not one chain, at {forks or outputs}. Export it to ONNX.")
    return layers


class _Reader:
    def __init__(self, root: Any, legacy: bool) -> None:
        self.root, self.legacy, self.elements = root, legacy, 0

    def child(self, group: Any, path: str | bytes) -> Any:
        """Only hard links are followed, so nothing outside the file is read."""
        for name in (path.decode() if isinstance(path, bytes) else path).split("/"):
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                return None
            group = group[name]
        return group

    def array(self, dataset: Any) -> Array:
        if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual or dataset.dtype.kind != "f":
            raise ValueError("A weight is missing, is not floating point, or lies outside the file.")
        self.elements += math.prod(dataset.shape)
        check_limit("The size of its weights", self.elements, MOST_ELEMENTS // 2)
        if dataset.size and not dataset.id.get_storage_size():
            raise ValueError(f"The weight {dataset.name} was never written.")
        return np.asarray(dataset, np.float64)

    def variables(self, group: Any, depth: int = 0) -> list[Array]:
        """A .keras layer's weights: its own, then those of the layers that it wraps."""
        if group is None or depth > 3:
            return []
        own = self.child(group, "vars") or ()
        arrays = [self.array(self.child(own, str(index))) for index in range(len(own))]
        inner = ("cell", "forward_layer", "backward_layer") if "forward_layer" in group else ("cell", "layer")
        return arrays + [array for name in inner for array in self.variables(self.child(group, name), depth + 1)]

    def entries(self, model: dict[str, Any], group: Any, depth: int) -> Iterator[Entry]:
        check_limit("The nesting of models", depth, DEEPEST_NESTING)
        counts: Counter[str] = Counter()
        for layer in _chain(model):
            kind, config = layer["class_name"], layer["config"]
            if self.legacy:
                own = group if depth else self.child(group, config["name"])
                names = (
                    [n.decode() if isinstance(n, bytes) else n for n in own.attrs.get("weight_names", ())]
                    if own
                    else []
                )
                # A nested model's weights all lie in its one group, under their layers' names.
                names = [name for name in names if not depth or config["name"] in name.split("/")[:-1]]
            else:
                # Here a layer is filed under its class and a counter, not under its name.
                key = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", kind)).lower()
                own = (
                    self.child(group, f"layers/{key}_{counts[key]}" if counts[key] else f"layers/{key}")
                    if group
                    else None
                )
                counts[key] += 1
            if kind in MODELS:
                yield from self.entries(layer, own, depth + 1)
            else:
                custom = layer.get("registered_name") not in (None, kind) or not layer.get(
                    "module", "keras"
                ).startswith(("keras", "tf_keras", "tensorflow"))
                weights = [self.array(self.child(own, name)) for name in names] if self.legacy else self.variables(own)
                yield Entry(f"the custom layer {kind}" if custom else kind, config, weights)
