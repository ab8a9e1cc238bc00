"""Keras's order of weights in a cell, which amp models in RTNeural's format share."""

from typing import Any

import numpy as np

from rnnstream.graph.cells import SIGMOID, TANH, FedBack, Gru, Lstm, Rnn
from rnnstream.graph.functions import Formula
from rnnstream.graph.weights import derive

KINDS: dict[str, type[FedBack]] = {"LSTM": Lstm, "GRU": Gru, "SimpleRNN": Rnn}


def keras_cell(
    kind: type[FedBack],
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    *,
    activation: Formula = TANH,
    recurrent_activation: Formula = SIGMOID,
    reset_after: bool = False,
) -> FedBack:
    units = recurrent_kernel.shape[0]
    # A GRU's update gate comes before its reset gate.
    columns = np.r_[units : 2 * units, :units, 2 * units : 3 * units] if kind is Gru else range(kind.gates * units)
    has_two_biases = kind is Gru and reset_after
    shapes = (kernel.shape[0], len(columns)), (units, len(columns)), (2, len(columns))[not has_two_biases :]
    if any(
        w is not None and w.shape != shape for w, shape in zip((kernel, recurrent_kernel, bias), shapes, strict=True)
    ):
        raise ValueError(f"A cell of {units} units needs weights of shapes {shapes}.")

    def reordered(weights: Any) -> Any:
        return weights if weights is None or kind is not Gru else derive("take", (weights.ndim - 1, columns), weights)

    options: dict[str, Any] = {"reset_after": reset_after} if kind is Gru else {}
    options["activations"] = recurrent_activation, activation, activation if kind is Lstm else TANH
    cell = kind(w_x=reordered(kernel), w_h=reordered(recurrent_kernel), bias=reordered(bias), **options)
    if bias is None or not has_two_biases:
        return cell
    halves = (derive("take", (0, range(k, k + 1)), reordered(bias)) for k in (0, 1))
    return cell.with_two_biases(*(derive("reshape", (-1,), half) for half in halves))


def from_cudnn(kind: type[FedBack], kernel: Any, recurrent_kernel: Any, bias: Any) -> FedBack:
    """Each gate's block holds the memory of its transpose, and there are two biases."""

    def turned(weights: Any) -> Any:
        rows, units = weights.shape[0], weights.shape[1] // kind.gates
        blocks = derive("transpose", (1, 0, 2), derive("reshape", (rows, kind.gates, units), weights))
        return derive(
            "reshape", weights.shape, derive("transpose", (2, 0, 1), derive("reshape", (-1, units, rows), blocks))
        )

    bias = derive("reshape", (2, -1), bias)
    bias = bias if kind is Gru else derive("reshape", (-1,), derive("sum", 0, bias))
    return keras_cell(kind, turned(kernel), turned(recurrent_kernel), bias, reset_after=True)
