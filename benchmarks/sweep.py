"""Shapes drawn at random, through every interface, sorted by their ratio to the best peer."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnx
import torch

import rnnstream as rs
from benchmarks.cases import Case
from benchmarks.layers import CELLS, our_call
from benchmarks.ops import time_op
from benchmarks.peers import agreeing
from benchmarks.timing import Call, header, number, race, ratio, row
from benchmarks.training import gradient_calls

INTERFACES = ("step", "process", "run", "vjp", "ops", "pool", "imported")
# The headline cases are as users' models are, and are timed against all three peers.
HEADLINE = ("step", "process", "run", "pool", "imported")
OPS = {"LSTM": ("lstm_cell", "lstm_block", "lstm_layer", "lstm_layer_bp"), "SRU": ("sru_cell", "sru", "sru_bp")}
OPS["GRU"] = ("gru_cell", "gru", "gru_bp", "gru_cell_bp")
# Larger cases are drawn again, so that a sweep takes minutes.
MOST_MULTIPLY_ADDS, MOST_FRAMES = 1e9, 50_000
# The peers unroll an SRU's steps, and PyTorch runs most cells' from Python.
MOST_SRU_STEPS, MOST_TORCH_ONLY_STEPS = 300, 3000
quick_race = partial(race, rounds=3, turn=0.01)


def draw(rng: np.random.Generator, interface: str, is_headline: bool) -> tuple[str, Case]:
    """Return the interface, or an op's name, and a case that it can take."""

    def size(most: int) -> int:
        return round(most ** rng.random())

    while True:
        cell = str(
            rng.choice(list(OPS) if interface == "ops" else CELLS[:2] + CELLS[3:] if interface == "imported" else CELLS)
        )
        layout, dtype = str(rng.choice(["TNS", "NTS", "NST"])), "float64" if rng.random() < 0.2 else "float32"
        sizes = (size(10_000), size(512), size(1024), size(1024), int(rng.integers(1, 5)))
        case, name = Case(cell, *sizes, rng.random() < 0.3, rng.random() < 0.4, layout, dtype), interface
        if is_headline:
            cell = str(rng.choice(["LSTM", "GRU"]))
            case = replace(case, cell=cell, hidden=round(16 * 32 ** rng.random()), dtype="float32")
        if cell == "SRU":
            case = replace(case, inputs=case.hidden, bidirectional=False)
        if interface in ("step", "process", "pool"):
            case = replace(case, bidirectional=False, layout="TNS")
        if interface == "ops":
            name = str(rng.choice(OPS[cell]))
            layout = "TNS" if cell == "GRU" or "cell" in name else "NST" if cell == "SRU" else layout
            case = replace(case, depth=1, bidirectional=False, ragged=case.ragged and "layer" in name, layout=layout)
        if interface in ("step", "pool") or "cell" in name:
            case = replace(case, steps=1, ragged=False)
        if interface == "imported":
            case = replace(case, dtype="float32", ragged=False)
        frames, width = case.steps * case.batch, case.hidden * (1 + case.bidirectional)
        work = 4 * frames * case.depth * width * (case.hidden + max(case.inputs, width))
        torch_only = interface in ("vjp", "ops") or case.dtype == "float64"
        longest = MOST_SRU_STEPS if cell == "SRU" else MOST_TORCH_ONLY_STEPS if torch_only else 10_000
        if work <= MOST_MULTIPLY_ADDS and frames <= MOST_FRAMES and case.steps <= longest:
            return name, case


def pool_call(case: Case) -> tuple[Call, np.ndarray]:
    pool = case.model.pool()
    handles, frames = np.array([pool.open() for _ in range(case.batch)])[::-1].copy(), case.x[0]
    out = pool.step(handles, frames)
    return lambda: pool.step(handles, frames, out), out.copy()


def loaded_call(case: Case) -> tuple[Call, np.ndarray]:
    """The peers' own file, as a user would export it: with a free batch axis and no state ports."""
    proto, feeds = case.onnx_model()
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[case.layout.index("N") if value.name == "x" else 1].dim_param = "batch"
    del proto.graph.output[1:]
    constants = {name: array[:, :1] for name, array in feeds.items() if name != "x"}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, f"{folder}/case.onnx")
        model = rs.load(f"{folder}/case.onnx", time_axis=case.layout.index("T"), constants=constants)
    y = model.run(case.x, layout=case.layout).y
    return lambda: model.run(case.x, layout=case.layout), y


def measure(name: str, case: Case) -> dict[str, float]:
    if name == "vjp":
        return quick_race(gradient_calls(case))
    if name not in INTERFACES:
        return time_op(name, case, quick_race)
    call, y = (
        {"pool": pool_call, "imported": loaded_call}[name](case)
        if name in ("pool", "imported")
        else our_call(name, case, case.model)
    )
    calls = {"ours": call, **agreeing(case.peers(), y)}
    with torch.inference_mode():
        return quick_race(calls)


def main(seed: int, count: int) -> None:
    rng, results, groups = np.random.default_rng(seed), [], defaultdict(list)
    for index in range(count):
        is_headline = index % 2 == 0
        interfaces = HEADLINE if is_headline else INTERFACES
        name, case = draw(rng, interface := interfaces[index // 2 % len(interfaces)], is_headline)
        times = measure(name, case)
        ours, peer = times.pop("ours"), min(times, key=times.get)
        results.append((times[peer] / ours, name, case.cell, str(case), peer, number(times[peer]), number(ours)))
        for group in (
            ("Headline: all", f"Headline: {interface}")
            if is_headline
            else (f"Other: {case.dtype}", f"Other: {interface}")
        ):
            groups[group].append(results[-1][0])
    header(f"Sweep of {count} cases from seed {seed}", "Group", "Cases", "Worst ratio", "Geometric mean")
    for group, ratios in sorted(groups.items()):
        row(group, str(len(ratios)), ratio(min(ratios)), ratio(geometric_mean(ratios)))
    header(
        "Its worst cases, microseconds",
        "Call",
        "Cell",
        "T, batch, in, hidden",
        "Best peer",
        "Peer",
        "rnnstream",
        "Ratio",
    )
    for value, *cells in sorted(results)[:8]:
        row(*cells, ratio(value))
