"""Turns what callers pass into arrays and numbers, or says why it cannot."""

import operator
from collections.abc import Mapping
from numbers import Complex, Integral, Number, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Shape = tuple[int, ...]

FLOAT32: np.dtype[Any] = np.dtype(np.float32)
FLOAT64: np.dtype[Any] = np.dtype(np.float64)
# Where each layout has time and batch.
LAYOUTS = {"TNS": (0, 1), "NTS": (1, 0), "NST": (-1, 0)}
MOST_AXES = 64  # NumPy's own limit
# The driver converts these as it reads them.
_READABLE = frozenset({FLOAT32, FLOAT64, np.dtype(np.int64)})


def as_numbers(name: str, value: Any) -> Array:
    """Return `value` as an array of real numbers or booleans, without a copy where possible."""
    array: Array = value
    if type(value) is not np.ndarray:
        _check_means_its_numbers(name, value)
        if hasattr(value, "detach"):
            # A tensor that records gradients refuses to convert, and NumPy lacks most of the short floats.
            value = value.detach()
            value = value.float() if value.element_size() < 4 and value.is_floating_point() else value
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind in "fiub":
        return array
    if array.dtype == object:
        return _from_objects(name, array)
    if not np.can_cast(array.dtype, FLOAT32):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}.")
    return array.astype(FLOAT32)


def _check_means_its_numbers(name: str, value: Any, depth: int = 0) -> None:
    """Refuse what NumPy would convert without a word, but to other numbers than were meant."""
    if isinstance(value, list | tuple):
        if value and type(value[0]) not in (float, int) and depth < MOST_AXES:
            for item in value:
                if type(item) is not np.ndarray:
                    _check_means_its_numbers(name, item, depth + 1)
    elif isinstance(value, np.ndarray):
        if hasattr(value, "mask") and np.ma.is_masked(value):
            raise ValueError(
                f"{name} is a masked array that hides some values. To skip those frames, pass its .filled(0), "
                "with mask= True for the frames to keep."
            )
    elif not (hasattr(value, "__array__") or hasattr(value, "typecode") or isinstance(value, float | int)):
        try:
            untyped = memoryview(value).format[-1] in "Bbc"
        except TypeError:
            return
        if untyped:
            raise TypeError(f"{name} must be numbers, not raw bytes. Decode them first, as with numpy.frombuffer.")


def _from_objects(name: str, array: Array) -> Array:
    """Tables give Python objects where their columns differ in type, or can hold a missing value."""
    kinds = set(map(type, array.flat))
    for kind in kinds:
        # Decimal is a Number but not a Real.
        is_real = issubclass(kind, Real | np.bool_) or (issubclass(kind, Number) and not issubclass(kind, Complex))
        if not is_real:
            index, item = next(entry for entry in np.ndenumerate(array) if type(entry[1]) is kind)
            raise TypeError(f"{name} must hold real numbers, got {item!r:.60} at index {index}.")
    if kinds <= {bool, np.bool_}:
        return array.astype(bool)
    is_whole = all(issubclass(kind, Integral) for kind in kinds) and abs(array).max() < 2**63
    return array.astype(np.int64 if is_whole else FLOAT64)


def as_readable(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Return `value` as an array that the driver can read in place, converted to `dtype` only if need be."""
    array = as_numbers(name, value)
    return array if array.dtype in _READABLE and array.flags.aligned else array.astype(dtype)


def as_exact(name: str, value: Any, dtype: np.dtype[Any], *shapes: Shape) -> Array:
    """Return `value` as an aligned array of `dtype`, which must have one of `shapes` if any is given."""
    array = as_numbers(name, value)
    if shapes and array.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {array.shape}.")
    return array if array.dtype == dtype and array.flags.aligned else array.astype(dtype)


def as_count(name: str, value: Any, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}.")
    return count


def as_lengths(value: Any, steps: int, rows: int) -> Array:
    """Return `max_ts_length`, one number or one for each row, as the driver wants it."""
    lengths = as_numbers("max_ts_length", value)
    if lengths.shape not in ((), (rows,)):
        raise ValueError(f"max_ts_length must be one number or have shape ({rows},), got {lengths.shape}.")
    if lengths.dtype == bool:
        raise TypeError("max_ts_length must hold whole numbers, got booleans. Pass booleans as mask=.")
    if lengths.dtype.kind == "i" and lengths.ndim and rows:
        exact = lengths.astype(np.intp)
        # The usual case, in the calls that cost least.
        if exact.item(exact.argmin()) >= 0 and exact.item(exact.argmax()) <= steps:
            return exact
    valid = (lengths >= 0) & (lengths <= steps)
    if lengths.dtype.kind == "f":
        valid &= np.floor(lengths) == lengths
    if not valid.all():
        raise ValueError(f"max_ts_length must hold whole numbers from 0 to {steps}, got {lengths[~valid][0]}.")
    return np.full(rows, lengths, np.intp)


def as_mask(value: Any, shape: Shape, name: str = "mask") -> Array:
    mask = as_numbers(name, value)
    if mask.dtype != bool and mask.size:
        meaning = "a live frame" if name == "mask" else "a frame that starts afresh"
        raise TypeError(f"{name} must be boolean, True for {meaning}, got dtype {mask.dtype}.")
    if mask.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, that of the input without its features, got {mask.shape}.")
    return mask.astype(bool, copy=False)


def read_only(array: Array) -> Array:
    """Return a view that cannot be made writable again, of an array that nobody else holds."""
    array.flags.writeable = False
    return array.view()


def check_layout(layout: Any) -> str:
    name = getattr(layout, "name", layout)
    if not isinstance(name, str) or name.upper() not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, got {layout!r}.")
    return name.upper()


def by_name(argument: str, value: Any, names: list[str]) -> list[Any]:
    """Return an argument's array for each port. One port takes a bare array; several need a dict."""
    if not isinstance(value, Mapping):
        if len(names) > 1:
            raise TypeError(f"{argument} must be a dict with the keys {names}, got {type(value).__name__}.")
        return [value]
    if value.keys() != set(names):
        raise ValueError(f"{argument} must have the keys {names}, got {list(value)}.")
    return [value[name] for name in names]


def fits(given: Shape, frame: Shape) -> bool:
    """Whether `given` is `frame`, perhaps without some axes of length 1."""
    return given == frame or (len(given) < len(frame) and [n for n in given if n != 1] == [n for n in frame if n != 1])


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
