"""What the three ways to score share. Frames are the rows of one matrix, in which each id's follow each other."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Port
from rnnstream.models.model import Model
from rnnstream.models.state import State

type Arrays = dict[str, Array]
MOST_NUMBERS = 2**21  # in the frames of one call, so that its copies stay small


def width_of(ports: Sequence[Port]) -> int:
    return sum(port.size for port in ports)


def by_port(ports: Sequence[Port], rows: Array) -> Arrays:
    """Views of ports that stand side by side on the last axis."""
    return {
        port.name: rows[..., end - port.size : end].reshape(*rows.shape[:-1], *port.features)
        for port, end in zip(ports, accumulate(port.size for port in ports), strict=True)
    }


def as_dict(ports: Sequence[Port], y: Any) -> Arrays:
    return y if isinstance(y, dict) else {ports[0].name: y}


class Scorer(ABC):
    """A row has one frame of each input, side by side, and its result likewise has one of each output."""

    def __init__(self, model: Model, outputs: list[Port], threads: int) -> None:
        self.model, self.inputs, self.outputs, self.threads = model, model._input_ports, outputs, threads
        self.width, self.output_width = width_of(self.inputs), width_of(outputs)

    def fresh_memory(self, ids: int) -> Arrays:
        """What lets a later call continue each id, with the ids as the first axis."""
        raise ValueError(
            f"This model cannot continue a sequence: {self.model.why_not_stream() or 'it takes it whole.'}"
        )

    def check_resumable(self) -> None:
        self.fresh_memory(0)

    def saved(self, memory: Arrays, notes: Arrays, has_ids: bool = False) -> bytes:
        """Without ids, a stream's memory is saved as its `State` is."""
        state = State(memory if has_ids else {name: array[0] for name, array in memory.items()})
        state._origin = self.model._state_layout
        return state._to_bytes_with(notes)

    def restored(self, data: bytes, ids: int | None = None) -> Arrays:
        state, memory = State.from_bytes(data), self.fresh_memory(1 if ids is None else ids)
        self.model._state_layout.check_origin(state, "The state")
        # As in a stream, a state need not have the arrays that only say where it is in its sequence.
        absent = {k for k, a in self.model._program.state.arrays.items() if a.role == "derived" and k not in state}
        for name in {*state, *memory} - self.model.given.keys() - absent:
            if name not in state or name not in memory or state[name].shape != memory[name].shape[ids is None :]:
                raise ValueError("The state was saved with another window, or with none.")
            memory[name][...] = state[name]
        return memory

    def run(
        self, frames: Array, lengths: Array, given: Mapping[str, Array] = {}, memory: Arrays | None = None
    ) -> Array:
        """Return a result for each frame, or NaN where there is none, and update `memory`.

        Each input in `given` has a row for each id, or one for all.
        """
        if frames.shape[1] != self.width:
            raise ValueError(f"There are {frames.shape[1]} columns, but the model takes {self.width}.")
        shapes, results = self.model.given, np.full((len(frames), self.output_width), np.nan, self.model.dtype)
        if given.keys() != shapes.keys() or any(given[k].shape[1] != math.prod(shapes[k]) for k in shapes):
            raise ValueError(f"The model needs these inputs, which hold for a whole sequence: {shapes}.")
        given = {
            k: np.broadcast_to(given[k].reshape(-1, *shape), (len(lengths), *shape)) for k, shape in shapes.items()
        }
        if len(frames):
            self.fill(results, np.ascontiguousarray(frames, self.model.dtype), lengths, given, memory)
        return results

    @abstractmethod
    def fill(self, results: Array, frames: Array, lengths: Array, given: Arrays, memory: Arrays | None) -> None: ...


def rows_of(arrays: Arrays, rows: Array) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}
