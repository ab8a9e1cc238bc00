"""The modules: their layouts, packed sequences and stacks."""

import math
from typing import Any

import numpy as np
import torch

from rnnstream.common.arrays import Array
from rnnstream.integrations.torch import stock
from rnnstream.integrations.torch.direction import run_direction
from rnnstream.models.recording import Frames


def _frames(x: torch.Tensor, inputs: int, lengths: Array | None = None) -> Frames:
    if x.shape[2] != inputs:
        raise RuntimeError(f"input must have {inputs} features, got {x.shape[2]}.")
    return Frames(x.shape[0], lengths, threads=torch.get_num_threads())


def _time_first(x: torch.Tensor, batch_first: bool) -> torch.Tensor:
    if x.dim() not in (2, 3):
        raise ValueError(f"input must have 2 or 3 axes, got shape {tuple(x.shape)}.")
    return x.unsqueeze(1) if x.dim() == 2 else x.transpose(0, 1) if batch_first else x


def _like_input(y: torch.Tensor, single: bool, batch_first: bool) -> torch.Tensor:
    return y.squeeze(1) if single else y.transpose(0, 1) if batch_first else y


def _initial(given: torch.Tensor | None, x: torch.Tensor, single: bool, cells: int, width: int) -> torch.Tensor:
    """A state as (cell, row, width)."""
    if given is None:
        return x.new_zeros(cells, x.shape[1], width)
    wanted = (cells, width) if single else (cells, x.shape[1], width)
    if tuple(given.shape) != wanted:
        raise RuntimeError(f"The state must have shape {wanted}, got {tuple(given.shape)}.")
    return given.unsqueeze(1) if single else given


def _run_stack(
    module: torch.nn.RNNBase, input: Any, given: list[torch.Tensor | None]
) -> tuple[Any, list[torch.Tensor]]:
    """`given` and the final state are c and y for an LSTM, and y for a GRU."""
    kind, lengths = module.mode.lower(), None
    packed = isinstance(input, torch.nn.utils.rnn.PackedSequence)
    if packed:
        # A packed sequence is the live frames of a batch sorted by length, time first.
        live = torch.arange(int(input.batch_sizes[0])) < input.batch_sizes[:, None]
        places, lengths = live.flatten().nonzero()[:, 0], live.sum(0).numpy().astype(np.intp)
        x = (
            input.data.new_zeros(live.numel(), input.data.shape[-1])
            .index_copy(0, places, input.data)
            .unflatten(0, live.shape)
        )
    else:
        x = _time_first(input, module.batch_first)
    single, frames = not packed and input.dim() == 2, _frames(x, module.input_size, lengths)
    suffixes = ("", "_reverse")[: 1 + module.bidirectional]
    widths = [module.hidden_size, module.proj_size or module.hidden_size][-len(given) :]
    cells = module.num_layers * len(suffixes)
    state = torch.cat([_initial(part, x, single, cells, width) for part, width in zip(given, widths, strict=True)], 2)
    if packed and input.sorted_indices is not None:
        state = state.index_select(1, input.sorted_indices)
    names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * module.bias + ["weight_hr"] * bool(module.proj_size)
    finals: list[torch.Tensor] = []
    for layer in range(module.num_layers):
        if layer:
            x = torch.nn.functional.dropout(x, module.dropout, module.training)
        ys = []
        for suffix in suffixes:
            weights = {name: getattr(module, f"{name}_l{layer}{suffix}") for name in names}
            _check_shapes(module, weights, x.shape[2])
            y, final = run_direction(stock.Direction(kind, frames, bool(suffix)), x, state[len(finals)], weights)
            ys.append(y)
            finals.append(final)
        x = torch.cat(ys, 2) if len(ys) > 1 else ys[0]
    state = torch.stack(finals)
    if packed and input.unsorted_indices is not None:
        state = state.index_select(1, input.unsorted_indices)
    output = input._replace(data=x.flatten(0, 1)[places]) if packed else _like_input(x, single, module.batch_first)
    return output, [part.contiguous() for part in torch.split(state.squeeze(1) if single else state, widths, -1)]


