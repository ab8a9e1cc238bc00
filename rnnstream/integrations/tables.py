"""Scores pandas, Polars and Arrow tables, which Narwhals reads."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, by_name
from rnnstream.common.extras import require
from rnnstream.models.backprop import one_or_all
from rnnstream.models.model import Model
from rnnstream.scoring import grouping
from rnnstream.scoring.choice import Window, scorer_for
from rnnstream.scoring.grouping import Column
from rnnstream.scoring.scorer import by_port

SLICE = 2**16  # rows that are converted at a time


def _place(row: int) -> str:
    return f"Row {row} of the table, counted from 0"


def _listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


def numbers(table: Any, names: Sequence[str], dtype: np.dtype[Any]) -> Array:
    """Columns of a Narwhals table as a matrix, with NaN for null."""
    nw, columns = require("narwhals", "tables"), [table.get_column(name) for name in names]
    for column in columns:
        if not (column.dtype.is_numeric() or column.dtype == nw.Boolean or column.null_count() == len(column)):
            raise TypeError(f"The column {column.name!r} must hold numbers, got {column.dtype}.")
    arrays = [(c if c.dtype.is_float() else c.cast(nw.Float64)).to_numpy() for c in columns]
    matrix, rows = np.empty((len(table), len(names)), dtype), max(SLICE // max(len(names), 1), 1)
    with np.errstate(over="ignore"):
        for start in range(0, len(table), rows):
            for index, array in enumerate(arrays):
                matrix[start : start + rows, index] = array[start : start + rows]
    return matrix


def _key(column: Any, is_time: bool) -> Column:
    nw, kind, is_null = require("narwhals", "tables"), column.dtype, column.is_null().to_numpy().astype(bool)
    if kind in (nw.Datetime, nw.Date):
        column = column.dt.timestamp("ns" if getattr(kind, "time_unit", "") == "ns" else "us")
    elif kind == nw.Duration:
        column = column.dt.total_nanoseconds()
    if column.dtype.is_integer() or column.dtype.is_float():
        values = (column.fill_null(0) if is_null.any() else column).to_numpy()
        return Column(column.name, values, is_null | np.isnan(values))
    parts = (zip(column[at : at + SLICE].to_list(), is_null[at:], strict=False) for at in range(0, len(column), SLICE))
    labels = (None if null else label for label, null in chain.from_iterable(parts))
    if is_time:
        return grouping.time_column(column.name, (None if x is None else str(x) for x in labels), _place)
    return grouping.id_column(column.name, labels)


def score(
    model: Model,
    table: Any,
    columns: Sequence[str] | Mapping[str, Sequence[str]] | str,
    *,
    by: Sequence[str] | str | None = None,
    time: str | None = None,
    window: Window = None,
    missing: str = "error",
    threads: int = 1,
    carry: bool = False,
) -> Any:
    """Return an array with a result for each row of a table, in the table's order. Several outputs are a dict.

    A causal model streams through each id's rows, a last-step model gets the window that ends at each row,
    and any other gets each id's whole sequence. A row without a result is NaN.

    Parameters
    ----------
    table : pandas.DataFrame, polars.DataFrame or pyarrow.Table
    columns : list of str, or a dict of such lists by input
        The features, in the model's order.
    by : str or list of str, optional
        The columns that tell sequences apart. Without them the table is one sequence.
    time : str, optional
        The column that orders each sequence. By default that is the table's order.
    window : int or "all", optional
        The rows in a window. By default, the length that a last-step model's file states.
    missing : {"error", "skip", "pass"}
        A null, NaN or infinity is an error, or its row is not fed in, or the model gets it.
    threads : int
        The most threads to use. The result does not depend on it.
    carry : bool
        Stream a last-step model, in place of sliding its window.
    """
    nw, scorer = require("narwhals", "tables"), scorer_for(model, window, threads, carry)
    kind, ports = type(table).__name__, model.inputs | model.given
    if not isinstance(table := nw.from_native(table, pass_through=True), nw.DataFrame):
        raise TypeError(f"table must be a pandas, Polars or Arrow table, got {kind}. For a lazy one, call collect().")
    names = dict(zip(ports, map(_listed, by_name("columns", columns, list(ports))), strict=True))
    features, ids = list(chain(*names.values())), _listed(by)
    if unknown := [name for name in (*features, *ids, *_listed(time)) if name not in table.columns]:
        raise ValueError(f"The table has no column {unknown}; it has {table.columns}.")
    for name, shape in ports.items():
        if len(names[name]) != np.prod(shape):
            raise ValueError(f"The input {name!r} takes {np.prod(shape)} columns, got {len(names[name])}.")
    if len(times := _listed(time)) > 1:
        raise ValueError(f"time must be one column, got {time}.")
    rows = grouping.Table(
        values=numbers(table, features, model.dtype),
        names=features,
        held={name: len(names[name]) for name in model.given},
        ids=[_key(table.get_column(name), False) for name in ids],
        time=_key(table.get_column(times[0]), True) if times else None,
        place=_place,
    )
    groups, frames, given = grouping.as_sequences(rows, missing, 'missing="skip"')
    del rows  # the frames are a sorted copy
    return one_or_all(by_port(scorer.outputs, groups.scattered(scorer.run(frames, groups.lengths, given), len(table))))
