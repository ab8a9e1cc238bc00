"""The examples run, and so does every block of Python in the README and the manual."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import normal, shared

import rnnstream as rs
from rnnstream.cli.main import main

soundfile = pytest.importorskip("soundfile")
pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[1]


def example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], text=True)


def test_the_forecaster_beats_repeating_the_last_sample():
    naive, learnt = (float(line.split()[-1]) for line in example("forecast.py").splitlines()[-2:])
    assert learnt < naive / 4


def test_an_imported_model_adapts(tmp_path):
    lines = example("adapt.py", shared("models", "nam", "lstm.nam"), tmp_path / "new.safetensors").splitlines()
    before, after = (float(line.split()[-1]) for line in lines)
    assert after < before / 2


def test_voice_detection():
    pytest.importorskip("onnx")
    out = example(
        "voice_detection.py",
        shared("models", "silero-vad", "silero_vad.onnx"),
        shared("models", "speech", "austen-0880.wav"),
    )
    speaking = np.load(shared("models", "silero-vad", "golden.npz"))["output"] > 0.5
    assert out.startswith(f"{speaking.argmax() * 0.032:.2f} s to ")


def denoised(tmp_path, model, *flags):
    """A recording of speech with noise, the speech as DTLN's maker's code finds it, and ours."""
    golden = np.load(shared("models", "dtln", "golden.npz"))
    soundfile.write(tmp_path / "noisy.wav", golden["noisy"], 16000, "FLOAT")
    assert main(["run", str(model), str(tmp_path / "noisy.wav"), "-o", str(tmp_path / "clean.wav"), *flags]) == 0
    clean = soundfile.read(tmp_path / "clean.wav")[0]
    assert len(clean) == len(golden["noisy"])
    return (x[8000:47000] for x in (golden["noisy"], golden["enhanced"], clean))


@pytest.fixture
def dtln(tmp_path):
    pytest.importorskip("onnx")
    example("denoise.py", *(shared("models", "dtln", f"model_{k}.onnx") for k in (1, 2)), tmp_path / "dtln.safetensors")
    return tmp_path / "dtln.safetensors"


def test_denoising(tmp_path, dtln):
    # The recording began three hops later, so the two states differ a little.
    noisy, recorded, clean = denoised(tmp_path, dtln)
    assert np.std(clean - recorded) < np.std(noisy - recorded) / 4


def test_other_denoisers_find_the_same_speech_at_the_same_time(tmp_path):
    pytest.importorskip("onnx")
    example("gtcrn.py", shared("models", "gtcrn", "gtcrn_simple.onnx"), gtcrn := tmp_path / "gtcrn.safetensors")
    pairs = [f"--pair=cache_in_{k}=cache_out_{k}" for k in range(4)]
    for arguments in [gtcrn], [shared("models", "fastenhancer", "fastenhancer_t.onnx"), "--delay", "256", *pairs]:
        noisy, recorded, clean = denoised(tmp_path, *arguments)
        assert np.std(clean - recorded) < np.std(noisy - recorded) * 0.8


def test_denoising_in_c(tmp_path, dtln):
    folder = Path(rs.get_library()).parent
    paths = os.environ | {"PKG_CONFIG_PATH": f"{folder / 'pkgconfig'}:{os.environ.get('PKG_CONFIG_PATH', '')}"}
    flags = subprocess.run(
        "pkg-config --cflags --libs rnnstream sndfile soxr", shell=True, env=paths, capture_output=True
    )
    if flags.returncode:
        pytest.skip("needs pkg-config, and the headers of libsndfile and libsoxr")
    words = flags.stdout.decode().split()
    words += [f"-Wl,-rpath,{word[2:]}" for word in words if word.startswith("-L")]
    subprocess.run(
        ["cc", "-Wall", "-Werror", ROOT / "examples/denoise.c", "-o", tmp_path / "denoise", *words], check=True
    )
    speech = soundfile.read(shared("models", "speech", "austen-0880.wav"))[0]
    soundfile.write(noisy := tmp_path / "noisy.wav", np.stack([speech, speech[::-1]], 1), 22050, "FLOAT")
    subprocess.run([tmp_path / "denoise", dtln, noisy, tmp_path / "c.wav"], check=True)
    main(["run", str(dtln), str(noisy), "-o", str(tmp_path / "python.wav")])
    assert_allclose(*(soundfile.read(tmp_path / name)[0] for name in ("c.wav", "python.wav")), atol=2e-3)


def test_the_mel_front_end_finds_a_rising_tone(tmp_path):
    example("mel.py", mel := tmp_path / "mel.safetensors")
    soundfile.write(tmp_path / "in.wav", np.sin(np.arange(48000) ** 2 / 2e5), 48000, "FLOAT")
    main(["run", str(mel), str(tmp_path / "in.wav"), "-o", str(tmp_path / "out.npy")])
    bands = np.load(tmp_path / "out.npy").argmax(1)
    assert len(bands) == 100 and (np.diff(bands[5:-2]) >= 0).all() and bands[-3] > 50


def test_an_amp_in_c(tmp_path):
    path, x = shared("models", "nam", "lstm.nam"), normal(1000) / 4
    soundfile.write(tmp_path / "in.wav", x, 48000, "FLOAT")
    example("amp.py", path, tmp_path / "in.wav", tmp_path / "out.wav")
    assert_allclose(soundfile.read(tmp_path / "out.wav")[0], rs.load(path).run(x).y[:, 0], atol=1e-6)


def python_in(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page", [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if python_in(p)], ids=lambda p: p.name
)
def test_the_manual(page, tmp_path):
    for module in re.findall(r"^import (torch|pandas)", python_in(page), re.M):
        pytest.importorskip(module)
    for name in set(re.findall(r'"([\w.-]+\.(?:onnx|h5|json|nam))"', python_in(page))):
        shutil.copy(next(shared("models").glob(f"*/{name}")), tmp_path)
    result = subprocess.run([sys.executable, "-c", python_in(page)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
