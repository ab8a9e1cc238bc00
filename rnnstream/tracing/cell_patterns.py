"""Recognises LSTM, GRU and RNN cells that a file spells out as products and gates.

It works on addresses, so it sees through any slicing and reshaping, and it compares expanded polynomials, so
it does not care how an exporter ordered or bracketed the arithmetic.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.graph.cells import SIGMOID, TANH, Cell, Gru, Lstm, Rnn
from rnnstream.graph.functions import FUNCTIONS, Formula
from rnnstream.graph.stateless import Elementwise, Product
from rnnstream.graph.weights import Constant, derive
from rnnstream.tracing.tracer import OFFSET, VALUE_SHIFT, Finder, Op, Tracer, addresses_of, select

# A factor is a vector of addresses, as bytes. A polynomial maps sorted factors to their coefficient.
type Factor = bytes
type Polynomial = dict[tuple[Factor, ...], float]
DEEPEST, MOST_TERMS = 8, 32


class NoMatchError(Exception):
    pass


def _scaled(constant: Constant, factor: float) -> Any:
    return constant if factor == 1 else derive("apply", Formula("mul"), constant, np.array(factor, FLOAT32))


def _total(parts: list[Constant], shape: tuple[int, ...]) -> Any:
    return reduce(lambda a, b: derive("apply", Formula("add"), a, b), parts) if parts else np.zeros(shape, FLOAT32)


class Linear(NamedTuple):
    """The sum of the biases, and of sources @ w over `terms`."""

    terms: list[tuple[Array, Constant]]
    biases: list[Constant]
    units: int

    @property
    def bias(self) -> Any:
        return _total(self.biases, (self.units,))

    @property
    def sources(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *(sources for sources, _ in self.terms)])

    def negated(self) -> Linear:
        return Linear([(s, _scaled(w, -1)) for s, w in self.terms], [_scaled(b, -1) for b in self.biases], self.units)

    def matrix(self, wanted: Array) -> Any:
        """With a row for each of these sources."""
        parts = []
        for sources, w in self.terms:
            if len(np.unique(sources)) < len(sources):
                raise NoMatchError
            rows, found = Finder(sources).search(wanted) if len(sources) else (sources, np.False_)
            if found.any():
                w = w if found.all() else derive("concatenate", 0, w, np.zeros((1, self.units), FLOAT32))
                parts.append(select(w, np.where(found, rows, len(sources))))
        return _total(parts, (len(wanted), self.units))


class SpelledCell(NamedTuple):
    kind: Callable[..., Cell]  # takes the weights
    gates: list[Linear]  # in the cell's order
    new: list[Array]  # the parts of the state
    old: list[Array | None]  # None where only the wiring of the state can tell
    reset: Linear | None = None  # what a GRU's reset gate scales

    @property
    def sources(self) -> Array:
        return np.unique(np.concatenate([gate.sources for gate in self.gates]))

    def cell(self, y: Array) -> tuple[Array, Cell]:
        """Given the old y, return the addresses of the input, and the cell."""
        x, recurrent = np.setdiff1d(self.sources, y), self.gates
        if self.reset:
            recurrent = [*self.gates[:2], self.reset]
            if np.isin(self.gates[2].sources, y).any() or not np.isin(self.reset.sources, y).all():
                raise NoMatchError
        if not len(x):
            raise NoMatchError
        w_x = derive("concatenate", 1, *(gate.matrix(x) for gate in self.gates))
        w_h = derive("concatenate", 1, *(gate.matrix(y) for gate in recurrent))
        return x, self.kind(w_x=w_x, w_h=w_h, bias=derive("concatenate", 0, *(gate.bias for gate in self.gates)))


def _vector(factor: Factor) -> Array:
    return np.frombuffer(factor, np.int64)


def _only(items: Any) -> Any:
    if len(items) != 1:
        raise NoMatchError
    return next(iter(items))


class Matcher:
    def __init__(self, tracer: Tracer, ops: list[Op]) -> None:
        self.tracer, self.makers = tracer, {op.outputs[0]: op for op in ops if op.outputs}

    def cell_at(self, op: Op) -> SpelledCell | None:
        """The cell whose new y is all of `op`'s output, if there is one."""
        if isinstance(op.node, Elementwise):
            y = addresses_of(op.outputs[0], len(op.operands[0]))
            polynomial = self.expand(y)
            for match in (self.lstm, self.gru, self.rnn):
                try:
                    return match(y, polynomial)
                except NoMatchError:
                    continue
        return None

    def maker[Kind](self, addresses: Array, kind: type[Kind]) -> tuple[Kind, list[Array]] | None:
        """The node that makes all of these, and its operands."""
        values = addresses >> VALUE_SHIFT
        op = self.makers.get(int(values[0]))
        return (op.node, op.operands) if op and isinstance(op.node, kind) and (values == values[0]).all() else None

    def expand(self, addresses: Array, depth: int = 0) -> Polynomial:
        made = self.maker(addresses, Elementwise)
        if not made or depth > DEEPEST or made[0].formula.name not in ("add", "sub", "mul", "affine"):
            return {(addresses.tobytes(),): 1.0}
        name, alpha, beta = made[0].formula
        a, *rest = (self.expand(operand[addresses & OFFSET, 0], depth + 1) for operand in made[1])
        if name == "mul":
            terms = [(tuple(sorted(p + q)), c * d) for p, c in a.items() for q, d in rest[0].items()]
        elif name == "affine":
            terms = [((), beta), *((p, alpha * c) for p, c in a.items())]
        else:
            terms = [*a.items(), *((p, c if name == "add" else -c) for p, c in rest[0].items())]
        total: Polynomial = {}
        for factors, coefficient in terms:
            total[factors] = total.get(factors, 0) + coefficient
        return {p: c for p, c in total.items() if c} if len(total) <= MOST_TERMS else {(addresses.tobytes(),): 1.0}

    def function_of(self, factor: Factor) -> Formula | None:
        made = self.maker(_vector(factor), Elementwise)
        return made[0].formula if made and FUNCTIONS[made[0].formula.name].in_cells else None

    def activation(self, factor: Factor) -> Formula:
        if not (formula := self.function_of(factor)):
            raise NoMatchError
        return formula

    def argument(self, factor: Factor) -> Array:
        made = self.maker(_vector(factor), Elementwise)
        if not made or not self.function_of(factor):
            raise NoMatchError
        return np.asarray(made[1][0][_vector(factor) & OFFSET, 0])

    def linear(self, polynomial: Polynomial, units: int) -> Linear:
        linear = Linear([], [], units)
        for factors, coefficient in polynomial.items():
            addresses = _vector(_only(factors)) if factors else None
            if addresses is None or self.tracer.is_constant(addresses):
                constant = np.ones(units) if addresses is None else self.tracer.constant_at(addresses)
                linear.biases.append(_scaled(constant, coefficient))
                continue
            made, columns = self.maker(addresses, Product), addresses & OFFSET
            if not made or len(made[1][0]) != 1 or made[0].w.ndim > 2 or made[0].activation.name != "identity":
                raise NoMatchError
            linear.terms.append((made[1][0][0], _scaled(select(made[0].w, columns, 1), coefficient)))
            if made[0].bias is not None:
                linear.biases.append(_scaled(select(made[0].bias, columns), coefficient))
        return linear

    def gate(self, factor: Factor) -> Linear:
        gate = self.linear(self.expand(self.argument(factor)), len(_vector(factor)))
        if not gate.terms:
            raise NoMatchError
        return gate

    def lstm(self, y: Array, polynomial: Polynomial) -> SpelledCell:
        """y = o out(c), where c = f c_old + i g."""
        pair = _only(polynomial)
        if len(pair) != 2 or polynomial[pair] != 1:
            raise NoMatchError
        o, h = sorted(pair, key=lambda factor: max(map(len, self.expand(self.argument(factor))), default=0))
        c, gate_act = self.argument(h), self.function_of(o)
        memory = self.expand(c)
        if [(len(factors), coefficient) for factors, coefficient in memory.items()] != [(2, 1), (2, 1)]:
            raise NoMatchError
        ranked = [sorted(factors, key=lambda factor: self.function_of(factor) != gate_act) for factors in memory]
        (i, g), (f, c_old) = sorted(ranked, key=lambda factors: self.function_of(factors[1]) is None)
        if self.function_of(i) != gate_act or self.function_of(f) != gate_act:
            raise NoMatchError
        activations = self.activation(o), self.activation(g), self.activation(h)
        return SpelledCell(
            partial(Lstm, activations=activations),
            [self.gate(gate) for gate in (i, f, g, o)],
            [c, y],
            [_vector(c_old), None],
        )

    def gru(self, y: Array, polynomial: Polynomial) -> SpelledCell:
        """y = a - u a + u b, where a and b are the candidate and the old y in either order."""
        a = _only([factors[0] for factors, c in polynomial.items() if len(factors) == 1 and c == 1])
        others = Counter(factor for factors in polynomial for factor in factors if factor != a)
        if sorted(others.values()) != [1, 2]:
            raise NoMatchError
        (u, _), (b, _) = others.most_common()
        flipped = self.function_of(a) is None
        if polynomial != {(a,): 1, tuple(sorted((u, a))): -1, tuple(sorted((u, b))): 1}:
            raise NoMatchError
        if flipped and self.function_of(u) != Formula("sigmoid"):
            raise NoMatchError
        candidate, old = (b, a) if flipped else (a, b)
        r, direct, reset, after = self.reset(self.expand(self.argument(candidate)), _vector(old))
        if self.function_of(r) != self.function_of(u):
            raise NoMatchError
        activations = self.activation(u), self.activation(candidate), TANH
        kind = partial(Gru, activations=activations, reset_after=after, candidate_bias=reset.bias if after else None)
        gates = [self.gate(r), self.gate(u).negated() if flipped else self.gate(u), direct]
        return SpelledCell(kind, gates, [y], [_vector(old)], reset)

    def reset(self, argument: Polynomial, old: Array) -> tuple[Factor, Linear, Linear, bool]:
        """Split a GRU candidate's argument: r, the part without r, the part with it, and whether r comes after."""
        units = len(old)
        gated = {factor for factors in argument for factor in factors if self.function_of(factor)}
        if gated:
            r = _only(gated)
            inside = {tuple(f for f in p if f != r): c for p, c in argument.items() if p.count(r) == 1}
            return (
                r,
                self.linear({p: c for p, c in argument.items() if r not in p}, units),
                self.linear(inside, units),
                True,
            )
        whole = self.linear(argument, units)
        for value in np.unique(whole.sources >> VALUE_SHIFT):
            scaled = addresses_of(int(value), units)
            if self.tracer.sizes[value] == units and len(polynomial := self.expand(scaled)) == 1:
                ((factors, coefficient),) = polynomial.items()
                if coefficient == 1 and len(factors) == 2 and old.tobytes() in factors:
                    others = np.setdiff1d(whole.sources, scaled)
                    direct = Linear([(others, whole.matrix(others))], whole.biases, units)
                    return (
                        factors[factors[0] == old.tobytes()],
                        direct,
                        Linear([(old, whole.matrix(scaled))], [], units),
                        False,
                    )
        raise NoMatchError

    def rnn(self, y: Array, polynomial: Polynomial) -> SpelledCell:
        activations = SIGMOID, self.activation(y.tobytes()), TANH
        return SpelledCell(partial(Rnn, activations=activations), [self.gate(y.tobytes())], [y], [None])
