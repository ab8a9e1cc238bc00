"""Speed and memory beside ONNX Runtime, OpenVINO and PyTorch. Run `python -m benchmarks --help`."""
