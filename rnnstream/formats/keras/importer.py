"""From a Keras file to a model: our layers where it is a chain of them, and else a trace."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32
from rnnstream.formats.keras.chain import Chain
from rnnstream.formats.keras.file import KerasFile, read_keras
from rnnstream.formats.keras.model import MODELS, Entry, Ref, input_shape, leaves
from rnnstream.formats.keras.network import RECURRENT, Network, Signal, Version
from rnnstream.layers.combinators import Sequential
from rnnstream.layers.feedforward import Embedding
from rnnstream.models.model import Model
from rnnstream.tracing.layout import expand_dims, squeeze
from rnnstream.tracing.source import Input, Source
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import UnsupportedError


def load_keras(path: Path, precision: str, hard_sigmoid_slope: float | None = None) -> Model:
    file = read_keras(path)
    version, shape = (
        Version(file, hard_sigmoid_slope),
        input_shape(file.model.parts[leaves(file.model.inputs)[0].layer]),
    )
    with suppress(UnsupportedError):
        layers = [] if file.misfits else list(Chain(version).layers(file.model))
        takes_tokens = bool(layers) and isinstance(layers[0], Embedding)
        if layers and len(shape or ()) <= 3 - takes_tokens:
            model = Sequential(*layers, dtype=precision, layout="NTS")
            if shape and not takes_tokens and model.input_size and shape[-1] not in (None, model.input_size):
                raise ValueError(f"Its input has {shape[-1]} features, but its weights take {model.input_size}.")
            window = shape[1] if shape and len(shape) == 3 - takes_tokens else None
            return model.with_metadata({"window": window}) if window else model
    source = KerasSource(file, version)
    return source.model(precision, None if source.sequences else "NTS")


def _port_names(refs: Any, lone: str) -> list[str]:
    if isinstance(refs, dict) and len(refs) == len(leaves(refs)):
        return list(refs)
    counts: Counter[str] = Counter()
    names = [
        ref.layer + (f".{counts[ref.layer] - 1}" if counts.update([ref.layer]) or counts[ref.layer] > 1 else "")
        for ref in leaves(refs)
    ]
    return names if len(names) > 1 else [lone]


def _readers(model: Entry, ref: Ref) -> list[tuple[Entry, bool]]:
    """The layers that read a tensor, and whether as their mask."""
    found = []
    for part in model.parts.values():
        for arguments, options in part.calls:
            if part.kind in MODELS and ref in leaves(arguments):
                found += _readers(part, leaves(part.inputs)[leaves(arguments).index(ref)])
            elif ref in leaves([arguments, options.get("mask")]):
                found.append((part, ref not in leaves(arguments)))
    return found


def _input(model: Entry, ref: Ref, name: str, clock: int) -> Input:
    """Any choice of time axis gives Keras's result at the file's own shape. It says only which other shapes work."""
    shape, readers = input_shape(model.parts[ref.layer]), _readers(model, ref)
    if shape is None:
        raise ValueError("It does not state the shape of its input.")
    free = [axis for axis, size in enumerate(shape) if axis and size is None]
    if len(free) > 1:
        raise ValueError(f"Its input has shape {tuple(shape)}, in which more than time is left open.")
    has_steps = any(is_mask or (part.kind == "Embedding" and shape[1:] > [1]) for part, is_mask in readers if not free)
    is_turned = any(
        "1D" in part.kind and part.config.get("data_format") == "channels_first" and not RECURRENT.fullmatch(part.kind)
        for part, _ in readers
    )
    time = free[0] if free else 1 + is_turned if len(shape) > 2 or has_steps else None
    dtype = str(model.parts[ref.layer].config.get("dtype"))
    sizes = (1, *(size or 0 for size in shape[1:]))
    return Input(name, sizes, np.dtype(dtype) if dtype.startswith(("int", "uint", "bool")) else FLOAT32, time, 0, clock)


class KerasSource(Source):
    def __init__(self, file: KerasFile, version: Version) -> None:
        self.file, self.version, model = file, version, file.model
        named = zip(leaves(model.inputs), _port_names(model.inputs, "x"), strict=True)
        inputs = [_input(model, ref, name, clock) for clock, (ref, name) in enumerate(named)]
        if all(port.time_axis is None for port in inputs):
            inputs = [Input(port.name, port.shape[1:], port.dtype) for port in inputs]
        super().__init__(inputs)

    def run(self, inputs: dict[str, Tensor]) -> Mapping[str, Operand]:
        network, model = Network(self.version), self.file.model
        signals = [Signal(x if self.sequences else expand_dims(x, 0)) for x in inputs.values()]
        try:
            with network.listing_all():
                results = network.run(model, signals, "")
        except ValueError as error:
            if isinstance(error, UnsupportedError) or not self.file.misfits:
                raise
        if self.file.misfits:
            raise ValueError(f"The config of {self.file.misfits} does not fit the number of weights in the file.")
        ys = [signal.value if self.sequences else squeeze(signal.value, 0) for signal in results]
        return dict(zip(_port_names(model.outputs, "y"), ys, strict=True))
