"""A Keras model that is one chain, whose every layer keeps the time axis as it is, as our layers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.formats.keras.cells import KINDS, from_cudnn, keras_cell
from rnnstream.formats.keras.layers import TRAINING_ONLY
from rnnstream.formats.keras.model import MODELS, Entry, Ref, leaves
from rnnstream.formats.keras.network import Version
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.layers.activation import ACROSS_FEATURES, Activation, as_formula
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Last, Masking, Reverse, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Embedding, LayerNorm, Scale, batch_norm
from rnnstream.layers.recurrent import layer_of
from rnnstream.tracing.tracer import UnsupportedError

MERGES = {"concat": "concat", "sum": "sum", "mul": "mul", "ave": "mean"}
CELL_SETTINGS = ("activation", "recurrent_activation", "reset_after")


def require(condition: Any) -> None:
    if not condition:
        raise UnsupportedError


class Chain:
    """Its methods raise UnsupportedError for a model that must be traced instead."""

    def __init__(self, version: Version) -> None:
        self.version, self.has_time, self.has_masks = version, True, False
        self.mask: tuple[Ref, float] | None = None  # it is where that tensor differs from that number

    def layers(self, model: Entry) -> Iterator[Layer]:
        require(len(leaves(model.inputs)) == 1)
        last = leaves(model.inputs)[0]
        for name, entry in model.parts.items():
            if entry.kind != "InputLayer" and not entry.is_operation:
                require(len(entry.calls) == 1 and entry.calls[0].arguments == [last])
                options = {key: value for key, value in entry.calls[0].options.items() if value}
                require(options.keys() <= {"mask"})
                require(not options or (self.mask and _mask_at(model, options["mask"]) == self.mask))
                yield from self.layers(entry) if entry.kind in MODELS else self.with_mask_rule(entry, last)
                last = Ref(name)
        require(leaves(model.outputs) == [last])

    def with_mask_rule(self, entry: Entry, source: Ref) -> Iterator[Layer]:
        yield from self.convert(entry)
        if entry.kind == "Masking" or entry.config.get("mask_zero"):
            self.mask, self.has_masks = (source, entry.config.get("mask_value", 0)), True
        elif self.has_masks and not self.version.keeps_mask(entry.kind):
            self.mask = None
            yield from [Masking(None)] * (entry.kind not in ("Conv1D", "Flatten"))

    def activation(self, entry: Entry, *used: str) -> Activation:
        name = entry.config.get("activation")
        formula = self.version.settings(entry, ["activation", *used]).get("activation")
        require(name in ACROSS_FEATURES or (isinstance(formula, Formula) and FUNCTIONS[formula.name].in_cells))
        return Activation(name if name in ACROSS_FEATURES else as_formula("activation", formula))  # type: ignore[arg-type]

    def convert(self, entry: Entry) -> list[Layer]:
        kind, config = entry.kind, entry.config
        if kind in (*TRAINING_ONLY, "Identity") or (kind == "Flatten" and not self.has_time):
            return []
        if kind == "Bidirectional":
            sides = list(entry.parts.values())
            require(
                config["merge_mode"] in MERGES and [bool(s.config.get("go_backwards")) for s in sides] == [False, True]
            )
            require(not self.mask or self.version.zeroes_bidirectional)
            return [Bidirectional(self.recurrent(sides[0]), self.recurrent(sides[1]), MERGES[config["merge_mode"]])]
        if kind == "TimeDistributed":
            inner = entry.parts["layer"]
            require(
                inner.kind in ("Dense", "Activation", "LeakyReLU", "ReLU", *TRAINING_ONLY)
                or "Normalization" in inner.kind
            )
            return self.convert(
                Entry(
                    inner.kind, inner.config | ({"axis": -1} if "axis" in inner.config else {}), weights=inner.weights
                )
            )
        if kind.removeprefix("CuDNN") not in KINDS:
            return [self.frame_wise(entry, {name: array.astype(float) for name, array in entry.weights.items()})]
        layer = self.recurrent(entry)
        require(
            not (self.mask and config.get("zero_output_for_mask"))
            and not (config.get("go_backwards") and self.has_time)
        )
        return (
            [Reverse(layer)]
            if config.get("go_backwards")
            else list(layer)
            if isinstance(layer, Sequential)
            else [layer]
        )

    def recurrent(self, entry: Entry) -> Layer:
        require(entry.kind.removeprefix("CuDNN") in KINDS)
        used = (*CELL_SETTINGS, "return_sequences", "go_backwards", "stateful", "zero_output_for_mask")
        settings = {key: value for key, value in self.version.settings(entry, used).items() if key in CELL_SETTINGS}
        require(
            all(
                isinstance(a, bool) or (isinstance(a, Formula) and FUNCTIONS[a.name].in_cells)
                for a in settings.values()
            )
        )
        weights: Any = (
            KINDS[entry.kind.removeprefix("CuDNN")],
            *(array.astype(float) for array in entry.weights.values()),
        )
        layer = layer_of(from_cudnn(*weights) if entry.kind.startswith("CuDNN") else keras_cell(*weights, **settings))
        self.has_time = entry.config["return_sequences"]
        return layer if self.has_time else Sequential(layer, Last(carry=entry.config.get("stateful", False)))

    def frame_wise(self, entry: Entry, weights: dict[str, Array]) -> Layer:
        kind, config = entry.kind, entry.config
        if kind == "Dense":
            return Dense(*weights.values(), act=self.activation(entry), dtype="float64")
        if kind == "Conv1D":
            act = self.activation(entry, "strides", "padding", "data_format", "dilation_rate", "groups")
            require(
                np.prod(config["strides"]) == config.get("groups", 1) == 1
                and config.get("data_format") != "channels_first"
            )
            require(config["padding"] == "causal" or len(weights["kernel"]) == 1)
            return Conv1d(
                *weights.values(), dilation=int(np.prod(config.get("dilation_rate", 1))), act=act, dtype="float64"
            )
        if kind == "Embedding":
            return Embedding(weights["embeddings"], **self.version.settings(entry, ["mask_zero"]), dtype="float64")
        if kind == "Masking":
            # Nothing equals NaN, so Keras masks nothing.
            return Masking(None if math.isnan(float(config["mask_value"])) else config["mask_value"])
        if kind == "Activation":
            return self.activation(entry)
        if kind in ("LeakyReLU", "ELU", "ReLU"):
            require(config.get("max_value") is None and not config.get("threshold"))
            slope = config.get("negative_slope", config.get("alpha"))
            return (
                Activation("relu")
                if kind == "ReLU" and not slope
                else Activation("elu" if kind == "ELU" else "leaky_relu", slope)
            )
        require(kind in ("Softmax", "BatchNormalization", "LayerNormalization", "Normalization"))
        settings = self.version.settings(entry, ["axis", "epsilon", "mean", "variance"]) | weights
        require(np.ravel(config.get("axis", -1)).tolist() in ([-1], [1 + self.has_time]))
        if kind == "Softmax":
            require(not self.mask)
            return Activation("softmax")
        if kind == "Normalization":
            scale = 1 / np.maximum(np.sqrt(np.ravel(settings["variance"])), 1e-7)
            require(np.size(settings["mean"]) == len(scale))
            return Scale(scale, -np.ravel(settings["mean"]) * scale, dtype="float64")
        gain, bias = weights.get("gamma"), weights.get("beta")
        if kind == "BatchNormalization":
            statistics = weights["moving_mean"], weights["moving_variance"], config["epsilon"]
            return batch_norm(weights.get("gamma", 1), weights.get("beta", 0), *statistics)
        require(weights)
        return LayerNorm(np.ones_like(bias) if gain is None else gain, bias, eps=config["epsilon"], dtype="float64")


def _mask_at(model: Entry, ref: Any) -> tuple[Ref, float] | None:
    """Keras 3 records a Masking layer's mask as Any(NotEqual(x, value)), and an Embedding's as NotEqual(x, 0)."""
    entry = model.parts[ref.layer] if isinstance(ref, Ref) else None
    if entry and entry.is_operation and entry.kind == "Any" and entry.config.get("axis") == -1:
        return _mask_at(model, entry.calls[0].arguments[0])
    return tuple(entry.calls[0].arguments) if entry and entry.is_operation and entry.kind == "NotEqual" else None
