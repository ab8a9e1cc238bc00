"""Keras layers as ours. Amp models in RTNeural's format share Keras's weight order."""

from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT64, Array, as_exact
from rnnstream.layers.base import Layer
from rnnstream.layers.feedforward import Scale
from rnnstream.layers.recurrent import GRU, LSTM, RNN


def recurrent_layer(kind: str, weights: list[Array], reset_after: bool, **activations: Any) -> Layer:
    """`kind` is "LSTM", "GRU" or "SimpleRNN", and `weights` the kernel, the recurrent kernel and any bias."""
    if len(weights) not in (2, 3):
        raise ValueError(f"A {kind} has 2 or 3 weights, got {len(weights)}.")
    w_x, w_h, bias = weights[0], weights[1], weights[2] if weights[2:] else None
    if kind == "LSTM":
        return LSTM(w_x, w_h, bias, **activations, out_act=activations.get("act", "tanh"), dtype="float64")
    if kind == "SimpleRNN":
        return RNN(w_x, w_h, bias, **activations, dtype="float64")

    def reordered(array: Any) -> Array:
        update, reset, candidate = np.split(array, 3, axis=-1)
        return np.concatenate([reset, update, candidate], axis=-1)

    candidate_bias = None
    if bias is not None and reset_after:
        bias, recurrent_bias = as_exact("The bias of a GRU with reset_after", bias, FLOAT64, (2, w_h.shape[-1]))
        gates, candidate_bias = np.split(recurrent_bias, [2 * len(w_h)])
        bias = bias + np.pad(gates, (0, len(candidate_bias)))
    return GRU(
        *(reordered(w_x), reordered(w_h), None if bias is None else reordered(bias)),
        candidate_bias=candidate_bias,
        reset_after=reset_after,
        **activations,
        dtype="float64",
    )


def batch_norm(gain: Any, bias: Any, mean: Array, variance: Array, epsilon: float) -> Layer:
    gain = gain / np.sqrt(variance + epsilon)
    return Scale(gain, bias - mean * gain, dtype="float64")
