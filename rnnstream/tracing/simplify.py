"""Rewrites of the recorded ops: dropping what is unused, and fusing."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.functions import IDENTITY, Formula
from rnnstream.graph.stateless import Elementwise, PairProduct, Product, Reduce
from rnnstream.tracing.elementwise import add, multiply, negative
from rnnstream.tracing.layout import broadcast_to, reshape
from rnnstream.tracing.tracer import FIRST, OFFSET, SECOND, VALUE_SHIFT, Op, Tracer, addresses_of, values_in


def needed(ops: list[Op], results: Iterable[Array], roots: Collection[Op] = ()) -> list[Op]:
    wanted, kept = set().union(*map(values_in, results)), []
    for op in reversed(ops):
        if op in roots or not wanted.isdisjoint(op.outputs):
            wanted |= op.sources
            kept.append(op)
    return kept[::-1]


def _readers(ops: list[Op], results: list[Array]) -> Counter[int]:
    return Counter(value for sources in [*(op.sources for op in ops), *map(values_in, results)] for value in sources)


def fuse_pairs(ops: list[Op], results: list[Array]) -> list[Op]:
    """Make one op of an elementwise one and its only reader, where a kernel does both."""
    readers, makers = _readers(ops, results), dict[int, Op]()
    fused: dict[Op, Op] = {}
    for op in ops:
        fused[op] = op
        for index, operand in enumerate(op.operands):
            value = operand.item(0) >> VALUE_SHIFT if operand.size else -1
            if value not in makers or readers[value] != 1 or values_in(operand) != {value}:
                continue
            if merged := _as_silu(makers[value], op, index) or _as_pair_product(makers[value], op):
                del fused[makers[value]]
                fused[op] = merged
                break
        else:
            if isinstance(op.node, Elementwise) and op.node.formula.name in ("sigmoid", "mul"):
                makers[op.outputs[0]] = op
    return list(fused.values())


def _is(op: Op, function: str) -> bool:
    return isinstance(op.node, Elementwise) and op.node.formula.name == function


def _as_silu(first: Op, op: Op, index: int) -> Op | None:
    """x * sigmoid(x)."""
    if not (_is(first, "sigmoid") and _is(op, "mul")):
        return None
    x = first.operands[0][op.operands[index][:, 0] & OFFSET]
    if not np.array_equal(x, op.operands[1 - index]):
        return None
    return Op(first.node.changed(formula=Formula("silu")), [x], op.outputs)


def _as_pair_product(first: Op, op: Op) -> Op | None:
    """sum(a * b), where several rows in turn have the same `a`, which then need not be repeated."""
    node = op.node
    if not (_is(first, "mul") and isinstance(node, Reduce)) or (node.reduction, node.scale) != ("sum", 1):
        return None
    if node.factors is not None or node.terms != op.operands[0].shape[1]:
        return None
    factors = [operand[:, 0][op.operands[0] & OFFSET] for operand in first.operands]
    for shared, other in factors, factors[::-1]:
        run = int(np.argmax((shared != shared[0]).any(1))) or len(shared)
        if run > 1 and len(shared) % run == 0 and np.array_equal(np.repeat(shared[::run], run, 0), shared):
            product = PairProduct(a=FIRST, b=SECOND, depth=node.terms, name=node.name)
            return Op(product, [other.reshape(len(shared) // run, -1), shared[::run]], op.outputs)
    return None


def fuse_into_products(tracer: Tracer, ops: list[Op], results: list[Array]) -> list[Op]:
    """Fold a scale, a shift and then an activation into the product whose only reader they are."""
    readers = _readers(ops, results)
    fused: list[Op] = []
    products: dict[int, int] = {}
    for op in ops:
        variables = op.sources - tracer.constants.keys()
        if len(variables) == 1 and (value := min(variables)) in products and readers[value] == 1:
            product = fused[products[value]]
            if merged := _merged(tracer, product, op):
                fused[products[value]], products[op.outputs[0]] = (
                    Op(merged, product.operands, op.outputs),
                    products[value],
                )
                continue
        if isinstance(op.node, Product):
            products[op.outputs[0]] = len(fused)
        fused.append(op)
    return fused


def _merged(tracer: Tracer, first: Op, op: Op) -> Product | None:
    product = first.node
    if not (isinstance(product, Product) and isinstance(op.node, Elementwise) and product.activation == IDENTITY):
        return None
    name, gain, shift = op.node.formula
    x, *rest = op.operands[::-1] if name in ("add", "mul") and tracer.is_constant(op.operands[0]) else op.operands
    if not np.array_equal(x[:, 0], addresses_of(first.outputs[0], tracer.sizes[first.outputs[0]])):
        return None
    if not rest and name != "affine":
        return product.changed(activation=op.node.formula)
    factor: Any = None if gain == 1 else gain
    offset: Any = shift or None
    if rest:
        rows = rest[0].reshape(-1, product.columns)
        if name not in ("add", "sub", "mul") or not tracer.is_constant(rows) or (rows != rows[0]).any():
            return None
        constant = tracer.constant_at(rows[0])
        if not np.isfinite(tracer.numbers(constant)).all():
            return None
        factor, offset = (
            (constant, None) if name == "mul" else (None, constant if name == "add" else negative(constant))
        )
    w, bias = product.w, product.bias
    if factor is not None:
        by_block = factor if np.isscalar(factor) else reshape(factor, [*w.shape[:-2], 1, w.shape[-1]])
        w, bias = multiply(w, by_block), None if bias is None else multiply(bias, factor)
    if offset is not None:
        bias = (
            broadcast_to(np.asarray(offset) if np.isscalar(offset) else offset, [product.columns])
            if bias is None
            else add(bias, offset)
        )
    return product.changed(w=w, bias=bias)
