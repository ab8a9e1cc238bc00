"""Reads the arguments of `run` and `vjp`: layouts, one sequence or a batch, lengths and masks."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, Shape, as_lengths, as_mask, as_readable
from rnnstream.graph.frame import Port

# Where each layout has time and batch.
LAYOUTS = {"TNS": (0, 1), "NTS": (1, 0), "NST": (-1, 0)}


def check_layout(layout: Any) -> str:
    name = getattr(layout, "name", layout)
    if not isinstance(name, str) or name.upper() not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, got {layout!r}.")
    return name.upper()


def by_port(argument: str, value: Any, ports: list[Port]) -> list[Any]:
    """Return an argument's array for each port. One port takes a bare array; several need a dict."""
    names = [port.name for port in ports]
    if not isinstance(value, Mapping):
        if len(ports) > 1:
            raise TypeError(f"{argument} must be a dict with the keys {names}, got {type(value).__name__}.")
        return [value]
    if value.keys() != set(names):
        raise ValueError(f"{argument} must have the keys {names}, got {list(value)}.")
    return [value[name] for name in names]


def fits(given: Shape, frame: Shape) -> bool:
    """Whether `given` is `frame`, perhaps without some axes of length 1."""
    return given == frame or (len(given) < len(frame) and [n for n in given if n != 1] == [n for n in frame if n != 1])


@lru_cache(1024)
def features(port: Port) -> Shape:
    """A frame's shape in a batch, where the batch takes the place of the file's own batch axis."""
    if port.batch_axis is None:
        return port.shape
    axis = port.batch_axis - (port.time_axis is not None and port.time_axis < port.batch_axis)
    return port.shape[:axis] + port.shape[axis + 1 :]


def time_first(array: Array, time: int, batch: int | None) -> Array:
    """View an array as (time, row, ...)."""
    if batch is None:
        return (np.moveaxis(array, time, 0) if time else array)[:, None]
    if (time, batch) == (0, 1):
        return array
    if (time, batch) == (1, 0):
        return array.swapaxes(0, 1)
    time %= array.ndim
    return array.transpose(time, batch, *[axis for axis in range(array.ndim) if axis not in (time, batch)])


