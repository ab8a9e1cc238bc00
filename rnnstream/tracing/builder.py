"""Turns recorded ops into nodes: each operand becomes a view if it is evenly spaced, and else one copy."""

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Graph
from rnnstream.graph.functions import IDENTITY
from rnnstream.graph.node import Node, Timed, View, whole
from rnnstream.graph.stateless import Copy, Elementwise, Exact, Lookup, Scan
from rnnstream.graph.temporal import Bound, Remember, Spread
from rnnstream.tracing.recurrences import Call
from rnnstream.tracing.reductions import Normalise
from rnnstream.tracing.tracer import OFFSET, VALUE_SHIFT, Op, Tracer, addresses_of, values_in

# An elementwise row costs about as much as copying this many elements.
ROW_COST = 6


def spacing(addresses: Array, may_repeat: bool = False) -> View | None:
    """The view of a matrix of addresses in one value, if it has one."""
    (rows, width), first = addresses.shape, addresses.item(0)
    step = addresses.item(0, 1) - first if width > 1 else 1
    stride = addresses.item(1, 0) - first if rows > 1 else width * step
    if step not in (1, not may_repeat) or not 0 <= stride * (rows - 1) <= OFFSET >> 1:
        return None
    if addresses.item(-1) != first + (rows - 1) * stride + (width - 1) * step:
        return None
    if not (addresses == np.add.outer(first + np.arange(rows) * stride, np.arange(width) * step)).all():
        return None
    return View(first >> VALUE_SHIFT, first & OFFSET, rows, stride, width, bool(step))


def window_shift(addresses: Array) -> int:
    """By how much each row moves on from the last, if they are overlapping windows on one line. Else 0."""
    rows, width = addresses.shape
    if rows < 2:
        return 0
    # The end of the first row is least likely to be padding, which stands in many places.
    shifts = width - 1 - np.flatnonzero(addresses[1, :-1] == addresses[0, -1])
    return next((int(n) for n in shifts[:1] if np.array_equal(addresses[1:, :-n], addresses[:-1, n:])), 0)


