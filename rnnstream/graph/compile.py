"""Compiles a graph to a plan."""

from dataclasses import replace

import numpy as np

from rnnstream.engine.driver import Pass, Role
from rnnstream.engine.plan import MOST_PORTS, Plan
from rnnstream.engine.recurrences import Loop
from rnnstream.engine.steps import Step
from rnnstream.graph import schedule
from rnnstream.graph.frame import IDENTITY, Graph, Node
from rnnstream.graph.steps import DTYPES, cell_state_size, make_steps


def state_part(node: Node, graph: Graph) -> tuple[int, int] | None:
    """The offset and size of the state that a node owns."""
    if node.op == "recur":
        return node.options["state"], cell_state_size(node.options["cell"], node.arrays)
    if node.op == "delay":
        return node.options["state"], max(node.options["delays"]) * node.inputs[0].width
    if node.op == "recall":
        return node.options["state"], graph.sizes[node.outputs[0]]
    return None


def frame_by_frame(graph: Graph) -> Graph:
    """The graph with each `last` node passing every frame on, which is how a stream runs it."""
    nodes = [replace(n, op="elementwise", options={"formula": IDENTITY}) if n.op == "last" else n for n in graph.nodes]
    return replace(graph, nodes=nodes)


def compile_graph(graph: Graph, precision: str) -> Plan:
    collapsed = schedule.collapsed_values(graph)
    passes = schedule.split_into_passes(graph, collapsed)
    sequences = {port.value: index for index, port in enumerate(graph.inputs + graph.outputs)}
    temporaries = []
    for nodes in passes.values():
        foreign = {view.value for node in nodes for view in node.inputs} - {v for node in nodes for v in node.outputs}
        for value in sorted(foreign - sequences.keys() - graph.constants.keys()):
            sequences[value] = len(sequences)
            temporaries.append((graph.sizes[value], value in collapsed))
    if len(sequences) > MOST_PORTS:
        raise ValueError(f"The model has {len(sequences)} ports and stored sequences; the limit is {MOST_PORTS}.")
    stages = tuple(
        tuple(_compile_pass(graph, key, passes[key], sequences, precision) for key in passes if key.stage == stage)
        for stage in sorted({key.stage for key in passes})
    )
    return Plan(stages, temporaries, graph.state_size, DTYPES[precision].itemsize, _index_error(graph))


def _compile_pass(
    graph: Graph, key: schedule.PassKey, nodes: list[Node], sequences: dict[int, int], precision: str
) -> Pass:
    dtype = DTYPES[precision]
    before, loop, after = schedule.split_at_loop(nodes)
    spans = schedule.lifetimes(before, loop, after, set(sequences))
    makers = {value: node.op for node in nodes for value in node.outputs}
    stored = [value for value in spans if value not in graph.constants and makers.get(value) != "recall"]
    places = schedule.place_values(
        spans, {value: -(-graph.sizes[value] * dtype.itemsize // 64) * 64 for value in stored}
    )
    values: list[tuple[Role, int, int, int, object]] = [(Role.LOCAL, 0, 0, 0, None)] * len(graph.sizes)
    for value in spans.keys() & graph.constants.keys():
        values[value] = (Role.CONSTANT, 0, 0, 0, np.require(graph.constants[value], dtype, ["A", "C"]))
    for value, place in places.items():
        role = Role.LOCAL
        if value in sequences:
            role = Role.READ if value not in makers else Role.KEEP_LAST if makers[value] == "last" else Role.WRITE
        values[value] = (role, graph.sizes[value], place, sequences.get(value, 0), None)
    steps = _steps(before, precision) + _loop(graph, loop, precision) + _steps(after, precision)
    parts = [part for node in nodes if (part := state_part(node, graph))]
    if sum(size for _, size in parts) == graph.state_size:
        parts = [(0, graph.state_size)]
    return Pass(steps, values, parts, graph.state_size, dtype.itemsize, key.reverse, key.collapsed)


def _steps(nodes: list[Node], precision: str) -> tuple[Step, ...]:
    return tuple(step for node in nodes for step in make_steps(node, precision))


def _loop(graph: Graph, nodes: list[Node], precision: str) -> tuple[Step, ...]:
    if not nodes:
        return ()
    ends = {node.op: node for node in nodes if node.op in ("recall", "remember")}
    memory, update = ends["recall"].outputs[0], ends["remember"].inputs[0].value
    values = {view.value for node in nodes for view in node.inputs} | {v for node in nodes for v in node.outputs}
    body = _steps([node for node in nodes if node.op not in ends], precision)
    moving = np.array(sorted(values - {memory}), np.intp)
    state, itemsize = ends["recall"].options["state"], DTYPES[precision].itemsize
    return (Loop(body, moving, memory, update, state, graph.sizes[memory], itemsize),)


def _index_error(graph: Graph) -> str | None:
    ranges = [
        f"from {-len(node.arrays['table']) if node.options['wraps'] else 0} to {len(node.arrays['table']) - 1}"
        f" for {node.name}"
        for node in graph.nodes
        if node.op == "lookup"
    ]
    return f"An index is out of range: it must be a whole number {' and '.join(ranges)}." if ranges else None
