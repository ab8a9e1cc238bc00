"""Rewrites of the recorded ops: dropping what is unused, fusing, and giving state to the cells that own it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import IDENTITY
from rnnstream.tracing.arithmetic import ending_in
from rnnstream.tracing.cell_patterns import Matcher, NoMatchError
from rnnstream.tracing.tracer import Op, Tracer, addresses_of, values_in


def needed(ops: list[Op], results: Iterable[Array]) -> list[Op]:
    wanted, kept = set().union(*map(values_in, results)), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            wanted |= op.sources
            kept.append(op)
    return kept[::-1]


def fuse_into_products(tracer: Tracer, ops: list[Op], results: list[Array]) -> list[Op]:
    """Fold a scale, a shift and then an activation into the product whose only reader they are."""
    readers = Counter(value for sources in [*(op.sources for op in ops), *map(values_in, results)] for value in sources)
    fused: list[Op] = []
    products: dict[int, int] = {}
    for op in ops:
        variables = op.sources - tracer.constants.keys()
        if (
            op.kind == "elementwise"
            and len(variables) == 1
            and (value := min(variables)) in products
            and readers[value] == 1
        ):
            if merged := _merged(tracer, fused[products[value]], op):
                fused[products[value]], products[op.outputs[0]] = merged, products[value]
                continue
        elif op.kind == "product":
            products[op.outputs[0]] = len(fused)
        fused.append(op)
    return fused


def _merged(tracer: Tracer, product: Op, op: Op) -> Op | None:
    name, alpha, beta = op.options["formula"]
    x, *rest = op.operands[::-1] if name in ("add", "mul") and tracer.is_constant(op.operands[0]) else op.operands
    whole = addresses_of(product.outputs[0], tracer.sizes[product.outputs[0]])
    if product.options["activation"] != IDENTITY or not np.array_equal(x[:, 0], whole):
        return None
    if not rest and name != "affine":
        return replace(product, outputs=op.outputs, options={"activation": op.options["formula"]})
    w = product.arrays["w"]
    if rest:
        if name not in ("add", "sub", "mul") or not tracer.is_constant(rest[0]):
            return None
        numbers = tracer.numbers_at(rest[0]).reshape(-1, w.shape[1])
        if (numbers != numbers[0]).any() or not np.isfinite(numbers).all():
            return None
        alpha, beta = (numbers[0], 0) if name == "mul" else (1, numbers[0] if name == "add" else -numbers[0])
    bias = product.arrays.get("bias", np.zeros(w.shape[1])).astype(float) * alpha + beta
    return replace(product, outputs=op.outputs, arrays={"w": w if np.all(alpha == 1) else w * alpha, "bias": bias})


def _positions(wanted: Array, among: Array) -> Array:
    """Where each of `wanted` first stands in `among`; they must all be there, and be distinct."""
    order = np.argsort(among, kind="stable")
    positions = order[np.minimum(np.searchsorted(among[order], wanted), len(among) - 1)]
    if not np.array_equal(among[positions], wanted) or len(np.unique(wanted)) < len(wanted):
        raise NoMatchError
    return positions


def claim_state(tracer: Tracer, ops: list[Op], outputs: list[Array], old: Array, new: Array) -> tuple[list[Op], Array]:
    """Turn each cell whose state nothing else touches into a `recur` op, which takes whole chunks.

    `old` and `new` list every element of state. Return the ops, and which elements no cell took.
    A `recur` op's "elements" option has the positions of its own.
    """
    free, matcher, state_values = np.ones(len(old), bool), Matcher(tracer, ops), values_in(new)
    for op in list(ops):
        if op.outputs[0] not in state_values:
            continue
        try:
            cell, elements = _as_recur(matcher, op, old, new)
        except NoMatchError:
            continue
        left = free.copy()
        left[elements] = False
        results = [*outputs, new[left]]
        trial = needed([cell if other is op else other for other in ops], results)
        owners = values_in(old[elements])
        reads = results + [operand for other in trial if other.sources & owners for operand in other.operands]
        sources = set().union(*map(values_in, results), *(other.sources for other in trial))
        private = sources.isdisjoint(op.outputs[1:]) and not any(np.isin(read, old[elements]).any() for read in reads)
        if private and cell in trial and free[elements].all():
            ops, free = trial, left
    return ops, free


def _as_recur(matcher: Matcher, op: Op, old: Array, new: Array) -> tuple[Op, Array]:
    if op.kind == "scan" and op.options["length"] == len(op.operands[0]) == 1 and len(op.operands) == 2:
        elements = _positions(op.operands[1][0], old)
        if not np.array_equal(new[elements], final_state(matcher.tracer, op)[0]):
            raise NoMatchError
        x, arrays = op.operands[0][0], op.arrays
        options = {key: value for key, value in op.options.items() if key not in ("length", "backwards", "along_time")}
    elif cell := matcher.cell_at(op):
        parts = [_positions(part, new) for part in cell.new]
        if any(k is not None and not np.array_equal(k, old[at]) for k, at in zip(cell.old, parts, strict=True)):
            raise NoMatchError
        elements, options = np.concatenate(parts), cell.options
        x, arrays = cell.weights(old[parts[-1]])
    else:
        raise NoMatchError
    return Op("recur", [x[None]], op.outputs[:1], arrays, {**options, "elements": elements}, op.name), elements


def final_state(tracer: Tracer, scan: Op) -> Array:
    y, final = (addresses_of(value, tracer.sizes[value]).reshape(len(scan.operands[0]), -1) for value in scan.outputs)
    return ending_in(final, y) if scan.options["length"] == 1 and len(scan.operands) == 2 else final
