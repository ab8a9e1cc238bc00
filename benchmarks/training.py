"""Backprop and whole training steps, beside PyTorch."""

import numpy as np
import torch

import rnnstream as rs
from benchmarks.cases import Case
from benchmarks.timing import Call, header, number, race, ratio, row
from rnnstream.integrations import torch as modules

GOALS = {"LSTM": 1.3, "GRU": 3.5}
SHAPES = [(80, 24, 96, 144), (100, 32, 128, 128), (20, 3, 7, 33), (1000, 8, 40, 100), (30, 128, 300, 300)]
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


def online_update() -> None:
    models = [rs.Sequential(rs.LSTM.random(4, 16), rs.Dense.random(16, 1))]
    x, states = np.ones((1, 4), np.float32), [models[0].initial_state]

    def update() -> None:
        (y, states[0]), pullback = models[0].vjp(x, states[0])
        gradients = pullback(y - 1, input_gradient=False).weights
        models[0] = models[0].with_weights({name: w - RATE * gradients[name] for name, w in models[0].weights.items()})

    header("One online update, microseconds", "Model", "Time")
    row("LSTM 4, 16, with a head", number(race({"ours": update})["ours"]))


def resets() -> None:
    header("Resets at 5% of frames, as a share of the time without", "Cell", "T, batch, in, hidden", "run", "vjp")
    for shape in SHAPES[0], (128, 256, 32, 64), (1000, 1, 40, 100), (200, 8, 8, 16):
        row("LSTM", str(case := Case("LSTM", *shape)), *cost_of_resets(case))


def cost_of_resets(case: Case) -> list[str]:
    done, y = np.random.default_rng(0).random(case.x.shape[:2]) < 0.05, case.model.run(case.x).y
    calls: dict[str, Call] = {}
    for name, flags in ("plain", None), ("resets", done):
        calls[f"run {name}"] = lambda flags=flags: case.model.run(case.x, resets=flags)
        calls[f"vjp {name}"] = lambda flags=flags: case.model.vjp(case.x, resets=flags)[1](y)
    times = race(calls)
    return [f"{times[f'{call} resets'] / times[f'{call} plain']:.2f}" for call in ("run", "vjp")]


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
    online_update()
    resets()
