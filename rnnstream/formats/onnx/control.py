"""ONNX's If, Loop and Scan, and the sequences that go with them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.limits import MOST_NODES, check_limit
from rnnstream.formats.onnx.file import Body, Node
from rnnstream.tracing import indexing, sizes
from rnnstream.tracing.constants import NotConstantError, dims_in, fixed, inputs_behind, number_in
from rnnstream.tracing.elementwise import where
from rnnstream.tracing.layout import moveaxis, reshape, squeeze
from rnnstream.tracing.sizes import ENDLESS, Dim, Size
from rnnstream.tracing.stepping import scan
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import UnsupportedError, active
from rnnstream.tracing.walk import UNKNOWN, InconsistentError

BOOL = 9  # ONNX's number for it
# Runs a body on inputs by name, within the scope of its node.
Run = Callable[[Body, Mapping[str, Any]], list[Any]]


@dataclass
class Steps:
    """A sequence with an item for each step along the first axis. Any other sequence is a list."""

    items: Any


class UnknownResultError(Exception):
    """Something in a body is unsupported, and has been listed."""


def branch(
    run: Run, scope: Mapping[str, Any], condition: Any, *, then_branch: Body, else_branch: Body
) -> tuple[Any, ...]:
    """Where the data decides, both branches run."""
    if not isinstance(condition, Tensor):
        return tuple(run(then_branch if fixed(condition).item() else else_branch, {}))
    name, inputs = active().name, inputs_behind(condition)
    if all(
        isinstance(x := scope.get(source), Tensor) and x.dtype.kind == "i" and x.shape in ((), (1,))
        for source in inputs
    ):
        # A setting, such as a sample rate. Running both sides would double the cost of every frame.
        raise NotConstantError(name, inputs)
    try:
        pairs = list(zip(run(then_branch, {}), run(else_branch, {}), strict=True))
    except InconsistentError:
        raise NotConstantError(name, inputs) from None
    if any(isinstance(a, list | Steps) or a.shape != b.shape for a, b in pairs):
        raise NotConstantError(name, inputs)
    return tuple(where(reshape(condition, []), a, b) for a, b in pairs)


def scan_node(
    run: Run,
    scope: Mapping[str, Any],
    *operands: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Any = (),
    scan_input_directions: Any = (),
    scan_output_axes: Any = (),
    scan_output_directions: Any = (),
) -> tuple[Any, ...]:
    count = len(operands) - num_scan_inputs

    def settings(axes: Any, directions: Any, index: int) -> tuple[int, int]:
        return axes[index] if axes else 0, -1 if directions and directions[index] else 1

    def step(state: list[Any], frames: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(body, dict(zip(body.inputs, state + frames, strict=True)))
        return results[:count], results[count:]

    sequences = []
    for index, x in enumerate(operands[count:]):
        axis, way = settings(scan_input_axes, scan_input_directions, index)
        sequences.append(indexing.slice_along(moveaxis(x, axis, 0), 0, step=way))
    results, ys = scan(step, operands[:count], sequences, sequences[0].shape[0])
    for index, y in enumerate(ys):
        axis, way = settings(scan_output_axes, scan_output_directions, index)
        results.append(moveaxis(indexing.slice_along(y, 0, step=way), 0, axis))
    return tuple(results)


class Counting(NamedTuple):
    """What a Loop's body does with its iteration number i."""

    offsets: dict[str, int]  # the names that are i plus a number
    invariants: dict[str, Any]  # the names that never change, where their values are at hand
    limits: list[Any] | None  # the iterations that its condition allows, or None if no rule says


