"""Speed and memory beside ONNX Runtime, OpenVINO and PyTorch. Run `python -m benchmarks --help`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
