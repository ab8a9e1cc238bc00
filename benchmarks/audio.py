"""A denoiser from samples to samples, and how soon the C library gives its first output."""

import ctypes
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import openvino

import rnnstream as rs
from benchmarks.models import FOLDER, silero
from benchmarks.peers import onnxruntime_session
from benchmarks.timing import Call, header, number, race, ratio, row

STAGES = [FOLDER / "dtln" / f"model_{k}.onnx" for k in (1, 2)]
BLOCK = np.random.default_rng(0).standard_normal(128, np.float32) / 10


def in_onnx_runtime(path: Path):
    session = onnxruntime_session(onnx.load(path))
    arrays = [np.zeros(port.shape, np.float32) for port in session.get_inputs()]
    results, binding = [np.zeros_like(array) for array in arrays], session.io_binding()
    for bind, ports, side in (
        (binding.bind_input, session.get_inputs(), arrays),
        (binding.bind_output, session.get_outputs(), results),
    ):
        for port, array in zip(ports, side, strict=True):
            bind(port.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return arrays, results, lambda: session.run_with_iobinding(binding)


def in_openvino(path: Path):
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays, results = ([tensor.data for tensor in side] for side in (request.input_tensors, request.output_tensors))
    arrays[1][...] = 0
    return arrays, results, lambda: request.infer(share_outputs=True)


def with_numpy(runtime) -> Call:
    stages, (samples, total) = list(map(runtime, STAGES)), np.zeros((2, 512), np.float32)

    def through(stage, x: np.ndarray) -> np.ndarray:
        (frame, state), (y, following), run = stage
        frame[...] = x
        run()
        state[...] = following
        return y[0, 0]

    def step() -> np.ndarray:
        samples[:-128], samples[-128:] = samples[128:], BLOCK
        spectrum = np.fft.rfft(samples)
        total[:-128], total[-128:] = total[128:], 0
        total[...] += through(stages[1], np.fft.irfft(spectrum * through(stages[0], np.abs(spectrum))))
        return total[:128]

    return step


def first_output(path: Path) -> float:
    """Milliseconds from opening the library."""
    model, stream, frame = ctypes.c_void_p(), ctypes.c_void_p(), (ctypes.c_float * 576)()
    start, library = time.perf_counter(), ctypes.CDLL(rs.get_library())
    status = library.rnnstream_load(bytes(path), ctypes.byref(model)) or library.rnnstream_open(
        model, ctypes.byref(stream)
    )
    if status or library.rnnstream_process(stream, frame, (ctypes.c_float * 1)(), ctypes.c_size_t(1)):
        raise RuntimeError("The C library refused Silero.")
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        silero().save(path)
        milliseconds = first_output(path)
        with mock.patch.object(sys, "argv", ["", *STAGES, path]):
            runpy.run_path(str(Path(__file__).parents[1] / "examples" / "denoise.py"))
        stream = rs.load(path).stream()
    calls = {
        "ORT": with_numpy(in_onnx_runtime),
        "OpenVINO": with_numpy(in_openvino),
        "ours": lambda: stream.step(BLOCK),
    }
    for _ in range(8):
        *theirs, ours = (call() for call in calls.values())
        np.testing.assert_allclose(theirs, [ours, ours], atol=1e-4)
    times = race(calls)
    header("Audio, microseconds", "Job", "ORT and NumPy", "OpenVINO and NumPy", "rnnstream", "Ratio (goal)")
    row(
        "DTLN, 128 samples to 128",
        *map(number, times.values()),
        ratio(min(times["ORT"], times["OpenVINO"]) / times["ours"], 3),
    )
    print(f"\nThe C library gives Silero's first output {milliseconds:.1f} ms after it is opened.")
