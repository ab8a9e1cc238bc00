"""Programs that number or sort the rows of their batch, as `x[arange(B), lengths - 1]` and packed sequences do.

Each row runs alone, so its number does not exist. It is traced as a value that nothing computes, and these rules
remove it where it only keeps rows together. If it still reaches an output, the rows depend on each other.
"""

from typing import Any

import numpy as np

from rnnstream.graph.stateless import Elementwise, Exact
from rnnstream.graph.temporal import Position
from rnnstream.tracing import sizes
from rnnstream.tracing.elementwise import add, apply
from rnnstream.tracing.layout import INT64
from rnnstream.tracing.simplify import needed
from rnnstream.tracing.sizes import BATCH, Dim, Size
from rnnstream.tracing.tensor import Order, Place, Tensor
from rnnstream.tracing.tracer import OFFSET, VALUE_SHIFT, ZERO, Op, active, values_in

# An index as (factor, rest): the row's number times the factor, plus what is at that address.
type Split = tuple[Dim, int]


def numbers(order: Order = ()) -> Tensor:
    """The indices that put the rows in this order. Those of the first order are 0, 1, 2 and so on."""
    tracer = active()
    addresses = tracer.new_value(1)
    tracer.row_numbers[len(tracer.sizes) - 1] = order, tracer.name
    return Tensor(addresses, INT64, (Place(0, BATCH),), is_exact=True)


def order_in(indices: Any) -> Order | None:
    """If these are nothing but `numbers` of some order."""
    if not isinstance(indices, Tensor) or indices.addresses.size != 1 or not indices.batch or indices.batch.order:
        return None
    return active().row_numbers.get(indices.addresses.item() >> VALUE_SHIFT, (None,))[0]


def reordered(x: Tensor, order: Order) -> Tensor:
    """`x[numbers(order)]` along its batch."""
    assert x.batch
    steps = list(x.batch.order)
    for step in order:
        steps = steps[:-1] if steps[-1:] == [-step] else [*steps, step]
    return x.changed(places=tuple(p._replace(order=tuple(steps)) if p is x.batch else p for p in x.places))


def inverse(order: Order) -> Tensor:
    return numbers(tuple(-step for step in reversed(order)))


def sorted_rows(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """A vector over the batch in order, and the indices that sort it."""
    if (order := order_in(x)) is not None and not descending:
        return numbers(), inverse(order)
    order = (len(active().sizes),)
    return reordered(x, order), numbers(order)


def _has_number(address: int) -> bool:
    tracer, addresses = active(), np.array([address])
    read = values_in(addresses).union(*(op.sources for op in needed(tracer.ops, [addresses])))
    return not read.isdisjoint(tracer.row_numbers)


def split(address: int) -> Split | None:
    """None unless it is linear in the row's number."""
    tracer, value = active(), address >> VALUE_SHIFT
    if not tracer.row_numbers or not _has_number(address):
        return 0, address
    if value in tracer.row_numbers:
        return None if tracer.row_numbers[value][0] else (1, ZERO)
    op = _maker(address)
    if op is None or not isinstance(op.node, Elementwise | Exact):
        return None
    parts = [split(int(operand[address & OFFSET, 0])) for operand in op.operands]
    if None in parts or isinstance(op.node, Exact):
        return None if None in parts else parts[0]
    (factor, rest), *others = sorted(filter(None, parts), key=lambda part: part[0] == 0)
    name, alpha, beta = op.node.formula
    if name == "affine" and alpha == int(alpha):
        return factor * int(alpha), int(
            apply(op.node.formula, Tensor(np.array(rest))).addresses
        ) if rest or beta else ZERO
    if name == "add":
        return factor + others[0][0], int(add(Tensor(np.array(rest)), Tensor(np.array(others[0][1]))).addresses)
    lengths = {count: key[1] for key, count in tracer.shared.items() if key[0] == "count"}
    if name == "mul" and rest == ZERO and (count := _origin(others[0][1])) in lengths:
        return factor * Size(lengths[count]), ZERO
    return None


def _maker(address: int) -> Op | None:
    return next((op for op in reversed(active().ops) if address >> VALUE_SHIFT in op.outputs), None)


def _origin(address: int) -> int:
    """Before any check that it is exact."""
    op = _maker(address)
    return _origin(int(op.operands[0][address & OFFSET, 0])) if op and isinstance(op.node, Exact) else address


def counts_along(indices: Tensor, size: Dim) -> bool:
    """Whether each is the number of its own row, or of its own step, and there are `size` of those."""
    addresses = set(indices.addresses.ravel().tolist())
    if size == BATCH:
        return not (indices.batch and indices.batch.order) and all(split(address) == (1, ZERO) for address in addresses)
    makers = [_maker(_origin(address)) for address in addresses]
    is_whole = indices.time and indices.time.size == size and not indices.flipped and not indices.timeline
    return bool(is_whole) and all(op and isinstance(op.node, Position) for op in makers)


def within_own_row(indices: Any, size: Dim) -> Tensor | None:
    """Indices into an axis of `size` for each row, with the rows outermost: the same, counted from each row's start."""
    if not isinstance(indices, Tensor) or not indices.batch or indices.batch.order:
        return None
    parts = [split(address) for address in indices.addresses.ravel().tolist()]
    if not all(part and part[0] in (size, sizes.declared(size)) for part in parts):
        return None
    return indices.changed(addresses=np.reshape([part[1] for part in parts if part], indices.addresses.shape))