def _check_shapes(module: torch.nn.RNNBase, weights: dict[str, torch.Tensor], inputs: int) -> None:
    """Parameters can be replaced at any time, and the kernels trust their shapes."""
    units, outputs = module.hidden_size, module.proj_size or module.hidden_size
    gates = units * (4 if module.mode == "LSTM" else 3)
    shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, outputs), "weight_hr": (outputs, units)}
    for name, tensor in weights.items():
        if tensor.shape != shapes.get(name, (gates,)):
            raise RuntimeError(f"{name} must have shape {shapes.get(name, (gates,))}, got {tuple(tensor.shape)}.")


class _Replacement(torch.nn.RNNBase):
    """What the two share. `_stock` is the class that each replaces."""

    _stock: type[torch.nn.RNNBase]

    def forward(self, input: Any, hx: Any = None) -> Any:
        if isinstance(input, torch.fx.Proxy):
            # torch.fx keeps only torch.nn's own modules whole.
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input, hx), {})
        is_pair = self.mode == "LSTM"
        state = [None] * (1 + is_pair) if hx is None else list(hx)[::-1] if is_pair else [hx]
        x = input.data if isinstance(input, torch.nn.utils.rnn.PackedSequence) else input
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if not (stock.kernels_serve(x, *weights, *([] if hx is None else state)) and x.numel()):
            return self._stock.forward(self, input, hx)
        output, final = _run_stack(self, input, state)
        return output, tuple(final[::-1]) if is_pair else final[0]

    def __prepare_scriptable__(self) -> torch.nn.RNNBase:
        """TorchScript compiles PyTorch's own module, on the same parameters."""
        if type(self).forward is not _Replacement.forward:
            raise RuntimeError(f"TorchScript cannot compile {type(self).__name__}; derive it from torch.nn's class.")
        module = self._stock.__new__(self._stock)
        module.__dict__.update(self.__dict__)
        return module


class LSTM(_Replacement, torch.nn.LSTM):
    """`torch.nn.LSTM` on rnnstream's kernels. A call that they cannot serve goes to PyTorch's."""

    _stock = torch.nn.LSTM


class GRU(_Replacement, torch.nn.GRU):
    """`torch.nn.GRU` on rnnstream's kernels. A call that they cannot serve goes to PyTorch's."""

    _stock = torch.nn.GRU


class SRU(torch.nn.Module):
    """A stack of `rnnstream.SRU` layers, called as `torch.nn.GRU` is. It returns the output and c."""

    def __init__(self, input_size: int, hidden_size: int | None = None, num_layers: int = 1, batch_first: bool = False):
        super().__init__()
        if hidden_size not in (None, input_size) or min(input_size, num_layers) < 1:
            raise ValueError(f"An SRU is as wide as its input, got {input_size} inputs and {hidden_size} units.")
        self.hidden_size, self.num_layers, self.batch_first = input_size, num_layers, batch_first
        bound = 1 / math.sqrt(input_size)
        for layer in range(num_layers):
            for name, shape in self._shapes().items():
                self.register_parameter(
                    f"{name}_l{layer}", torch.nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
                )

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.hidden_size, 3 * self.hidden_size), "bias": (2 * self.hidden_size,)}

    def forward(self, input: torch.Tensor, c0: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        x, single = _time_first(input, self.batch_first), input.dim() == 2
        finals = []
        for layer, state in enumerate(_initial(c0, x, single, self.num_layers, self.hidden_size)):
            weights = {name: getattr(self, f"{name}_l{layer}") for name in self._shapes()}
            if not stock.kernels_serve(x, state, *weights.values()):
                x, final = stock.sru_layer(x, state, *weights.values())
            elif {name: tuple(tensor.shape) for name, tensor in weights.items()} != self._shapes():
                raise RuntimeError(f"The parameters of layer {layer} must have the shapes {self._shapes()}.")
            else:
                x, final = run_direction(stock.Direction("sru", _frames(x, self.hidden_size)), x, state, weights)
            finals.append(final)
        c = torch.stack(finals)
        return _like_input(x, single, self.batch_first), c.squeeze(1) if single else c

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("TorchScript cannot compile the SRU. Use torch.jit.trace, which keeps its length free.")
