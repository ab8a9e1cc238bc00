"""Adapts an imported amp model to a new sound, saves it, and streams it.

Usage: python examples/adapt.py model.nam adapted.safetensors
"""

import sys

import numpy as np

import rnnstream as rs

original, rng = rs.load(sys.argv[1]), np.random.default_rng(0)


def recording(steps: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Stands for your own: notes, and what the amp makes of them with a clipping pedal behind it."""
    dry = rng.uniform(0.05, 0.4, (rows, 1)) * np.sin(
        np.arange(steps)[:, None, None] * rng.uniform(0.02, 0.2, (rows, 1))
    )
    return dry, 0.1 * np.tanh(30 * original.run(dry).y)


model, velocity = original, dict.fromkeys(original.weights, 0.0)
for update in range(300):
    dry, wet = recording(256, 16)
    (y, _), pullback = model.vjp(dry)
    for name, gradient in pullback(y - wet, input_gradient=False).weights.items():
        velocity[name] = 0.9 * velocity[name] + gradient / (np.linalg.norm(gradient) + 1e-12)
    model = model.with_weights(
        {name: w - 0.003 * (1 - update / 300) * velocity[name] for name, w in model.weights.items()}
    )
model.save(sys.argv[2])

dry, wet = recording(4096, 8)
for name, one in ("before", original), ("after", rs.load(sys.argv[2])):
    stream = one.stream(8)
    y = np.concatenate([stream.process(block) for block in np.split(dry, 32)])
    print(f"{name}: error {np.sqrt(np.mean((y - wet) ** 2)):.4f}")
