"""Finds each id's rows, in order of time."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array

MISSING = ("error", "skip", "pass")
# How text says that a value is missing, in lower case.
GAPS = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none"))
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


class Column(NamedTuple):
    """Of ids or times, as numbers that sort as they do."""

    name: str
    values: Array
    is_missing: Array
    # Of times that were text: their kind, and the exact time for each of the values.
    kind: str = ""
    times: Array = np.zeros(0)


class Groups(NamedTuple):
    lengths: Array  # of each id's sequence
    order: Array | None = None  # the rows that are fed in, id by id; None for all, as they stand

    @property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def rows_at(self, places: Array) -> Array:
        return places if self.order is None else self.order[places]

    def gathered(self, rows: Array) -> Array:
        return rows if self.order is None else rows.take(self.order, 0)

    def scattered(self, results: Array, count: int) -> Array:
        if self.order is None:
            return results
        rows = np.full((count, *results.shape[1:]), np.nan, results.dtype)
        rows[self.order] = results
        return rows


class Table(NamedTuple):
    """Rows as they stand in a table or a file."""

    values: Array  # the features, and then the columns of each input in `held`
    names: Sequence[str]  # of those columns, if they have any
    held: Mapping[str, int]  # the width of each input that holds for a whole sequence
    ids: list[Column]
    time: Column | None
    place: Callable[[int], str]  # of a row, for messages


def _numbered(labels: Iterable[Hashable]) -> tuple[Array, list[Any]]:
    """The number of each, in order of first appearance, and the distinct ones."""
    numbers: dict[Hashable, int] = {}
    return np.fromiter((numbers.setdefault(label, len(numbers)) for label in labels), np.intp), list(numbers)


def id_column(name: str, labels: Iterable[Hashable]) -> Column:
    """None is a missing one."""
    numbers, distinct = _numbered(labels)
    return Column(name, numbers, np.array([label is None for label in distinct], bool)[numbers])


def _moment(text: str) -> tuple[str, float]:
    """Its kind, and its value, which for a date or a time is in nanoseconds."""
    with suppress(ValueError):
        return "a number", int(text) if text.lstrip("+-").isdecimal() else float(text)
    is_clock, is_month = text[2:3] == ":", re.fullmatch(r"\d{4}-\d\d", text)
    time = datetime.fromisoformat(f"1970-01-01 {text}" if is_clock else f"{text}-01" if is_month else text)
    kind = "a time of day" if is_clock else "a time with a zone" if time.tzinfo else "a time without a zone"
    finer = re.search(r"[.,]\d{6}(\d{1,3})", text)
    microseconds = (time - (_EPOCH.replace(tzinfo=UTC) if time.tzinfo else _EPOCH)) // _MICROSECOND
    return kind, 1000 * microseconds + (int(finer[1].ljust(3, "0")) if finer else 0)


def time_column(name: str, texts: Iterable[str | None], place: Callable[[int], str]) -> Column:
    """Text has no order of its own, so each must be a number or in ISO 8601."""
    numbers, distinct = _numbered(texts)
    values, gaps, first_kind = np.zeros(len(distinct), object), np.zeros(len(distinct), bool), ""
    for index, text in enumerate(distinct):
        if text is None or text.strip().lower() in GAPS:
            gaps[index] = True
            continue
        try:
            kind, values[index] = _moment(text.strip())
        except ValueError:
            kind = ""
        first_kind = first_kind or kind
        if not kind or kind != first_kind:
            problem = f"{kind}, after {first_kind}" if kind else "neither a number nor a time like 2025-01-31 14:30"
            raise ValueError(f"{place(int(np.argmax(numbers == index)))}: {name!r} holds {text!r}, which is {problem}.")
    plain = np.array(values.tolist())
    times, ranks = np.unique(plain if (plain.astype(object) == values).all() else values, return_inverse=True)
    return Column(name, ranks[numbers], gaps[numbers], first_kind, times)


def complete_rows(
    values: Array, names: Sequence[str], keys: Sequence[Column], missing: str, place: Callable[[int], str], advice: str
) -> Array | None:
    """Which rows to feed in, or None for all. A value that is not finite is missing. `advice` says how to skip."""
    if missing not in MISSING:
        raise ValueError(f"missing must be one of {list(MISSING)}, got {missing!r}.")
    lacking = np.zeros(len(values), bool)
    # The extremes are finite only if all values are, and they need no array of flags.
    if missing != "pass" and values.size and not np.isfinite([values.min(), values.max()]).all():
        lacking = ~np.isfinite(values).all(1)
    faults = np.logical_or.reduce([lacking, *(key.is_missing for key in keys)])
    if not faults.any():
        return None
    if missing == "skip":
        return np.asarray(~faults)
    row = int(np.argmax(faults))
    name = next((repr(key.name) for key in keys if key.is_missing[row]), "")
    column = int(np.argmin(np.isfinite(values[row])))
    name = name or (repr(names[column]) if names else f"column {column + 1}")
    raise ValueError(f"{place(row)}: {name} is missing or not finite. {advice} leaves such rows out.")


def _grouped(count: int, ids: Sequence[Column], time: Column | None, chosen: Array | None) -> Groups:
    """Rows of one id and one time keep their order."""
    order = None if chosen is None else np.flatnonzero(chosen)
    keys = [key.values if order is None else key.values[order] for key in (*ids, *filter(None, [time]))]
    count = count if order is None else len(order)
    is_tied, is_sorted = np.ones(max(count - 1, 0), bool), True
    for key in keys:
        is_sorted = is_sorted and not (is_tied & (key[1:] < key[:-1])).any()
        is_tied &= key[1:] == key[:-1]
    if not is_sorted:
        sorter = np.lexsort(keys[::-1])
        order, keys = sorter if order is None else order[sorter], [key[sorter] for key in keys[: len(ids)]]
    is_first = np.arange(count) == 0
    for key in keys[: len(ids)]:
        is_first[1:] |= key[1:] != key[:-1]
    return Groups(np.diff(np.flatnonzero(is_first), append=count), order)


def _one_for_each_id(name: str, rows: Array, groups: Groups, place: Callable[[int], str]) -> Array:
    firsts = rows[groups.starts]
    if not (same := np.isclose(rows, np.repeat(firsts, groups.lengths, 0), 0, 0, equal_nan=True).all(1)).all():
        row = int(groups.rows_at(np.argmin(same, keepdims=True))[0])
        raise ValueError(f"{place(row)}: the input {name!r} holds for a whole sequence, but changes within its id.")
    return firsts


def as_sequences(table: Table, missing: str, advice: str) -> tuple[Groups, Array, dict[str, Array]]:
    """The groups, their frames, and each id's row of the inputs that hold for a whole sequence."""
    values, names, held, ids, time, place = table
    chosen = complete_rows(values, names, [*ids, time] if time else ids, missing, place, advice)
    groups, given, start = _grouped(len(values), ids, time, chosen), {}, values.shape[1] - sum(held.values())
    frames = groups.gathered(values[:, :start])
    for name, width in held.items():
        given[name] = _one_for_each_id(name, groups.gathered(values[:, start : start + width]), groups, place)
        start += width
    return groups, frames, given
