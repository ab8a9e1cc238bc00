"""ONNX files. Needs the `onnx` extra."""

from rnnstream.extras import require

require("onnx", "onnx")
