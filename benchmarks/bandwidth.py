"""Steps whose weights overflow a core's own caches, beside the time that it takes just to read as many bytes."""

import numpy as np

import rnnstream as rs
from benchmarks import models
from benchmarks.timing import header, number, race, row


def main() -> None:
    header(
        "Bound by cache bandwidth, microseconds",
        "One frame of",
        "MB of weights",
        "rnnstream",
        "NumPy's `max` of as many bytes",
    )
    jobs = {f"{kind.__name__}, 512 units": [kind.random(512, 512)] for kind in (rs.LSTM, rs.GRU)}
    for name in ("DTLN", "NSNet2", "DeepFilterNet3"):
        jobs[name] = [rs.load(models.FOLDER / file, **arguments) for file, arguments in models.PUBLISHED[name].items()]
    for title, stages in jobs.items():
        data = np.ones(sum(w.size for model in stages for w in model.weights.values()), "f")
        steps = [
            models.stepper(model, {k: np.ones(shape, "f") for k, shape in model.inputs.items()})[0] for model in stages
        ]
        times = race({"ours": models.in_turn(steps), "read": data.max})
        row(title, number(data.nbytes / 1e6), number(times["ours"]), number(times["read"]))
