"""Every model in ../shared/models gives its expected output, stepped and in chunks."""

import json
import re

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from onnx_tools import assert_outputs, check_streaming, expected, onnx, ops_of
from scipy.io import wavfile
from zoo import assert_same_bits, normal, shared

import rnnstream as rs

SILERO = {"state": {"state": "stateN"}, "constants": {"sr": 16000}, "shapes": {"input": (1, 576)}}


def check(model, frames, wanted, atol, tmp_path):
    model.save(tmp_path / "saved.safetensors")
    stepped, chunked = model.stream(), rs.load(tmp_path / "saved.safetensors").stream()
    y = np.array([stepped.step(frame) for frame in frames])
    assert_allclose(y.reshape(wanted.shape), wanted, atol=atol, rtol=0)
    assert_same_bits(np.concatenate([chunked.process(part) for part in np.split(frames, [1, 30])]), y)


def test_sileros_state_is_not_taken_for_a_sequence():
    with pytest.raises(ValueError, match="'state' may be state"):
        rs.load(shared("models", "silero-vad", "silero_vad.onnx"), time_axis=1, constants={"sr": 16000})


@pytest.mark.parametrize("name", ["silero_vad.onnx", "silero_vad_16k_op15.onnx"])
@pytest.mark.parametrize("state", [SILERO["state"], None])
def test_silero(name, state, tmp_path):
    model, golden = (
        rs.load(shared("models", "silero-vad", name), **SILERO | {"state": state}),
        np.load(shared("models", "silero-vad", "golden.npz")),
    )
    check(model, golden["input"], golden["output"], 1e-5, tmp_path)
    assert "recur" in ops_of(model)
    assert model.metadata == {"sample_rate": 16000, "state_outputs": SILERO["state"]}
    assert abs(model.with_precision("int16").run(golden["input"]).y.ravel() - golden["output"]).max() < 2e-2


def test_dtln():
    first, second = (rs.load(shared("models", "dtln", f"model_{k}.onnx")) for k in (1, 2))
    assert ops_of(first).count("recur") == ops_of(second).count("recur") == 2
    golden = np.load(shared("models", "dtln", "golden.npz"))
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(golden["noisy"], 512)[::128])
    masked = np.fft.irfft(spectra * first.run(abs(spectra)).y[:, 0, 0])
    enhanced = np.zeros(len(golden["noisy"]) + 512)
    for index, block in enumerate(second.run(masked).y[:, 0, 0]):
        enhanced[128 * index : 128 * index + 512] += block
    assert_allclose(enhanced[: 128 * 370], golden["enhanced"][: 128 * 370], atol=1e-5)
    for k, frames in ((1, abs(spectra)), (2, masked)):
        pairs = {f"input_{2 * k + 1}": f"tf_op_layer_stack_{3 * k - 1}"}
        check_streaming(shared("models", "dtln", f"model_{k}.onnx"), frames[100:130, None, None].astype("f"), pairs)


def test_nsnet2(tmp_path):
    path, golden = (
        shared("models", "nsnet2", "nsnet2-20ms-baseline.onnx"),
        np.load(shared("models", "nsnet2", "golden.npz")),
    )
    model = rs.load(path, time_axis=1)
    check(model, golden["input"][0], golden["output"], 2e-5, tmp_path)
    assert_outputs(model.run(golden["input"]).y, {"y": golden["output"]})
    with pytest.raises(ValueError, match="time_axis=1"):
        rs.load(path, shapes={"input": (1, 1, 161)})


