"""ND4J's recurrent ops, as conventions over the same cells and driver as the layers.

Each op computes in the dtype of `x`, float32 or float64, and reads the weights afresh at every call.
"""

from rnnstream.ops.config import (
    LSTMActivations,
    LSTMConfiguration,
    LSTMDataFormat,
    LSTMDirectionMode,
    LSTMLayerConfig,
    RnnDataFormat,
)
from rnnstream.ops.gru_ops import GRUWeights, gru, gru_bp, gru_cell, gru_cell_bp
from rnnstream.ops.lstm_block_ops import LSTMLayerOutputs, LSTMWeights, lstm_block, lstm_cell
from rnnstream.ops.lstm_layer_ops import LSTMLayerWeights, lstm_layer, lstm_layer_bp
from rnnstream.ops.sru_ops import SRUWeights, sru, sru_bp, sru_cell

__all__ = [
    "GRUWeights",
    "LSTMActivations",
    "LSTMConfiguration",
    "LSTMDataFormat",
    "LSTMDirectionMode",
    "LSTMLayerConfig",
    "LSTMLayerOutputs",
    "LSTMLayerWeights",
    "LSTMWeights",
    "RnnDataFormat",
    "SRUWeights",
    "gru",
    "gru_bp",
    "gru_cell",
    "gru_cell_bp",
    "lstm_block",
    "lstm_cell",
    "lstm_layer",
    "lstm_layer_bp",
    "sru",
    "sru_bp",
    "sru_cell",
]
