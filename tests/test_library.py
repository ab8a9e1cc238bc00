"""The C library, which needs no Python."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int
from pathlib import Path

import c_library as c
import numpy as np
import pytest
from c_library import Loaded, call
from test_files import FIXTURES
from zoo import EVERY, assert_same_bits, build, normal

import rnnstream as rs
from rnnstream.common import container

W = normal(6, 6)


def with_a_knob():
    def amp(x, h, gain):
        h = np.tanh(x @ W * gain + h) / 2
        return h[np.argmax(x)] + h.reshape(2, 3) @ h.reshape(3, 2), {"h": h}

    return rs.from_function(amp, (6,), state={"h": np.ones(6)}, given={"gain": (1,)})


def denoiser():
    def denoise(x, cell=rs.GRU.random(81, 81)):  # noqa: B008
        spectrum = np.fft.rfft(rs.SlidingWindow(160, hop=64)(x))
        return rs.OverlapAdd(160, hop=64)(np.fft.irfft(spectrum * cell(abs(spectrum))))

    return rs.from_function(denoise, (64,)).with_metadata({"sample_rate": 8000})


MODELS = {
    name: lambda name=name: build(name, 5, 19).model for name in EVERY if not build(name, 5, 19).model.why_not_stream()
}
MODELS |= {
    "int16": lambda: rs.LSTM.random(64, 100, dtype="int16"),
    "int8": lambda: rs.LSTM.random(67, 101, dtype="int8"),
    "denoiser": denoiser,
    "converted": lambda: rs.load(FIXTURES / "v1-graph.safetensors"),
    "version 2": lambda: rs.load(FIXTURES / "v2-strided.safetensors"),
}


def saved(model, folder):
    model.save(folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("name", MODELS)
def test_it_gives_pythons_bits(name, rows, tmp_path):
    if name.startswith("int") and os.environ.get("RNNSTREAM_KERNELS") == "blas":
        name = "denoiser"  # BLAS rounds nothing
    model = MODELS[name]()
    loaded, (shape,) = Loaded(saved(model, tmp_path)), model.inputs.values()
    assert (loaded.message, loaded.hop, loaded.latency) == ("Done.", model.hop, model.latency)
    x, stream = normal(40, rows, model.hop, *shape), loaded.open(rows)
    wanted = model.stream(rows, delayed=True).process(x.swapaxes(1, 2).reshape(-1, rows, *shape))
    wanted = wanted.reshape(40, -1, rows, wanted[0, 0].size).swapaxes(1, 2).reshape(40, rows, -1)
    for _ in range(2):
        assert_same_bits(np.concatenate([loaded.process(stream, part) for part in np.split(x, [1, 2, 11])]), wanted)
        assert call("reset", stream) == c.OK


def test_a_file_of_format_version_2_opens_as_it_is():
    x, y = np.load(FIXTURES / "v2-strided.npz").values()
    loaded = Loaded(FIXTURES / "v2-strided.safetensors")
    np.testing.assert_allclose(
        loaded.process(loaded.open(), x.reshape(-1, loaded.input_size)).ravel(), y.ravel(), atol=1e-5
    )
    np.testing.assert_allclose(MODELS["version 2"]().stream(delayed=True).process(x), y, atol=1e-5)


def test_knobs_ports_and_state(tmp_path):
    model, x, gains = with_a_knob(), normal(9, 2, 6), np.array([0.5, 2], "f")
    loaded = Loaded(saved(model, tmp_path).read_bytes())
    assert [call("port", loaded.model, c_int(side), k, None) for side in range(3) for k in (0, 1)] == [
        b"x",
        None,
        b"y",
        None,
        b"gain",
        None,
    ]
    stream, other, state = loaded.open(2), loaded.open(), np.empty(loaded.state_size, "f")
    loaded.process(stream, x, c.NEEDS_GIVEN)
    assert (call("give", stream, gains, 1), call("give", stream, gains, 2)) == (c.BAD_ARGUMENT, c.OK)
    wanted = model.stream(2, given={"gain": gains[:, None]}).process(x).reshape(9, 2, 4)
    loaded.process(stream, x)
    call("reset", stream)
    assert_same_bits(loaded.process(stream, x[:4]), wanted[:4])
    assert call("get_state", stream, 2, state, len(state)) == c.BAD_ARGUMENT
    assert call("get_state", stream, 1, state, len(state)) == call("set_state", other, 0, state, len(state)) == c.OK
    assert_same_bits(loaded.process(other, x[4:, 1]), wanted[4:, 1:])


def test_threads_share_a_model(tmp_path):
    model, xs = denoiser(), normal(6, 300, 64)
    loaded = Loaded(saved(model, tmp_path))
    assert (loaded.delay, loaded.sample_rate) == (96, 8000)
    with ThreadPoolExecutor(6) as pool:
        for x, y in zip(xs, pool.map(loaded.process, [loaded.open() for _ in xs], xs), strict=True):
            assert_same_bits(y[:, 0], model.run(x).y)


def test_each_refusal_says_what_to_do(tmp_path):
    cell = rs.GRU.random(2, 3)
    data = saved(cell, tmp_path).read_bytes()
    assert "rnnstream convert" in Loaded(FIXTURES / "v1-layers.safetensors").message
    assert Loaded(FIXTURES / "small.onnx").status == c.NEEDS_CONVERT
    assert Loaded(tmp_path / "absent").status == Loaded(tmp_path).status == c.NO_FILE
    assert Loaded(data[:-1] + bytes([data[-1] ^ 1])).status == c.DAMAGED
    assert {Loaded(data[:end]).status for end in range(0, len(data), 7)} == {c.DAMAGED}
    assert Loaded(saved(rs.Reverse(cell), tmp_path)).status == c.CANNOT_STREAM
    assert Loaded(saved(cell.with_precision("float64"), tmp_path)).status == c.FLOAT64
    loaded = Loaded(saved(rs.Embedding.random(3, 2), tmp_path))
    loaded.process(loaded.open(), [[3]], c.BAD_INDEX)
    assert call("process", None, None, None, 0) == call("open", None, None) == c.BAD_ARGUMENT


ROUNDS = 100_000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 1500
ODD_NUMBERS = [-2, -1, 0, 1, 2, 3, 4, 5, 8, 16, 17, 64, 255, 4096, 2**24, 2**28, 2**31 - 1, 2**40, 0.5, np.nan, np.inf]


@pytest.mark.parametrize("name", ["stack", "int16", "int8", "denoiser", "converted", "version 2", "knob"])
def test_a_hostile_plan_is_refused_or_runs_within_bounds(name, tmp_path):
    """The checksum is mended, so that the checks behind it are reached. scripts/test-sanitized watches the memory."""
    original, rng = saved(MODELS.get(name, with_a_knob)(), tmp_path).read_bytes(), np.random.default_rng(0)
    (starts, body), arrays = container.layout(original), container.read_safetensors(original)[1]
    first, opened = len(original) - len(body), 0
    targets = [key for key in arrays if arrays[key].dtype == np.int32][:8] + ["#plan"] * 24
    for _ in range(ROUNDS):
        data = bytearray(original)
        for key in rng.choice(targets, rng.integers(1, 4)):
            numbers = np.frombuffer(data, arrays[key].dtype, arrays[key].size, first + starts[key])
            at, odd = rng.integers(len(numbers)), ODD_NUMBERS[rng.integers(len(ODD_NUMBERS) - 4 * (key != "#plan"))]
            numbers[at] = [odd, rng.choice(numbers), numbers[at] + 1, rng.integers(20), numbers[at] - 1][
                rng.integers(5)
            ]
        at = first + starts["#plan"]
        np.frombuffer(data, float, 1, at)[0] = zlib.crc32(data[at + 8 :], zlib.crc32(data[first:at]))
        if rng.random() < 0.05:
            data[rng.integers(first)] = rng.integers(256)
        loaded = Loaded(bytes(data))
        if (
            loaded.status == c.OK
            and max(loaded.state_size, loaded.given_size, loaded.input_size, loaded.output_size) < 10**5
        ):
            rows, opened = int(rng.choice([1, 3])), opened + 1
            stream, sizes = loaded.open(rows), (loaded.input_size, loaded.output_size)
            assert call("give", stream, np.ones(rows * loaded.given_size + 1, "f"), rows * loaded.given_size) == c.OK
            for steps in 1, 5:
                buffers = [np.ones(steps * rows * size or 1, "f") for size in sizes]
                assert call("process", stream, *buffers, steps) in (c.OK, c.BAD_INDEX)
    assert ROUNDS / 50 < opened < ROUNDS


@pytest.mark.once
@pytest.mark.preloads
@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_it_is_small_and_needs_only_libc_and_libm(tmp_path):
    path = Path(rs.get_library())
    needed = re.findall(r"NEEDED.*\[(lib\w+)", subprocess.check_output(["readelf", "-d", path], text=True))
    assert set(needed) <= {"libc", "libm"} and path.stat().st_size < 3e6
    (tmp_path / "main.c").write_text(
        "#include <rnnstream.h>\nint main(int n, char **v) { rnnstream_model *m; return rnnstream_load(v[1], &m); }"
    )
    command = [shutil.which("cc"), "-I", rs.get_include(), "main.c", path.with_suffix(".a"), "-lm", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main", saved(denoiser(), tmp_path)]).returncode == c.OK
