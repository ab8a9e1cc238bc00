"""Checks a graph before it is compiled. The engine trusts every index, so nothing may pass unchecked here."""

import math
from typing import Any

import numpy as np

from rnnstream.common.arrays import Shape
from rnnstream.common.limits import LARGEST_TENSOR, LARGEST_VOCABULARY, MOST_ELEMENTS, MOST_NODES, check_limit
from rnnstream.graph import schedule
from rnnstream.graph.compile import state_part
from rnnstream.graph.frame import Graph, Node, View
from rnnstream.graph.steps import FUNCTIONS, GATE_COUNTS, cell_state_size
from rnnstream.kernels.table import Function


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _counts(*numbers: Any, least: int = 1) -> bool:
    return all(type(number) is int and least <= number <= MOST_ELEMENTS for number in numbers)


def check_graph(graph: Graph) -> None:
    check_limit("The number of nodes", len(graph.nodes), 8 * MOST_NODES)
    shapes = [*graph.state.values(), *(port.shape for port in graph.inputs + graph.outputs)]
    require(_counts(*graph.sizes, *(size for shape in shapes for size in shape)), "A size is not a positive integer.")
    check_limit("The size of a value or of the state", max([*graph.sizes, graph.state_size]), LARGEST_TENSOR)
    check_limit("The size of all values", sum(graph.sizes), MOST_ELEMENTS)
    defined: set[int] = set()

    def define(value: int, size: int) -> None:
        require(_counts(value, least=0) and value < len(graph.sizes) and value not in defined, f"Value {value} is bad.")
        require(graph.sizes[value] == size, f"Value {value} must have {size} elements.")
        defined.add(value)

    for port in graph.inputs:
        define(port.value, math.prod(port.shape))
    for value, constant in graph.constants.items():
        define(value, constant.size)
    given = set(defined)
    for index, node in enumerate(graph.nodes):
        try:
            for view in node.inputs:
                _check_view(view, graph, defined, node.op == "elementwise" and len(node.inputs) == 2)
            for value, size in zip(node.outputs, _output_sizes(node, graph), strict=True):
                define(value, size)
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise ValueError(f"Node {index} ({node.op}) is inconsistent: {error}") from None
    _check_ports(graph, defined - given)
    _check_state(graph)


def _check_view(view: View, graph: Graph, defined: set[int], may_repeat: bool) -> None:
    require(_counts(view.value, view.offset, view.stride, least=0) and _counts(view.rows, view.width), "a bad view")
    require(view.value in defined and (view.varies or may_repeat), "it reads a value that it cannot")
    end = view.offset + (view.rows - 1) * view.stride + (view.width if view.varies else 1)
    require(end <= graph.sizes[view.value], "it reads past the end of a value")


def _check_formula(formula: Any, operands: int = 1) -> None:
    name, alpha, beta = formula
    require((FUNCTIONS[name] >= Function.ADD) + 1 == operands, f"{name} does not take {operands} operands")
    require(not math.isnan(alpha + 0 * beta), "a parameter is not a number")


def _check_arrays(node: Node, required: dict[str, Shape], optional: dict[str, Shape]) -> None:
    shapes = {name: array.shape for name, array in node.arrays.items()}
    require(required.items() <= shapes.items() <= (required | optional).items(), f"arrays of shapes {shapes}")
    require(all(array.size for array in node.arrays.values()), "an empty array")


def _check_cell(node: Node) -> tuple[int, int, int]:
    """Return the sizes of a cell's input, output and state."""
    kind, (inputs, columns) = node.options["cell"], node.arrays["w_x"].shape
    outputs = units = columns // GATE_COUNTS[kind]
    required: dict[str, Shape] = {"w_x": (inputs, GATE_COUNTS[kind] * units)}
    optional: dict[str, Shape] = {"bias": (columns,)}
    if kind == "sru":
        required, optional = {"w_x": (units, 3 * units)}, {"bias": (2 * units,)}
    else:
        if kind == "lstm" and "projection" in node.arrays:
            outputs = node.arrays["projection"].shape[1]
            required["projection"] = (units, outputs)
        required["w_h"] = (outputs, columns)
        optional |= {"lstm": {"peepholes": (3 * units,)}, "gru": {"candidate_bias": (units,)}}.get(kind, {})
        require(len(node.options["activations"]) == 3, "a cell has three activations")
        for formula in node.options["activations"]:
            _check_formula(formula)
    _check_arrays(node, required, optional)
    return inputs, outputs, cell_state_size(kind, node.arrays)


