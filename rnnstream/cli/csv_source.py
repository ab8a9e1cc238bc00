"""CSV for `rnnstream run`. The csv module parses it, and this finds where its data starts and what is missing."""

import csv
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnnstream.cli.blocks import BLOCK, Block, Source
from rnnstream.cli.columns import Chosen, NoColumnError, Wanted
from rnnstream.common.arrays import Array
from rnnstream.scoring.grouping import GAPS

SAMPLE_LINES, LONGEST_LINE = 100, 2**24


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """Its cells, without empty ones at the end."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


def _separator(lines: list[str], candidates: str) -> str:
    """The one that splits most lines alike. Commas and spaces come last, as they occur within values too."""

    def agreement(candidate: str) -> int:
        rows = csv.reader((line for line in lines if line.strip()), delimiter=candidate, skipinitialspace=True)
        count, width = max(((count, width) for width, count in Counter(map(len, rows)).items()), default=(0, 0))
        return count * (width > 1)

    best = max(candidates, key=agreement)
    return best if agreement(best) or not agreement(" ") else " "


def _may_be_title(cell: str, later: str) -> bool:
    """Unless it has digits, and the letters of a later cell in its column, as a time has."""
    return not any(map(str.isdigit, cell)) or [*filter(str.isalpha, cell)] != [*filter(str.isalpha, later)]


class CsvFile:
    def __init__(self, path: Path, wanted: Wanted, decimal_comma: bool, skip: int | None) -> None:
        self.path, self.wanted, self.decimal_comma, self.skip, self.share = path, wanted, decimal_comma, skip, 0.0

    def error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {problem}")

    def rows(self) -> Iterator[Row]:
        """All but blank lines."""
        line = 1
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                size, lines = self.path.stat().st_size, iter(lambda: file.readline(LONGEST_LINE), "")
                sample = list(islice(lines, SAMPLE_LINES))
                separator = _separator(sample, "\t;|" if self.decimal_comma else "\t;|,")
                lines = (line if line.strip(" \r\n") else "\n" for line in chain(sample, lines))
                lines = map(str.strip, lines) if separator == " " else lines
                reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
                for cells in reader:
                    if len(cells) > 1 or (cells and (cells[0] == "" or cells[0].strip())):
                        yield Row(line, cells)
                    line = reader.line_num + 1
                    if line % 1024 == 0:
                        self.share = os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
        except csv.Error as error:
            raise self.error(line, f"a quote is not closed, or is out of place ({error}).") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.path} is not in UTF-8: {error}") from None

    def number(self, cell: str) -> float | None:
        """NaN if it is missing, and None if it is text."""
        if "_" not in cell and not (self.decimal_comma and "." in cell):
            with suppress(ValueError):
                return float(cell.replace(",", ".") if self.decimal_comma else cell)
        return np.nan if cell.strip().lower() in GAPS else None

    def header_at(self, sample: list[Row]) -> int:
        """Its place in the sample, or -1. Only titles stand above it."""
        if self.skip is not None:
            return sum(row.line <= self.skip for row in sample) - 1
        if self.wanted.has_names:
            for index, row in enumerate(sample):
                with suppress(NoColumnError):
                    self.wanted.among(row.cells, row.filled)
                    return index
            return int(np.argmax([row.filled for row in sample]))
        texts, columns = list[int](), self.wanted.among((), max(row.filled for row in sample)).values
        for index, row in enumerate(sample):
            numbers = [
                self.number(row.cells[c].replace(",", "").replace(".", "")) for c in columns if c < len(row.cells)
            ]
            if any(number is not None and not np.isnan(number) for number in numbers):
                break
            if None in numbers or len(numbers) < len(columns):
                # Titles may be as wide as the header only if a blank line follows them.
                texts = [*texts, index] if texts and row.line == sample[texts[-1]].line + 1 else [index]
        return next((index for index in texts if sample[index].filled >= row.filled), max(texts, default=-1))

    def source(self) -> Source:
        rows = self.rows()
        sample = list(islice(rows, SAMPLE_LINES + (self.skip or 0)))
        if not any(row.filled for row in sample):
            raise ValueError(f"{self.path} has no row of numbers.")
        try:
            at = self.header_at(sample)
            header, data = sample[at].cells[: sample[at].filled] if at >= 0 else [], sample[at + 1 :]
            first = next((row for row in data if row.filled), None)
            width = max(len(header), *(row.filled for row in data if first and len(row.cells) == len(first.cells)), 0)
            chosen = self.wanted.among(header, width)
        except NoColumnError as error:
            raise ValueError(f"{self.path} {error}") from None
        if first is None:
            raise ValueError(f"{self.path} has no row of numbers.")
        if any(self.wanted) and self.skip is None:
            self.check_start(header, first, data[-1], chosen)
        if len(first.cells) < width:
            raise self.error(first.line, f"it has {len(first.cells)} values, under a header of {len(header)}.")
        blocks = self.blocks(chain(data, rows), chosen, len(first.cells), width)
        return chosen.source(blocks, "line", header if len(header) == width or any(self.wanted) else ())

    def check_start(self, header: list[str], first: Row, later: Row, chosen: Chosen) -> None:
        """Where only some columns are read, nothing else would show that they are the wrong ones."""
        if header and first.filled > len(header):
            advice = "For numbers like 1,5 pass --decimal-comma." * (not self.decimal_comma)
            raise self.error(first.line, f"it has {first.filled} values, under a header of {len(header)}. {advice}")
        pairs = enumerate(zip(first.cells[: first.filled], later.cells, strict=False))
        if not header and any(_may_be_title(*pair) for column, pair in pairs if column not in chosen.values):
            raise self.error(
                first.line, f"it may be a header. If so pass --skip {first.line}, and if not --skip {first.line - 1}."
            )

    def checked(self, rows: Iterable[Row], length: int, width: int, has_keys: bool) -> Iterator[Row]:
        """A row of empty cells is one of missing values, unless it comes last or the output names its rows."""
        empty: list[int] = []
        for row in rows:
            if not any(row.cells):
                empty.append(row.line)
                continue
            if len(row.cells) != length or (width < length and row.filled > width):
                count = row.filled if len(row.cells) == length else len(row.cells)
                raise self.error(row.line, f"it has {count} values, unlike the first row of numbers.")
            if empty:
                yield from () if has_keys else (Row(line, [""] * length) for line in empty)
                empty = []
            yield row

    def blocks(self, rows: Iterable[Row], chosen: Chosen, length: int, width: int) -> Iterator[Block]:
        for part in batched(self.checked(rows, length, width, bool(chosen.keys)), BLOCK // length + 1, strict=False):
            lines, cells = zip(*part, strict=True)
            columns = list(zip(*cells, strict=True))
            values = np.empty((len(lines), len(chosen.values)))
            for index, column in enumerate(chosen.values):
                values[:, index] = self.numbers(columns[column], column, lines)
            yield Block(values, lines, self.share, [columns[column] for column in chosen.keys])

    def numbers(self, cells: tuple[str, ...], column: int, lines: tuple[int, ...]) -> Array:
        if not self.decimal_comma and "_" not in "".join(cells):
            with suppress(ValueError):
                return np.fromiter(map(float, cells), float, len(cells))
        numbers = list(map(self.number, cells))
        if None in numbers:
            cell = cells[row := numbers.index(None)]
            advice = (
                "For numbers like 1,5 pass --decimal-comma."
                if "," in cell
                else "--columns can leave out a column, and --skip the first lines."
            )
            raise self.error(lines[row], f"column {column + 1} holds {cell!r}, which is not a number. {advice}")
        return np.array(numbers)
