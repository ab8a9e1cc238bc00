"""Whole published models. They are read from the folder that RNNSTREAM_MODELS names, by default ../shared/models."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rnnstream as rs
from benchmarks.peers import (
    ONNX_PEERS,
    Peer,
    agreeing,
    onnxruntime_session,
    openvino_default_precision,
    openvino_peer,
    quantised,
)
from benchmarks.timing import Call, header, number, race, ratio, row

FOLDER = Path(os.environ.get("RNNSTREAM_MODELS", Path(__file__).parents[2] / "shared" / "models"))
SILERO = {"constants": {"sr": 16000}, "shapes": {"input": (1, 576)}}


DECODED = {"emb": 1, "e3": 2, "e2": 2, "e1": 2, "e0": 2}
ROUNDED = ("int16", "int8")
# The files of each model, with the arguments of load.
PUBLISHED = {
    "Silero VAD": {"silero-vad/silero_vad_16k_op15.onnx": SILERO},
    "FireRedVAD": {"fireredvad/fireredvad_stream_vad_with_cache.onnx": {"time_axis": 1}},
    "DTLN": {"dtln/model_1.onnx": {}, "dtln/model_2.onnx": {}},
    "NSNet2": {"nsnet2/nsnet2-20ms-baseline.onnx": {"time_axis": 1}},
    "DeepFilterNet3": {
        "deepfilternet3/enc.onnx": {"time_axis": 2},
        "deepfilternet3/erb_dec.onnx": {"time_axis": DECODED},
        "deepfilternet3/df_dec.onnx": {"time_axis": {"emb": 1, "c0": 2}},
    },
    "GTCRN": {"gtcrn/gtcrn_simple.onnx": {}},
    "UL-UNAS": {"ul-unas/ulunas_stream_simple.onnx": {}},
    "FastEnhancer-M": {"fastenhancer/fastenhancer_m.spec.onnx": {}},
    "DPT-B": {"fastenhancer/dpt_b.spec.onnx": {}},
}


def silero(precision: str = "float32") -> rs.Model:
    return rs.load(FOLDER / "silero-vad/silero_vad.onnx", **SILERO, dtype=precision)


def speech_frames(file: str) -> np.ndarray | dict[str, np.ndarray]:
    """Real input for a model's first file, as (steps, *frame)."""
    if file.startswith(("silero", "nsnet2")):
        frames = np.load(FOLDER / file.split("/")[0] / "golden.npz")["input"]
        return frames.reshape(-1, 1, 576 if "silero" in file else 161)
    blocks = np.lib.stride_tricks.sliding_window_view(np.load(FOLDER / "dtln/golden.npz")["noisy"], 512)[::128]
    if file.startswith("dtln"):
        return abs(np.fft.rfft(blocks))[:, None, None].astype("f")
    spectra = np.fft.rfft(blocks[::2] * np.hanning(513)[:-1] ** 0.5)
    if file.startswith("firered"):
        return (np.log(abs(spectra[:, None, :240]).reshape(-1, 1, 80, 3).sum(-1) + 1e-3) / 2 + 1).astype("f")
    if file.startswith("deepfilternet3"):
        # Like its own features: 32 bands in decibels about their mean, and 96 bins of about unit size.
        bands = 10 * np.log10((abs(spectra[:, :256]) ** 2).reshape(-1, 1, 1, 32, 8).mean(-1) + 1e-10)
        bins = spectra[:, :96] / np.sqrt(abs(spectra[:, :96]).mean(0))
        parts = np.stack([bins.real, bins.imag], 1)[:, None]
        return {"feat_erb": ((bands - bands.mean(0)) / 40).astype("f"), "feat_spec": parts.astype("f")}
    return np.stack([spectra.real, spectra.imag], -1)[:, None, :, None].astype("f")


