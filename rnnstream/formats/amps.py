"""Amp models in JSON: RTNeural and AIDA-X, GuitarML, and Neural Amp Modeler's LSTM."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_count, as_exact
from rnnstream.formats.keras.cells import KINDS, keras_cell
from rnnstream.formats.torch.layers import to_layers
from rnnstream.layers.activation import Activation
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Residual, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Scale, batch_norm
from rnnstream.layers.recurrent import LSTM, layer_of


def is_amp(content: Mapping[str, Any]) -> bool:
    return not content.keys().isdisjoint({"layers", "model_data", "architecture"})


def load_amp(content: Mapping[str, Any], precision: Any) -> Layer:
    if "layers" in content and "in_shape" not in content:
        raise ValueError(
            "It lists layers, but has no in_shape, so it is not RTNeural's format. Export the network to ONNX."
        )
    if str(content.get("model_data", {}).get("model", "SimpleRNN")) != "SimpleRNN":
        raise ValueError(f"It is a {content['model_data']['model']}, not a SimpleRNN. Export the network to ONNX.")
    read = _nam if "architecture" in content else _guitarml if "model_data" in content else _rtneural
    model = Sequential(*read(content), dtype=precision)
    places = [content, content.get("metadata") or {}, content.get("model_data") or {}]
    rates = [place[key] for place in places for key in ("sample_rate", "samplerate") if place.get(key)]
    return model.with_metadata({"sample_rate": round(float(rates[0]))}) if rates and float(rates[0]) > 0 else model


def _with_skip(layers: list[Layer], skip: Any) -> list[Layer]:
    """With `skip`, the first input is added to the output. Any other inputs are knobs."""
    if not skip:
        return layers
    stack = Sequential(*layers, dtype="float64")
    if skip != 1 or stack.output_size != 1:
        raise ValueError(f"A skip of {skip} with {stack.output_size} outputs is not supported.")
    if stack.input_size == 1:
        return [Residual(stack)]
    # The output goes into the first input's place, and only that place is kept.
    first = np.eye(1, stack.input_size)
    return [Residual(Sequential(*layers, Dense(first), dtype="float64")), Dense(first.T)]


def _rtneural(content: Mapping[str, Any]) -> list[Layer]:
    width, layers, unsupported = as_count("in_shape", content["in_shape"][-1]), list[Layer](), []
    inputs = width
    for index, entry in enumerate(content["layers"]):
        try:
            parts = _rtneural_layer(entry)
        except NotImplementedError as error:
            unsupported.append(str(error))
            width = entry["shape"][-1]
            continue
        sizes = (parts[0].input_size or width, parts[0].output_size or width)
        if sizes != (width, entry["shape"][-1]):
            raise ValueError(
                f"Layer {index} says that it maps {width} to {entry['shape'][-1]}, "
                f"but its weights map {sizes[0]} to {sizes[1]}."
            )
        width, layers = sizes[1], layers + parts
    if unsupported:
        raise ValueError(f"It uses what rnnstream does not support: {', '.join(dict.fromkeys(unsupported))}.")
    layers = _with_skip(layers, content.get("in_skip"))
    in_gain, out_gain = (10 ** (float(content.get(key) or 0) / 20) for key in ("in_gain", "out_gain"))
    before: list[Layer] = [Scale([in_gain] + [1] * (inputs - 1), dtype="float64")] * (in_gain != 1)
    after: list[Layer] = [Scale([out_gain] * width, dtype="float64")] * (out_gain != 1)
    return before + layers + after


def _rtneural_layer(entry: Mapping[str, Any]) -> list[Layer]:
    kind, act = entry["type"], entry.get("activation") or None
    weights = [as_exact(f"A weight of a {kind} layer", w, FLOAT64) for w in entry.get("weights", [])]
    if act not in (None, "tanh", "relu", "sigmoid", "softmax", "elu"):
        raise NotImplementedError(f"the activation {act}")
    if kind in ("dense", "time-distributed-dense"):
        return [Dense(*weights, act=act, dtype="float64")]
    if kind == "conv1d" and np.ravel(entry.get("groups", 1))[0] == 1:
        if len(weights[0]) != np.ravel(entry["kernel_size"])[-1]:
            raise ValueError(
                f"A kernel_size of {entry['kernel_size']} does not fit weights of shape {weights[0].shape}."
            )
        return [Conv1d(*weights, dilation=np.ravel(entry["dilation"])[-1], act=act, dtype="float64")]
    if kind in ("lstm", "gru"):
        # Here "activation" repeats the cell's own tanh; it is not applied again.
        if act not in (None, "tanh"):
            raise NotImplementedError(f"{kind} with the activation {act}")
        return [layer_of(keras_cell(KINDS[kind.upper()], *weights, reset_after=True))]
    if kind == "batchnorm":
        gain, bias = weights[:2] if len(weights) == 4 else (1, 0)
        return [batch_norm(gain, bias, weights[-2], weights[-1], entry["epsilon"]), *([Activation(act)] if act else [])]
    if kind == "activation":
        return [Activation(act or "identity")]
    raise NotImplementedError(f"grouped {kind}" if kind == "conv1d" else kind)


def _guitarml(content: Mapping[str, Any]) -> list[Layer]:
    settings, weights = content["model_data"], content["state_dict"]
    if stray := [name for name in weights if not name.startswith(("rec.", "lin."))]:
        raise ValueError(f"Its state_dict has keys that fit nowhere: {stray}.")
    stack = to_layers(weights, "float64", prefix="rec", nonlinearity="tanh")
    cells = list(stack) if isinstance(stack, Sequential) else [stack]
    head = to_layers(weights, "float64", prefix="lin", kind="Linear")
    found = {"unit_type": type(cells[0]).__name__, "input_size": stack.input_size, "hidden_size": stack.output_size}
    found |= {"num_layers": len(cells), "output_size": head.output_size}
    if wrong := {key: (settings[key], value) for key, value in found.items() if settings.get(key, value) != value}:
        raise ValueError(f"Its model_data and its weights disagree: {wrong}.")
    return _with_skip([*cells, head], settings.get("skip"))


def _nam(content: Mapping[str, Any]) -> list[Layer]:
    if str(content["architecture"]).strip().upper() != "LSTM":
        raise ValueError(
            f"Its architecture is {content['architecture']!r}; rnnstream runs NAM's LSTM only. Export others to ONNX."
        )
    if not re.match(r"0\.[5-7]\.", str(content.get("version"))):
        raise ValueError(f"Its version is {content.get('version')}; rnnstream reads NAM's files of 0.5 to 0.7.")
    inputs, units, depth = (
        as_count(key, content["config"][key]) for key in ("input_size", "hidden_size", "num_layers")
    )
    outputs = as_count("out_channels", content["config"].get("out_channels", 1))
    flat, used = as_exact("weights", content["weights"], FLOAT64).reshape(-1), 0
    size = 4 * units * (inputs + (2 * depth - 1) * units) + 6 * units * depth + (units + 1) * outputs
    if len(flat) != size:
        raise ValueError(f"Its config calls for {size} weights, but it has {len(flat)}.")

    def take(count: int) -> Array:
        nonlocal used
        used += count
        return flat[used - count : used]

    layers: list[Layer] = []
    for width in [inputs] + [units] * (depth - 1):
        w, bias = take(4 * units * (width + units)).reshape(4 * units, -1).T, take(4 * units)
        layers.append(
            LSTM(w[:width], w[width:], bias, initial_state={"y": take(units), "c": take(units)}, dtype="float64")
        )
    return [*layers, Dense(take(units * outputs).reshape(outputs, units).T, take(outputs), dtype="float64")]
