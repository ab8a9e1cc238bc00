"""Turns recorded ops into a frame graph: each operand becomes a view if it is evenly spaced, and else one copy."""

from collections.abc import Mapping

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Graph, Node, Port, View, whole
from rnnstream.tracing.simplify import claim_state, final_state, fuse_into_products, needed
from rnnstream.tracing.tracer import (
    OFFSET,
    PLACE,
    VALUE_SHIFT,
    NotFrameWiseError,
    Op,
    Tracer,
    addresses_of,
    time_axis_of,
    values_in,
)

# An elementwise row costs about as much as copying this many elements.
ROW_COST = 6


def spacing(addresses: Array, may_repeat: bool = False) -> View | None:
    """The view of a matrix of addresses in one value, if it has one."""
    (rows, width), first = addresses.shape, int(addresses[0, 0])
    step = int(addresses[0, 1]) - first if width > 1 else 1
    stride = int(addresses[1, 0]) - first if rows > 1 else width * step
    if step not in (1, not may_repeat) or not 0 <= stride * (rows - 1) <= OFFSET - (first & OFFSET):
        return None
    if not np.array_equal(addresses, first + np.arange(rows)[:, None] * stride + np.arange(width) * step):
        return None
    return View(first >> VALUE_SHIFT, first & OFFSET, rows, stride, width, bool(step))


def lower(tracer: Tracer, inputs: list[tuple[Port, Array]], outputs: Mapping[str, Array]) -> Graph:
    """`inputs` pairs each port with its frame's addresses. `outputs` are whole traced tensors."""
    ports = [_output_frame(tracer, name, addresses, inputs[0][0].time_axis or 0) for name, addresses in outputs.items()]
    frames = [frame for _, frame in ports]
    memories = tracer.memories.values()
    old = np.concatenate([np.empty(0, np.int64), *(memory.old.reshape(-1) for memory in memories)])
    new = np.concatenate([np.empty(0, np.int64), *(memory.new.reshape(-1) for memory in memories)]) & PLACE
    ops = needed(tracer.ops, [*frames, new])
    _check_feedback(tracer, ops, frames, old, new)
    ops, free = claim_state(tracer, ops, frames, old, new)
    ops = fuse_into_products(tracer, ops, [*frames, new[free]])
    if free.any() and (reverse := [op.name for op in ops if op.options.get("reverse")]):
        raise NotFrameWiseError(f"{reverse[0]} reads its input backwards")
    builder = _Builder(tracer, old)
    graph = builder.graph
    graph.add_state({name: memory.old.shape for name, memory in tracer.memories.items()})
    graph.initial_state = {
        name: m.initial for name, m in tracer.memories.items() if m.initial is not None and m.initial.any()
    }
    for port, frame in inputs:
        graph.inputs.append(port._replace(value=builder.bind(min(values_in(frame)), graph.add_value(frame.size))))
    remembered = _history_order(old, new, np.flatnonzero(free))
    if len(remembered):
        builder.recall(remembered)
    # A stream of whole sequences can give their running ends too.
    carry = any(port.time_axis is not None for port, _ in ports)
    for op in ops:
        builder.add(op, carry)
    for port, frame in ports:
        graph.outputs.append(
            port._replace(value=builder.own_value(frame, [p.value for p in graph.inputs + graph.outputs]))
        )
    if len(remembered):
        update = builder.own_value(new[remembered], [builder.memory])
        graph.nodes.append(Node("remember", (whole(update, len(remembered)),), ()))
    order = np.concatenate([builder.order, np.arange(len(old), graph.state_size)])
    graph.state_order = None if np.array_equal(order, np.arange(len(order))) else order.astype(np.int32)
    return graph


