"""What the readers, jobs and writers of `rnnstream run` hand each other."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array

BLOCK = 2**16  # numbers
COLUMNS = "table columns"


def as_note(content: Any) -> Array:
    """A state file holds only arrays."""
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


class Block(NamedTuple):
    values: Array  # (rows, columns)
    numbers: Sequence[int] | Array = ()  # of its rows in the input, for messages
    share: float = 0  # of the input that has been read
    keys: Sequence[Sequence[str]] = ()  # the columns that go on to the output, as text
    typed: Sequence[Any] = ()  # and as Arrow arrays, from Parquet

    def values_as(self, dtype: np.dtype[Any]) -> Array:
        """A number that is too large becomes infinite, and so counts as missing."""
        with np.errstate(over="ignore"):
            return self.values.astype(dtype, copy=False)


class Source(NamedTuple):
    blocks: Iterator[Block]
    unit: str = "row"  # that `numbers` count
    names: Sequence[str] = ()  # of the values' columns, if they have any
    key_names: Sequence[str] = ()
    roles: Sequence[Sequence[int]] = ((), ())  # the keys that --by and --time name
    held: Sequence[int] = ()  # how many of the last values belong to each --given input that names columns
    sample_rate: int | None = None
    channels: int = 0  # of audio

    def place(self, file: str, numbers: Sequence[int] | Array) -> Callable[[int], str]:
        return lambda row: f"{'The input' if file == '-' else file}, {self.unit} {numbers[row]}"

    def check_width(self, file: str, width: int, wanted: int, advice: str = "") -> None:
        if width != wanted:
            names = f" ({', '.join(self.names[:width])})" if self.names else ""
            raise ValueError(f"{file} has {width} channels or columns{names}, but the model takes {wanted}.{advice}")

    def note(self) -> dict[str, Array]:
        """For a state file, so that a later file with other columns is noticed."""
        return {COLUMNS: as_note([name.strip().casefold() for name in self.names])} if self.names else {}

    def check_note(self, notes: Mapping[str, Array]) -> None:
        if self.names and COLUMNS in notes and not np.array_equal(notes[COLUMNS], self.note()[COLUMNS]):
            raise ValueError(f"The state file was saved with the columns {json.loads(notes[COLUMNS].tobytes())}.")
