"""Deeplearning4j's layers and vertices, on (batch, time, feature) or (batch, feature)."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.formats.dl4j.file import kind_of
from rnnstream.graph.cells import SIGMOID, TANH, Lstm, Rnn
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.tracing import formulas, norms, products, reductions, windows
from rnnstream.tracing.elementwise import add, apply, astype, divide, multiply, subtract
from rnnstream.tracing.indexing import concatenate, flip, take
from rnnstream.tracing.layout import INT64, reshape, swapaxes, transpose
from rnnstream.tracing.recurrences import recur
from rnnstream.tracing.subscripts import getitem
from rnnstream.tracing.tracer import UnsupportedError, active

ACTIVATIONS = {name: Formula(name) for name in ("identity", "tanh", "relu", "sigmoid", "softsign", "softplus")}
ACTIVATIONS |= {"swish": Formula("silu"), "selu": Formula("selu", *formulas.SELU), "relu6": Formula("clip", 0, 6)}
ACTIVATIONS |= {"hardsigmoid": Formula("hard_sigmoid", 0.2, 0.5), "hardtanh": Formula("clip", -1, 1)}
MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "CONCAT": lambda xs: concatenate(xs, -1),
    "ADD": lambda xs: reduce(add, xs),
    "SUBTRACT": lambda xs: reduce(subtract, xs),
    **dict.fromkeys(("MUL", "PRODUCT"), lambda xs: reduce(multiply, xs)),
    "AVERAGE": lambda xs: divide(reduce(add, xs), len(xs)),
    "MAX": lambda xs: reduce(lambda a, b: apply("max", a, b), xs),
}


class Parameters:
    """Hands out the flat parameters in order, under the names that Deeplearning4j's `paramTable` has."""

    def __init__(self, flat: Array) -> None:
        self.flat, self.used, self.prefix = flat, 0, ""

    def take(self, name: str, *shape: int, order: Any = "F") -> Any:
        start, self.used = self.used, self.used + math.prod(shape)
        if min(shape) < 1 or self.used > len(self.flat):
            raise ValueError(f"its parameters do not fit the {len(self.flat)} that the file has")
        return active().weight(self.prefix + name, self.flat[start : self.used].reshape(shape, order=order))

    def bias(self, config: dict[str, Any]) -> Any:
        return self.take("b", config["nout"]) if config.get("hasBias", config.get("useBias", True)) else None


def formula_of(activation: Any, in_cell: bool = False) -> Formula:
    name, fields = kind_of(activation) if activation else ("identity", {})
    formula = (
        Formula(name.replace("lrelu", "leaky_relu"), fields["alpha"])
        if name in ("lrelu", "elu")
        else ACTIVATIONS.get(name)
    )
    has_options = name == "relu" and any(fields.get(key) for key in ("max", "threshold", "negativeSlope"))
    if formula is None or has_options or (in_cell and not FUNCTIONS[formula.name].in_cells):
        raise UnsupportedError(f"the activation {name}")
    return formula


def activated(x: Any, config: dict[str, Any]) -> Any:
    activation = config["activationFn"]
    return (
        reductions.softmax(x)
        if activation and kind_of(activation)[0] == "softmax"
        else apply(formula_of(activation), x)
    )


