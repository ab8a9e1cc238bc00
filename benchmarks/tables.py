"""`rs.score` against the peers on windows that are already stacked, and its memory on a large table."""

import io
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import onnx
import pyarrow as pa
import torch
from numpy.lib.stride_tricks import sliding_window_view

import rnnstream as rs
from benchmarks.peers import ONNX_PEERS, Peer, agreeing
from benchmarks.timing import header, number, race, ratio, row

torch.set_num_threads(1)
WINDOW, IDS, ROWS = 50, 10, 254
BATCHES = (50, 205, 2050)  # the peers' best is taken


class Forecaster(torch.nn.Module):
    def __init__(self, cell: str, inputs: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.rnn, self.head = getattr(torch.nn, cell)(inputs, hidden, depth), torch.nn.Linear(hidden, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(x)[0][-1])


def table_of(x: np.ndarray, ids: np.ndarray, times: np.ndarray) -> tuple[pa.Table, list[str]]:
    features = {f"x{index}": column for index, column in enumerate(np.ascontiguousarray(x.T))}
    return pa.table({"id": ids, "time": times, **features}), list(features)


def peers_on(module: torch.nn.Module, windows: np.ndarray) -> dict[str, Peer]:
    file, x = io.BytesIO(), torch.from_numpy(windows)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamo=False)
    peers = {name: make(onnx.load_from_string(file.getvalue()), {"x": windows}) for name, make in ONNX_PEERS.items()}
    return peers | {"PyTorch": Peer(partial(module, x), module(x).detach().numpy())}


def sliding(cell: str, inputs: int, hidden: int, depth: int) -> None:
    module, x = (
        Forecaster(cell, inputs, hidden, depth).eval(),
        np.random.default_rng(0).random((IDS, ROWS, inputs), "f"),
    )
    model = rs.from_torch(module, torch.zeros(WINDOW, 2, inputs), time_axis=0)
    table, columns = table_of(x.reshape(-1, inputs), *np.indices((IDS, ROWS)).reshape(2, -1))
    calls = {"ours": partial(rs.score, model, table, columns, by="id", time="time", window=WINDOW)}
    y = calls["ours"]().reshape(IDS, ROWS)[:, WINDOW - 1 :].ravel()
    stacked = np.moveaxis(sliding_window_view(x, WINDOW, axis=1).reshape(-1, inputs, WINDOW), -1, 0)
    for batch in BATCHES:
        calls |= {(k, batch): v for k, v in agreeing(peers_on(module, stacked[:, :batch].copy()), y[:batch]).items()}
    with torch.inference_mode():
        times = race(calls, rounds=5)
    ours = times.pop("ours") / len(y)
    theirs, name = min((microseconds / batch, name) for (name, batch), microseconds in times.items())
    row(
        f"{cell} {inputs}, {hidden}" + f", depth {depth}" * (depth > 1),
        name,
        *map(number, (theirs, ours)),
        ratio(theirs / ours),
    )


def main() -> None:
    header(
        f"Sliding windows of {WINDOW}, microseconds for each",
        "Cell, in, hidden",
        "Best peer",
        "Peer",
        "rnnstream",
        "Ratio",
    )
    for shape in (
        ("LSTM", 8, 32, 1),
        ("LSTM", 32, 64, 1),
        ("GRU", 32, 64, 1),
        ("LSTM", 128, 128, 1),
        ("LSTM", 25, 100, 2),
    ):
        sliding(*shape)
    header("Ten million shuffled rows of 10,000 ids", "Model", "Seconds", "Peak memory over the table's")
    rng = np.random.default_rng(0)
    table, columns = table_of(rng.random((10**7, 8), "f"), *np.divmod(rng.permutation(10**7), 1000))
    cell, head = rs.GRU.random(8, 16), rs.Dense.random(16, 1)
    for title, model, window in (
        ("GRU of 16, streamed", rs.Sequential(cell, head), None),
        ("The same on windows of 10", rs.Sequential(cell, rs.Last(), head), 10),
    ):
        tracemalloc.start()
        started = time.perf_counter()
        rs.score(model, table, columns, by="id", time="time", window=window)
        row(title, number(time.perf_counter() - started), f"{tracemalloc.get_traced_memory()[1] / table.nbytes:.1f}")
        tracemalloc.stop()
