"""`rnnstream bench`: latency, and for an ONNX file the difference from ONNX Runtime and the ratio to it."""

import argparse
import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.extras import require
from rnnstream.formats.load import load
from rnnstream.models.model import Model

CHECKED_FRAMES, SEQUENCE_STEPS, TURNS = 50, 100, 10
ORT_TYPES = {
    "tensor(float)": "f4",
    "tensor(double)": "f8",
    "tensor(float16)": "f2",
    "tensor(int32)": "i4",
    "tensor(bool)": "?",
}


def latencies(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, Array]:
    """Microseconds of each single call, clock included. The runtimes take turns."""
    clock, samples = time.perf_counter_ns, {name: list[int]() for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            call()
            record, end, after = samples[name].append, clock() + seconds * 1e9 / TURNS, 0
            while after < end or not after:
                before = clock()
                call()
                after = clock()
                record(after - before)
    return {name: np.array(times) / 1e3 for name, times in samples.items()}


def random_input(model: Model, shapes: dict[str, Any], rng: np.random.Generator) -> dict[str, Array]:
    """Noise or, for a model that looks tokens up, zeros and ones."""
    tokens = any(node.op == "lookup" for node in model._graph.nodes)
    return {
        name: (rng.integers(0, 2, s) if tokens else rng.normal(0, 0.3, s)).astype(model.dtype)
        for name, s in shapes.items()
    }


class Peer:
    """ONNX Runtime on one thread, with its inputs and outputs bound."""

    def __init__(self, path: str, constants: dict[str, Any]) -> None:
        # Its telemetry is on by default, and would report the file's name. This must come before the import.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.ort, self.constants = require("onnxruntime", "bench"), constants
        self.ort.disable_telemetry_events()
        options = self.ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = self.ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, given: dict[str, Array]) -> dict[str, Array]:
        self.feeds = {}
        for port in self.session.get_inputs():
            value = {**self.constants, **given}.get(
                port.name, np.zeros([n if isinstance(n, int) else 1 for n in port.shape])
            )
            self.feeds[port.name] = np.array(value, ORT_TYPES.get(port.type, "i8"), ndmin=len(port.shape))
        names = [port.name for port in self.session.get_outputs()]
        self.results = dict(zip(names, self.session.run(None, self.feeds), strict=True))
        return self.results

    def repeat_last(self) -> Callable[[], object]:
        binding = self.session.io_binding()
        for name, array in self.feeds.items():
            binding.bind_cpu_input(name, array)
        for name, array in self.results.items():
            binding.bind_ortvalue_output(name, self.ort.OrtValue.ortvalue_from_numpy(array))
        return lambda: self.session.run_with_iobinding(binding)


def difference(model: Model, ours: Any, theirs: dict[str, Array]) -> float:
    ours = ours if isinstance(ours, dict) else {next(iter(model.outputs)): ours}
    return max(float(abs(y.reshape(-1) - theirs[name].reshape(-1)).max()) for name, y in ours.items())


def compare_frames(model: Model, peer: Peer, rng: np.random.Generator) -> float:
    stream, state, worst = model.stream(), dict(model.initial_state), 0.0
    for _ in range(CHECKED_FRAMES):
        frame = random_input(model, model.inputs, rng)
        results = peer.run({**frame, **state})
        state = {name: results[model.metadata["state_outputs"][name]].reshape(v.shape) for name, v in state.items()}
        worst = float(np.maximum(worst, difference(model, stream.step(frame), results)))
    return worst


def sequence_shapes(model: Model) -> dict[str, Any]:
    """In the file's own layout, and at its own length if it has one."""
    steps, shapes = model.metadata.get("window", SEQUENCE_STEPS * model.hop), dict(model.given)
    for port in model._input_ports:
        shapes[port.name] = (*port.shape[: port.time_axis or 0], steps, *port.shape[port.time_axis or 0 :])
    return shapes


def report(title: str, calls: dict[str, Callable[[], object]], seconds: float) -> None:
    times = latencies(calls, seconds)
    print(f"{title + ', microseconds':40}{'median':>10}{'p99':>10}{'p99.9':>10}")
    for name, samples in times.items():
        print(f"  {name:38}" + "".join(f"{value:10.2f}" for value in np.percentile(samples, [50, 99, 99.9])))
    if len(times) > 1:
        print(f"  rnnstream is {np.median(times['ONNX Runtime']) / np.median(times['rnnstream']):.2f} times as fast.")


def main(options: argparse.Namespace) -> None:
    model, rng, peer = load(options.model, **options.loading), np.random.default_rng(0), None
    if options.model.lower().endswith(".onnx"):
        if find_spec("onnxruntime"):
            try:
                peer = Peer(options.model, options.loading.get("constants", {}))
            except Exception as error:  # ONNX Runtime's errors share no base class
                print(f"ONNX Runtime cannot load this file: {' '.join(str(error).split())}")
        else:
            print('To compare with ONNX Runtime, install it: pip install ".[bench]"')
    whole_sequences, worst = model._input_ports[0].time_axis is not None or model.why_not_stream() is not None, None
    calls: dict[str, Callable[[], object]]
    if model.why_not_stream() is None and not model._program.timing.resamples:
        frames = random_input(model, model.inputs, rng)
        step = model.stream(given=random_input(model, model.given, rng)).step
        frame = frames if len(frames) > 1 else next(iter(frames.values()))
        out = step(frame)
        calls = {"rnnstream": lambda: step(frame, out)}
        if peer and not whole_sequences:
            worst, calls["ONNX Runtime"] = compare_frames(model, peer, rng), peer.repeat_last()
        report("One frame", calls, options.seconds)
    if whole_sequences:
        x = random_input(model, sequence_shapes(model), rng)
        calls = {"rnnstream": lambda: model.run(x)}
        if peer:
            worst, calls["ONNX Runtime"] = difference(model, model.run(x).y, peer.run(x)), peer.repeat_last()
        report(f"A sequence of shape {x[next(iter(model.inputs))].shape}", calls, options.seconds)
    if worst is not None:
        print(f"The outputs differ from ONNX Runtime's by at most {worst:.1e} on random input.")
