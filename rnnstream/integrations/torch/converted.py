"""`to_torch`: layers as PyTorch's own modules, or as plain tensor code where those lack an option."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rnnstream.common.arrays import Array
from rnnstream.formats.torch.layers import MATRICES, cell_arrays
from rnnstream.graph.cells import SIGMOID, TANH
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.layers.base import Layer
from rnnstream.layers.recurrent import ACTIVATION_ROLES, Recurrent

ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    **{
        name: partial(lambda f, x, a, b: f(x), getattr(functional, name))
        for name in ("tanh", "relu", "sigmoid", "softsign", "softplus", "gelu", "silu")
    },
    "identity": lambda x, a, b: x,
    "affine": lambda x, a, b: a * x + b,
    "leaky_relu": lambda x, a, b: functional.leaky_relu(x, a),
    "threshold_relu": lambda x, a, b: torch.where(x > a, x, 0),
    "scaled_tanh": lambda x, a, b: a * torch.tanh(b * x),
    "hard_sigmoid": lambda x, a, b: torch.clamp(a * x + b, 0, 1),
    "elu": lambda x, a, b: functional.elu(x, a),
    "selu": lambda x, a, b: b * functional.elu(x, a),
    "softmax": lambda x, a, b: x.softmax(-1),
    "log_softmax": lambda x, a, b: x.log_softmax(-1),
}


def activate(formula: Formula, x: Tensor) -> Tensor:
    return ACTIVATIONS[formula.name](x, formula.alpha, formula.beta)


class Signal(NamedTuple):
    """As between layers, with `x` as (time, row, feature)."""

    x: Tensor
    live: Tensor | None = None
    repeat: bool = True


class Part(nn.Module):
    """One layer. Its `stock` module holds its weights, if it has one; else they are parameters under their names."""

    def __init__(self, layer: Layer, is_masked: bool) -> None:
        super().__init__()
        self.kind, self.options, self.names = type(layer), dict(layer._options), list(layer._arrays)
        self.collapses, self.step = layer._collapses, STEPS.get(type(layer).__name__)
        if self.step is None:
            raise NotImplementedError("to_torch needs a model made of layers, and a part of this one is imported.")
        self.parts = nn.ModuleList(Part(child, is_masked) for child in layer._children.values())
        self.stock: Any = None if is_masked and isinstance(layer, Recurrent) else _stock_module(layer)
        weights = {name: torch.tensor(array) for name, array in layer._arrays.items()}
        if self.stock is None:
            for name, weight in weights.items():
                self.register_parameter(name, nn.Parameter(weight.contiguous()))
        else:
            self.stock.to(getattr(torch, layer.dtype.name)).load_state_dict(_state_dict(self.stock, weights))
        if isinstance(layer, Recurrent):
            self.state_names = list(layer._state_shapes())
            for name, array in layer.initial_state.items():
                self.register_buffer(f"initial_{name}", torch.tensor(array))

    def forward(self, signal: Signal) -> Signal:
        assert self.step
        return self.step(self, signal)

    def to_layer(self, precision: str) -> Layer:
        source = self if self.stock is None else self.stock
        arrays = {name: w.detach().cpu().double().numpy() for name, w in source.named_parameters(recurse=False)}
        arrays = arrays if self.stock is None else _arrays_of(self.stock, arrays)
        children = (part.to_layer(precision) for part in self.parts if isinstance(part, Part))
        layer: Any = self.kind
        return layer(*children, **arrays, **self.options, dtype=precision)  # type: ignore[no-any-return]


def _stock_module(layer: Layer) -> nn.Module | None:
    kind, options, arrays = type(layer).__name__, layer._options, layer._arrays
    inputs, outputs, has_bias = layer.input_size or 0, layer.output_size or 0, any("bias" in name for name in arrays)
    if isinstance(layer, Recurrent):
        units, (gate, act, out) = layer.hidden_size, (options.get(*role) for role in ACTIVATION_ROLES.items())
        if kind == "RNN" and act.name in ("tanh", "relu"):
            return nn.RNN(inputs, units, nonlinearity=act.name, bias=has_bias)
        if (gate, act, out) != (SIGMOID, TANH, TANH) or "peepholes" in arrays or options.get("cell_clip"):
            return None
        # ONNX has no projection, and so PyTorch cannot export one.
        if kind == "LSTM" and "projection" not in arrays:
            return nn.LSTM(inputs, units, bias=has_bias)
        return nn.GRU(inputs, units, bias=has_bias) if options.get("reset_after") else None
    modules: dict[str, Callable[[], nn.Module]] = {
        "Dense": lambda: nn.Linear(inputs, outputs, has_bias),
        "Conv1d": lambda: nn.Conv1d(inputs, outputs, len(arrays["w"]), dilation=options["dilation"], bias=has_bias),
        "Embedding": lambda: nn.Embedding(len(arrays["w"]), outputs),
        "LayerNorm": lambda: nn.LayerNorm(inputs, options["eps"], bias=has_bias),
    }
    return modules[kind]() if kind in modules else None


def _axes(stock: nn.Module, ndim: int) -> list[int]:
    """Between its weight and ours, either way."""
    return list(range(ndim))[:: 1 if isinstance(stock, nn.Embedding) else -1]


def _state_dict(stock: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(stock, nn.RNNBase):
        return {"bias" if name == "bias" else "weight": w.permute(_axes(stock, w.ndim)) for name, w in weights.items()}
    state = {f"{theirs}_l0": weights[ours].T for theirs, ours in MATRICES.items() if ours in weights}
    if stock.bias:
        zeros, last = torch.zeros_like(weights["w_x"][0]), weights.get("candidate_bias")
        state["bias_ih_l0"] = weights.get("bias", zeros)
        state["bias_hh_l0"] = zeros if last is None else torch.cat([zeros[len(last) :], last])
    return state


def _arrays_of(stock: nn.Module, arrays: dict[str, Array]) -> dict[str, Array]:
    if isinstance(stock, nn.RNNBase):
        return cell_arrays({name.removesuffix("_l0"): w for name, w in arrays.items()}, isinstance(stock, nn.GRU))
    main = "gain" if isinstance(stock, nn.LayerNorm) else "w"
    return {main if name == "weight" else name: w.transpose(_axes(stock, w.ndim)) for name, w in arrays.items()}


def _lstm(part: Any, x: Tensor, p: Tensor, c: Tensor, y: Tensor) -> list[Tensor]:
    gate, act, out = (part.options[role] for role in ACTIVATION_ROLES)
    i, f, g, o = (p + y @ part.w_h).chunk(4, -1)
    peepholes = part.peepholes.reshape(3, -1) if "peepholes" in part.names else (0, 0, 0)
    c = activate(gate, f + peepholes[1] * c) * c + activate(gate, i + peepholes[0] * c) * activate(act, g)
    c = c.clamp(-clip, clip) if (clip := part.options["cell_clip"]) else c
    y = activate(gate, o + peepholes[2] * c) * activate(out, c)
    y = y @ part.projection if "projection" in part.names else y
    return [y, c, y]


def _gru(part: Any, x: Tensor, p: Tensor, y: Tensor) -> list[Tensor]:
    split, bias = 2 * len(part.w_h), getattr(part, "candidate_bias", 0)
    r, u = activate(part.options["gate_act"], p[:, :split] + y @ part.w_h[:, :split]).chunk(2, -1)
    q = r * (y @ part.w_h[:, split:] + bias) if part.options["reset_after"] else (r * y) @ part.w_h[:, split:] + bias
    return [u * y + (1 - u) * activate(part.options["act"], p[:, split:] + q)] * 2


def _sru(part: Any, x: Tensor, p: Tensor, c: Tensor) -> list[Tensor]:
    f, r = torch.sigmoid(p[:, len(part.w) :] + getattr(part, "bias", 0)).chunk(2, -1)
    c = f * c + (1 - f) * p[:, : len(part.w)]
    return [r * torch.tanh(c) + (1 - r) * x, c]


# One step, from x, its product and the state, to the output and the next state.
CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "SRU": _sru,
    "RNN": lambda part, x, p, y: [activate(part.options["act"], p + y @ part.w_h)] * 2,
}


def _recurrent(part: Any, signal: Signal) -> Signal:
    xs, live, repeat = signal
    state = [getattr(part, f"initial_{name}").expand(xs.shape[1], -1) for name in part.state_names]
    if part.stock is not None:
        hidden = [array[None].contiguous() for array in state[::-1]]
        return signal._replace(x=part.stock(xs, tuple(hidden) if hidden[1:] else hidden[0])[0])
    products, ys = xs @ part.w if "w" in part.names else xs @ part.w_x + getattr(part, "bias", 0), []
    for t, (x, p) in enumerate(zip(xs.unbind(), products.unbind(), strict=True)):
        y, *new = CELLS[part.kind.__name__](part, x, p, *state)
        if live is not None:
            y = torch.where(live[t], y, state[-1] if repeat and "y" in part.state_names else 0)
            new = [torch.where(live[t], *pair) for pair in zip(new, state, strict=True)]
        state = new
        ys.append(y)
    return signal._replace(x=torch.stack(ys))


def _convolve(part: Any, signal: Signal) -> Signal:
    history = part.stock.dilation[0] * (part.stock.kernel_size[0] - 1)
    y = part.stock(functional.pad(signal.x.permute(1, 2, 0), (history, 0))).permute(2, 0, 1)
    return Signal(activate(part.options["act"], y), None, signal.repeat)


def _embed(part: Any, signal: Signal) -> Signal:
    live = signal.x != 0 if part.options["mask_zero"] else None
    return Signal(part.stock(signal.x[..., 0].long()), live, signal.repeat)


def _mask(part: Any, signal: Signal) -> Signal:
    if (value := part.options["value"]) is None:
        return signal._replace(live=None)
    live = (~signal.x.isnan() if value != value else signal.x != value).any(-1, keepdim=True)
    return Signal(torch.where(live, signal.x, 0), live, signal.repeat)


def _in_sequence(part: Any, signal: Signal) -> Signal:
    for child in part.parts:
        signal = child(signal)
    return signal


def _in_reverse(child: Part, signal: Signal) -> Signal:
    def flipped(signal: Signal) -> Signal:
        return Signal(signal.x.flip(0), None if signal.live is None else signal.live.flip(0), signal.repeat)

    return flipped(child(flipped(signal)))


def _both_ways(part: Any, signal: Signal) -> Signal:
    inner, merge = signal._replace(repeat=part.collapses), part.options["merge"]
    a, b = part.parts[0](inner), _in_reverse(part.parts[1], inner)
    y = torch.cat([a.x, b.x], -1) if merge == "concat" else a.x * b.x if merge == "mul" else a.x + b.x
    return Signal(y / 2 if merge == "mean" else y, a.live, signal.repeat)


def _slide(part: Any, signal: Signal) -> Signal:
    size, hop = part.options.values()
    samples = functional.pad(signal.x.transpose(0, 1).flatten(1), (size - hop, 0))
    return Signal(samples.unfold(1, size, hop).transpose(0, 1), None, signal.repeat)


def _overlap_add(part: Any, signal: Signal) -> Signal:
    size, hop = part.options.values()
    blocks = functional.pad(signal.x, (0, -size % hop)).split(hop, -1)  # type: ignore[no-untyped-call]
    late = [functional.pad(block, (0, 0, 0, 0, k, 0))[: len(block)] for k, block in enumerate(blocks)]
    return Signal(torch.stack(late).sum(0), None, signal.repeat)


STEPS: dict[str, Callable[[Any, Signal], Signal]] = {
    **dict.fromkeys(CELLS, _recurrent),
    **dict.fromkeys(
        ("Dense", "LayerNorm"),
        lambda part, s: s._replace(x=activate(part.options.get("act", IDENTITY), part.stock(s.x))),
    ),
    "Scale": lambda part, s: s._replace(x=s.x * part.gain + getattr(part, "bias", 0)),
    "Activation": lambda part, s: s._replace(x=activate(part.options["name"], s.x)),
    "Conv1d": _convolve,
    "SlidingWindow": _slide,
    "OverlapAdd": _overlap_add,
    "Embedding": _embed,
    "Masking": _mask,
    "Sequential": _in_sequence,
    "Residual": lambda part, s: s._replace(x=s.x + part.parts[0](s).x),
    "Reverse": lambda part, s: _in_reverse(part.parts[0], s),
    "Bidirectional": _both_ways,
    "Last": lambda part, s: Signal(s.x[-1:], None, s.repeat),
}


def _masks(layer: Layer) -> bool:
    options = layer._options
    return (
        bool(options.get("mask_zero")) or options.get("value") is not None or any(map(_masks, layer._children.values()))
    )


class Converted(nn.Module):
    """`forward(x)` is the model's `run(x).y`, for a batch in its layout or for one sequence."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.model, self.takes_tokens = Part(layer, _masks(layer)), layer._takes_tokens
        self.layout, self.precision, self.metadata = layer.layout, layer.precision, dict(layer.metadata)

    def forward(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(1 if self.layout == "NST" and x.ndim == 2 else -1) if self.takes_tokens else x
        is_single = x.ndim == 2
        x = x[:, None] if is_single else x.permute([self.layout.index(axis) for axis in "TNS"])
        y: Tensor = self.model(Signal(x)).x
        if self.model.collapses:
            return y[0, 0] if is_single else y[0]
        return y[:, 0] if is_single else y.permute(["TNS".index(axis) for axis in self.layout])

    def _as_layer(self) -> Layer:
        """What `from_torch` makes of it."""
        return self.model.to_layer(self.precision).with_layout(self.layout).with_metadata(self.metadata)