@pytest.mark.parametrize(
    ("name", "axes"),
    [("enc", 2), ("df_dec", {"emb": 1, "c0": 2}), ("erb_dec", {"emb": 1, "e3": 2, "e2": 2, "e1": 2, "e0": 2})],
)
def test_deepfilternet_streams(name, axes):
    path = shared("models", "deepfilternet3", f"{name}.onnx")
    with pytest.raises(ValueError, match=re.escape(f"time_axis={axes})")):
        rs.load(path)
    model = rs.load(path, time_axis=axes)
    frames = {port: normal(23, *shape) for port, shape in model.inputs.items()}
    x = {port: np.moveaxis(array, 0, axes[port] if name != "enc" else 2) for port, array in frames.items()}
    whole, stream = model.run(x).y, model.stream()
    assert_outputs(whole, expected(path, **x), atol=1e-4)
    steps = [stream.step({port: array[t] for port, array in frames.items()}) for t in range(23)]
    for port, y in whole.items() if isinstance(whole, dict) else [(None, whole)]:
        assert_same_bits(
            np.array([step[port] if port else step for step in steps]), np.moveaxis(y, y.shape.index(23), 0)
        )


def test_state_ports_and_a_free_time_axis_stream_in_any_chunks():
    path, x = shared("models", "fireredvad", "fireredvad_stream_vad_with_cache.onnx"), normal(1, 60, 80)
    caches = normal(8, 1, 128, 19, seed=1)
    wanted, stream = (
        expected(path, feat=x, caches_in=caches),
        rs.load(path, time_axis=1).stream(state={"caches_in": caches}),
    )
    y = np.concatenate([stream.process(chunk) for chunk in np.split(x[0], [1, 3, 3, 40])])
    assert_outputs({"probs": y.swapaxes(0, 1), "caches_out": stream.state.caches_in}, wanted, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["ul-unas/ulunas_stream_simple", "fastenhancer/dpt_b.spec", "fastenhancer/fastenhancer_m.spec"]
)
def test_denoisers_with_caches(name):
    path = shared("models", f"{name}.onnx")
    ports = [port.name for port in onnx.load(path).graph.input][1:]
    pairs = {port: port.replace("_in_", "_out_") if "_in_" in port else f"{port}_out" for port in ports}
    check_streaming(path, normal(40, 1, 257, 1, 2), pairs, atol=1e-4)


@pytest.mark.parametrize("name", ["gtcrn.onnx", "gtcrn_simple.onnx"])
def test_gtcrn(name):
    audio = wavfile.read(shared("models", "speech", "austen-0880.wav"))[1][8000:20000] / 32768
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(audio, 512)[::256] * np.hanning(513)[:-1] ** 0.5)
    frames = np.stack([spectra.real, spectra.imag], -1)[:, None, :, None].astype("f")
    pairs = {cache: f"{cache}_out" for cache in ("conv_cache", "tra_cache", "inter_cache")}
    check_streaming(shared("models", "gtcrn", name), frames, pairs, atol=1e-4)


@pytest.mark.parametrize(("name", "error"), [("lstm", 7.22), ("gru", 7.20)])
def test_keras_traffic(name, error):
    pytest.importorskip("h5py")
    train, test = (
        np.loadtxt(shared("models", "keras-traffic", f"{part}.csv"), delimiter=",", skiprows=1, usecols=1)
        for part in ("train", "test")
    )
    windows = np.lib.stride_tricks.sliding_window_view((test - train.min()) / np.ptp(train), 13)
    model = rs.load(shared("models", "keras-traffic", f"{name}.h5"))
    forecasts = model.run(windows[:, :12, None]).y
    assert abs(forecasts[:, 0] - windows[:, 12]).mean() * np.ptp(train) == pytest.approx(error, abs=0.006)
    assert_same_bits(model.stream(carry=True).process(windows[5, :12])[-1], forecasts[5])


@pytest.mark.parametrize("name", ["gru", "gru_1d", "gru_torch", "lstm", "lstm_1d", "lstm_torch"])
def test_rtneural(name, tmp_path):
    path, cell = shared("models", "rtneural", f"{name}.json"), name.split("_")[0]
    if name.endswith("torch"):
        model = rs.Sequential(*(rs.load(path, prefix=prefix) for prefix in (cell, f"{cell}2", "dense")))
    else:
        model = rs.load(path)
    x, y = (np.loadtxt(shared("models", "rtneural", f"{name}_{side}_python.csv")) for side in "xy")
    check(model, x, y, 1e-5, tmp_path)


