"""What the ops share: reading their arguments, and keeping a cell op's plan from call to call."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, LAYOUTS, Array, Shape, as_exact, as_numbers, time_first
from rnnstream.engine.core.records import Form
from rnnstream.engine.single_step import SingleStep
from rnnstream.models.lone_cell import LoneCell


def read_x(x: Any, axes: str) -> Array:
    """Return `x` in the dtype that the op computes in. `axes` has a letter for each."""
    array = as_numbers("x", x)
    if array.ndim != len(axes) or not array.shape[axes.index("S")]:
        names = ", ".join({"T": "steps", "N": "batch", "S": "inputs"}[axis] for axis in axes)
        raise ValueError(f"x must have shape ({names}), got {array.shape}.")
    return as_exact("x", array, FLOAT64 if array.dtype.kind == "f" and array.itemsize >= 8 else FLOAT32)


def as_frames(array: Array, layout: str) -> Array:
    return time_first(array, *LAYOUTS[layout])


def in_layout(frames: Array, layout: str) -> Array:
    """The inverse of `as_frames`."""
    return frames if layout == "TNS" else frames.transpose(["TNS".index(axis) for axis in layout])


def vector(name: str, value: Any, dtype: np.dtype[Any], *shapes: Shape) -> Array | None:
    """An optional bias or peephole, contiguous as the kernels need it."""
    return None if value is None else np.ascontiguousarray(as_exact(name, value, dtype, *shapes))


def state_copy(name: str, value: Any, dtype: np.dtype[Any], shape: Shape) -> Array:
    return np.zeros(shape, dtype) if value is None else as_exact(name, value, dtype, shape).copy()


def gate_matrix(name: str, value: Any, dtype: np.dtype[Any], gates: int, ndim: int = 2) -> tuple[Array, int]:
    """Return a matrix whose columns are blocks of gates, and the number of units."""
    array = as_exact(name, value, dtype)
    if array.ndim != ndim or not array.size or array.shape[-1] % gates:
        raise ValueError(f"{name} must have shape ({'2, ' * (ndim - 2)}rows, {gates} * units), got {array.shape}.")
    return array, array.shape[-1] // gates


def check_type[Kind](name: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {kind.__name__}, got {type(value).__name__}.")
    return value


class CellWeights:
    """A frozen dataclass of arrays, which a cell op reads in place."""

    @cached_property
    def _steps(self) -> dict[Hashable, SingleStep]:
        return {}

    def _single_step(self, key: Hashable, dtype: np.dtype[Any], cell: LoneCell) -> SingleStep:
        """Build the step, and keep it only if it reads every array in place and so cannot go stale."""
        step = SingleStep(cell.plan(dtype.itemsize, Form.PLAIN))
        arrays = [value for name, value in vars(self).items() if value is not None and name != "_steps"]
        if all(type(a) is np.ndarray and a.dtype == dtype and a.flags.c_contiguous and a.flags.aligned for a in arrays):
            if len(self._steps) > 8:
                self._steps.clear()
            self._steps[key] = step
        return step

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_steps"}
