"""How late each sequence is computed: a value with delay d has its position p in slot p + d."""

from fractions import Fraction

from rnnstream.graph.demand import Demand, sequence_operands
from rnnstream.graph.frame import Graph
from rnnstream.graph.lengths import Length, NoRuleError
from rnnstream.graph.node import Node, Timed
from rnnstream.graph.temporal import Bound, Position, Recall, Remember, Spread, Window

ANY_TIME = -(2**62)


def certain_from(length: Length) -> int:
    """The least delay at which a stream knows that each position that it computes exists."""
    return -length.values[0]


def is_read_past_end(node: Bound, demands: dict[int, Demand]) -> bool:
    return max((demands[node.out].end - node.length).values) > 0


def earliest_delays(graph: Graph, rates: dict[int, Fraction], demands: dict[int, Demand], floor: int) -> dict[int, int]:
    """The least that each sequence's operands allow, and at least `floor`."""
    loops = [node for node in graph.nodes if isinstance(node, Remember)]
    of_memories = {loop.memory.value: max(certain_from(loop.length), 0) for loop in loops}
    # A memory is as late as its update, which may wait for another memory.
    for _ in range(len(loops) + 1):
        delays = {port.value: 0 for port in graph.inputs}
        for node in graph.nodes:
            if node.out in rates:
                delay = of_memories[node.out] if isinstance(node, Recall) else _earliest(node, delays, demands)
                delays |= dict.fromkeys(node.results, max(delay, floor))
        wanted = {loop.memory.value: max(delays.get(view.value, 0) for view in loop.operands) for loop in loops}
        if wanted == of_memories:
            return delays
        of_memories = wanted
    raise NoRuleError("its state depends on steps that have not arrived")


def _earliest(node: Node, delays: dict[int, int], demands: dict[int, Demand]) -> int:
    delay = max((delays.get(view.value, ANY_TIME) for view in sequence_operands(node)), default=ANY_TIME)
    match node:
        case Window():
            return delay if node.reverse else (delay + max(node.taps)) // node.stride
        case Spread():
            return delay * node.factor
        case Bound():
            return max(delay, certain_from(node.length)) if is_read_past_end(node, demands) else delay
        case Position():
            return ANY_TIME
        case Timed():
            return max(delay, certain_from(node.length))
    return delay


def postpone_early_values(graph: Graph, delays: dict[int, int]) -> None:
    """Padding at the front lets positions be computed before the first frame. Wait for that frame where one can."""
    latest: dict[int, int] = {}
    for node in reversed(graph.nodes):
        if delays.get(node.out, 0) < 0:
            delays |= dict.fromkeys(node.results, min(latest.get(value, 0) for value in node.results))
        allowed = delays.get(node.out, 0)
        if isinstance(node, Window):
            allowed = (allowed + 1) * node.stride - 1 - max(node.taps)
        elif isinstance(node, Spread):
            allowed //= node.factor
        for view in sequence_operands(node):
            latest[view.value] = min(latest.get(view.value, 0), allowed)
