import pickle

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from zoo import (
    EVERY,
    STREAMING,
    TOLERANCE,
    assert_same_bits,
    assert_states_close,
    build,
    combine,
    leaf,
    normal,
    random_mask,
    random_state,
    shared,
)

import rnnstream as rs


def check(pair, x, live=None, dtype="float32", **arguments):
    model = pair.model.with_precision(dtype)
    state = random_state(model, x.shape[1])
    expected_y, expected_state = reference.run(pair.reference, x, state, live, pair.collapses)
    if live is not None:
        x = np.where(live.reshape(live.shape + (1,) * (x.ndim - 2)), x, np.nan)
    y, final = model.run(x, state, **arguments)
    assert y.dtype == dtype
    assert_allclose(y, expected_y, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    assert_states_close(final, expected_state, TOLERANCE[dtype])
    if live is not None and not pair.collapses:
        assert not y[~live].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("inputs", "units", "rows"), [(1, 1, 1), (5, 7, 3), (16, 16, 1), (19, 33, 14)])
@pytest.mark.parametrize("name", EVERY)
def test_run_matches_the_reference(name, inputs, units, rows, dtype):
    check(build(name, inputs, units), normal(23, rows, inputs), dtype=dtype)


@pytest.mark.parametrize("name", EVERY)
def test_masked_frames_are_skipped_and_never_read(name):
    live = random_mask(21, 9)
    check(build(name, 6, 18), normal(21, 9, 6), live, mask=live)


@pytest.mark.parametrize("name", EVERY)
def test_each_row_ends_at_its_own_length(name):
    lengths = np.array([2, 5, 0, 3])
    check(build(name, 3, 10), normal(6, 4, 3), np.arange(6)[:, None] < lengths, max_ts_length=lengths)


@pytest.mark.parametrize("name", ["lstm", "stack", "bidirectional_last"])
@pytest.mark.parametrize(("steps", "rows", "units"), [(300, 1, 20), (3, 203, 9), (4, 2, 270)])
def test_sizes_past_one_chunk_block_or_tile(name, steps, rows, units):
    check(build(name, 11, units), normal(steps, rows, 11))


@given(st.integers(1, 70), st.integers(1, 230), st.integers(1, 14))
def test_products_of_any_shape(depth, width, rows):
    check(leaf(rs.Dense.random(depth, width)), normal(1, rows, depth))


@given(st.lists(st.sampled_from([name for name in EVERY if "last" not in name]), min_size=1, max_size=3), st.data())
def test_random_stacks(names, data):
    width, pairs = data.draw(st.integers(3, 20)), []
    for seed, name in enumerate(names):
        pairs.append(build(name, pairs[-1].model.output_size if pairs else width, data.draw(st.integers(3, 40)), seed))
    live = random_mask(data.draw(st.integers(0, 30)), data.draw(st.integers(1, 9)))
    check(combine(rs.Sequential, *pairs), normal(*live.shape, width), live, "float64", mask=live)


def test_embedding_takes_tokens():
    pair = combine(rs.Sequential, leaf(rs.Embedding.random(50, 6)), build("gru", 6, 5))
    tokens, live = np.random.default_rng(0).integers(0, 50, (9, 4)), random_mask(9, 4)
    check(pair, tokens, live, mask=live)
    assert_same_bits(pair.model.run(tokens[:, 2]).y, pair.model.run(tokens).y[:, 2])
    assert_same_bits(pair.model.stream().step(int(tokens[0, 0])), pair.model.run(tokens).y[0, 0])


@pytest.mark.parametrize(("layout", "axes"), [("NTS", (1, 0, 2)), ("NST", (1, 2, 0))])
@pytest.mark.parametrize("name", ["stack", "bidirectional_stack", "last"])
@pytest.mark.parametrize("steps", [1, 3, 8])
def test_layouts_only_move_the_axes(name, layout, axes, steps):
    model, x, live = build(name, 4, 6).model, normal(steps, 3, 4), random_mask(steps, 3)
    expected = model.run(x, mask=live)
    moved = np.ascontiguousarray(x.transpose(axes))
    for y, state in (model.run(moved, mask=live.T, layout=layout), model.with_layout(layout).run(moved, mask=live.T)):
        assert_same_bits(y, expected.y if name == "last" else expected.y.transpose(axes))
        assert_states_close(state, expected.state, 1e-6)


