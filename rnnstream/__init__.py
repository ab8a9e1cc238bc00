"""A fast CPU runtime for LSTM, GRU and SRU networks, a frame or a batch at a time."""

from rnnstream.config import get_include, show_config
from rnnstream.framer import Framer
from rnnstream.importers.load import load
from rnnstream.importers.pytorch import from_torch
from rnnstream.layers.activation import Activation
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Last, Masking, Residual, Reverse, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Embedding, LayerNorm, Scale
from rnnstream.layers.recurrent import GRU, LSTM, RNN, SRU
from rnnstream.model import Gradients, Model, Result
from rnnstream.pool import Pool
from rnnstream.state import State
from rnnstream.stream import Stream

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SRU",
    "Activation",
    "Bidirectional",
    "Conv1d",
    "Dense",
    "Embedding",
    "Framer",
    "Gradients",
    "Last",
    "Layer",
    "LayerNorm",
    "Masking",
    "Model",
    "Pool",
    "Residual",
    "Result",
    "Reverse",
    "Scale",
    "Sequential",
    "State",
    "Stream",
    "from_torch",
    "get_include",
    "load",
    "show_config",
]
