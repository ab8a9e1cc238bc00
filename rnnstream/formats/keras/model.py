"""A Keras model's config as a tree of layers, whatever version wrote it."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import DEEPEST_NESTING, MOST_NODES, check_limit

MODELS = ("Sequential", "Functional", "Model")


class Ref(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int = 0
    output: int = 0


class Call(NamedTuple):
    arguments: list[Any]
    options: dict[str, Any]


@dataclass(eq=False)
class Entry:
    """A layer. The `parts` of a model are its layers by name, and those of a wrapper are under their attributes."""

    kind: str
    config: dict[str, Any]
    calls: list[Call] = field(default_factory=list)
    parts: dict[str, Entry] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    inputs: Any = None  # a model's, as it takes them: one Ref, or a list or dict
    outputs: Any = None
    is_operation: bool = False

    @property
    def name(self) -> str:
        return str(self.config.get("name", self.kind))


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Ref) or not isinstance(tree, list | tuple | dict):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]


def mapped(function: Any, tree: Any, kind: type = Ref) -> Any:
    """With `function` of each leaf of that kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, item, kind) for key, item in tree.items()}
    return type(tree)(mapped(function, item, kind) for item in tree) if type(tree) in (list, tuple) else tree


def _is_link(item: Any) -> bool:
    return isinstance(item, list) and len(item) in (3, 4) and isinstance(item[0], str) and isinstance(item[1], int)


def _value(item: Any, links: bool = False) -> Any:
    """With `links`, a list such as ["lstm", 0, 0] is a tensor, as it is in all of Keras 2's calls."""
    if links and _is_link(item):
        return _value(item[2]) if item[0] == "_CONSTANT_VALUE" else Ref(*item[:3])
    if isinstance(item, list):
        return [_value(part, links) for part in item]
    if not isinstance(item, dict):
        return item
    config: Any = item.get("config")
    match item.get("class_name"):
        case "__keras_tensor__":
            return Ref(*config["keras_history"])
        case "__tuple__":
            return tuple(_value(item["items"] if config is None else config["value"], links))
        case "__slice__":
            return slice(*(_value(config[key]) for key in ("start", "stop", "step")))
        case "__ellipsis__":
            return ...
        case "__numpy__" | "__tensor__":
            return np.array(config["value"], config["dtype"])
    return {key: _value(part, links) for key, part in item.items()}


def _call(node: Any) -> Call:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Call(list(_value(node["args"])), _value(node["kwargs"]))
    links = [node] if _is_link(node) else list(node.values()) if isinstance(node, dict) else node
    options = _value(links[0][3], True) if _is_link(links[0]) and links[0][3:] else {}
    return Call([_value(links[0] if len(links) == 1 else node, True)], options)


def parse(item: dict[str, Any], depth: int = 0) -> Entry:
    check_limit("The nesting of models", depth, DEEPEST_NESTING)
    kind, config, module = item["class_name"], item["config"], item.get("module") or "keras"
    if item.get("registered_name") not in (None, kind, "Functional") or not module.startswith(
        ("keras", "tf_keras", "tensorflow")
    ):
        return Entry(
            f"the custom layer {kind}", {"name": config.get("name")}, list(map(_call, item.get("inbound_nodes", [])))
        )
    config = {"layers": config} if isinstance(config, list) else dict(config)
    layers = {key: config.pop(key) for key in ("layer", "backward_layer", "cell") if config.get(key)}
    layers |= {str(index): cell for index, cell in enumerate(config.pop("cells", []))}
    if kind == "Bidirectional":
        layers = {"forward_layer": layers["layer"], "backward_layer": layers.get("backward_layer", layers["layer"])}
    if kind in MODELS:
        check_limit("The number of layers", len(config["layers"]), MOST_NODES)
        layers = {layer.get("name") or layer["config"]["name"]: layer for layer in config.pop("layers")}
    parts = {key: parse(layer, depth + 1) for key, layer in layers.items()}
    entry = Entry(kind, _value(config), list(map(_call, item.get("inbound_nodes", []))), parts)
    # An .h5 file names no modules, but Keras 3 gives this key to every layer but some dropouts, and to no operation.
    is_keras_3 = any(isinstance(node, dict) and "args" in node for node in item.get("inbound_nodes", []))
    entry.is_operation = is_keras_3 and "trainable" not in config and kind not in MODELS and "Dropout" not in kind
    if kind == "Bidirectional" and not item["config"].get("backward_layer"):
        parts["backward_layer"].config["go_backwards"] = not parts["forward_layer"].config.get("go_backwards")
    if kind == "Sequential":
        _link_in_order(entry)
    elif kind in MODELS:
        entry.inputs, entry.outputs = (_value(config[key], True) for key in ("input_layers", "output_layers"))
        _count_calls_from_zero(entry)
    return entry


def _link_in_order(model: Entry) -> None:
    first = next(iter(model.parts.values()))
    if first.kind != "InputLayer":
        inner = first.parts[leaves(first.inputs)[0].layer] if first.kind in MODELS else first
        shape = input_shape(inner) or model.config.get("build_input_shape")
        model.parts = {"": Entry("InputLayer", {"batch_shape": shape})} | model.parts
    names = list(model.parts)
    for before, name in pairwise(names):
        model.parts[name].calls = [Call([Ref(before)], {})]
    model.inputs, model.outputs = Ref(names[0]), Ref(names[-1])


def _count_calls_from_zero(model: Entry) -> None:
    """Some versions count the making of a nested model as its first call."""
    refs = leaves([model.outputs, [list(call) for part in model.parts.values() for call in part.calls]])
    calls = {name: {0} for name in model.parts}
    for ref in refs:
        if isinstance(ref, Ref):
            calls[ref.layer].add(ref.call)
    late = {name for name, part in model.parts.items() if part.kind in MODELS and max(calls[name]) == len(part.calls)}

    def counted(ref: Ref) -> Ref:
        return ref._replace(call=ref.call - (ref.layer in late))

    model.outputs = mapped(counted, model.outputs)
    for part in model.parts.values():
        part.calls = [Call(*mapped(counted, list(call))) for call in part.calls]


def input_shape(entry: Entry) -> list[int | None] | None:
    """With the batch axis."""
    shape = entry.config.get("batch_shape") or entry.config.get("batch_input_shape")
    return list(shape) if shape else None
