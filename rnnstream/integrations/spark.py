"""Scores sequences, and runs a model for each key of a stream, on Apache Spark.

A frame is an array of numbers, or one number for a model that takes a single feature or tokens.
Every executor needs rnnstream installed.
"""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from rnnstream.arrays import Array
from rnnstream.extras import require
from rnnstream.graph_model import WindowModel
from rnnstream.model import Model
from rnnstream.sequences import features
from rnnstream.state import State

types = require("pyspark.sql.types", "spark")
pa = require("pyarrow", "spark")
pd = require("pandas", "spark")

MOST_PADDED_NUMBERS = 2**22  # in one call


def _sizes(model: Model) -> tuple[int, int]:
    if isinstance(model, WindowModel) or len(model.inputs) > 1 or len(model.outputs) > 1:
        raise ValueError("On Spark a model must have one input and one output, and not be traced for each length.")
    (frame,), (result,) = model.inputs.values(), model.outputs.values()
    return math.prod(frame), math.prod(result)


def _frame_type(model: Model) -> Any:
    return types.ArrayType(types.DoubleType() if model.dtype == np.float64 else types.FloatType())


def _check_columns(df: Any, present: list[str], absent: list[str]) -> None:
    if missing := [name for name in present if name not in df.columns]:
        raise ValueError(f"The DataFrame has no column {missing}; it has {df.columns}.")
    if taken := [name for name in absent if name.lower() in map(str.lower, df.columns)]:
        raise ValueError(f"The DataFrame already has a column {taken}.")


def _frames(column: Any, width: int, name: str) -> Array:
    """An Arrow column of frames as (frames, width)."""
    count = len(column)
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        if column.null_count or (column.value_lengths().to_numpy() != width).any():
            raise ValueError(f"Each frame in {name!r} must have {width} numbers.")
        column = column.flatten()
    if column.null_count or len(column) != count * width:
        raise ValueError(f"Each frame in {name!r} must have {width} numbers, and none may be null.")
    return np.asarray(column).reshape(count, width)


def _as_lists(values: Any, lengths: Array, null: Array | None = None) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=None if null is None else pa.array(null))


