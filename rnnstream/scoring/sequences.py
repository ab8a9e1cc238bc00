"""Scores each id's rows as one sequence, in batches of ids."""

from collections.abc import Iterator

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Port
from rnnstream.models.model import Model
from rnnstream.scoring.scorer import MOST_NUMBERS, Arrays, Scorer, as_dict, by_port, rows_of


def _batches(lengths: Array, fewest: int, most_frames: int) -> Iterator[Array]:
    """Ids of like length, longest first, so that padding is at most half of a batch."""
    order = np.argsort(-lengths, kind="stable")
    descending, start, total = -lengths[order], 0, np.count_nonzero(lengths)
    while start < total:
        longest = -int(descending[start])
        end = min(start + max(most_frames // longest, fewest), int(np.searchsorted(descending, -(longest // 2))))
        yield order[start:end]
        start = end


def _places(starts: Array, lengths: Array, steps: int) -> tuple[Array, Array]:
    """The row of each (time, id), and whether it is live."""
    time = np.arange(steps)[:, None]
    return np.where(time < lengths, starts + time, 0), time < lengths


class Streams(Scorer):
    """A causal model, which can stop after any row and go on later."""

    IDS = 96  # in a batch, for each thread

    def __init__(self, model: Model, outputs: list[Port], threads: int, carry: bool) -> None:
        super().__init__(model, outputs, threads)
        self.carry = carry

    def fresh_memory(self, ids: int) -> Arrays:
        return {name: array[None].repeat(ids, 0) for name, array in self.model.initial_state.items()}

    def fill(self, results: Array, frames: Array, lengths: Array, given: Arrays, memory: Arrays | None) -> None:
        starts, outputs = np.cumsum(lengths) - lengths, by_port(self.outputs, results)
        most_frames = MOST_NUMBERS // max(self.width, self.output_width, 8)
        for ids in _batches(lengths, self.IDS * self.threads, most_frames // 64):
            state = None if memory is None else rows_of(memory, ids)
            stream = self.model.stream(
                len(ids), state=state, given=rows_of(given, ids), threads=self.threads, carry=self.carry
            )
            steps = max(most_frames // len(ids), 1)
            for done in range(0, lengths[ids[0]], steps):
                counts = np.clip(lengths[ids] - done, 0, steps)
                places, live = _places(starts[ids] + done, counts, counts[0])
                y = stream.process(by_port(self.inputs, frames.take(places, 0)), counts)
                for name, part in as_dict(self.outputs, y).items():
                    outputs[name][places[live]] = part.reshape(*live.shape, *outputs[name].shape[1:])[live]
            if memory is not None:
                final = stream.state
                for name, array in memory.items():
                    array[ids] = final[name]


class WholeSequences(Scorer):
    """An output of the whole sequence goes to its last row."""

    IDS = 6

    def fill(self, results: Array, frames: Array, lengths: Array, given: Arrays, memory: Arrays | None) -> None:
        starts, outputs = np.cumsum(lengths) - lengths, by_port(self.outputs, results)
        for ids in _batches(lengths, self.IDS * self.threads, MOST_NUMBERS // max(self.width, self.output_width, 32)):
            places, live = _places(starts[ids], lengths[ids], lengths[ids[0]])
            x = by_port(self.inputs, frames.take(places, 0)) | rows_of(given, ids)
            y = self.model.run(x, max_ts_length=lengths[ids], layout="TNS", threads=self.threads).y
            for port, part in zip(self.outputs, as_dict(self.outputs, y).values(), strict=True):
                if port.length is None:
                    outputs[port.name][starts[ids] + lengths[ids] - 1] = part
                else:
                    outputs[port.name][places[live]] = part[live]
