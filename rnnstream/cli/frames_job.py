"""Runs the input as one sequence of frames, which may be cut from audio."""

import argparse
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rnnstream.cli import audio
from rnnstream.cli.blocks import Block, Source
from rnnstream.cli.sinks import Columns, result_names
from rnnstream.cli.table_job import IDS
from rnnstream.common import container
from rnnstream.common.arrays import Array
from rnnstream.models.framer import Framer
from rnnstream.models.model import Model
from rnnstream.models.per_length import PerLengthModel
from rnnstream.models.state import State
from rnnstream.scoring.grouping import complete_rows
from rnnstream.scoring.scorer import by_port

# The framer is saved with the state, under names that `State.from_bytes` passes over.
PENDING, HOP = "framer pending", "framer hop"
MOST_OUTPUT = 2**20  # numbers in one call


class FramesJob:
    """A row of input is one frame of each port, side by side, and likewise a row of output."""

    def __init__(self, model: Model, source: Source, given: Mapping[str, Array], options: argparse.Namespace) -> None:
        self.model, self.source, self.given, self.name = model, source, given, options.input
        self.missing, self.threads, self.is_resumable = options.missing, options.threads, bool(options.state_file)
        sizes = {name: math.prod(shape) for name, shape in model.outputs.items()}
        if isinstance(model, PerLengthModel):
            sizes = {name: shape[-1] for name, shape in model.outputs.items()}
        self.width, self.output_width = sum(map(math.prod, model.inputs.values())), sum(sizes.values())
        self.framer = None if options.hop is None else Framer(self.width, options.hop, model.dtype)
        streams = self.is_resumable or options.input == "-"
        streams = streams or (model.why_not_stream(options.carry) is None and model.hop == 1)
        self.open = partial(model.stream, given=given, carry=options.carry, threads=options.threads)
        self.stream = self.open() if streams else None
        self.held: list[Array] = []  # until they fill a hop or, without a stream, until the end
        self.rate = model.metadata.get("sample_rate") or source.sample_rate
        if source.sample_rate not in (None, self.rate) and self.is_resumable:
            raise ValueError(
                f"{self.name} is sampled at {source.sample_rate} Hz. "
                f"With --state it must have the model's {self.rate} Hz."
            )
        self.is_sound = bool(source.channels) and not (self.is_resumable or self.framer) and audio.maps_samples(model)
        if source.channels == 1 and not (self.is_sound or self.framer) and self.width > 1 and model._graph.overlaps:
            self.framer = Framer(self.width, self.width, model.dtype)
        self.columns = Columns((), result_names(sizes), model.dtype, None if self.framer else self.rate)
        if self.is_sound:
            self.columns = Columns((), result_names({"channel": source.channels}), model.dtype, source.sample_rate)

    def results(self, blocks: Iterator[Block]) -> Iterator[Block]:
        inputs, source = map(self.checked, blocks), self.source
        if self.is_sound:
            return map(Block, audio.through(self.model, self.given, inputs, source.channels, source.sample_rate or 0))
        if self.rate and source.sample_rate:
            return map(Block, self.outputs(audio.resampled(inputs, source.channels, source.sample_rate, self.rate)))
        return map(Block, self.outputs(inputs))

    def checked(self, block: Block) -> Array:
        values = block.values_as(self.model.dtype)
        complete_rows(
            values, self.source.names, (), self.missing, self.source.place(self.name, block.numbers), "--missing skip"
        )
        return values

    def outputs(self, inputs: Iterator[Array]) -> Iterator[Array]:
        for rows in inputs:
            yield from self.feed(rows)
        yield from self.finish()

    def feed(self, rows: Array) -> Iterator[Array]:
        advice = " To cut one channel into frames, pass --hop." * (rows.shape[1] == 1)
        advice += " If it maps blocks of samples, pass --delay." * (self.width == self.output_width > 2)
        self.source.check_width(self.name, rows.shape[1], 1 if self.framer else self.width, advice)
        count = max(1, MOST_OUTPUT // max(self.width, self.output_width)) * (self.framer.hop if self.framer else 1)
        for start in range(0, len(rows), count):
            part = rows[start : start + count]
            yield from self.advance(self.framer.push(part[:, 0]) if self.framer else part)

    def advance(self, rows: Array) -> Iterator[Array]:
        self.held.append(rows)
        if self.stream:
            rows = np.concatenate(self.held) if len(self.held) > 1 else rows
            rows, rest = np.split(rows, [len(rows) - len(rows) % self.model.hop])
            self.held = [rest] if len(rest) else []
            yield self.joined(self.stream.process(by_port(self.model._input_ports, rows)))

    def finish(self) -> Iterator[Array]:
        if self.framer and not self.is_resumable:
            yield from self.advance(self.framer.flush())
        if self.held and self.stream:
            raise ValueError(f"{self.name} must have a multiple of the model's hop, {self.model.hop} frames.")
        if self.held:
            yield self.run_whole(np.concatenate(self.held))

    def run_whole(self, rows: Array) -> Array:
        """A model that looks ahead takes the input as one sequence, in its file's layout."""
        windowed, ports = isinstance(self.model, PerLengthModel), self.model._input_ports
        x = by_port(ports, rows)
        y = self.model.run(
            {p.name: np.moveaxis(x[p.name].reshape(len(rows), *p.shape), 0, p.time_axis or 0) for p in ports}
            | dict(self.given),
            threads=self.threads,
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

    def joined(self, y: Any) -> Array:
        parts = list(y.values()) if isinstance(y, dict) else [y]
        sizes = [math.prod(shape) for shape in self.model.outputs.values()]
        columns = [part.reshape(-1, size) for part, size in zip(parts, sizes, strict=True)]
        if len(set(map(len, columns))) > 1:
            raise ValueError("The model's outputs differ in length, so they cannot share the rows of one file.")
        return np.hstack(columns)

    def restore(self, data: bytes) -> None:
        notes, framer = container.read_safetensors(data)[1], self.framer
        if IDS in notes:
            raise ValueError("The state file was saved with --by or --time.")
        self.stream, pending = self.open(state=State.from_bytes(data)), notes.get(PENDING)
        self.source.check_note(notes)
        if framer is None and pending is None:
            return
        fits = framer and pending is not None and framer.size - framer.hop <= pending.size < framer.size
        if framer is None or pending is None or not fits or notes.get(HOP, framer.hop) != framer.hop:
            raise ValueError("The state file was saved with another --hop.")
        framer.pending = pending.astype(self.model.dtype).ravel()

    def saved(self) -> bytes:
        assert self.stream
        framer = self.framer
        notes = {PENDING: framer.pending, HOP: np.array(framer.hop)} if framer else {}
        return self.stream.state._to_bytes_with(notes | self.source.note())
