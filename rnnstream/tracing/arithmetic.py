"""Elementwise functions, products, reductions and recurrences on traced tensors.

Each lays its result out in the order in which its operand lies in memory, so chains of them need no copies.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_VOCABULARY, check_limit
from rnnstream.graph.frame import IDENTITY, Formula
from rnnstream.graph.steps import cell_state_size
from rnnstream.tracing.tracer import (
    PLACE,
    TIME_SHIFT,
    UNKNOWABLE,
    ZERO,
    Memory,
    NotFrameWiseError,
    Operand,
    Tensor,
    Tracer,
)

LARGEST_NUMBER = float(np.finfo(np.float64).max)


def memory_order(addresses: Array) -> list[int]:
    """The axes from the slowest in memory to the fastest, judged in the middle, away from any padding."""
    if not addresses.size:
        return list(range(addresses.ndim))
    middle = tuple(size // 2 for size in addresses.shape)
    strides = [
        abs(addresses[middle] - addresses[(*middle[:axis], middle[axis] - 1, *middle[axis + 1 :])]) or math.inf
        for axis in range(addresses.ndim)
    ]
    return sorted(range(addresses.ndim), key=lambda axis: -strides[axis])


def _with_number(function: str, number: float, number_first: bool) -> Formula | None:
    """The function of one operand that a binary function becomes when the other is a number."""
    if not math.isfinite(number) or (number_first and function in ("pow", "prelu")):
        return None
    return {
        "add": Formula("affine", 1, number),
        "sub": Formula("affine", -1, number) if number_first else Formula("affine", 1, -number),
        "mul": Formula("affine", number),
        "min": Formula("clip", -LARGEST_NUMBER, number),
        "max": Formula("clip", number, LARGEST_NUMBER),
        "prelu": Formula("leaky_relu", number),
        "pow": {1.0: IDENTITY, 0.5: Formula("sqrt")}.get(number),
    }.get(function)


def apply(tracer: Tracer, formula: Formula | str, *operands: Operand) -> Tensor:
    """A function of one operand, or of two that broadcast."""
    formula = Formula(formula) if isinstance(formula, str) else formula
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    tracer.reserve(math.prod(shape))
    for index, operand in enumerate(operands if len(operands) == 2 else ()):
        if isinstance(operand, np.ndarray) and operand.size and (operand == operand.flat[0]).all():
            other, number = operands[1 - index], float(operand.flat[0])
            if formula.name == "pow" and index and number in (2, 3):
                square = apply(tracer, "mul", other, other)
                formula, operands = (IDENTITY, (square,)) if number == 2 else (Formula("mul"), (square, other))
            elif simpler := _with_number(formula.name, number, index == 0):
                formula, operands = simpler, (other,)
            break
    lifted = [tracer.lift(operand) for operand in operands]
    spread = [np.broadcast_to(addresses, shape) for addresses in lifted]
    if formula in (IDENTITY, Formula("affine", 1, 0)):
        return Tensor(spread[0])
    lead = max(range(len(operands)), key=lambda k: (isinstance(operands[k], Tensor), lifted[k].size))
    order = memory_order(spread[lead])
    columns = [addresses.transpose(order).reshape(-1, 1) for addresses in spread]
    # What lies past the end of the sequence stays unknown, for the graph to cut off later.
    known = np.minimum.reduce(columns)[:, 0] != UNKNOWABLE
    result = np.full((len(known), 1), UNKNOWABLE, np.int64)
    (result[known],) = tracer.emit("elementwise", [column[known] for column in columns], [1], formula=formula)
    return Tensor(result.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)))


def product(tracer: Tracer, rows: Array, w: Array, bias: Array | None = None, times: Array | None = None) -> Array:
    """rows @ w + bias, on a matrix of addresses."""
    # Columns that are only ever padding go. The rest, and the rows, follow memory.
    columns = np.flatnonzero((rows != ZERO).any(0))
    if not len(columns):
        return np.broadcast_to(tracer.lift(np.zeros(w.shape[1]) if bias is None else bias), (len(rows), w.shape[1]))
    fullest = rows[np.argmax((rows != ZERO).sum(1))]
    columns = columns[np.argsort(fullest[columns], kind="stable")]
    order = np.argsort(rows[:, 0], kind="stable") if (rows[:, 0] != ZERO).all() else np.arange(len(rows))
    arrays = {"w": w[columns]} if bias is None else {"w": w[columns], "bias": bias}
    times = None if times is None else times[order]
    (result,) = tracer.emit("product", [rows[order][:, columns]], [w.shape[1]], arrays, times, activation=IDENTITY)
    return result[np.argsort(order)]


def contract(tracer: Tracer, a: Operand, b: Operand) -> Tensor:
    """(batch, m, k) @ (batch, k, n)."""
    (batch, m, k), n = a.shape, b.shape[2]
    if batch == 1 and isinstance(b, np.ndarray):
        return Tensor(product(tracer, tracer.lift(a)[0], b[0])[None])
    if batch == 1 and isinstance(a, np.ndarray):
        return Tensor(product(tracer, tracer.lift(b)[0].T, a[0].T).T[None])
    operands = [tracer.lift(a).reshape(batch, m * k), tracer.lift(b).reshape(batch, k * n)]
    return Tensor(tracer.emit("pair_product", operands, [m * n], depth=k)[0].reshape(batch, m, n))


def einsum(tracer: Tracer, operands: Sequence[Operand], labels: Sequence[Sequence[int]], output: list[int]) -> Tensor:
    """One or two operands whose axes carry `labels`. An axis of length 1 broadcasts."""
    sizes: dict[int, int] = {}
    for operand, names in zip(operands, labels, strict=True):
        sizes.update({name: size for name, size in zip(names, operand.shape, strict=True) if sizes.get(name, 1) == 1})
    parts: list[tuple[Operand, list[int]]] = []
    for operand, names in zip(operands, labels, strict=True):
        array = operand.addresses if isinstance(operand, Tensor) else operand
        present = [name for name, size in zip(names, array.shape, strict=True) if size != 1]
        distinct = list(dict.fromkeys(present))
        array = np.einsum(array.squeeze(), present, distinct) if present else array.reshape(())
        parts.append((Tensor(array) if isinstance(operand, Tensor) else array, distinct))
    for index, (operand, names) in enumerate(parts):
        wanted = {*output, *(name for _, others in parts[:index] + parts[index + 1 :] for name in others)}
        if lone := [axis for axis, name in enumerate(names) if name not in wanted]:
            total = reduce(tracer, "sum", operand, lone) if isinstance(operand, Tensor) else operand.sum(tuple(lone))
            parts[index] = (
                total if isinstance(total, Tensor) else np.asarray(total),
                [n for n in names if n in wanted],
            )

    def grouped(part: tuple[Operand, list[int]], *groups: list[int]) -> Any:
        operand, names = part
        array = operand.addresses if isinstance(operand, Tensor) else operand
        array = array.transpose([names.index(name) for group in groups for name in group])
        array = array.reshape([math.prod(sizes[name] for name in group) for group in groups])
        return Tensor(array) if isinstance(operand, Tensor) else array

    if len(parts) == 2:
        left, right = parts[0][1], parts[1][1]
        batch, depth = ([n for n in left if n in right and (n in output) == kept] for kept in (True, False))
        rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]
        result = contract(tracer, grouped(parts[0], batch, rows, depth), grouped(parts[1], batch, depth, columns))
        names = batch + rows + columns
        parts = [(Tensor(result.addresses.reshape([sizes[name] for name in names])), names)]
    return Tensor(tracer.lift(grouped(parts[0], *([name] * (name in parts[0][1]) for name in output))))


def matmul(tracer: Tracer, a: Operand, b: Operand) -> Tensor:
    """As `numpy.matmul`."""
    m, k, n = 0, 1, 2
    batch = list(range(3, 1 + max(len(a.shape), len(b.shape))))
    left, right = ([*batch, *pair][-len(x.shape) :] for x, pair in ((a, (m, k)), (b, (k, n))))
    right = [k] if right == [n] else right
    return einsum(tracer, [a, b], [left, right], batch + [m] * (m in left) + [n] * (n in right))


def reduce(tracer: Tracer, reduction: str, x: Tensor, axes: Sequence[int], scale: float = 1.0) -> Tensor:
    """The result lacks the reduced axes."""
    order = [axis for axis in memory_order(x.addresses) if x.shape[axis] != 1]
    folded = [axis for axis in order if axis in axes]
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not x.addresses.size:
        return Tensor(tracer.lift(np.full(shape, -np.inf if reduction == "largest" else 0.0)))
    if not folded and reduction != "sum_squares" and scale == 1:
        return Tensor(x.addresses.reshape(shape))
    inner = order[order.index(folded[-1]) + 1 :] if folded else []
    outer = [axis for axis in order if axis not in folded + inner]
    terms, width = (math.prod(x.shape[axis] for axis in group) for group in (folded, inner))
    units = [axis for axis in range(len(x.shape)) if axis not in order]
    rows = x.addresses.transpose(units + outer + folded + inner).reshape(-1, terms * width)
    (result,) = tracer.emit("reduce", [rows], [width], reduction=reduction, terms=terms, scale=scale)
    result = result.reshape([x.shape[axis] for axis in outer + inner]).transpose(np.argsort(outer + inner))
    return Tensor(result.reshape(shape))


def along_axes(tracer: Tracer, kind: str, x: Tensor, axes: Sequence[int], **options: Any) -> Tensor:
    """A "softmax" or "standardise" over `axes` together."""
    order = sorted(memory_order(x.addresses), key=lambda axis: axis in axes)
    moved = x.addresses.transpose(order)
    width = math.prod(x.shape[axis] for axis in axes)
    (result,) = tracer.emit(kind, [moved.reshape(moved.size // max(width, 1), width)], [width], **options)
    return Tensor(result.reshape(moved.shape).transpose(np.argsort(order)))


def look_up(tracer: Tracer, table: Array, indices: Tensor, wraps: bool) -> Tensor:
    """table[indices]."""
    check_limit("The number of rows to look up", len(table), LARGEST_VOCABULARY)
    rows = table.reshape(len(table), -1)
    (result,) = tracer.emit("lookup", [indices.addresses.reshape(-1, 1)], [rows.shape[1]], {"table": rows}, wraps=wraps)
    return Tensor(result.reshape(indices.shape + table.shape[1:]), table.dtype.kind in "iub")


def ending_in(final: Array, y: Array) -> Array:
    """After one step the final y is the output, and one address for both lets `claim_state` see who reads it."""
    return np.concatenate([final[:, : final.shape[1] - y.shape[1]], y], axis=1)


def recur(
    tracer: Tracer,
    x: Array,
    initial: Array | None,
    live: Array | None,
    arrays: dict[str, Array],
    options: Mapping[str, Any],
    backwards: bool,
) -> tuple[Array, Array]:
    """Run a cell over addresses of shape (length, rows, inputs). Return its outputs and final state.

    `initial` is (rows, state), c then y, and `live` is (length, rows).
    """
    (length, rows, inputs), size = x.shape, cell_state_size(options["cell"], arrays)
    width = size if options["cell"] == "sru" else len(arrays["w_h"])
    tracer.reserve(length * rows * arrays["w_x"].shape[1])
    initial = np.full((rows, size), ZERO, np.int64) if initial is None else initial
    stamps = (x >> TIME_SHIFT).max((1, 2))
    if not (stamps.any() and (tracer.steps == length == 1 or len(set(stamps.tolist())) > 1)):
        operands = [x.transpose(1, 0, 2).reshape(rows, -1), initial] + ([] if live is None else [live.T])
        y, final = tracer.emit(
            "scan", operands, [length * width, size], arrays, **options, length=length, backwards=backwards
        )
        if length == 1 and live is None:
            final = ending_in(final, y)
        return y.reshape(rows, length, width).transpose(1, 0, 2), final
    if length != tracer.steps or live is not None or (initial > PLACE).any():
        raise NotFrameWiseError(f"{tracer.name} does not run once over each step of the input")
    (frame,), _ = tracer.one_frame([x.reshape(-1, inputs)], np.repeat(np.arange(length), rows))
    own = tracer.is_constant(initial)
    old = tracer.new_value(rows * size).reshape(rows, size) if own else initial
    options = {**options, "length": 1, "backwards": False, "along_time": True, "reverse": backwards}
    y, final = tracer.record("scan", [frame, old], [width, size], arrays, options)
    tracer.once -= {*tracer.ops[-1].outputs}
    final = ending_in(final, y)
    for part, columns in (("c", slice(size - width)), ("y", slice(size - width, size))) if own else ():
        if old[:, columns].size:
            name = f"{sum(bool(op.options.get('along_time')) for op in tracer.ops) - 1}.{part}"
            tracer.memories[name] = Memory(old[:, columns], final[:, columns], tracer.numbers_at(initial[:, columns]))
    return tracer.over_time(y), final + ((1 if backwards else length) << TIME_SHIFT)
