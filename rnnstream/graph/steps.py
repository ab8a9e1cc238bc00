"""Builds the engine's step for each kind of node."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import FLOAT32, FLOAT64, Array
from rnnstream.engine import cells, recurrences, steps
from rnnstream.engine.matrix import Matrix
from rnnstream.graph.frame import IDENTITY, Formula, Node
from rnnstream.kernels.table import Function, Reduction

DTYPES = {"float32": FLOAT32, "float64": FLOAT64, "int16": FLOAT32}
GATE_COUNTS = {"lstm": 4, "gru": 3, "sru": 3, "rnn": 1}
DEFAULT_ACTIVATIONS = (Formula("sigmoid"), Formula("tanh"), Formula("tanh"))  # gate, candidate, output
FUNCTIONS = {function.name.lower(): int(function) for function in Function}
# Shorter runs of a copy are faster as single elements.
SHORTEST_RUN = 4


def coded(formula: Formula) -> tuple[int, float, float]:
    return FUNCTIONS[formula[0]], formula[1], formula[2]


def cell_state_size(kind: str, arrays: Mapping[str, Array]) -> int:
    units = arrays["w_x"].shape[1] // GATE_COUNTS[kind]
    return int(units + len(arrays["w_h"]) if kind == "lstm" else units)


def make_cell(
    kind: str, arrays: Mapping[str, Array], options: Mapping[str, Any], form: str, backward: bool = False
) -> cells.Cell:
    """`arrays` have the cell's dtype. `form` is as for `Matrix`."""
    w_x, bias = arrays["w_x"], arrays.get("bias")
    if kind == "sru":
        return cells.SruCell(w_x, bias, form, backward)
    common = (w_x, arrays["w_h"], bias, form, backward, tuple(map(coded, options["activations"])))
    gate_clip = options.get("gate_clip", 0)
    if kind == "rnn":
        return cells.RnnCell(*common, gate_clip)
    if kind == "gru":
        return cells.GruCell(*common, arrays.get("candidate_bias"), options["reset_after"], gate_clip)
    peepholes = arrays["peepholes"].reshape(3, -1) if "peepholes" in arrays else None
    return cells.LstmCell(
        *common,
        peepholes=None if peepholes is None else tuple(peepholes),
        projection=arrays.get("projection"),
        cell_clip=options.get("cell_clip", 0),
        gate_clip=gate_clip,
        coupled=options.get("coupled", False),
    )


def _copies(node: Node, itemsize: int) -> list[steps.Step]:
    copies: list[steps.Step] = []
    for index, source in enumerate(node.inputs):
        runs = node.arrays["runs"][node.arrays["runs"][:, 0] == index, 1:]
        is_long = runs[:, 2] >= SHORTEST_RUN
        short = runs[~is_long]
        lengths = short[:, 2]
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        singles = np.repeat(short[:, :2], lengths, axis=0) + within[:, None]
        runs, singles = (np.ascontiguousarray(table, np.int32) for table in (runs[is_long], singles))
        copies.append(steps.Copy(source.value, node.outputs[0], runs, singles, itemsize))
    return copies


def make_steps(node: Node, precision: str) -> list[steps.Step]:
    dtype = DTYPES[precision]
    itemsize, options = dtype.itemsize, node.options
    if node.op == "copy":
        return _copies(node, itemsize)
    arrays = {
        name: np.require(array, dtype, ["A"] if name[0] == "w" else ["A", "C"]) for name, array in node.arrays.items()
    }
    form = "int16" if precision == "int16" else "packed"
    x, second, third = (*node.inputs, None, None)[:3]
    assert x is not None
    out = node.outputs[0]
    step: steps.Step
    match node.op:
        case "product":
            step = steps.Product(x, out, Matrix(arrays["w"], arrays.get("bias"), form), coded(options["activation"]))
        case "pair_product":
            step = steps.PairProduct(x, second, out, options["depth"], itemsize)
        case "elementwise" | "last":
            step = steps.Elementwise(x, second, out, coded(options.get("formula", IDENTITY)), itemsize)
        case "reduce":
            reduction = Reduction[options["reduction"].upper()]
            step = steps.Reduce(x, out, reduction, options["terms"], options["scale"], arrays.get("factors"), itemsize)
        case "lookup":
            step = steps.Lookup(x, out, arrays["table"], options["wraps"])
        case "delay":
            step = recurrences.Delay(x, out, np.array(options["delays"], np.intp), options["state"], itemsize)
        case "recur":
            cell = make_cell(options["cell"], arrays, options, form)
            step = recurrences.Recur(cell, x, out, options["state"], second, options.get("repeat", False))
        case _:
            cell = make_cell(options["cell"], arrays, options, form)
            shape = (options["rows"], options["length"])
            step = recurrences.Scan(cell, x, second, third, out, node.outputs[1], *shape, options["backwards"])
    return [step]
