"""`rnnstream run`: a file or a pipe through a model."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnstream.cli import audio, sinks, sources
from rnnstream.cli.main import load_model
from rnnstream.common import container
from rnnstream.common.arrays import Array
from rnnstream.models.framer import Framer
from rnnstream.models.model import Model
from rnnstream.models.per_length import PerLengthModel
from rnnstream.models.state import State

# The framer's samples are saved with the state, under a name that `State.from_bytes` passes over.
PENDING = "framer pending"
MOST_OUTPUT = 2**20  # numbers in one call


def open_source(options: argparse.Namespace, width: int) -> sources.Source:
    path = Path(options.input)
    suffix = path.suffix.lower()
    if (options.columns or options.decimal_comma) and suffix not in (".csv", ".tsv", ".txt"):
        raise ValueError("--columns and --decimal-comma apply to CSV input.")
    if options.input == "-":
        return sources.read_raw(width)
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if suffix in (".csv", ".tsv", ".txt"):
        return sources.read_csv(path, options.columns, options.decimal_comma)
    if suffix not in (".npy", ".wav", ".flac", ".ogg"):
        raise ValueError(f"The input must be a .wav, .npy or .csv file, or -, got {path}.")
    return sources.read_npy(path) if suffix == ".npy" else sources.read_audio(path)


def with_progress(source: sources.Source) -> Iterator[Array]:
    """Show a bar on a terminal once a file has taken a second."""
    due, shown = time.monotonic() + 1, False
    for block, share in source.blocks:
        yield block
        if share and time.monotonic() > due and sys.stderr.isatty():
            print(f"\r[{'#' * int(40 * share):40}] {share:4.0%}", end="", file=sys.stderr, flush=True)
            due, shown = time.monotonic() + 0.1, True
    if shown:
        print(f"\r[{'#' * 40}] 100%", file=sys.stderr)


class Job:
    """A row of input is one frame of each port, side by side, and likewise a row of output."""

    def __init__(self, model: Model, options: argparse.Namespace) -> None:
        self.model, self.name = model, options.input
        self.width, self.output_width = (sum(map(math.prod, side.values())) for side in (model.inputs, model.outputs))
        if isinstance(model, PerLengthModel):
            self.output_width = sum(shape[-1] for shape in model.outputs.values())
        self.framer = None if options.hop is None else Framer(self.width, options.hop, model.dtype)
        self.given = {name: np.reshape(value, model.given.get(name, -1)) for name, value in options.given or ()}
        if missing := model.given.keys() - self.given.keys():
            raise ValueError(f"The inputs {sorted(missing)} hold for the whole sequence. Pass each with --given.")
        streams = options.state_file or options.input == "-"
        streams = streams or (model.why_not_stream(options.carry) is None and model.hop == 1)
        self.stream = model.stream(given=self.given, carry=options.carry) if streams else None
        self.held: list[Array] = []  # until they fill a hop or, without a stream, until the end

    def feed(self, block: Array) -> Iterator[Array]:
        wanted = 1 if self.framer else self.width
        if block.shape[1] != wanted:
            advice = " To cut one channel into frames, pass --hop." * (block.shape[1] == 1)
            advice += " If it maps blocks of samples, pass --delay." * (self.width == self.output_width > 2)
            raise ValueError(
                f"{self.name} has {block.shape[1]} channels or columns, but the model takes {wanted}.{advice}"
            )
        count = max(1, MOST_OUTPUT // max(self.width, self.output_width)) * (self.framer.hop if self.framer else 1)
        for start in range(0, len(block), count):
            part = block[start : start + count]
            yield from self.advance(self.framer.push(part[:, 0]) if self.framer else part)

    def advance(self, rows: Array) -> Iterator[Array]:
        self.held.append(rows)
        if self.stream:
            rows = np.concatenate(self.held) if len(self.held) > 1 else rows
            rows, rest = np.split(rows, [len(rows) - len(rows) % self.model.hop])
            self.held = [rest] if len(rest) else []
            yield self.joined(self.stream.process(self.ports(rows)))

    def finish(self, resumable: bool) -> Iterator[Array]:
        if self.framer and not resumable:
            yield from self.advance(self.framer.flush())
        if self.held and self.stream:
            raise ValueError(f"{self.name} must have a multiple of the model's hop, {self.model.hop} frames.")
        if self.held:
            yield self.run_whole(np.concatenate(self.held))

    def run_whole(self, rows: Array) -> Array:
        """A model that looks ahead takes the input as one sequence, in its file's layout."""
        windowed, x = isinstance(self.model, PerLengthModel), self.ports(rows)
        y = self.model.run(
            {port.name: np.moveaxis(x[port.name], 0, port.time_axis or 0) for port in self.model._input_ports}
            | self.given
        ).y
        parts = list(y.values()) if isinstance(y, dict) else [y]
        if windowed:
            # Its output's time axis is not known, so the last axis makes the columns.
            return np.hstack([part.reshape(-1, *part.shape[-1:]) for part in parts])
        ordered = [
            np.moveaxis(part, port.time_axis or 0, 0)
            for part, port in zip(parts, self.model._graph.outputs, strict=True)
        ]
        return self.joined(dict(enumerate(ordered)))

    def ports(self, rows: Array) -> dict[str, Array]:
        shapes = self.model.inputs
        parts = np.split(rows, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1], axis=1)
        return {
            name: part.reshape(len(rows), *shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }

    def joined(self, y: Any) -> Array:
        parts = list(y.values()) if isinstance(y, dict) else [y]
        sizes = [math.prod(shape) for shape in self.model.outputs.values()]
        columns = [part.reshape(-1, size) for part, size in zip(parts, sizes, strict=True)]
        if len(set(map(len, columns))) > 1:
            raise ValueError("The model's outputs differ in length, so they cannot share the rows of one file.")
        return np.hstack(columns)

    def restore(self, data: bytes) -> None:
        assert self.stream
        self.stream.state = State.from_bytes(data)
        pending, framer = container.read_safetensors(data)[1].get(PENDING), self.framer
        if pending is not None:
            if not framer or pending.ndim != 1 or not framer.size - framer.hop <= len(pending) < framer.size:
                raise ValueError("The state file was saved with another --hop.")
            framer.pending = pending.astype(self.model.dtype)

    def saved(self) -> bytes:
        assert self.stream
        return self.stream.state._to_bytes_with({PENDING: self.framer.pending} if self.framer else {})


def main(options: argparse.Namespace) -> None:
    files = [
        Path(name).resolve()
        for name in (options.model, options.input, options.output, options.state_file, options.plot)
        if name
    ]
    if len(set(files)) < len(files):
        raise ValueError("The model, the input, the output, the state and the plot must be different files.")
    model = load_model(options)
    job = Job(model, options)
    source, rate = open_source(options, 1 if job.framer else job.width), model.metadata.get("sample_rate")
    channels, file_rate = source.channels, source.sample_rate
    is_sound = bool(channels) and not (options.state_file or job.framer) and audio.maps_samples(model)
    if rate and file_rate not in (None, rate) and options.state_file:
        raise ValueError(
            f"{options.input} is sampled at {file_rate} Hz. With --state it must have the model's {rate} Hz."
        )
    if channels == 1 and not (is_sound or job.framer) and job.width > 1 and model._graph.overlaps:
        job.framer = Framer(job.width, job.width, model.dtype)
    with ExitStack() as stack:
        # The state is replaced last, so that it never runs ahead of an output that failed.
        state_draft = stack.enter_context(container.AtomicFile(options.state_file)) if options.state_file else None
        if state_draft and Path(options.state_file).exists():
            job.restore(Path(options.state_file).read_bytes())
        writers: list[sinks.Write] = [sinks.write_raw if options.input == "-" else partial(sinks.write_csv, sys.stdout)]
        if options.output:
            width, output_rate = (channels, file_rate) if is_sound else (job.output_width, rate or file_rate)
            sink = sinks.output_file(Path(options.output), width, model.dtype, None if job.framer else output_rate)
            writers = [stack.enter_context(sink)]
        plotters = stack.enter_context(sinks.plot(Path(options.plot))) if options.plot else ()

        def inputs() -> Iterator[Array]:
            for block in with_progress(source):
                if plotters:
                    plotters[0](block)
                yield block

        def outputs() -> Iterator[Array]:
            if is_sound:
                yield from audio.through(model, job.given, inputs(), channels, file_rate or 0)
                return
            for block in audio.resampled(inputs(), channels, file_rate, rate) if rate and file_rate else inputs():
                yield from job.feed(block)
            yield from job.finish(resumable=bool(state_draft))

        for block in outputs():
            for write in (*writers, *plotters[1:]):
                write(block)
        sys.stdout.flush()
        if state_draft:
            state_draft.write_bytes(job.saved())
