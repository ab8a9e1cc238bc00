import dataclasses
import json
import pickle
import re

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from zoo import SHARED, TOLERANCE, numeric_gradient, shared

from rnnstream import ops

VECTORS = sorted(path.name for path in (SHARED / "vectors" / "nd4j").glob("*.json")) or ["missing"]
RENAMED = {
    "lstmdataformat": "data_format",
    "lstmblock": "lstm_block",
    "maxTSLength": "max_ts_length",
    "Wx": "wx",
    "Wh": "wh",
    "hL": "h_last",
    "cL": "c_last",
    "dLdcL": "dl_dc_last",
    "dLdcI": "dl_dc_i",
    "dLdW": "dl_dw",
}
WEIGHTS = {"gru_cell": ops.GRUWeights, "lstm_cell": ops.LSTMWeights, "lstm_block": ops.LSTMWeights}
WEIGHTS |= {"lstm_layer": ops.LSTMLayerWeights} | dict.fromkeys(("sru", "sru_cell", "sru_bp"), ops.SRUWeights)
AXES = {"TNS": (0, 1, 2), "T2NS": (0, 1, 2), "NTS": (1, 0, 2), "NST": (1, 2, 0)}
# Short calls read the weights in place, by two routes, and long ones pack them.
SIZES = pytest.mark.parametrize(("steps", "rows"), [(1, 1), (3, 5), (9, 2)])
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
INPUTS, UNITS = 5, 19


def snake(name):
    return RENAMED.get(name) or re.sub("[A-Z]", lambda match: "_" + match[0].lower(), name.replace("dLd", "dl_d"))


@DTYPES
@pytest.mark.parametrize("name", VECTORS)
def test_recorded_vectors(name, dtype):
    case = json.loads(shared("vectors", "nd4j", name).read_text())
    op = snake(case["op"])
    arguments, expected = (
        {snake(key): np.array(value["data"], dtype).reshape(value["shape"]) for key, value in case[part].items()}
        for part in ("inputs", "expected")
    )
    if op in WEIGHTS:
        fields = [field.name for field in dataclasses.fields(WEIGHTS[op]) if field.name in arguments]
        arguments["weights"] = WEIGHTS[op](**{field: arguments.pop(field) for field in fields})
    if op.startswith("lstm"):
        kind = ops.LSTMLayerConfig if op == "lstm_layer" else ops.LSTMConfiguration
        arguments["config"] = kind(**{snake(key): value for key, value in case["config"].items()})
    result = getattr(ops, op)(**arguments)
    for key, wanted in expected.items():
        actual = result if op == "gru" else getattr(result, key)
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(actual, wanted, atol=case["atol"], rtol=case["rtol"], err_msg=key)


def drawer(dtype="float64"):
    rng = np.random.default_rng(0)
    return lambda *shape: rng.uniform(-0.5, 0.5, shape).astype(np.float32).astype(dtype)


