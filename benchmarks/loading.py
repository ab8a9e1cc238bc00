"""Loading ONNX files: time and peak memory in a fresh process, beside ONNX Runtime."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.cases import Case
from benchmarks.timing import header, number, ratio, row

SCRIPT = """
import re, sys, time
{imports}
start = time.perf_counter()
model = {load}
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
OURS = {
    "imports": "import rnnstream, rnnstream.formats.onnx.importer",
    "load": "rnnstream.load(sys.argv[1], time_axis={})",
}
THEIRS = {
    "imports": "import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = 1",
    "load": "ort.InferenceSession(sys.argv[1], options)",
}


def dilated_stack(layers: int, width: int) -> onnx.ModelProto:
    """Residual causal convolutions, with dilations up to 512."""
    rng, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    for k in range(layers):
        weights.append(numpy_helper.from_array(rng.standard_normal((width, width, 3), "f") / width, f"w{k}"))
        dilation = 2 ** (k % 10)
        nodes.append(helper.make_node("Conv", [x, f"w{k}"], [f"c{k}"], dilations=[dilation], pads=[2 * dilation, 0]))
        nodes += [helper.make_node("Tanh", [f"c{k}"], [f"t{k}"]), helper.make_node("Add", [x, f"t{k}"], [x := f"y{k}"])]
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width, "T"])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "stack", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


def measure(script: dict[str, str], path: Path, time_axis: int) -> np.ndarray:
    """The median seconds and megabytes."""
    command = [sys.executable, "-c", SCRIPT.format(**script).replace("{}", str(time_axis)), str(path)]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout.split() for _ in range(3)]
    return np.median(np.array(runs, float), 0) / [1, 1024]


def main() -> None:
    header("Loading from ONNX", "File", "ORT ms", "rnnstream ms", "Time", "ORT MB", "rnnstream MB", "Memory")
    files = {
        "LSTM, 6 layers of 1,024": (lambda: Case("LSTM", 1, 1, 1024, 1024, 6).onnx_model()[0], 0),
        "LSTM, 1 layer of 2,512": (lambda: Case("LSTM", 1, 1, 2512, 2512).onnx_model()[0], 0),
        "30 dilated convolutions": (lambda: dilated_stack(30, 128), 2),
        "300 narrow ones": (lambda: dilated_stack(300, 16), 2),
        "3,000 narrow ones": (lambda: dilated_stack(3000, 16), 2),
    }
    with tempfile.TemporaryDirectory() as folder:
        for title, (make, time_axis) in files.items():
            onnx.save(make(), path := Path(folder, "model.onnx"))
            theirs, ours = (measure(script, path, time_axis) * [1e3, 1] for script in (THEIRS, OURS))
            cells = [cell for a, b in zip(theirs, ours, strict=True) for cell in (number(a), number(b), ratio(b / a))]
            row(f"{title}, {path.stat().st_size / 1e6:.0f} MB", *cells)
