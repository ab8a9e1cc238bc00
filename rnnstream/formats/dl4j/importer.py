"""From a Deeplearning4j file to a model."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnstream.formats.dl4j import layers
from rnnstream.formats.dl4j.file import Dl4jFile, Vertex, kind_of, read_dl4j
from rnnstream.models.model import Model
from rnnstream.tracing.elementwise import add, divide, multiply, subtract
from rnnstream.tracing.layout import expand_dims, swapaxes
from rnnstream.tracing.source import Input, Source
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import UnsupportedError, active
from rnnstream.tracing.walk import UNKNOWN, Walk


def load_dl4j(path: Path, precision: str | None) -> Model:
    source = Dl4jSource(read_dl4j(path))
    return source.model(precision, "NTS" if source.has_features_last else "NST")


def _unwrapped(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A layer, and those that it wraps."""
    kind, fields = kind_of(config)
    yield kind, fields
    for key in fields.keys() & {"fwd", "underlying", "layer"}:
        yield from _unwrapped(fields[key])


class Dl4jSource(Source):
    def __init__(self, file: Dl4jFile) -> None:
        self.file = file
        formats = {fields.get("rnnDataFormat") for vertex in file.vertices for _, fields in _unwrapped(vertex.config)}
        if formats >= {"NCW", "NWC"}:
            raise ValueError("Its layers mix the formats NCW and NWC, which is not supported.")
        self.has_features_last = "NWC" in formats
        super().__init__([self.input_for(name, clock) for clock, name in enumerate(file.inputs)])

    def input_for(self, name: str, clock: int) -> Input:
        """It is a sequence if it reaches a layer that goes along time before any other sequence has."""
        reached, is_sequence, widths = {name}, False, list[tuple[str, int]]()
        for vertex in (vertex for vertex in self.file.vertices if reached.intersection(vertex.inputs)):
            parts = list(_unwrapped(vertex.config))
            reached.add(vertex.name)
            is_sequence |= any(kind in layers.ALONG_TIME for kind, _ in parts)
            if not widths and len(vertex.inputs) == 1:
                widths = [
                    (kind, 1 if "embedding" in kind else fields["nin"])
                    for kind, fields in parts[-1:]
                    if fields.get("nin")
                ]
            elif not widths:
                break
        if not widths:
            raise ValueError(f"No layer states the size of its input {name!r}.")
        ((kind, width),) = widths
        if kind == "embeddingsequence":
            return Input(name, (1, 0), time_axis=1, batch_axis=0, clock=clock)
        if not is_sequence:
            return Input(name, (1, width), batch_axis=0)
        shape = (1, 0, width) if self.has_features_last else (1, width, 0)
        return Input(name, shape, time_axis=shape.index(0), batch_axis=0, clock=clock)

    def turned(self, x: Any) -> Any:
        return swapaxes(x, 1, 2) if x.ndim == 3 and not self.has_features_last else x

    def run(self, inputs: dict[str, Tensor]) -> Mapping[str, Operand]:
        file, walk, parameters = self.file, Walk(), layers.Parameters(self.file.parameters)
        active().prefers_float64 = file.parameters.dtype == np.float64
        values = {name: self.turned(x) for name, x in inputs.items()}
        values |= {port.name: expand_dims(values[port.name], 2) for port in self.sequences if len(port.shape) == 2}
        for name, (centre, spread) in zip(file.inputs, file.features, strict=bool(file.features)):
            values[name] = divide(subtract(values[name], centre), spread)

        def evaluate(vertex: Vertex) -> Any:
            kind, xs = kind_of(vertex.config)[0], [values[name] for name in vertex.inputs]
            # These two only fold time into the batch and back.
            if vertex.preprocessor and kind_of(vertex.preprocessor)[0] not in ("rnntofeedforward", "feedforwardtornn"):
                raise UnsupportedError(f"the preprocessor {kind_of(vertex.preprocessor)[0]}")
            parameters.prefix = f"{vertex.name}_"
            return (
                UNKNOWN if walk.unsupported and kind in layers.LAYERS else layers.layer(vertex.config, parameters, *xs)
            )

        with walk.listing_all():
            for vertex in file.vertices:
                kind = kind_of(vertex.config)[0]
                values[vertex.name] = walk.step(f"{kind} {vertex.name!r}", kind, partial(evaluate, vertex))
        if parameters.used != len(file.parameters):
            raise ValueError(f"Its layers take {parameters.used} parameters, but it has {len(file.parameters)}.")
        ys = [values[name] for name in file.outputs]
        for index, (centre, spread) in enumerate(file.labels):
            ys[index] = add(multiply(ys[index], spread), centre)
        return {name if len(ys) > 1 else "y": self.turned(y) for name, y in zip(file.outputs, ys, strict=True)}
