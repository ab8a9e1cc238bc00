"""PyTorch modules and state dicts, read without importing torch."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, as_numbers
from rnnstream.layers.activation import Activation
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Embedding, LayerNorm
from rnnstream.layers.recurrent import GRU, LSTM, RNN, SRU

RECURRENT = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")
ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "Sigmoid": "sigmoid", "Softsign": "softsign"}
MATRICES = {"weight_ih": "w_x", "weight_hh": "w_h", "weight_hr": "projection"}
IGNORED = ("Identity", "Dropout", "Dropout1d", "AlphaDropout")


def from_torch(
    source: Any,
    *,
    prefix: str = "",
    kind: str | None = None,
    nonlinearity: str | None = None,
    dtype: Any = "float32",
    layout: str | None = None,
) -> Layer:
    """Convert a PyTorch module, a list of modules and layers to run in order, or one module's state dict.

    Dropout is dropped, as in evaluation. A `Conv1d` becomes causal, so its padding must be 0 (you pad on
    the left) or the whole receptive field (you cut the right end off).

    Parameters
    ----------
    prefix : str
        For a state dict: the start of the module's keys, such as "encoder.rnn.". Other keys are ignored.
    kind : {"Linear", "Embedding", "LayerNorm", "Conv1d"}, optional
        For a state dict whose keys could belong to more than one kind of module.
    nonlinearity : {"tanh", "relu"}, optional
        For the state dict of a plain RNN, which does not record it.
    layout : str, optional
        By default NTS for `batch_first` modules, and TNS otherwise.
    """
    if isinstance(source, Mapping):
        layers = _from_state_dict(source, prefix, kind, nonlinearity, dtype)
    elif prefix or kind or nonlinearity:
        raise ValueError("prefix, kind and nonlinearity apply to a state dict, not to a module.")
    else:
        layouts: set[str] = set()
        layers = _from_module(source, dtype, layouts)
        if layout is None and len(layouts) > 1:
            raise ValueError("Some of the modules are batch_first and some are not. Pass layout= to choose.")
        layout = layout or next(iter(layouts), None)
    stack = Sequential(*layers, dtype=dtype, layout=layout)
    return stack if len(layers) > 1 else stack[0].with_layout(stack.layout)


def _from_module(module: Any, dtype: Any, layouts: set[str]) -> list[Layer]:
    if isinstance(module, Layer):
        return [module]
    name, home = type(module).__name__, type(module).__module__
    if isinstance(module, list | tuple) or (home.startswith("torch.nn.") and name in ("Sequential", "ModuleList")):
        return [layer for child in module for layer in _from_module(child, dtype, layouts)]
    if not home.startswith(("torch.nn.modules.", "rnnstream.integrations.")):
        raise TypeError(
            f"from_torch cannot see what {name}.forward does. Pass a list of its standard modules in the order "
            "in which they run, or export it with torch.onnx.export and open the file with rnnstream.load."
        )
    if name in IGNORED:
        return []
    weights = _Weights(module.state_dict(), "")
    if name in RECURRENT:
        if hasattr(module, "batch_first"):
            layouts.add("NTS" if module.batch_first else "TNS")
        layers = _recurrent_stack(weights, getattr(module, "nonlinearity", None), dtype)
    elif name == "SRU":
        layouts.add("NTS" if module.batch_first else "TNS")
        parts = [(weights.take(f"weight_l{k}"), weights.take(f"bias_l{k}")) for k in range(module.num_layers)]
        layers = [SRU(w, bias, dtype=dtype) for w, bias in parts]
    else:
        layers = [_simple_module(name, module, weights, dtype)]
    weights.check_all_used()
    return layers


def _simple_module(name: str, module: Any, weights: "_Weights", dtype: Any) -> Layer:
    if name == "Linear" or (name == "Embedding" and module.max_norm is None):
        return _weighted(name, weights, dtype)
    if name == "LayerNorm" and len(module.normalized_shape) == 1:
        gain = weights.take("weight") if module.elementwise_affine else np.ones(module.normalized_shape)
        return LayerNorm(gain, weights.optional("bias"), eps=module.eps, dtype=dtype)
    if name == "Conv1d":
        history = (module.kernel_size[0] - 1) * module.dilation[0]
        causal = module.padding in ((0,), (history,), "valid") and module.padding_mode == "zeros"
        if causal and module.stride == (1,) and module.groups == 1:
            return _weighted(name, weights, dtype, dilation=module.dilation[0])
    if name in ACTIVATIONS or (name == "Softplus" and module.beta == 1 and module.threshold >= 20):
        return Activation(name.lower())
    if name in ("LeakyReLU", "ELU"):
        return Activation("elu", module.alpha) if name == "ELU" else Activation("leaky_relu", module.negative_slope)
    if name == "Hardsigmoid":
        return Activation("hard_sigmoid", 1 / 6)
    if name in ("Softmax", "LogSoftmax") and module.dim in (-1, 2):
        return Activation("softmax" if name == "Softmax" else "log_softmax")
    raise ValueError(
        f"from_torch has no layer for {module!r}. Export the model with torch.onnx.export and use rnnstream.load."
    )


def _weighted(kind: str, weights: "_Weights", dtype: Any, **options: Any) -> Layer:
    weight = weights.take("weight")
    if kind == "Embedding":
        return Embedding(weight, dtype=dtype)
    if kind == "LayerNorm":
        return LayerNorm(weight, weights.optional("bias"), dtype=dtype)
    return (Dense if kind == "Linear" else Conv1d)(weight.T, weights.optional("bias"), dtype=dtype, **options)


def _from_state_dict(
    state_dict: Mapping[str, Any], prefix: str, kind: str | None, nonlinearity: str | None, dtype: Any
) -> list[Layer]:
    weights = _Weights(state_dict, prefix if not prefix or prefix.endswith(".") else prefix + ".")
    modules = sorted({name.rpartition(".")[0] for name in state_dict})
    if not any(re.fullmatch(r"weight(_[ih]h.*)?", name) for name in weights.unused):
        raise ValueError(
            f"The state dict has no module at prefix {prefix!r}. It records neither the order of its modules nor "
            f"what lies between them, so load each with prefix= and join them with Sequential. It has {modules}."
        )
    if "weight" not in weights.unused:
        layers = _recurrent_stack(weights, nonlinearity, dtype)
    else:
        if kind is None and weights.unused["weight"].ndim == 2 and "bias" in weights.unused:
            kind = "Linear"
        if kind not in (kinds := ("Linear", "Embedding", "LayerNorm", "Conv1d")):
            raise ValueError(f"The keys under {prefix!r} do not tell the kind of module. Pass kind= from {kinds}.")
        layers = [_weighted(kind, weights, dtype)]
    weights.check_all_used()
    return layers


class _Weights:
    """The arrays under a prefix. Each must be used, or the result would differ from PyTorch's."""

    def __init__(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        # In float64, the sum of two biases is rounded once.
        self.unused = {
            name.removeprefix(prefix): as_numbers(name, value.cpu().double() if hasattr(value, "cpu") else value)
            for name, value in state_dict.items()
            if name.startswith(prefix)
        }

    def optional(self, name: str) -> Array | None:
        return self.unused.pop(name, None)

    def take(self, name: str) -> Array:
        if name not in self.unused:
            found = [self.prefix + key for key in self.unused]
            raise ValueError(f"The state dict lacks {self.prefix + name!r}. Its unused keys are {found}.")
        return self.unused.pop(name)

    def check_all_used(self) -> None:
        if self.unused:
            raise ValueError(f"The state dict has keys that fit nowhere: {[self.prefix + k for k in self.unused]}.")


def _recurrent_stack(weights: _Weights, nonlinearity: str | None, dtype: Any) -> list[Layer]:
    names = list(weights.unused)
    numbers = [int(match[1]) for name in names if (match := re.fullmatch(r"\w+_l(\d+)(_reverse)?", name))]
    biased = any(name.startswith("bias_") for name in names)
    projected = any(name.startswith("weight_hr") for name in names)

    def direction(suffix: str) -> Layer:
        parts = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * biased + ["weight_hr"] * projected
        return _recurrent_layer({part: weights.take(part + suffix) for part in parts}, nonlinearity, dtype)

    if not numbers:
        return [direction("")]
    if any(name.endswith("_reverse") for name in names):
        return [Bidirectional(direction(f"_l{k}"), direction(f"_l{k}_reverse")) for k in range(max(numbers) + 1)]
    return [direction(f"_l{k}") for k in range(max(numbers) + 1)]


def cell_arrays(arrays: Mapping[str, Array], gru: bool) -> dict[str, Array]:
    """One direction's arrays under our names, from PyTorch's without their suffix."""
    ours = {name: arrays[theirs].T for theirs, name in MATRICES.items() if theirs in arrays}
    if "bias_ih" in arrays:
        ours["bias"] = arrays["bias_ih"] + arrays["bias_hh"]
        if gru:
            # The reset gate scales the candidate's recurrent bias, so that part cannot join the other.
            candidate = slice(2 * len(ours["w_h"]), None)
            ours["bias"][candidate], ours["candidate_bias"] = arrays["bias_ih"][candidate], arrays["bias_hh"][candidate]
    return ours


def _recurrent_layer(arrays: Mapping[str, Array], nonlinearity: str | None, dtype: Any) -> Layer:
    shapes = {name: array.shape for name, array in arrays.items()}
    if any(len(shape) != (2 if name in MATRICES else 1) or 0 in shape for name, shape in shapes.items()) or (
        shapes.get("bias_ih") != shapes.get("bias_hh")
    ):
        raise ValueError(f"These shapes belong to no LSTM, GRU or RNN: {shapes}.")
    gates = shapes["weight_hh"][0] / shapes.get("weight_hr", shapes["weight_hh"])[1]
    ours: dict[str, Any] = cell_arrays(arrays, gates == 3)
    if gates == 4 or "weight_hr" in arrays:
        return LSTM(**ours, dtype=dtype)
    if gates != 1:
        return GRU(**ours, dtype=dtype)
    if nonlinearity is None:
        raise ValueError('A state dict does not record an RNN\'s activation. Pass nonlinearity="tanh" or "relu".')
    return RNN(**ours, act=nonlinearity, dtype=dtype)
