"""Draws docs/speed.svg from the tables in docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(title: str) -> list[list[str]]:
    section = (DOCS / "performance.md").read_text().split(f"### {title}\n")[1].split("\n#")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")][2:]


bars = {f"LSTM {cells[1]} {cells[2]}": cells[7] for cells in table("Layers, microseconds") if cells[0] == "LSTM"}
bars |= {cells[0].replace("`", ""): cells[4] for cells in table("Whole models, microseconds")}
ratios = [float(text.split("x")[0]) for text in bars.values()]
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
figure = Figure((8, 4.6), layout="constrained")
axes = figure.subplots()
axes.bar_label(
    axes.barh(list(bars), [value - 1 for value in ratios], left=1), [f"{value:.2f}x" for value in ratios], padding=3
)
axes.set(xscale="log", xlim=(1, 2 * max(ratios)), xlabel="Times as fast as the best peer, in float32 on one core")
axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
axes.set_ylabel("Layers by T, batch, in, hidden; then whole models")
axes.invert_yaxis()
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
