"""From a Keras file to a model: layers if each keeps the time axis as it is, and else a traced window."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.formats.keras import windows
from rnnstream.formats.keras.file import Entry, read_keras
from rnnstream.formats.keras.layers import batch_norm, recurrent_layer
from rnnstream.formats.keras.windows import Part, Reshaping
from rnnstream.graph.frame import Port
from rnnstream.layers.activation import Activation
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Last, Masking, Reverse, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Embedding, LayerNorm, Scale
from rnnstream.models.graph_model import WindowModel
from rnnstream.models.model import Model

RECURRENT = ("LSTM", "GRU", "SimpleRNN")
TRAINING_ONLY = (
    "Dropout",
    "SpatialDropout1D",
    "GaussianNoise",
    "GaussianDropout",
    "AlphaDropout",
    "ActivityRegularization",
    "Identity",
)
SAME_NAME = ("tanh", "relu", "sigmoid", "elu", "softsign", "softplus", "softmax", "log_softmax")
MERGES = {"concat": "concat", "sum": "sum", "mul": "mul", "ave": "mean"}


def load_keras(path: Path, precision: Any, hard_sigmoid_slope: float | None = None) -> Model:
    version, shape, entries = read_keras(path)
    converter = Converter(hard_sigmoid_slope or {"2.": 0.2, "3.": 1 / 6}.get(version[:2]))
    parts: list[Part] = []
    unsupported: dict[str, str] = {}
    for entry in entries:
        try:
            parts += converter.convert(entry)
            # This release alone drops the mask after these layers, so its models were trained that way.
            if (
                version == "3.16.0"
                and converter.masked
                and entry.kind in (*RECURRENT, "Bidirectional", "TimeDistributed")
            ):
                parts.append(Masking(None))
        except NotImplementedError as error:
            unsupported.setdefault(str(error), entry.config.get("name", ""))
    if unsupported:
        listing = "; ".join(f"{what} (at {where!r})" for what, where in unsupported.items())
        raise ValueError(f"It uses what rnnstream does not support: {listing}.")
    layers = [part for part in parts if isinstance(part, Layer)]
    tokens = bool(layers) and isinstance(parts[0], Embedding)
    if len(shape) > 2 - tokens:
        raise ValueError(f"Its input has shape {(None, *shape)}; rnnstream takes (batch, time, features) or tokens.")
    if len(layers) == len(parts):
        model = Sequential(*layers, dtype=precision, layout="NTS")
        if not tokens and shape and shape[-1] not in (None, model.input_size):
            raise ValueError(f"Its input has {shape[-1]} features, but its weights take {model.input_size}.")
        return model
    reason = next(part.reason for part in parts if isinstance(part, Reshaping))
    if converter.masked or len(shape) != 2 - tokens or None in shape[1:]:
        raise ValueError(f"{reason}, which is supported only without masks and with a stated input shape.")
    port = Port("x", 0, (1, *(int(size or 0) for size in shape[1:])), 1, 0)
    return WindowModel(partial(windows.trace_window, parts, port), shape[0] or 256, [port], reason, precision, "NTS")


class Converter:
    def __init__(self, hard_sigmoid_slope: float | None) -> None:
        self.hard_sigmoid_slope = hard_sigmoid_slope
        self.masked = False
        self.has_time = True

    def activation(self, name: Any) -> Activation:
        if name == "hard_sigmoid":
            if self.hard_sigmoid_slope is None:
                raise ValueError(
                    "It does not state its Keras version. Pass hard_sigmoid_slope=0.2 for Keras 2, or 1/6 for Keras 3."
                )
            return Activation(name, self.hard_sigmoid_slope)
        if name == "leaky_relu":
            return Activation(name, 0.2)
        if name not in (*SAME_NAME, "linear", None):
            raise NotImplementedError(f"the activation {name}")
        return Activation(name if name in SAME_NAME else "identity")

    def convert(self, entry: Entry) -> list[Part]:
        kind, config, weights = entry
        if config.get("quantization_config") or config.get("lora_rank"):
            raise NotImplementedError(f"a quantised or LoRA {kind}")
        if kind in TRAINING_ONLY:
            return []
        if kind in RECURRENT:
            layer = self.recurrent(entry)
            if self.masked and config.get("zero_output_for_mask"):
                raise NotImplementedError("zero_output_for_mask outside Bidirectional")
            self.has_time = config["return_sequences"]
            if not config.get("go_backwards"):
                return list(layer) if isinstance(layer, Sequential) else [layer]
            flip = Reshaping(f"{config['name']} returns its sequence reversed", windows.flip)
            return [Reverse(layer), flip] if self.has_time else [Reverse(layer)]
        if kind == "Bidirectional":
            return [self.bidirectional(config, weights)]
        if kind == "TimeDistributed":
            inner = config["layer"]
            if inner["class_name"] not in (
                "Dense",
                "Activation",
                "BatchNormalization",
                "LayerNormalization",
                "LeakyReLU",
                "ReLU",
                *TRAINING_ONLY,
            ):
                raise NotImplementedError(f"TimeDistributed({inner['class_name']})")
            return self.convert(Entry(inner["class_name"], {**inner["config"], "axis": -1}, weights))
        if kind in windows.LAYERS or (kind == "Conv1D" and not _is_causal(config)):
            if config.get("data_format") == "channels_first":
                raise NotImplementedError(f"{kind} with channels_first")
            if kind == "Flatten" and not self.has_time:
                return []
            self.has_time = kind == "RepeatVector" or (self.has_time and not kind.startswith(("Flatten", "Global")))
            part = Reshaping(
                f"{config['name']} mixes or resamples its steps",
                partial(windows.LAYERS.get(kind, windows.conv), config, weights),
            )
            return [part, self.activation(config.get("activation"))]
        return [self.frame_wise(entry)]

    def frame_wise(self, entry: Entry) -> Layer:
        kind, config, weights = entry
        if kind in ("Dense", "Conv1D"):
            _check_weights(entry, 1 + config.get("use_bias", True), config["units" if kind == "Dense" else "filters"])
            act = self.activation(config.get("activation"))
            if kind == "Dense":
                return Dense(*weights, act=act, dtype="float64")
            return Conv1d(*weights, dilation=windows.first(config.get("dilation_rate", 1)), act=act, dtype="float64")
        if kind == "Embedding":
            _check_weights(entry, 1, config["output_dim"])
            self.masked |= bool(config.get("mask_zero"))
            return Embedding(weights[0], mask_zero=config.get("mask_zero", False), dtype="float64")
        if kind == "Masking":
            self.masked, value = True, config["mask_value"]
            return Masking(None if math.isnan(float(value)) else value)
        if kind == "Activation":
            return self.activation(config["activation"])
        if kind in ("LeakyReLU", "ELU"):
            return Activation(
                "elu" if kind == "ELU" else "leaky_relu", config.get("negative_slope", config.get("alpha"))
            )
        if kind == "ReLU" and config.get("max_value") is None and not config.get("threshold"):
            return (
                Activation("leaky_relu", config["negative_slope"])
                if config.get("negative_slope")
                else Activation("relu")
            )
        if kind not in ("Softmax", "BatchNormalization", "LayerNormalization", "Normalization"):
            raise NotImplementedError(kind)
        if (
            np.ravel(config.get("axis", -1)).tolist() not in ([-1], [1 + self.has_time])
            or config.get("rms_scaling")
            or config.get("invert")
        ):
            raise NotImplementedError(f"{kind} with this axis, rms_scaling or invert")
        return Activation("softmax") if kind == "Softmax" else _normalisation(entry)

    def recurrent(self, entry: Entry) -> Layer:
        kind, config, weights = entry
        if kind not in RECURRENT or config.get("return_state") or config.get("time_major"):
            raise NotImplementedError(f"{kind} with return_state or time_major" if kind in RECURRENT else kind)
        _check_weights(entry, 2 + config.get("use_bias", True), config["units"] * {"LSTM": 4, "GRU": 3}.get(kind, 1))
        activations = {"act": self.activation(config["activation"])}
        if kind != "SimpleRNN":
            activations["gate_act"] = self.activation(config["recurrent_activation"])
        layer = recurrent_layer(kind, weights, config.get("reset_after", False), **activations)
        return layer if config["return_sequences"] else Sequential(layer, Last(carry=config.get("stateful", False)))

    def bidirectional(self, config: dict[str, Any], weights: list[Array]) -> Layer:
        sides, half = [config["layer"], config.get("backward_layer") or config["layer"]], len(weights) // 2
        if config["merge_mode"] not in MERGES or sides[0]["config"].get("go_backwards"):
            raise NotImplementedError("Bidirectional with merge_mode=None or go_backwards")
        forward, backward = (
            self.recurrent(Entry(side["class_name"], side["config"], part))
            for side, part in zip(sides, (weights[:half], weights[half:]), strict=True)
        )
        self.has_time = sides[0]["config"]["return_sequences"]
        return Bidirectional(forward, backward, MERGES[config["merge_mode"]])


def _is_causal(config: dict[str, Any]) -> bool:
    plain = (
        windows.first(config["strides"]) == config.get("groups", 1) == 1
        and config.get("data_format") != "channels_first"
    )
    return plain and (config["padding"] == "causal" or windows.first(config["kernel_size"]) == 1)


def _check_weights(entry: Entry, count: int, columns: int) -> None:
    if len(entry.weights) != count or entry.weights[0].shape[-1:] != (columns,):
        raise ValueError(
            f"The config of {entry.config['name']!r} does not fit weights of shapes {[w.shape for w in entry.weights]}."
        )


def _normalisation(entry: Entry) -> Layer:
    kind, config, weights = entry
    if kind == "Normalization":
        mean, variance = (np.ravel(v) for v in (weights[:2] or (config["mean"], config["variance"])))
        scale = 1 / np.maximum(np.sqrt(variance), 1e-7)
        return Scale(scale, -mean * scale, dtype="float64")
    weights = list(weights)
    gain, bias = (weights.pop(0) if config.get(key, True) else None for key in ("scale", "center"))
    if kind == "BatchNormalization":
        return batch_norm(
            1 if gain is None else gain, 0 if bias is None else bias, weights[0], weights[1], config["epsilon"]
        )
    if gain is None and bias is None:
        raise NotImplementedError("LayerNormalization with neither scale nor center")
    return LayerNorm(np.ones_like(bias) if gain is None else gain, bias, eps=config["epsilon"], dtype="float64")
