"""The --plot of `rnnstream run`, in constant memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.container import AtomicFile
from rnnstream.common.extras import require

type Draw = Callable[[Array], None]
PLOT_POINTS, PLOT_COLUMNS = 2000, 8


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
def plot(path: Path) -> Iterator[tuple[Draw, Draw]]:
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
