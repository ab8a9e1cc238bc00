"""The flags that name the columns of a table."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from rnnstream.cli.blocks import Block, Source


class Chosen(NamedTuple):
    """Columns by their place in the file."""

    values: list[int]
    keys: list[int]
    roles: list[list[int]]
    held: list[int]  # how many of the last values belong to each --given input that names columns

    def source(self, blocks: Iterator[Block], unit: str, header: Sequence[str]) -> Source:
        values, keys = ([header[c] if c < len(header) else f"column {c + 1}" for c in part] for part in self[:2])
        return Source(blocks, unit, values if header else (), keys, self.roles, self.held)


class Wanted(NamedTuple):
    columns: str | None
    by: str | None
    time: str | None
    keep: str | None
    given: tuple[str, ...]

    @classmethod
    def of(cls, options: argparse.Namespace) -> Wanted:
        given = tuple(value for value in dict(options.given or ()).values() if isinstance(value, str))
        return cls(options.columns, options.by, options.time, options.keep, given)

    @property
    def has_names(self) -> bool:
        parts = ",".join(filter(None, (*self[:4], *self.given))).replace(":", ",").split(",")
        return any(part and not part.strip().isdecimal() for part in parts)

    def among(self, header: Sequence[str], width: int) -> Chosen:
        """Without --columns, the values are all that no other flag names."""
        values, by, time, keep, *held = (_resolved(f, header, width) if f else [] for f in (*self[:4], *self.given))
        if len(time) > 1:
            raise ValueError("--time takes one column.")
        keys = list(dict.fromkeys(by + time + keep))
        named = keys + (statics := list(chain(*held)))
        values = values or [column for column in range(width) if column not in named]
        return Chosen(
            values + statics, keys, [list(map(keys.index, role)) for role in (by, time)], list(map(len, held))
        )


class NoColumnError(ValueError):
    pass


def _resolved(flag: str, header: Sequence[str], width: int) -> list[int]:
    def matches(name: str) -> list[int]:
        exact = [column for column, title in enumerate(header) if title.strip() == name]
        loose = [column for column, title in enumerate(header) if title.strip().casefold() == name.casefold()]
        return exact or loose or ([int(name) - 1] if name.isdecimal() and 1 <= int(name) <= width else [])

    def one(name: str) -> int:
        if len(found := matches(name.strip())) != 1:
            problem = "several columns named" if found else "no column"
            raise NoColumnError(f"has {problem} {name.strip()!r}; its header is {list(header)}.")
        return found[0]

    columns: list[int] = []
    for part in [flag] if matches(flag) else flag.split(","):
        first, colon, last = part.partition(":")
        if not colon or matches(part.strip()):
            columns.append(one(part))
        elif one(first) > one(last):
            raise ValueError(f"The range {part} runs backwards: {last!r} comes before {first!r}.")
        else:
            columns += range(one(first), one(last) + 1)
    return columns
