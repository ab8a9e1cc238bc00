"""Parses the command line, and turns errors into one line and an exit code."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NoReturn

from rnnstream.common.arrays import as_count
from rnnstream.formats.advice import MissingArgumentsError
from rnnstream.formats.load import load
from rnnstream.graph.plan import DTYPES
from rnnstream.models.model import Model
from rnnstream.scoring.choice import NeedsWindowError
from rnnstream.scoring.grouping import MISSING

# The flag for each of load()'s arguments that is a dict.
NAMED_FLAGS = {"state": "--pair", "constants": "--constant", "shapes": "--shape", "time_axis": "--time-axis"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def named(read: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def name_and_value(text: str) -> tuple[str, Any]:
        name, equals, value = text.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
        return name, read(value)

    return name_and_value


def numbers(text: str) -> Any:
    values = [int(part) if part.strip().lstrip("+-").isdecimal() else float(part) for part in text.split(",")]
    return values if len(values) > 1 else values[0]


def numbers_or_columns(text: str) -> Any:
    try:
        return numbers(text)
    except ValueError:
        return text


def window(text: str) -> int | str:
    return text if text == "all" else as_count("--window", int(text))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX, Keras, Deeplearning4j, amp or safetensors file")
    group = parser.add_argument_group("loading")
    group.add_argument("--precision", dest="dtype", choices=DTYPES)
    group.add_argument(
        "--time-axis",
        action="append",
        type=lambda text: named(int)(text) if "=" in text else int(text),
        metavar="[INPUT=]AXIS",
        help="ONNX: the time axis of a file that takes whole sequences",
    )
    shape = named(lambda text: tuple(map(int, text.split(","))))
    group.add_argument("--shape", dest="shapes", action="append", type=shape, metavar="INPUT=1,576", help="ONNX")
    group.add_argument(
        "--constant", dest="constants", action="append", type=named(numbers), metavar="INPUT=VALUE", help="ONNX"
    )
    group.add_argument(
        "--pair", dest="state", action="append", type=named(str), metavar="INPUT=OUTPUT", help="ONNX: state"
    )
    group.add_argument("--no-pairs", dest="state", action="store_const", const=[], help="ONNX: no input is state")
    group.add_argument("--prefix", help="state dict: the start of one module's keys")
    group.add_argument("--kind", help="state dict: the module's class, where its keys do not tell")
    group.add_argument("--nonlinearity", choices=("tanh", "relu"), help="state dict: a plain RNN's activation")
    group.add_argument("--hard-sigmoid-slope", type=float, help="Keras: for a file that states no version")


def build_parser() -> Parser:
    parser = Parser(prog="rnnstream", description="Run LSTM, GRU and SRU networks on the CPU.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if name != "demo":
            add_model_arguments(sub)
        return sub

    command("demo", "Train a tiny forecaster, and use it to find faults in a streamed signal.")
    command("inspect", "Show a model's ports, state, layers and size, and whether it can stream.")
    convert = command("convert", "Save a model in rnnstream's own format.")
    convert.add_argument("out", help="the file to write")
    convert.add_argument("--steps", type=int, help="the one length to save, for a model that is traced for each")
    run = command("run", "Run a file, or standard input, through a model.")
    run.add_argument("input", help="a .csv, .parquet, .wav or .npy file, or - for raw float32 frames on standard input")
    run.add_argument(
        "-o", "--output", help="a file of one of those kinds; by default CSV, or raw float32 for -, on standard output"
    )
    run.add_argument("--hop", type=int, help="cut one channel into the model's frames, one every HOP samples")
    for sub in convert, run:
        sub.add_argument("--sample-rate", type=int, metavar="HZ", help="the model's, where its file states none")
        sub.add_argument("--delay", type=int, metavar="SAMPLES", help="it maps blocks of samples, this late")
    table = run.add_argument_group(
        "tables", "Columns go by name, by number from 1, or as FIRST:LAST, with commas between."
    )
    table.add_argument("--columns", help="the model's features; by default all that no other flag names")
    table.add_argument("--by", metavar="COLUMNS", help="the id, which tells sequences apart")
    table.add_argument("--time", metavar="COLUMN", help="orders each sequence: numbers, or times in ISO 8601")
    table.add_argument("--keep", metavar="COLUMNS", help="to copy to the output")
    table.add_argument(
        "--window", type=window, metavar="ROWS", help="run the window that ends at each row, or all: each id's sequence"
    )
    table.add_argument(
        "--missing", choices=MISSING, default="error", help="a gap is an error, or its row is skipped, or it is fed in"
    )
    table.add_argument("--threads", type=int, default=1, help="the most to use")
    table.add_argument("--decimal-comma", action="store_true", help="CSV: numbers are written as 1,5")
    table.add_argument("--skip", type=int, metavar="LINES", help="CSV: the lines before the data, with any header")
    run.add_argument(
        "--state", dest="state_file", metavar="FILE", help="resume from FILE if it exists, and save to it at the end"
    )
    run.add_argument("--carry", action="store_true", help="stream a model that was trained on windows")
    run.add_argument(
        "--given",
        action="append",
        type=named(numbers_or_columns),
        metavar="INPUT=1,2",
        help="an input that holds for a whole sequence: its numbers, or the names of its columns",
    )
    run.add_argument("--plot", metavar="IMAGE", help="draw the input and output into IMAGE")
    bench = command("bench", "Time a model, beside ONNX Runtime for an ONNX file.")
    bench.add_argument("--seconds", type=float, default=1.0, help="how long to time each runtime")
    return parser


def load_arguments(options: argparse.Namespace) -> dict[str, Any]:
    names = (*NAMED_FLAGS, "dtype", "prefix", "kind", "nonlinearity", "hard_sigmoid_slope")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    return {name: _combined(value) if name in NAMED_FLAGS else value for name, value in given.items()}


def _combined(values: list[Any]) -> Any:
    if len(values) > 1 and not all(isinstance(value, tuple) for value in values):
        raise ValueError("Give --time-axis once, or once for each input as INPUT=AXIS.")
    return values[0] if values and isinstance(values[0], int) else dict(values)


def load_model(options: argparse.Namespace) -> Model:
    """With the notes that the flags add."""
    model = load(options.model, **options.loading)
    notes = {name: value for name in ("sample_rate", "delay") if (value := getattr(options, name)) is not None}
    if notes.get("sample_rate", 1) < 1:
        raise ValueError("--sample-rate must be positive.")
    return model.with_metadata(notes) if notes else model


def as_flags(call: Mapping[str, Any]) -> str:
    flags = ["--no-pairs"] * (call.get("state") == {})
    for argument, setting in call.items():
        if not isinstance(setting, Mapping):
            flags.append(f"--{argument.replace('_', '-')} {setting}")
        for name, value in setting.items() if isinstance(setting, Mapping) else ():
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
            flags.append(f"{NAMED_FLAGS[argument]} {shlex.quote(f'{name}={text}')}")
    return " ".join(flags)


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    try:
        if options.command != "demo":
            options.loading = load_arguments(options)
        import_module(f"rnnstream.cli.{options.command}").main(options)
        sys.stdout.flush()
        return 0
    except MissingArgumentsError as error:
        message = error.problem + f" Use {' or '.join(map(as_flags, error.calls))}" * bool(error.calls)
    except NeedsWindowError as error:
        message = f"{error.problem} Pass --window, with the number of rows that it was trained on, or all."
    except BrokenPipeError:
        # The reader has left. Keep Python from complaining again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as stop:
        return getattr(stop, "status", 130)
    except (ValueError, TypeError, IndexError, OSError, ImportError, RuntimeError, MemoryError) as error:
        message = str(error) or type(error).__name__
    print("rnnstream:", *"".join(c if c.isprintable() else " " for c in message).split(), file=sys.stderr)
    return 1
