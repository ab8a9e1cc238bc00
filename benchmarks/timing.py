"""Times calls side by side, and prints tables."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import repeat

from rnnstream.kernels.table import multiply_adds

Call = Callable[[], object]


def seconds_per_call(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def race(calls: Mapping[str, Call], rounds: int = 9, turn: float = 0.015) -> dict[str, float]:
    """Return each call's median microseconds, over rounds in which they take turns of about `turn` seconds."""
    counts, samples = {}, {name: [] for name in calls}
    for name, call in calls.items():
        call()
        once = seconds_per_call(call, 1)
        counts[name] = max(1, int(turn / (seconds_per_call(call, 20) if once < turn / 20 else once)))
    gc.disable()
    try:
        for _ in range(rounds):
            for name, call in calls.items():
                call()  # each starts its turn with its own weights in cache
                samples[name].append(seconds_per_call(call, counts[name]))
    finally:
        gc.enable()
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def peak() -> float:
    """Run float32 multiply-adds with no memory traffic, and return how many. A shared core's rate drifts."""
    return multiply_adds(100_000)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value: float, goal: float | None = None) -> str:
    verdict = "" if goal is None else f" ({'' if value >= goal else 'misses '}{goal:g})"
    return f"{value:.2f}x{verdict}"


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
