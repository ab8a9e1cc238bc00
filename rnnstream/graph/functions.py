"""The elementwise functions. Each is declared here, and computed by the kernel of the same name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.kernels import structs, table


class Formula(NamedTuple):
    """A function with its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def coded(self) -> tuple[int, float, float]:
        """As the engine takes it."""
        return _CODES[self.name], self.alpha, self.beta

    def compute(self, dtype: np.dtype[np.floating], *operands: Array, chain: bool = False) -> Array:
        """On constants, which broadcast. With `chain`, the second is a gradient to take back through it."""
        first, *second = np.broadcast_arrays(*operands)
        result = np.array(first, dtype, order="C")
        if result.size:
            other = np.require(second[0], dtype, ["A", "C"]).reshape(-1) if second else None
            table.apply_in_place(*self.coded, result.reshape(-1), other, chain)
        return result


IDENTITY, NEGATIVE = Formula("identity"), Formula("affine", -1)
# An operand's gradient, from a function that applies formulas, the result's gradient and both operands.
Derivative = Callable[[Callable[..., Any], Any, Any, Any], Any]


class Function(NamedTuple):
    """The kernel of a function of one operand has its slope too."""

    operands: int = 1
    defaults: tuple[float, ...] = ()  # of its alpha and beta
    in_cells: bool = False  # it may be a layer's activation
    derivatives: tuple[Derivative | None, ...] = (None, None)  # of two operands; None where it is zero


def _binary(first: Derivative, second: Derivative | None) -> Function:
    return Function(2, derivatives=(first, second))


def _over_squares(f: Callable[..., Any], x: Any, a: Any, b: Any) -> Any:
    return f("keep", f("div", x, f("add", f("mul", a, a), f("mul", b, b))), x)


FUNCTIONS = {
    "identity": Function(in_cells=True),
    "tanh": Function(in_cells=True),
    "relu": Function(in_cells=True),
    "sigmoid": Function(in_cells=True),
    "affine": Function(defaults=(1.0, 0.0), in_cells=True),
    "leaky_relu": Function(defaults=(0.01,), in_cells=True),
    "threshold_relu": Function(defaults=(1.0,), in_cells=True),
    "scaled_tanh": Function(defaults=(1.0, 1.0), in_cells=True),
    "hard_sigmoid": Function(defaults=(0.2, 0.5), in_cells=True),
    "elu": Function(defaults=(1.0,), in_cells=True),
    "softsign": Function(in_cells=True),
    "softplus": Function(in_cells=True),
    "gelu": Function(in_cells=True),
    "silu": Function(in_cells=True),
    "selu": Function(defaults=(1.6732632423543772, 1.0507009873554805), in_cells=True),
    "sqrt": Function(),
    "abs": Function(),
    "exp": Function(),
    "expm1": Function(),
    "log": Function(),
    "log1p": Function(),
    "sin": Function(),
    "cos": Function(),
    "erf": Function(),
    "clip": Function(defaults=(0.0, 1.0)),
    "truncate": Function(),
    "floor": Function(),
    "round": Function(),
    # To a float with alpha bits after its point, whose smallest normal number is beta.
    "shorten": Function(defaults=(10.0, 2.0**-14)),
    "sign": Function(),
    "finite": Function(),  # 0 for what is not
    "add": _binary(lambda f, d, a, b: d, lambda f, d, a, b: d),
    "sub": _binary(lambda f, d, a, b: d, lambda f, d, a, b: f(NEGATIVE, d)),
    "mul": _binary(lambda f, d, a, b: f("times", d, b), lambda f, d, a, b: f("times", d, a)),
    "div": _binary(
        lambda f, d, a, b: f("keep", f("div", d, b), d),
        lambda f, d, a, b: f("times", f(NEGATIVE, d), f("div", f("div", a, b), b)),
    ),
    "pow": _binary(
        lambda f, d, a, b: f("times", d, f("times", b, f("pow", a, f(Formula("affine", 1, -1), b)))),
        lambda f, d, a, b: f("times", d, f("times", f("pow", a, b), f("log", a))),
    ),
    "min": _binary(lambda f, d, a, b: f("drop", d, f("less", b, a)), lambda f, d, a, b: f("keep", d, f("less", b, a))),
    "max": _binary(lambda f, d, a, b: f("drop", d, f("less", a, b)), lambda f, d, a, b: f("keep", d, f("less", a, b))),
    "prelu": _binary(
        lambda f, d, a, b: f("add", f("keep", d, f("relu", a)), f("times", f("drop", d, f("relu", a)), b)),
        lambda f, d, a, b: f("times", f("drop", d, f("relu", a)), a),
    ),
    "less": Function(2),
    "less_equal": Function(2),
    "equal": Function(2),
    "not_equal": Function(2),
    # The first operand, or 0 where the second is 0, or is not. Unlike a product, these stop a NaN.
    "keep": _binary(lambda f, d, a, b: f("keep", d, b), None),
    "drop": _binary(lambda f, d, a, b: f("drop", d, b), None),
    # A product that is 0 wherever a factor is. So a NaN that nothing reads, or a length of 0, spoils no gradient.
    "times": _binary(lambda f, d, a, b: f("times", d, b), lambda f, d, a, b: f("times", d, a)),
    "atan2": _binary(
        lambda f, d, a, b: f("times", d, _over_squares(f, b, a, b)),
        lambda f, d, a, b: f("times", f(NEGATIVE, d), _over_squares(f, a, a, b)),
    ),
    "fmod": _binary(lambda f, d, a, b: d, lambda f, d, a, b: f("times", f(NEGATIVE, d), f("truncate", f("div", a, b)))),
}
_CODES = {name: int(structs.Function[name.upper()]) for name in FUNCTIONS}