class Builder:
    """`aliases` give other addresses for the elements of some traced values."""

    def __init__(self, tracer: Tracer, aliases: dict[int, Array]) -> None:
        self.tracer, self.aliases, self.graph = tracer, aliases, Graph()
        self.values = np.full(len(tracer.sizes), -1)  # the graph's number for each traced value
        self.is_constant = np.zeros(len(tracer.sizes), bool)
        self.is_constant[list(tracer.constants)] = True
        self.copies: dict[bytes, View] = {}
        self.memories: set[int] = set()

    def unaliased(self, addresses: Array) -> Array:
        for value in values_in(addresses) & self.aliases.keys() if self.aliases else ():
            here, addresses = addresses >> VALUE_SHIFT == value, addresses.copy()
            addresses[here] = self.aliases[value][addresses[here] & OFFSET]
        return addresses

    def resolve(self, addresses: Array) -> Array:
        """Return addresses in the graph's values. Constants become a new value, in the order wanted."""
        traced = addresses >> VALUE_SHIFT
        resolved = (self.values[traced] << VALUE_SHIFT) + (addresses & OFFSET)
        if (constant := self.is_constant[traced]).any():
            view = self.graph.add_constant(self.tracer.constant_at(addresses[constant]))
            resolved[constant] = addresses_of(view.value, view.width)
        return np.asarray(resolved)

    def copy(self, resolved: Array) -> View:
        flat = resolved.reshape(-1)
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        values, which = np.unique(flat[starts] >> VALUE_SHIFT, return_inverse=True)
        runs = np.stack([which, flat[starts] & OFFSET, starts, np.diff(starts, append=len(flat))], axis=1)
        sources = tuple(whole(value, self.graph.sizes[value]) for value in values.tolist())
        return self.graph.add(Copy(sources=sources, runs=runs.astype(np.int32)))

    def view(self, addresses: Array, may_repeat: bool = False) -> View:
        addresses, (rows, width) = self.unaliased(addresses), addresses.shape
        if (
            self.is_constant[addresses.item(0) >> VALUE_SHIFT]
            and (addresses == addresses[0]).all()
            and self.tracer.is_constant(addresses[0])
        ):
            varies = not may_repeat or bool((addresses[0] != addresses[0, 0]).any())
            value = self.graph.add_constant(self.tracer.constant_at(addresses[0, : width if varies else 1])).value
            return View(value, 0, rows, 0, width, varies)
        view = spacing(addresses, may_repeat)
        if view and not self.is_constant[view.value]:
            return View(int(self.values[view.value]), *view[1:])
        if not may_repeat and (shift := window_shift(addresses)):
            line = self.view(np.concatenate([addresses[0], addresses[1:, -shift:].ravel()])[None])
            return line._replace(rows=rows, stride=shift, width=width)
        key = addresses.tobytes()
        if key not in self.copies:
            resolved = self.resolve(addresses)
            self.copies[key] = spacing(resolved.reshape(1, -1)) or self.copy(resolved)
        return self.copies[key]._replace(rows=rows, stride=width, width=width)

    def whole_value(self, addresses: Array, is_own: bool = False) -> View:
        """A value that is exactly these addresses. If it `is_own`, it is no memory, which a loop may overwrite."""
        view = self.view(addresses.reshape(1, -1))
        if view.width != self.graph.sizes[view.value] or (is_own and view.value in self.memories):
            return self.graph.join(view)
        return whole(view.value, view.width)

    def row_width(self, columns: list[Array]) -> int:
        """How to fold an elementwise op's operands into rows so that the least is copied."""
        size = len(columns[0])
        variables = [self.unaliased(column) for column in columns if not self.tracer.is_constant(column)]
        breaks = [np.flatnonzero(np.diff(column[:, 0], 2))[:1] + 2 for column in variables]
        widths = {size, *(int(width) for found in breaks for width in found if size % width == 0)}

        def cost(width: int) -> int:
            copied = sum(not spacing(column.reshape(-1, width), True) for column in variables)
            return copied * size + ROW_COST * (size // width)

        return min(sorted(widths), key=cost) if len(widths) > 1 else size

    def operand(self, op: Op, placeholder: View) -> View:
        node, addresses = op.node, op.operands[placeholder.value]
        if isinstance(node, Lookup) and placeholder.width:
            table = self.tracer.constants[addresses.item() >> VALUE_SHIFT]
            key = addresses.tobytes() + b"table"
            self.copies[key] = self.copies.get(key) or self.graph.add_constant(table)
            return self.copies[key]._replace(rows=len(op.operands[0]), stride=0)
        if isinstance(node, Bound | Spread | Remember):
            return self.whole_value(addresses, isinstance(node, Remember) and placeholder is node.update)
        return self.view(addresses.reshape(1, -1) if isinstance(node, Scan) else addresses)

    def add(self, op: Op) -> None:
        graph, node = self.graph, op.node
        if isinstance(node, Elementwise) and node.formula == IDENTITY:
            results = [self.whole_value(op.operands[0], True).value]
        elif isinstance(node, Elementwise | Exact):
            width = self.row_width(op.operands)
            views = [self.view(column.reshape(-1, width), len(op.operands) > 1) for column in op.operands]
            results = [graph.add(node.with_operands(lambda placeholder: views[placeholder.value])).value]
        elif isinstance(node, Normalise):
            x = self.view(op.operands[0])
            results = [
                (graph.softmax(x, node.logarithm) if node.epsilon is None else graph.standardise(x, node.epsilon)).value
            ]
        elif isinstance(node, Call):
            inputs = [self.whole_value(addresses) for addresses in op.operands]
            results = [
                view.value for view, _ in graph.include(node.graph, inputs, node.prefix, state_prefix=node.state_prefix)
            ]
        else:
            built: Node = node.with_operands(lambda placeholder: self.operand(op, placeholder))
            if isinstance(built, Timed):
                built.length = self.tracer.canonical(built.length)
            graph.add(built)
            results = built.results
            if built.op == "recall":
                self.memories.update(results)
        self.values[list(op.outputs[: len(results)])] = results
