import io
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_files import FIXTURES
from test_onnx_streaming import sequence_model
from test_real_time import peak_bytes
from zoo import build, normal, shared

import rnnstream as rs

soundfile = pytest.importorskip("soundfile")
pytestmark = pytest.mark.once
MODEL = build("stack", 2, 5).model
X = normal(30, 2).round(3)


def table(text):
    return np.loadtxt(io.StringIO(text), np.float32, delimiter=",", ndmin=2)


def test_the_demo_finds_its_faults(cli):
    out = cli("demo")
    assert "Found 3 of 3 injected faults, with 0 false alarms" in out
    assert "microseconds per step" in out


def test_convert_saves_a_window_model_for_one_length(cli):
    b, y = sequence_model("plain")
    path, x = b.save(Path(), y=b.Einsum(y, y, equation="bik,bjk->bij")), normal(1, 12, 3)
    assert "Use --steps" in cli("convert", path, "out", "--time-axis", 1, fails=True)
    assert "cannot apply" in cli("convert", "m", "out", "--steps", 12, fails=True)
    cli("convert", path, "out", "--time-axis", 1, "--steps", 12)
    assert_array_equal(rs.load("out").stream().step(x), rs.load(path, time_axis=1).run(x).y)


def test_inspect_and_convert(cli):
    assert "Wrote out" in cli("convert", FIXTURES / "small.onnx", "out", "--precision", "int16")
    out = cli("inspect", "out")
    for text in (
        "x (1, 3, 1)",
        "cache (1, 3, 2)",
        "1 LSTM(8 -> 3)",
        "2 GRU(4 -> 2) within the frame",
        "int16",
        "streams:   yes",
    ):
        assert text in out
    build("reverse", 2, 3).model.save("ahead")
    assert "no: Conv1d '0' reads its input backwards" in cli("inspect", "ahead")
    assert "is the source" in cli("convert", "m", "m", fails=True)


