"""Small cells on audio blocks, and a user's own cell beside a built-in one."""

from functools import partial

import numpy as np
import torch

import rnnstream as rs
from benchmarks.cases import Case
from benchmarks.layers import our_call
from benchmarks.peers import agreeing
from benchmarks.timing import header, race, ratio, row

WIDTHS = (8, 12, 16, 20, 32, 40)


def against_peers(case: Case) -> str:
    call, y = our_call("process" if case.steps > 1 else "step", case, case.model)
    calls = {"ours": call, **agreeing(case.peers(), y)}
    with torch.inference_mode():
        times = race(calls, rounds=5)
    ours = times.pop("ours")
    return ratio(min(times.values()) / ours)


def own_cell(width: int) -> rs.Model:
    """An LSTM with two leaks, which no cell kernel has."""
    w, u = np.random.default_rng(0).normal(0, width**-0.5, (2, width, 4 * width))

    def cell(x, h, c):
        i, f, g, o = np.split(x @ w + h @ u, 4)
        i, f, o = (1 / (1 + np.exp(-gate)) for gate in (i, f, o))
        c = f * c + i * np.tanh(g) * (1 - 0.1 * c)
        h = o * np.tanh(c) + 0.1 * h
        return h, {"h": h, "c": c}

    return rs.from_function(cell, (width,), state={"h": np.zeros(width), "c": np.zeros(width)})


def main() -> None:
    header("Small cells of one input, ratio to the best peer", "Call", *map(str, WIDTHS))
    for title, cell, steps, rows, depth in (
        ("LSTM, one step", "LSTM", 1, 1, 1),
        ("LSTM, 512 samples", "LSTM", 512, 1, 1),
        ("GRU, 512 samples", "GRU", 512, 1, 1),
        ("Two LSTMs, 512 samples", "LSTM", 512, 1, 2),
        ("LSTM, 64 streams of 512", "LSTM", 512, 64, 1),
    ):
        row(title, *(against_peers(Case(cell, steps, rows, 1, width, depth)) for width in WIDTHS))
    shapes = (1, 1), (200, 1), (50, 32)
    header("A cell from from_function, as a multiple of an LSTM's time", "Units", *(f"T, batch: {s}" for s in shapes))
    for width in 16, 32, 64, 128:
        cells = []
        for steps, rows in shapes:
            x, pair = np.ones((steps, rows, width), "f"), (own_cell(width), rs.LSTM.random(width, width))
            own, built_in = race({model: partial(model.stream(rows).process, x) for model in pair}).values()
            cells.append(f"{own / built_in:.2f}")
        row(str(width), *cells)
