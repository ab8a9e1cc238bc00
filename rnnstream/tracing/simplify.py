"""Rewrites of the recorded ops: dropping what is unused, and fusing."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import permutations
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


class Idioms:
    """Finds ops that one kernel can compute from further back. What they read before may then be unused."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.makers = tracer, dict[int, Op]()

    def rewritten(self, op: Op) -> Op:
        if isinstance(op.node, Elementwise):
            op = self.makers[op.outputs[0]] = self.as_sigmoid(op) or self.as_silu(op) or op
        return self.as_pair_product(op) or op

    def arguments(self, addresses: Array, *formulas: Formula) -> list[Array]:
        """If these elements come from the first formula, applied to the next and so on: the last one's operands."""
        found = [addresses]
        for formula in formulas:
            op = self.makers.get(found[0].item(0) >> VALUE_SHIFT) if found and found[0].size else None
            if op is None or getattr(op.node, "formula", None) != formula or len(values_in(found[0])) > 1:
                return []
            found = [operand[:, 0][found[0] & OFFSET] for operand in op.operands]
        return found

    def as_sigmoid(self, op: Op) -> Op | None:
        """1 / (1 + exp(-x))."""
        if getattr(op.node, "formula", None) != Formula("div") or not self.tracer.is_constant(op.operands[0]):
            return None
        x = self.arguments(op.operands[1], Formula("affine", 1, 1), Formula("exp"), Formula("affine", -1, 0))
        one = self.tracer.constant_at(op.operands[0]) if x else None
        is_one = isinstance(one, np.ndarray) and (one == 1).all()
        return Op(op.node.changed(formula=Formula("sigmoid"), b=None), x, op.outputs) if is_one else None

    def as_silu(self, op: Op) -> Op | None:
        """x * sigmoid(x)."""
        for x, gate in permutations(op.operands) if getattr(op.node, "formula", None) == Formula("mul") else ():
            if np.array_equal(self.arguments(gate, Formula("sigmoid")), [x]):
                return Op(op.node.changed(formula=Formula("silu"), b=None), [x], op.outputs)
        return None

    def as_pair_product(self, op: Op) -> Op | None:
        """sum(a * b), where several rows in turn have the same `a`, which then need not be repeated."""
        node = op.node
        if not isinstance(node, Reduce) or (node.reduction, node.scale) != ("sum", 1) or node.factors is not None:
            return None
        factors = self.arguments(op.operands[0], Formula("mul")) if node.terms == op.operands[0].shape[1] else []
        for shared, other in permutations(factors, 2):
            run = int(np.argmax((shared != shared[0]).any(1))) or len(shared)
            if run > 1 and np.array_equal(np.repeat(shared[::run], run, 0), shared):
                product = PairProduct(a=FIRST, b=SECOND, depth=node.terms, name=node.name)
                return Op(product, [other.reshape(len(shared) // run, -1), shared[::run]], op.outputs)
        return None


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
