"""One direction of one layer on our kernels, as a function that PyTorch can differentiate."""

from typing import Any

import torch

from rnnstream.formats.torch.layers import MATRICES
from rnnstream.graph.cells import CELLS, Cell, FedBack, Sru
from rnnstream.graph.weights import Constant, derive
from rnnstream.integrations.torch import stock
from rnnstream.integrations.torch.stock import Direction
from rnnstream.models.lone_cell import LoneCell


def _cell(kind: str, **weights: Constant) -> Cell:
    if kind == "sru":
        return Sru(w_x=weights["weight"], bias=weights["bias"])
    cell = CELLS[kind](
        **{ours: derive("transpose", (1, 0), weights[k]) for k, ours in MATRICES.items() if k in weights}
    )
    assert isinstance(cell, FedBack)
    return cell.with_two_biases(weights["bias_ih"], weights["bias_hh"]) if "bias_ih" in weights else cell


def _lone_cell(way: Direction, names: tuple[str, ...], tensors: Any) -> LoneCell:
    arrays = {name: tensor.detach().numpy() for name, tensor in zip(names, tensors, strict=True)}
    return LoneCell(_cell, arrays, way.kind, reverse=way.reverse)


class _Direction(torch.autograd.Function):
    """One direction of one layer, on (time, row, feature) frames and a state of c then y."""

    @staticmethod
    def forward(
        ctx: Any,
        way: Direction,
        names: tuple[str, ...],
        x: torch.Tensor,
        state: torch.Tensor,
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lines = state.detach().numpy().copy()
        y, tape = _lone_cell(way, names, weights).record(way.frames, x.detach().numpy(), lines)
        ctx.save_for_backward(torch.from_numpy(tape), x, state, *weights)
        ctx.call = (way, names)
        return torch.from_numpy(y), torch.from_numpy(lines)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor, dstate: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (way, names), (tape, x, state, *weights) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or not stock.kernels_serve(dy, dstate):
            # The gradient is itself to be differentiated or transformed, so PyTorch must see how it is made.
            inputs = (x, state, *weights)
            return None, None, *_stock_gradients(way, inputs, ctx.needs_input_grad[2:], (dy, dstate))
        lines, wants_dx = dstate.numpy().copy(), ctx.needs_input_grad[2]
        dx, d = _lone_cell(way, names, weights).unwind(way.frames, tape.numpy(), [dy.numpy()], lines, wants_dx)
        # Two parameters must not get one array, which PyTorch may keep and add to.
        gradients = (torch.from_numpy(d[name].copy() if name == "bias_hh" else d[name]) for name in names)
        return None, None, torch.from_numpy(dx) if wants_dx else None, torch.from_numpy(lines), *gradients


def _stock_gradients(
    way: Direction, inputs: tuple[torch.Tensor, ...], wanted: tuple[bool, ...], dresults: Any
) -> list[torch.Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep apart the gradients of inputs that are one tensor, or that depend on each other.
        views = [tensor.view_as(tensor) for tensor in inputs]
        results = stock.run_direction(way, *views)
    chosen = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    gradients = iter(torch.autograd.grad(results, chosen, dresults, create_graph=create_graph))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def run_direction(
    way: Direction, x: torch.Tensor, state: torch.Tensor, weights: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    names, tensors = tuple(weights), tuple(weights.values())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, state, *tensors)):
        return _Direction.apply(way, names, x, state, *tensors)  # type: ignore[no-any-return]
    lines = state.detach().numpy().copy()
    (y,) = _lone_cell(way, names, tensors).advance(way.frames, x.detach().numpy(), lines)
    return torch.from_numpy(y), torch.from_numpy(lines)
