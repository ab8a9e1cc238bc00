"""Rewrites of the recorded ops: dropping what is unused, and fusing."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.functions import IDENTITY
from rnnstream.graph.stateless import Elementwise, Product
from rnnstream.tracing.elementwise import add, multiply, negative
from rnnstream.tracing.layout import broadcast_to, reshape
from rnnstream.tracing.tracer import Op, Tracer, addresses_of, values_in


def needed(ops: list[Op], results: Iterable[Array], roots: Collection[Op] = ()) -> list[Op]:
    wanted, kept = set().union(*map(values_in, results)), []
    for op in reversed(ops):
        if op in roots or not wanted.isdisjoint(op.outputs):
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
