"""One cell on a caller's own arrays, which may change from call to call."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache

from rnnstream.common.arrays import Array, Shape
from rnnstream.engine.core.records import Form
from rnnstream.engine.plan import Plan
from rnnstream.graph.cells import Cell
from rnnstream.graph.frame import Graph, Port, StateArray
from rnnstream.graph.node import Part
from rnnstream.graph.program import Program
from rnnstream.graph.temporal import Recur
from rnnstream.graph.weights import named
from rnnstream.models import recording
from rnnstream.models.recording import Frames


@lru_cache(256)
def _program(
    make: Callable[..., Cell],
    options: tuple[Hashable, ...],
    shapes: tuple[tuple[str, Shape], ...],
    reverse: bool,
    gates: bool,
) -> tuple[Cell, Program]:
    cell, graph = make(*options, **{name: named(name, shape) for name, shape in shapes}), Graph()
    x, graph.state["state"] = graph.add_value(cell.inputs), StateArray((cell.state_size,))
    graph.add(node := Recur(cell=cell, x=x, reverse=reverse, has_gates=gates, state=(Part("state"),)))
    graph.inputs = [Port("x", x.value, (cell.inputs,))]
    graph.outputs = [Port(str(value), value, (graph.sizes[value],)) for value in node.results]
    return cell, Program(graph)


class LoneCell:
    """`make(*options, **weights)` gives the cell. Its outputs are y and, with `gates`, those. A state is c then y."""

    def __init__(
        self,
        make: Callable[..., Cell],
        weights: Mapping[str, Array | None],
        *options: Hashable,
        reverse: bool = False,
        gates: bool = False,
    ) -> None:
        self.weights = {name: array for name, array in weights.items() if array is not None}
        shapes = tuple([(name, array.shape) for name, array in self.weights.items()])
        self.cell, self.program = _program(make, options, shapes, reverse, gates)

    def plan(self, itemsize: int, form: Form) -> Plan:
        return self.program.schedule(itemsize, False).load(self.weights, form)

    def advance(self, frames: Frames, x: Array, state: Array, *outputs: Array) -> list[Array]:
        return self.plan(state.itemsize, frames.form).run([x], list(outputs), state, *frames)

    def record(self, frames: Frames, x: Array, state: Array) -> tuple[Array, Array]:
        """Return y and the tape."""
        (y, *_), (tape,) = recording.record(self.program, self.weights, [x], state, frames)
        return y, tape

    def unwind(
        self, frames: Frames, tape: Array, dys: list[Array], dstate: Array, wants_dx: bool = True, of_cell: bool = False
    ) -> tuple[Array, dict[str, Array]]:
        """Return the gradients of x, if it is wanted, and of the weights. Update `dstate` in place.

        With `of_cell` the weights are the cell's own, and not the arrays that those were made from.
        """
        pulled = recording.unwind(self.program, self.weights, [tape], dys, dstate, frames, wants_dx)
        if of_cell:
            return pulled.inputs[0], {name: pulled.constants[w] for name, w in self.cell.weights.items()}  # type: ignore[return-value]
        return pulled.inputs[0], recording.by_weight(self.program, self.weights, pulled.constants)  # type: ignore[return-value]
