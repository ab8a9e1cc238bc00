"""The inputs of `rnnstream run`, each as blocks of rows, in constant memory."""

import argparse
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rnnstream.cli.blocks import BLOCK, Block, Source
from rnnstream.cli.columns import NoColumnError, Wanted
from rnnstream.cli.csv_source import CsvFile
from rnnstream.common.arrays import FLOAT64, Array, as_numbers
from rnnstream.common.extras import require
from rnnstream.integrations.tables import numbers

CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def open_source(options: argparse.Namespace, width: int, takes_audio: bool) -> Source:
    path, wanted = Path(options.input), Wanted.of(options)
    suffix = path.suffix.lower()
    if any(wanted) and suffix not in (*CSV_SUFFIXES, ".parquet"):
        raise ValueError("Only CSV and Parquet input has columns for --columns, --by, --time, --keep and --given.")
    if (options.decimal_comma or options.skip is not None) and suffix not in CSV_SUFFIXES:
        raise ValueError("--decimal-comma and --skip apply to CSV input.")
    if options.input == "-":
        return Source(_raw_blocks(width), "frame")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if suffix in CSV_SUFFIXES:
        return CsvFile(path, wanted, options.decimal_comma, options.skip).source()
    if suffix == ".parquet":
        return _read_parquet(path, wanted)
    if suffix not in (".npy", ".wav", ".flac", ".ogg"):
        raise ValueError(f"The input must be a .csv, .parquet, .wav or .npy file, or -, got {path}.")
    return _read_npy(path, takes_audio) if suffix == ".npy" else _read_audio(path)


def _counted(arrays: Iterator[Array], total: int) -> Iterator[Block]:
    done = 0
    for rows in arrays:
        yield Block(rows, range(done + 1, done + len(rows) + 1), done / total if total else 0)
        done += len(rows)


def _read_audio(path: Path) -> Source:
    file = require("soundfile", "audio").SoundFile(path)
    if not file.frames:
        raise ValueError(f"The header of {path} says that it has no samples. Its recording may have been cut off.")
    if cut := re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE):
        print(f"rnnstream: warning: {path} is cut short, at {cut[2]} of {cut[1]} bytes of samples.", file=sys.stderr)

    def arrays() -> Iterator[Array]:
        with file:
            yield from file.blocks(BLOCK, dtype="float32", always_2d=True)

    return Source(_counted(arrays(), file.frames), "sample", sample_rate=file.samplerate, channels=file.channels)


def _read_npy(path: Path, takes_audio: bool) -> Source:
    def mapped() -> Array:
        return np.atleast_1d(as_numbers(str(path), np.lib.format.open_memmap(path, "r")))

    (rows, *frame), dtype = mapped().shape, mapped().dtype
    is_pcm, width = takes_audio and dtype.kind in "iu", math.prod(frame)
    if is_pcm and dtype.name != "int16":
        raise ValueError(f"The model takes audio, so {path} must hold int16, or floats from -1 to 1. It has {dtype}.")
    count = max(1, BLOCK // max(width, 1))
    # A new map for each block, since the pages of an open one count as this process's memory.
    arrays = (np.array(mapped()[at : at + count]).reshape(-1, width) for at in range(0, rows, count))
    return Source(_counted((part / np.float32(32768) if is_pcm else part for part in arrays), rows))


def _read_parquet(path: Path, wanted: Wanted) -> Source:
    file, nw = require("pyarrow.parquet", "tables").ParquetFile(path), require("narwhals", "tables")
    pa, compute, total = require("pyarrow", "tables"), require("pyarrow.compute", "tables"), file.metadata.num_rows
    # pandas saves its row labels under such a name.
    header = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    try:
        chosen = wanted.among(header, len(header))
    except NoColumnError as error:
        raise ValueError(f"{path} {error}") from None
    names, keys = ([header[column] for column in part] for part in chosen[:2])

    def blocks() -> Iterator[Block]:
        done = 0
        for batch in file.iter_batches(BLOCK, columns=list(dict.fromkeys(names + keys))):
            values = numbers(nw.from_native(pa.table(batch)), names, FLOAT64)
            typed = [batch[key] for key in keys]
            texts = [
                compute.if_else(key.is_null(nan_is_null=True), "", key.cast(pa.string())).to_pylist() for key in typed
            ]
            yield Block(values, range(done + 1, done + len(values) + 1), done / total, texts, typed)
            done += len(values)

    return chosen.source(blocks(), "row", header)


def _raw_blocks(width: int) -> Iterator[Block]:
    """Little-endian float32 from standard input, passed on as soon as a whole row has arrived."""

    def arrays() -> Iterator[Array]:
        pending = b""
        while packet := os.read(sys.stdin.fileno(), 4 * BLOCK):
            pending += packet
            rows = len(pending) // (4 * width)
            yield np.frombuffer(pending, "<f4", rows * width).reshape(rows, width)
            pending = pending[4 * width * rows :]
        if pending:
            raise ValueError(f"The input ends with {len(pending)} bytes, which are not a whole frame of {4 * width}.")

    return _counted(arrays(), 0)