def close(actual, expected, dtype="float32"):
    assert_allclose(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def check_gradients(loss, arrays, gradients):
    for index, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        direction, slope = numeric_gradient(lambda v, k=index: loss(*arrays[:k], v, *arrays[k + 1 :]), array)
        assert gradient.shape == array.shape
        assert_allclose((gradient * direction).sum(), slope, rtol=1e-5, atol=1e-6, err_msg=f"argument {index}")


def gru_arguments(draw, steps, rows):
    return [
        draw(steps, rows, INPUTS),
        draw(rows, UNITS),
        draw(INPUTS, 3 * UNITS),
        draw(UNITS, 3 * UNITS),
        draw(3 * UNITS),
    ]


@SIZES
@DTYPES
def test_gru_resets_after_the_product(steps, rows, dtype):
    x, h, w_x, w_h, bias = gru_arguments(drawer(), steps, rows)
    expected, _ = reference.run(reference.gru(w_x=w_x, w_h=w_h, bias=bias), x, {"y": h})
    close(ops.gru(x.astype(dtype), h, w_x, w_h, bias), expected, dtype)


@SIZES
def test_gru_bp(steps, rows):
    arrays, dh = gru_arguments(drawer(), steps, rows), drawer()(steps, rows, UNITS)
    check_gradients(lambda *a: (ops.gru(*a) * dh).sum(), arrays, ops.gru_bp(*arrays, dh))
    single = ops.gru_bp(arrays[0].astype("f"), *arrays[1:], dh)
    for actual, expected in zip(single, ops.gru_bp(*arrays, dh), strict=True):
        close(actual, expected)


def gru_cell_arguments(draw, rows):
    both = INPUTS + UNITS
    return [
        draw(rows, INPUTS),
        draw(rows, UNITS),
        draw(both, 2 * UNITS),
        draw(both, UNITS),
        draw(2 * UNITS),
        draw(UNITS),
    ]


@pytest.mark.parametrize("rows", [1, 4])
@DTYPES
def test_gru_cell_resets_before_the_product(rows, dtype):
    x, h, ru, c, ru_bias, c_bias = gru_cell_arguments(drawer(), rows)
    w, weights = np.hstack([ru, c]), ops.GRUWeights(ru, c, ru_bias, c_bias)
    expected = reference.gru_step(x, h, w[:INPUTS], w[INPUTS:], np.hstack([ru_bias, c_bias]), reset_after=False)
    close(ops.gru_cell(x.astype(dtype), h, weights), expected, dtype)
    close(weights.to_layer(dtype).stream(rows, state={"y": h}).step(x), expected[-1], dtype)


@pytest.mark.parametrize(
    "names", [("dl_dr",), ("dl_du",), ("dl_dc",), ("dl_dh",), ("dl_dr", "dl_du", "dl_dc", "dl_dh")]
)
def test_gru_cell_bp(names):
    draw = drawer()
    arrays, incoming = gru_cell_arguments(draw, 3), {name: draw(3, UNITS) for name in names}

    def loss(x, h, *weights):
        outputs = ops.gru_cell(x, h, ops.GRUWeights(*weights))
        return sum((getattr(outputs, name[-1]) * gradient).sum() for name, gradient in incoming.items())

    check_gradients(loss, arrays, ops.gru_cell_bp(*arrays[:2], ops.GRUWeights(*arrays[2:]), **incoming))


def block_weights(draw):
    return ops.LSTMWeights(draw(INPUTS + UNITS, 4 * UNITS), draw(UNITS), draw(UNITS), draw(UNITS), draw(1, 4 * UNITS))


@SIZES
@DTYPES
@pytest.mark.parametrize("layout", ["TNS", "NTS", "NST"])
@pytest.mark.parametrize(("peep_hole", "clip"), [(False, -1), (True, 0.25)])
def test_lstm_block_and_cell(steps, rows, dtype, layout, peep_hole, clip):
    draw, length = drawer(), max(steps - 2, 1)
    weights, config = block_weights(draw), ops.LSTMConfiguration(peep_hole, layout, 0.5, clip)
    x, c, y = draw(steps, rows, INPUTS), draw(rows, UNITS), draw(rows, UNITS)
    x[length:] = np.nan
    given = x.astype(dtype).transpose(AXES[layout])
    outputs = ops.lstm_block(given, weights, config, c_last=c, y_last=y, max_ts_length=length)
    layer_y = weights.to_layer(config, dtype).run(given, {"c": c, "y": y}, length).y
    i, z, f, o = np.split(np.vstack([weights.weights, weights.bias]), 4, 1)
    w = np.hstack([i, f + 0.5 * (np.arange(len(f)) == len(f) - 1)[:, None], z, o])
    peepholes = dataclasses.astuple(weights)[1:4] if peep_hole else None
    expected = np.zeros((7, steps, rows, UNITS))
    for t in range(length):
        expected[:, t] = reference.lstm_step(x[t], c, y, w[:INPUTS], w[INPUTS:-1], w[-1], peepholes, max(clip, 0))
        close(ops.lstm_cell(x[t].astype(dtype), c, y, weights, config), expected[:, t], dtype)
        c, y = expected[1, t], expected[6, t]
    close(list(outputs), [sequence.transpose(AXES[layout]) for sequence in expected], dtype)
    close([outputs.last_state, outputs.last_output], [c, y], dtype)
    close(layer_y, outputs.output, dtype)
    assert outputs.state is outputs.c is outputs.all_outputs.c


def test_lstm_block_restarts_from_any_step_and_length_zero_gives_zeros():
    draw = drawer()
    weights, x = block_weights(draw), draw(8, 2, INPUTS)
    whole = ops.lstm_block(x, weights)
    close(ops.lstm_block(x[3:], weights, c_last=whole.c[2], y_last=whole.y[2]).y, whole.y[3:], "float64")
    for empty in (ops.lstm_block(x, weights, c_last=whole.c[2], max_ts_length=0), ops.lstm_block(x[:0], weights)):
        assert_array_equal(empty.last_state, np.zeros((2, UNITS)))


MODES = [(mode, layout) for mode in ("FWD", "BWD", "BIDIR_SUM", "BIDIR_CONCAT") for layout in ("TNS", "NTS", "NST")]
MODES.append(("BIDIR_EXTRA_DIM", "T2NS"))
SETTINGS = {"gate_act": "HARD_SIGMOID", "gate_alpha": 9, "cell_act": "SCALED_TAHN", "cell_alpha": 1.5, "cell_beta": 0.5}
SETTINGS |= {"out_act": "ELU", "out_alpha": 0.7, "cell_clip": 0.25, "ret_last_h": True, "ret_last_c": True}


def layer_arguments(mode, layout, steps):
    draw, lead = drawer(), (2,) * mode.startswith("BIDIR")
    shapes = [(INPUTS, 4 * UNITS), (UNITS, 4 * UNITS), (4 * UNITS,), (4, UNITS), (4, UNITS), (3 * UNITS,)]
    return [draw(steps, 4, INPUTS).transpose(AXES[layout]), *(draw(*lead, *shape) for shape in shapes)]


def call_layer(op, config, lengths, x, w_x, w_h, bias, y, c, peepholes, **incoming):
    weights = ops.LSTMLayerWeights(w_x, w_h, bias, peepholes)
    return op(x, weights, config, c_last=c, y_last=y, max_ts_length=lengths, **incoming)


@DTYPES
@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize(("mode", "layout"), MODES)
def test_lstm_layer(mode, layout, steps, dtype):
    config, lengths = ops.LSTMLayerConfig(layout, mode, **SETTINGS), np.array([2, 0, steps, 1])
    given, *arrays = layer_arguments(mode, layout, steps)
    x, times = given.transpose(np.argsort(AXES[layout])), np.arange(steps)[:, None]
    live = (times[::-1] if mode == "BWD" else times) < lengths
    x[~live] = np.nan
    acts = {"gate_act": ("hard_sigmoid",), "act": ("scaled_tanh", 1.5, 0.5), "out_act": ("elu", 0.7)}
    acts = {role: reference.activation(*act) for role, act in acts.items()}
    hs, states = [], []
    for k in range(config.directions):
        w_x, w_h, bias, y, c, peepholes = (array[k] if config.directions == 2 else array for array in arrays)
        layer = reference.lstm(w_x=w_x, w_h=w_h, bias=bias, peepholes=peepholes, cell_clip=0.25, **acts)
        h, state = reference.run(reference.reverse(layer) if k or mode == "BWD" else layer, x, {"c": c, "y": y}, live)
        hs.append(h)
        states.append(np.stack([state["y"], state["c"]]) * (lengths > 0)[:, None])
    h = sum(hs) if mode == "BIDIR_SUM" else np.concatenate(hs, 2)
    result = call_layer(ops.lstm_layer, config, lengths, given.astype(dtype), *arrays)
    close(result.h, np.stack(hs, 1) if layout == "T2NS" else h.transpose(AXES[layout]), dtype)
    close([result.h_last, result.c_last], np.stack(states, 1) if len(states) == 2 else states[0], dtype)
    model = ops.LSTMLayerWeights(*arrays[:3], arrays[5]).to_layer(config, dtype)
    parts = np.stack([arrays[4], arrays[3]], -3).reshape(-1, 4, UNITS)
    y = model.run(
        given, dict(zip(model.initial_state, parts, strict=True)), mask=live if layout[0] == "T" else live.T
    ).y
    close(y, h.transpose(AXES[layout]), dtype)


@pytest.mark.parametrize(("mode", "layout"), MODES)
def test_lstm_layer_bp(mode, layout):
    config, lengths = ops.LSTMLayerConfig(layout, mode, **SETTINGS), [2, 0, 6, 1]
    arrays, draw = layer_arguments(mode, layout, 6), drawer()
    incoming = [draw(*output.shape) for output in call_layer(ops.lstm_layer, config, lengths, *arrays)]

    def loss(*arrays):
        outputs = call_layer(ops.lstm_layer, config, lengths, *arrays)
        return sum((output * gradient).sum() for output, gradient in zip(outputs, incoming, strict=True))

    named = dict(zip(("dl_dh", "dl_dh_last", "dl_dc_last"), incoming, strict=True))
    check_gradients(loss, arrays, call_layer(ops.lstm_layer_bp, config, lengths, *arrays, **named))


def test_what_was_not_asked_for_is_none():
    x, w_x, w_h, _, y, *_ = layer_arguments("FWD", "TNS", 3)
    weights, config = ops.LSTMLayerWeights(w_x, w_h), ops.LSTMLayerConfig(ret_full_sequence=False, ret_last_h=True)
    assert [output is None for output in ops.lstm_layer(x, weights, config)] == [True, False, True]
    gradients = ops.lstm_layer_bp(x, weights, config, dl_dh_last=y)
    assert [gradient is None for gradient in gradients] == [False] * 3 + [True] * 4
    assert not ops.lstm_layer(x[:0], weights, config, y_last=y).h_last.any()


@SIZES
@DTYPES
@pytest.mark.parametrize("transposed", [False, True])
def test_sru_and_its_cell(steps, rows, dtype, transposed):
    draw = drawer()
    x, c, mask, w, bias = (
        draw(rows, UNITS, steps),
        draw(rows, UNITS),
        draw(rows, UNITS),
        draw(UNITS, 3 * UNITS),
        draw(2 * UNITS),
    )
    weights = ops.SRUWeights(w.T.copy(), bias[None]) if transposed else ops.SRUWeights(w, bias)
    result = ops.sru(x.astype(dtype), c, weights, mask=mask)
    stream = weights.to_layer(dtype).stream(rows, state={"c": c})
    for t in range(steps):
        frame = x[..., t] * mask
        expected = reference.sru_step(frame, c, w, bias)
        close([result.h[..., t], result.c[..., t]], expected, dtype)
        close(ops.sru_cell(frame.astype(dtype), c, weights), expected, dtype)
        close(stream.step(frame), expected[0], dtype)
        c = expected[1]


@SIZES
@pytest.mark.parametrize("shape", [(UNITS, 3 * UNITS), (3 * UNITS, UNITS)])
def test_sru_bp(steps, rows, shape):
    draw = drawer()
    arrays = x, w, bias, c = [draw(rows, UNITS, steps), draw(*shape), draw(1, 2 * UNITS), draw(rows, UNITS)]
    mask, dh, dc = draw(rows, UNITS), draw(*x.shape), draw(*c.shape)

    def loss(x, w, bias, c):
        h, c = ops.sru(x, c, ops.SRUWeights(w, bias), mask=mask)
        return (h * dh).sum() + (c[..., -1] * dc).sum()

    weights, before = ops.SRUWeights(w, bias), [x.copy(), dc.copy()]
    check_gradients(loss, arrays, ops.sru_bp(x, c, weights, ops.sru(x, c, weights, mask=mask).c, dc, dh, mask=mask))
    assert_array_equal(x, before[0])
    assert_array_equal(dc, before[1])


@pytest.mark.parametrize("form", ["float32", "float64", "fortran"])
@pytest.mark.parametrize("rows", [1, 6])
def test_weights_updated_in_place_are_never_stale(form, rows):
    draw = drawer("float64" if form == "float64" else "float32")
    if form == "fortran":
        draw = lambda *shape, draw=draw: np.repeat(draw(*shape), 2, -1).T.copy().T[..., ::2]  # noqa: E731
    x, state, long = (drawer("float32")(*shape) for shape in ((rows, INPUTS), (rows, UNITS), (9, rows, INPUTS)))
    config = ops.LSTMConfiguration(peep_hole=True)
    for weights, call in (
        (block_weights(draw), lambda w: ops.lstm_cell(x, state, state, w, config).y),
        (block_weights(draw), lambda w: ops.lstm_block(long, w, config).y),
        (ops.GRUWeights(*gru_cell_arguments(draw, 1)[2:]), lambda w: ops.gru_cell(x, state, w).h),
        (ops.SRUWeights(draw(UNITS, 3 * UNITS), draw(2 * UNITS)), lambda w: ops.sru_cell(state, state, w).h),
    ):
        for field in dataclasses.fields(weights):
            before = call(weights)
            getattr(weights, field.name)[...] *= -1
            assert abs(call(weights) - before).max() > 1e-4
            close(call(weights), call(pickle.loads(pickle.dumps(weights))))


def test_integers_compute_in_float32():
    assert ops.sru_cell([[1]], [[0]], ops.SRUWeights(np.ones((1, 3)), [0, 0])).h.dtype == np.float32


BLOCK, X, STATE = block_weights(drawer()), np.zeros((3, 2, INPUTS)), np.zeros((2, UNITS))
LAYER = ops.LSTMLayerWeights(np.zeros((INPUTS, 8)), np.zeros((2, 8)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.LSTMConfiguration(data_format=1), "data_format must be one of"),
        (lambda: ops.LSTMLayerConfig("T2NS"), "only with each other"),
        (lambda: ops.LSTMLayerConfig(direction_mode="BIDIR_EXTRA_DIM"), "only with each other"),
        (lambda: ops.LSTMLayerConfig(cell_clip=-1), "cell_clip"),
        (lambda: ops.LSTMLayerConfig(ret_full_sequence=False), "at least one"),
        (lambda: ops.lstm_block(X, ops.LSTMWeights(BLOCK.weights), ops.LSTMConfiguration(True)), "input_peephole"),
        (lambda: ops.lstm_block(X, BLOCK, max_ts_length=4), "from 0 to 3"),
        (lambda: ops.lstm_block(X, BLOCK, max_ts_length=[1, 2]), "max_ts_length must have shape"),
        (lambda: ops.lstm_block(X[..., :4], BLOCK), "x has 4 inputs"),
        (lambda: ops.lstm_block(X, LAYER), "weights must be LSTMWeights"),
        (lambda: ops.lstm_cell(X[0], STATE, STATE[:1], BLOCK), r"y_last must have shape \(2, 19\)"),
        (lambda: ops.lstm_cell(X, STATE, STATE, BLOCK), r"x must have shape \(batch, inputs\)"),
        (lambda: ops.lstm_layer(X, LAYER, max_ts_length=[1.5, 2]), "whole numbers"),
        (lambda: ops.lstm_layer(X, LAYER, ops.LSTMLayerConfig(direction_mode="BIDIR_SUM")), r"\(2, rows, 4 \* units\)"),
        (lambda: ops.sru_cell(STATE, STATE, ops.SRUWeights(STATE, None)), "weights must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
