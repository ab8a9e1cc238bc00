"""PyTorch modules of many kinds through `from_torch`, against PyTorch and against their exports in the other peers."""

import inspect
import io
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import torch

import rnnstream as rs
from benchmarks.models import FOLDER
from benchmarks.peers import ONNX_PEERS, agreeing
from benchmarks.timing import Call, header, number, race, ratio, row
from tests import torch_modules as kinds

STEPS = 100
CASES = {
    "Two LSTMs of 104, last step": kinds.LastStepForecaster(8),
    "Convolutions and pools under an LSTM": kinds.ActivityRecogniser(8),
    "Bidirectional LSTM, masked attention pooling": kinds.MaskedAttention(9),
    "Packed bidirectional stack": kinds.PackedClassifier(9),
    "Static covariates": kinds.StaticCovariates(8),
    "Decoder with feedback": kinds.DecoderWithFeedback(7),
    "Decoder with attention and argmax": kinds.GreedyDecoder(8),
    "Self-attention (the fallback)": kinds.SelfAttention(8),
    "One step: a policy with resets": kinds.PolicyWithResets(10),
    "One step: layer-norm LSTM": kinds.LayerNormLstm(10),
    "One step: Mamba": kinds.Mamba(25),
    "One step: ConvLSTM": kinds.ConvLstm(8),
}


def first(y: object) -> np.ndarray:
    return next(iter(y.values())) if isinstance(y, dict) else y


def onnx_calls(proto: onnx.ModelProto, feeds: dict[str, np.ndarray], y: np.ndarray) -> dict[str, Call]:
    """OpenVINO refuses some of these and gets others wrong, and is then left out."""
    peers = {"ORT": ONNX_PEERS["ORT"](proto, feeds)}
    with suppress(RuntimeError):
        peer = ONNX_PEERS["OpenVINO"](proto, feeds)
        peers |= {"OpenVINO": peer} if np.allclose(peer.first_output.reshape(y.shape), y, atol=1e-4) else {}
    return agreeing(peers, y)


def module_calls(module: kinds.Case, rows: int) -> dict[str, Call]:
    example, names, file = (
        module.eval().example(rows, STEPS),
        list(inspect.signature(module.forward).parameters),
        io.BytesIO(),
    )
    state = module.options.get("state", {})
    example = tuple(0 * x if name in state else x for name, x in zip(names, example, strict=True))
    model, feeds = (
        rs.from_torch(module, example, **module.options),
        dict(zip(names, (x.numpy() for x in example), strict=True)),
    )
    frames = {name: x for name, x in feeds.items() if name not in state}
    run, step = model.run, state and model.stream(rows).step
    y = step(frames) if state else run(frames).y
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, file, input_names=names, dynamo=False)
    peers = onnx_calls(onnx.load_from_string(file.getvalue()), feeds, first(y))
    return {
        **peers,
        "PyTorch": partial(module, *example),
        "ours": partial(step, frames, y) if state else partial(run, frames),
    }


def keras_calls(name: str, rows: int) -> dict[str, Call]:
    path, x = FOLDER / "keras-exports" / f"{name}.onnx", np.random.default_rng(0).normal(size=(rows, 12, 4)).astype("f")
    model = rs.load(path, time_axis=1)
    return {
        **onnx_calls(onnx.load(path), dict.fromkeys(model.inputs, x), model.run(x).y),
        "ours": partial(model.run, x),
    }


def main() -> None:
    torch.set_num_threads(1)
    names = (*ONNX_PEERS, "PyTorch", "ours")
    header(f"Modules on {STEPS} steps, or on one: microseconds", "Model", "Rows", *names[:-1], "rnnstream", "Ratio")
    makers = {title: partial(module_calls, module) for title, module in CASES.items()}
    makers |= {f"Keras 3's export with a Loop: {name}": partial(keras_calls, name) for name in ("gru", "masking")}
    for title, make in makers.items():
        for rows in 1, 32:
            calls = make(rows)
            with torch.inference_mode():
                times = race(calls)
            best = min(time for name, time in times.items() if name != "ours")
            row(title, str(rows), *(number(times.get(name)) for name in names), ratio(best / times["ours"]))