@pytest.mark.parametrize("layout", ["TNS", "NTS", "NST"])
@pytest.mark.parametrize("name", ["stack", "bidirectional_stack", "last"])
def test_a_call_does_not_depend_on_earlier_calls_of_its_shape(name, layout):
    model, cube = build(name, 14, 6).model, normal(14, 14, 28)
    lengths, start, kept = np.arange(14), model.run(cube[0, :, :14]).state, []
    views = [cube[..., :14], cube[..., 14:], cube[::-1, :, ::2], cube[..., :14].T, cube[0, :, :14]]
    for x in 2 * [*views, *(view.astype(dtype) for view in views for dtype in ("f8", ">f4", "i4", "i8"))]:
        for arguments in ({}, {"max_ts_length": lengths if x.ndim == 3 else 0, "state": start}):
            kept.append([m.run(x, layout=layout, **arguments) for m in (model, model.with_layout("TNS"))])
    for (y, state), (fresh_y, fresh_state) in kept:
        assert_array_equal(y, fresh_y, strict=True)
        assert state == fresh_state


@pytest.mark.parametrize("name", EVERY)
def test_one_sequence_has_no_batch_axis(name):
    model, x = build(name, 4, 6).model, normal(7, 4)
    alone, batch = model.run(x, max_ts_length=5), model.run(x[:, None], max_ts_length=[5])
    assert_array_equal(alone.y, batch.y[..., 0, :])
    assert alone.state == {key: value[0] for key, value in batch.state.items()}


@pytest.mark.parametrize("name", EVERY)
def test_empty_calls_keep_the_state(name):
    pair = build(name, 4, 6)
    state = random_state(pair.model, 3)
    assert pair.model.run(np.zeros((0, 3, 4)), state).state == state
    assert pair.model.run(np.zeros((5, 0, 4))).y.shape == (*(() if pair.collapses else (5,)), 0, pair.model.output_size)


def test_run_keeps_no_state_and_changes_no_argument():
    model, x = build("stack", 4, 6).model, normal(9, 2, 4)
    state = random_state(model, 2)
    first = model.run(x, state)
    assert_array_equal(model.run(x, state).y, first.y)
    assert_array_equal(x, normal(9, 2, 4))
    assert rs.State(state) == random_state(model, 2)


def test_the_two_gru_forms_differ():
    after, x = rs.GRU.random(3, 5), normal(6, 3)
    assert abs(after.run(x).y - rs.GRU(**after.weights, reset_after=False).run(x).y).max() > 1e-2


def test_models_are_immutable_copies_and_picklable():
    w = normal(3, 4)
    model, x = rs.Sequential(rs.Dense(w), rs.Bidirectional(rs.LSTM.random(4, 2), rs.GRU.random(4, 3))), normal(5, 3)
    expected = model.run(x).y
    w[:] = 0
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.run(x).y, expected)
        with pytest.raises(ValueError, match="WRITEABLE"):
            copy.weights["1.forward.w_h"].flags.writeable = True
    changed = model.with_weights({"0.w": w})
    assert_array_equal(changed.run(x).y, model.run(0 * x).y)
    assert_array_equal(model.run(x).y, expected)
    assert list(model.initial_state) == ["1.forward.c", "1.forward.y", "1.backward.y"]


def test_a_model_may_bring_its_initial_state():
    initial = {"c": normal(4), "y": normal(4, seed=1)}
    model, x = rs.LSTM.random(3, 4, initial_state=initial), normal(5, 3)
    assert model.initial_state == initial
    assert_array_equal(model.run(x).y, rs.LSTM.random(3, 4).run(x, initial).y)
    stream = model.stream(2)
    stream.step(x[:2])
    stream.reset([1])
    assert_array_equal(stream.state.c[1], initial["c"])


