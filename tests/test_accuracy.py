"""For any weights and activations, float32 is about as close to float64 as a plain NumPy float32 loop is."""

import numpy as np
import pytest
import reference
from autodiff import SLOPES, Variable, backpropagate
from numpy.testing import assert_allclose

import rnnstream as rs

ROLES = {"LSTM": ("gate_act", "act", "out_act"), "GRU": ("gate_act", "act"), "SRU": (), "RNN": ("act",)}
ROLES["Dense"] = ("act",)
PLACES = [(kind, role, name) for kind, roles in ROLES.items() for role in roles for name in SLOPES]


def numpy_loop(kind, activations, weights, x, dy, dtype):
    """Return the output, and the gradients of the input and of each weight."""
    tape = []
    w = {name: Variable(tape, array.astype(dtype)) for name, array in weights.items()}
    acts = {role: lambda v, name=name: v.activate(name) for role, name in activations.items()}
    frames, ys = [Variable(tape, frame.astype(dtype)) for frame in x], []
    c = y = Variable(tape, np.zeros(dy.shape[1:], dtype))
    for frame in frames:
        if kind == "LSTM":
            _, c, *_, y = reference.lstm_step(frame, c, y, **w, **acts)
        elif kind == "GRU":
            y = reference.gru_step(frame, y, **w, **acts)[-1]
        elif kind == "SRU":
            y, c = reference.sru_step(frame, c, **w)
        else:
            y = acts["act"]((frame @ w["w_x"] + y @ w["w_h"] if kind == "RNN" else frame @ w["w"]) + w["bias"])
        ys.append(y)
    for y, gradient in zip(ys, dy, strict=True):
        y.gradient = gradient.astype(dtype)
    backpropagate(tape)
    results = {"y": [y.value for y in ys], "x": [frame.gradient for frame in frames]}
    return {name: np.array(value) for name, value in results.items()} | {name: v.gradient for name, v in w.items()}


def check_against_numpy(kind, activations, rng):
    """Return whether the case counts, which it does not if float32 overflows."""
    units, steps = rng.choice([7, 19, 33]), rng.integers(1, 7)
    inputs = units if kind == "SRU" else rng.integers(1, 12)
    model = getattr(rs, kind).random(inputs, units, rng, **activations)
    model = model.with_weights({name: w * 10 ** rng.uniform(-3, 3) for name, w in model.weights.items()})
    x = (rng.standard_normal((steps, 16, inputs)) * 10 ** rng.uniform(-3, 3)).astype(np.float32)
    dy = rng.standard_normal((steps, 16, units), np.float32)

    def numpy_errors(weights):
        exact, rounded = (numpy_loop(kind, activations, weights, x, dy, dtype) for dtype in (np.float64, np.float32))
        return exact, {name: abs(rounded[name] - exact[name]).max() for name in exact}

    exact, theirs = numpy_errors(model.weights)
    if not np.isfinite(list(theirs.values())).all():
        return False
    (y, _), pullback = model.vjp(x)
    gradients = pullback(dy)
    for name, ours in {"y": model.run(x).y, "x": gradients.x, **gradients.weights}.items():
        error, allowed = abs(ours - exact[name]).max(), max(10 * theirs[name], 1e-5 * abs(exact[name]).max(), 1e-30)
        # Where a few roundings decide the error, NumPy may have been lucky. Weights a few bits away tell.
        for _ in range(6 * int(error > allowed)):
            nearby = {key: np.float32(w * rng.normal(1, 1e-6, w.shape)) for key, w in model.weights.items()}
            allowed = max(allowed, 10 * numpy_errors(nearby)[1][name])
        assert error <= allowed, name
    assert_allclose(y, model.run(x).y, rtol=0, atol=10 * theirs["y"] + 1e-5 * abs(y).max())
    return True


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "role", "name"), [*PLACES, *((kind, None, None) for kind in ROLES)])
def test_any_scale_of_weights_and_inputs_forward_and_backward(kind, role, name):
    rng = np.random.default_rng(list(f"{kind}{role}{name}".encode()))
    usual = {place: "sigmoid" if place == "gate_act" else "tanh" for place in ROLES[kind]}
    activations = usual if role is None else usual | {role: name}
    assert sum(check_against_numpy(kind, activations, rng) for _ in range(5 if role else 40)) >= 2


def test_a_closed_gate_scales_a_huge_candidate():
    model = rs.LSTM(np.zeros((1, 4)), np.zeros((1, 4)), [-20, 0, 1e6, 30], act="relu", out_act="relu")
    assert_allclose(model.stream().step([0]), 0.00206115, rtol=3e-6)


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_gates_and_their_slopes_keep_their_relative_accuracy(name):
    x = np.concatenate([np.linspace(-40, 40, 100_001), -np.logspace(-30, 0, 1001)]).astype(np.float32)
    (y, _), pullback = rs.RNN([[1]], [[0]], act=name).vjp(x[None, :, None])
    exact = reference.ACTIVATIONS[name](x.astype(float))
    assert_allclose(y.reshape(-1), exact, rtol=3e-6)
    assert_allclose(pullback(np.ones_like(y)).x.reshape(-1), SLOPES[name](x.astype(float), exact), rtol=6e-6)