def _output_frame(tracer: Tracer, name: str, addresses: Array, usual_axis: int) -> tuple[Port, Array]:
    tracer.name = f"output {name!r}"
    if not addresses.size:
        raise ValueError(f"{tracer.name} is empty.")
    axis = time_axis_of(addresses) if tracer.steps else None
    if tracer.steps == 1 and 1 in addresses.shape:
        axis = usual_axis if addresses.shape[usual_axis : usual_axis + 1] == (1,) else addresses.shape.index(1)
    if axis is None:
        (frame,), order = tracer.one_frame([addresses.reshape(1, -1)])
        if tracer.steps and (order is not None or not values_in(frame) <= tracer.once | tracer.constants.keys()):
            raise NotFrameWiseError(f"{tracer.name} has no time axis")
        return Port(name, 0, addresses.shape), frame
    rows = np.moveaxis(addresses, axis, 0)
    (frame,), order = tracer.one_frame([rows.reshape(len(rows), -1)], np.arange(len(rows)))
    if order is None or len(frame) != 1:
        raise NotFrameWiseError(f"{tracer.name} does not have one frame for each step")
    return Port(name, 0, rows.shape[1:], axis), frame


def _check_feedback(tracer: Tracer, ops: list[Op], frames: list[Array], old: Array, new: Array) -> None:
    """Along a time axis, state must be exactly what the recurrent nodes pass from step to step."""
    successors, state, carried = dict(zip(old.tolist(), new.tolist(), strict=True)), values_in(old), 0
    for op in ops if tracer.steps else ():
        if op.options.get("along_time"):
            carried += op.operands[1].size
            if [successors.get(a) for a in op.operands[1].flat] != final_state(tracer, op).reshape(-1).tolist():
                raise NotFrameWiseError(f"the initial state of {op.name} is not its own final state")
        if values_in(op.operands[0]) & state if op.options.get("along_time") else op.sources & state:
            raise NotFrameWiseError(f"{op.name} reads the initial state")
    if tracer.steps and any(values_in(frame) & state for frame in frames):
        raise NotFrameWiseError("an output repeats the initial state")


def _history_order(old: Array, new: Array, elements: Array) -> Array:
    """Order state by age, then by where it was computed, so that shifting a cache is a few long copies."""
    if not len(elements):
        return elements
    order = np.argsort(old)
    origin = order[np.minimum(np.searchsorted(old[order], new), len(old) - 1)]
    age = (old[origin] == new).astype(np.int64)
    origin = np.where(age, origin, np.arange(len(old)))
    for _ in range(12):
        age, origin = age + age[origin], origin[origin]
    source = new[origin][elements]
    return elements[np.lexsort((source, -age[elements], source >> VALUE_SHIFT))]


