"""Gradients of traced and imported models, and resets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import EVERY, assert_same_bits, assert_states_close, build, normal, numeric_gradient, random_state, shared

import rnnstream as rs
from rnnstream.graph.functions import FUNCTIONS, Formula


def named(value):
    return value if isinstance(value, dict) else {None: value}


def check_gradients(model, x, state=None, **arguments):
    """Against float64 finite differences of `run`, along a random direction for each array."""
    model = model.with_precision("float64")
    (y, final), pullback = model.vjp(x, state, **arguments)
    dy = {name: normal(*a.shape, seed=6 + k) for k, (name, a) in enumerate(named(y).items())}
    dstate = {name: normal(*a.shape, seed=5) * (name in (state or ())) for name, a in final.items()}
    gradients = pullback(dy.get(None, dy), dstate)

    def loss(model=model, x=x, state=state):
        y, final = model.run(x, state, **arguments)
        return sum((a * dy[k]).sum() for k, a in named(y).items()) + sum(
            (final[k] * dstate[k]).sum() for k in state or ()
        )

    assert_allclose(
        sum((a * dy[k]).sum() for k, a in named(y).items()) + sum((final[k] * dstate[k]).sum() for k in state or ()),
        loss(),
    )
    checks = [
        (k, gradients.weights[k], w, lambda v, k=k: loss(model.with_weights({k: v}))) for k, w in model.weights.items()
    ]
    checks += [(k, gradients.state[k], s, lambda v, k=k: loss(state={**state, k: v})) for k, s in (state or {}).items()]
    for k, a in named(x).items():
        if np.asarray(a).dtype.kind == "f" and np.isfinite(a).all():
            d = named(gradients.x)[k]
            checks.append(
                (
                    k,
                    np.zeros_like(a) if d is None else d,
                    np.array(a, float),
                    lambda v, k=k: loss(x={**x, k: v} if k else v),
                )
            )
    assert checks
    for name, gradient, array, function in checks:
        direction, slope = numeric_gradient(function, array)
        assert gradient.shape == array.shape
        assert_allclose((gradient * direction).sum(), slope, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_derivative_of_each_function(name):
    function, dtype = FUNCTIONS[name], np.dtype(float)
    formula = Formula(name, *((52.0, 1e-300) if name == "shorten" else function.defaults))
    operands = [normal(50, seed=k).astype(float) for k in range(function.operands)]
    operands[0] = abs(operands[0]) + 0.1 if name in ("sqrt", "log", "log1p", "pow") else operands[0]
    d = normal(50, seed=9).astype(float)

    def apply(f, *arrays):
        return (Formula(f) if isinstance(f, str) else f).compute(dtype, *arrays)

    for k in range(function.operands):
        ends = [apply(formula, *(x + h * (j == k) for j, x in enumerate(operands))) for h in (1e-6, -1e-6)]
        derivative = function.derivatives[k] or (lambda *_: 0)
        ours = derivative(apply, d, *operands) if operands[1:] else formula.compute(dtype, *operands, d, chain=True)
        assert_allclose(ours, d * (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=1e-6)


W, TABLE, INNER = normal(6, 6, seed=1), rs.Embedding.random(4, 3), rs.GRU.random(6, 3)
FRAMES = {
    "layout": lambda x: np.concatenate([x.reshape(2, 3).T.ravel() * x, x[::-2], x[:1]]),
    "reductions": lambda x: x.reshape(2, 3).max(0) * x.reshape(3, 2).sum(1) + x.var() + x.min(),
    "pairs": lambda x: (
        (x.reshape(2, 3) @ np.tanh(x @ W).reshape(3, 2)).ravel() + x @ x + (x.reshape(3, 2) @ x[:2]).sum()
    ),
    "turned pairs": lambda x: x.reshape(3, 2).T @ np.sin(x).reshape(2, 3).T + x[:2] @ x[2:].reshape(2, 2),
    "a table": lambda x: TABLE(np.argmax(x[:4])) * x[:3] + x[np.argmax(x)],
    "an unused NaN": lambda x: np.where(x > 0, np.log(x) * x, x / 2) @ W,
    "a shared weight": lambda x: np.tanh(x @ W) @ W.T * W[0],
    "a model inside": lambda x: INNER(x) * INNER(x[::-1]),
}


@pytest.mark.parametrize("name", FRAMES)
def test_functions_of_a_frame(name):
    check_gradients(rs.from_function(FRAMES[name], (6,)), normal(5, 3, 6), max_ts_length=[5, 0, 2])


def own_cell():
    def cell(x, h, last):
        h = 0.9 * h + np.tanh(x @ W + last @ W.T) * INNER(h).sum()
        return h @ W, {"h": h, "last": x}

    return rs.from_function(cell, (6,), state={"h": np.ones(6), "last": np.zeros(6)})


RESETS = np.random.default_rng(0).random((9, 3)) < 0.3


@pytest.mark.parametrize("arguments", [{}, {"mask": ~RESETS}, {"resets": RESETS}], ids=["all", "mask", "resets"])
def test_a_users_own_cell(arguments):
    model = own_cell()
    check_gradients(model, normal(9, 3, 6), dict(random_state(model, 3)), **arguments)


def test_masks_from_the_data():
    x, cells = normal(9, 3, 4) * ~RESETS[..., None], [rs.LSTM.random(4, 4), rs.GRU.random(4, 4)]
    model = rs.Sequential(rs.Masking(np.nan), rs.Bidirectional(*cells, "sum"), *cells, rs.Dense.random(4, 2))
    check_gradients(model, np.where(x == 0, np.nan, x))
    check_gradients(rs.Sequential(rs.Embedding.random(3, 4, mask_zero=True), *cells), np.arange(20).reshape(5, 4) % 3)


@pytest.mark.parametrize("name", [*EVERY, "own"])
def test_a_reset_starts_a_new_sequence(name):
    model, x = own_cell() if name == "own" else build(name, 6, 7).model, normal(9, 3, 6)
    state = random_state(model, 3)
    try:
        y, final = model.run(x, state, resets=RESETS)
    except ValueError as error:
        assert "takes no resets" in str(error) and model.latency is None
        return
    check_gradients(model, x, dict(state), resets=RESETS, max_ts_length=[9, 4, 8])
    if not model.why_not_stream():
        stream, pool = model.stream(3, state=state), model.pool()
        assert_same_bits(
            np.concatenate([stream.process(x[at], resets=RESETS[at]) for at in (slice(4), slice(4, 9))]), y
        )
        assert_states_close(stream.state, final, 1e-6)
        handles = [pool.open({k: v[row] for k, v in state.items()}) for row in range(3)]
        assert_same_bits(pool.process(handles, x, resets=RESETS), y)
    y = model.run(x, resets=RESETS).y
    for row in range(3):
        episodes = [model.run(part).y for part in np.split(x[:, row], np.flatnonzero(RESETS[:, row]))]
        assert_same_bits(*((y[:, row], np.concatenate(episodes)) if y.ndim == 3 else (y[row], episodes[-1])))


def test_bad_resets_are_refused():
    with pytest.raises(TypeError, match="resets must be boolean"):
        rs.GRU.random(2, 2).run(normal(3, 2), resets=[0, 1, 0])
    with pytest.raises(ValueError, match=r"resets must have shape \(3,\)"):
        rs.GRU.random(2, 2).stream().process(normal(3, 2), resets=[True])


def test_new_weights_do_not_compile_again():
    model = rs.Sequential(rs.GRU.random(2, 3), rs.Dense.random(3, 1))
    model.vjp(normal(3, 2))
    assert model.with_weights({"1.bias": [0]})._program is model._program


@pytest.mark.once
def test_silero_can_be_tuned_and_saved(tmp_path):
    pytest.importorskip("onnx")
    model = rs.load(
        shared("models", "silero-vad", "silero_vad.onnx"), constants={"sr": 16000}, shapes={"input": (1, 576)}
    )
    x, losses = 0.1 * normal(8, 1, 576), []
    for _ in range(3):
        (y, _), pullback = model.vjp(x)
        gradients = pullback(y - 1, input_gradient=False).weights
        losses.append(((y - 1) ** 2).sum())
        model = model.with_weights(
            {name: w - 1e-3 * np.sign(gradients[name]) * ("decoder" in name) for name, w in model.weights.items()}
        )
    assert losses == sorted(set(losses), reverse=True)
    model.save(tmp_path / "tuned.safetensors")
    assert_same_bits(rs.load(tmp_path / "tuned.safetensors").stream().process(x), model.run(x).y)


def test_an_input_that_holds_for_the_sequence_gets_its_whole_gradient():
    model = rs.from_function(lambda x, k: INNER(x * k), (6,), given={"k": (6,)})
    x = {"x": normal(4, 2, 6), "k": normal(2, 6, seed=1)}
    check_gradients(model, x)
    (_, state), pullback = model.vjp(x)
    assert_allclose(pullback(None, {name: array * (name == "k") for name, array in state.items()}).x["k"], x["k"])
