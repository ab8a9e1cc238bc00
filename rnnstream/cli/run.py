"""`rnnstream run`: a file or a pipe through a model."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rnnstream.cli import sinks
from rnnstream.cli.blocks import Block, Source
from rnnstream.cli.frames_job import FramesJob
from rnnstream.cli.main import load_model
from rnnstream.cli.plot import plot
from rnnstream.cli.sources import open_source
from rnnstream.cli.stopping import Stopped, Stopper
from rnnstream.cli.table_job import TableJob
from rnnstream.common.arrays import Array
from rnnstream.common.container import AtomicFile
from rnnstream.models.model import Model
from rnnstream.scoring.choice import stated_window


def with_progress(blocks: Iterator[Block]) -> Iterator[Block]:
    """Show a bar on a terminal once a file has taken a second."""
    due, shown = time.monotonic() + 1, False
    for block in blocks:
        yield block
        if block.share and time.monotonic() > due and sys.stderr.isatty():
            print(f"\r[{'#' * int(40 * block.share):40}] {block.share:4.0%}", end="", file=sys.stderr, flush=True)
            due, shown = time.monotonic() + 0.1, True
    if shown:
        print(f"\r[{'#' * 40}] 100%", file=sys.stderr)


def drawn(blocks: Iterator[Block], draw: Callable[[Array], None]) -> Iterator[Block]:
    for block in blocks:
        draw(block.values)
        yield block


def open_job(model: Model, options: argparse.Namespace) -> tuple[Source, FramesJob | TableJob]:
    flags = dict(options.given or ())
    if flags.keys() != model.given.keys():
        raise ValueError(
            f"--given needs each input that holds for a whole sequence, and no other: {list(model.given)}."
        )
    given = {name: np.reshape(value, model.given[name]) for name, value in flags.items() if not isinstance(value, str)}
    width = 1 if options.hop else sum(map(math.prod, model.inputs.values()))
    source = open_source(options, width, "sample_rate" in model.metadata)
    slides = options.window or (options.hop is None and stated_window(model, options.carry))
    is_table = source.key_names or source.held or slides or options.missing == "skip"
    return source, (TableJob if is_table else FramesJob)(model, source, given, options)


def main(options: argparse.Namespace) -> None:
    names = (options.model, options.input, options.output, options.state_file, options.plot)
    if len({Path(name).resolve() for name in names if name}) < sum(map(bool, names)):
        raise ValueError("The model, the input, the output, the state and the plot must be different files.")
    (source, job), is_live = open_job(load_model(options), options), options.input == "-"
    ended_by: BaseException | None = None
    with Stopper(is_live) as stopper, ExitStack() as stack:
        # The state is replaced last, so that it never runs ahead of an output that failed.
        state_draft = stack.enter_context(AtomicFile(options.state_file)) if options.state_file else None
        if state_draft and Path(options.state_file).exists():
            job.restore(Path(options.state_file).read_bytes())
        write = sinks.write_raw if is_live else sinks.csv_writer(sys.stdout, job.columns)
        if options.output:
            write = stack.enter_context(sinks.output_file(Path(options.output), job.columns))
        inputs = with_progress(stopper.watched(source.blocks))
        if options.plot:
            draw_input, draw_output = stack.enter_context(plot(Path(options.plot)))
            results = drawn(job.results(drawn(inputs, draw_input)), draw_output)
        else:
            results = job.results(inputs)
        answered = False
        try:
            for block in results:
                write(block)
                answered = True
        except (Stopped, ValueError) as error:
            # A pipe cannot be read again, so what it has answered stands, and the state must match that.
            if not (is_live and answered and not stopper.is_forced):
                raise
            ended_by = error
        sys.stdout.flush()
        if state_draft:
            state_draft.write_bytes(job.saved())
    if ended_by:
        raise ended_by
