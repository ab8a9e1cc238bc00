"""State ports, spelled-out cells, `time_axis`, and what is refused."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_tools import Builder, assert_outputs, check_streaming, expected, helper, onnx, ops_of
from zoo import normal

import rnnstream as rs


def follow_advice(path, **arguments):
    """Return the refusal, and the model from the first call that it suggests."""
    with pytest.raises(ValueError, match=r"Call rnnstream\.load") as refusal:
        rs.load(path, **arguments)
    call = re.split("Call | or (?=rnnstream)", str(refusal.value))[1]
    return str(refusal.value), eval(call, {"rnnstream": rs, "numpy": np})


def refusal_without_advice(path, **arguments):
    with pytest.raises(ValueError) as refusal:
        rs.load(path, **arguments)
    assert "rnnstream.load(" not in str(refusal.value)
    return str(refusal.value)


def spelled_gru(b, x, h, form):
    def dense(value, width=5):
        return b.Add(b.MatMul(value, b.random(5, width).T), b.random(5))

    r, u = b.Split(
        b.Sigmoid(b.Gemm(b.Concat(x, h, axis=1), b.random(10, 8), b.random(10), transB=1)),
        axis=1,
        num_outputs=2,
        outputs=2,
    )
    if form == "before":
        c = b.Tanh(dense(b.Concat(b.Mul(r, h), x, axis=1), 8))
    else:
        c = b.Tanh(b.Add(dense(x, 3), b.Mul(dense(h), r)))
    if form == "pytorch":
        return b.Add(b.Mul(b.Sub(h, c), u), c)
    kept, fresh = (c, h) if form == "flipped" else (h, c)
    return b.Add(b.Mul(u, kept), b.Mul(b.Sub(1.0, u), fresh))


@pytest.mark.parametrize("form", ["pytorch", "keras", "before", "flipped"])
def test_a_spelled_out_gru_becomes_a_cell(tmp_path, form):
    b = Builder()
    h = spelled_gru(b, b.input("x", [1, 3]), b.input("h", [1, 5]), form)
    model = check_streaming(b.save(tmp_path, y=b.MatMul(h, b.random(5, 2)), next=h), normal(9, 1, 3), {"h": "next"})
    assert ops_of(model) == ["recur", "product"]


@pytest.mark.parametrize("leak", [None, "c", "h"])
def test_a_spelled_out_lstm_becomes_a_cell_unless_its_state_is_read_elsewhere(tmp_path, leak):
    b = Builder()
    x, c, h = (b.input(name, [1, 4]) for name in "xch")
    gates = b.Add(b.Gemm(x, b.random(4, 16), b.random(16)), b.MatMul(h, b.random(4, 16)))
    i, g, f, o = b.Split(gates, axis=1, num_outputs=4, outputs=4)
    new_c = b.Add(b.Mul(c, b.Sigmoid(b.Add(f, 1.0))), b.Mul(b.Tanh(g), b.Sigmoid(i)))
    new_h = b.Mul(b.Tanh(new_c), b.Sigmoid(o))
    path = b.save(tmp_path, y=b.Add(new_h, {None: x, "c": new_c, "h": h}[leak]), h2=new_h, c2=new_c)
    pairs = {"c": "c2", "h": "h2"}
    assert ("recur" in ops_of(check_streaming(path, normal(9, 1, 4), pairs, rs.load(path, state=pairs)))) == (
        leak is None
    )


def test_caches_and_cells_in_one_loop(tmp_path):
    b = Builder()
    window = b.Concat(b.input("cache", [1, 3, 4]), b.Relu(b.input("x", [1, 3, 1])), axis=2)
    b.inputs.reverse()
    frame = b.Transpose(b.Conv(window, b.random(6, 3, 3), dilations=[2]), perm=[2, 1, 0])
    y, h = b.cell("GRU", frame, 1, 2, "", b.input("h", [1, 6, 2]))
    path = b.save(tmp_path, y=b.Softmax(y), h_next=h, cache_next=b.Slice(window, [1], [5], [2]))
    check_streaming(path, normal(120, 1, 3, 1), {"cache": "cache_next", "h": "h_next"})


def test_state_that_the_graph_does_not_prove_must_be_named(tmp_path):
    b = Builder()
    x, level = b.input("x", [4]), b.input("level", [4])
    mean = b.Add(b.Mul(level, 0.9), x)
    path = b.save(tmp_path, y=b.Sub(x, mean), mean=mean)
    assert "'level' could continue from 'mean' or 'y'" in refusal_without_advice(path)
    check_streaming(path, normal(9, 4), {"level": "mean"}, rs.load(path, state={"level": "mean"}))
    stream, out = rs.load(path, state={}).stream(), {"y": np.empty(4, "f"), "mean": np.empty(4, "f")}
    assert stream.step({"x": [1] * 4, "level": [2] * 4}, out)["mean"] is out["mean"]
    assert_allclose(out["mean"], 2.8)
    with pytest.raises(TypeError, match=r"dict with the keys \['x', 'level'\]"):
        stream.step(normal(4))


def sequence_model(kind, steps="T", batch="B"):
    """On (batch, time, 3), as PyTorch would export it."""
    b = Builder()
    x = b.Transpose(b.input("x", [batch, steps, 3]), perm=[0, 2, 1])
    if kind == "causal":
        x = b.Conv(b.Pad(x, [0, 0, 20, 0, 0, 0]), b.random(3, 3, 3), b.random(3), dilations=[10])
        x = b.Conv(b.Relu(x), b.random(3, 1, 2), group=3, pads=[1, 0])
    elif kind == "chomp":
        x = b.Add(x, b.Slice(b.Conv(x, b.random(3, 3, 3), pads=[4, 4], dilations=[2]), [0], [-4], [2]))
    elif kind == "gated":
        x = b.Conv(x, b.random(3, 3, 3), pads=[2, 2])
        x = b.Slice(b.Mul(b.Tanh(x), b.Sigmoid(x)), [0], [-2], [2])
    elif kind == "difference":
        x = b.Sub(x, b.Slice(b.Pad(x, [0, 0, 30, 0, 0, 0]), [0], [-30], [2]))
    elif kind == "same":
        x = b.Conv(x, b.random(3, 3, 5), pads=[2, 2])
    elif kind == "pooled":
        x = b.MaxPool(x, kernel_shape=[2], strides=[2])
    elif kind == "centred":
        x = b.Sub(x, b.ReduceMean(x, [2]))
    elif kind == "counted":
        x = b.Div(x, b.Cast(b.Shape(x, start=2), to=1))
    x, directions = b.Transpose(x, perm=[2, 0, 1]), 1 + kind.startswith("two_way")
    y, h, _ = b.cell("LSTM", x, 3, 4, directions=directions)
    y = b.Reshape(b.Transpose(y, perm=[2, 0, 1, 3]), [0, 0, -1] if steps == "T" else [batch, steps, -1])
    if kind.endswith("final"):
        y = b.Flatten(b.Transpose(h, perm=[1, 0, 2]))
    elif kind == "last":
        y = b.Gather(y, -1, axis=1)
    return b, b.LogSoftmax(b.MatMul(y, b.random(4 * directions, 2)))


@pytest.mark.parametrize("baked", [False, True])
@pytest.mark.parametrize("kind", ["plain", "causal", "chomp", "gated", "difference"])
def test_time_axis_makes_a_causal_export_stream(tmp_path, kind, baked):
    b, y = sequence_model(kind)
    x = normal(3, 70, 3)
    wanted = expected(b.save(tmp_path, y=y), x=x)["y"]
    b, y = sequence_model(kind, *((40, 1) if baked else ()))
    rs.load(b.save(tmp_path, y=y), time_axis=1).save(tmp_path / "saved")
    model = rs.load(tmp_path / "saved")
    assert (model.layout, model.inputs, model.outputs) == ("NTS", {"x": (1, 3)}, {"y": (1, 2)})
    assert_outputs(model.run(x).y, {"y": wanted})
    assert_outputs(model.run(x.swapaxes(0, 1), layout="TNS").y, {"y": wanted.swapaxes(0, 1)})
    stream = model.stream()
    assert_allclose([stream.step(frame)[0] for frame in x[1]], wanted[1], atol=2e-5)
    assert not model.run(x, max_ts_length=2).y[:, 2:].any()


LOOKING_AHEAD = {"same": "Conv 'n1'", "two_way": "LSTM 'n2'", "two_way_final": "LSTM 'n2'", "last": "last step"}
LOOKING_AHEAD |= {"final": "last step", "centred": "ReduceMean 'n1'", "counted": "whole sequence"}


@pytest.mark.parametrize(("kind", "reason"), LOOKING_AHEAD.items())
def test_a_model_that_looks_ahead_runs_at_any_length_and_refuses_to_stream(tmp_path, kind, reason):
    b, y = sequence_model(kind)
    path = b.save(tmp_path, y=y)
    model = pickle.loads(pickle.dumps(rs.load(path, time_axis=1)))
    for x in (normal(1, 2, 3), normal(3, 151, 3)):
        assert_outputs(model.run(x).y, expected(path, x=x))
    with pytest.raises(ValueError, match=f"cannot stream: .*{reason}"):
        model.stream()
    model.save(tmp_path / "saved")
    y = rs.load(tmp_path / "saved").run(x, max_ts_length=[9, 151, 3]).y
    assert_allclose(y[0, :9], expected(path, x=x[:1, :9])["y"][0], atol=2e-5)


def length_of(b, x):
    return b.Cast(b.Gather(b.Shape(x), 0), to=1)


def steps_of(b, x):
    return b.Unsqueeze(b.Range(0.0, length_of(b, x), 1.0), [1, 2])


THRESHOLDS = {
    "head": lambda b, x: b.Slice(x, [0], [64], [0]),
    "tail": lambda b, x: b.Slice(x, [-12], [2**62], [0]),
    "far_tail": lambda b, x: b.Slice(x, [-20000], [2**62], [0]),
    "counted_tail": lambda b, x: b.Slice(x, b.Sub(b.Shape(x, end=1), [20]), [2**62], [0]),
    "last_even": lambda b, x: b.Gather(b.Slice(x, [0], [2**62], [0], [2]), [-1]),
    "stride": lambda b, x: b.Slice(x, [0], [2**62], [0], [32]),
    "warm_up": lambda b, x: b.Mul(x, b.Cast(b.Greater(steps_of(b, x), 40.0), to=1)),
    "clamped": lambda b, x: b.Div(x, b.Max(length_of(b, x), 50.0)),
    "blocks": lambda b, x: b.Add(x, b.Cast(b.Div(b.Gather(b.Shape(x), 0), 50), to=1)),
    "table": lambda b, x: b.Mul(
        x, b.Slice((np.arange(99) < 40).astype("f")[:, None, None, None], [0], b.Shape(x, end=1), [0])
    ),
}


@pytest.mark.parametrize("kind", THRESHOLDS)
def test_a_threshold_on_the_length_is_seen_however_far_it_lies(tmp_path, kind):
    b = Builder()
    y = b.cell("GRU", b.input("x", ["T", "B", 3]), 3, 4)[0]
    path = b.save(tmp_path, y=THRESHOLDS[kind](b, y if kind == "table" else b.Squeeze(y, [1])))
    model = rs.load(path, time_axis=0)
    for x in (normal(5, 1, 3), normal(90, 2, 3)):
        assert_outputs(model.run(x).y, expected(path, x=x))
    assert (model.why_not_stream() is None) == (kind in ("stride", "warm_up", "table"))


MIXING = {
    "mean": lambda b, y: b.Sub(y, b.ReduceMean(y, [0])),
    "count": lambda b, y: b.Div(y, length_of(b, y)),
    "distant_floor": lambda b, y: b.Max(y, b.Sub(b.ReduceMax(y), 80.0)),
}


@pytest.mark.parametrize("mix", MIXING)
def test_rows_that_affect_each_other_need_a_fixed_batch(tmp_path, mix):
    b, y = sequence_model("plain")
    path = b.save(tmp_path, y=MIXING[mix](b, y))
    message, model = follow_advice(path, time_axis=1)
    assert "rows of a batch affect each other" in message
    for rows, fixed in ((1, model), (3, rs.load(path, time_axis=1, shapes={"x": (3, 5, 3)}))):
        assert_outputs(fixed.run(normal(rows, 20, 3)).y, expected(path, x=normal(rows, 20, 3)))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_a_batch_folded_into_time_is_a_reshape_away(tmp_path, time_axis):
    b = Builder()
    order = [time_axis, 1 - time_axis, 2]
    y = b.cell("GRU", b.Transpose(b.input("x", [["T", "B", 3][axis] for axis in order]), perm=order), 3, 4)[0]
    path, x = b.save(tmp_path, y=b.Reshape(b.Transpose(b.Squeeze(y, [1]), perm=order), [-1, 4])), normal(5, 6, 3)
    assert_outputs(rs.load(path, time_axis=time_axis).run(x).y.reshape(-1, 4), expected(path, x=x))


def test_an_input_without_time_is_not_taken_for_a_sequence(tmp_path):
    b = Builder()
    y = b.Add(b.input("x", ["B", "T", 4]), b.Unsqueeze(b.input("speaker", ["B", 4]), [1]))
    path, feeds = b.save(tmp_path, y=y), {"x": normal(3, 4, 4), "speaker": normal(3, 4)}
    model = rs.load(path, time_axis=1)
    assert (model.inputs, model.given) == ({"x": (1, 4)}, {"speaker": (1, 4)})
    assert_outputs(model.run(feeds).y, expected(path, **feeds))


@pytest.mark.parametrize("axis", [0, 2])
def test_a_wrong_time_axis_is_refused_with_the_right_one(tmp_path, axis):
    b, y = sequence_model("plain")
    assert "time_axis=1)" in follow_advice(b.save(tmp_path, y=y), time_axis=axis)[0]


def test_time_axis_with_state_ports_and_rows_inside_the_frame(tmp_path):
    b = Builder()
    y, h = b.cell("GRU", b.input("x", ["T", 5, 3]), 3, 4, "", b.input("h", [1, 5, 4]))
    path, x, h0 = b.save(tmp_path, y=y, h_next=h), normal(9, 5, 3), normal(1, 5, 4)
    wanted, (y, state) = expected(path, x=x, h=h0), rs.load(path, time_axis=0).run(x, {"h": h0})
    assert_outputs({"y": y, "h_next": state.h}, wanted)


def test_final_states_beside_a_sequence_do_not_stop_it_streaming(tmp_path):
    b = Builder()
    y, h, c = b.cell("LSTM", b.input("x", ["T", "B", 3]), 3, 4)
    path, x = b.save(tmp_path, y=y, h=h, c=c), normal(9, 2, 3)
    model, wanted = rs.load(path, time_axis=0), expected(path, x=x)
    assert_outputs(model.run(x).y, wanted)
    assert_allclose(model.stream().process(x[:, 1])["c"][-1], wanted["c"][:, 1:], atol=1e-5)


def test_a_cell_that_would_forget_is_refused(tmp_path):
    b, y = sequence_model("plain", 1, 1)
    path, x = b.save(tmp_path, y=y), normal(1, 6, 3)
    assert re.search("LSTM 'n2' sees one step at a time.*state={}.*time_axis=1", refusal_without_advice(path))
    assert_outputs(rs.load(path, state={}).stream().process(x[0])[-1], expected(path, x=x[:, -1:]))
    model = rs.load(path, time_axis=1)
    b, y = sequence_model("plain")
    assert_outputs(model.run(x).y, expected(b.save(tmp_path, y=y), x=x))
    assert "time_axis=1)" in follow_advice(path)[0]
    assert "time_axis=1)" in follow_advice(path, shapes={"x": (1, 1, 3)})[0]


def test_a_stateless_file_of_one_step_loads_as_it_is_when_told(tmp_path):
    b, y = sequence_model("plain", 1)
    b.nodes[4].input[1] = b.name([-1, 1, 4])
    path, x = b.save(tmp_path, y=y), normal(5, 1, 3)
    assert "state={}" in refusal_without_advice(path)
    assert_allclose(rs.load(path, state={}).run(x).y[:, 0], expected(path, x=x)["y"], atol=1e-5)


@pytest.mark.parametrize("crossing", ["convolution", "mean"])
def test_a_free_axis_is_a_batch_only_if_nothing_crosses_it(tmp_path, crossing):
    b = Builder()
    x = b.input("x", ["n", 3])
    if crossing == "mean":
        y = b.Sub(x, b.ReduceMean(x, [0]))
    else:
        y = b.Transpose(b.Squeeze(b.Conv(b.Unsqueeze(b.Transpose(x), [0]), b.random(2, 3, 3), pads=[2, 0]), [0]))
    path = b.save(tmp_path, y=y)
    message, model = follow_advice(path)
    assert message.endswith("time_axis=0)")
    assert_outputs(model.run(normal(20, 3)).y, expected(path, x=normal(20, 3)))


def test_only_proved_pairs_are_printed(tmp_path):
    b = Builder()
    microphone, state, far = b.input("microphone", [1, 1, 4]), b.input("state", [1, 1, 5]), b.input("far", [1, 1, 4])
    y, h = b.cell("GRU", b.Concat(microphone, far, axis=2), 8, 5, "", state)
    message, model = follow_advice(b.save(tmp_path, mask=b.MatMul(b.Squeeze(y, [1]), b.random(5, 4)), next=h))
    assert message.endswith("state={'state': 'next'})")
    assert list(model.inputs) == ["microphone", "far"]


def test_a_branch_needs_its_constant(tmp_path):
    b = Builder()
    branches = {
        name: helper.make_graph(
            [helper.make_node(op, ["x"], ["z"])], name, [], [helper.make_empty_tensor_value_info("z")]
        )
        for name, op in (("then_branch", "Relu"), ("else_branch", "Det"))
    }
    b.input("x", [2])
    path = b.save(tmp_path, y=b.If(b.Equal(b.input("mode", [1], np.int64), [3]), **branches))
    assert "compares 'mode' with 3" in refusal_without_advice(path)
    assert rs.load(path, constants={"mode": 3}).stream().step([-1, 2]).tolist() == [0, 2]
    with pytest.raises(ValueError, match="Det"):
        rs.load(path, constants={"mode": 0})


def test_one_error_lists_every_unsupported_operator(tmp_path):
    b = Builder()
    x = b.NonZero(b.Relu(b.Det(b.input("x", [1, 2, 4]))))
    x = b.Reshape(b.Custom(x, domain="ours"), b.Where(b.Equal(b.Shape(x), 0), 1, b.Shape(x)))
    b.Unique("x")
    with pytest.raises(
        ValueError, match=r"m\.onnx: .*: Det \(at Det 'n0'\); NonZero .*; ours.Custom .*; Conv with weights"
    ) as error:
        rs.load(b.save(tmp_path, y=x, z=b.Conv("x", "x")))
    assert not re.search("Unique|Where|Equal", str(error.value))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.Add(x, b.ConstantOfShape([10**6, 10**6, 2])), "the limit is"),
        (lambda b, x: b.Expand(x, [10**5, 10**5, 2]), "the limit is"),
        (lambda b, x: b.Add(x, b.Range(0.0, 1e12, 1.0)), "the limit is"),
        (lambda b, x: b.Pad(x, [0, 10**12]), "the limit is"),
        (lambda b, x: b.MatMul(x, b.random(3, 3)), "MatMul 'n0' is inconsistent"),
        (lambda b, x: b.Relu(x, slope=2), "Relu 'n0' is inconsistent"),
        (lambda b, x: b.Gather(x, 2), "Gather 'n0' is inconsistent"),
        (lambda b, x: b.Relu("nothing"), "nothing before it makes"),
        (lambda b, x: b.Add(x, b.RandomNormal(shape=[2])), "RandomNormal"),
    ],
)
def test_impossible_graphs_are_refused(tmp_path, build, message):
    b = Builder()
    with pytest.raises(ValueError, match=message):
        rs.load(b.save(tmp_path, y=build(b, b.input("x", [2]))))


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    b, folder = Builder(), tmp_path / "model"
    folder.mkdir()
    path = b.save(folder, y=b.MatMul(b.input("x", [30]), b.random(30, 30)))
    wanted, model = expected(path, x=normal(30)), onnx.load(path)
    onnx.save(model, path, save_as_external_data=True, location="w.data")
    assert_outputs(rs.load(path).stream().step(normal(30)), wanted)
    (folder / "w.data").rename(tmp_path / "w.data")
    with pytest.raises(ValueError, match="must lie beside it"):
        rs.load(path)
    (folder / "w.data").write_bytes(b"1234")
    with pytest.raises(ValueError, match="cut short"):
        rs.load(path)
    model.graph.initializer[0].external_data[0].value = "../w.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside its folder"):
        rs.load(path)