def _output_sizes(node: Node, graph: Graph) -> list[int]:
    options, shapes = node.options, [(view.rows, view.width) for view in node.inputs]
    require(node.op in schedule.ORDERED or not options.get("reverse"), "it has no direction")
    require(type(options.get("reverse", False)) is bool, "a bad direction")
    if node.op == "recall":
        require(not shapes, "it takes no operand")
        return [graph.sizes[node.outputs[0]]]
    if node.op == "copy":
        return [_check_copy(node, graph)]
    rows, width = shapes[0]
    match node.op:
        case "product":
            columns = node.arrays["w"].shape[1]
            _check_arrays(node, {"w": (width, columns)}, {"bias": (columns,)})
            _check_formula(options["activation"])
            wanted, sizes = shapes[:1], [rows * columns]
        case "pair_product":
            depth, other = options["depth"], shapes[1][1]
            require(_counts(depth) and width % depth == other % depth == 0, "a bad depth")
            wanted, sizes = [(rows, width), (rows, other)], [rows * (width // depth) * (other // depth)]
        case "elementwise":
            _check_formula(options["formula"], len(shapes))
            wanted, sizes = shapes[:1] * len(shapes), [rows * width]
        case "reduce":
            terms = options["terms"]
            require(_counts(terms) and width % terms == 0, "a bad number of terms")
            _check_arrays(node, {}, {"factors": (terms, width // terms)})
            wanted, sizes = shapes[:1], [rows * width // terms]
        case "lookup":
            count, columns = node.arrays["table"].shape
            require(0 < count <= LARGEST_VOCABULARY and columns, "a bad table")
            wanted, sizes = [(rows, 1)], [rows * columns]
        case "delay":
            require(_counts(*options["delays"], least=0) and max(options["delays"]), "bad delays")
            wanted, sizes = [(1, width)], [len(options["delays"]) * width]
        case "last":
            require("formula" not in options, "it has no formula")
            wanted, sizes = [(1, width)], [width]
        case "remember":
            require(width == graph.sizes[node.inputs[0].value], "it takes a whole value")
            wanted, sizes = [(1, width)], []
        case "recur":
            inputs, outputs, _ = _check_cell(node)
            wanted, sizes = [(1, inputs), (1, 1)][: len(shapes)], [outputs]
        case "scan":
            inputs, outputs, state = _check_cell(node)
            rows, cells = options["rows"], options["rows"] * options["length"]
            require(_counts(rows, options["length"], cells * node.arrays["w_x"].shape[1]), "a bad size")
            wanted, sizes = (
                [(1, cells * inputs), (1, rows * state), (1, cells)][: max(len(shapes), 2)],
                [cells * outputs, rows * state],
            )
        case _:
            raise ValueError("no such operation")
    require(shapes == wanted, f"operands of shapes {shapes}, where {wanted} belong")
    return sizes


def _check_copy(node: Node, graph: Graph) -> int:
    runs = node.arrays["runs"]
    require(runs.dtype == np.int32 and runs.ndim == 2 and len(runs) and runs.min() >= 0, "bad runs")
    which, source, target, length = runs.astype(np.int64).T
    sizes = np.array([graph.sizes[view.value] for view in node.inputs], np.int64)
    require((source + length <= sizes[which]).all(), "it reads past the end of a value")
    require(np.array_equal(target, np.cumsum(length) - length), "its runs do not fill its output in order")
    return int(length.sum())


def _check_ports(graph: Graph, computed: set[int]) -> None:
    values = {port.value for port in graph.outputs}
    computed -= {node.outputs[0] for node in graph.nodes if node.op == "recall"}
    require(graph.inputs and values and values <= computed and len(values) == len(graph.outputs), "The ports are bad.")
    for ports in (graph.inputs, graph.outputs):
        require(len({port.name for port in ports}) == len(ports), "Two ports have one name.")
        for name, value, shape, time, batch in ports:
            axes = [axis for axis in (time, batch) if axis is not None]
            rank = len(shape) + (time is not None)
            right = _counts(value, *axes, least=0) and max(axes, default=-1) < rank and len(set(axes)) == len(axes)
            right = right and (batch is None or shape[batch - (time is not None and time < batch)] == 1)
            require(right and math.prod(shape) == graph.sizes[value], f"Port {name!r} does not fit its value.")


def _check_state(graph: Graph) -> None:
    end = 0
    for offset, size in sorted(part for node in graph.nodes if (part := state_part(node, graph))):
        require(type(offset) is int and offset == end, "The nodes' state overlaps or has gaps.")
        end += size
    require(end == graph.state_size, "The nodes' state is not the model's.")
    order = graph.state_order
    require(
        order is None or (order.dtype == np.int32 and np.array_equal(np.sort(order), np.arange(end))),
        "The state's order is bad.",
    )
    require(all(graph.state.get(k) == v.shape for k, v in graph.initial_state.items()), "The initial state is bad.")
    loop = [node for node in graph.nodes if node.op in ("recall", "remember")]
    if loop:
        require([node.op for node in loop] == ["recall", "remember"], "The loop is not closed.")
        memory, update = loop[0].outputs[0], loop[1].inputs[0].value
        require(memory != update and graph.sizes[memory] == graph.sizes[update], "The loop's ends differ.")
        passes = schedule.split_into_passes(graph, schedule.collapsed_values(graph)).values()
        readers = [node for node in graph.nodes if node in loop or any(view.value == memory for view in node.inputs)]
        require(any(all(node in nodes for node in readers) for nodes in passes), "The loop spans several passes.")
