"""Backprop and whole training steps, beside PyTorch."""

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.timing import Call, header, number, race, ratio, row
from rnnstream.integrations import torch as modules

GOALS = {"LSTM": 1.3, "GRU": 2}
SHAPES = [(100, 32, 128, 128), (20, 3, 7, 33), (1000, 8, 40, 100), (30, 128, 300, 300)]
RATE = 1e-5


def gradient_calls(case: Case) -> dict[str, Call]:
    """`vjp` with its pullback, and PyTorch's forward and backward, once their gradients are seen to agree."""
    x = torch.from_numpy(case.x).requires_grad_()
    dy = np.random.default_rng(0).standard_normal(case.torch_forward(x).shape).astype(case.dtype)
    targets, torch_dy = [x, *case.module.parameters()], torch.from_numpy(dy)
    calls = {
        "PyTorch": lambda: torch.autograd.grad(case.torch_forward(x), targets, torch_dy),
        "ours": lambda: case.model.vjp(case.x, max_ts_length=case.lengths)[1](dy),
    }
    np.testing.assert_allclose(calls["ours"]().x, calls["PyTorch"]()[0], atol=1e-3)
    return calls


def direct_step(case: Case) -> Call:
    models = [case.model]

    def step() -> None:
        (y, _), pullback = models[0].vjp(case.x)
        gradients = pullback(y, input_gradient=False).weights
        models[0] = models[0].with_weights({name: w - RATE * gradients[name] for name, w in models[0].weights.items()})

    return step


def module_step(case: Case, module: torch.nn.Module) -> Call:
    optimiser, x = torch.optim.SGD(module.parameters(), RATE), torch.from_numpy(case.x)

    def step() -> None:
        optimiser.zero_grad()
        y = module(x)[0]
        y.backward(y.detach())
        optimiser.step()

    return step


def main() -> None:
    columns = ("PyTorch", "vjp", "Ratio (goal)", "PyTorch step", "Our step", "Ratio", "In our module", "Ratio")
    header("Training, microseconds", "Cell", "T, batch, in, hidden", *columns)
    for cell, goal in GOALS.items():
        for shape in SHAPES:
            case, aim = Case(cell, *shape), goal if shape == SHAPES[0] else None
            theirs, ours = (getattr(source, cell)(*shape[2:]) for source in (torch.nn, modules))
            steps = {
                "theirs": module_step(case, theirs),
                "direct": direct_step(case),
                "module": module_step(case, ours),
            }
            times = race({**gradient_calls(case), **steps})
            row(
                *(cell, str(case), number(times["PyTorch"]), number(times["ours"])),
                *(ratio(times["PyTorch"] / times["ours"], aim), number(times["theirs"])),
                *(number(times["direct"]), ratio(times["theirs"] / times["direct"], aim)),
                *(number(times["module"]), ratio(times["theirs"] / times["module"], aim)),
            )
