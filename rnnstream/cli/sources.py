"""The inputs of `rnnstream run`, each as blocks of (rows, columns), in constant memory."""

import csv
import math
import os
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnnstream.common.arrays import Array, as_numbers
from rnnstream.common.extras import require

BLOCK = 2**16  # numbers
MOST_HEADER_LINES = 50
LONGEST_LINE = 2**24


class Source(NamedTuple):
    blocks: Iterator[tuple[Array, float]]  # each with the share of the file read so far
    sample_rate: int | None = None
    channels: int = 0  # of audio


def read_audio(path: Path) -> Source:
    file = require("soundfile", "audio").SoundFile(path)

    def blocks() -> Iterator[tuple[Array, float]]:
        with file:
            for block in file.blocks(BLOCK, dtype="float32", always_2d=True):
                yield block, file.tell() / file.frames

    return Source(blocks(), file.samplerate, file.channels)


def read_npy(path: Path) -> Source:
    def mapped() -> Array:
        return np.atleast_1d(as_numbers(str(path), np.lib.format.open_memmap(path, "r")))

    rows, *frame = mapped().shape
    width = math.prod(frame)
    count = max(1, BLOCK // max(width, 1))
    # A new map for each block, since the pages of an open one count as this process's memory.
    return Source((np.array(mapped()[at : at + count]).reshape(-1, width), at / rows) for at in range(0, rows, count))


def read_raw(width: int) -> Source:
    """Little-endian float32 from standard input, passed on as soon as a whole row has arrived."""

    def blocks() -> Iterator[tuple[Array, float]]:
        pending = b""
        while packet := os.read(sys.stdin.fileno(), 4 * BLOCK):
            pending += packet
            rows = len(pending) // (4 * width)
            yield np.frombuffer(pending, "<f4", rows * width).reshape(rows, width), 0
            pending = pending[4 * width * rows :]
        if pending:
            raise ValueError(f"The input ends with {len(pending)} bytes, which are not a whole frame of {4 * width}.")

    return Source(blocks())


class CsvReader:
    """Rows of numbers, under any title and header. Empty rows are skipped; anything else amiss is an error."""

    def __init__(self, path: Path, columns: str | None, decimal_comma: bool) -> None:
        self.path, self.wanted, self.decimal_comma = path, columns, decimal_comma

    def number(self, cell: str) -> float | None:
        if self.decimal_comma and "." in cell:
            return None
        try:
            return float(cell.replace(",", ".") if self.decimal_comma else cell)
        except ValueError:
            return None

    def separator(self, lines: list[str]) -> str:
        """The one that the last rows of the sample all have. Commas come late, as they may be part of numbers."""
        rows = [line for line in lines if line.strip()][-3:]
        candidates = ";\t|" if self.decimal_comma else ";\t|,"
        return next((c for c in candidates if rows and c in rows[-1] and all(c in row for row in rows[1:])), " ")

    def rows(self) -> Iterator[tuple[int, list[str], float]]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            size, lines = self.path.stat().st_size, iter(lambda: file.readline(LONGEST_LINE), "")
            head = list(islice(lines, 2 * MOST_HEADER_LINES))
            reader = csv.reader(chain(head, lines), delimiter=self.separator(head), skipinitialspace=True)
            share = 0.0
            for row in reader:
                while row and not row[-1].strip():
                    row.pop()
                if reader.line_num % 1024 == 0:
                    share = os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
                if row:
                    yield reader.line_num, row, share

    def choose(self, header: list[str], first: list[str]) -> list[int]:
        if self.wanted is None:
            return list(range(len(first)))
        names, chosen = [name.strip().casefold() for name in header], []
        for name in map(str.strip, self.wanted.split(",")):
            if names.count(name.casefold()) == 1:
                chosen.append(names.index(name.casefold()))
            elif name.isdecimal() and 1 <= int(name) <= max(len(first), len(header)):
                chosen.append(int(name) - 1)
            else:
                raise ValueError(f"{self.path} has no single column {name!r}; its header is {header}.")
        return chosen

    def blocks(self) -> Iterator[tuple[Array, float]]:
        rows, header = self.rows(), list[str]()
        for first in islice(rows, MOST_HEADER_LINES):
            if any(self.number(cell.replace(",", "")) is not None for cell in first[1]) and not self.names_columns(
                first[1]
            ):
                break
            header = first[1]
        else:
            raise ValueError(f"{self.path} has no row of numbers at its start.")
        columns, block, width = self.choose(header, first[1]), [], len(first[1])
        if len(header) > width and self.wanted is None:
            raise ValueError(f"{self.path}, line {first[0]}: {width} values under a header of {len(header)}.")
        for line, row, progress in chain([first], rows):
            values = [self.number(row[column]) if column < len(row) else None for column in columns]
            if None in values or (self.wanted is None and len(row) != width):
                raise ValueError(f"{self.path}, line {line}: {self.problem(row, columns, values)}")
            block.append(values)
            if len(block) * len(columns) >= BLOCK:
                yield np.array(block), progress
                block = []
        yield np.array(block).reshape(-1, len(columns)), 1

    def names_columns(self, row: list[str]) -> bool:
        names = {name.strip().casefold() for name in (self.wanted or "").split(",") if not name.strip().isdecimal()}
        return bool(self.wanted and names) and names <= {cell.strip().casefold() for cell in row}

    def problem(self, row: list[str], columns: list[int], values: list[float | None]) -> str:
        column = columns[values.index(None)] if None in values else len(row)
        if column >= len(row):
            return f"it has {len(row)} values, unlike the first row of numbers."
        advice = (
            "For numbers like 1,5 pass --decimal-comma." if "," in row[column] else "--columns can leave a column out."
        )
        return f"column {column + 1} holds {row[column]!r}, which is not a number. {advice}"


def read_csv(path: Path, columns: str | None, decimal_comma: bool) -> Source:
    def blocks() -> Iterator[tuple[Array, float]]:
        try:
            yield from CsvReader(path, columns, decimal_comma).blocks()
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(f"{path} is not CSV in UTF-8: {error}") from None

    return Source(blocks())
