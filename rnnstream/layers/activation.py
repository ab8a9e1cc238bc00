"""Activations, as layers of their own and as settings of other layers."""

import math
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine.steps import Chain, Elementwise
from rnnstream.graph.frame import Graph
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.graph.node import View, whole
from rnnstream.layers.base import Layer, Signal
from rnnstream.models.backprop import Frames, Pullback, Tape

ACROSS_FEATURES = ("softmax", "log_softmax")
# The default alpha and beta of each activation that has them.
PARAMETERS = {name: function.defaults for name, function in FUNCTIONS.items() if function.in_cells}
PARAMETERS |= dict.fromkeys(ACROSS_FEATURES, ())


def as_formula(argument: str, act: Any, alpha: float | None = None, beta: float | None = None) -> Formula:
    """Read an activation given as a name, an `Activation`, a (name, alpha, beta) or None."""
    if isinstance(act, Activation):
        return act.formula
    if isinstance(act, tuple | list) and len(act) == 3:
        act = Formula(*act)
        return as_formula(argument, act.name, *act[1 : 1 + len(PARAMETERS.get(act.name, ()))])
    name = "identity" if act is None else act.lower() if isinstance(act, str) else None
    if name not in PARAMETERS:
        raise ValueError(f"{argument} must be an Activation or one of {list(PARAMETERS)}, got {act!r}.")
    values = [*PARAMETERS[name]]
    for index, (parameter, value) in enumerate((("alpha", alpha), ("beta", beta))):
        if value is not None:
            if index >= len(values):
                raise ValueError(f"{name} has no {parameter}.")
            values[index] = float(value)
    if not all(map(math.isfinite, values)):
        raise ValueError(f"The parameters of {name} must be finite, got {values}.")
    return Formula(name, *values)


def lower_activation(graph: Graph, formula: Formula, x: View) -> View:
    if formula.name in ACROSS_FEATURES:
        return graph.softmax(x, logarithm=formula.name == "log_softmax")
    return x if formula.name == "identity" else graph.apply(formula, x)


def record_activation(formula: Formula, frames: Frames, x: Array) -> tuple[Array, Pullback]:
    if formula.name in ACROSS_FEATURES:
        return _record_softmax(formula.name == "log_softmax", frames, x)
    width, itemsize = x.shape[2], x.itemsize
    (y,) = frames.sweep(Elementwise(whole(0, width), None, 1, formula.coded, itemsize), [x], [width])
    chain = Chain(whole(0, width), whole(1, width), 2, formula.coded, itemsize)
    return y, lambda tape, dy: frames.sweep(chain, [x, dy], [width])[0]


def _record_softmax(logarithm: bool, frames: Frames, x: Array) -> tuple[Array, Pullback]:
    y = frames.apply(lambda graph, view: graph.softmax(view, logarithm), x)
    probabilities = np.exp(frames.live_rows(y)) if logarithm else frames.live_rows(y).copy()

    def pullback(tape: Tape, dy: Array) -> Array:
        d_log = frames.live_rows(dy) if logarithm else frames.live_rows(dy) * probabilities
        return frames.spread(d_log - probabilities * d_log.sum(1, keepdims=True))

    return y, pullback


class Activation(Layer):
    """A function of each element, or a softmax over each frame.

    It is a layer, and also what `act=` takes when the defaults of alpha and beta will not do:
    `Activation("hard_sigmoid", alpha=1 / 6)` is PyTorch's and Keras 3's hard sigmoid.
    """

    def __init__(
        self,
        name: str,
        alpha: float | None = None,
        beta: float | None = None,
        *,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        self._formula = as_formula("name", name, alpha, beta)
        super().__init__(dtype, layout, name=self._formula)

    @property
    def formula(self) -> Formula:
        return self._formula

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        return x._replace(view=lower_activation(graph, self._formula, x.view))

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        return record_activation(self._formula, frames, x)

    def __repr__(self) -> str:
        name, *parameters = self._formula
        return f"Activation({', '.join(map(repr, [name, *parameters[: len(PARAMETERS[name])]]))})"
