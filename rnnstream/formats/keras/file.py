"""Reads .h5 and .keras files: the config, and each layer's weights under the names that Keras gives them."""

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

from rnnstream.common import archives
from rnnstream.common.arrays import FLOAT32, FLOAT64, Array
from rnnstream.common.extras import require
from rnnstream.common.limits import MOST_ELEMENTS, check_limit
from rnnstream.formats.keras.model import MODELS, Entry, parse

h5py = require("h5py", "keras")

STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
PROJECTIONS = ("query", "key", "value", "output")


class KerasFile(NamedTuple):
    version: str  # empty if the file does not say
    model: Entry
    misfits: list[str]  # the layers whose config does not fit their weights

    def is_from(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= version


def weight_names(entry: Entry) -> list[str]:
    """A layer's own, in the order in which it makes them."""
    kind, config = entry.kind, entry.config
    bias = ["bias"] * config.get("use_bias", True)
    if re.fullmatch(r"(CuDNN)?(LSTM|GRU|SimpleRNN)(Cell)?|ConvLSTM\dD", kind):
        return ["kernel", "recurrent_kernel", *bias]
    if convolution := re.fullmatch(r"Dense|(Separable|Depthwise)?Conv\dD(Transpose)?", kind):
        return [*(["depthwise_kernel", "pointwise_kernel"] if convolution[1] == "Separable" else ["kernel"]), *bias]
    affine = ["gamma"] * config.get("scale", True) + ["beta"] * config.get("center", True) if "Norm" in kind else []
    scale = ["scale"] * bool(config.get("use_scale"))
    return {
        "Embedding": ["embeddings"],
        "EinsumDense": ["kernel"] + ["bias"] * bool(config.get("bias_axes")),
        "BatchNormalization": [*affine, *STATISTICS[:2]],
        "LayerNormalization": affine,
        "GroupNormalization": affine,
        "RMSNormalization": ["scale"],
        "Normalization": list(STATISTICS[2:]) if config.get("mean") is None else [],
        "PReLU": ["alpha"],
        "Attention": scale + ["concat_score_weight"] * (config.get("score_mode") == "concat"),
        "AdditiveAttention": scale,
        "MultiHeadAttention": [f"{part}_{name}" for part in PROJECTIONS for name in ("kernel", *bias)],
    }.get(kind, [])


def read_keras(path: Path) -> KerasFile:
    try:
        if not zipfile.is_zipfile(path):
            with h5py.File(path, "r") as file:
                if "model_config" not in file.attrs:
                    raise ValueError("It holds weights only, with no model config. Save the whole model.")
                model, reader = _model(file.attrs["model_config"]), _Reader()
                for name, layer in model.parts.items():
                    reader.read_in_order(layer, reader.child(file["model_weights"], name))
                return KerasFile(_text(file.attrs.get("keras_version", "")), model, reader.misfits)
        members = archives.read_members(path, "config.json", "metadata.json", "model.weights.h5")
        if not members["model.weights.h5"]:
            raise ValueError("It has no model.weights.h5. Sharded weights are not supported.")
        model, reader = _model(members["config.json"]), _Reader()
        with h5py.File(io.BytesIO(members["model.weights.h5"]), "r") as file:
            reader.read_by_place(model, file)
        return KerasFile(json.loads(members["metadata.json"]).get("keras_version", ""), model, reader.misfits)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"It is not a whole Keras file: {error}") from None


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _model(text: str | bytes) -> Entry:
    config = json.loads(text)
    if (model := parse(config) if config["class_name"] in MODELS else None) is None or model.kind not in MODELS:
        raise ValueError(
            f"{config['class_name']} is a custom model, whose code the file does not hold. Export it to ONNX."
        )
    return model


def snake_case(name: str) -> str:
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def _slots(entry: Entry, trainable: bool = True) -> Iterator[tuple[bool, Entry, str]]:
    """Each weight of a layer and of its parts, and whether it is frozen."""
    trainable = trainable and entry.config.get("trainable", True)
    yield from ((not trainable or name in STATISTICS, entry, name) for name in weight_names(entry))
    for part in entry.parts.values():
        yield from _slots(part, trainable)


class _Reader:
    def __init__(self) -> None:
        self.elements, self.misfits = 0, list[str]()

    def child(self, group: Any, *paths: str) -> Any:
        """At the first of these paths that it has. Only hard links are followed, so nothing outside is read."""
        for path in paths if group is not None else ():
            found = group
            for name in path.split("/"):
                is_there = (
                    name and isinstance(found, h5py.Group) and isinstance(found.get(name, getlink=True), h5py.HardLink)
                )
                found = found[name] if is_there else None
            if found is not None:
                return found
        return None

    def array(self, dataset: Any, name: str) -> Array:
        is_plain = isinstance(dataset, h5py.Dataset) and not (dataset.external or dataset.is_virtual)
        if not is_plain or (dataset.dtype.kind != "f" and name != "count"):
            raise ValueError("A weight is missing, is not floating point, or lies outside the file.")
        self.elements += math.prod(dataset.shape)
        check_limit("The size of its weights", self.elements, MOST_ELEMENTS // 2)
        if dataset.size and not dataset.id.get_storage_size():
            raise ValueError(f"The weight {dataset.name} was never written.")
        return np.asarray(dataset, FLOAT64 if dataset.dtype == FLOAT64 else FLOAT32)

    def read_in_order(self, layer: Entry, group: Any) -> None:
        """An .h5 file has one list for each of the model's layers: what is trainable in it, and then what is not."""
        slots = sorted(_slots(layer), key=lambda slot: slot[0])
        paths = [] if group is None else list(map(_text, group.attrs.get("weight_names", ())))
        if len(paths) != len(slots):
            self.misfits.append(layer.name)
        for (_, entry, name), path in zip(slots, paths, strict=False) if len(paths) == len(slots) else ():
            entry.weights[name] = self.array(self.child(group, path), name)

    def read_by_place(self, entry: Entry, group: Any) -> None:
        """A .keras file has a group for each layer: under its attribute, or else under its class and a counter."""
        homes = [group, self.child(group, "cell")] if not entry.parts else [group]
        homes += [self.child(group, f"{part}_dense", f"_{part}_dense") for part in PROJECTIONS]
        groups = [own for home in homes if (own := self.child(home, "vars")) is not None]
        datasets, names = [self.child(own, str(k)) for own in groups for k in range(len(own))], weight_names(entry)
        if len(datasets) == len(names):
            entry.weights = {name: self.array(dataset, name) for name, dataset in zip(names, datasets, strict=True)}
        else:
            self.misfits.append(entry.name)
        counts: Counter[str] = Counter()
        for attribute, part in entry.parts.items():
            if part.is_operation:
                continue
            key = snake_case(part.kind)
            counted, counts[key] = f"{key}_{counts[key]}" if counts[key] else key, counts[key] + 1
            # Keras 2 on Windows joins the two with a backslash.
            paths = [
                f"{home}{slash}{counted}"
                for home in ("layers", "_layer_checkpoint_dependencies", "cells")
                for slash in "/\\"
            ]
            is_listed = entry.kind in (*MODELS, "StackedRNNCells")
            self.read_by_place(part, self.child(group, *(paths if is_listed else [attribute])))
