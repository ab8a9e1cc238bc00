"""A graph as JSON and arrays, for the saved file. `docs/formats.md` describes the result."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, Shape
from rnnstream.graph import cells, stateless, temporal
from rnnstream.graph.frame import Graph, Port, StateArray
from rnnstream.graph.functions import Formula
from rnnstream.graph.lengths import Condition, Length
from rnnstream.graph.node import Node, Part, View, require
from rnnstream.graph.weights import Constant, Weight, derive, named, parts_of

_TIMED, _FED_BACK = "length reverse state", "w_x w_h bias activations gate_clip"
# The class of each kind of node and cell, and the fields that the file holds. A field's name decides its form.
KINDS: dict[str, tuple[Any, str]] = {
    "product": (stateless.Product, "x w bias activation"),
    "pair_product": (stateless.PairProduct, "a b depth turns_a turns_b"),
    "elementwise": (stateless.Elementwise, "formula a b"),
    "reduce": (stateless.Reduce, "x reduction terms scale factors"),
    "lookup": (stateless.Lookup, "x table width wraps"),
    "exact": (stateless.Exact, "x"),
    "copy": (stateless.Copy, "sources runs"),
    "scan": (stateless.Scan, "cell x initial live rows count backwards"),
    "bound": (temporal.Bound, f"x {_TIMED}"),
    "window": (temporal.Window, f"x taps stride head initial {_TIMED}"),
    "spread": (temporal.Spread, f"x factor {_TIMED}"),
    "position": (temporal.Position, _TIMED),
    "fold": (temporal.Fold, f"x reduction carry {_TIMED}"),
    "running": (temporal.Running, f"x reduction live {_TIMED}"),
    "recur": (temporal.Recur, f"cell x live initial repeat has_states {_TIMED}"),
    "recall": (temporal.Recall, f"size initial {_TIMED}"),
    "remember": (temporal.Remember, f"memory update live {_TIMED}"),
    "lstm": (cells.Lstm, f"{_FED_BACK} peepholes projection cell_clip coupled"),
    "gru": (cells.Gru, f"{_FED_BACK} candidate_bias reset_after"),
    "rnn": (cells.Rnn, _FED_BACK),
    "sru": (cells.Sru, "w_x bias"),
}
OPTIONAL = {
    "b",
    "live",
    "initial",
    "bias",
    "factors",
    "peepholes",
    "projection",
    "candidate_bias",
    "turns_a",
    "turns_b",
}


class _Writer:
    def __init__(self, prefix: str) -> None:
        self.prefix, self.arrays, self.recipes = prefix, dict[str, Array](), list[Any]()
        self.numbers: dict[int, int] = {}
        self.seen: set[int] = set()

    def fields(self, kind: str, holder: Any) -> dict[str, Any]:
        return {"kind": kind} | {name: self.plain(getattr(holder, name)) for name in KINDS[kind][1].split()}

    def plain(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            self.arrays[name := f"{self.prefix}#{len(self.arrays)}"] = item
            return name
        if isinstance(item, Weight):
            for part in parts_of(item, self.seen):
                setting = self.plain(part.setting) if part.operands else [part.setting, part.shape]
                self.recipes.append([part.step, setting, self.plain(part.operands)])
                self.numbers[id(part)] = len(self.recipes) - 1
            return self.numbers[id(item)]
        if isinstance(item, cells.Cell):
            return self.fields(item.kind, item)
        if isinstance(item, Length | Condition):
            return self.plain(tuple(vars(item).values()))
        if isinstance(item, range):
            return [item.start, item.stop, item.step]
        if isinstance(item, tuple | list):
            return list(map(self.plain, item))
        return item.item() if isinstance(item, np.generic) else item


def describe(graph: Graph, prefix: str = "") -> tuple[dict[str, Any], dict[str, Array]]:
    """The arrays are those other than the named weights. Their names start with `prefix` and "#"."""
    writer = _Writer(prefix)
    nodes = [node for node in graph.nodes if not isinstance(node, temporal.Given)]
    description = {
        **{
            side: writer.plain(getattr(graph, side))
            for side in ("inputs", "given", "outputs", "conditions", "overlaps")
        },
        "state": {name: writer.plain(array[:2]) for name, array in graph.state.items() if array.role == "carried"},
        "constants": writer.plain(list(graph.constants.items())),
        "nodes": [writer.fields(node.op, node) | {"results": node.results, "name": node.name} for node in nodes],
    }
    return description | {"recipes": writer.recipes}, writer.arrays


def _exactly(kind: type) -> Callable[[Any], Any]:
    def checked(item: Any) -> Any:
        require(
            type(item) is kind and not (isinstance(item, int) and abs(item) > 2**31),
            f"{item!r:.40} is no {kind.__name__}",
        )
        return item

    return checked


as_int, as_bool, as_text = _exactly(int), _exactly(bool), _exactly(str)


def as_shape(item: Any) -> Shape:
    require(all(as_int(size) > 0 for size in item), "a size is not positive")
    return tuple(item)


def as_formula(item: Any) -> Formula:
    name, alpha, beta = item
    return Formula(as_text(name), float(alpha), float(beta))


def as_length(item: Any) -> Length:
    values, growth, clock = item
    length = Length(tuple(map(as_int, values)), as_int(growth), as_int(clock))
    return Length.of(length, length.period, clock)


class _Reader:
    """Each node goes through `Graph.add`, which checks it as it does any other."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays, self.graph, self.values, self.recipes = arrays, Graph(), dict[int, int](), list[Constant]()
        self.forms: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("x", "a", "b", "table", "initial", "live", "memory", "update"), self.view),
            **dict.fromkeys(("w", "w_x", "w_h", "bias", "factors", "peepholes", "projection"), self.constant),
            **dict.fromkeys(("depth", "terms", "width", "rows", "count", "stride", "head", "factor", "size"), as_int),
            **dict.fromkeys(
                ("wraps", "backwards", "reverse", "carry", "repeat", "has_states", "coupled", "turns_a", "turns_b"),
                as_bool,
            ),
            **dict.fromkeys(("scale", "gate_clip", "cell_clip"), float),
            **dict.fromkeys(("activation", "formula"), as_formula),
            "candidate_bias": self.constant,
            "reset_after": as_bool,
            "reduction": as_text,
            "length": as_length,
            "cell": lambda item: self.instance(item, cells.Cell),
            "runs": arrays.__getitem__,
            "sources": lambda item: tuple(map(self.view, item)),
            "taps": lambda item: tuple(map(as_int, item)),
            "activations": lambda item: tuple(map(as_formula, item)),
            "state": lambda item: tuple(Part(as_text(name), some and self.indices(some)) for name, some in item),
        }

    def view(self, item: Any) -> View:
        value, offset, rows, stride, width, varies = item
        return View(self.values[value], as_int(offset), as_int(rows), as_int(stride), as_int(width), as_bool(varies))

    def constant(self, item: Any) -> Constant:
        return self.arrays[item] if isinstance(item, str) else self.recipes[item]

    def indices(self, item: Any) -> Any:
        indices = self.arrays[item] if isinstance(item, str) else range(*map(as_int, item))
        require(isinstance(indices, range) or (indices.ndim == 1 and indices.dtype.kind == "i"), "bad indices")
        return indices

    def add_recipe(self, step: str, setting: Any, operands: list[Any]) -> None:
        if step == "named":
            self.recipes.append(named(as_text(setting[0]), as_shape(setting[1])))
            return
        if step in ("take", "apply"):
            setting = (as_int(setting[0]), self.indices(setting[1])) if step == "take" else as_formula(setting)
        self.recipes.append(
            derive(step, tuple(setting) if type(setting) is list else setting, *map(self.constant, operands))
        )

    def instance(self, item: Mapping[str, Any], base: type) -> Any:
        kind, names = KINDS[item["kind"]]
        require(issubclass(kind, base), f"{item['kind']} is out of place")
        absent = {name for name in OPTIONAL if item.get(name) is None} - {"b" if kind is stateless.PairProduct else ""}
        return kind(**{name: self.forms[name](item[name]) for name in names.split() if name not in absent})

    def define(self, number: Any, view: View) -> int:
        require(self.values.setdefault(as_int(number), view.value) == view.value, f"value {number} is made twice")
        return view.value

    def port(self, item: Any) -> Port:
        name, value, shape, time, batch, length, flipped = item
        port = Port(as_text(name), value, as_shape(shape), time, batch, length and as_length(length), as_bool(flipped))
        axes = [as_int(axis) for axis in (time, batch) if axis is not None]
        fits = all(0 <= axis < len(shape) + (time is not None) for axis in axes) and len(set(axes)) == len(axes)
        require(fits and math.prod(port.features) == port.size, f"the axes of {name!r} do not fit")
        return port

    def read(self, description: Mapping[str, Any]) -> Graph:
        graph = self.graph
        for recipe in description["recipes"]:
            self.add_recipe(*recipe)
        for name, (shape, initial) in description["state"].items():
            graph.state[name] = StateArray(as_shape(shape), None if initial is None else self.constant(initial))
        for port in map(self.port, description["inputs"]):
            require(port.length and (port.length.values, port.length.growth) == ((0,), 1), "an input's length is bad")
            graph.inputs.append(port._replace(value=self.define(port.value, graph.add_value(port.size))))
        for port in map(self.port, description["given"]):
            self.define(port.value, graph.add_given(port))
        for number, constant in description["constants"]:
            self.define(number, graph.add_constant(self.constant(constant)))
        for index, item in enumerate(description["nodes"]):
            try:
                node = self.instance(item, Node)
                node.name = as_text(item["name"])
                graph.add(node)
                for number, value in zip(item["results"], node.results, strict=True):
                    self.define(number, View(value, 0, 0, 0, 0))
            except (ValueError, KeyError, TypeError, IndexError) as error:
                raise ValueError(f"Node {index} is inconsistent: {error}") from None
        graph.outputs = [
            port._replace(value=self.values[port.value]) for port in map(self.port, description["outputs"])
        ]
        graph.overlaps = list(map(as_int, description.get("overlaps", ())))
        graph.conditions = [Condition(as_length(a), as_bool(b), as_text(c)) for a, b, c in description["conditions"]]
        for ports in (graph.inputs + graph.given, graph.outputs):
            require(len({port.name for port in ports}) == len(ports), "Two ports have one name.")
        require(graph.inputs and graph.outputs, "It has no ports.")
        require(all(port.size == graph.sizes[port.value] for port in graph.outputs), "A port does not fit its value.")
        return graph


def read(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Graph:
    """The inverse of `describe`."""
    return _Reader(arrays).read(description)
