"""Scores the window that ends at each row, from a fresh state."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Port
from rnnstream.graph.hoisting import hoisted
from rnnstream.models.graph_model import GraphModel
from rnnstream.models.model import Model
from rnnstream.models.per_length import PerLengthModel
from rnnstream.scoring.scorer import Arrays, Scorer, as_dict, by_port, rows_of

MOST_FRAMES, TILE = 2**16, 96  # in the windows of one call, and the windows that the driver takes together
_halves: WeakKeyDictionary[Model, tuple[Model, Model] | None] = WeakKeyDictionary()


def _halves_of(model: Model) -> tuple[Model, Model] | None:
    """What sees each row alone, which overlapping windows share, and the rest."""
    if model not in _halves:
        # A condition on the length may send a call to the source, which only the whole model has.
        graphs = None if isinstance(model, PerLengthModel) or model._program.conditions else hoisted(model._graph)
        first, rest = (graphs and GraphModel(graphs[half], model.weights, model.precision) for half in (0, 1))
        _halves[model] = (first, rest) if first and rest else None
    return _halves[model]


def _overlapping(rows: Array, window: int) -> Array:
    """As (time, window, ...), in the same memory."""
    return np.moveaxis(sliding_window_view(rows, window, axis=0), -1, 0)


class Windows(Scorer):
    """An output with steps gives its last. The memory of an id is the rows that its next window needs."""

    def __init__(self, model: Model, outputs: list[Port], threads: int, window: int) -> None:
        super().__init__(model, outputs, threads)
        self.window = window

    def fresh_memory(self, ids: int) -> Arrays:
        return {
            "rows": np.zeros((ids, self.window - 1, self.width), self.model.dtype),
            "count": np.zeros(ids, np.int64),
        }

    def fill(self, results: Array, frames: Array, lengths: Array, given: Arrays, memory: Arrays | None) -> None:
        earlier = np.zeros_like(lengths)
        if memory is not None:
            earlier = memory["count"].copy()
            frames = self.continued(frames, lengths, memory)
        lengths = lengths + earlier
        counts = np.maximum(lengths - self.window + 1, 0)
        # For the windows of each id, numbered through all ids: what to add to get the first frame, and the result.
        ends = np.cumsum(counts)
        to_start = np.cumsum(lengths) - lengths - (ends - counts)
        to_result = to_start + self.window - 1 - np.cumsum(earlier)
        outputs, most = by_port(self.outputs, results), TILE * self.threads * (MOST_FRAMES // TILE // self.window + 1)
        for first in range(0, ends[-1], most):
            numbers = np.arange(first, min(first + most, ends[-1]))
            ids = np.searchsorted(ends, numbers, "right")
            for name, y in self.at(frames, numbers + to_start[ids], rows_of(given, ids)).items():
                outputs[name][numbers + to_result[ids]] = y

    def continued(self, frames: Array, lengths: Array, memory: Arrays) -> Array:
        """Return the frames with each id's remembered ones before them, and remember the latest."""
        rows, count, back = memory["rows"], memory["count"], np.arange(1 - self.window, 0)
        frames = np.insert(frames, np.repeat(np.cumsum(lengths) - lengths, count), rows[back >= -count[:, None]], 0)
        ends = np.cumsum(lengths + count)
        count[:] = np.minimum(lengths + count, self.window - 1)
        is_kept = back >= -count[:, None]
        rows[is_kept] = frames[(ends[:, None] + back)[is_kept]]
        return frames

    def at(self, frames: Array, starts: Array, given: Arrays) -> Arrays:
        model, offsets, lengths = self.model, starts - starts[0], None
        if offsets[-1] >= 2 * len(starts) or isinstance(model, PerLengthModel):
            # They hardly overlap, so they would lie too far apart to fill a batch.
            x, offsets = by_port(self.inputs, frames[starts + np.arange(self.window)[:, None]]), np.arange(len(starts))
        else:
            x = by_port(self.inputs, frames[starts[0] : starts[-1] + self.window])
            if halves := _halves_of(model):
                first, model = halves
                shared = first.run({name: rows[:, None] for name, rows in x.items()}, threads=self.threads).y
                x = {name: rows[:, 0] for name, rows in as_dict(first._graph.outputs, shared).items()}
            x = {name: _overlapping(rows, self.window) for name, rows in x.items()}
            if offsets[-1] >= len(starts):
                # Windows that span two ids have no steps, and so cost nothing.
                lengths = np.bincount(offsets) * self.window
                given = rows_of(given, np.searchsorted(offsets, np.arange(len(lengths))))
        if not model._output_ports:
            return self.in_sources_layout(x, given)
        y = as_dict(self.outputs, model.run(x | given, max_ts_length=lengths, layout="TNS", threads=self.threads).y)
        return {port.name: self.last_of(port, y[port.name])[offsets] for port in self.outputs}

    def in_sources_layout(self, x: Arrays, given: Arrays) -> Arrays:
        """No rule has found time in the outputs, so they cannot be turned, and all of each is the result."""
        layout, axis = (("TNS", 0), ("NTS", 1), ("NST", -1))[min(self.inputs[0].time_axis or 0, 2)]
        x = {name: np.moveaxis(frames, 0, axis) for name, frames in x.items()}
        y = as_dict(self.outputs, self.model.run(x | given, layout=layout, threads=self.threads).y)
        return {p.name: np.moveaxis(y[p.name], p.batch_axis or 0, 0).reshape(-1, *p.features) for p in self.outputs}

    def last_of(self, port: Port, y: Array) -> Array:
        if port.length is not None and not len(y):
            raise ValueError(f"A window of {self.window} rows is too short to give the output {port.name!r}.")
        return y if port.length is None else y[0 if port.flipped else -1]