def test_rtneural_with_a_convolution(tmp_path):
    path, x = shared("models", "rtneural", "full_model.json"), normal(50, 1)
    dense, conv, (w_x, w_h, bias), head = (
        [np.array(w) for w in layer["weights"]] for layer in json.loads(path.read_text())["layers"]
    )
    w_x, w_h, bias = (w[..., np.r_[8:16, :8, 16:24]] for w in (w_x, w_h, bias))
    gru = reference.gru(w_x=w_x, w_h=w_h, bias=bias[0] + bias[1] * (np.arange(24) < 16), candidate_bias=bias[1, 16:])
    layers = reference.sequential(
        reference.dense(*dense, np.tanh), reference.conv1d(*conv, 2, np.tanh), gru, reference.dense(*head)
    )
    check(rs.load(path), x, layers(x, {"1.x": np.zeros((4, 8)), "2.y": np.zeros(8)})[0], 1e-5, tmp_path)


def test_a_model_that_contradicts_itself_is_refused():
    with pytest.raises(
        ValueError, match=r"bad_lstm\.json: Layer 0 says that it maps 1 to 16, but its weights map 1 to 20"
    ):
        rs.load(shared("models", "rtneural", "bad_lstm.json"))


def test_nam(tmp_path):
    path, x = shared("models", "nam", "lstm.nam"), normal(100, 1)
    w, bias, y, c, head, offset = np.split(np.array(json.loads(path.read_text())["weights"]), [48, 60, 63, 66, 69])
    w = w.reshape(12, 4).T
    check(
        rs.load(path),
        x,
        reference.lstm(w_x=w[:1], w_h=w[1:], bias=bias)(x, {"c": c, "y": y})[0] @ head + offset,
        1e-5,
        tmp_path,
    )
    assert rs.load(tmp_path / "saved.safetensors").metadata["sample_rate"] == 48000


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
def test_torch_exports(exporter):
    path = shared("models", "torch-exports", f"lstmcell_{exporter}.onnx")
    assert ops_of(check_streaming(path, normal(9, 1, 16), {"h": "hn", "c": "cn"})) == ["recur", "product"]
    for name, x in (("forecaster", normal(3, 12, 8)), ("tagger", np.arange(36).reshape(3, 12) * 27)):
        path = shared("models", "torch-exports", f"{name}_{exporter}.onnx")
        wanted = np.concatenate([expected(path, x=row[None])["y"] for row in x])
        assert_outputs(rs.load(path, time_axis=1).run(x).y, {"y": wanted})
        assert_outputs(rs.load(path, shapes={"x": x[:1].shape}).run(x).y[:, 0], {"y": wanted})


@pytest.mark.parametrize("name", ["gru", "masking", "static", "s2s"])
def test_keras_exports(name):
    path = shared("models", "keras-exports", f"{name}.onnx")
    model = rs.load(path, time_axis=1)
    feeds = {port: normal(3, 12, 4, seed=k).astype("f") for k, port in enumerate(model.inputs)}
    next(iter(feeds.values()))[1, 4:7] = 0
    feeds |= {port: normal(3, 3).astype("f") for port in model.given}
    assert_outputs(model.run(feeds).y, expected(path, **feeds))
    assert "recur" in ops_of(model) or name == "masking"


def test_fastenhancer_from_samples_to_samples():
    runtime, path = pytest.importorskip("onnxruntime"), shared("models", "fastenhancer", "fastenhancer_t.onnx")
    stream = rs.load(path, state={f"cache_in_{k}": f"cache_out_{k}" for k in range(4)}).stream()
    session, caches = runtime.InferenceSession(path), dict(stream.state)
    for block in np.random.default_rng(0).standard_normal((20, 1, 256), "f") / 10:
        wanted, *following = session.run(None, {"wav_in": block, **caches})
        caches = {f"cache_in_{k}": cache for k, cache in enumerate(following)}
        np.testing.assert_allclose(stream.step(block), wanted, atol=1e-5)
