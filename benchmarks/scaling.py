"""Time and memory at ten times the length, batch, number of streams and file size."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import rnnstream as rs
from benchmarks.cases import Case
from benchmarks.timing import Call, header, number, race, row
from rnnstream.cli.main import main as command

MODEL = rs.Sequential(rs.LSTM.random(8, 32), rs.Dense.random(32, 1))


def run(steps: int, batch: int) -> Call:
    return partial(MODEL.run, np.ones((steps, batch, 8), "f"))


def train(steps: int) -> Call:
    x, dy = np.ones((steps, 8, 8), "f"), np.ones((steps, 8, 1), "f")
    return lambda: MODEL.vjp(x)[1](dy)


def step_pool(streams: int) -> Call:
    pool = MODEL.pool()
    return partial(pool.step, np.array([pool.open() for _ in range(streams)]), np.ones((streams, 8), "f"))


def load(folder: Path, suffix: str, depth: int) -> Call:
    case, path = Case("LSTM", 1, 1, 256, 256, depth), folder / f"{depth}{suffix}"
    onnx.save(case.onnx_model()[0], path) if suffix == ".onnx" else case.model.save(path)
    return partial(rs.load, path)


def run_csv(folder: Path, rows: int) -> Call:
    MODEL.save(folder / "model")
    np.savetxt(path := folder / f"{rows}.csv", np.ones((rows, 8)), "%.3f", ",")
    return partial(command, ["run", str(folder / "model"), str(path), "-o", str(folder / "out.npy")])


def peak_megabytes(call: Call) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    header("At ten times the size", "Job", "Size", "Milliseconds", "At 10x", "Peak MB", "At 10x")
    with tempfile.TemporaryDirectory() as folder:
        for title, size, make in (
            ("`run`, steps", 10_000, partial(run, batch=8)),
            ("`run`, batch", 512, partial(run, 100)),
            ("`vjp`, steps", 1_000, train),
            ("`pool.step`, streams", 10_000, step_pool),
            ("`load` from our file, layers of 2 MB", 3, partial(load, Path(folder), ".safetensors")),
            ("`load` from ONNX, layers of 2 MB", 3, partial(load, Path(folder), ".onnx")),
            ("`rnnstream run`, CSV rows", 50_000, partial(run_csv, Path(folder))),
        ):
            calls = {"usual": make(size), "large": make(10 * size)}
            times = [microseconds / 1e3 for microseconds in race(calls, 3).values()]
            row(title, f"{size:,}", *map(number, [*times, *map(peak_megabytes, calls.values())]))
