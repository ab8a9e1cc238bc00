"""Runs a mono WAV file through an amp model from a C thread. It compiles amp.c, so it needs a C compiler.

python examples/amp.py model.nam guitar.wav amplified.wav
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile

import rnnstream as rs

if len(sys.argv) != 4:
    sys.exit(__doc__)
model = rs.load(sys.argv[1])
samples, rate = soundfile.read(sys.argv[2], dtype="float32")
if samples.ndim != 1 or rate != model.metadata.get("sample_rate", rate):
    sys.exit(f"The model needs mono at {model.metadata.get('sample_rate', rate)} Hz.")

with tempfile.TemporaryDirectory() as folder:
    source, library = Path(__file__).with_suffix(".c"), f"{folder}/amp.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-pthread", "-I", rs.get_include(), source, "-o", library], check=True
    )
    play = ctypes.CDLL(library).play
play.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

entry = model.stream().c_entry()  # it must outlive every call from C
if status := play(entry.address, samples.ctypes.data, len(samples)):
    sys.exit(f"The audio thread stopped with status {status}.")
soundfile.write(sys.argv[3], samples, rate, "FLOAT")
