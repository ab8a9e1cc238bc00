"""Scores sequences, and runs a model for each key of a stream, on Apache Spark.

A frame is an array of numbers, or one number for a model that takes a single feature or tokens.
Every executor needs rnnstream installed.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.container import read_safetensors
from rnnstream.common.extras import require
from rnnstream.models.model import Model
from rnnstream.scoring.choice import scorer_for
from rnnstream.scoring.scorer import Arrays, Scorer
from rnnstream.scoring.sequences import WholeSequences

types = require("pyspark.sql.types", "spark")
pa = require("pyarrow", "spark")
pd = require("pandas", "spark")

DEADLINE = "expires at"  # a note in a key's saved state, in milliseconds of processing time


def _check_ports(model: Model) -> None:
    if len(model.inputs | model.given) > 1 or len(model.outputs) > 1:
        raise ValueError("On Spark a model must have one input and one output.")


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


def _gives_one(scorer: Scorer) -> bool:
    return isinstance(scorer, WholeSequences) and scorer.outputs[0].length is None


def _score_batch(scorer: Scorer, column: Any, name: str) -> Any:
    frames, lengths = _frames(column.flatten(), scorer.width, name), np.asarray(column.value_lengths().fill_null(0))
    null, width, outputs = np.asarray(column.is_null()), scorer.output_width, scorer.run(frames, lengths)
    if not _gives_one(scorer):
        return _as_lists(_as_lists(pa.array(outputs.reshape(-1)), np.full(len(outputs), width)), lengths, null)
    lasts = np.empty((len(lengths), width), outputs.dtype)
    lasts[lengths > 0] = outputs[np.cumsum(lengths)[lengths > 0] - 1]
    if (is_empty := (lengths == 0) & ~null).any():
        lasts[is_empty] = scorer.model.run(np.zeros((0, 1, *scorer.inputs[0].features)), layout="TNS").y.ravel()
    return _as_lists(pa.array(lasts[~null].reshape(-1)), width * ~null, null)


def score(
    df: Any, model: Model, input_col: str, output_col: str = "output", *, window: int | None = None, threads: int = 1
) -> Any:
    """Add a column with the model's outputs for the sequence of frames in each row of `input_col`.

    It has an array for each frame or, if the model ends in `Last`, one array. A null sequence gives null.
    With `window`, each frame has the result of the window that ends there, and NaN before the first is full.
    """
    _check_ports(model)
    scorer = scorer_for(model, "all" if window is None else window, threads)
    _check_columns(df, [input_col], [output_col])
    if not isinstance(df.schema[input_col].dataType, types.ArrayType):
        raise ValueError(
            f"{input_col!r} must be an array of frames, got {df.schema[input_col].dataType.simpleString()}."
        )
    output_type = _frame_type(model) if _gives_one(scorer) else types.ArrayType(_frame_type(model))

    def score_batches(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch.append_column(output_col, _score_batch(scorer, batch[input_col], input_col))

    return df.mapInArrow(score_batches, types.StructType([*df.schema, types.StructField(output_col, output_type)]))


def _time_conversions(kind: Any) -> tuple[str, str]:
    """SQL from the column `time` to an integer that no time zone affects, and back."""
    if isinstance(kind, types.TimestampType):
        return "unix_micros(time)", "timestamp_micros(time)"
    if isinstance(kind, types.TimestampNTZType):
        epoch = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
        days, micros = "CAST(time DIV 86400000000 AS INT)", "CAST(time % 86400000000 AS DECIMAL(12)) * 0.000001"
        number = f"CAST(CAST(time - {epoch} AS DECIMAL(20, 6)) * 1000000 AS BIGINT)"
        return number, f"{epoch} + make_dt_interval({days}, 0, 0, {micros})"
    if isinstance(kind, types.DateType):
        return "unix_date(time)", "date_from_unix_date(CAST(time AS INT))"
    return "time", f"CAST(time AS {kind.simpleString()})"


def _feed(scorer: Scorer, frames: Array, memory: Arrays) -> list[Array | None]:
    """Return each frame's output, or None where the model refuses it for a token out of range."""
    trial = {name: array.copy() for name, array in memory.items()}
    try:
        outputs = scorer.run(frames, np.array([len(frames)]), memory=trial)
    except IndexError:
        halves = np.array_split(frames, 2)
        return [None] if len(frames) == 1 else [y for half in halves for y in _feed(scorer, half, memory)]
    memory.update(trial)
    return list(outputs)


