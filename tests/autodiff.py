"""Backprop through the loops of `reference`, in plain NumPy at the precision of their arguments."""

import math

import numpy as np
import reference
from scipy.special import expit, ndtr

# Each activation's derivative at x, where its value is y.
SLOPES = {
    "identity": lambda x, y: 1,
    "tanh": lambda x, y: 1 / np.cosh(x) ** 2,
    "relu": lambda x, y: x > 0,
    "sigmoid": lambda x, y: y * expit(-x),
    "affine": lambda x, y, alpha=1, beta=0: alpha,
    "leaky_relu": lambda x, y, alpha=0.01: np.where(x < 0, alpha, 1),
    "threshold_relu": lambda x, y, alpha=1: x > alpha,
    "scaled_tanh": lambda x, y, alpha=1, beta=1: alpha * beta / np.cosh(beta * x) ** 2,
    "hard_sigmoid": lambda x, y, alpha=0.2, beta=0.5: alpha * (abs(alpha * x + beta - 0.5) <= 0.5),
    "elu": lambda x, y, alpha=1: np.where(x < 0, alpha * np.exp(np.minimum(x, 0)), 1),
    "softsign": lambda x, y: 1 / (1 + abs(x)) ** 2,
    "softplus": lambda x, y: expit(x),
    "gelu": lambda x, y: ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "silu": lambda x, y: expit(x) * (1 + x * expit(-x)),
    "selu": lambda x, y: reference.SELU[1] * np.where(x > 0, 1, reference.SELU[0] * np.exp(np.minimum(x, 0))),
}
# The gradients of an operator's operands, given that of its result.
RULES = {
    np.add: lambda d, a, b: (d, d),
    np.subtract: lambda d, a, b: (d, -d),
    np.multiply: lambda d, a, b: (d * b, d * a),
    np.matmul: lambda d, a, b: (d @ b.T, a.T @ d),
}


class Variable(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that notes on `tape` how to pass its gradient back."""

    def __init__(self, tape, value, operands=(), rule=lambda d: ()):
        self.tape, self.value, self.operands, self.rule = tape, value, operands, rule
        self.gradient = np.zeros_like(value)
        tape.append(self)

    def activate(self, name, *parameters):
        y = reference.ACTIVATIONS[name](self.value, *parameters).astype(self.value.dtype)
        slope = np.asarray(SLOPES[name](self.value, y, *parameters), y.dtype)
        return Variable(self.tape, y, [self], lambda d: [d * slope])

    def __array_ufunc__(self, ufunc, method, *operands):
        if ufunc in (np.tanh, expit):
            return self.activate("tanh" if ufunc is np.tanh else "sigmoid")
        values = [getattr(operand, "value", operand) for operand in operands]
        return Variable(self.tape, ufunc(*values), operands, lambda d: RULES[ufunc](d, *values))

    def __array_function__(self, function, types, arguments, options):
        assert function is np.split
        parts = np.split(self.value, arguments[1], -1)

        def rule_of(k):
            return lambda d: [np.concatenate([d if j == k else np.zeros_like(d) for j in range(len(parts))], -1)]

        return [Variable(self.tape, part, [self], rule_of(k)) for k, part in enumerate(parts)]


def backpropagate(tape):
    """Pass the gradients that have been set back through the tape."""
    for variable in reversed(tape):
        for operand, d in zip(variable.operands, variable.rule(variable.gradient), strict=True):
            if isinstance(operand, Variable):
                operand.gradient = operand.gradient + (d.sum(0) if d.ndim > operand.value.ndim else d)