def test_every_streaming_kind_is_covered():
    assert [name for name in EVERY if build(name, 2, 3).model.why_not_stream() is None] == STREAMING


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("float64", 2e-5), ("int16", 2e-3)])
def test_dtln_streams_real_speech(precision, tolerance):
    data = np.load(shared("models", "dtln", "stage1.npz"))
    lstms = [rs.LSTM(data[f"lstm{k}.w_x"], data[f"lstm{k}.w_h"], data[f"lstm{k}.bias"]) for k in range(2)]
    model = rs.Sequential(*lstms, rs.Dense(data["dense.w"], data["dense.bias"], act="sigmoid"))
    stream = model.with_precision(precision).stream()
    assert_allclose([stream.step(frame) for frame in data["frames"]], data["mask"], atol=tolerance, rtol=0)


LSTM = rs.LSTM.random(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rs.LSTM(normal(3, 15), normal(4, 16)), ValueError, r"w_x must have shape \(inputs, 4 \* units\)"),
        (lambda: rs.LSTM(normal(3, 16), normal(16, 4)), ValueError, r"w_h must have shape \(4, 16\), got \(16, 4\)"),
        (lambda: rs.GRU(normal(3, 12), normal(4, 12), normal(4)), ValueError, r"bias must have shape \(12,\)"),
        (lambda: rs.LSTM.random(3, 4, cell_clip=-1), ValueError, "cell_clip"),
        (lambda: rs.RNN.random(3, 4, act="swish"), ValueError, "act must be"),
        (lambda: rs.RNN.random(3, 4, act="softmax"), ValueError, "each unit alone"),
        (lambda: rs.Activation("tanh", alpha=2), ValueError, "tanh has no alpha"),
        (lambda: rs.SRU(normal(3, 12)), ValueError, r"\(units, 3 \* units\)"),
        (lambda: rs.Dense(np.zeros((0, 3))), ValueError, "not be empty"),
        (lambda: rs.Dense(normal(2, 3), dtype="float16"), ValueError, "precision"),
        (lambda: rs.Sequential(LSTM, LSTM), ValueError, "Layer 1.* takes 3 inputs, but gets 4"),
        (lambda: rs.Sequential(LSTM, rs.Last(), rs.GRU.random(4, 2)), ValueError, "follows Last"),
        (lambda: rs.Sequential(LSTM, rs.Dense.random(4, 1, dtype="float64")), ValueError, "mix the precisions"),
        (lambda: rs.Residual(LSTM), ValueError, "shaped like its input"),
        (lambda: rs.Bidirectional(LSTM, rs.GRU.random(3, 5), "sum"), ValueError, "one size"),
        (lambda: LSTM.with_weights({"w": 0}), KeyError, "no weight 'w'"),
        (lambda: LSTM.with_weights({"bias": normal(3)}), ValueError, r"bias must have shape \(16,\)"),
        (lambda: LSTM.run(normal(3)), ValueError, r"pass x\[None\]"),
        (lambda: LSTM.run(normal(5, 2, 4)), ValueError, r"\(steps, batch, 3\).* got \(5, 2, 4\)"),
        (lambda: rs.LSTM.random(1, 4).run(normal(5, 2)), ValueError, r"got \(5, 2\)"),
        (lambda: LSTM.run(normal(5, 3) * 1j), TypeError, "real numbers"),
        (lambda: LSTM.run(normal(5, 2, 3), (normal(2, 4),) * 2), TypeError, r"keys \['c', 'y'\], got tuple"),
        (lambda: LSTM.run(normal(5, 2, 3), mask=np.ones((5, 2))), TypeError, "mask must be boolean"),
        (lambda: LSTM.run(normal(5, 2, 3), mask=np.ones((2, 5), bool)), ValueError, r"mask must have shape \(5, 2\)"),
        (lambda: LSTM.run(normal(5, 2, 3), layout="TSN"), ValueError, "layout must be"),
        (lambda: LSTM.run(normal(5, 2, 3), threads=0), ValueError, "threads must be at least 1"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
