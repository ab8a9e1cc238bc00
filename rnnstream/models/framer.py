"""Cuts packets of any size into a model's overlapping frames."""

from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, as_count, as_numbers


class Framer:
    """Gives a frame of `size` samples every `hop`: `Framer(576, 512)` for Silero at 16 kHz.

    The first frame starts with `size - hop` zeros, so it is ready after `hop` samples.
    `pending` holds the samples that later frames need; save and restore it to resume.
    """

    def __init__(self, size: int, hop: int | None = None, dtype: Any = np.float32) -> None:
        self.size, self.hop = as_count("size", size), as_count("hop", size if hop is None else hop)
        if self.hop > self.size:
            raise ValueError(f"hop must be at most size, {size}, or samples would be lost; got {hop}.")
        self.pending: Array = np.zeros(self.size - self.hop, dtype)

    def push(self, samples: Any) -> Array:
        """Take any number of samples, and return the frames that they complete, as (frames, size)."""
        packet = as_numbers("samples", samples)
        if packet.ndim != 1:
            raise ValueError(f"samples must be one channel, of shape (count,), got {packet.shape}.")
        line = np.concatenate([self.pending, packet], dtype=self.pending.dtype)
        count = max((len(line) - self.size) // self.hop + 1, 0)
        self.pending = line[count * self.hop :].copy()
        return np.ndarray((count, self.size), line.dtype, line, 0, (self.hop * line.itemsize, line.itemsize)).copy()

    def flush(self) -> Array:
        """Return a last frame, filled up with zeros, if any samples are in no frame yet. Then start afresh."""
        overlap = self.size - self.hop
        frames = self.push(np.zeros(self.size - len(self.pending) if len(self.pending) > overlap else 0))
        self.pending = np.zeros(overlap, self.pending.dtype)
        return frames
