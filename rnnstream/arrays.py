"""Turns what callers pass into arrays and numbers, or says why it cannot."""

import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32: np.dtype[Any] = np.dtype(np.float32)
FLOAT64: np.dtype[Any] = np.dtype(np.float64)
# The driver converts these as it reads them.
_READABLE = frozenset({FLOAT32, FLOAT64, np.dtype(np.int64)})


def as_numbers(name: str, value: Any) -> Array:
    """Return `value` as an array of real numbers or booleans, without a copy where possible."""
    if type(value) is not np.ndarray:
        if isinstance(value, (bytes, bytearray)):
            raise TypeError(f"{name} must be numbers, not raw bytes. Decode them first, as with numpy.frombuffer.")
        try:
            # A tensor that records gradients refuses to convert until it is detached.
            value = np.asarray(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if value.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value  # type: ignore[no-any-return]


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


def as_mask(value: Any, shape: Shape) -> Array:
    mask = as_numbers("mask", value)
    if mask.dtype != bool and mask.size:
        raise TypeError(f"mask must be boolean, True for a live frame, got dtype {mask.dtype}.")
    if mask.shape != shape:
        raise ValueError(f"mask must have shape {shape}, that of the input without its features, got {mask.shape}.")
    return mask.astype(bool, copy=False)


def read_only(array: Array) -> Array:
    """Return a view that cannot be made writable again, of an array that nobody else holds."""
    array.flags.writeable = False
    return array.view()
