"""The elementwise functions. Each is declared here, and computed by the kernel of the same name."""

from typing import NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.kernels import table


class Function(NamedTuple):
    operands: int = 1
    defaults: tuple[float, ...] = ()  # of its alpha and beta
    in_cells: bool = False  # its kernel has a slope too, so it may be a layer's activation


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
    "add": Function(2),
    "sub": Function(2),
    "mul": Function(2),
    "div": Function(2),
    "pow": Function(2),
    "min": Function(2),
    "max": Function(2),
    "prelu": Function(2),
    "less": Function(2),
    "less_equal": Function(2),
    "equal": Function(2),
    "not_equal": Function(2),
    # The first operand, or 0 where the second is 0, or is not. Unlike a product, these stop a NaN.
    "keep": Function(2),
    "drop": Function(2),
    "atan2": Function(2),
    "fmod": Function(2),
}
_CODES = {name: int(table.Function[name.upper()]) for name in FUNCTIONS}


class Formula(NamedTuple):
    """A function with its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def coded(self) -> tuple[int, float, float]:
        """As the engine takes it."""
        return _CODES[self.name], self.alpha, self.beta

    def compute(self, dtype: np.dtype[np.floating], *operands: Array) -> Array:
        """On constants, which broadcast."""
        first, *second = np.broadcast_arrays(*operands)
        result = np.array(first, dtype, order="C")
        if result.size:
            others = [np.require(other, dtype, ["A", "C"]).reshape(-1) for other in second]
            table.apply_in_place(*self.coded, result.reshape(-1), *others)
        return result


IDENTITY = Formula("identity")
