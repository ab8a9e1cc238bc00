"""Settles the axes of a program's inputs from what it declares and what the caller says."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, as_count
from rnnstream.tracing.source import Input


class Declared(NamedTuple):
    dtype: np.dtype[Any] | None  # None unless it is a tensor
    shape: tuple[int | str, ...] | None  # a free size has its name, which may be ""

    @property
    def free(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape or ()) if isinstance(size, str)]


@dataclass(frozen=True)
class Request:
    """The arguments of `load`."""

    state: Mapping[str, str] | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Any] = field(default_factory=dict)
    time_axis: int | Mapping[str, int] | None = None

    def arguments(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if value is not None and (value != {} or name == "state")
        }

    def check_names(self, known: Collection[str], listed: list[str]) -> None:
        timed = self.time_axis if isinstance(self.time_axis, Mapping) else {}
        for argument, names in (vars(self) | {"time_axis": timed}).items():
            if not isinstance(names or {}, Mapping):
                raise TypeError(f"{argument} must be a dict by input name, got {names!r}.")
            if unknown := [name for name in names or () if name not in known]:
                raise ValueError(f"{argument} names {unknown}, but the inputs are {listed}.")


class OpenShapeError(ValueError):
    pass


def settle(declared: Mapping[str, Declared], request: Request, untimed: Collection[str]) -> tuple[list[Input], bool]:
    """Return the inputs, and whether the batch is fixed to one row. A single `time_axis` passes over `untimed`.

    An input's one free axis other than time becomes the batch, which the trace then has to prove.
    """
    times = _time_axes(declared, request, untimed)
    shapes, clocks = _sized(declared, request, times), dict[object, int]()
    free = {
        name: [a for a, n in enumerate(shape) if isinstance(n, str) and a != times.get(name)]
        for name, shape in shapes.items()
    }
    if open_shapes := {name: shapes[name] for name, axes in free.items() if len(axes) > 1}:
        listing = " and ".join(f"{name!r} is {tuple(size or '?' for size in s)}" for name, s in open_shapes.items())
        raise OpenShapeError(f"The file leaves a shape open: {listing}.")
    inputs, batch_is_one = [], not any(free.values())
    for name, shape in shapes.items():
        time, dtype = times.get(name), declared[name].dtype or FLOAT32
        batch = (
            _unit_batch_axis(declared[name], shape, time) if batch_is_one and times else next(iter(free[name]), None)
        )
        sizes = tuple(size if isinstance(size, int) else int(axis != time) for axis, size in enumerate(shape))
        # Lengths are tied by their names. The trace ties any others that must be equal.
        clock = 0 if time is None else clocks.setdefault(shape[time] or (name,), len(clocks))
        inputs.append(Input(name, sizes, dtype, time, batch, clock))
    return inputs, batch_is_one


def _unit_batch_axis(declared: Declared, shape: tuple[int | str, ...], time: int | None) -> int | None:
    """Where a batch of several rows goes, in a program for one row. Each row runs alone, wherever that is."""
    units = [axis for axis, size in enumerate(shape) if size == 1 and axis != time]
    if chosen := [axis for axis in units if axis in declared.free]:
        return chosen[0]
    if time is None:
        return max((axis for axis in units if axis < max(len(shape) - 1, 1)), default=None)
    has_features = len(shape) > 2 or (declared.dtype or FLOAT32).kind != "f"
    return int(not time) if int(not time) in units and (time or has_features) else None


def _time_axes(declared: Mapping[str, Declared], request: Request, untimed: Collection[str]) -> dict[str, int]:
    wanted, axes = request.time_axis, {}
    if wanted is None:
        return {}
    for name, (_, shape) in declared.items():
        rank = len(request.shapes.get(name, shape or ()))
        axis = wanted.get(name) if isinstance(wanted, Mapping) else None if name in untimed else wanted
        if axis is not None and -rank <= as_count("time_axis", axis, -64) < rank:
            axes[name] = int(axis) % rank
        elif axis is not None and (isinstance(wanted, Mapping) or len(declared) == 1):
            raise ValueError(f"Input {name!r} has {rank} axes, and time_axis names none of them.")
    if not axes:
        raise ValueError("No input is left to carry the time axis.")
    if isinstance(wanted, Mapping):
        return axes
    # One number applies to the inputs that can be as long as the others.
    lengths = {name: shape[axis] if (shape := declared[name].shape) else "" for name, axis in axes.items()}
    lead = next((name for name in axes if isinstance(lengths[name], str)), next(iter(axes)))
    shape = declared[lead].shape or ()
    others = {size for size in shape if isinstance(size, str)} - {lengths[lead], ""}

    def has_time(name: str) -> bool:
        if isinstance(lengths[name], str):
            return lengths[name] not in others
        is_alike = lengths[name] == lengths[lead] or len(declared[name].shape or ()) == len(shape)
        return isinstance(lengths[lead], int) and is_alike

    return {name: axis for name, axis in axes.items() if has_time(name)}


def _sized(
    declared: Mapping[str, Declared], request: Request, times: Mapping[str, int]
) -> dict[str, tuple[int | str, ...]]:
    """With the sizes in `request.shapes`. They reach other inputs by name, and a batch size any lone free axis."""
    named: dict[int | str, int] = {}
    shapes: dict[str, tuple[int | str, ...]] = {}
    batch = None
    for name in declared.keys() & request.shapes.keys():
        sizes = [as_count(f"A size in shapes[{name!r}]", size) for size in request.shapes[name]]
        own = declared[name].shape or ("",) * len(sizes)
        if len(own) != len(sizes) or any(isinstance(a, int) and a != b for a, b in zip(own, sizes, strict=True)):
            raise ValueError(f"shapes[{name!r}] is {tuple(sizes)}, but the file declares {own}.")
        free = [axis for axis, size in enumerate(own) if isinstance(size, str) and axis != times.get(name)]
        named |= {own[axis]: sizes[axis] for axis in free if own[axis]}
        batch = sizes[free[0]] if free[:1] == [int(times.get(name) == 0)] else batch
        shapes[name] = tuple(sizes[axis] if axis in free else size for axis, size in enumerate(own))
    for name, (_, shape) in declared.items():
        if name not in shapes:
            if shape is None:
                raise OpenShapeError(f"The file does not give the shape of {name!r}.")
            own = tuple(named.get(size, size) for size in shape)
            free = [axis for axis, size in enumerate(own) if isinstance(size, str) and axis != times.get(name)]
            shapes[name] = tuple(batch if batch and free == [axis] else size for axis, size in enumerate(own))
    return {name: shapes[name] for name in declared}
