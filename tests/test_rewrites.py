"""The fast forms that loading and planning choose, each against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from zoo import assert_same_bits, normal

import rnnstream as rs
from rnnstream.graph import moves


def functions_of(model):
    return [node.formula.name if node.op == "elementwise" else node.op for node in model._graph.nodes]


def check(function, shape, steps=5):
    model, x = rs.from_function(function, shape), normal(steps, *shape)
    assert_allclose(model.run(x).y, [function(frame.astype(float)) for frame in x], rtol=1e-5, atol=1e-5)
    assert_same_bits(np.array([model.stream().step(frame) for frame in x]), model.run(x).y)
    return model


@pytest.mark.parametrize("kind", [rs.LSTM, rs.GRU, rs.RNN])
@pytest.mark.parametrize("units", [1, 3, 4, 7, 8, 9, 12, 16, 17, 24, 31, 33, 48])
def test_small_cells_give_the_bits_of_the_general_path(kind, units):
    model, x = kind.random(3, units), normal(300, 7, 3)
    (taped, final), _ = model.vjp(x)  # the small kernel keeps no tape
    for rows in 1, 2, 7:
        y, state = model.run(x[:, :rows])
        assert_same_bits(y, taped[:, :rows])
        for name in state:
            assert_same_bits(state[name], final[name][:rows])


def test_a_sigmoid_and_a_silu_that_are_written_out_become_one_function():
    assert functions_of(check(lambda x: 1 / (1 + np.exp(-x)), (19,))) == ["sigmoid"]
    assert functions_of(check(lambda x: x * (1 / (1 + np.exp(-x))), (19,))) == ["silu"]
    assert "sigmoid" not in functions_of(check(lambda x: 2 / (1 + np.exp(-x)), (19,)))
    assert "silu" not in functions_of(check(lambda x: x[::-1] * (1 / (1 + np.exp(-x))), (19,)))


def test_a_sum_of_products_with_a_shared_factor_repeats_nothing():
    model = check(lambda x: (x[:, :1] * x[:, 1:]).sum(-1), (3, 37, 9))
    assert "pair_product" in functions_of(model)
    assert "mul" not in functions_of(model)


@pytest.mark.parametrize("shape", [(8, 8), (3, 9, 21), (2, 33, 16), (7, 40)])
def test_transposes(shape):
    check(lambda x: np.swapaxes(x, -1, -2), shape)
    check(lambda x: np.swapaxes(x, -1, -2)[..., ::-1], shape)


@pytest.mark.parametrize("reduction", [np.sum, np.max])
@pytest.mark.parametrize("terms", [1, 2, 9, 16, 35])
def test_many_short_rows_reduce_as_one_does(reduction, terms):
    model = check(lambda x: reduction(x, axis=-1, keepdims=True), (terms,), 37)
    x = normal(37, terms)
    x[20, -1] = np.nan
    assert_array_equal(np.isnan(model.run(x).y[:, 0]), np.arange(37) == 20)


@pytest.mark.parametrize(
    ("order", "shifts"), [([1, 2, 3, 4, 5, 6], 1), ([6, 0, 1, 2, 3, 4], 1), ([1, 0, 3, 4, 5, 6], 0)]
)
def test_a_cache_that_depends_on_itself_shifts_in_place_unless_its_entries_trade_places(order, shifts):
    def attend(x, cache):
        y = np.tanh(x + cache.sum(1))
        return y, {"cache": np.concatenate([cache, y[:, None]], 1)[:, order]}

    cache, x, expected = normal(3, 6, 5).astype(float), normal(9, 3, 5), []
    model = rs.from_function(attend, (3, 5), state={"cache": cache})
    for frame in x:
        y, state = attend(frame, cache)
        expected, cache = [*expected, y], state["cache"]
    assert len(moves.shifts_in_place(model._graph)) == shifts
    y, state = model.run(np.stack([x, x], 1))
    assert_allclose(y[:, 1], expected, atol=1e-4)
    assert_allclose(state["cache"][1], cache, atol=1e-4)
