"""Recognises LSTM, GRU and RNN cells that a file spells out as products and gates.

It works on addresses, so it sees through any slicing and reshaping, and it compares expanded polynomials, so
it does not care how an exporter ordered or bracketed the arithmetic.
"""

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.graph.frame import Formula
from rnnstream.graph.steps import DEFAULT_ACTIVATIONS
from rnnstream.layers.activation import PARAMETERS
from rnnstream.tracing.tracer import OFFSET, VALUE_SHIFT, Op, Tracer, addresses_of

# A factor is a vector of addresses, as bytes. A polynomial maps sorted factors to their coefficient.
Factor: TypeAlias = bytes
Polynomial: TypeAlias = dict[tuple[Factor, ...], float]
DEEPEST, MOST_TERMS = 8, 32


class NoMatchError(Exception):
    pass


class Linear(NamedTuple):
    """bias + the sum of sources @ w over `terms`."""

    terms: list[tuple[Array, Array]]
    bias: Array

    def negated(self) -> "Linear":
        return Linear([(sources, -w) for sources, w in self.terms], -self.bias)


class SpelledCell(NamedTuple):
    op: Op  # that computes the new y
    options: dict[str, Any]
    gates: list[Linear]  # in the layers' order
    new: list[Array]  # the parts of the state
    old: list[Array | None]  # None where only the wiring of the state can tell
    candidate_bias: Array | None = None
    reset_weights: Array | None = None  # a GRU candidate's recurrent weights

    @property
    def sources(self) -> Array:
        return np.unique(np.concatenate([sources for gate in self.gates for sources, _ in gate.terms]))

    def weights(self, y: Array) -> tuple[Array, dict[str, Array]]:
        """Given the old y, return the addresses of the input and the cell's arrays."""
        sources = np.union1d(self.sources, y)
        w = np.hstack([_dense(gate, sources) for gate in self.gates])
        is_input = ~np.isin(sources, y)
        arrays = {"w_x": w[is_input], "w_h": w[np.searchsorted(sources, y)]}
        arrays["bias"] = np.hstack([gate.bias for gate in self.gates])
        if self.reset_weights is not None:
            if arrays["w_h"][:, -len(y) :].any():
                raise NoMatchError
            arrays["w_h"][:, -len(y) :] = self.reset_weights
        if self.candidate_bias is not None:
            arrays["candidate_bias"] = self.candidate_bias
        if not is_input.any():
            raise NoMatchError
        return sources[is_input], arrays


def _dense(linear: Linear, sources: Array) -> Array:
    dense = np.zeros((len(sources), len(linear.bias)))
    for some, w in linear.terms:
        if not np.isin(some, sources).all():
            raise NoMatchError
        if len(np.unique(some)) < len(some):
            np.add.at(dense, np.searchsorted(sources, some), w)
        else:
            dense[np.searchsorted(sources, some)] += w
    return dense


def _vector(factor: Factor) -> Array:
    return np.frombuffer(factor, np.int64)


def _only(items: Any) -> Any:
    if len(items) != 1:
        raise NoMatchError
    return next(iter(items))


