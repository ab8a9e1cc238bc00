import copy
import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from zoo import EVERY, STREAMING, assert_same_bits, assert_states_close, build, normal, random_mask, random_state

import rnnstream as rs

MODEL = build("stack", 5, 18).model


@pytest.mark.parametrize("units", [1, 7, 16, 33, 130])
@pytest.mark.parametrize("name", STREAMING)
def test_chunking_changes_no_bit(name, units):
    model, x = build(name, 5, units).model, normal(20, 5)
    whole, stepped, cut = model.run(x), model.stream(), model.stream()
    assert_same_bits([stepped.step(frame) for frame in x], whole.y)
    assert_same_bits(np.concatenate([cut.process(part) for part in np.split(x, [7, 7])]), whole.y)
    for key in whole.state:
        assert_same_bits(stepped.state[key], whole.state[key])


@pytest.mark.parametrize("rows", [2, 7, 64, 101])
@pytest.mark.parametrize("name", ["lstm", "gru_before", "stack"])
def test_a_row_does_not_depend_on_its_place_or_neighbours(name, rows):
    model, x = build(name, 37, 50).model, normal(4, rows, 37)
    y = model.stream(rows).process(x)
    for row in range(rows):
        assert_same_bits(y[:, row], model.stream().process(x[:, row]))


def test_interleaved_streams_do_not_meet():
    x, streams, outputs = normal(2, 30, 5), [MODEL.stream(), MODEL.stream()], [[], []]
    for k in np.random.default_rng(0).permutation([0, 1] * 30):
        outputs[k].append(streams[k].step(x[k, len(outputs[k])]))
    assert_same_bits(outputs, [MODEL.run(row).y for row in x])


def test_saved_state_is_a_copy_that_resumes():
    x, stream = normal(20, 5), MODEL.stream()
    stream.process(x[:7])
    saved, pickled, twin = stream.state, pickle.dumps(stream.state), copy.copy(stream)
    rest = stream.process(x[7:])
    assert saved == pickle.loads(pickled) != stream.state
    stream.state = pickle.loads(pickled)
    for resumed in (stream, twin, MODEL.stream(state=dict(saved))):
        assert_array_equal(resumed.process(x[7:]), rest)


def test_one_cell_names_its_state_c_and_y():
    stream = rs.LSTM.random(3, 4).stream()
    y = stream.step(normal(3))
    assert_array_equal(stream.state.y, y)
    assert abs(stream.state.c - y).min() > 0
    with pytest.raises(AttributeError, match=r"no 'h'; it has \['c', 'y'\]"):
        _ = stream.state.h


@pytest.mark.parametrize("rows", [[2], 2, [-2], [False, False, True, False]])
def test_reset_touches_only_the_chosen_rows(rows):
    stream = MODEL.stream(4)
    stream.process(normal(6, 4, 5))
    before = stream.state
    stream.reset(rows)
    for name, value in stream.state.items():
        assert not value[2].any()
        assert_array_equal(value[[0, 1, 3]], before[name][[0, 1, 3]])
    stream.reset()
    assert stream.state == MODEL.stream(4).state


def test_lengths_and_masks_skip_frames_and_zero_their_outputs():
    state, x, live, lengths = random_state(MODEL, 3), normal(8, 3, 5), random_mask(8, 3), [3, 0, 5]
    for arguments in ({"max_ts_length": lengths}, {"mask": live}, {"max_ts_length": lengths, "mask": live}):
        stream, out = MODEL.stream(3, state=state), np.full((8, 3, 2), np.nan, np.float32)
        assert stream.process(x, out=out, **arguments) is out
        assert_array_equal(out, MODEL.run(x, state, **arguments).y)
        assert not out[:, 1].any()
        assert all((stream.state[name][1] == state[name][1]).all() for name in state)


@pytest.mark.parametrize("pattern", ["000111", "101010"])
def test_a_mask_equals_leaving_the_frames_out(pattern):
    live, x = np.array([bit == "1" for bit in pattern]), normal(6, 5)
    y = MODEL.stream().process(np.where(live[:, None], x, np.nan), mask=live)
    assert_same_bits(y[live], MODEL.run(x[live]).y)


@pytest.mark.parametrize("name", STREAMING)
def test_nan_comes_out_in_its_own_row_only(name):
    model, x = build(name, 5, 18).model, normal(3, 4, 5)
    clean = model.stream(4).process(x)
    x[1, 2, 3] = np.nan
    y = model.stream(4).process(x)
    assert np.isnan(y[1, 2]).all()
    assert_array_equal(y[:, [0, 1, 3]], clean[:, [0, 1, 3]])


def misaligned(x):
    array = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, x.size, 1).reshape(x.shape)
    array[...] = x
    return array


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        *[lambda x, dtype=dtype: x.astype(dtype) for dtype in ("f8", "f2", "i8", "i4", "i1", ">f4", np.longlong)],
        np.asfortranarray,
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        misaligned,
        lambda x: pytest.importorskip("torch").tensor(x, requires_grad=True),
    ],
)
def test_ordinary_input_gives_the_clean_result(convert):
    x = np.round(3 * normal(6, 2, 5))
    expected = MODEL.run(x).y
    assert_same_bits(MODEL.run(convert(x)).y, expected)
    assert_same_bits(MODEL.stream(2).process(convert(x)), expected)
    assert_same_bits(MODEL.stream(2).step(convert(x[0])), expected[0])


