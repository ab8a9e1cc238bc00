import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from zoo import TOLERANCE, normal

import rnnstream as rs

EXTREMES = [0, 1e-30, 1e-10, 20, 50, 87, 89, 104, 700, 1e10, 1e30, 3e38]
GRID = np.concatenate([np.linspace(-20, 20, 400_001), EXTREMES, np.negative(EXTREMES)]).astype(np.float32)
WITH_PARAMETERS = [
    ("affine", 0.7, -0.2),
    ("leaky_relu", 0.3),
    ("threshold_relu", 0.25),
    ("scaled_tanh", 1.7, 0.6),
    ("hard_sigmoid", 1 / 6),
    ("elu", 0.4),
]
ELEMENTWISE = [(name,) for name in reference.ACTIVATIONS if "softmax" not in name] + WITH_PARAMETERS


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_gates_are_within_5e_7_everywhere(name):
    x = np.concatenate([GRID, [np.inf, -np.inf]]).astype(np.float32)
    y = rs.RNN([[1]], [[0]], act=name).run(x[None, :, None]).y.reshape(-1)
    assert abs(y - reference.ACTIVATIONS[name](x.astype(float))).max() < 5e-7
    assert y[-2:].tolist() == [1, 0 if name == "sigmoid" else -1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-7), ("float64", 2e-15)])
@pytest.mark.parametrize("act", ELEMENTWISE, ids=str)
def test_outputs_keep_their_relative_accuracy(act, dtype, tolerance):
    x = np.concatenate([GRID, [np.nan]])
    y = rs.Dense([[1]], act=rs.Activation(*act), dtype=dtype).run(x[:, None]).y[:, 0]
    # Those two cancel near their zero.
    floor = tolerance if act[0] in ("affine", "hard_sigmoid") else 1e-35
    # The tail of a Gaussian magnifies the rounding of its argument.
    tolerance *= 50 if act[0] == "gelu" else 1.5 if act[0] in ("silu", "selu") else 1
    with np.errstate(invalid="ignore"):
        assert_allclose(y, reference.activation(*act)(x.astype(float)), rtol=tolerance, atol=floor)


@pytest.mark.parametrize("role", ["gate_act", "act", "out_act"])
@pytest.mark.parametrize("act", ELEMENTWISE, ids=str)
def test_each_activation_in_each_place_of_an_lstm(act, role):
    model, x = rs.LSTM.random(5, 19, **{role: rs.Activation(*act)}), normal(4, 5)
    weights = {name: w.astype(float) for name, w in model.weights.items()}
    expected, _ = reference.lstm(**weights, **{role: reference.activation(*act)})(x, model.initial_state)
    assert_allclose(model.run(x).y, expected, atol=TOLERANCE["float32"], rtol=1e-5)
