"""Saves DTLN's two stages, with the transforms around them, as one denoiser from samples to samples.

    python examples/denoise.py model_1.onnx model_2.onnx denoiser.safetensors
    rnnstream run denoiser.safetensors noisy.wav -o clean.wav

Its maker publishes the models at https://github.com/breizhn/DTLN, in pretrained_model.
"""

import sys

import numpy as np

import rnnstream as rs

stage1, stage2 = rs.load(sys.argv[1]), rs.load(sys.argv[2])


def denoise(block):
    spectrum = np.fft.rfft(rs.SlidingWindow(512, hop=128)(block))
    masked = spectrum * stage1(np.abs(spectrum)).ravel()
    return rs.OverlapAdd(512, hop=128)(stage2(np.fft.irfft(masked)).ravel())


rs.from_function(denoise, (128,)).with_metadata({"sample_rate": 16000}).save(sys.argv[3])
