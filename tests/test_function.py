"""`from_function`. The same function, called on plain float64 arrays, is the reference."""

import pickle

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from onnx_tools import ops_of
from zoo import assert_same_bits, normal

import rnnstream as rs

W, V, TABLE = normal(4, 5, seed=1), normal(3, 4, 2, seed=2), normal(7, 2, seed=3)
# Each takes a frame of shape (3, 4).
EXPRESSIONS = """
x + 1; 2 - x; x * W[:, 0]; x / (1 + x**2); -x; abs(x) ** 0.3; 2.0**x; x // 0.3; x % 0.7; np.fmod(x, 0.7); x**3
np.where(x > 0, x, -1); np.where((x < 0.5) & ~(x <= -0.5) | (x == 9), 1, x); (x >= x[0]) ^ (x != 0); np.sign(x)
np.maximum(x, x[::-1]); np.minimum(x, 0.2); np.clip(x, -1, 0.5); x.clip(max=0); np.tanh(x); np.exp(x); np.expm1(x)
np.log(abs(x)); np.log1p(abs(x)); np.log10(abs(x)); np.log2(abs(x)); np.sqrt(abs(x)); np.square(x); np.exp2(x)
np.sin(9 * x); np.cos(9 * x); np.tan(x / 3); np.arctan2(x, x[::-1]); np.arctan(x); np.arcsin(x / 4); np.arccos(x / 4)
np.sinh(x); np.cosh(x); np.arcsinh(x); np.arccosh(abs(x) + 1.1); np.arctanh(x / 4); np.hypot(x, 2); np.logaddexp(x, 1)
scipy.special.erf(x); scipy.special.expit(x); np.round(3 * x); np.round(x, 1); np.floor(x); np.ceil(x); np.trunc(x)
np.nan_to_num(np.log(x), nan=3); np.isnan(np.sqrt(x)); np.isfinite(1 / np.round(x)); (3 * x).astype(int) // 2
x.sum(); x.sum(0); x.mean(axis=-1, keepdims=True); x.max(1); np.min(x); x.prod(0); x.std(1); x.var(ddof=1)
np.linalg.norm(x, axis=1); np.linalg.norm(x[0], 1); (x > 0).any(0); (x > -1).all(); (x > 0).sum(); np.cumsum(x, 1)
x.argmax(); x.argmax(1); np.argmin(x, axis=0); np.diff(x); np.take(x, x.argmax(1), axis=1); x[0][x[1].argmax()]
x @ W; W.T @ x[0]; x @ x.T; x[0] @ x[1]; np.dot(x, W); np.outer(x[0], x[1]); np.einsum("gi,gio->go", x, V)
np.einsum("ab,cb,cd", x, x, x); np.tensordot(x, V, 2); x[:, None] @ V; np.einsum("ii", x[:, :3]); np.inner(x, x)
x[1]; x[:, ::-2]; x[..., None, 1:]; x[[2, 0]]; x[[0, 1], [3, 2]]; x[:, np.array([True, False, True, False])]; x.T
x.reshape(2, -1); x.ravel(); np.moveaxis(x[None], 0, 2); np.concatenate([x, np.ones((1, 4))]); np.stack([x, -x], 1)
np.hstack([x, x]); np.vstack([x, x[0]]); np.split(x, 2, 1)[1]; np.roll(x, 1, 1); np.roll(x, 5); np.flip(x); x.copy()
np.pad(x, 1); np.pad(x, (1, 2), "reflect"); np.tile(x, (2, 1)); np.repeat(x, 2, 0); np.broadcast_to(x, (2, 3, 4))
np.diff(x < 0); (x * 9e3).astype(np.int16).sum(); (x > 0) @ (x.T > 0); x[None][:, [0, 1], ..., [1, 2]]
np.argmax(x, keepdims=True); np.hypot(x * 1e22, 1); np.cumsum((abs(x) * 90).astype(np.uint8))
np.append(x[0], 1.0); np.zeros_like(x) + x[0]; np.take_along_axis(x, x.argmax(1, keepdims=True), 1); sum(x)
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("text", [text.strip() for text in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_an_expression_gives_numpys_result(text, dtype):
    function, frames = eval(f"lambda x: {text}"), normal(5, 3, 4).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        wanted = np.array([function(frame) for frame in frames], float)
    y = rs.from_function(function, (3, 4), dtype=dtype).stream().process(frames)
    assert y.shape == wanted.shape
    assert_allclose(y, wanted, rtol=1e-5 if dtype == "float32" else 1e-12, atol=2e-6 if dtype == "float32" else 1e-13)


WIDE = np.concatenate([np.linspace(-30, 30, 20_001), np.geomspace(1e-30, 1e30, 2001), [0, np.inf, np.nan]])
WIDE = np.concatenate([WIDE, -WIDE]).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "relative", "absolute"),
    [
        *((function, 5e-7, 1e-37) for function in (np.expm1, np.log1p, scipy.special.erf, np.arctan)),
        *((function, 0, 0) for function in (np.floor, np.ceil, np.rint, np.trunc, np.sign)),
        *((function, 2e-7, 2e-7) for function in (np.sin, np.cos)),
        (lambda x: np.arctan2(x, -3), 5e-7, 0),
        (lambda x: x**0.3, 5e-6, 0),
        (lambda x: (-1.5) ** x, 5e-6, 1e-37),
    ],
)
def test_functions_are_accurate_everywhere(function, relative, absolute):
    with np.errstate(all="ignore"):
        wanted = function(WIDE.astype(float)).astype(np.float32)
    assert_allclose(rs.from_function(function, ()).stream().process(WIDE), wanted, rtol=relative, atol=absolute)


def test_a_cell_of_ones_own_streams_pools_saves_and_has_a_c_entry(tmp_path):
    w, head, frames = normal(6, 16), normal(16, 2), normal(30, 6)

    def cell(x, h):
        h = 0.9 * h + np.tanh(x @ w)
        return h @ head, {"h": h}

    model, state, wanted = rs.from_function(cell, (6,), state={"h": np.ones(16)}), {"h": np.ones(16)}, []
    for frame in frames.astype(float):
        y, state = cell(frame, **state)
        wanted.append(y)
    y, final = model.run(frames)
    assert_allclose(y, wanted, atol=1e-4)
    assert_allclose(final.h, state["h"], atol=1e-5)
    assert list(model.weights) == ["w", "head"]
    assert_allclose(model.with_weights({"head": 2 * head}).run(frames).y, 2 * y, atol=1e-5)
    model.save(tmp_path / "m")
    for copy in (rs.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        pool = copy.pool()
        handles = [pool.open(), pool.open()]
        assert_same_bits(np.array([pool.step(handles, [frame, -frame])[0] for frame in frames]), y)
    assert model.stream().c_entry().output_size == 2


def test_a_spelled_out_gru_reaches_the_cell_kernel():
    theirs = rs.GRU.random(3, 5)
    w_x, w_h, bias, candidate_bias = theirs.weights.values()

    def gru(x, h):
        a, b = np.split(x @ w_x + bias, 3), np.split(h @ w_h, 3)
        r, u = scipy.special.expit(a[0] + b[0]), scipy.special.expit(a[1] + b[1])
        h = u * h + (1 - u) * np.tanh(a[2] + r * (b[2] + candidate_bias))
        return h, {"h": h}

    model = rs.from_function(gru, 3, state={"h": np.zeros(5)})
    assert ops_of(model) == ["recur"]
    assert_allclose(model.run(normal(9, 3)).y, theirs.run(normal(9, 3)).y, atol=1e-6)


def test_each_call_of_a_model_has_its_own_state_and_shares_its_weights():
    inner, other = rs.Sequential(rs.Conv1d.random(3, 4), rs.LSTM.random(4, 3)), rs.GRU.random(2, 3)

    def branch(left, right, gain):
        return {"sum": inner(left) + inner(-left) * gain, "last": other(right)[-1]}

    model = rs.from_function(branch, {"left": (3,), "right": (2,)}, given={"gain": ()})
    left, right = normal(8, 2, 3), normal(8, 2, 2)
    y = model.run({"left": left, "right": right, "gain": [2, 3]}).y
    assert_allclose(y["sum"], inner.run(left).y + inner.run(-left).y * [[2], [3]], atol=1e-6)
    assert_allclose(y["last"], other.run(right).y[..., -1], atol=1e-6)
    assert len(model.weights) == len(inner.weights) + len(other.weights)


def test_an_embedding_looks_a_frame_up():
    embedding, frames = rs.Embedding(TABLE), normal(9, 7)
    assert_same_bits(rs.from_function(lambda x: embedding(x.argmax()), 7).run(frames).y, TABLE[frames.argmax(1)])


def test_state_inside_and_around_a_called_model():
    inner = rs.GRU.random(4, 2)

    def feedback(x, last):
        y = inner(np.concatenate([x, last]))
        return y, {"last": y}

    stream, last, frames = inner.stream(), np.zeros(2), normal(9, 2)
    wanted = [last := stream.step(np.concatenate([x, last])) for x in frames]
    assert_allclose(rs.from_function(feedback, 2, state={"last": np.zeros(2)}).run(frames).y, wanted, atol=1e-6)


def test_combinators_take_any_model(tmp_path):
    def smooth(x, mean):
        return x - mean, {"mean": 0.9 * mean + 0.1 * x}

    own, gru, x = rs.from_function(smooth, 3, state={"mean": np.zeros(3)}), rs.GRU.random(6, 2), normal(9, 2, 3)
    rs.Sequential(rs.Bidirectional(own, rs.Residual(own)), gru).save(tmp_path / "m")
    backward = own.run(x[::-1]).y[::-1] + x
    wanted = gru.run(np.concatenate([own.run(x).y, backward], -1)).y
    assert_allclose(rs.load(tmp_path / "m").run(x).y, wanted, atol=1e-6)


def assign(x):
    x[0] = 1


def add_in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "a branch on the data"),
        (lambda x: np.sort(x), "numpy.sort"),
        (lambda x: x[x > 0], "a boolean index"),
        (lambda x: float(x[0]), "a Python number"),
        (lambda x: np.array([x[0], x[1]]), "a plain array|a Python number"),
        (lambda x: TABLE[x.argmax()], "an Embedding"),
        (lambda x: np.sum(x, where=[True] * 3), "these arguments"),
        (assign, "an assignment"),
        (add_in_place, "in place"),
    ],
)
def test_anything_else_is_refused_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    with pytest.raises(TypeError, match=rf"({message}).* at .*test_function.py, line {line}\."):
        rs.from_function(function, (3,))
