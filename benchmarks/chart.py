"""Draws docs/speed.svg from the tables in docs/performance.md: `python -m benchmarks.chart`."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def first_table(title: str) -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().split(f"## {title}\n")[1].splitlines()
    rows = takewhile(lambda line: line.startswith("|"), dropwhile(lambda line: not line.startswith("|"), lines))
    return [line.replace("`", "").strip("| ").split(" | ") for line in rows][2:]


bars = {f"{cells[0]}, one frame": float(cells[3]) for cells in first_table("Real models")}
bars |= {f"LSTM {call} {shape}": float(lstm) for call, shape, lstm, _ in first_table("Layers") if "," not in call}
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
figure = Figure((8, 4.2), layout="constrained")
axes = figure.subplots()
drawn = axes.barh(list(bars), [value - 1 for value in bars.values()], left=1)
axes.bar_label(drawn, [f"{value}x" for value in bars.values()], padding=3)
axes.set(xscale="log", xlim=(1, 2 * max(bars.values())))
axes.set_xlabel("Times as fast as the best peer, in float32 on one core")
axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
axes.set_ylabel("Real models, then layers by T, batch, in, hidden")
axes.invert_yaxis()
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
