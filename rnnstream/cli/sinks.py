"""The outputs of `rnnstream run`. Each is a context that gives a function which takes blocks of (rows, columns)."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.container import AtomicFile
from rnnstream.common.extras import require

type Write = Callable[[Array], object]
PLOT_POINTS, PLOT_COLUMNS = 2000, 8


def write_csv(file: IO[str], block: Array) -> None:
    """With enough digits to read the same numbers back."""
    line = ",".join(["%.9g" if block.itemsize == 4 else "%.17g"] * block.shape[1]) + "\n"
    file.write(line * len(block) % tuple(block.reshape(-1).tolist()))


def write_raw(block: Array) -> None:
    sys.stdout.buffer.write(block.astype("<f4").tobytes())
    sys.stdout.buffer.flush()


@contextmanager
def output_file(path: Path, width: int, dtype: np.dtype[Any], sample_rate: int | None) -> Iterator[Write]:
    suffix = path.suffix.lower()
    if suffix not in (".wav", ".npy", ".csv"):
        raise ValueError(f"The output must be a .wav, .npy or .csv file, got {path}.")
    if suffix == ".wav" and not sample_rate:
        raise ValueError("A .wav output needs a sample rate, and one output frame for each input sample.")
    with AtomicFile(path) as draft:
        if suffix == ".wav":
            # As floats, so that nothing is clipped.
            with require("soundfile", "audio").SoundFile(draft, "w", sample_rate, width, "FLOAT") as audio:
                yield audio.write
        elif suffix == ".csv":
            with draft.open("w") as text:
                yield lambda block: write_csv(text, block)
        else:
            with draft.open("wb") as file:
                # NumPy leaves room in the header for the first axis to grow.
                header: dict[str, Any] = {"descr": dtype.str, "fortran_order": False, "shape": (0, width)}
                np.lib.format.write_array_header_1_0(file, header)
                start = file.tell()
                yield lambda block: file.write(block.tobytes())
                header["shape"] = ((file.tell() - start) // (width * dtype.itemsize), width)
                file.seek(0)
                np.lib.format.write_array_header_1_0(file, header)


class Envelope:
    """The lowest and highest value in each stretch of a series. Stretches double so that their number stays bounded."""

    def __init__(self) -> None:
        self.rows, self.stretch = 0, 1
        self.low, self.high = np.full((2, 2 * PLOT_POINTS, PLOT_COLUMNS), np.nan)

    def add(self, block: Array) -> None:
        block, end = block[:, :PLOT_COLUMNS], self.rows + len(block)
        while end > 2 * PLOT_POINTS * self.stretch:
            self.stretch *= 2
            for bound, combine in ((self.low, np.fmin), (self.high, np.fmax)):
                bound[:PLOT_POINTS], bound[PLOT_POINTS:] = combine(bound[::2], bound[1::2]), np.nan
        places, starts = np.unique(np.arange(self.rows, end) // self.stretch, return_index=True)
        for bound, combine in ((self.low, np.fmin), (self.high, np.fmax)) if len(block) else ():
            bound[places, : block.shape[1]] = combine(bound[places, : block.shape[1]], combine.reduceat(block, starts))
        self.rows = end


@contextmanager
def plot(path: Path) -> Iterator[tuple[Write, Write]]:
    """Gives a function for the input and one for the output."""
    figure, envelopes = (
        require("matplotlib.figure", "plot").Figure((10, 5), layout="constrained"),
        (Envelope(), Envelope()),
    )
    if path.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot needs the name of an image, such as plot.png, got {path}.")
    with AtomicFile(path) as draft:
        yield envelopes[0].add, envelopes[1].add
        for axes, envelope, title in zip(figure.subplots(2), envelopes, ("input", "output"), strict=True):
            rows = np.repeat(np.arange(2 * PLOT_POINTS) * envelope.stretch, 2)
            axes.plot(rows, np.stack([envelope.low, envelope.high], 1).reshape(len(rows), -1), linewidth=0.8)
            axes.set(xlabel="row", ylabel=title, xlim=(0, max(envelope.rows, 1)))
        figure.savefig(draft)
