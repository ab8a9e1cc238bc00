"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.graph.stateless import PairProduct, Product
from rnnstream.graph.weights import Constant, derive
from rnnstream.tracing import layout, reductions, sizes
from rnnstream.tracing.elementwise import as_truth, exact, multiply, wrapped
from rnnstream.tracing.layout import as_tensor, expand_dims, reshape, transpose
from rnnstream.tracing.subscripts import getitem
from rnnstream.tracing.tensor import Operand, Tensor, memory_order
from rnnstream.tracing.tracer import FIRST, SECOND, ZERO, active, select

# Groups narrower than a vector gain nothing by staying apart, while one block-diagonal matrix is small.
NARROW_GROUP, SMALL_MATRIX = 16, 2**16


def product(rows: Array, w: Constant, bias: Constant | None = None) -> Array:
    """rows @ w + bias, on a matrix of addresses. With three axes, `w` holds the blocks of a diagonal."""
    tracer, columns = active(), math.prod(w.shape[:-2]) * w.shape[-1]
    if w.ndim == 3 and (groups := w.shape[0]) > 1 and w.shape[2] < NARROW_GROUP and w.size * groups <= SMALL_MATRIX:
        w = multiply(reshape(w, [groups, -1, 1, w.shape[2]]), np.eye(groups, dtype=FLOAT32)[:, None, :, None])
    w = w if w.ndim == 3 and w.shape[0] > 1 else reshape(w, [rows.shape[1], columns])
    is_used = rows != ZERO
    if not is_used.any():
        return np.broadcast_to(tracer.lift(np.zeros(columns) if bias is None else bias), (len(rows), columns))
    if w.ndim == 2:
        # Columns that are only ever padding go. The rest, and the rows, follow memory.
        kept = np.flatnonzero(is_used.any(0))
        kept = kept[np.argsort(rows[np.argmax(is_used.sum(1)), kept], kind="stable")]
        rows, w = rows[:, kept], select(w, kept)
    order = np.argsort(rows[:, 0], kind="stable") if (rows[:, 0] != ZERO).all() else np.arange(len(rows))
    (result,) = tracer.emit(Product(x=FIRST, w=w, bias=bias), [rows[order]], columns)
    return result[np.argsort(order)]


def _contracted(a: Array | Constant, b: Array | Constant, constant: tuple[bool, bool]) -> Array:
    """(groups, m, k) @ (groups, k, n). Each is addresses, unless it is `constant`."""
    (groups, m, k), n = a.shape, b.shape[2]
    if constant[0]:
        return _contracted(transpose(b, [0, 2, 1]), transpose(a, [0, 2, 1]), (False, True)).swapaxes(1, 2)
    assert isinstance(a, np.ndarray)
    if constant[1]:
        return product(a.swapaxes(0, 1).reshape(m, groups * k), b).reshape(m, groups, n).swapaxes(0, 1)
    if not k:
        return np.full((groups, m, n), ZERO, np.int64)
    assert isinstance(b, np.ndarray)
    # A constant is laid out anew, in whichever order is asked for.
    turns_a, turns_b = (
        min(x.shape[1:]) > 1 and memory_order(x[0]) == [1, 0] and not active().is_constant(x) for x in (a, b)
    )
    operands = [(x.swapaxes(1, 2) if turns else x).reshape(groups, -1) for x, turns in ((a, turns_a), (b, turns_b))]
    node = PairProduct(a=FIRST, b=SECOND, depth=k, turns_a=turns_a, turns_b=turns_b)
    return active().emit(node, operands, m * n)[0].reshape(groups, m, n)


