"""Splits a graph into passes over time, and gives each value its place in a pass's scratch."""

from typing import NamedTuple

from rnnstream.graph.frame import Graph, Node

# These nodes see frames in order, so their pass must go their way.
ORDERED = ("recur", "delay", "last")


class PassKey(NamedTuple):
    stage: int
    reverse: bool
    collapsed: bool  # it runs once for each row, on last frames


def collapsed_values(graph: Graph) -> set[int]:
    """The values that exist once for each row, and not once for each frame."""
    collapsed: set[int] = set()
    for node in graph.nodes:
        sources = {view.value for view in node.inputs} - graph.constants.keys()
        if node.op == "last" or (sources and sources <= collapsed and node.op not in ORDERED):
            collapsed.update(node.outputs)
    return collapsed


def split_into_passes(graph: Graph, collapsed: set[int]) -> dict[PassKey, list[Node]]:
    """A node joins the latest pass that feeds it if it can, so a forward model is a single pass."""
    two_way = any(node.options.get("reverse") for node in graph.nodes)
    passes: dict[PassKey, list[Node]] = {}
    home: dict[int, PassKey] = {}
    # Passes that have no direction yet. Keeping cells out of them lets both directions start together.
    undirected: set[PassKey] = set()
    for node in graph.nodes:
        feeders = {home[view.value] for view in node.inputs if view.value in home}
        stage = max((key.stage for key in feeders), default=-1)
        latest = [key for key in feeders if key.stage == stage]
        ordered = node.op in ORDERED
        once = not ordered and bool(node.outputs) and node.outputs[0] in collapsed
        key = PassKey(stage + 1, node.options.get("reverse", False), once)
        if len(latest) == 1 and latest[0].collapsed == once:
            last_only = not once and any(v.value in collapsed and home[v.value] in latest for v in node.inputs)
            wrong_way = ordered and (latest[0].reverse != key.reverse or (two_way and latest[0] in undirected))
            if not (last_only or wrong_way):
                key = latest[0]
        if ordered:
            undirected.discard(key)
        elif key not in passes:
            undirected.add(key)
        passes.setdefault(key, []).append(node)
        home.update(dict.fromkeys(node.outputs, key))
    return passes


def split_at_loop(nodes: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """Return the nodes that come before, inside and after the loop that `recall` and `remember` close."""
    memory = {node.outputs[0] for node in nodes if node.op == "recall"}
    downstream, dependent = set(memory), []
    for node in nodes:
        dependent.append(node.op in ("recall", "remember") or any(v.value in downstream for v in node.inputs))
        if dependent[-1]:
            downstream.update(node.outputs)
    before, inside, after = [], [], []
    needed = set(memory)
    for node, depends in zip(reversed(nodes), reversed(dependent), strict=True):
        if not depends:
            before.append(node)
        elif node.op == "remember" or needed & {*node.outputs} or any(v.value in memory for v in node.inputs):
            inside.append(node)
            needed.update(view.value for view in node.inputs)
        else:
            after.append(node)
    return before[::-1], inside[::-1], after[::-1]


def lifetimes(before: list[Node], loop: list[Node], after: list[Node], kept: set[int]) -> dict[int, tuple[int, int]]:
    """The first and last node at which each value must be in scratch. `kept` values outlive the pass."""
    nodes = before + loop + after
    loop_start, loop_end = len(before), len(before) + len(loop) - 1
    spans: dict[int, tuple[int, int]] = {}
    for index, node in enumerate(nodes):
        for value in node.outputs:
            spans[value] = (index, len(nodes) if value in kept else index)
        for view in node.inputs:
            first, last = spans.get(view.value, (-1, index))
            spans[view.value] = (first, max(last, index))
    for value, (first, last) in spans.items():
        # The loop comes round again, so whatever enters or leaves it lasts throughout it.
        if loop and first < loop_start <= last:
            last = max(last, loop_end)
        if loop_start <= first <= loop_end < last:
            first = loop_start
        spans[value] = (first, last)
    return spans


def place_values(spans: dict[int, tuple[int, int]], sizes: dict[int, int]) -> dict[int, int]:
    """Give each value in `sizes` the lowest offset that no value alive at the same time occupies."""
    places: dict[int, int] = {}
    alive: list[int] = []
    for value in sorted(sizes, key=spans.__getitem__):
        alive = sorted((other for other in alive if spans[other][1] >= spans[value][0]), key=places.__getitem__)
        place = 0
        for other in alive:
            if place + sizes[value] <= places[other]:
                break
            place = places[other] + sizes[other]
        places[value] = place
        alive.append(value)
    return places
