"""Reads the archive: its configuration as a list of vertices, its flat parameters, and any normaliser."""

import io
import json
import math
import re
import struct
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common import archives
from rnnstream.common.arrays import Array
from rnnstream.common.limits import MOST_NODES, check_limit

TYPES = {"FLOAT": ">f4", "DOUBLE": ">f8", "HALF": ">f2", "INT": ">i4", "LONG": ">i8"}


class Vertex(NamedTuple):
    name: str
    config: Any
    inputs: list[str]
    preprocessor: Any = None


class Affine(NamedTuple):
    """A normaliser's statistics: normalised = (raw - centre) / spread."""

    centre: Array
    spread: Array


class Dl4jFile(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    vertices: list[Vertex]  # in the order of their parameters
    parameters: Array
    features: list[Affine]
    labels: list[Affine]


def kind_of(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An object's class in lower case, less "layer", and its fields. Early versions wrap those in the class's name."""
    name, fields = (config["@class"].rpartition(".")[2], config) if "@class" in config else next(iter(config.items()))
    return re.sub("^activation(?!layer)(?=.)|layer$|vertex$|preprocessor$", "", name.lower()), fields


class JavaStream(io.BytesIO):
    def take(self, size: int) -> bytes:
        if len(data := self.read(max(size, 0))) != size:
            raise ValueError("One of its arrays is cut short.")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f">{code}", self.take(struct.calcsize(f">{code}")))[0]

    def text(self) -> str:
        return self.take(self.number("H")).decode()

    def buffer(self) -> Array:
        length = self.number("q" if self.text() in ("LONG_SHAPE", "MIXED_DATA_TYPES") else "i")
        if (kind := self.text()) not in TYPES:
            raise ValueError(f"Its arrays are of the type {kind}, which is not supported.")
        return np.frombuffer(self.take(length * np.dtype(TYPES[kind]).itemsize), TYPES[kind])

    def array(self) -> Array:
        """As Nd4j.write has it: the rank, shape, strides and order, and then the data."""
        (rank, *layout), data = self.buffer().tolist(), self.buffer()
        if math.prod(layout[:rank]) != len(data):
            raise ValueError("One of its arrays does not fit its shape.")
        return data.reshape(layout[:rank], order="F" if layout[-1] == ord("f") else "C").astype(
            f"f{max(data.itemsize, 4)}"
        )


def read_dl4j(path: Path) -> Dl4jFile:
    members = archives.read_members(path, "configuration.json", "coefficients.bin", "normalizer.bin")
    if not members["coefficients.bin"]:
        raise ValueError("It has a configuration, but no coefficients.")
    config, parameters = (
        json.loads(members["configuration.json"]),
        JavaStream(members["coefficients.bin"]).array().ravel(),
    )
    statistics = _normaliser(JavaStream(members["normalizer.bin"])) if members["normalizer.bin"] else ([], [])
    check_limit("The number of layers", len(config.get("confs", config.get("vertices"))), MOST_NODES)
    if "confs" not in config:
        return Dl4jFile(config["networkInputs"], config["networkOutputs"], _graph(config), parameters, *statistics)
    vertices = [
        Vertex(str(k), conf["layer"], [str(k - 1) if k else "x"], config.get("inputPreProcessors", {}).get(str(k)))
        for k, conf in enumerate(config["confs"])
    ]
    return Dl4jFile(["x"], [vertices[-1].name], vertices, parameters, *statistics)


def _graph(config: dict[str, Any]) -> list[Vertex]:
    order = config.get("topologicalOrderStr")
    if not order:
        order, sorter = [], TopologicalSorter(config["vertexInputs"])
        sorter.prepare()
        while ready := sorter.get_ready():
            if len(set(ready) - set(config["networkInputs"])) > 1:
                raise ValueError("It does not record the order of its branches' parameters. Save it with version 1.0.")
            order += ready
            sorter.done(*ready)
    vertices = []
    for name in (name for name in order if name not in config["networkInputs"]):
        vertex, fields = config["vertices"][name], kind_of(config["vertices"][name])[1]
        layer = fields["layerConf"]["layer"] if "layerConf" in fields else vertex
        vertices.append(Vertex(name, layer, config["vertexInputs"][name], fields.get("preProcessor")))
    return vertices


def _normaliser(stream: JavaStream) -> tuple[list[Affine], list[Affine]]:
    if not stream.getvalue().startswith(b"\x00\x0aNORMALIZER"):
        raise ValueError("Its normaliser is a serialised Java object, which is not supported.")
    _, _, kind = stream.text(), stream.number("i"), stream.text()
    if kind.removeprefix("MULTI_") not in ("STANDARDIZE", "MIN_MAX"):
        raise ValueError(f"Its normaliser is of the type {kind}, which is not supported.")
    has_labels = stream.number("?")
    counts = (stream.number("i"), stream.number("i")) if kind.startswith("MULTI") else (1, 1)
    low, high = (stream.number("d"), stream.number("d")) if kind.endswith("MIN_MAX") else (0, 1)

    def statistics() -> Affine:
        first, second = (stream.array().ravel().astype(float) for _ in range(2))
        spread = np.maximum(second - first if kind.endswith("MIN_MAX") else second, 1e-5) / (high - low)
        return Affine(first - low * spread, spread)

    return [statistics() for _ in range(counts[0])], [statistics() for _ in range(counts[1] * has_labels)]
