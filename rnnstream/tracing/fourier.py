"""Fourier transforms, as one split of Cooley and Tukey's: two small matrix products with twiddles between them.

At speech sizes that is a fifth to a tenth of the direct product's work, all of it in whole vectors, and it needs no
kernel or gradient of its own. A complex tensor is a list of its real part and, unless that is zero, its imaginary one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.common.limits import LARGEST_TENSOR, check_limit
from rnnstream.graph.weights import Constant
from rnnstream.tracing import indexing, sizes
from rnnstream.tracing.elementwise import add, apply, astype, multiply
from rnnstream.tracing.layout import as_tensor, broadcast_to, dtype_of, moveaxis, reshape, swapaxes
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.products import matmul
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import active

LANES, OVERHEAD = 16, 8000  # what the split costs besides its products, in multiply-adds


def _turns(rows: int, columns: int, period: int, sign: int) -> Array:
    check_limit("The size of a Fourier transform's matrix", 4 * rows * columns, LARGEST_TENSOR)
    return np.asarray(np.exp(sign * 2j * np.pi / period * (np.outer(np.arange(rows), np.arange(columns)) % period)))


def _as_real(matrix: Array) -> Array:
    """(part in, row, part out, column), to multiply from the right."""
    return np.array([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]]).swapaxes(1, 2)


def _width(n: int, inputs: int, outputs: int) -> int:
    """The first transform's size, for this many real numbers in and out. It is n where no split pays."""

    def cost(width: int) -> int:
        return (inputs * width + outputs * n // width) * 2 * math.ceil(width / LANES) * LANES // width + OVERHEAD

    best = min((width for width in range(2, min(n, 512)) if n % width == 0), key=cost, default=n)
    return best if cost(best) < inputs * outputs else n


def _resized(x: Any, size: int) -> Any:
    missing = size - sizes.as_int(x.shape[-1])
    return pad_along(x, -1, 0, missing) if missing > 0 else indexing.slice_along(x, -1, 0, size)


def _for_each(matrix: Array, x: Any) -> Any:
    """As a tensor, so that a product with it goes matrix by matrix, and nothing is gathered."""
    return broadcast_to(as_tensor(matrix), [*as_tensor(x).addresses.shape[:-2], *matrix.shape])


def transform(parts: Sequence[Any], n: int, sign: int, count: int, keeps: int = 2, scale: float = 1) -> list[Any]:
    """The first `count` terms of the transform of size n along the last axis, and the first `keeps` of their parts."""
    parts = [x if dtype_of(x).kind == "f" else astype(x, FLOAT32) for x in parts]
    lead, given = parts[0].shape[:-1], min(sizes.as_int(parts[0].shape[-1]), n)
    width = _width(n, len(parts) * given, keeps * count)
    height = n // width
    rows = math.ceil(given / height)
    x = indexing.concatenate([_resized(_resized(part, given), rows * height) for part in parts], -1)
    first = _as_real(scale * _turns(rows, width, width, sign))[: len(parts)]
    if height == 1:
        y = matmul(x, first[:, :, :keeps, :count].reshape(-1, keeps * count))
        return [indexing.slice_along(y, -1, k * count, (k + 1) * count) for k in range(keeps)]
    x = swapaxes(reshape(x, [*lead, len(parts) * rows, height]), -1, -2)
    x = reshape(matmul(x, _for_each(first.reshape(-1, 2 * width), x)), [*lead, height, 2, width])
    twiddles = _turns(height, width, n, sign)[:, None]
    x = add(multiply(x, twiddles.real.repeat(2, 1)), multiply(indexing.flip(x, -2), twiddles.imag * [[-1], [1]]))
    x, columns = reshape(x, [*lead, 2 * height, width]), math.ceil(count / width)
    second = _as_real(_turns(height, columns, height, sign))[:, :, :keeps].transpose(2, 3, 1, 0).reshape(-1, 2 * height)
    y = reshape(matmul(_for_each(second, x), x), [*lead, keeps, columns * width])
    return [_resized(indexing.take(y, k, -2), count) for k in range(keeps)]


def fft(
    parts: Sequence[Any], n: int | None, axis: int, inverse: bool, onesided: bool, norm: str | None = None
) -> list[Any]:
    """As NumPy's fft, ifft, rfft and irfft."""
    parts = [moveaxis(part, axis, -1) for part in parts]
    given = sizes.as_int(parts[0].shape[-1])
    n = (2 * given - 2 if inverse and onesided else given) if n is None else n
    if n < 1 or norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f"a Fourier transform cannot have the size {n} and the norm {norm!r}")
    scale = n**-0.5 if norm == "ortho" else 1 / n if inverse != (norm == "forward") else 1
    if inverse and onesided:
        # Every term but the first and the middle one stands for its mirror image too.
        terms = np.arange(min(given, n // 2 + 1))
        parts = [multiply(_resized(part, len(terms)), 1.0 + (2 * terms % n > 0)) for part in parts]
    count = n // 2 + 1 if onesided and not inverse else n
    results = transform(parts, n, 1 if inverse else -1, count, 1 if inverse and onesided else 2, scale)
    if len(parts) == 1 and len(results) == 2:
        # The first and the middle term are real. Rounding would otherwise choose between the angles pi and -pi.
        results[1] = apply("keep", results[1], 1.0 * (2 * np.arange(count) % n > 0))
    return [moveaxis(part, -1, axis) for part in results]


def instead_of_product(rows: Array, w: Constant) -> Tensor | None:
    """rows @ w, if `w` is a window times the cosines and then the sines of a transform, to float32's rounding."""
    n, count = rows.shape[1], w.shape[-1] // 2
    if w.shape[-1] != 2 * (n // 2 + 1) or _width(n, n, 2 * count) == n:
        return None
    matrix = active().numbers(w).reshape(n, 2, count)
    window = matrix[:, 0, :1]
    for sign in -1, 1:
        basis = window * _turns(n, count, n, sign)
        if (abs(matrix - np.stack([basis.real, basis.imag], 1)) <= 2e-7 * abs(window[:, None])).all():
            parts = transform([multiply(Tensor(rows), window[:, 0].copy())], n, sign, count)
            return indexing.concatenate(parts, -1)  # type: ignore[no-any-return]
    return None
