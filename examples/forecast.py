"""Trains a small forecaster with `vjp` and NumPy alone, then streams a new signal through it."""

import numpy as np

import rnnstream as rs

rng = np.random.default_rng(0)


def signals(steps: int, rows: int) -> np.ndarray:
    """Two tones of random pitch and phase in each row, as (steps, rows, 1)."""
    angles = np.arange(steps)[:, None, None] * rng.uniform(0.1, 0.5, (rows, 2)) + rng.uniform(0, 7, (rows, 2))
    return 0.5 * np.sin(angles).sum(2, keepdims=True)


model = rs.Sequential(rs.GRU.random(1, 32), rs.Dense.random(32, 1))
mean = dict.fromkeys(model.weights, 0.0)
square = dict.fromkeys(model.weights, 0.0)
for update in range(1, 401):
    batch = signals(65, 16)
    (forecast, _), pullback = model.vjp(batch[:-1])
    error = forecast - batch[1:]
    weights = dict(model.weights)
    for name, gradient in pullback(2 * error / error.size, input_gradient=False).weights.items():  # Adam
        mean[name] = 0.9 * mean[name] + 0.1 * gradient
        square[name] = 0.99 * square[name] + 0.01 * gradient**2
        step = mean[name] / (1 - 0.9**update) / (np.sqrt(square[name] / (1 - 0.99**update)) + 1e-8)
        weights[name] = weights[name] - 0.01 * step
    model = model.with_weights(weights)
    if update % 100 == 0:
        print(f"update {update}: error {np.sqrt(np.mean(error**2)):.4f}")

stream, signal = model.stream(), signals(1001, 1)[:, 0]
forecasts = np.array([stream.step(sample) for sample in signal[:-1]])
print(f"repeating the last sample: error {np.std(signal[1:] - signal[:-1]):.4f}")
print(f"streamed forecasts: error {np.std(signal[1:] - forecasts):.4f}")
