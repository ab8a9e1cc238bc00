"""Each kind of model beside its reference, and what the tests share."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import rnnstream as rs

SHARED = Path(__file__).parents[2] / "shared"
ON_BLAS = os.environ.get("RNNSTREAM_KERNELS") == "blas"
# Float32 rounding over a few dozen steps, on outputs of order 1.
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def shared(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"needs ../shared/{'/'.join(parts)}")
    return path


def assert_same_bits(actual, expected):
    """The packed kernels promise equal bits. BLAS sums in an order that depends on the batch."""
    if ON_BLAS:
        assert_allclose(actual, expected, atol=1e-5 * np.abs(np.nan_to_num(expected)).max(initial=1))
    else:
        assert_array_equal(actual, expected)


def assert_states_close(actual, expected, atol):
    assert list(actual) == list(expected)
    for name in expected:
        assert_allclose(actual[name], expected[name], atol=atol, rtol=atol, err_msg=name)


class Pair(NamedTuple):
    model: rs.Layer
    reference: object
    collapses: bool = False


def leaf(model, **options):
    """Pair a layer with the reference of its name. `options` are those that are not weights."""
    names = {"LayerNorm": "layer_norm"}
    make = getattr(reference, names.get(type(model).__name__, type(model).__name__.lower()))
    return Pair(model, make(**{name: w.astype(float) for name, w in model.weights.items()}, **options))


def combine(kind, *pairs, **options):
    model = kind(*(pair.model for pair in pairs), **options)
    layer = getattr(reference, kind.__name__.lower())(*(pair.reference for pair in pairs), **options)
    return Pair(model, layer, any(pair.collapses for pair in pairs))


LAST = Pair(rs.Last(), reference.last, True)


def build(name, inputs, units, seed=0):
    """A model of the named kind that takes `inputs` features."""
    rng = np.random.default_rng(seed)

    def small(*shape):
        return rng.uniform(-0.5, 0.5, shape) / np.sqrt(shape[0] if len(shape) > 1 else 1)

    def cell(kind, i=inputs, u=units, **options):
        return leaf(kind.random(i, u, rng, **options))

    def stack(*pairs):
        return combine(rs.Sequential, *pairs)

    def both(kind, merge, i=inputs):
        return combine(rs.Bidirectional, cell(kind, i), cell(kind, i), merge=merge)

    hard, softsign = reference.activation("hard_sigmoid", 1 / 6), reference.activation("softsign")
    odd = {"gate_act": rs.Activation("hard_sigmoid", 1 / 6), "act": "softsign"}
    makers = {
        "lstm": lambda: cell(rs.LSTM),
        "lstm_no_bias": lambda: leaf(rs.LSTM(small(inputs, 4 * units), small(units, 4 * units))),
        "lstm_peepholes": lambda: cell(rs.LSTM, peepholes=small(3 * units)),
        "lstm_projection": lambda: cell(rs.LSTM, projection=small(units, units // 2 + 1)),
        "lstm_everything": lambda: leaf(
            rs.LSTM.random(
                inputs,
                units,
                rng,
                peepholes=small(3, units),
                projection=small(units, 5),
                cell_clip=0.4,
                out_act="elu",
                **odd,
            ),
            cell_clip=0.4,
            gate_act=hard,
            act=softsign,
            out_act=reference.activation("elu"),
        ),
        "gru": lambda: cell(rs.GRU),
        "gru_before": lambda: leaf(
            rs.GRU.random(inputs, units, rng, reset_after=False, candidate_bias=small(units)), reset_after=False
        ),
        "gru_activations": lambda: leaf(rs.GRU.random(inputs, units, rng, **odd), gate_act=hard, act=softsign),
        "sru": lambda: cell(rs.SRU, inputs, inputs),
        "rnn": lambda: cell(rs.RNN),
        "rnn_relu": lambda: leaf(rs.RNN.random(inputs, units, rng, act="relu"), act=reference.activation("relu")),
        "dense": lambda: leaf(rs.Dense.random(inputs, units, rng, act="tanh"), act=np.tanh),
        "softmax": lambda: stack(
            *(
                leaf(rs.Dense.random(i, units, rng, act=act), act=reference.activation(act))
                for i, act in ((inputs, "log_softmax"), (units, "softmax"))
            )
        ),
        "conv": lambda: leaf(rs.Conv1d.random(inputs, units, 3, rng, dilation=4, act="tanh"), dilation=4, act=np.tanh),
        "conv_pointwise": lambda: leaf(rs.Conv1d.random(inputs, units, 1, rng)),
        "layer_norm": lambda: leaf(rs.LayerNorm.random(inputs, rng)),
        "stack": lambda: stack(
            leaf(rs.Conv1d.random(inputs, units, 2, rng)),
            combine(rs.Residual, stack(cell(rs.LSTM, units), cell(rs.SRU, units))),
            cell(rs.GRU, units, 9),
            leaf(rs.LayerNorm.random(9, rng)),
            cell(rs.Dense, 9, 2),
        ),
        "reverse": lambda: combine(
            rs.Reverse, stack(leaf(rs.Conv1d.random(inputs, units, 3, rng)), cell(rs.GRU, units))
        ),
        "bidirectional_stack": lambda: stack(
            both(rs.LSTM, "concat"), both(rs.GRU, "sum", 2 * units), cell(rs.RNN, units)
        ),
        "bidirectional_mul": lambda: both(rs.RNN, "mul"),
        "bidirectional_mean": lambda: stack(cell(rs.Dense), combine(rs.Residual, both(rs.SRU, "mean", units))),
        "last": lambda: stack(cell(rs.LSTM), LAST, cell(rs.Dense, units, 3)),
        "bidirectional_last": lambda: stack(
            combine(rs.Bidirectional, stack(cell(rs.GRU), LAST), stack(cell(rs.LSTM), LAST)),
            cell(rs.Dense, 2 * units, 3),
        ),
        "reverse_then_last": lambda: stack(combine(rs.Reverse, cell(rs.GRU)), LAST),
    }
    return makers[name]()


STREAMING = [
    *("lstm", "lstm_no_bias", "lstm_peepholes", "lstm_projection", "lstm_everything"),
    *("gru", "gru_before", "gru_activations", "sru", "rnn", "rnn_relu"),
    *("dense", "softmax", "conv", "conv_pointwise", "layer_norm", "stack"),
]
EVERY = [
    *STREAMING,
    *("reverse", "bidirectional_stack", "bidirectional_mul", "bidirectional_mean"),
    *("last", "bidirectional_last", "reverse_then_last"),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def random_state(model, rows, seed=1):
    rng = np.random.default_rng(seed)
    return {
        name: rng.uniform(-0.3, 0.3, (rows, *v.shape)).astype(np.float32) for name, v in model.initial_state.items()
    }


def random_mask(steps, rows, seed=2):
    """Holes and ragged ends, with row 1 empty."""
    rng = np.random.default_rng(seed)
    live = (rng.random((steps, rows)) < 0.8) & (np.arange(steps)[:, None] < rng.integers(steps // 2, steps + 1, rows))
    live[:, 1:2] = False
    return live


def numeric_gradient(loss, array, seed=0, step=1e-6):
    """Return a random direction and the slope of `loss` along it."""
    direction = np.random.default_rng(seed).standard_normal(array.shape)
    return direction, (loss(array + step * direction) - loss(array - step * direction)) / (2 * step)
