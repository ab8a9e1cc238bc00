"""Prints the stretches of speech in a 16 kHz mono WAV file, with Silero VAD.

    python examples/voice_detection.py silero_vad.onnx speech.wav

Its maker publishes the model at https://github.com/snakers4/silero-vad, in src/silero_vad/data.
"""

import sys

import soundfile

import rnnstream as rs

RATE, HOP, PACKET = 16000, 512, 320  # a packet is 20 ms, as a network might deliver it

if len(sys.argv) != 3:
    sys.exit(__doc__)
model = rs.load(sys.argv[1], state={"state": "stateN"}, constants={"sr": RATE}, shapes={"input": (1, 576)})
audio = soundfile.SoundFile(sys.argv[2])
if (audio.samplerate, audio.channels) != (RATE, 1):
    sys.exit(f"Silero needs {RATE} Hz mono, got {audio.samplerate} Hz and {audio.channels} channels.")

stream, framer = model.stream(), rs.Framer(576, HOP)
seconds, start = 0.0, None
for packet in audio.blocks(PACKET, dtype="float32"):
    for probability in stream.process(framer.push(packet)).flat:
        if start is None and probability > 0.5:
            start = seconds
        elif start is not None and probability < 0.35:
            print(f"{start:.2f} s to {seconds:.2f} s")
            start = None
        seconds += HOP / RATE
if start is not None:
    print(f"{start:.2f} s to {seconds:.2f} s")