class _Builder:
    def __init__(self, tracer: Tracer, old: Array) -> None:
        self.tracer, self.old, self.graph = tracer, old, Graph()
        self.values = np.full(len(tracer.sizes), -1)  # the graph's number for each traced value
        self.is_constant = np.isin(np.arange(len(tracer.sizes)), list(tracer.constants))
        self.order, self.used = np.zeros(len(old), np.int64), 0  # where each element of state lives
        self.memory, self.by_address = -1, np.argsort(old)
        self.copies: dict[bytes, View] = {}

    def bind(self, value: int, view: View) -> int:
        self.values[value] = view.value
        return view.value

    def place_state(self, elements: Array) -> int:
        self.order[elements] = self.used + np.arange(len(elements))
        self.used += len(elements)
        return self.used - len(elements)

    def recall(self, elements: Array) -> None:
        self.memory = self.graph.add_value(len(elements)).value
        self.graph.nodes.append(Node("recall", (), (self.memory,), {"state": self.place_state(elements)}))

    def resolve(self, addresses: Array) -> Array:
        """Return addresses in the graph's values. Constants become a new value, in the order wanted."""
        traced = addresses >> VALUE_SHIFT
        resolved = (self.values[traced] << VALUE_SHIFT) + (addresses & OFFSET)
        if (constant := self.is_constant[traced]).any():
            view = self.graph.add_constant(self.tracer.numbers_at(addresses[constant]))
            resolved[constant] = addresses_of(view.value, view.width)
        if (state := resolved < 0).any():
            elements = self.by_address[np.searchsorted(self.old, addresses[state], sorter=self.by_address)]
            resolved[state] = (self.memory << VALUE_SHIFT) + self.order[elements]
        return np.asarray(resolved)

    def copy(self, resolved: Array) -> View:
        flat = resolved.reshape(-1)
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        values, which = np.unique(flat[starts] >> VALUE_SHIFT, return_inverse=True)
        runs = np.stack([which, flat[starts] & OFFSET, starts, np.diff(starts, append=len(flat))], axis=1)
        sources = tuple(whole(value, self.graph.sizes[value]) for value in values.tolist())
        return self.graph.add("copy", sources, len(flat), {"runs": runs.astype(np.int32)})

    def view(self, addresses: Array, may_repeat: bool = False) -> View:
        rows, width = addresses.shape
        if self.is_constant[addresses >> VALUE_SHIFT].all() and (addresses == addresses[0]).all():
            varies = not may_repeat or bool((addresses[0] != addresses[0, 0]).any())
            value = self.graph.add_constant(self.tracer.numbers_at(addresses[0, : width if varies else 1])).value
            return View(value, 0, rows, 0, width, varies)
        key = addresses.tobytes()
        if key not in self.copies:
            resolved = self.resolve(addresses)
            if view := spacing(resolved, may_repeat):
                return view
            self.copies[key] = self.copy(resolved)
        return self.copies[key]._replace(rows=rows, stride=width, width=width)

    def own_value(self, addresses: Array, taken: list[int]) -> int:
        """A value that is exactly these addresses, and is made by a node."""
        resolved = self.resolve(addresses.reshape(1, -1))
        view = spacing(resolved)
        if (
            view
            and view.width == self.graph.sizes[view.value]
            and view.value not in (*taken, self.memory, *self.graph.constants)
        ):
            return view.value
        return self.copy(resolved).value

    def row_width(self, columns: list[Array]) -> int:
        """How to fold an elementwise op's operands into rows so that the least is copied."""
        size = len(columns[0])
        variables = [column for column in columns if not self.is_constant[column >> VALUE_SHIFT].all()]
        breaks = [np.flatnonzero(np.diff(column[:, 0], 2))[:1] + 2 for column in variables]
        widths = {size, *(int(width) for found in breaks for width in found if size % width == 0)}

        def cost(width: int) -> int:
            copied = sum(not spacing(column.reshape(-1, width), True) for column in variables)
            return copied * size + ROW_COST * (size // width)

        return min(sorted(widths), key=cost)

    def add(self, op: Op, carry: bool) -> None:
        graph, options, operands = self.graph, dict(op.options), op.operands
        rows = len(operands[0])
        if op.kind == "elementwise":
            width = self.row_width(operands)
            view = graph.apply(
                options["formula"], *(self.view(a.reshape(-1, width), len(operands) > 1) for a in operands)
            )
        elif op.kind in ("softmax", "standardise"):
            view = getattr(graph, op.kind)(self.view(operands[0]), **options)
        elif op.kind == "scan":
            options = {key: value for key, value in options.items() if key not in ("along_time", "reverse")}
            inputs = tuple(self.view(operand.reshape(1, -1)) for operand in operands)
            outputs = tuple(self.bind(value, graph.add_value(self.tracer.sizes[value])) for value in op.outputs)
            graph.nodes.append(Node("scan", inputs, outputs, {**options, "rows": rows}, op.arrays, op.name))
            return
        else:
            if op.kind == "recur":
                options["state"] = self.place_state(options.pop("elements"))
            elif op.kind == "delay":
                shape = (max(options["delays"]), operands[0].shape[1])
                options["state"] = graph.add_state({f"history.{len(graph.state)}": shape})
            elif op.kind == "last":
                options["carry"] = carry
            inputs, width = tuple(map(self.view, operands)), self.tracer.sizes[op.outputs[0]] // rows
            view = graph.add(op.kind, inputs, width, op.arrays, op.name, **options)
        self.bind(op.outputs[0], view)