def _counting(body: Body, scope: Mapping[str, Any], carried: tuple[Any, ...]) -> Counting:
    number, condition, *names = body.inputs
    makers = {name: node for node in body.nodes for name in node.outputs}
    known = {**scope, **body.initializers} | {
        n.outputs[0]: n.attributes.get("value") for n in body.nodes if n.op == "Constant"
    }

    def origin(name: str, through: tuple[str, ...] = ("Identity", "Cast")) -> tuple[str, int]:
        """The name from which only whole numbers lead to this one, and their sum."""
        node, total = makers.get(name), 0
        while node and (
            (node.op in through and node.attributes.get("to") != BOOL)
            or (node.op == "Add" and "Cast" in through and _is_whole(known.get(node.inputs[1])))
        ):
            total += int(number_in(known[node.inputs[1]])) if node.op == "Add" else 0
            node = makers.get(name := node.inputs[0])
        return name, total

    starts = {number: 0}
    for name, output, value in zip(names, body.outputs[1:], carried, strict=False):
        if origin(output, ("Identity",)) == (name, 0):
            known[name] = value
        elif origin(output) == (name, 1) and _is_whole(value):
            starts[name] = int(number_in(value))
        else:
            known.pop(name, None)
    origins = {name: origin(name) for name in (*starts, *makers)}
    offsets = {name: starts[first] + total for name, (first, total) in origins.items() if first in starts}

    def limits(name: str) -> list[Any] | None:
        name = origin(name, ("Identity",))[0]
        node = makers.get(name)
        if name == condition or (name in known and np.all(known[name] == np.True_)):
            return []
        if node and node.op == "And":
            first, second = map(limits, node.inputs)
            return None if first is None or second is None else first + second
        bound, extra = origin(node.inputs[1]) if node and node.op == "Less" else ("", 0)
        if not (node and bound in known and node.inputs[0] in offsets) or isinstance(known[bound], Tensor):
            return None
        limit = number_in(known[bound])
        return [(limit if isinstance(limit, Size) else math.ceil(limit)) + extra - offsets[node.inputs[0]] + 1]

    return Counting(offsets, known, limits(body.outputs[0]))


def _is_whole(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind == "i"


def loop(run: Run, scope: Mapping[str, Any], count: Any, condition: Any, *carried: Any, body: Body) -> tuple[Any, ...]:
    if isinstance(count, Tensor) and inputs_behind(count):
        raise UnsupportedError("a number of iterations that depends on the data")
    if condition is not None and not fixed(condition).item():
        raise UnsupportedError("no iterations")
    counting, steps = _counting(body, scope, carried), ENDLESS if count is None else number_in(count)
    limits = [] if condition is None else counting.limits
    reads = {node.outputs[0]: x for node in body.nodes if (x := _read_step_by_step(node, counting)) is not None}
    lengths = [x.shape[0] for x in reads.values() if isinstance(x.shape[0], Size)]
    for limit in limits or ():
        # The condition is first tested after one iteration.
        steps = sizes.smaller(steps, limit if isinstance(limit, Size) else max(limit, 1))
    # A source that fixes its length writes it as a number.
    steps = lengths[0] if lengths and sizes.declared(lengths[0]) == steps else steps
    builds_list = any(isinstance(x, list) for x in carried)
    if limits is not None and (isinstance(steps, Size) or (reads and not lengths and not builds_list)):
        return _as_scan(run, body, counting, carried, reads, steps)
    return _unrolled(run, body, carried, sizes.as_int(steps), condition is not None)


def _read_step_by_step(node: Node, counting: Counting) -> Any:
    """The sequence, with its steps first, if this node takes item i of one that the loop does not change."""
    if node.op not in ("Gather", "SequenceAt") or counting.offsets.get(node.inputs[1]) != 0:
        return None
    x = counting.invariants.get(node.inputs[0])
    if isinstance(x, Steps):
        return x.items
    return moveaxis(x, node.attributes.get("axis", 0), 0) if isinstance(x, Tensor) else None


def _as_scan(
    run: Run, body: Body, counting: Counting, carried: tuple[Any, ...], reads: dict[str, Any], steps: Dim
) -> tuple[Any, ...]:
    number, condition, *names = body.inputs
    starts, ends = dict(zip(names, carried, strict=True)), dict(zip(names, body.outputs[1:], strict=False))
    appended = {name: _appended(body, name, ends[name], x) for name, x in starts.items() if isinstance(x, list)}
    fixed_names = [name for name in names if counting.invariants.get(name) is starts[name]]
    state = [name for name in names if name not in (*fixed_names, *appended, *counting.offsets)]
    counters = [number, *(name for name in names if name in counting.offsets)]
    extra = body.outputs[1 + len(names) :]
    nodes = [node for node in body.nodes if node.outputs[0] not in reads]
    inner = body._replace(nodes=nodes).with_outputs([*(ends[name] for name in state), *extra, *appended.values()])

    counted = [name for name in counters if name in inner.reads]

    def step(values: list[Any], frames: list[Any]) -> tuple[list[Any], list[Any]]:
        inputs = dict(zip([*state, *counted, *reads], values + frames, strict=True))
        results = run(inner, {**starts, condition: np.array(True), **inputs})
        return results[: len(state)], results[len(state) :]

    sequences = [indexing.arange(counting.offsets[name], steps + counting.offsets[name]) for name in counted]
    sequences += [indexing.slice_along(x, 0, 0, steps) for x in reads.values()]
    finals, ys = scan(step, [starts[name] for name in state], sequences, steps)
    results = (
        starts | dict(zip(state, finals, strict=True)) | dict(zip(appended, map(Steps, ys[len(extra) :]), strict=True))
    )
    results |= {name: sizes.as_array(steps + counting.offsets[name]) for name in counters[1:]}
    return (*results.values(), *ys[: len(extra)])


def _appended(body: Body, name: str, end: str, items: list[Any]) -> str:
    """What each iteration adds to a sequence that starts empty, and that it does not otherwise touch."""
    users = [node for node in body.nodes if name in node.reads or end in node.reads]
    if items or [(node.op, len(node.inputs), node.outputs) for node in users] != [("SequenceInsert", 2, [end])]:
        active().no_rule("reads a sequence that it builds")
    return users[0].inputs[1]


def _unrolled(run: Run, body: Body, carried: tuple[Any, ...], steps: int, has_condition: bool) -> tuple[Any, ...]:
    state, rows, name = list(carried), [], active().name
    for step in range(steps):
        check_limit(f"The number of nodes in {name}, unrolled", step * (len(body.nodes) + 1), 4 * MOST_NODES)
        condition, *results = run(body, dict(zip(body.inputs, [np.array(step), np.array(True), *state], strict=True)))
        state = results[: len(state)]
        rows.append(results[len(state) :])
        if has_condition and inputs_behind(condition):
            raise UnsupportedError("a condition that depends on the data")
        if has_condition and not fixed(condition).item():
            break
    if not rows:
        raise UnsupportedError("no iterations")
    return (*state, *(indexing.stack(column) for column in zip(*rows, strict=True)))


def split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Any] | Steps:
    size = x.shape[axis]
    if split is None and not keepdims and isinstance(size, Size):
        return Steps(moveaxis(x, axis, 0))
    if split is not None and split.ndim:
        return indexing.split(x, dims_in(split), axis)
    part = 1 if split is None else sizes.as_int(number_in(split))
    parts = [indexing.slice_along(x, axis, start, start + part) for start in range(0, sizes.as_int(size), part)]
    return parts if keepdims or split is not None else [squeeze(item, axis) for item in parts]


