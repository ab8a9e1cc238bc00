"""PyTorch modules and state dicts, read without importing torch."""

import copy
import re
import sys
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
CONTAINERS = ("Sequential", "ModuleList")
# The homes of the hooks that only compute a weight, from keys that `_Weights` knows.
WEIGHT_HOOKS = {"torch.nn.utils.weight_norm", "torch.nn.utils.prune"}
IGNORED = ("Identity", "Dropout", "Dropout1d", "AlphaDropout")


class NeedsExampleError(TypeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}, so from_torch needs an example of its arguments: from_torch(module, example).")


def to_layers(source: Any, dtype: Any, layout: str | None = None, **options: Any) -> Layer:
    if isinstance(source, Mapping):
        layers = _from_state_dict(source, dtype, **options)
    else:
        layouts: set[str] = set()
        layers = [layer for module in _parts(source) for layer in _from_module(module, dtype, layouts)]
        if layout is None and len(layouts) > 1:
            raise ValueError("Some of the modules are batch_first and some are not. Pass layout= to choose.")
        layout = layout or next(iter(layouts), None)
    stack = Sequential(*layers, dtype=dtype, layout=layout)
    return stack if len(layers) > 1 else stack[0].with_layout(stack.layout)


def _kind_of(module: Any) -> str:
    """The name of its class, if it does nothing but what PyTorch or rnnstream gives that class."""
    if not hasattr(module, "_forward_hooks"):
        raise TypeError(f"from_torch takes modules, a list of them, or a state dict. It got {type(module).__name__}.")
    kind, shared = type(module), sys.modules["torch.nn.modules.module"]
    kind = kind.__base__ or kind if kind.__module__ == "torch.nn.utils.parametrize" else kind
    hooks = [type(hook).__module__ for hook in module._forward_pre_hooks.values()]
    if "forward" in vars(module) or not kind.__module__.startswith(("torch.nn.modules.", "rnnstream.integrations.")):
        raise NeedsExampleError(f"{kind.__name__} does not have a standard module's forward")
    if (
        set(hooks) - WEIGHT_HOOKS
        or module._forward_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    ):
        raise NeedsExampleError(f"{kind.__name__} has a forward hook")
    return kind.__name__


def _parts(source: Any) -> list[Any]:
    if isinstance(source, list | tuple) or (not isinstance(source, Layer) and _kind_of(source) in CONTAINERS):
        return [part for child in source for part in _parts(child)]
    return [source]


def leading_convolution(source: Any) -> Any:
    """The first Conv1d of a module that PyTorch runs on (batch, channel, time), or else None."""
    if isinstance(source, Mapping | list | tuple | Layer) or _kind_of(source) == "ModuleList":
        return None
    kinds = [_kind_of(part) for part in _parts(source)]
    return (
        _parts(source)[kinds.index("Conv1d")] if "Conv1d" in kinds and {*RECURRENT, "SRU"}.isdisjoint(kinds) else None
    )


def _from_module(module: Any, dtype: Any, layouts: set[str]) -> list[Layer]:
    if isinstance(module, Layer):
        return [module]
    if (name := _kind_of(module)) in IGNORED:
        return []
    if hasattr(module, "parametrizations"):
        module = copy.deepcopy(module).eval()  # in training, reading a spectral norm changes it
    arrays = {key: value for key, value in module.state_dict().items() if not key.startswith("parametrizations.")}
    weights = _Weights(
        arrays | {key: getattr(module, key).detach() for key in getattr(module, "parametrizations", ())}, ""
    )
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


def _simple_module(name: str, module: Any, weights: _Weights, dtype: Any) -> Layer:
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
    raise NeedsExampleError(f"There is no layer for {module!r}")


def _weighted(kind: str, weights: _Weights, dtype: Any, **options: Any) -> Layer:
    weight = weights.take("weight")
    if kind == "Embedding":
        return Embedding(weight, dtype=dtype)
    if kind == "LayerNorm":
        return LayerNorm(weight, weights.optional("bias"), dtype=dtype, **options)
    return (Dense if kind == "Linear" else Conv1d)(weight.T, weights.optional("bias"), dtype=dtype, **options)


def _from_state_dict(
    state_dict: Mapping[str, Any],
    dtype: Any,
    prefix: str = "",
    kind: str | None = None,
    nonlinearity: str | None = None,
    **options: Any,
) -> list[Layer]:
    weights = _Weights(state_dict, prefix if not prefix or prefix.endswith(".") else prefix + ".")
    modules = sorted({name.rpartition(".")[0] for name in state_dict})
    if not any(re.fullmatch(r"weight(_[ih]h.*)?", name) for name in weights.unused):
        raise ValueError(
            f"The state dict has no module at prefix {prefix!r}. It records neither the order of its modules nor "
            f"what lies between them, so load each with prefix= and join them with Sequential. It has {modules}."
        )
    if stray := options.keys() - {{"Conv1d": "dilation", "LayerNorm": "eps"}.get(kind or "")}:
        raise ValueError(f"{min(stray)} cannot apply to kind={kind!r}.")
    if "weight" not in weights.unused:
        layers = _recurrent_stack(weights, nonlinearity, dtype)
    else:
        if kind is None and weights.unused["weight"].ndim == 2 and "bias" in weights.unused:
            kind = "Linear"
        if kind not in (kinds := ("Linear", "Embedding", "LayerNorm", "Conv1d")):
            raise ValueError(f"The keys under {prefix!r} do not tell the kind of module. Pass kind= from {kinds}.")
        if kind == "Conv1d" and "dilation" not in options:
            raise ValueError(
                "A state dict does not record a convolution's settings. Pass dilation=, and it becomes a causal "
                "convolution with a stride of 1. For any other, pass the module."
            )
        layers = [_weighted(kind, weights, dtype, **options)]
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
        for key in list(self.unused):
            # Pruning and weight norm keep a weight as two arrays.
            if (name := key.removesuffix("_mask")) != key and f"{name}_orig" in self.unused:
                self.unused[name] = self.take(key) * self.take(f"{name}_orig")
            elif match := re.fullmatch(r"(\w+)_g|parametrizations\.(\w+)\.original0", key):
                g, v = self.take(key), self.take(f"{match[1]}_v" if match[1] else f"{key[:-1]}1")
                axes = tuple(axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1)
                self.unused[match[1] or match[2]] = g * v / np.sqrt(np.square(v).sum(axes, keepdims=True))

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
