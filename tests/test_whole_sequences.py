"""Hops, latencies, reductions over time, inputs that hold for a whole sequence, and the fallback."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_tools import Builder, assert_outputs, expected
from test_onnx_streaming import sequence_model
from zoo import assert_same_bits, normal

import rnnstream as rs
from rnnstream.models import per_length


def load(tmp_path, kind):
    b, y = sequence_model(kind)
    path = b.save(tmp_path, y=y)
    return path, rs.load(path, time_axis=1)


def test_a_stride_streams_by_its_hop(tmp_path):
    (path, model), x = load(tmp_path, "pooled"), normal(1, 12, 3)
    stream, wanted = model.stream(), expected(path, x=x)["y"]
    assert (model.hop, model.latency) == (2, 0)
    assert_allclose(
        np.concatenate([stream.process(part) for part in np.split(x[0], [2, 8])])[:, 0], wanted[0], atol=1e-5
    )
    with pytest.raises(ValueError, match="multiple of the model's hop, 2"):
        stream.process(x[0, :3])
    pool = model.pool()
    ys = pool.process_chunks([pool.open(), pool.open()], [x[0, :4], x[0]])
    assert_allclose(np.concatenate(ys)[:, 0], np.concatenate([wanted[0, :2], wanted[0]]), atol=1e-5)


def test_a_delayed_stream_gives_the_bits_of_run(tmp_path):
    (_, model), x = load(tmp_path, "same"), normal(11, 3)
    assert (model.hop, model.latency) == (1, 2)
    with pytest.raises(ValueError, match="delayed=True"):
        model.stream()
    stream, pool = model.stream(delayed=True), model.pool(delayed=True)
    handles = [pool.open()]
    for _ in range(2):
        y = np.concatenate([[stream.step(frame) for frame in x[:4]], stream.process(x[4:])])
        assert_same_bits(pickle.loads(pickle.dumps(stream)).flush(), rest := stream.flush())
        assert not y[:2].any()
        assert_same_bits(np.concatenate([y[2:], rest]), model.run(x).y)
        assert_same_bits(pool.process(handles, x[:, None])[:, 0], y)
        assert_same_bits(pool.flush(handles)[:, 0], rest)


def attention_pooling(b):
    y = b.Squeeze(b.cell("GRU", b.input("x", ["T", "B", 3]), 3, 4)[0], [1])
    return b.ReduceSum(b.Mul(y, b.Softmax(b.MatMul(y, b.random(4, 1)), axis=0)), [0], keepdims=0)


def test_attention_pooling_takes_lengths_and_masks_and_saves(tmp_path):
    b, x = Builder(), normal(9, 3, 3)
    path, mask = b.save(tmp_path, y=attention_pooling(b)), normal(9, 3, seed=1) > 0
    rs.load(path, time_axis=0).save(tmp_path / "saved")
    model = rs.load(tmp_path / "saved")
    assert model.latency is None
    y = model.run(np.where(mask[..., None], x, np.nan), max_ts_length=[9, 5, 9], mask=mask).y
    for row, length in enumerate([9, 5, 9]):
        assert_allclose(y[row], expected(path, x=x[:length][mask[:length, row], row, None])["y"][0], atol=1e-5)


def test_lengths_where_time_lies_between_two_feature_axes(tmp_path):
    b, x = Builder(), normal(2, 3, 6, 4)
    path = b.save(tmp_path, y=b.Conv(b.input("x", ["B", 3, "T", 4]), b.random(5, 3, 2, 1), pads=[1, 0, 0, 0]))
    y = rs.load(path, time_axis=2).run(x, max_ts_length=[6, 2]).y
    assert_outputs(y, {"y": expected(path, x=x)["y"] * (np.arange(6) < [[6], [2]])[:, None, :, None]})


def test_an_encoder_starts_a_decoder_of_another_length(tmp_path):
    b = Builder()
    h = b.cell("GRU", b.input("source", ["S", "B", 3]), 3, 4)[1]
    path = b.save(tmp_path, y=b.cell("GRU", b.input("target", ["T", "B", 2]), 2, 4, "", h)[0])
    rs.load(path, time_axis=0).save(tmp_path / "saved")
    for first, second in ((7, 3), (2, 11)):
        feeds = {"source": normal(first, 2, 3), "target": normal(second, 2, 2)}
        assert_outputs(rs.load(tmp_path / "saved").run(feeds).y, expected(path, **feeds))


def test_inputs_that_hold_for_a_whole_sequence(tmp_path):
    b = Builder()
    x = b.Add(b.input("x", ["T", "B", 3]), b.Gather(b.random(5, 3), b.input("item", ["B"], np.int64)))
    lengths, start = b.input("lengths", ["B"], np.int32), b.Unsqueeze(b.Tanh(b.input("static", ["B", 4])), [0])
    path = b.save(tmp_path, y=b.Squeeze(b.cell("GRU", x, 3, 4, lengths, start)[0], [1]))
    given = {"item": np.array([4, 0]), "lengths": np.array([6, 3], np.int32), "static": normal(2, 4)}
    model, x = rs.load(path, time_axis={"x": 0}), normal(6, 2, 3)
    y = model.run({"x": x, **given}).y
    assert_outputs(y, expected(path, x=x, **given))
    stream, pool = model.stream(2, given=given), model.pool()
    for _ in range(2):
        assert_same_bits(np.array([stream.step(frame) for frame in x])[:, :, 0], y)
        stream.reset()
    handles = [pool.open(given={name: value[row] for name, value in given.items()}) for row in (1, 0)]
    first = pool.process(handles, x[:2, ::-1])
    moved = model.stream(state=rs.State.from_bytes(pool.get_state(handles[0]).to_bytes()))
    assert_same_bits(np.concatenate([first[:, 0], moved.process(x[2:, 1])])[:, 0], y[:, 1])
    with pytest.raises(ValueError, match=r"hold for a whole sequence, \['item', 'lengths', 'static'\]"):
        model.stream(state=model.initial_state)


def test_the_fallback_is_an_ordinary_model_with_a_bounded_cache(tmp_path, monkeypatch):
    b = Builder()
    x = b.MatMul(b.input("x", ["B", "T", 3]), b.random(3, 3))
    path = b.save(tmp_path, y=b.MatMul(b.Softmax(b.Einsum(x, x, equation="bik,bjk->bij")), x))
    model, x = pickle.loads(pickle.dumps(rs.load(path, time_axis=1))), normal(2, 8, 3)
    assert isinstance(model, rs.Model)
    assert "pairs the steps of a sequence with each other" in model.why_not_stream()
    y = model.with_precision("float64").run(x, max_ts_length=[8, 5]).y
    assert_outputs(y[1:, :5], expected(path, x=x[1:, :5]))
    assert not model.with_weights({name: 0 * w for name, w in model.weights.items()}).run(x).y.any()
    monkeypatch.setattr(per_length, "CACHE_BYTES", 10**5)
    for steps in range(1, 40):
        assert_outputs(model.run(normal(1, steps, 3)).y, expected(path, x=normal(1, steps, 3)))
    assert 0 < sum(size for _, size in model._cache[0].values()) <= 10**5
    with pytest.raises(NotImplementedError, match="at_length"):
        model.save(tmp_path / "saved")
    model.at_length(8).save(tmp_path / "saved")
    assert_allclose(rs.load(tmp_path / "saved").stream().step(x[:1]), model.run(x[:1]).y, atol=1e-6)


def test_the_fallback_refuses_to_move_a_time_axis_that_it_cannot_find(tmp_path):
    b, x = Builder(), normal(2, 6, 3)
    model = rs.load(
        b.save(tmp_path, y=b.Einsum(b.input("x", ["B", "T", 3]), "x", equation="bik,bjk->bij")), time_axis=1
    )
    for arguments in ({"mask": normal(2, 6) > 0}, {"layout": "TNS"}):
        with pytest.raises(ValueError, match="may have a time axis"):
            model.run(x, **arguments)


def test_a_row_too_short_for_the_graph_changes_nothing_for_the_others(tmp_path):
    b, x = Builder(), normal(7, 2, 3)
    steps = b.Transpose(b.input("x", ["B", "T", 3]), perm=[1, 0, 2])
    y = b.cell("GRU", b.Sub(steps, b.ReduceMean(b.Slice(steps, [0], [5], [0]), [0])), 3, 4)[0]
    path = b.save(tmp_path, y=b.Transpose(b.Squeeze(y, [1]), perm=[1, 0, 2]))
    model, mask = rs.load(path, time_axis=1), np.array([[1, 0, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0, 0]], bool).T
    y, state = model.run(x, model.initial_state, mask=mask, layout="TNS")
    assert list(state) == list(model.initial_state)
    assert not y[~mask].any()
    for row in range(2):
        assert_allclose(y[mask[:, row], row], expected(path, x=x[None, mask[:, row], row])["y"][0], atol=1e-5)


@pytest.mark.parametrize("kind", ["same", "pooled"])
def test_the_state_after_a_padded_end_starts_a_new_sequence(tmp_path, kind):
    (_, model), x = load(tmp_path, kind), normal(6, 3)
    state = model.run(x[:3]).state
    stream, wanted = model.stream(state=state, delayed=True), model.run(x, {k: state[k] for k in ("0.c", "0.y")}).y
    assert_same_bits(stream.process(x)[model.latency :], wanted[: len(wanted) - model.latency])
    if model.latency:
        with pytest.raises(ValueError, match="middle of a stream"):
            model.run(x, stream.state)


def test_a_cache_under_a_stride_streams(tmp_path):
    b, x, cache = Builder(), normal(1, 3, 8), normal(1, 3, 2, seed=1)
    joined = b.Concat(b.input("cache", [1, 3, 2]), b.input("x", [1, 3, "T"]), axis=2)
    path = b.save(tmp_path, y=b.Conv(joined, b.random(2, 3, 3), strides=[2]), rest=b.Slice(joined, [-2], [2**62], [2]))
    model = rs.load(path, time_axis=2)
    for steps in (8, 5):
        y, state = model.run(x[..., :steps], {"cache": cache})
        assert_outputs({"y": y, "rest": state.cache[0]}, expected(path, x=x[..., :steps], cache=cache))
    assert_same_bits(model.stream().process(x[0].T)[:, 0], model.run(x).y[0].T)


def test_a_cell_along_frequency_streams_under_a_free_batch(tmp_path):
    b, x = Builder(), normal(2, 5, 6, 3)
    rows = b.Reshape(b.input("x", ["B", "T", 6, 3]), [-1, 6, 3])
    zeros = b.ConstantOfShape(b.Concat([1], b.Shape(rows, end=1), [4], axis=0))
    y = b.Transpose(b.cell("GRU", b.Transpose(rows, perm=[1, 0, 2]), 3, 4, "", zeros)[0], perm=[2, 0, 1, 3])
    path = b.save(tmp_path, y=b.Reshape(y, b.Concat(b.Shape("x", end=3), [4], axis=0)))
    assert_allclose(rs.load(path, time_axis=1).stream().process(x[1])[:, 0], expected(path, x=x)["y"][1], atol=1e-5)