def concat_from_sequence(items: list[Any] | Steps, *, axis: int, new_axis: int = 0) -> Any:
    if isinstance(items, list):
        return (indexing.stack if new_axis else indexing.concatenate)(items, axis)
    if new_axis:
        return moveaxis(items.items, 0, axis)
    x = moveaxis(items.items, 0, axis := axis % (items.items.ndim - 1))
    return reshape(x, [*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]])


def _listed(items: list[Any] | Steps) -> list[Any]:
    if isinstance(items, Steps):
        active().no_rule("changes a sequence that has an item for each step")
    return list(items)


def sequence_insert(items: list[Any] | Steps, item: Any, position: Any = None) -> list[Any]:
    result = _listed(items)
    result.insert(len(result) if position is None else fixed(position).item(), item)
    return result


def sequence_erase(items: list[Any] | Steps, position: Any = -1) -> list[Any]:
    result = _listed(items)
    del result[fixed(position).item()]
    return result


def known_results(run: Run) -> Run:
    def checked(body: Body, inputs: Mapping[str, Any]) -> list[Any]:
        results = run(body, inputs)
        if any(result is UNKNOWN for result in results):
            raise UnknownResultError
        return results

    return checked


# These also take a function that runs their bodies, and their node's scope.
WITH_BODIES: dict[str, Callable[..., Any]] = {"If": branch, "Loop": loop, "Scan": scan_node}
OPERATORS: dict[str, Callable[..., Any]] = {
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceInsert": sequence_insert,
    "SequenceErase": sequence_erase,
    "SequenceAt": lambda items, at: (
        indexing.take(items.items, at, 0) if isinstance(items, Steps) else items[fixed(at).item()]
    ),
    "SequenceLength": lambda items: sizes.as_array(items.items.shape[0] if isinstance(items, Steps) else len(items)),
    "SplitToSequence": split_to_sequence,
    "ConcatFromSequence": concat_from_sequence,
}