class Sequences:
    """One call's inputs as (time, row, feature) arrays, and the way back to the caller's layout."""

    __slots__ = ("as_in_file", "batch", "inputs", "lengths", "mask", "rows", "steps", "time")

    def __init__(
        self,
        ports: list[Port],
        x: Any,
        layout: str | None,
        default_layout: str,
        max_ts_length: Any,
        mask: Any,
        dtype: np.dtype[Any],
    ) -> None:
        arrays = [x] if type(x) is np.ndarray and len(ports) == 1 else by_port("x", x, ports)
        first = as_readable("x", arrays[0], dtype)
        self.as_in_file = layout is None and ports[0].time_axis is not None and first.ndim == len(ports[0].shape) + 1
        layout = default_layout if layout is None else check_layout(layout)
        self.time, self.batch = self._axes(ports[0], first.shape, layout)
        self.steps, self.rows = first.shape[self.time], 1 if self.batch is None else first.shape[self.batch]
        self.inputs = [self.frames("x", first, ports[0])]
        for port, array in zip(ports[1:], arrays[1:], strict=True):
            self.inputs.append(self.frames(f"x[{port.name!r}]", as_readable(port.name, array, dtype), port))
        self.lengths = None if max_ts_length is None else as_lengths(max_ts_length, self.steps, self.rows)
        self.mask = None if mask is None else self._time_first_mask(mask)

    def _axes(self, port: Port, shape: Shape, layout: str) -> tuple[int, int | None]:
        if self.as_in_file and port.time_axis is not None:
            return port.time_axis, port.batch_axis
        time, batch = LAYOUTS[layout]
        frame, rest = features(port), shape[1:-1] if time < 0 else shape[2:]
        if len(shape) >= 2 and rest == frame:
            return time, batch
        if shape and fits(shape[1:], port.shape):
            return 0, None
        # (T, N) is not taken for a batch of one-feature frames: it is likelier to have the wrong features.
        if len(shape) > 2 and fits(rest, port.shape):
            return time, batch
        names = {"T": ["steps"], "N": ["batch"], "S": list(map(str, frame))}
        batched = ", ".join(size for letter in layout for size in names[letter])
        single = ", ".join(["steps", *map(str, port.shape)])
        hint = " For a single frame, pass x[None]." if fits(shape, port.shape) else ""
        raise ValueError(f"x must have shape ({batched}) in layout {layout}, or ({single}), got {shape}.{hint}")

    def _axes_of(self, port: Port) -> tuple[int, int | None]:
        if self.as_in_file and port.time_axis is not None:
            if port.batch_axis is None and self.rows != 1:
                # The file folds the batch into its time axis, so keep the input's order of the two.
                return (port.time_axis, port.time_axis + 1) if self.time == 0 else (port.time_axis + 1, 0)
            return port.time_axis, port.batch_axis
        return self.time, self.batch

    def frames(self, name: str, array: Array, port: Port) -> Array:
        time, batch = self._axes_of(port)
        if (
            (time, batch) == (0, 1)
            and array.shape == (self.steps, self.rows, math.prod(port.shape))
            and len(features(port)) == 1
        ):
            return array
        if array.ndim > max(time, batch or 0):
            ordered = time_first(array, time, batch)
            if ordered.shape[:2] == (self.steps, self.rows) and fits(ordered.shape[2:], port.shape):
                return ordered if ordered.ndim == 3 else ordered.reshape(self.steps, self.rows, math.prod(port.shape))
        raise ValueError(f"{name} must have shape {self.shape_of(port)}, got {array.shape}.")

    def _time_first_mask(self, mask: Any) -> Array:
        if self.batch is None:
            mask = as_mask(mask, (self.steps,))[:, None]
        elif 0 <= self.time < self.batch:
            mask = as_mask(mask, (self.steps, self.rows))
        else:
            mask = as_mask(mask, (self.rows, self.steps)).T
        return np.ascontiguousarray(mask).view(np.uint8)

    def shape_of(self, port: Port, collapsed: bool = False) -> Shape:
        """The shape in which the caller sees a port's frames."""
        if collapsed:
            axis, frame = (port.batch_axis or 0) * self.as_in_file, features(port)
            if self.batch is None or (self.as_in_file and port.batch_axis is None and self.rows == 1):
                return port.shape
            return (*frame[:axis], self.rows, *frame[axis:])
        time, batch = self._axes_of(port)
        if batch is None:
            return (*port.shape[:time], self.steps, *port.shape[time:])
        shape = list(features(port))
        for axis, size in sorted([(time % (len(shape) + 2), self.steps), (batch, self.rows)]):
            shape.insert(axis, size)
        return tuple(shape)

    def new_output(self, port: Port, collapsed: bool, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """Return an array for the caller, and the same memory as (time, row, feature)."""
        size = math.prod(port.shape)
        if not collapsed and self._axes_of(port) == (0, 1):
            frames = np.empty((self.steps, self.rows, size), dtype)
            return frames.reshape(self.steps, self.rows, *features(port)), frames
        if collapsed or len(features(port)) > 1:
            frames = (
                np.zeros((1, self.rows, size), dtype) if collapsed else np.empty((self.steps, self.rows, size), dtype)
            )
            return self.restore(frames, port, collapsed), frames
        result = np.empty(self.shape_of(port), dtype)
        frames = time_first(result, *self._axes_of(port))
        return result, frames if frames.ndim == 3 else frames.reshape(self.steps, self.rows, size)

    def restore(self, frames: Array, port: Port, collapsed: bool = False) -> Array:
        """View (time, row, feature) frames in the caller's layout."""
        time, batch = self._axes_of(port)
        if collapsed and self.as_in_file and port.batch_axis:
            return np.moveaxis(frames.reshape(self.rows, *features(port)), 0, port.batch_axis)
        if collapsed or (time, batch) in ((0, 1), (0, None)):
            return frames.reshape(self.shape_of(port, collapsed))
        if batch is None:
            return np.moveaxis(frames.reshape(self.steps, *port.shape), 0, time)
        return np.moveaxis(frames.reshape(self.steps, self.rows, *features(port)), (0, 1), (time, batch))
