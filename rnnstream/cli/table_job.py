"""Gives each row of the input a result, as `rnnstream.score` does, and resumes each id from a state file."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from rnnstream.cli.blocks import Block, Source, as_note
from rnnstream.cli.sinks import Columns, result_names
from rnnstream.common import container
from rnnstream.common.arrays import Array
from rnnstream.models.model import Model
from rnnstream.scoring import grouping
from rnnstream.scoring.choice import scorer_for
from rnnstream.scoring.grouping import Column, Groups
from rnnstream.scoring.scorer import rows_of
from rnnstream.scoring.sequences import WholeSequences

IDS = "table ids"  # a note in a state file: JSON with the --by columns, and each id with its last time
type Id = tuple[str, ...]


class TableJob:
    def __init__(self, model: Model, source: Source, given: Mapping[str, Array], options: argparse.Namespace) -> None:
        rates = {source.sample_rate, model.metadata.get("sample_rate")} - {None}
        if options.hop is not None or len(rates) > 1:
            raise ValueError("--hop and resampling do not go with a window, or with --missing skip.")
        self.scorer = scorer_for(model, options.window, options.threads, options.carry)
        self.source, self.name, self.missing = source, options.input, options.missing
        self.given, (self.by, self.time) = {name: array.reshape(1, -1) for name, array in given.items()}, source.roles
        # The inputs that hold for a whole sequence and come from columns, with the number of those.
        self.held = dict(zip((k for k in dict(options.given or ()) if k not in given), source.held, strict=True))
        self.has_decimal_comma = options.decimal_comma
        names = result_names({port.name: port.size for port in self.scorer.outputs})
        if not {*names}.isdisjoint(source.key_names):
            names = [f"result_{name}" for name in names]
        self.columns = Columns(source.key_names, names, model.dtype, source.sample_rate)
        self.is_whole = bool(self.by or self.time or self.held) or isinstance(self.scorer, WholeSequences)
        # In blocks, each continues from the last as a later file would.
        self.memory = None if self.is_whole and not options.state_file else self.scorer.fresh_memory(0)
        self.ids: dict[Id, int] = {}  # the row of each in `memory`
        self.last_times: dict[Id, float] = {}
        self.kind_of_time = ""

    def results(self, blocks: Iterator[Block]) -> Iterator[Block]:
        dtype = self.scorer.model.dtype
        narrow = (block._replace(values=block.values_as(dtype), numbers=np.array(block.numbers)) for block in blocks)
        for part in [list(narrow)] if self.is_whole else ([block] for block in narrow):
            ends = np.cumsum([len(block.values) for block in part])
            for block, values in zip(part, np.split(self.scored(part), ends[:-1]) if part else (), strict=True):
                yield block._replace(values=values)

    def scored(self, blocks: list[Block]) -> Array:
        values, source = np.concatenate([block.values for block in blocks]), self.source
        source.check_width(self.name, values.shape[1] - sum(source.held), self.scorer.width)
        place = source.place(self.name, np.concatenate([block.numbers for block in blocks]))
        texts = {key: list(chain(*(block.keys[key] for block in blocks))) for key in (*self.by, *self.time)}
        ids = [grouping.id_column(source.key_names[key], (x.strip() or None for x in texts[key])) for key in self.by]
        pointed = (lambda text: text.replace(",", ".")) if self.has_decimal_comma else str
        times = (grouping.time_column(source.key_names[key], map(pointed, texts[key]), place) for key in self.time)
        table = grouping.Table(values, source.names, self.held, ids, next(times, None), place)
        groups, frames, given = grouping.as_sequences(table, self.missing, "--missing skip")
        if self.memory is None:
            return groups.scattered(self.scorer.run(frames, groups.lengths, self.given | given), len(values))
        labels = [tuple(texts[key][row].strip() for key in self.by) for row in groups.rows_at(groups.starts).tolist()]
        if table.time:
            self.continue_times(labels, table.time, groups, place)
        known, rows = len(self.ids), np.array([self.ids.setdefault(label, len(self.ids)) for label in labels], np.intp)
        fresh = self.scorer.fresh_memory(len(self.ids) - known)
        self.memory = {name: np.concatenate([array, fresh[name]]) for name, array in self.memory.items()}
        own = rows_of(self.memory, rows)
        results = self.scorer.run(frames, groups.lengths, self.given | given, own)
        for name, array in own.items():
            self.memory[name][rows] = array
        return groups.scattered(results, len(values))

    def continue_times(self, labels: list[Id], time: Column, groups: Groups, place: Callable[[int], str]) -> None:
        if len({time.kind, self.kind_of_time} - {""}) > 1:
            raise ValueError(f"{time.name!r} holds {time.kind}, where the state file has {self.kind_of_time}.")
        self.kind_of_time, rows = time.kind or self.kind_of_time, groups.rows_at(groups.starts)
        firsts, lasts = (
            time.times[time.values[at]].tolist() for at in (rows, groups.rows_at(groups.starts + groups.lengths - 1))
        )
        for label, row, first, last in zip(labels, rows, firsts, lasts, strict=True):
            if label in self.last_times and first <= self.last_times[label]:
                whose = f" for {', '.join(label)!r}" * bool(label)
                raise ValueError(f"{place(row)}: its time is not after the last that the state file has{whose}.")
            self.last_times[label] = last

    @property
    def by_names(self) -> list[str]:
        return [self.source.key_names[key].strip().casefold() for key in self.by]

    def restore(self, data: bytes) -> None:
        notes = container.read_safetensors(data)[1]
        saved: dict[str, Any] = json.loads(notes[IDS].tobytes()) if IDS in notes else {"by": [], "ids": [[[], None]]}
        if saved["by"] != self.by_names:
            raise ValueError(
                f"The state file was saved with {'--by ' + ','.join(saved['by']) if saved['by'] else 'no --by'}."
            )
        self.memory = self.scorer.restored(data, len(saved["ids"]) if IDS in notes else None)
        self.source.check_note(notes)
        self.kind_of_time = saved.get("time", "")
        self.ids = {tuple(label): row for row, (label, _) in enumerate(saved["ids"])}
        self.last_times = {tuple(label): time for label, time in saved["ids"] if time is not None}

    def saved(self) -> bytes:
        assert self.memory is not None
        if not (self.by or self.last_times):
            return self.scorer.saved(self.memory if self.ids else self.scorer.fresh_memory(1), self.source.note())
        ids = [[label, self.last_times.get(label)] for label in self.ids]
        notes = {IDS: as_note({"by": self.by_names, "time": self.kind_of_time, "ids": ids})} | self.source.note()
        return self.scorer.saved(self.memory, notes, has_ids=True)