class Matcher:
    def __init__(self, tracer: Tracer, ops: list[Op]) -> None:
        self.tracer, self.makers = tracer, {op.outputs[0]: op for op in ops}

    def cell_at(self, op: Op) -> SpelledCell | None:
        """The cell whose new y is all of `op`'s output, if there is one."""
        if op.kind == "elementwise":
            y = addresses_of(op.outputs[0], len(op.operands[0]))
            polynomial = self.expand(y)
            for match in (self.lstm, self.gru, self.rnn):
                try:
                    return match(op, y, polynomial)
                except NoMatchError:
                    continue
        return None

    def maker(self, addresses: Array, kind: str) -> Op | None:
        values = addresses >> VALUE_SHIFT
        op = self.makers.get(int(values[0]))
        return op if op and op.kind == kind and (values == values[0]).all() else None

    def expand(self, addresses: Array, depth: int = 0) -> Polynomial:
        op = self.maker(addresses, "elementwise")
        if not op or depth > DEEPEST or op.options["formula"].name not in ("add", "sub", "mul", "affine"):
            return {(addresses.tobytes(),): 1.0}
        name, alpha, beta = op.options["formula"]
        a, *rest = (self.expand(operand[addresses & OFFSET, 0], depth + 1) for operand in op.operands)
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
        op = self.maker(_vector(factor), "elementwise")
        return op.options["formula"] if op and op.options["formula"].name in PARAMETERS else None

    def argument(self, factor: Factor) -> Array:
        op = self.maker(_vector(factor), "elementwise")
        if not op or not self.function_of(factor):
            raise NoMatchError
        return np.asarray(op.operands[0][_vector(factor) & OFFSET, 0])

    def linear(self, polynomial: Polynomial, units: int) -> Linear:
        terms, bias = [], np.zeros(units)
        for factors, coefficient in polynomial.items():
            addresses = _vector(_only(factors)) if factors else None
            if addresses is None or self.tracer.is_constant(addresses):
                bias += coefficient * (1 if addresses is None else self.tracer.numbers_at(addresses))
                continue
            op, columns = self.maker(addresses, "product"), addresses & OFFSET
            if not op or len(op.operands[0]) != 1:
                raise NoMatchError
            terms.append((op.operands[0][0], coefficient * op.arrays["w"][:, columns]))
            bias += coefficient * op.arrays["bias"][columns] if "bias" in op.arrays else 0
        return Linear(terms, bias)

    def gate(self, factor: Factor) -> Linear:
        gate = self.linear(self.expand(self.argument(factor)), len(_vector(factor)))
        if not gate.terms:
            raise NoMatchError
        return gate

    def lstm(self, op: Op, y: Array, polynomial: Polynomial) -> SpelledCell:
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
        options = {"cell": "lstm", "activations": [gate_act, self.function_of(g), self.function_of(h)]}
        return SpelledCell(op, options, [self.gate(gate) for gate in (i, f, g, o)], [c, y], [_vector(c_old), None])

    def gru(self, op: Op, y: Array, polynomial: Polynomial) -> SpelledCell:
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
        activations = [self.function_of(u), self.function_of(candidate), DEFAULT_ACTIVATIONS[2]]
        gates = [self.gate(r), self.gate(u).negated() if flipped else self.gate(u), direct]
        sources = np.unique(_vector(old))
        w = _dense(reset, sources)[np.searchsorted(sources, _vector(old))]
        options = {"cell": "gru", "activations": activations, "reset_after": after}
        return SpelledCell(op, options, gates, [y], [_vector(old)], reset.bias if after else None, w)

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
        for value in np.unique(np.concatenate([old[:0], *(sources for sources, _ in whole.terms)]) >> VALUE_SHIFT):
            scaled = addresses_of(int(value), units)
            if self.tracer.sizes[value] == units and len(polynomial := self.expand(scaled)) == 1:
                ((factors, coefficient),) = polynomial.items()
                if coefficient == 1 and len(factors) == 2 and old.tobytes() in factors:
                    r = factors[factors[0] == old.tobytes()]
                    parts = [(sources, w, np.isin(sources, scaled)) for sources, w in whole.terms]
                    direct = [(sources[~mine], w[~mine]) for sources, w, mine in parts]
                    reset = [(old[sources[mine] & OFFSET], w[mine]) for sources, w, mine in parts]
                    return r, Linear(direct, whole.bias), Linear(reset, np.zeros(units)), False
        raise NoMatchError

    def rnn(self, op: Op, y: Array, polynomial: Polynomial) -> SpelledCell:
        gate, (gate_act, _, out_act) = self.gate(y.tobytes()), DEFAULT_ACTIVATIONS
        options = {"cell": "rnn", "activations": [gate_act, op.options["formula"], out_act]}
        return SpelledCell(op, options, [gate], [y], [None])
