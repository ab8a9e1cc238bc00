"""Saves GTCRN, which maps one spectrum to another, as a denoiser from samples to samples.

    python examples/gtcrn.py gtcrn_simple.onnx denoiser.safetensors

Its maker publishes the model at https://github.com/Xiaobin-Rong/gtcrn.
"""

import sys

import numpy as np

import rnnstream as rs

gtcrn, window = rs.load(sys.argv[1]), np.sqrt(np.hanning(513)[:-1])


def denoise(block):
    noisy = np.fft.rfft(rs.SlidingWindow(512, hop=256)(block) * window)
    real, imaginary = gtcrn(np.stack([noisy.real, noisy.imag], -1)[None, :, None]).reshape(257, 2).T
    return rs.OverlapAdd(512, hop=256)(np.fft.irfft(real + 1j * imaginary) * window)


rs.from_function(denoise, (256,)).with_metadata({"sample_rate": 16000}).save(sys.argv[2])