def feeds_for(model: rs.Model, arguments: dict, frames: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where a file has no state ports, the peers do one step's work and forget it."""
    axes = arguments.get("time_axis")
    if axes is not None:
        frames = {name: np.expand_dims(x, axes[name] if isinstance(axes, dict) else axes) for name, x in frames.items()}
    state = {name: model.initial_state[name] for name in model.metadata.get("state_outputs", ())}
    return {**frames, **state, **{name: np.array(value) for name, value in arguments.get("constants", {}).items()}}


def stepper(model: rs.Model, frames: dict[str, np.ndarray]) -> tuple[Call, np.ndarray]:
    step, frame = model.stream().step, frames if len(frames) > 1 else next(iter(frames.values()))
    out = step(frame)
    return lambda: step(frame, out), (next(iter(out.values())) if isinstance(out, dict) else out).copy()


def in_turn(calls: list[Call]) -> Call:
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def one_frame_calls(files: dict[str, dict], rounded: bool = False) -> dict[str, Call]:
    stages, rng = [], np.random.default_rng(0)
    for file, arguments in files.items():
        model, proto = rs.load(FOLDER / file, **arguments), onnx.load(FOLDER / file)
        frames = {name: rng.uniform(0, 0.5, shape).astype("f") for name, shape in model.inputs.items()}
        (call, y), feeds = stepper(model, frames), feeds_for(model, arguments, frames)
        stages.append({"ours": call, **agreeing({name: make(proto, feeds) for name, make in ONNX_PEERS.items()}, y)})
        stages[-1]["default"] = openvino_peer(proto, feeds, openvino_default_precision()).call
        if rounded:
            stages[-1] |= {name: stepper(model.with_precision(name), frames)[0] for name in ROUNDED}
    return {name: in_turn([stage[name] for stage in stages]) for name in stages[0]}


def rounding_errors(files: dict[str, dict]) -> list[float]:
    """The worst error of our int16, our int8, and of ONNX Runtime's int8, on the first stage.

    Each is a share of the largest output, over a stream of speech.
    """
    file, arguments = next(iter(files.items()))
    model, proto = rs.load(FOLDER / file, **arguments), onnx.load(FOLDER / file)
    frames, session = speech_frames(file), onnxruntime_session(quantised(proto))
    frames = frames if isinstance(frames, dict) else dict.fromkeys(model.inputs, frames)
    exact, *ours = (model.with_precision(name).stream().process(frames) for name in ("float32", *ROUNDED))
    # DeepFilterNet's first outputs come before any large matrix.
    port = "emb" if "emb" in model.outputs else next(iter(model.outputs))
    exact, *ours = (y[port] if isinstance(y, dict) else y for y in (exact, *ours))
    if "state_outputs" not in model.metadata:
        theirs = session.run([port], {k: np.moveaxis(x, 0, arguments["time_axis"]) for k, x in frames.items()})[0]
    else:
        theirs, state, pairs = [], {}, model.metadata["state_outputs"]
        for t in range(len(exact)):
            feeds = feeds_for(model, arguments, {name: x[t] for name, x in frames.items()})
            y, *rest = session.run([port, *pairs.values()], feeds | state)
            theirs, state = [*theirs, y], dict(zip(pairs, rest, strict=True))
    return [abs(np.reshape(y, exact.shape) - exact).max() / abs(exact).max() for y in (*ours, theirs)]


def silero_as_sequence() -> onnx.ModelProto:
    """As its maker exports it for offline use: the encoder takes the frames as a batch, and one LSTM node follows."""
    graph = onnx.load(FOLDER / "silero-vad/silero_vad_16k_op15.onnx").graph
    weights = {
        tensor.name.removeprefix("model.decoder."): numpy_helper.to_array(tensor) for tensor in graph.initializer
    }
    last = [index for index, node in enumerate(graph.node) if node.op_type == "Relu"][3]

    def gates(name: str) -> np.ndarray:
        return np.concatenate([np.split(weights[f"rnn.{name}"], 4)[block] for block in (0, 3, 1, 2)])[None]

    constants = {"W": gates("weight_ih"), "R": gates("weight_hh"), "B": np.hstack([gates("bias_ih"), gates("bias_hh")])}
    constants |= {"head": weights["decoder.2.weight"].reshape(-1, 1), "offset": weights["decoder.2.bias"]}
    nodes = [
        *graph.node[: last + 1],
        helper.make_node("Transpose", graph.node[last].output, ["encoded"], perm=[0, 2, 1]),
        helper.make_node("LSTM", ["encoded", "W", "R", "B"], ["hidden"], hidden_size=128),
        helper.make_node("Relu", ["hidden"], ["rectified"]),
        helper.make_node("MatMul", ["rectified", "head"], ["product"]),
        helper.make_node("Add", ["product", "offset"], ["logit"]),
        helper.make_node("Sigmoid", ["logit"], ["speech"]),
    ]
    tensors = [*graph.initializer, *(numpy_helper.from_array(array, name) for name, array in constants.items())]
    output = helper.make_tensor_value_info("speech", onnx.TensorProto.FLOAT, None)
    sequence = helper.make_graph(nodes, "sequence", graph.input[:1], [output], tensors)
    return helper.make_model(sequence, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)


def silero_pool(streams: int, threads: int = 1, precision: str = "float32") -> tuple[Call, np.ndarray, np.ndarray]:
    """Return the call, its frames and its first output."""
    pool, frames = silero(precision).pool(threads), np.resize(speech_frames("silero-vad"), (streams, 576))
    handles = np.random.default_rng(0).permutation([pool.open() for _ in range(streams)])
    out = pool.step(handles, frames)
    return lambda: pool.step(handles, frames, out), frames, out.copy()


def silero_batch_peers(frames: np.ndarray) -> dict[str, Peer]:
    feeds = {"input": frames, "state": np.zeros((2, len(frames), 128), "f"), "sr": np.array(16000)}
    return {
        name: make(onnx.load(FOLDER / "silero-vad/silero_vad_16k_op15.onnx"), feeds)
        for name, make in ONNX_PEERS.items()
    }


def speed_row(title: str, times: dict[str, float]) -> None:
    best = min(times[name] for name in ONNX_PEERS)
    row(title, *(number(times.get(name)) for name in (*ONNX_PEERS, "default", "ours")), ratio(best / times["ours"]))


def main() -> None:
    default = f"OpenVINO's default ({openvino_default_precision()})"
    header("Whole models, microseconds", "Model", *ONNX_PEERS, default, "rnnstream", "Ratio")
    for name, files in PUBLISHED.items():
        speed_row(f"{name}, one frame", race(one_frame_calls(files)))
    frames, stream = np.resize(speech_frames("silero-vad"), (512, 576)), silero().stream()
    peers = {name: make(silero_as_sequence(), {"input": frames}) for name, make in ONNX_PEERS.items()}
    times = race({**agreeing(peers, stream.process(frames)), "ours": lambda: stream.process(frames)})
    speed_row("Silero VAD, 512 frames in one `process`", times)
    call, frames, y = silero_pool(64)
    times = race({**agreeing(silero_batch_peers(frames), y), "ours": call})
    speed_row("Silero VAD, 64 streams in one `pool.step`", times)
    capacity = {name: 64 * 32_000 / times[name] for name in times}
    print(
        "\nReal-time Silero streams on one core, 64 at a time:",
        ", ".join(f"{k} {v:,.0f}" for k, v in capacity.items()).replace("ours", "rnnstream"),
    )

    title = "Rounded weights: one frame's gain over float32, and the worst error as a share of the largest output"
    header(title, "Model", "int16", "Error", "int8", "Error", "Error of ORT's int8")
    for name, files in PUBLISHED.items():
        calls, errors = one_frame_calls(files, True), [f"{error:.0e}" for error in rounding_errors(files)]
        exact, *gains = race({kind: calls[kind] for kind in ("ours", *ROUNDED)}).values()
        row(name, ratio(exact / gains[0]), errors[0], ratio(exact / gains[1]), *errors[1:])

    header("Loading, milliseconds", "Model", "From ONNX", "From our file", "ORT")
    with tempfile.TemporaryDirectory() as folder:
        for file, arguments in (item for files in PUBLISHED.values() for item in files.items()):
            rs.load(FOLDER / file, **arguments).save(saved := Path(folder, "saved.safetensors"))
            proto = onnx.load(FOLDER / file)
            calls = {
                "onnx": partial(rs.load, FOLDER / file, **arguments),
                "saved": partial(rs.load, saved),
                "ORT": partial(onnxruntime_session, proto),
            }
            row(file, *(number(microseconds / 1e3) for microseconds in race(calls, rounds=3).values()))
