"""ONNX files. Needs the `onnx` extra."""

from rnnstream.common.extras import require

require("onnx", "onnx")