def test_broadcast_input_and_left_out_unit_axes():
    model = rs.GRU.random(1, 3)
    expected = model.run(np.full((200, 1), 0.5)).y
    assert_same_bits(model.run(np.broadcast_to(np.float32(0.5), (200, 1))).y, expected)
    assert_same_bits(model.stream().process(np.full(200, 0.5)), expected)
    assert_same_bits(model.stream().step(0.5), expected[0])


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_out_may_overlap_the_input(shift):
    model, memory = rs.Residual(rs.SRU.random(4)), normal(202, 4)
    x = memory[1:201]
    expected = model.run(x).y
    assert_same_bits(model.stream().process(x, out=memory[1 + shift : 201 + shift]), expected)


X = normal(5, 2, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.step(X[0, :, :4]), ValueError, r"x must have shape \(2, 5\), got \(2, 4\)"),
        (lambda s: s.step(X), ValueError, "Use process"),
        (lambda s: s.step(None), TypeError, "x must hold real numbers"),
        (lambda s: s.step([[1], [1, 2]]), ValueError, "x must be an array"),
        (lambda s: s.process(X[0]), ValueError, r"\(steps, 2, 5\), got \(2, 5\)"),
        (lambda s: s.process(1.0), ValueError, r"\(steps, 2, 5\), got \(\)"),
        (lambda s: s.process(X, -1), ValueError, "from 0 to 5, got -1"),
        (lambda s: s.process(X, [2, 6]), ValueError, "from 0 to 5, got 6"),
        (lambda s: s.process(X, [2.5, 1]), ValueError, "whole numbers"),
        (lambda s: s.process(X, [1, 2, 3]), ValueError, r"shape \(2,\)"),
        (lambda s: s.process(X, mask=np.ones(5, bool)), ValueError, r"mask must have shape \(5, 2\)"),
        (lambda s: s.step(X[0], np.zeros((2, 2))), ValueError, r"out must be float32 of shape \(2, 2\), got float64"),
        (lambda s: s.step(X[0], np.zeros((2, 3), "f")), ValueError, r"got float32 of shape \(2, 3\)"),
        (lambda s: s.step(X[0], np.zeros((2, 4), "f")[:, ::2]), ValueError, "C-contiguous"),
        (lambda s: s.step(X[0], np.broadcast_to(np.zeros((2, 2), "f"), (2, 2))), ValueError, "writable"),
        (lambda s: s.step(X[0], [0, 0]), TypeError, "out must be a NumPy array"),
        (lambda s: s.reset([0, 0]), ValueError, "a mask must be boolean"),
        (lambda s: s.reset([2]), IndexError, "batch of 2"),
        (lambda s: s.reset([True]), ValueError, r"shape \(2,\)"),
        (lambda s: setattr(s, "state", {"c": X}), ValueError, "must have the keys"),
        (lambda s: setattr(s, "state", {**MODEL.initial_state, "2.y": X}), ValueError, r"state\['2.y'\] must have"),
    ],
)
def test_a_failed_call_changes_nothing(call, error, message):
    state = random_state(MODEL, 2)
    stream = MODEL.stream(2, state=state)
    with pytest.raises(error, match=message):
        call(stream)
    assert stream.state == state


@pytest.mark.parametrize("token", [-1, 10, 2.5, np.nan, 2**40])
def test_a_bad_token_changes_nothing(token):
    stream = rs.Sequential(rs.Embedding.random(10, 3), rs.GRU.random(3, 4)).stream()
    stream.step(4)
    before = stream.state
    with pytest.raises(IndexError, match="from 0 to 9 for Embedding '0'"):
        stream.process([1] * 200 + [token])
    assert stream.state == before


def test_a_model_that_looks_ahead_refuses_to_stream():
    with pytest.raises(ValueError, match=r"LSTM '0\.backward' reads its input backwards"):
        build("bidirectional_stack", 3, 4).model.stream()


def test_a_window_model_streams_only_with_carry():
    model, x = build("last", 3, 4).model, normal(6, 3)
    with pytest.raises(ValueError, match="carry=True"):
        model.stream()
    assert_same_bits(model.stream(carry=True).process(x), [model.run(x[: t + 1]).y for t in range(6)])


def test_error_does_not_grow_over_a_million_steps():
    pair, x = build("lstm", 2, 12), normal(1000, 2)
    stream = pair.model.stream()
    for _ in range(1000):
        y = stream.process(x)
    # The model is contractive, so it has forgotten all but the last few hundred frames.
    expected, state = pair.reference(x.astype(float), pair.model.initial_state)
    assert_allclose(y[500:], expected[500:], atol=1e-6)
    assert_states_close(stream.state, state, 1e-6)


def test_decay_leaves_no_subnormals_and_the_float_mode_as_it_was():
    decay = 0.9 * np.eye(3)
    stream, x = rs.RNN(np.eye(3), decay, act="identity").stream(), np.zeros((10_000, 3))
    x[0] = 1
    y = stream.process(x)
    assert_allclose(y[:50], reference.rnn(np.eye(3), decay, act=lambda v: v)(x[:50], {"y": np.zeros(3)})[0], rtol=1e-5)
    assert not stream.state.y.any()
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copied_state_survives_a_change_of_weights(duplicate):
    model, x = rs.GRU.random(2, 3), normal(4, 2)
    state, trained = model.run(x).state, model.with_weights({"bias": np.ones(9)})
    assert trained.run(x, duplicate(state)).state == trained.run(x, state).state


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("name", EVERY)
def test_threads_share_one_long_sequence_and_change_no_bit(name, threads):
    model, x = build(name, 70, 90).model, normal(2999, 70)
    (y, state), wanted = model.run(x, threads=threads), model.run(x)
    assert_same_bits(y, wanted.y)
    for key in state:
        assert_same_bits(state[key], wanted.state[key])
    assert_same_bits(*(model.vjp(x, threads=count)[1](y).x for count in (1, threads)))