def test_every_input_format_gives_every_output_format(cli, tmp_path):
    np.save("x.npy", X)
    np.savetxt("x.csv", X, delimiter=",")
    soundfile.write("x.WAV", X, 8000, "FLOAT")
    expected = MODEL.run(X).y
    for source in ("x.npy", "x.csv", "x.WAV"):
        assert_array_equal(table(cli("run", "m", source)), expected)
        for name, read in (
            ("y.npy", np.load),
            ("y.csv", lambda n: table((tmp_path / n).read_text())),
            ("y.wav", lambda n: soundfile.read(n)[0]),
        ):
            cli("run", "m", source, "-o", name)
            assert_array_equal(read(name), expected)
    pytest.importorskip("matplotlib")
    cli("run", "m", "x.npy", "--plot", "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


ROWS = [f"{a!s},{b!s}" for a, b in X]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("\ufeffLeft,Right\r\n" + "\r\n".join(ROWS), []),
        ("Sensor log 2024\n\nleft;right;\n" + ";\n\n".join(ROWS).replace(",", ";") + ";\n;;\n", []),
        ("\n  \n".join(ROWS).replace(",", "\t"), []),
        ("\n".join(ROWS).replace(",", "   "), []),
        ("\n".join(ROWS).replace(",", ";").replace(".", ","), ["--decimal-comma"]),
        ("Time,Left,Right\n" + "\n".join(f'"1 May, noon",{row}' for row in ROWS), ["--columns", "left,3"]),
    ],
)
def test_csv_as_people_save_it(cli, tmp_path, text, flags):
    (tmp_path / "x.csv").write_bytes(text.encode())
    assert_array_equal(table(cli("run", "m", "x.csv", *flags)), MODEL.run(X).y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,x\n", "line 2: column 2 holds 'x'"),
        ("1,oops\n3,4\n", "line 1: column 2 holds 'oops'"),
        ("1,2\n3,\n4,5\n", "line 2: column 2 is missing"),
        ("1,2\n3\n4,5\n", "line 2: it has 1 values"),
        ("1,2\n3,4,5\n", "line 2: it has 3 values"),
        ("1,5;2\n3;4\n", "--decimal-comma"),
        ("1,2,3\n", "has 3 channels or columns, but the model takes 2"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_bad_csv_is_named_and_the_old_output_survives(cli, tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    (tmp_path / "y.csv").write_text("old")
    assert message in cli("run", "m", "x.csv", "-o", "y.csv", "--state", "s", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "x.csv", "y.csv"]
    assert (tmp_path / "y.csv").read_text() == "old"


def test_wrong_audio_and_clashing_files_are_errors(cli):
    soundfile.write("fast.wav", X, 16000)
    soundfile.write("mono.wav", X[:, 0], 8000)
    assert "must have the model's 8000 Hz" in cli("run", "m", "fast.wav", "--state", "s", fails=True)
    assert "has 1 channels or columns, but the model takes 2" in cli("run", "m", "mono.wav", fails=True)
    assert "different files" in cli("run", "m", "mono.wav", "-o", "./mono.wav", fails=True)
    assert "no such file" in cli("inspect", "missing.onnx", fails=True)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_audio_keeps_its_length_rate_and_timing(cli, rate):
    def louder(block, gain):
        return rs.OverlapAdd(96, hop=32)(rs.SlidingWindow(96, hop=32)(block) * gain / 3)

    rs.from_function(louder, (32,), given={"gain": (1,)}).with_metadata({"sample_rate": 8000}).save("louder")
    x = np.sin(np.arange(70_001)[:, None] / rate * [900, 2000, 5000]) * np.hanning(70_001)[:, None] / 4
    soundfile.write("x.wav", x, rate, "FLOAT")
    cli("run", "louder", "x.wav", "-o", "y.wav", "--given", "gain=2")
    y, written_rate = soundfile.read("y.wav")
    assert (written_rate, y.shape) == (rate, x.shape)
    assert_allclose(y, 2 * x, atol=1e-4)


def test_a_state_file_resumes_in_the_middle_of_a_frame(cli):
    rs.GRU.random(6, 2).save("framed")
    samples, outputs = normal(50), []
    for part in (samples[:19], samples[19:]):
        np.save("x.npy", part)
        outputs.append(table(cli("run", "framed", "x.npy", "--hop", 4, "--state", "s")))
    assert_array_equal(np.concatenate(outputs), rs.load("framed").run(rs.Framer(6, 4).push(samples)).y)
    assert "other weights" in cli("run", "m", "x.npy", "--state", "s", fails=True)
    for other in (["--hop", 5], ["--hop", 6], []):
        assert "another --hop" in cli("run", "framed", "x.npy", *other, "--state", "s", fails=True)


@pytest.mark.parametrize("name", ["bidirectional_stack", "last"])
def test_a_model_that_cannot_stream_takes_the_file_as_one_sequence(cli, name):
    build(name, 2, 3).model.with_layout("NTS").save("whole")
    np.save("x.npy", X)
    assert_array_equal(table(cli("run", "whole", "x.npy")), np.atleast_2d(rs.load("whole").run(X).y))


def test_memory_does_not_grow_with_the_file(cli):
    np.save("x.npy", normal(2_000_000, 2))
    assert peak_bytes(lambda: cli("run", "m", "x.npy", "-o", "y.npy"))[0] < 3e6
    assert np.load("y.npy").shape == (2_000_000, 2)


def test_a_long_file_shows_progress_on_a_terminal(cli, monkeypatch):
    np.save("x.npy", normal(100_000, 2))
    terminal, clock = io.StringIO(), iter(range(0, 1000, 2))
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    cli("run", "m", "x.npy", "-o", "y.npy")
    assert "33%" in terminal.getvalue()


def test_a_pipe_answers_each_frame_as_it_arrives(cli):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "rnnstream", "run", "m", "-"], bufsize=0, **pipes) as process:
        for frame, expected in zip(X[:3], MODEL.run(X).y, strict=False):
            process.stdin.write(frame.tobytes()[:5])
            process.stdin.write(frame.tobytes()[5:])
            assert_array_equal(np.frombuffer(process.stdout.read(8), np.float32), expected)
        assert b"3 bytes" in process.communicate(b"odd")[1]
    assert process.returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_on_a_pipe_saves_the_state_of_the_last_answer(cli, tmp_path, number):
    command = [sys.executable, "-m", "rnnstream", "run", "m", "-", "--state", "s"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(X.tobytes() + b"odd")
        process.stdin.flush()
        assert len(process.stdout.read(X.nbytes)) == X.nbytes
        process.send_signal(number)
        assert process.wait(20) == 128 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "s"]
    assert rs.State.from_bytes((tmp_path / "s").read_bytes()) == MODEL.run(X).state


def test_a_damaged_wav_gives_what_it_has_or_an_error(cli, tmp_path):
    soundfile.write("x.wav", X / 8, 8000, "PCM_16")
    data, samples = (tmp_path / "x.wav").read_bytes(), soundfile.read("x.wav", dtype="int16")[0]
    np.save("x.npy", samples)
    assert cli("run", "m", "x.npy") == cli("run", "m", "x.wav")
    np.save("x.npy", samples.astype(np.int32))
    assert "must hold int16" in cli("run", "m", "x.npy", fails=True)
    (tmp_path / "x.wav").write_bytes(data[:40] + bytes(4) + data[44:])
    assert "says that it has no samples" in cli("run", "m", "x.wav", fails=True)
    (tmp_path / "x.wav").write_bytes(data[:-40])
    done = subprocess.run([sys.executable, "-m", "rnnstream", "run", "m", "x.wav"], capture_output=True, text=True)
    assert "cut short, at 80 of 120 bytes" in done.stderr
    assert_array_equal(table(done.stdout), MODEL.run(samples[:20] / 32768).y)


def test_silero_from_the_command_line(cli):
    pytest.importorskip("onnxruntime")
    path, flags = (
        shared("models", "silero-vad", "silero_vad.onnx"),
        ["--constant", "sr=16000", "--shape", "input=1,576"],
    )
    assert "leaves a shape open: 'input'" in cli("inspect", path, fails=True)
    assert "compares 'sr' with 16000" in cli("inspect", path, *flags[2:], fails=True)
    speech = table(cli("run", path, shared("models", "speech", "austen-0880.wav"), "--hop", 512, *flags))
    assert_allclose(speech[:93, 0], np.load(path.with_name("golden.npz"))["output"], atol=1e-5)


@pytest.mark.parametrize(("file", "flags"), [("lstmcell_legacy", []), ("tagger_dynamo", ["--time-axis", 1])])
def test_bench_compares_with_onnx_runtime(cli, file, flags):
    pytest.importorskip("onnxruntime")
    out = cli("bench", shared("models", "torch-exports", f"{file}.onnx"), "--seconds", 0.01, *flags)
    assert "times as fast" in out
    assert float(out.split("at most ")[1].split()[0]) < 1e-5
    assert "p99.9" in cli("bench", "m", "--seconds", 0.01)
