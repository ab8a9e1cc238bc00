"""Activations, as layers of their own and as settings of other layers."""

import math
from typing import Any

from rnnstream.graph.frame import Graph
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.graph.node import View
from rnnstream.layers.base import Layer, Signal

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

    def __repr__(self) -> str:
        name, *parameters = self._formula
        return f"Activation({', '.join(map(repr, [name, *parameters[: len(PARAMETERS[name])]]))})"
