"""Single layers through `step`, `process` and `run`."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import torch

import rnnstream as rs
from benchmarks.cases import Case
from benchmarks.peers import agreeing
from benchmarks.timing import Call, header, number, peak, race, ratio, row

CELLS = ("LSTM", "GRU", "SRU", "RNN")
PEERS = ("ORT", "OpenVINO", "PyTorch")


class Row(NamedTuple):
    interface: str
    shape: tuple[int, int, int, int]  # steps, batch, inputs, hidden
    goal: float | None = None
    int16_goal: float | None = None
    bidirectional: bool = False

    def case(self, cell: str) -> Case:
        steps, batch, inputs, hidden = self.shape
        inputs = hidden if cell == "SRU" else inputs
        return Case(cell, steps, batch, inputs, hidden, bidirectional=self.bidirectional, ragged=self.bidirectional)


ROWS = [
    Row("step", (1, 1, 1, 16), 25),
    Row("step", (1, 1, 40, 64), 7),
    Row("step", (1, 1, 128, 128), 3, 5),
    Row("step", (1, 1, 512, 512), 1.6, 3),
    Row("process", (512, 1, 1, 16), 3.5),
    Row("process", (512, 1, 1, 32), 2.5),
    Row("process", (200, 1, 128, 128), 1.4, 2.2),
    Row("run", (100, 32, 32, 64), 1.25, 1.7),
    Row("run", (100, 32, 128, 128), 1.1, 1.6),
    Row("run", (100, 64, 256, 256), 1.05, 1.55),
    Row("run", (100, 32, 128, 128), 2, 3, bidirectional=True),
]
ODD_ROWS = [
    Row("step", (1, 1, 3, 20)),
    Row("step", (1, 3, 57, 100)),
    Row("step", (1, 1, 257, 300)),
    Row("process", (512, 1, 1, 12)),
    Row("process", (512, 1, 1, 20)),
    Row("process", (5120, 1, 2, 40)),
    Row("process", (2000, 1, 75, 150)),
    Row("run", (1000, 3, 33, 65)),
    Row("run", (37, 13, 100, 200)),
    Row("run", (20, 200, 10, 23)),
    Row("run", (50, 7, 300, 500)),
]


def our_call(interface: str, case: Case, model: rs.Model) -> tuple[Call, np.ndarray]:
    """Return the call and its first output. Streams write to `out=`, as the peers write to bound outputs."""
    x, lengths = case.x, case.lengths
    if interface == "run":
        return lambda: model.run(x, max_ts_length=lengths), model.run(x, max_ts_length=lengths).y
    stream = model.stream(None if case.batch == 1 else case.batch)
    x = x[:, 0] if case.batch == 1 else x
    if interface == "step":
        frame, step = x[0], stream.step
        out = step(frame)
        return lambda: step(frame, out), out.copy()
    out = stream.process(x, lengths)
    return lambda: stream.process(x, lengths, out=out), out.copy()


def selected(cells: tuple[str, ...], rows: list[Row]) -> list[tuple[Row, Case]]:
    return [(spec, spec.case(cell)) for cell in cells for spec in rows if not (cell == "SRU" and spec.bidirectional)]


def blas_times(odd: bool) -> list[float]:
    """The kernels are chosen at import, so the BLAS path is timed in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.layers", str(int(odd))]
    return json.loads(subprocess.check_output(command, env={**os.environ, "RNNSTREAM_KERNELS": "blas"}))


def main(odd: bool = False) -> None:
    cases = selected(CELLS, ODD_ROWS if odd else ROWS)
    columns = ("Cell", "Call", "T, batch, in, hidden", *PEERS, "rnnstream", "Ratio (goal)", "Of peak", "On BLAS")
    header(f"Layers{' at odd sizes' * odd}, microseconds", *columns, "int16", "Ratio (goal)")
    for (spec, case), on_blas in zip(cases, blas_times(odd), strict=True):
        call, y = our_call(spec.interface, case, case.model)
        calls = {"ours": call, "peak": peak, **agreeing(case.peers(), y)}
        if spec.int16_goal or odd:
            calls["int16"], rounded = our_call(spec.interface, case, case.model.with_precision("int16"))
            np.testing.assert_allclose(rounded, y, atol=2e-3)
        with torch.inference_mode():
            times = race(calls)
        best, has_goals = min(times[name] for name in PEERS), case.cell in ("LSTM", "GRU")
        row(
            *(case.cell, spec.interface, str(case)),
            *(number(times[name]) for name in (*PEERS, "ours")),
            ratio(best / times["ours"], spec.goal if has_goals else None),
            f"{case.multiply_adds / times['ours'] / (peak() / times['peak']):.0%}",
            number(on_blas),
            number(times.get("int16")),
            ratio(best / times["int16"], spec.int16_goal if has_goals else None) if "int16" in times else "",
        )


if __name__ == "__main__":
    chosen = selected(CELLS, ODD_ROWS if sys.argv[1] == "1" else ROWS)
    print([race({"": our_call(spec.interface, case, case.model)[0]}, rounds=3)[""] for spec, case in chosen])
