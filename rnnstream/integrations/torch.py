"""`LSTM` and `GRU` modules that replace torch.nn's on the CPU, and an `SRU`.

They use as many threads as `torch.get_num_threads()` allows.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnstream.arrays import Array
from rnnstream.backprop import Frames, advance, record, unwind
from rnnstream.extras import require
from rnnstream.graph.steps import DEFAULT_ACTIVATIONS, make_cell
from rnnstream.importers.pytorch import MATRICES, cell_arrays

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

OPTIONS = {"activations": DEFAULT_ACTIVATIONS, "reset_after": True}


def _cell_weights(kind: str, names: tuple[str, ...], tensors: tuple[torch.Tensor, ...]) -> dict[str, Array]:
    arrays = {name: tensor.detach().contiguous().numpy() for name, tensor in zip(names, tensors, strict=True)}
    if kind == "sru":
        return {"w_x" if name == "weight" else name: array for name, array in arrays.items()}
    return cell_arrays(arrays, kind == "gru")


class _Direction(torch.autograd.Function):
    """One direction of one layer, on (time, row, feature) frames and a state of c then y."""

    @staticmethod
    def forward(
        ctx: Any,
        kind: str,
        frames: Frames,
        names: tuple[str, ...],
        x: torch.Tensor,
        state: torch.Tensor,
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cell = make_cell(kind, _cell_weights(kind, names, weights), OPTIONS, frames.form)
        lines = state.detach().numpy().copy()
        y, tape = record(cell, frames, x.detach().numpy(), lines)
        ctx.save_for_backward(x, torch.from_numpy(tape), *weights)
        ctx.call = (kind, frames, names)
        return torch.from_numpy(y), torch.from_numpy(lines)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor, dstate: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (kind, frames, names), (x, tape, *weights) = ctx.call, ctx.saved_tensors
        arrays, lines = _cell_weights(kind, names, tuple(weights)), dstate.numpy().copy()
        cell = make_cell(kind, arrays, OPTIONS, frames.form, backward=True)
        wants_dx = ctx.needs_input_grad[3]
        dx, d = unwind(
            kind, cell, arrays, frames, x.detach().numpy(), tape.numpy(), dy.numpy(), lines, wants_dx=wants_dx
        )
        recurrent_bias = d["bias"].copy()
        if "candidate_bias" in d:
            recurrent_bias[-cell.units :] = d["candidate_bias"]
        by_name = {"weight": d["w_x"], "bias": d["bias"], "bias_ih": d["bias"], "bias_hh": recurrent_bias}
        by_name.update({theirs: d[ours].T for theirs, ours in MATRICES.items() if ours in d})
        gradients = map(torch.from_numpy, (lines, *(by_name[name] for name in names)))
        return None, None, None, torch.from_numpy(dx) if wants_dx else None, *gradients


def _run_direction(
    kind: str, frames: Frames, x: torch.Tensor, state: torch.Tensor, weights: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    names, tensors = tuple(weights), tuple(weights.values())
    for name, tensor in (("input", x), ("the state", state), *weights.items()):
        if not tensor.is_cpu or tensor.dtype != x.dtype:
            raise RuntimeError(f"{name} must be {x.dtype} on the CPU, got {tensor.dtype} on {tensor.device}.")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, state, *tensors)):
        return _Direction.apply(kind, frames, names, x, state, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    lines = state.detach().numpy().copy()
    cell = make_cell(kind, _cell_weights(kind, names, tensors), OPTIONS, frames.form)
    return torch.from_numpy(advance(cell, frames, x.detach().numpy(), lines)[0]), torch.from_numpy(lines)


def _frames(x: torch.Tensor, inputs: int, lengths: Array | None = None) -> Frames:
    if x.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"input must be float32 or float64, got {x.dtype}.")
    if x.shape[2] != inputs:
        raise RuntimeError(f"input must have {inputs} features, got {x.shape[2]}.")
    return Frames(x.shape[0], x.shape[1], np.dtype(f"f{x.element_size()}"), lengths, threads=torch.get_num_threads())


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
            y, final = _run_direction(kind, frames.turned() if suffix else frames, x, state[len(finals)], weights)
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


class LSTM(torch.nn.LSTM):
    """`torch.nn.LSTM` on rnnstream's kernels, for float32 and float64 on the CPU. It has first derivatives only."""

    def forward(self, input: Any, hx: tuple[torch.Tensor, torch.Tensor] | None = None) -> Any:
        output, (c, y) = _run_stack(self, input, [None, None] if hx is None else [hx[1], hx[0]])
        return output, (y, c)


class GRU(torch.nn.GRU):
    """`torch.nn.GRU` on rnnstream's kernels, for float32 and float64 on the CPU. It has first derivatives only."""

    def forward(self, input: Any, hx: torch.Tensor | None = None) -> Any:
        output, (y,) = _run_stack(self, input, [hx])
        return output, y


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
        frames, finals = _frames(x, self.hidden_size), []
        for layer, state in enumerate(_initial(c0, x, single, self.num_layers, self.hidden_size)):
            weights = {name: getattr(self, f"{name}_l{layer}") for name in self._shapes()}
            if {name: tuple(tensor.shape) for name, tensor in weights.items()} != self._shapes():
                raise RuntimeError(f"The parameters of layer {layer} must have the shapes {self._shapes()}.")
            x, final = _run_direction("sru", frames, x, state, weights)
            finals.append(final)
        return _like_input(x, single, self.batch_first), torch.stack(finals).squeeze(1) if single else torch.stack(
            finals
        )
