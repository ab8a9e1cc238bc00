"""Whole published models. They are read from the folder that RNNSTREAM_MODELS names, by default ../shared/models."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rnnstream as rs
from benchmarks.peers import ONNX_PEERS, Peer, agreeing, onnxruntime_session, quantised
from benchmarks.timing import Call, header, number, race, ratio, row

FOLDER = Path(os.environ.get("RNNSTREAM_MODELS", Path(__file__).parents[2] / "shared" / "models"))
SILERO = {"constants": {"sr": 16000}, "shapes": {"input": (1, 576)}}


class Published(NamedTuple):
    name: str
    files: dict[str, dict]  # with the arguments of load
    goal: float


PUBLISHED = [
    Published("Silero VAD", {"silero-vad/silero_vad_16k_op15.onnx": SILERO}, 3),
    Published("DTLN, both stages", {"dtln/model_1.onnx": {}, "dtln/model_2.onnx": {}}, 2.5),
    Published("NSNet2", {"nsnet2/nsnet2-20ms-baseline.onnx": {"time_axis": 1}}, 1.6),
    Published("GTCRN", {"gtcrn/gtcrn_simple.onnx": {}}, 3),
]


def silero(precision: str = "float32") -> rs.Model:
    return rs.load(FOLDER / "silero-vad/silero_vad.onnx", **SILERO, dtype=precision)


def speech_frames(file: str) -> np.ndarray:
    """Real input for each model, as (steps, *frame)."""
    if file.startswith(("silero", "nsnet2")):
        return np.load(FOLDER / file.split("/")[0] / "golden.npz")["input"].reshape(
            -1, 1, 576 if "silero" in file else 161
        )
    blocks = np.lib.stride_tricks.sliding_window_view(np.load(FOLDER / "dtln/golden.npz")["noisy"], 512)[::128]
    if file.startswith("dtln"):
        return (abs(np.fft.rfft(blocks)) if "model_1" in file else blocks)[:, None, None].astype("f")
    spectra = np.fft.rfft(blocks[::2] * np.hanning(513)[:-1] ** 0.5)
    return np.stack([spectra.real, spectra.imag], -1)[:, None, :, None].astype("f")


def feeds_for(model: rs.Model, arguments: dict, frame: np.ndarray) -> dict[str, np.ndarray]:
    if "time_axis" in arguments:
        # The file has no state ports, so the peers do one step's work and forget it.
        return {"input": frame[None]}
    constants = {name: np.array(value) for name, value in arguments.get("constants", {}).items()}
    return {next(iter(model.inputs)): frame, **model.initial_state, **constants}


def stepper(model: rs.Model, frame: np.ndarray) -> tuple[Call, np.ndarray]:
    step = model.stream().step
    out = step(frame)
    return lambda: step(frame, out), out.copy()


def in_turn(calls: list[Call]) -> Call:
    return calls[0] if len(calls) == 1 else lambda: (calls[0](), calls[1]())


def one_frame_calls(published: Published) -> dict[str, Call]:
    stages = []
    for file, arguments in published.files.items():
        model, frame, proto = rs.load(FOLDER / file, **arguments), speech_frames(file)[40], onnx.load(FOLDER / file)
        (call, y), feeds = stepper(model, frame), feeds_for(model, arguments, frame)
        peers = agreeing({name: make(proto, feeds) for name, make in ONNX_PEERS.items()}, y)
        rounded = {
            "int16": stepper(model.with_precision("int16"), frame)[0],
            "int8": ONNX_PEERS["ORT"](quantised(proto), feeds).call,
        }
        stages.append({"ours": call, **peers, **rounded})
    return {name: in_turn([stage[name] for stage in stages]) for name in stages[0]}


def rounding_errors(published: Published) -> tuple[float, float]:
    """The worst error of our int16 and of ONNX Runtime's int8 over real speech, on the first stage."""
    file, arguments = next(iter(published.files.items()))
    model, frames = rs.load(FOLDER / file, **arguments), speech_frames(file)
    exact, session = model.stream().process(frames), onnxruntime_session(quantised(onnx.load(FOLDER / file)))
    if "time_axis" in arguments:
        theirs = session.run(None, {"input": frames.swapaxes(0, 1)})[0]
    else:
        theirs, state, names = [], {}, [port.name for port in session.get_outputs()]
        for frame in frames:
            results = dict(zip(names, session.run(None, feeds_for(model, arguments, frame) | state), strict=True))
            state = {source: results[target] for source, target in model.metadata["state_outputs"].items()}
            theirs.append(results[names[0]])
    ours = model.with_precision("int16").stream().process(frames)
    return abs(ours - exact).max(), abs(np.reshape(theirs, exact.shape) - exact).max()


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


def speed_row(title: str, times: dict[str, float], goal: float) -> None:
    best = min(times[name] for name in ONNX_PEERS)
    row(title, *(number(times[name]) for name in (*ONNX_PEERS, "ours")), ratio(best / times["ours"], goal))


def main() -> None:
    header("Whole models, microseconds", "Model", *ONNX_PEERS, "rnnstream", "Ratio (goal)")
    frame_times = {published.name: race(one_frame_calls(published)) for published in PUBLISHED}
    for published in PUBLISHED:
        speed_row(f"{published.name}, one frame", frame_times[published.name], published.goal)
    frames, stream = np.resize(speech_frames("silero-vad"), (512, 576)), silero().stream()
    peers = {name: make(silero_as_sequence(), {"input": frames}) for name, make in ONNX_PEERS.items()}
    times = race({**agreeing(peers, stream.process(frames)), "ours": lambda: stream.process(frames)})
    speed_row("Silero VAD, 512 frames in one `process`", times, 1.5)
    call, frames, y = silero_pool(64)
    times = race({**agreeing(silero_batch_peers(frames), y), "ours": call})
    speed_row("Silero VAD, 64 streams in one `pool.step`", times, 1.2)
    capacity = {name: 64 * 32_000 / times[name] for name in times}
    print(
        "\nReal-time Silero streams on one core, 64 at a time:",
        ", ".join(f"{k} {v:,.0f}" for k, v in capacity.items()).replace("ours", "rnnstream"),
    )

    header(
        "Rounded weights: microseconds for one frame, and worst error on real speech",
        "Model",
        "float32",
        "int16",
        "Error",
        "ORT int8",
        "Error",
    )
    for published in PUBLISHED:
        times, (ours, theirs) = frame_times[published.name], rounding_errors(published)
        row(
            published.name,
            number(times["ours"]),
            number(times["int16"]),
            f"{ours:.0e}",
            number(times["int8"]),
            f"{theirs:.0e}",
        )

    header("Loading, milliseconds", "Model", "From ONNX", "From our file", "ORT")
    with tempfile.TemporaryDirectory() as folder:
        for file, arguments in [
            ("silero-vad/silero_vad.onnx", SILERO),
            *(item for p in PUBLISHED[1:] for item in p.files.items()),
        ]:
            rs.load(FOLDER / file, **arguments).save(saved := Path(folder, "saved.safetensors"))
            proto = onnx.load(FOLDER / file)
            calls = {
                "onnx": partial(rs.load, FOLDER / file, **arguments),
                "saved": partial(rs.load, saved),
                "ORT": partial(onnxruntime_session, proto),
            }
            row(file, *(number(microseconds / 1e3) for microseconds in race(calls, rounds=3).values()))
