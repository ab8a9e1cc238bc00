"""The outputs of `rnnstream run`. Each is a context that gives a function which takes blocks."""

import csv
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rnnstream.cli.blocks import Block
from rnnstream.common.container import AtomicFile
from rnnstream.common.extras import require

type Write = Callable[[Block], object]
# A spreadsheet would run such a cell, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")


class Columns(NamedTuple):
    """Of the output."""

    key_names: Sequence[str]
    names: Sequence[str]
    dtype: np.dtype[Any]
    sample_rate: int | None


def result_names(sizes: Mapping[str, int]) -> list[str]:
    """The outputs of a PyTorch module are only numbered."""
    sizes = {f"y{name * (len(sizes) > 1)}" if name.isdecimal() else name: size for name, size in sizes.items()}
    return [f"{name}_{index}" if size > 1 else name for name, size in sizes.items() for index in range(size)]


def _as_text(cells: Sequence[str]) -> Sequence[str]:
    formulas = set(filter(_FORMULA.match, set(cells)))
    return ["'" + cell if cell in formulas else cell for cell in cells] if formulas else cells


def csv_writer(file: IO[str], columns: Columns) -> Write:
    """With enough digits to read the same numbers back. It has a header if it has keys."""
    digits, writer = "%.9g" if columns.dtype.itemsize == 4 else "%.17g", csv.writer(file, lineterminator="\n")
    header = [_as_text([*columns.key_names, *columns.names])] * bool(columns.key_names)

    def write(block: Block) -> None:
        values = block.values
        if columns.key_names:
            texts = [map(digits.__mod__, column) for column in values.T.tolist()]
            # The header waits for the first results, so that an error leaves no output.
            writer.writerows([header.pop()] if header else [])
            writer.writerows(zip(*map(_as_text, block.keys), *texts, strict=True))
        else:
            file.write((",".join([digits] * values.shape[1]) + "\n") * len(values) % tuple(values.ravel().tolist()))

    return write


def write_raw(block: Block) -> None:
    sys.stdout.buffer.write(block.values.astype("<f4").tobytes())
    sys.stdout.buffer.flush()


@contextmanager
def _csv_file(path: Path, columns: Columns) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", newline="") as file:
        yield csv_writer(file, columns)


@contextmanager
def _parquet_file(path: Path, columns: Columns) -> Iterator[Write]:
    pa, parquet, writers = require("pyarrow", "tables"), require("pyarrow.parquet", "tables"), list[Any]()

    def write(block: Block) -> None:
        keys = block.typed or [pa.array(texts, pa.string()) for texts in block.keys]
        table = pa.table([*keys, *np.ascontiguousarray(block.values.T)], [*columns.key_names, *columns.names])
        if not writers:
            writers.append(stack.enter_context(parquet.ParquetWriter(path, table.schema)))
        writers[0].write_table(table)

    with ExitStack() as stack:
        yield write
        if not writers:
            write(Block(np.zeros((0, len(columns.names)), columns.dtype), keys=[[] for _ in columns.key_names]))


@contextmanager
def _npy_file(path: Path, columns: Columns) -> Iterator[Write]:
    width = len(columns.names)
    with path.open("wb") as file:
        # NumPy leaves room in the header for the first axis to grow.
        header: dict[str, Any] = {"descr": columns.dtype.str, "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        yield lambda block: file.write(block.values.tobytes())
        header["shape"] = ((file.tell() - start) // (width * columns.dtype.itemsize), width)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)


@contextmanager
def _wav_file(path: Path, columns: Columns) -> Iterator[Write]:
    """As floats, so that nothing is clipped. SciPy writes RF64 past 4 GB, for which it needs the length first."""
    from scipy.io import wavfile

    if not columns.sample_rate:
        raise ValueError("A .wav output needs a sample rate, and one output frame for each input sample.")
    with tempfile.TemporaryFile(dir=path.parent) as raw:
        yield lambda block: raw.write(block.values.astype("<f4").tobytes())
        raw.flush()
        samples = np.memmap(raw, "<f4", "r") if raw.tell() else np.zeros(0, "<f4")
        wavfile.write(path, columns.sample_rate, samples.reshape(-1, len(columns.names)))
        del samples


_WRITERS = {".csv": _csv_file, ".parquet": _parquet_file, ".npy": _npy_file, ".wav": _wav_file}


@contextmanager
def output_file(path: Path, columns: Columns) -> Iterator[Write]:
    allowed = list(_WRITERS)[: 2 if columns.key_names else None]
    if path.suffix.lower() not in allowed:
        reason = " With --by, --time or --keep it has a header." * bool(columns.key_names)
        raise ValueError(f"The output's name must end in one of {', '.join(allowed)}, got {path}.{reason}")
    with AtomicFile(path) as draft, _WRITERS[path.suffix.lower()](draft, columns) as write:
        yield write
