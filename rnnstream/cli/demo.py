"""`rnnstream demo`: learn a machine's vibration, then flag the samples that the forecast did not expect."""

import argparse
import time

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.layers.combinators import Sequential
from rnnstream.layers.feedforward import Dense
from rnnstream.layers.recurrent import GRU

UPDATES, SAMPLES, WARM_UP = 400, 20_000, 50
FAULTS = {4_000: "spike", 9_000: "dropout", 15_000: "rattle"}
FAULT_LENGTH = 40


def vibration(rng: np.random.Generator, steps: int, rows: int) -> Array:
    """A tone and its third harmonic, with a little noise, as (steps, rows, 1)."""
    angles = np.arange(steps)[:, None, None] * rng.uniform(0.15, 0.25, (rows, 1)) + rng.uniform(0, 7, (rows, 1))
    return np.asarray(0.7 * np.sin(angles) + 0.3 * np.sin(3 * angles) + rng.normal(0, 0.01, angles.shape), np.float32)


def train(rng: np.random.Generator) -> Sequential:
    model = Sequential(GRU.random(1, 24), Dense.random(24, 1))
    velocity = {name: np.zeros_like(w) for name, w in model.weights.items()}
    for update in range(UPDATES):
        batch = vibration(rng, 65, 16)
        (forecast, _), pullback = model.vjp(batch[:-1])
        for name, gradient in pullback(forecast - batch[1:], input_gradient=False).weights.items():
            velocity[name] = 0.9 * velocity[name] + gradient / np.sqrt(np.mean(gradient**2))
        rate = 0.002 * (1 - update / UPDATES)
        model = model.with_weights({name: w - rate * velocity[name] for name, w in model.weights.items()})
    return model


def main(options: argparse.Namespace) -> None:
    rng, started = np.random.default_rng(0), time.perf_counter()
    model = train(rng)
    print(f"Trained {model!r} to forecast a vibration, in {time.perf_counter() - started:.1f} s.")
    healthy = vibration(rng, 500, 32)
    threshold = 2 * abs(model.run(healthy[:-1]).y - healthy[1:])[WARM_UP:].max()

    signal, (spike, dropout, rattle) = vibration(rng, SAMPLES + 1, 1)[:, 0], FAULTS
    signal[spike] += 0.8
    signal[dropout : dropout + FAULT_LENGTH] = -1
    signal[rattle : rattle + FAULT_LENGTH, 0] += rng.normal(0, 0.25, FAULT_LENGTH)
    step, forecasts = model.stream().step, np.empty((SAMPLES, 1), np.float32)
    pairs = list(zip(signal, forecasts, strict=False))
    started = time.perf_counter()
    for sample, forecast in pairs:
        step(sample, forecast)
    seconds = time.perf_counter() - started
    print(f"Streamed {SAMPLES:,} samples, one call each: {1e6 * seconds / SAMPLES:.2f} microseconds per step.")

    surprises = WARM_UP + 1 + np.flatnonzero(abs(forecasts - signal[1:])[WARM_UP:] > threshold)
    alarms = surprises[np.diff(surprises, prepend=0) > 2 * FAULT_LENGTH]
    causes = [next((kind for at, kind in FAULTS.items() if 0 <= alarm - at <= FAULT_LENGTH), None) for alarm in alarms]
    for alarm, cause in zip(alarms, causes, strict=True):
        print(f"  alarm at sample {alarm:>6,}: {f'the injected {cause}' if cause else 'false'}")
    print(f"Found {len({*causes} - {None})} of {len(FAULTS)} injected faults, with {causes.count(None)} false alarms.")