def _pair(a: Operand, b: Operand, summed: list[int]) -> Any:
    """Two operands of one rank that broadcast. Multiply them and sum over these axes, which stay with length 1."""
    constant = [not isinstance(x, Tensor) and not sizes.is_symbolic(x) for x in (a, b)]
    facts: Tensor | None = None
    arrays: list[Any] = [a, b]
    if not all(constant):
        # A constant may be too large for addresses. To align it, its shape is enough, as long as no step meets it.
        shapes = [
            Tensor(np.broadcast_to(np.int64(-1), x.shape)) if fixed else exact(as_tensor(x))
            for x, fixed in zip(arrays, constant, strict=True)
        ]
        tensors = layout.aligned(shapes)
        facts, arrays = (
            tensors[0],
            [x if fixed else t.addresses for x, t, fixed in zip(arrays, tensors, constant, strict=True)],
        )
    first, second = (array.shape for array in arrays)
    shape = np.broadcast_shapes(first, second)
    lone = [axis for axis in summed if first[axis] != second[axis]]
    if lone:
        a, b = (reductions.sum(x, [axis for axis in lone if x.shape[axis] != 1], True) for x in (a, b))
        return _pair(a, b, summed)
    others = [axis for axis in range(len(shape)) if axis not in summed]
    groups = [axis for axis in others if first[axis] == second[axis]]
    rows, columns = (
        [axis for axis in others if mine[axis] != theirs[axis] == 1]
        for mine, theirs in ((first, second), (second, first))
    )

    def grouped(array: Any, *parts: list[int]) -> Any:
        order = [axis for part in parts for axis in part]
        moved = transpose(array, order + [axis for axis in range(len(shape)) if axis not in order])
        return reshape(moved, [math.prod(shape[axis] for axis in part) for part in parts])

    left, right = grouped(arrays[0], groups, rows, summed), grouped(arrays[1], groups, summed, columns)
    result = (
        derive("matmul", None, left, right) if facts is None else _contracted(left, right, (constant[0], constant[1]))
    )
    order = groups + rows + columns + summed
    result = transpose(
        reshape(result, [1 if axis in summed else shape[axis] for axis in order]), np.argsort(order).tolist()
    )
    if facts is None:
        return result
    dtype = np.result_type(*map(layout.dtype_of, (a, b)))
    y = facts.holding(result, dtype)
    if any(place.axis in summed for place in y.places):
        y = reductions.sum(y.changed(dtype=FLOAT32), summed, True).changed(dtype=dtype)
    return as_truth(y.changed(dtype=FLOAT32)) if dtype.kind == "b" else wrapped(y)


def contract(operands: Sequence[Operand], labels: Sequence[Sequence[int]], output: Sequence[int]) -> Any:
    """As `numpy.einsum`, with a list of labels for each operand."""
    names = list(dict.fromkeys([*output, *(name for some in labels for name in some)]))
    spread = []
    for x, some in zip(operands, map(list, labels), strict=True):
        if len(some) != x.ndim:
            raise ValueError(f"an operand of shape {x.shape} has {len(some)} labels")
        for name in {name for name in some if some.count(name) > 1}:
            axes = [axis for axis, other in enumerate(some) if other == name]
            x = layout.moveaxis(x, axes, range(len(axes)))
            x, some = (
                getitem(x, (np.arange(sizes.as_int(x.shape[0])),) * len(axes)),
                [name, *(n for n in some if n != name)],
            )
        x = transpose(x, sorted(range(x.ndim), key=lambda axis: names.index(some[axis])))
        spread.append((expand_dims(x, [axis for axis, name in enumerate(names) if name not in some]), set(some)))
    result, inner = spread[0][0], range(len(output), len(names))
    for index, (x, _) in enumerate(spread[1:], 1):
        later = {name for _, some in spread[index + 1 :] for name in some}
        result = _pair(result, x, [axis for axis in inner if names[axis] not in later])
    return reductions.sum(result, inner) if len(spread) == 1 else layout.squeeze(result, inner)


def einsum(equation: str, *operands: Operand) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms, letters = inputs.split(","), sorted(set(filter(str.isalpha, inputs)))
    hidden = [x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(letter for letter in letters if inputs.count(letter) == 1)

    def labels(term: str, count: int) -> list[int]:
        head, dots, tail = term.partition("...")
        middle = range(len(letters) + max(hidden) - count, len(letters) + max(hidden)) if dots else ()
        return [*map(letters.index, head), *middle, *map(letters.index, tail)]

    return contract(operands, list(map(labels, terms, hidden, strict=False)), labels(output, max(hidden)))


def matmul(a: Operand, b: Operand) -> Any:
    m, k, n = 0, 1, 2
    if not (a.ndim and b.ndim) or (sizes.declared(a.shape[-1]) == 1) != (sizes.declared(b.shape[-2:][0]) == 1):
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = list(range(3, 1 + max(a.ndim, b.ndim)))
    left, right = ([*batch, *pair][-x.ndim :] for x, pair in ((a, (m, k)), (b, (k, n))))
    right = [k] if right == [n] else right
    return contract([a, b], [left, right], batch + [m] * (m in left) + [n] * (n in right))
