"""Chooses how a model scores rows."""

from rnnstream.common.arrays import as_count
from rnnstream.common.limits import check_limit
from rnnstream.graph.lengths import T
from rnnstream.models.model import Model
from rnnstream.models.per_length import PerLengthModel
from rnnstream.scoring.scorer import Scorer
from rnnstream.scoring.sequences import Streams, WholeSequences
from rnnstream.scoring.windows import Windows

type Window = int | str | None
LONGEST_WINDOW = 2**18


class NeedsWindowError(ValueError):
    problem = "The model keeps only the last step of a window, and states no window's length."


def stated_window(model: Model, carry: bool = False) -> int | None:
    """The length on which the model was trained, if it has one result for a window and is not to stream."""
    gives_one = all(port.length is None for port in model._output_ports)
    return model.metadata.get("window") if gives_one and model.why_not_stream(carry) else None


def scorer_for(model: Model, window: Window = None, threads: int = 1, carry: bool = False) -> Scorer:
    """`window` is a number of rows, or "all" for each id's whole sequence."""
    threads, outputs = as_count("threads", threads), model._output_ports
    if any(port.length != T for port in model._input_ports):
        raise ValueError("The model's inputs differ in length, so they cannot share the rows of a table.")
    if carry and (reason := "a window starts from a fresh state." if window else model.why_not_stream(carry)):
        raise ValueError(f"The state cannot be carried: {reason}")
    if (window := stated_window(model, carry) if window is None else window) not in (None, "all"):
        check_limit("A window", window := as_count("window", window), LONGEST_WINDOW)
        if isinstance(model, PerLengthModel) and not outputs:
            # No rule has found an axis of time in them, so all of each is the window's result.
            outputs = model.at_length(window)._graph.outputs
        return Windows(model, outputs, threads, window)
    if not outputs or any(port.length not in (T, None) or port.flipped for port in outputs):
        raise ValueError("The model is not known to give a result for each row, or one for all. It needs a window.")
    if window is None and model.hop == 1 and model.why_not_stream(carry) is None:
        return Streams(model, outputs, threads, carry)
    keeps_last = not isinstance(model, PerLengthModel) and any(
        fold.reduction == "last" for fold in model._program.folds
    )
    if window is None and keeps_last and all(port.length is None for port in outputs):
        advice = 'Pass window=, with the number of rows that it was trained on, or "all".'
        raise NeedsWindowError(f"{NeedsWindowError.problem} {advice}")
    return WholeSequences(model, outputs, threads)