def _score_batch(model: Model, column: Any, name: str, threads: int) -> Any:
    (width, output_width), collapses = _sizes(model), bool(model._collapsed)
    frames, lengths = _frames(column.flatten(), width, name), np.asarray(column.value_lengths().fill_null(0))
    null, starts = np.asarray(column.is_null()), np.cumsum(lengths) - lengths
    outputs = np.zeros((len(lengths) if collapses else len(frames), output_width), model.dtype)
    waiting, frame = np.argsort(-lengths, kind="stable"), features(model._graph.inputs[0])
    while len(waiting):
        # Rows of like length share a call, so that padding stays bounded.
        steps = int(lengths[waiting[0]])
        rows, waiting = np.split(waiting, [max(1, MOST_PADDED_NUMBERS // (max(steps, 1) * max(width, output_width)))])
        live = np.arange(steps)[:, None] < lengths[rows]
        places, x = (starts[rows] + np.arange(steps)[:, None])[live], np.empty((*live.shape, width), model.dtype)
        x[live] = frames[places]
        y = model.run(x.reshape(*live.shape, *frame), max_ts_length=lengths[rows], layout="TNS", threads=threads).y
        y = y.reshape(1 if collapses else steps, len(rows), output_width)
        outputs[rows if collapses else places] = y[0] if collapses else y[live]
    if collapses:
        return _as_lists(pa.array(outputs[~null].reshape(-1)), output_width * ~null, null)
    return _as_lists(_as_lists(pa.array(outputs.reshape(-1)), np.full(len(outputs), output_width)), lengths, null)


def score(df: Any, model: Model, input_col: str, output_col: str = "output", *, threads: int = 1) -> Any:
    """Add a column with the model's outputs for the sequence of frames in each row of `input_col`.

    It has an array for each frame or, if the model ends in `Last`, one array. A null sequence gives null.
    """
    _sizes(model)
    _check_columns(df, [input_col], [output_col])
    if not isinstance(df.schema[input_col].dataType, types.ArrayType):
        raise ValueError(
            f"{input_col!r} must be an array of frames, got {df.schema[input_col].dataType.simpleString()}."
        )
    output_type = _frame_type(model) if model._collapsed else types.ArrayType(_frame_type(model))
    shared = df.sparkSession.sparkContext.broadcast(model)

    def score_batches(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch.append_column(output_col, _score_batch(shared.value, batch[input_col], input_col, threads))

    return df.mapInArrow(score_batches, types.StructType([*df.schema, types.StructField(output_col, output_type)]))


def stream_by_key(
    df: Any,
    model: Model,
    key_col: str,
    time_col: str,
    input_col: str,
    output_col: str = "output",
    *,
    expiry: timedelta | None = timedelta(hours=1),
    carry: bool = False,
) -> Any:
    """Run one stream of the model for each key of a streaming DataFrame that has one frame in each row.

    Each micro-batch is fed in the order of `time_col`, and the state lives in Spark's state store. The result
    has a row for each of them, with its key, its time, its output and a `status`:

    - "first": it began a stream, because its key is new or had been idle for `expiry` of processing time.
    - "next": it continued a stream.
    - "late": it is older than its key's state, so it was not fed in and has no output.
    - "invalid": its time or frame is null, or its frame has the wrong size or is not finite. Nor was it fed in.
    """
    width, _ = _sizes(model)
    model.stream(carry=carry)
    _check_columns(df, [key_col, time_col, input_col], [])
    _check_columns(df.select(key_col, time_col), [], [output_col, "status"])
    is_timestamp = isinstance(df.schema[time_col].dataType, types.TimestampType)
    if not (is_timestamp or isinstance(df.schema[time_col].dataType, types.IntegralType)):
        raise ValueError(f"{time_col!r} must be a timestamp or an integer.")
    if expiry is not None and expiry < timedelta(milliseconds=1):
        raise ValueError(f"expiry must be at least a millisecond, or None, got {expiry}.")
    shared = df.sparkSession.sparkContext.broadcast(model)
    functions = require("pyspark.sql.functions", "spark")
    # As an integer, time is free of time zones, and as text it survives pandas' floats for columns with nulls.
    clock = (functions.unix_micros(df[time_col]) if is_timestamp else df[time_col]).cast("string")

    def advance(key: Any, parts: Iterator[Any], saved: Any) -> Iterator[Any]:
        if saved.hasTimedOut:
            saved.remove()
            return
        rows = pd.concat(list(parts), ignore_index=True)
        times = np.array([-(2**63) if pd.isna(text) else int(text) for text in rows["time"]], np.int64)
        order = np.argsort(times, kind="stable")
        rows, times = rows.iloc[order], times[order]
        frames = [np.ravel(np.array(frame, float)) for frame in rows["frame"]]
        valid = (times > -(2**63)) & [len(frame) == width and np.isfinite(frame).all() for frame in frames]
        state, latest = (State.from_bytes(saved.get[0]), saved.get[1]) if saved.exists else (None, -(2**63))
        fed = np.flatnonzero(valid & (times >= latest))
        outputs, status = [None] * len(rows), np.where(valid, "late", "invalid").astype(object)
        if len(fed):
            stream = shared.value.stream(state=state, carry=carry)
            y = stream.process(
                np.array([frames[row] for row in fed]).reshape(len(fed), *stream.model.inputs.popitem()[1])
            )
            for row, output in zip(fed, y.reshape(len(fed), -1), strict=True):
                outputs[row], status[row] = output, "next"
            status[fed[0]] = "next" if saved.exists else "first"
            saved.update((stream.state.to_bytes(), int(times[fed[-1]])))
        if expiry is not None and saved.exists:
            saved.setTimeoutDuration(expiry // timedelta(milliseconds=1))
        yield rows[["key", "time"]].assign(output=pd.Series(outputs, rows.index, object), status=status)

    # The row's other columns stay out of pandas, which would turn their nulls into NaN.
    rows = df.select(df[key_col].alias("key"), clock.alias("time"), df[input_col].alias("frame"))
    added = [types.StructField("output", _frame_type(model)), types.StructField("status", types.StringType())]
    schema, timeout = types.StructType([*rows.schema[:2], *added]), "ProcessingTimeTimeout" if expiry else "NoTimeout"
    result = rows.groupBy("key").applyInPandasWithState(advance, schema, "state binary, time long", "append", timeout)
    time = result["time"].cast("long")
    time = functions.timestamp_micros(time) if is_timestamp else time.cast(df.schema[time_col].dataType)
    return result.select(
        result["key"].alias(key_col), time.alias(time_col), result["output"].alias(output_col), "status"
    )
