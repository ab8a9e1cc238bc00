"""Saves a front end that turns each 10 ms of speech into 80 log mel energies. `rs.Sequential` puts a model behind it.

python examples/mel.py mel.safetensors
rnnstream run mel.safetensors speech.wav -o features.npy
"""

import sys

import numpy as np

import rnnstream as rs

RATE, SIZE, HOP, BANDS = 16000, 400, 160, 80

edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), BANDS + 2))
filters = np.stack([np.interp(np.fft.rfftfreq(SIZE, 1 / RATE), edges[k : k + 3], [0, 1, 0]) for k in range(BANDS)], 1)
window = np.hanning(SIZE + 1)[:-1]


def log_mel(block):
    spectrum = np.fft.rfft(rs.SlidingWindow(SIZE, hop=HOP)(block) * window)
    return np.log((spectrum.real**2 + spectrum.imag**2) @ filters + 1e-6)


rs.from_function(log_mel, (HOP,)).with_metadata({"sample_rate": RATE}).save(sys.argv[1])