def dense(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    y = products.matmul(x, parameters.take("W", config["nin"], config["nout"]))
    return activated(norms.scaled(y, None, parameters.bias(config)), config)


def embedding(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    y = take(parameters.take("W", config["nin"], config["nout"]), astype(take(x, 0, -1), INT64), 0, wraps=False)
    return activated(norms.scaled(y, None, parameters.bias(config)), config)


def lstm(config: dict[str, Any], parameters: Parameters, x: Any, peepholes: int = 0, side: str = "") -> Any:
    """The blocks are the candidate and the forget, output and input gates. The last three have peepholes."""
    units, act = config["nout"], formula_of(config["activationFn"], True)
    shapes = {"W": (config["nin"], 4 * units), "RW": (units, 4 * units + peepholes), "b": (4 * units,)}
    w_x, w_h, bias = (parameters.take(name + side, *shape) for name, shape in shapes.items())
    columns = np.add.outer(np.array([3, 1, 0, 2]) * units, np.arange(units)).ravel()
    cell = Lstm(
        **{name: take(w, columns, -1) for name, w in (("w_x", w_x), ("w_h", w_h), ("bias", bias))},
        peepholes=reshape(transpose(take(w_h, [-1, -3, -2], 1)), [-1]) if peepholes else None,
        activations=(
            formula_of(config["gateActivationFn"], True) if "gateActivationFn" in config else SIGMOID,
            act,
            act,
        ),
    )
    return swapaxes(recur(cell, swapaxes(x, 0, 1), backwards=side == "B")[0], 0, 1)


def simple_rnn(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    w_x, w_h = (
        parameters.take("W", config["nin"], config["nout"]),
        parameters.take("RW", config["nout"], config["nout"]),
    )
    activations = SIGMOID, formula_of(config["activationFn"], True), TANH
    cell = Rnn(w_x=w_x, w_h=w_h, bias=parameters.bias(config), activations=activations)
    return swapaxes(recur(cell, swapaxes(x, 0, 1))[0], 0, 1)


def bidirectional(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    prefix, ys = parameters.prefix, []
    for side, key in ("f", "fwd"), ("b", "bwd"):
        parameters.prefix = prefix + side
        y = layer(config[key], parameters, x if side == "f" else flip(x, 1))
        ys.append(flip(y, 1) if side == "b" and y.ndim == 3 else y)
    return MERGES[config["mode"]](ys)


def convolution(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    bias, mode = parameters.bias(config), config["convolutionMode"]
    taps, stride, dilation, padding = (
        config.get(key, [1])[0] for key in ("kernelSize", "stride", "dilation", "padding")
    )
    w, window = (
        parameters.take("W", config["nout"], config["nin"], taps, order="C"),
        windows.Sliding(taps, stride, dilation),
    )
    before, after = (window.span - 1, 0) if mode == "Causal" else (padding, padding)
    window = window.same(x.shape[1]) if mode == "Same" else window._replace(before=before, after=after)
    return activated(swapaxes(windows.convolve(swapaxes(x, 1, 2), w, bias, [window]), 1, 2), config)


def global_pooling(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    if x.ndim != 3 or config.get("poolingDimensions") not in (None, [2]):
        raise UnsupportedError("other axes than time")
    functions: dict[str, Callable[..., Any]] = {"MAX": reductions.max, "AVG": reductions.mean, "SUM": reductions.sum}
    functions["PNORM"] = lambda x, *where: norms.norm(x, config["pnorm"], *where)
    return functions[config["poolingType"]](x, 1, not config.get("collapseDimensions", True))


def last_step(config: dict[str, Any], parameters: Parameters, x: Any) -> Any:
    return getitem(layer(config["underlying"], parameters, x) if "underlying" in config else x, (slice(None), -1))


# Those that go along time, and the others.
ALONG_TIME: dict[str, Callable[..., Any]] = {
    "lstm": lstm,
    "graveslstm": partial(lstm, peepholes=3),
    "gravesbidirectionallstm": lambda config, parameters, x: add(*(lstm(config, parameters, x, 3, s) for s in "FB")),
    "simplernn": simple_rnn,
    "bidirectional": bidirectional,
    "lasttimestep": last_step,
    "convolution1d": convolution,
    "globalpooling": global_pooling,
    "embeddingsequence": embedding,
    "rnnoutput": dense,
}
LAYERS: dict[str, Callable[..., Any]] = {
    **ALONG_TIME,
    **dict.fromkeys(("dense", "output"), dense),
    **dict.fromkeys(("activation", "loss", "rnnloss"), lambda config, _, x: activated(x, config)),
    "embedding": embedding,
    "dropout": lambda config, _, x: x,
    "frozen": lambda config, parameters, x: layer(config["layer"], parameters, x),
    "frozenlayerwithbackprop": lambda config, parameters, x: layer(config["underlying"], parameters, x),
    "merge": lambda config, _, *xs: MERGES["CONCAT"](list(xs)),
    "elementwise": lambda config, _, *xs: MERGES[config["op"].upper()](list(xs)),
}


def layer(config: dict[str, Any], parameters: Parameters, *xs: Any) -> Any:
    kind, fields = kind_of(config)
    if kind not in LAYERS or fields.get("hasLayerNorm"):
        is_wrapped = not active().name.startswith(f"{kind} ")
        raise UnsupportedError("layer normalisation" if kind in LAYERS else kind * is_wrapped)
    # A layer with several inputs gets them merged.
    return LAYERS[kind](fields, parameters, *(xs if kind in ("merge", "elementwise") else [concatenate(xs, -1)]))
