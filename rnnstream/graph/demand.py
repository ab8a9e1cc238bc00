"""Which positions of each sequence a graph really reads.

Padding that is cropped off unread needs no mask, and a look ahead that is never used costs no latency.
"""

from fractions import Fraction
from typing import NamedTuple

from rnnstream.graph.frame import Graph
from rnnstream.graph.lengths import Length
from rnnstream.graph.node import Node, Seeded, Timed, View, require
from rnnstream.graph.temporal import Bound, Fold, Spread, Window


class Demand(NamedTuple):
    first: int
    end: Length  # one past the last


def sequence_operands(node: Node) -> list[View]:
    """All but an initial state, which holds for the whole sequence."""
    return [view for view in node.operands if not (isinstance(node, Seeded) and view is node.initial)]


def rates_of(graph: Graph) -> dict[int, Fraction]:
    """The positions for each step of input, of each value that is a sequence."""
    rates = {port.value: Fraction(1) for port in graph.inputs}
    for node in graph.nodes:
        found = {rates[view.value] for view in sequence_operands(node) if view.value in rates}
        if isinstance(node, Timed):
            rate = node.length.rate
            ratio = node.stride if isinstance(node, Window) else Fraction(1, getattr(node, "factor", 1))
            require(rate > 0 and found <= {rate * ratio}, f"{node.name} does not fit the rate of its input")
            initial = node.initial if isinstance(node, Seeded) else None
            require(initial is None or initial.value not in rates, f"the initial state of {node.name} varies in time")
            found = set() if isinstance(node, Fold) else {rate}
        require(len(found) <= 1, f"{node.name} mixes sequences of different rates")
        rates |= {value: rate for rate in found for value in node.results}
    return rates


def demands_of(graph: Graph, rates: dict[int, Fraction]) -> dict[int, Demand]:
    demands: dict[int, Demand] = {}

    def want(value: int, demand: Demand) -> None:
        if value in rates:
            first, end = demands.get(value, demand)
            demands[value] = Demand(min(first, demand.first), end if end == demand.end else end.larger(demand.end))

    for port in graph.outputs:
        if port.length:
            want(port.value, Demand(0, port.length))
    for node in reversed(graph.nodes):
        if isinstance(node, Timed) and (node.out not in demands or not isinstance(node, Window | Bound | Spread)):
            for value in node.results:
                want(value, Demand(0, node.length))
        for value in node.results[1:]:
            if value in demands:
                want(node.out, demands[value])
        own = Demand(0, node.length) if isinstance(node, Timed) and node.out not in demands else demands.get(node.out)
        for view in sequence_operands(node):
            if own:
                want(view.value, _passed_on(node, own))
    return demands


def _passed_on(node: Node, own: Demand) -> Demand:
    match node:
        case Window(taps=taps, stride=stride, reverse=False):
            return Demand(own.first * stride + min(taps), (own.end - 1) * stride + (max(taps) + 1))
        case Bound():
            return Demand(max(own.first, 0), own.end.smaller(node.length))
        case Spread(factor=factor):
            return Demand(own.first // factor, (own.end + (factor - 1)) // factor)
        case Timed():
            return Demand(0, node.length)
    return own


def values_held_for_sequences(graph: Graph, rates: dict[int, Fraction]) -> set[int]:
    """The values without time that some sequence, or some reduction over time, depends on."""
    held = {port.value for port in graph.outputs if port.length}
    for node in reversed(graph.nodes):
        if isinstance(node, Timed) or node.out in rates or not held.isdisjoint(node.results):
            held.update(view.value for view in node.operands)
    return held - rates.keys()
