"""Loops, branches and quantised files, against ONNX Runtime."""

import warnings

import numpy as np
import pytest
from onnx_tools import Builder, assert_outputs, expected, helper, onnx, ops_of
from zoo import normal

import rnnstream as rs

pytestmark = pytest.mark.once


def body_of(builder, *outputs):
    declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(builder.nodes, "body", builder.inputs, declared, builder.constants)


def inner(outer):
    """A builder whose names differ from those around it."""
    builder = Builder()
    builder.name = outer.name
    builder.nodes += [
        helper.make_node("Constant", [], [f"spare{k}"], value_int=0) for k in range(20 + len(outer.nodes))
    ]
    return builder


def check_sequences(path, **options):
    model = rs.load(path, time_axis=0, **options)
    for shape in (1, 1, 3), (11, 4, 3):
        x = normal(*shape).astype("f")
        assert_outputs(model.run(x).y, expected(path, x=x))
    return model


def cell_step(b, x, h):
    """A GRU, spelled out."""
    (xz, xr, xn), (hz, hr, hn) = (
        b.Split(b.MatMul(v, b.random(3, 9)), axis=-1, num_outputs=3, outputs=3) for v in (x, h)
    )
    z, r = b.Sigmoid(b.Add(xz, hz)), b.Sigmoid(b.Add(xr, hr))
    return b.Add(b.Mul(z, h), b.Mul(b.Sub(1.0, z), b.Tanh(b.Add(xn, b.Mul(r, hn)))))


def leaky_step(b, x, h):
    return b.Max(b.Mul(h, 0.9), b.Sin(b.Add(x, h)))


def start(b, x):
    return b.ConstantOfShape(b.Shape(x, start=1))


@pytest.mark.parametrize("step", [cell_step, leaky_step])
@pytest.mark.parametrize("way", [0, 1])
def test_a_scan_is_a_recurrence(step, way, tmp_path):
    b = Builder()
    x, body = b.input("x", ["T", "B", 3]), inner(b)
    h = body.input("h", None)
    h = step(body, body.input("frame", None), h)
    graph = body_of(body, h, body.Neg(h))
    last, y = b.Scan(
        start(b, x),
        x,
        body=graph,
        num_scan_inputs=1,
        scan_input_directions=[way],
        scan_output_directions=[way],
        outputs=2,
    )
    model = check_sequences(b.save(tmp_path, y=y, last=last))
    assert ("recur" in ops_of(model)) == (step is cell_step)
    assert type(model).__name__ == "GraphModel"


@pytest.mark.parametrize("step", [cell_step, leaky_step])
def test_a_loop_over_the_steps_streams(step, tmp_path):
    b = Builder()
    x, body = b.input("x", ["T", "B", 3]), inner(b)
    i, go = body.input("i", [], np.int64), body.input("go", [], bool)
    h = step(body, body.Gather(x, i), body.input("h", None))
    graph = body_of(body, body.Identity(go), h, body.Mul(h, body.Cast(i, to=1)))
    path = b.save(tmp_path, y=b.Loop(b.Gather(b.Shape(x), 0), True, start(b, x), body=graph, outputs=2)[1])
    model, x = check_sequences(path), normal(6, 1, 3).astype("f")
    stream = model.stream(1)
    assert_outputs(np.stack([stream.step(frame) for frame in x]).reshape(x.shape), expected(path, x=x))
    assert ("recur" in ops_of(model)) == (step is cell_step)


def test_a_scripted_loop_that_appends_to_a_list(tmp_path):
    torch = pytest.importorskip("torch")

    class Looping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.Linear(6, 3)

        def forward(self, x):
            h, ys = torch.zeros(x.size(1), 3), []
            for t in range(x.size(0)):
                h = torch.tanh(self.cell(torch.cat([x[t], h], 1)))
                ys.append(h)
            return torch.stack(ys)

    with warnings.catch_warnings(action="ignore"):
        module, names = torch.jit._script.script(Looping()), {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
        torch.onnx.export(module, (torch.zeros(4, 2, 3),), tmp_path / "m.onnx", dynamo=False, **names)
    assert check_sequences(tmp_path / "m.onnx").why_not_stream() is None


def test_a_branch_on_the_data(tmp_path):
    b = Builder()
    x, branches = b.input("x", [1, 3]), {}
    for name, op in ("then_branch", "Log"), ("else_branch", "Neg"):
        body = inner(b)
        branches[name] = body_of(body, getattr(body, op)(x))
    path = b.save(tmp_path, y=b.If(b.Greater(b.ReduceMin(x, keepdims=0), 0.0), **branches))
    for x in np.float32([[[1, 2, 3]], [[1, -2, 3]]]):
        assert_outputs(rs.load(path).stream().step(x), expected(path, x=x))


def test_a_loop_that_the_data_ends_is_refused(tmp_path):
    b = Builder()
    x, body = b.input("x", [1]), inner(b)
    body.input("i", [], np.int64), body.input("go", [], bool)
    h = body.Mul(body.input("h", [1]), 0.5)
    path = b.save(tmp_path, y=b.Loop(9, True, x, body=body_of(body, body.Greater(h, 1.0), h)))
    with pytest.raises(ValueError, match="condition that depends on the data"):
        rs.load(path)


def float_network(folder):
    b = Builder(17)
    x = b.Transpose(b.input("x", ["T", "B", 3]), perm=[1, 2, 0])
    x = b.Transpose(b.Relu(b.Conv(x, b.random(8, 3, 2), b.random(8), pads=[1, 0])), perm=[2, 0, 1])
    y = b.Squeeze(b.cell("LSTM", x, 8, 16)[0], [1])
    return b.save(folder, y=b.Add(b.MatMul(y, b.random(16, 5)), b.random(5)))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_file_is_closer_to_its_source_than_in_onnx_runtime(per_channel, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    path, small, x = float_network(tmp_path), tmp_path / "small.onnx", normal(50, 8, 3).astype("f")
    quantize_dynamic(path, small, per_channel=per_channel, weight_type=QuantType.QUInt8)
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load(small).graph.node}
    model, exact = rs.load(small, time_axis=0), expected(path, x=x)["y"]
    errors = [np.std(y - exact) for y in (model.run(x).y, expected(small, x=x)["y"])]
    assert 0 < errors[0] < errors[1] < 0.01
    assert model.why_not_stream() is None


def test_a_statically_quantised_file_rounds_as_it_says(tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([{"x": normal(50, 8, 3).astype("f")}])

        def get_next(self):
            return next(self.batches, None)

    small, x = tmp_path / "small.onnx", normal(20, 2, 3, seed=1).astype("f")
    quantize_static(float_network(tmp_path), small, Reader())
    errors = abs(rs.load(small, time_axis=0).run(x).y - expected(small, x=x)["y"])
    # A number on the edge between two levels may go either way.
    assert np.median(errors) < 1e-6
    assert errors.max() < 0.02
