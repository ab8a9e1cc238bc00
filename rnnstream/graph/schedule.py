"""Splits a frame's graph into passes over time, and gives each value its place in a pass's scratch."""

from heapq import heapify, heappop, heappush
from typing import NamedTuple

from rnnstream.graph.frame import Graph
from rnnstream.graph.node import Node, Timed, require
from rnnstream.graph.temporal import LastFrame, Recall, Remember

# One node or, if it has several, a loop: nodes that run together, a slot at a time.
type Unit = list[Node]


class PassKey(NamedTuple):
    stage: int
    reverse: bool
    collapsed: bool  # it runs once for each row


def collapsed_values(graph: Graph) -> set[int]:
    """The values that exist once for each row, and not once for each frame."""
    collapsed = {*graph.constants, *(port.value for port in graph.inputs if port.length is None)}
    for node in graph.nodes:
        if isinstance(node, LastFrame) or (
            not isinstance(node, Timed) and all(v.value in collapsed for v in node.operands)
        ):
            collapsed.update(node.results)
    return collapsed - graph.constants.keys()


def units_of(nodes: list[Node]) -> list[Unit]:
    """In an order that they can run in, and as near to the nodes' own as that allows."""
    closers = {node.memory.value: index for index, node in enumerate(nodes) if isinstance(node, Remember)}
    memories = [node.out for node in nodes if isinstance(node, Recall)]
    require(sorted(memories) == sorted(n.memory.value for n in nodes if isinstance(n, Remember)), "A loop is open.")
    if not closers:
        return [[node] for node in nodes]
    makers = {value: index for index, node in enumerate(nodes) for value in node.results}
    needs = [[makers[view.value] for view in node.operands if view.value in makers] for node in nodes]
    for index, node in enumerate(nodes):
        # A memory is the state itself, so whatever reads it must do so before it is overwritten.
        for value in {view.value for view in node.operands} & closers.keys():
            needs[closers[value]].append(index)
        if isinstance(node, Recall):
            needs[index].append(closers[node.out])
    leaders = _components(needs)
    members: dict[int, Unit] = {}
    waits_for: dict[int, set[int]] = {leader: set() for leader in leaders}
    followers: dict[int, list[int]] = {leader: [] for leader in leaders}
    for index, leader in enumerate(leaders):
        members.setdefault(leader, []).append(nodes[index])
        for other in {leaders[need] for need in needs[index]} - waits_for[leader] - {leader}:
            waits_for[leader].add(other)
            followers[other].append(leader)
    units, ready = [], [leader for leader, others in waits_for.items() if not others]
    heapify(ready)
    while ready:
        units.append(members[leader := heappop(ready)])
        for follower in followers[leader]:
            waits_for[follower].remove(leader)
            if not waits_for[follower]:
                heappush(ready, follower)
    return units


def _components(needs: list[list[int]]) -> list[int]:
    """For each node, the last of those that it both reaches and is reached by. This is Kosaraju's search."""
    readers: list[list[int]] = [[] for _ in needs]
    for index, others in enumerate(needs):
        for other in others:
            readers[other].append(index)
    finished, seen, path = [], set(), [(-1, iter(range(len(needs))))]
    while path:
        following = next((other for other in path[-1][1] if other not in seen), None)
        if following is None:
            finished.append(path.pop()[0])
        else:
            seen.add(following)
            path.append((following, iter(needs[following])))
    leaders = [-1] * len(needs)
    for start in (index for index in reversed(finished[:-1]) if leaders[index] < 0):
        members, leaders[start] = [start], start
        for member in members:
            for other in readers[member]:
                if leaders[other] < 0:
                    leaders[other] = start
                    members.append(other)
        last = max(members)
        for member in members:
            leaders[member] = last
    return leaders


def split_into_passes(units: list[Unit], collapsed: set[int]) -> dict[PassKey, list[Unit]]:
    """A unit joins the latest pass that feeds it if it can, so a forward model is a single pass."""
    ways = {node.reverse for unit in units for node in unit if isinstance(node, Timed) and node.is_ordered}
    two_way = len(ways) > 1
    passes: dict[PassKey, list[Unit]] = {}
    home: dict[int, PassKey] = {}
    # Passes that have no direction yet. Keeping cells out of them lets both directions start together.
    undirected: set[PassKey] = set()
    for unit in units:
        read = {view.value for node in unit for view in node.operands if view.value in home}
        directions = {node.reverse for node in unit if isinstance(node, Timed) and node.is_ordered}
        is_loop = len(unit) > 1
        require(
            not is_loop or (len(directions) == 1 and collapsed.isdisjoint(node.out for node in unit)),
            "Its state depends on steps that have not arrived.",
        )
        once = not directions and unit[0].out in collapsed
        # What depends on no sequence comes before all that do.
        stage = max((home[value].stage for value in read), default=-1 if once else 0)
        latest = {home[value] for value in read if home[value].stage == stage}
        key = PassKey(stage + 1, (directions or ways) == {True} and not once, once)
        if len(latest) == 1 and (feeder := min(latest)).collapsed == once:
            last_only = not once and any(value in collapsed and home[value] == feeder for value in read)
            wrong_way = directions and (feeder.reverse != key.reverse or (two_way and feeder in undirected))
            key = key if last_only or wrong_way else feeder
        if directions:
            undirected.discard(key)
        elif key not in passes:
            undirected.add(key)
        passes.setdefault(key, []).append(unit)
        home.update({value: key for node in unit for value in node.results})
    return passes


def lifetimes(units: list[Unit], kept: set[int]) -> dict[int, tuple[int, int]]:
    """The first and last node at which each value must be in scratch. `kept` values outlive the pass."""
    spans: dict[int, tuple[int, int]] = {}
    start, count = 0, sum(map(len, units))
    for unit in units:
        # A loop comes round again, so whatever enters or leaves it lasts throughout it.
        end = start + len(unit) - 1
        for index, node in enumerate(unit, start):
            for view in node.operands:
                first, last = spans.get(view.value, (-1, index))
                spans[view.value] = (first, max(last, end if first < start or isinstance(node, Remember) else index))
            spans |= {value: (index, count if value in kept else index) for value in node.results}
        start = end + 1
    start = 0
    for unit in units:
        for value in (value for node in unit[1:] for value in node.results):
            if spans[value][1] >= start + len(unit):
                spans[value] = (start, spans[value][1])
        start += len(unit)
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
