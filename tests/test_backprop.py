import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_activations import ELEMENTWISE
from zoo import EVERY, assert_states_close, build, normal, numeric_gradient, random_mask, random_state

import rnnstream as rs


def check_gradients(model, x, **arguments):
    """Compare with float64 finite differences of `run`, along a random direction for each array."""
    model = model.with_precision("float64")
    rows = x.shape[model.layout.index("N")]
    state, dstate = random_state(model, rows), random_state(model, rows, seed=5)
    (y, final), pullback = model.vjp(x, state, **arguments)
    expected, dy = model.run(x, state, **arguments), normal(*y.shape, seed=6)
    assert_allclose(y, expected.y, atol=1e-12)
    assert_states_close(final, expected.state, 1e-12)
    gradients = pullback(dy, dstate)
    assert gradients.weights.keys() == model.weights.keys()

    def loss(model=model, x=x, state=state):
        y, final = model.run(x, state, **arguments)
        return (y * dy).sum() + sum((final[name] * dstate[name]).sum() for name in final)

    checks = [] if gradients.x is None else [("x", gradients.x, x, lambda v: loss(x=v))]
    for k, w in model.weights.items():
        checks.append((k, gradients.weights[k], w, lambda v, k=k: loss(model.with_weights({k: v}))))
    for k, s in state.items():
        checks.append((k, gradients.state[k], s, lambda v, k=k: loss(state={**state, k: v})))
    for name, gradient, array, function in checks:
        direction, slope = numeric_gradient(function, array)
        assert gradient.shape == array.shape
        assert_allclose((gradient * direction).sum(), slope, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("limit", ["none", "lengths", "mask"])
@pytest.mark.parametrize("name", EVERY)
def test_gradients_match_finite_differences(name, limit):
    limits = {"none": {}, "lengths": {"max_ts_length": [3, 0, 11, 7]}, "mask": {"mask": random_mask(11, 4)}}
    check_gradients(build(name, 5, 11).model, normal(11, 4, 5), **limits[limit])


@pytest.mark.parametrize("act", ELEMENTWISE, ids=str)
def test_gradient_of_each_activation(act):
    act = rs.Activation(*act)
    layers = [rs.LSTM.random(5, 5, k, **{role: act}) for k, role in enumerate(("gate_act", "act", "out_act"))]
    layers += [rs.GRU.random(5, 5, gate_act=act, act=act, reset_after=after) for after in (True, False)]
    for layer in [*layers, rs.RNN.random(5, 5, act=act), rs.Sequential(rs.Dense.random(5, 5, act=act), act)]:
        check_gradients(layer, 2 * normal(3, 2, 5))


@pytest.mark.parametrize(("layout", "shape"), [("NTS", (3, 7, 5)), ("NST", (3, 5, 7))])
def test_gradients_in_other_layouts(layout, shape):
    check_gradients(build("stack", 5, 6).model.with_layout(layout), normal(*shape), mask=random_mask(7, 3).T)


def test_gradient_of_an_embedding():
    model, tokens = rs.Sequential(rs.Embedding.random(5, 3), rs.GRU.random(3, 4)), np.arange(24).reshape(6, 4) % 5
    check_gradients(model, tokens, max_ts_length=[6, 2, 0, 5])


@pytest.mark.parametrize(("steps", "rows"), [(2, 1), (2, 9), (120, 3), (7, 100)])
@pytest.mark.parametrize("name", EVERY)
def test_float32_gradients_match_float64(name, steps, rows):
    model, x = build(name, 21, 35).model, normal(steps, rows, 21)
    (y, _), pullback = model.vjp(x)
    ours, exact = pullback(normal(*y.shape)), model.with_precision("float64").vjp(x)[1](normal(*y.shape))
    for actual, expected in zip([ours.x, *ours.weights.values()], [exact.x, *exact.weights.values()], strict=True):
        assert actual.dtype == np.float32
        assert_allclose(actual, expected, atol=2e-5 * max(1, abs(expected).max()))


@pytest.mark.parametrize("filler", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("name", EVERY)
def test_padding_changes_no_gradient(name, filler):
    pair, live = build(name, 4, 6), random_mask(8, 3)

    def results(filler):
        (y, state), pullback = pair.model.vjp(np.where(live[..., None], normal(8, 3, 4), filler), mask=live)
        gradients = pullback(y if pair.collapses else np.where(live[..., None], y, filler))
        assert not gradients.x[~live].any()
        return [y, gradients.x, *state.values(), *gradients.state.values(), *gradients.weights.values()]

    for padded, clean in zip(results(filler), results(0), strict=True):
        assert np.isfinite(padded).all()
        assert_array_equal(padded, clean)


def test_the_state_gradient_joins_chunks_into_exact_backprop():
    model, x, dy = build("stack", 4, 6).model.with_precision("float64"), normal(10, 4), normal(10, 2)
    whole = model.vjp(x)[1](dy)
    (_, middle), first = model.vjp(x[:5])
    late = model.vjp(x[5:], middle)[1](dy[5:])
    early = first(dy[:5], late.state)
    assert_allclose(np.concatenate([early.x, late.x]), whole.x, atol=1e-12)
    assert_states_close({k: early.weights[k] + late.weights[k] for k in early.weights}, whole.weights, 1e-12)


@pytest.mark.parametrize("name", EVERY)
def test_a_pullback_can_be_repeated_after_the_arrays_change(name):
    model, x = build(name, 4, 6).model, normal(7, 2, 4)
    (y, state), pullback = model.vjp(x)
    dy = y.copy()
    first = pullback(dy)
    for array in (x, y, *state.values()):
        array[...] = np.nan
    second = pullback(dy, input_gradient=False)
    assert second.x is None
    assert_states_close(second.weights, first.weights, 0)


@pytest.mark.parametrize("shape", [(0, 3, 4), (5, 0, 4)])
def test_empty_calls_have_zero_gradients(shape):
    model = build("stack", 4, 6).model
    dstate = random_state(model, shape[1])
    gradients = model.vjp(np.zeros(shape))[1](None, dstate)
    assert gradients.state == dstate
    assert not any(gradient.any() for gradient in gradients.weights.values())


def test_bad_calls_are_refused():
    model = rs.GRU.random(3, 4)
    with pytest.raises(ValueError, match=r"dy must have shape \(5, 4\), got \(4,\)"):
        model.vjp(normal(5, 3))[1](normal(4))
    with pytest.raises(NotImplementedError, match="float32 or float64"):
        model.with_precision("int16").vjp(normal(5, 3))
