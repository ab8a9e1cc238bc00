"""A fast CPU runtime for LSTM, GRU and SRU networks, a frame or a batch at a time."""

import sys

from rnnstream.engine.config import get_include, get_library, show_config
from rnnstream.formats.load import load
from rnnstream.formats.torch.importer import from_torch
from rnnstream.integrations.tables import score
from rnnstream.layers.activation import Activation
from rnnstream.layers.audio import OverlapAdd, SlidingWindow
from rnnstream.layers.base import Layer
from rnnstream.layers.combinators import Bidirectional, Last, Masking, Residual, Reverse, Sequential
from rnnstream.layers.feedforward import Conv1d, Dense, Embedding, LayerNorm, Scale
from rnnstream.layers.recurrent import GRU, LSTM, RNN, SRU
from rnnstream.models.backprop import Gradients
from rnnstream.models.framer import Framer
from rnnstream.models.model import Model, Result
from rnnstream.models.pool import Pool
from rnnstream.models.state import State
from rnnstream.models.stream import Stream
from rnnstream.tracing.function import from_function

# States that were pickled by 0.1.0 name this module.
sys.modules["rnnstream.state"] = sys.modules[State.__module__]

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
    "OverlapAdd",
    "Pool",
    "Residual",
    "Result",
    "Reverse",
    "Scale",
    "Sequential",
    "SlidingWindow",
    "State",
    "Stream",
    "from_function",
    "from_torch",
    "get_include",
    "get_library",
    "load",
    "score",
    "show_config",
]
