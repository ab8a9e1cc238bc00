"""Constructing a model, the `run` command from end to end, and window models."""

import io
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import onnx
import soundfile
import torch

import rnnstream as rs
from benchmarks import models
from benchmarks.cases import Case
from benchmarks.peers import ONNX_PEERS, agreeing, onnxruntime_session
from benchmarks.timing import header, number, race, ratio, row

ORT_SCRIPT = """
import sys, numpy as np, onnxruntime as ort, soundfile
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(sys.argv[1], options)
audio = np.pad(soundfile.read(sys.argv[2], dtype="float32")[0], (64, 0))
state, rate, results = np.zeros((2, 1, 128), "f"), np.array(16000), []
for at in range(0, len(audio) - 575, 512):
    y, state = session.run(None, {"input": audio[None, at : at + 576], "state": state, "sr": rate})
    results.append(y[0])
np.save(sys.argv[3], results)
"""


class WindowModel(torch.nn.Module):
    """A convolutional front end under a bidirectional stack."""

    def __init__(self, width: int, pooled: bool) -> None:
        super().__init__()
        nn, pool = torch.nn, [torch.nn.MaxPool1d(2)] * pooled
        self.front = nn.Sequential(
            nn.Conv1d(40, width, 5, padding=2), nn.ReLU(), *pool, nn.Conv1d(width, width, 3, padding=1)
        )
        self.rnn, self.head = nn.LSTM(width, width, 2, bidirectional=True), nn.Linear(2 * width, 7)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(self.front(x).permute(2, 0, 1))[0]).softmax(-1)


def compare(title: str, calls: dict, rounds: int = 9) -> None:
    times = race(calls, rounds)
    ours, peer = times.pop("ours"), min(times, key=times.get)
    row(title, peer, number(times[peer]), number(ours), ratio(times[peer] / ours))


def main() -> None:
    header("Start-up and window models, microseconds", "Job", "Best peer", "Peer", "rnnstream", "Ratio")
    for size in (16, 128, 512):
        case = Case("LSTM", 1, 1, size, size)
        calls = {"ours": lambda case=case: rs.LSTM(**case.model.weights).stream()}
        compare(
            f"Construct an LSTM of {size} and open a stream",
            {**calls, "ORT": partial(onnxruntime_session, case.onnx_model()[0])},
        )
    with tempfile.TemporaryDirectory() as folder:
        source, wav = str(models.FOLDER / "silero-vad/silero_vad_16k_op15.onnx"), f"{folder}/speech.wav"
        soundfile.write(wav, np.resize(np.load(models.FOLDER / "dtln/golden.npz")["noisy"], 16000 * 640), 16000)
        flags = ["--constant", "sr=16000", "--shape", "input=1,576", "--hop", "512", "-o", f"{folder}/ours.npy"]
        commands = {
            "ours": ["-m", "rnnstream", "run", source, wav, *flags],
            "ORT": ["-c", ORT_SCRIPT, source, wav, f"{folder}/ORT.npy"],
        }
        calls = {
            name: partial(subprocess.run, [sys.executable, *command], check=True) for name, command in commands.items()
        }
        compare("`rnnstream run`: Silero from ONNX on 640 s of audio", calls, 1)
        np.testing.assert_allclose(np.load(f"{folder}/ours.npy"), np.load(f"{folder}/ORT.npy"), atol=1e-3)
        for width, steps, pooled in ((32, 100, False), (60, 300, True), (128, 1000, True)):
            x, file = np.random.default_rng(0).standard_normal((1, 40, steps), "f"), io.BytesIO()
            with warnings.catch_warnings(action="ignore"):
                axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "time"}}}
                torch.onnx.export(WindowModel(width, pooled), (torch.from_numpy(x),), file, dynamo=False, **axes)
            onnx.save(proto := onnx.load_from_string(file.getvalue()), f"{folder}/window.onnx")
            model = rs.load(f"{folder}/window.onnx", time_axis=2)
            peers = agreeing({name: make(proto, {"x": x}) for name, make in ONNX_PEERS.items()}, model.run(x).y)
            compare(
                f"Window model: width {width}, {steps} steps{', pooled' * pooled}",
                {"ours": partial(model.run, x), **peers},
            )
