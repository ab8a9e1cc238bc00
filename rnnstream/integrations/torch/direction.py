"""One direction of one layer on our kernels, as a function that PyTorch can differentiate."""

from typing import Any

import torch

from rnnstream.common.arrays import Array
from rnnstream.formats.torch.layers import MATRICES, cell_arrays
from rnnstream.graph.cells import CELLS
from rnnstream.integrations.torch import stock
from rnnstream.models.backprop import Frames, advance, as_is, record, unwind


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
        cell = CELLS[kind](**_cell_weights(kind, names, weights)).build(as_is, frames.form)
        lines = state.detach().numpy().copy()
        y, tape = record(cell, frames, x.detach().numpy(), lines)
        ctx.save_for_backward(torch.from_numpy(tape), x, state, *weights)
        ctx.call = (kind, frames, names)
        return torch.from_numpy(y), torch.from_numpy(lines)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor, dstate: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (kind, frames, names), (tape, x, state, *weights) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or not stock.kernels_serve(dy, dstate):
            # The gradient is itself to be differentiated or transformed, so PyTorch must see how it is made.
            inputs = (x, state, *weights)
            return None, None, None, *_stock_gradients(kind, frames, inputs, ctx.needs_input_grad[3:], (dy, dstate))
        arrays, lines = _cell_weights(kind, names, tuple(weights)), dstate.numpy().copy()
        cell = CELLS[kind](**arrays).build(as_is, frames.form, backward=True)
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


def _stock_gradients(
    kind: str, frames: Frames, inputs: tuple[torch.Tensor, ...], wanted: tuple[bool, ...], dresults: Any
) -> list[torch.Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep apart the gradients of inputs that are one tensor, or that depend on each other.
        views = [tensor.view_as(tensor) for tensor in inputs]
        results = stock.run_direction(kind, frames, *views)
    chosen = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    gradients = iter(torch.autograd.grad(results, chosen, dresults, create_graph=create_graph))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def run_direction(
    kind: str, frames: Frames, x: torch.Tensor, state: torch.Tensor, weights: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    names, tensors = tuple(weights), tuple(weights.values())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, state, *tensors)):
        return _Direction.apply(kind, frames, names, x, state, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    lines = state.detach().numpy().copy()
    cell = CELLS[kind](**_cell_weights(kind, names, tensors)).build(as_is, frames.form)
    return torch.from_numpy(advance(cell, frames, x.detach().numpy(), lines)[0]), torch.from_numpy(lines)
