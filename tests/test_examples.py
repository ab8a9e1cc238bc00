"""The examples run, and so does every block of Python in the README and the manual."""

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


def test_denoising(tmp_path):
    pytest.importorskip("onnx")
    golden = np.load(shared("models", "dtln", "golden.npz"))
    soundfile.write(tmp_path / "noisy.wav", golden["noisy"], 16000, "FLOAT")
    example(
        "denoise.py",
        *(shared("models", "dtln", f"model_{k}.onnx") for k in (1, 2)),
        tmp_path / "noisy.wav",
        tmp_path / "clean.wav",
    )
    # The recording began three hops later, so the two states differ a little.
    clean, recorded = soundfile.read(tmp_path / "clean.wav")[0][8000:47000], golden["enhanced"][8000:47000]
    assert np.std(clean - recorded) < np.std(golden["noisy"][8000:47000] - recorded) / 4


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
    if "torch" in python_in(page):
        pytest.importorskip("torch")
    for name in set(re.findall(r'"([\w.-]+\.(?:onnx|h5|json|nam))"', python_in(page))):
        shutil.copy(next(shared("models").glob(f"*/{name}")), tmp_path)
    result = subprocess.run([sys.executable, "-c", python_in(page)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
