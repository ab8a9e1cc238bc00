"""Removes noise from a 16 kHz mono WAV file, with DTLN's two stages.

    python examples/denoise.py model_1.onnx model_2.onnx noisy.wav clean.wav

Its maker publishes the models at https://github.com/breizhn/DTLN, in pretrained_model.
"""

import sys

import numpy as np
import soundfile

import rnnstream as rs

RATE, SIZE, HOP = 16000, 512, 128

if len(sys.argv) != 5:
    sys.exit(__doc__)
masker, enhancer = (rs.load(path).stream() for path in sys.argv[1:3])
noisy, rate = soundfile.read(sys.argv[3], dtype="float32")
if rate != RATE or noisy.ndim != 1:
    sys.exit(f"DTLN needs {RATE} Hz mono, got {rate} Hz and shape {noisy.shape}.")

framer, clean = rs.Framer(SIZE, HOP), np.zeros(len(noisy) + 2 * SIZE)
for start, packet in enumerate(np.pad(noisy, (0, SIZE - len(noisy) % HOP)).reshape(-1, HOP)):
    spectrum = np.fft.rfft(framer.push(packet)[0])
    masked = np.fft.irfft(spectrum * masker.step(abs(spectrum))[0, 0])
    clean[start * HOP : start * HOP + SIZE] += enhancer.step(masked)[0, 0]
# The first frame began SIZE - HOP samples before the recording.
soundfile.write(sys.argv[4], clean[SIZE - HOP :][: len(noisy)], RATE)
