"""Builds small ONNX files, and runs them in ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnnstream as rs

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")
helper = onnx.helper
ort.set_default_logger_severity(4)


class Builder:
    """`builder.Conv(x, weights, pads=[1, 1])` adds a node and returns its output's name. Arrays become constants."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.rng, self.nodes, self.inputs, self.constants = opset, np.random.default_rng(seed), [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def random(self, *shape):
        return (self.rng.uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:]) if len(shape) != 3 else shape[2])).astype(
            "f"
        )

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op.lower()}{len(self.nodes)}_{k}" for k in range(outputs)]
            self.nodes.append(
                helper.make_node(op, list(map(self.name, inputs)), names, f"n{len(self.nodes)}", **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def cell(self, op, x, inputs, units, *rest, directions=1, **attributes):
        gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * units
        weights = [
            self.random(directions, gates, inputs),
            self.random(directions, gates, units),
            3 * self.random(directions, 2 * gates),
        ]
        attributes = {"direction": "bidirectional", **attributes} if directions == 2 else attributes
        return getattr(self, op)(x, *weights, *rest, hidden_size=units, outputs=2 + (op == "LSTM"), **attributes)

    def save(self, folder, **outputs):
        nodes = self.nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(nodes, "test", self.inputs, declared, self.constants)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9),
            folder / "m.onnx",
        )
        return folder / "m.onnx"


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options)


def expected(path, **feeds):
    runtime = session(path)
    return dict(zip([output.name for output in runtime.get_outputs()], runtime.run(None, feeds), strict=True))


def assert_outputs(actual, wanted, atol=2e-5):
    actual = actual if isinstance(actual, dict) else {next(iter(wanted)): actual}
    for name, array in actual.items():
        assert array.shape == wanted[name].shape
        assert_allclose(array, wanted[name], atol=atol, rtol=atol, err_msg=name)


def check_frame(path, **feeds):
    """One frame gives ONNX Runtime's outputs, alone and in a batch of chunks, also after saving."""
    model, wanted = rs.load(path, state={}), expected(path, **feeds)
    assert_outputs(model.stream().step(feeds), wanted)
    model.save(path.with_suffix(".safetensors"))
    many = {
        name: np.stack([[array] * 2, [array[..., ::-1] if array.ndim else array, array]] * 2)
        for name, array in feeds.items()
    }
    y = rs.load(path.with_suffix(".safetensors")).stream(2).process(many)
    assert_outputs({name: array[3, 1] for name, array in y.items()} if isinstance(y, dict) else y[3, 1], wanted)
    return model


def check_streaming(path, frames, pairs, model=None, atol=2e-5):
    """Stepping and chunks both equal ONNX Runtime with the state fed back, and so does the final state."""
    model, runtime = model or rs.load(path), session(path)
    state, names, wanted = dict(model.initial_state), [output.name for output in runtime.get_outputs()], []
    assert list(state) == list(pairs)
    for frame in frames:
        results = dict(zip(names, runtime.run(None, {next(iter(model.inputs)): frame, **state}), strict=True))
        state = {source: results[target] for source, target in pairs.items()}
        wanted.append(results[next(iter(model.outputs))])
    stepped, chunked = model.stream(), model.stream(3)
    assert_allclose([stepped.step(frame) for frame in frames], wanted, atol=atol, rtol=atol)
    rows = np.stack([frames, 0 * frames, frames], axis=1)
    ys = np.concatenate([chunked.process(part, [len(part), 0, len(part)]) for part in np.split(rows, [1, 4])])
    assert_allclose(ys[:, 2], wanted, atol=atol, rtol=atol)
    for name, array in state.items():
        assert_allclose([stepped.state[name], chunked.state[name][0]], [array] * 2, atol=10 * atol, rtol=10 * atol)
    return model


def ops_of(model):
    return [node.op for node in model._graph.nodes]
