"""Graphs that were saved in format version 1, said in today's terms. Their weights keep their names."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.limits import LARGEST_TENSOR, check_limit
from rnnstream.graph import storage
from rnnstream.graph.cells import CELLS
from rnnstream.graph.frame import Graph
from rnnstream.graph.node import require

EVERY_STEP = [[0], 1, 0]
DEFAULTS: dict[str, Any] = dict.fromkeys(("coupled", "repeat", "reverse", "carry", "has_states"), False)
DEFAULTS |= {"length": EVERY_STEP, "state": [], "gate_clip": 0, "cell_clip": 0}
OPERANDS = {"pair_product": "a b", "elementwise": "a b", "recur": "x live", "scan": "x initial live"}


def read_version_1(old: Mapping[str, Any], arrays: Mapping[str, Array]) -> Graph:
    migration = _Migration(old, arrays)
    nodes = [new for index, node in enumerate(old["nodes"]) for new in migration.nodes(index, node)]
    ports = {
        side: [[*port, None if port[1] in migration.collapsed else EVERY_STEP, False] for port in old[side]]
        for side in ("inputs", "outputs")
    }
    state = {
        name: [shape, f"initial.{name}" if f"initial.{name}" in arrays else None]
        for name, shape in old["state"].items()
    }
    parts = {"constants": migration.constants, "recipes": migration.recipes, "given": [], "conditions": []}
    return storage.read({**ports, **parts, "state": state, "nodes": nodes}, migration.arrays)


class _Migration:
    def __init__(self, old: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self.sizes, self.arrays, self.recipes = list(old["sizes"]), dict(arrays), list[Any]()
        self.by_owner: dict[str, list[str]] = {}
        for name in arrays:
            self.by_owner.setdefault(name.partition(".")[0], []).append(name)
        self.constants = [[int(name[9:]), self.weight(name)] for name in self.by_owner.get("constant", [])]
        self.fixed, self.collapsed, self.memory = {value for value, _ in self.constants}, set[int](), list[Any]()
        self.names, sizes = list(old["state"]), [math.prod(storage.as_shape(shape)) for shape in old["state"].values()]
        check_limit("The size of the state", sum(sizes), LARGEST_TENSOR)
        self.starts = np.cumsum([0, *sizes])
        # The file gives each visible element's place in the engine's line.
        self.visible = np.argsort(arrays.get("state.order", np.arange(sum(sizes))))

    def weight(self, name: str) -> int:
        self.recipes.append(["named", [name, list(self.arrays[name].shape)], []])
        return len(self.recipes) - 1

    def new_value(self, size: int) -> list[Any]:
        self.sizes.append(size)
        return [len(self.sizes) - 1, 0, 1, size, size, True]

    def parts(self, offset: int, size: int) -> list[Any]:
        elements, parts = self.visible[offset : offset + size], []
        require(offset >= 0 and len(elements) == size > 0, "A node's state is out of place.")
        owners = np.searchsorted(self.starts, elements, "right") - 1
        for run in np.split(np.arange(size), np.flatnonzero(np.diff(owners)) + 1):
            self.arrays[key := f"#{len(self.arrays)}"] = elements[run] - self.starts[owners[run[0]]]
            parts.append([self.names[owners[run[0]]], key])
        return parts

    def nodes(self, index: int, old: Mapping[str, Any]) -> list[dict[str, Any]]:
        op, options, inputs = old["op"], old["options"], old["inputs"]
        held = {name.partition(".")[2]: name for name in self.by_owner.get(str(index), [])}
        new = DEFAULTS | options | dict(zip(OPERANDS.get(op, "x").split(), inputs, strict=False))
        new |= {key: name if key == "runs" else self.weight(name) for key, name in held.items()}
        new |= {"kind": op, "results": old["outputs"], "name": old["name"]}
        sources = {view[0] for view in inputs} - self.fixed
        if op == "last" or (sources and sources <= self.collapsed and op not in ("recur", "delay")):
            self.collapsed.update(old["outputs"])
        match op:
            case "copy":
                return [new | {"sources": inputs}]
            case "lookup":
                table = self.new_value(self.arrays[held["table"]].size)
                self.constants.append([table[0], new["table"]])
                width = self.arrays[held["table"]].shape[1]
                return [new | {"table": [table[0], 0, inputs[0][2], 0, table[4], True], "width": width}]
            case "scan":
                return [new | {"cell": new | {"kind": options["cell"]}, "count": options["length"]}]
            case "recur":
                cell = CELLS[options["cell"]](**{key: self.arrays[name] for key, name in held.items()})
                return [
                    new | {"cell": new | {"kind": cell.kind}, "state": self.parts(options["state"], cell.state_size)}
                ]
            case "delay":
                bound, span = self.new_value(inputs[0][4]), max(options["delays"])
                window = {"kind": "window", "x": bound, "taps": [-delay for delay in options["delays"]], "stride": 1}
                window |= {"head": span, "state": self.parts(options["state"], span * bound[4])}
                return [new | {"kind": "bound", "results": bound[:1], "state": [], "reverse": False}, new | window]
            case "last":
                return [new | {"kind": "fold", "reduction": "last"}]
            case "recall":
                size = self.sizes[old["outputs"][0]]
                self.memory = [old["outputs"][0], 0, 1, size, size, True]
                return [new | {"size": size, "state": self.parts(options["state"], size)}]
            case "remember":
                return [new | {"memory": self.memory, "update": inputs[0]}]
        return [new]