def stream_by_key(
    df: Any,
    model: Model,
    key_col: str,
    time_col: str,
    input_col: str,
    output_col: str = "output",
    *,
    expiry: timedelta | None = timedelta(hours=1),
    window: int | None = None,
    carry: bool = False,
) -> Any:
    """Run one stream of the model for each key of a streaming DataFrame that has one frame in each row.

    Each micro-batch is fed in the order of `time_col`, and the state lives in Spark's state store. The result
    has a row for each of them, with its key, its time, its output and a `status`:

    - "first": it began a stream, because its key is new or had been idle for `expiry` of processing time.
    - "next": it continued a stream.
    - "late": it is older than its key's state, so it was not fed in and has no output.
    - "invalid": its time or frame is null, or its frame has the wrong size, is not finite or holds a token out
      of range. Nor was it fed in.

    `window` and `carry` are those of `rnnstream.score`.
    """
    _check_ports(model)
    scorer = scorer_for(model, window, carry=carry)
    scorer.check_resumable()
    _check_columns(df, [key_col, time_col, input_col], [])
    _check_columns(df.select(key_col, time_col), [], [output_col, "status"])
    time_type = df.schema[time_col].dataType
    if not isinstance(time_type, types.TimestampType | types.TimestampNTZType | types.DateType | types.IntegralType):
        raise ValueError(f"{time_col!r} must be a timestamp, a date or an integer, got {time_type.simpleString()}.")
    if expiry is not None and expiry < timedelta(milliseconds=1):
        raise ValueError(f"expiry must be at least a millisecond, or None, got {expiry}.")
    lifetime = expiry // timedelta(milliseconds=1) if expiry else 0
    to_number, from_number = _time_conversions(time_type)

    def advance(key: Any, parts: Iterator[Any], saved: Any) -> Iterator[Any]:
        if saved.hasTimedOut:
            saved.remove()
            return
        rows = pd.concat(list(parts), ignore_index=True)
        times = np.array([-(2**63) if pd.isna(text) else int(text) for text in rows["time"]], np.int64)
        order = np.argsort(times, kind="stable")
        rows, times = rows.iloc[order], times[order]
        with np.errstate(over="ignore"):
            frames = [np.ravel(np.array(frame, float)).astype(model.dtype) for frame in rows["frame"]]
        valid = (times > -(2**63)) & [len(frame) == scorer.width and np.isfinite(frame).all() for frame in frames]
        now = saved.getCurrentProcessingTimeMs() if lifetime else 0
        # Spark times a key out only in a batch that has no row for it, and does not tell us its deadline.
        if saved.exists and now > read_safetensors(bytes(saved.get[0]))[1].get(DEADLINE, now):
            saved.remove()
        memory = scorer.restored(bytes(saved.get[0])) if saved.exists else scorer.fresh_memory(1)
        latest = saved.get[1] if saved.exists else -(2**63)
        fed = np.flatnonzero(valid & (times >= latest))
        outputs: list[Array | None] = [None] * len(rows)
        status = np.where(valid, "late", "invalid").astype(object)
        if len(fed):
            results = _feed(scorer, np.array([frames[row] for row in fed]), memory)
            for row, output in zip(fed, results, strict=True):
                outputs[row], status[row] = output, "invalid" if output is None else "next"
            fed = fed[status[fed] == "next"]
        if len(fed):
            status[fed[0]] = "next" if saved.exists else "first"
            latest = int(times[fed[-1]])
        if len(fed) or saved.exists:
            saved.update((scorer.saved(memory, {DEADLINE: np.array(now + lifetime)} if lifetime else {}), latest))
            if lifetime:
                saved.setTimeoutDuration(lifetime)
        yield rows[["key", "time"]].assign(output=pd.Series(outputs, rows.index, object), status=status)

    # The row's other columns stay out of pandas, which would turn their nulls into NaN.
    # So would an integer time, which therefore travels as text.
    rows = df.select(df[key_col].alias("key"), df[time_col].alias("time"), df[input_col].alias("frame"))
    rows = rows.selectExpr("key", f"CAST({to_number} AS STRING) AS time", "frame")
    added = [types.StructField("output", _frame_type(model)), types.StructField("status", types.StringType())]
    schema, timeout = types.StructType([*rows.schema[:2], *added]), "ProcessingTimeTimeout" if expiry else "NoTimeout"
    result = rows.groupBy("key").applyInPandasWithState(advance, schema, "state binary, time long", "append", timeout)
    result = result.withColumn("time", result["time"].cast("long"))
    return result.selectExpr("key", from_number, "output", "status").toDF(key_col, time_col, output_col, "status")
