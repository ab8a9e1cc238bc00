import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from zoo import EVERY, ON_BLAS, assert_same_bits, build, normal

import rnnstream as rs

BOTH = pytest.mark.parametrize("precision", ["int16", "int8"])
COARSENESS = {"int16": 1, "int8": 50}


@BOTH
@pytest.mark.parametrize("name", EVERY)
def test_rounded_is_close_to_float32(name, precision):
    model, x = build(name, 97, 101).model, normal(12, 7, 97)
    assert_allclose(model.with_precision(precision).run(x).y, model.run(x).y, atol=2e-3 * COARSENESS[precision])


def test_only_large_products_are_rounded():
    for size, rounded in ((16, False), (128, not ON_BLAS)):
        model, x = rs.Dense.random(size, size), normal(3, size)
        assert (model.with_precision("int16").run(x).y != model.run(x).y).any() == rounded


@pytest.mark.parametrize("name", ["lstm", "gru_before", "stack"])
@BOTH
def test_the_same_bits_and_nan_promises_hold(name, precision):
    model, x = build(name, 97, 101).model.with_precision(precision), normal(5, 15, 97)
    x[:, 3] *= 1000
    x[2, 4, 96] = np.nan
    y, stream = model.run(x).y, model.stream()
    assert np.isnan(y[2:, 4]).all()
    for row in (0, 5, 14):
        stream.reset()
        assert_same_bits([stream.step(frame) for frame in x[:, row]], y[:, row])


@pytest.mark.parametrize("depth", [33, 257, 5001])
@pytest.mark.parametrize("scale", [0, 1e-38, 1e-20, 1e-9, 1, 1e18, 1e25, 3e38])
@BOTH
def test_no_input_overflows(depth, scale, precision):
    """The worst cases: a row parallel to a column, and all of a row or a column in one element."""
    rows = np.stack([np.ones(depth), -np.ones(depth), np.eye(depth)[-1], np.sign(normal(depth)), normal(depth) / 6])
    w, x = np.tile(rows.T, 60) / depth / 2, (scale * rows).astype(np.float32)
    y = rs.Dense(w, dtype=precision).run(x).y
    bound = np.outer(np.linalg.norm(x.astype(float), axis=1), np.linalg.norm(w, axis=0))
    assert (abs(y - x.astype(float) @ w) <= {"int16": 2e-3, "int8": 1e-2}[precision] * bound + 1e-36).all()
    if not scale:
        assert_array_equal(y, 0)


@pytest.mark.once
def test_error_does_not_grow_over_a_million_steps():
    model, x = rs.GRU.random(32, 64), normal(1000, 32)
    exact, stream = model.with_precision("float64").run(x).y, model.with_precision("int16").stream()
    first = stream.process(x)
    for _ in range(999):
        last = stream.process(x)
    assert abs(last - exact)[500:].max() < 2 * abs(first - exact)[500:].max() < 1e-3


def test_features_in_raw_units_are_as_good_as_scaled_ones():
    """Pascals beside hundredths, with their scaling folded into the weights."""
    layer, scaled = rs.LSTM.random(32, 64), normal(200, 32)
    spread, mean = np.r_[500, 0.01, np.ones(30)], np.r_[101_325, np.zeros(31)]
    w_x = layer.weights["w_x"] / spread[:, None]
    raw = layer.with_weights({"w_x": w_x, "bias": layer.weights["bias"] - mean @ w_x})
    assert_allclose(raw.with_precision("int16").run(scaled * spread + mean).y, layer.run(scaled).y, atol=0.02)


@pytest.mark.parametrize("units", ["rows", "features"])
@pytest.mark.parametrize("size", [1e-30, 1e-20, 1e-15, 1e-14, 1e-10, 1, 1e20])
@BOTH
def test_the_relative_error_does_not_depend_on_the_units(size, units, precision):
    w, x = normal(100, 128), normal(9, 100, seed=1)
    w[7] = 0
    spread = np.logspace(-5, 5, 100) if units == "features" else np.ones(100)
    y = rs.Dense(w / spread[:, None], dtype=precision).run(x * spread * size).y
    assert_allclose(y / size, x @ w, atol=3e-4 * COARSENESS[precision] * abs(x @ w).max())
