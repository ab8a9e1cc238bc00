import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx_tools import Builder, assert_outputs, check_frame, expected
from zoo import normal

import rnnstream as rs

reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def windows(draw):
    space = draw(st.integers(1, 2))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(space)]

    return each(8, 12), each(1, 4), {"strides": each(1, 3), "dilations": each(1, 2), "pads": each(0, 2) + each(0, 2)}


@reusing_tmp_path
@given(
    windows(),
    st.sampled_from(["Conv", "ConvTranspose"]),
    st.sampled_from([(1, 3, 5), (2, 2, 3), (5, 1, 1), (3, 1, 2), (2, 3, 17)]),
)
def test_convolutions(tmp_path, window, op, channels):
    (size, kernel, attributes), (groups, inputs, outputs), b = window, channels, Builder()
    shape = (groups * outputs, inputs) if op == "Conv" else (groups * inputs, outputs)
    if op == "ConvTranspose":
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    x = normal(2, groups * inputs, *size)
    y = getattr(b, op)(
        b.input("x", x.shape), b.random(*shape, *kernel), b.random(groups * outputs), group=groups, **attributes
    )
    y = b.BatchNormalization(y, *(b.random(groups * outputs) + 1.5 for _ in range(4)))
    check_frame(b.save(tmp_path, y=b.PRelu(y, [np.float32(0.3)])), x=x)


@reusing_tmp_path
@given(windows(), st.sampled_from(["MaxPool", "AveragePool"]), st.integers(0, 1), st.integers(0, 1))
def test_pools(tmp_path, window, op, ceil_mode, count_pads):
    (size, kernel, attributes), b = window, Builder(19)
    attributes["pads"] = [min(pad, taps - 1) for pad, taps in zip(attributes["pads"], kernel * 2, strict=True)]
    attributes |= {"count_include_pad": count_pads} if op == "AveragePool" else {}
    x = normal(1, 3, *size)
    check_frame(
        b.save(
            tmp_path, y=getattr(b, op)(b.input("x", x.shape), kernel_shape=kernel, ceil_mode=ceil_mode, **attributes)
        ),
        x=x,
    )


def random_node(b, x, shape, draw):
    """Add a node that keeps the rank, and return its output and shape."""
    axis, shape = draw(st.integers(0, len(shape) - 1)), list(shape)
    kind = draw(
        st.sampled_from(
            [
                "transpose",
                "slice",
                "pad",
                "concat",
                "reshape",
                "matmul",
                "constant",
                "reduce",
                "softmax",
                "unary",
                "attend",
                "norm",
            ]
        )
    )
    if kind == "transpose":
        order = draw(st.permutations(range(len(shape))))
        return b.Transpose(x, perm=order), [shape[k] for k in order]
    if kind == "slice":
        start, step = draw(st.integers(0, shape[axis] - 1)), draw(st.sampled_from([1, 2, -1]))
        shape[axis] = len(range(shape[axis])[start::step])
        return b.Slice(x, [start], [99 * step], [axis], [step]), shape
    if kind == "pad":
        shape[axis] += 3
        return b.Pad(x, [1, 2], draw(st.sampled_from([0.0, 0.5])), [axis]), shape
    if kind == "concat":
        shape[axis] *= 2
        return b.Concat(x, b.Tanh(x), axis=axis), shape
    if kind == "reshape":
        return b.Reshape(x, shape[::-1]), shape[::-1]
    if kind == "matmul":
        width = draw(st.integers(1, 20))
        return b.MatMul(x, b.random(width, shape[-1]).T), [*shape[:-1], width]
    if kind == "attend":
        return b.MatMul(b.Softmax(b.Einsum(x, x, equation="bik,bjk->bij")), x), shape
    if kind == "constant":
        operands = [x, b.random(*(draw(st.sampled_from([1, size])) for size in shape))][
            :: draw(st.sampled_from([1, -1]))
        ]
        return getattr(b, draw(st.sampled_from(["Add", "Sub", "Mul", "Min", "Max"])))(*operands), shape
    if kind == "reduce":
        return b.Sub(x, getattr(b, draw(st.sampled_from(["ReduceMean", "ReduceMax", "ReduceL2"])))(x, [axis])), shape
    if kind == "norm":
        return b.LayerNormalization(x, b.random(*shape[axis:]), axis=axis, epsilon=0.1), shape
    return b.Softmax(x, axis=axis) if kind == "softmax" else getattr(
        b, draw(st.sampled_from(["Relu", "Neg", "Elu", "Sigmoid"]))
    )(x), shape


@reusing_tmp_path
@given(st.lists(st.integers(1, 9), min_size=3, max_size=3), st.integers(1, 8), st.data())
def test_random_graphs(tmp_path, shape, length, data):
    b, x = Builder(), normal(*shape)
    values = [b.input("x", shape)]
    for _ in range(length):
        value, shape = random_node(b, values[-1], shape, data.draw)
        values.append(value)
    check_frame(b.save(tmp_path, y=values[-1], middle=data.draw(st.sampled_from(values))), x=x)


@pytest.mark.parametrize("opset", [9, 11, 12])
def test_older_opsets(tmp_path, opset):
    b, x = Builder(opset), normal(2, 3, 4)
    y = b.Softmax(b.Unsqueeze(b.input("x", x.shape), axes=[0, 3]), axis=2)
    y = b.Split(b.Squeeze(y, axes=[0, 3]), axis=2, split=[1, 3], outputs=2)[1]
    if opset == 9:
        y = b.Clip(b.Pad(b.Slice(y, starts=[1], ends=[9], axes=[1]), pads=[0, 1, 0, 0, 0, -1], value=0.5), max=0.2)
    check_frame(b.save(tmp_path, y=b.ReduceSum(y, axes=[0], keepdims=0)), x=x)


CELL_ATTRIBUTES = [
    ("LSTM", {}),
    ("LSTM", {"clip": 0.4, "input_forget": 1}),
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Relu", "ScaledTanh"],
            "activation_alpha": [0.3, 1.5],
            "activation_beta": [0.4, 0.7],
        },
    ),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
    ("GRU", {"activations": ["HardSigmoid", "LeakyRelu"]}),
    ("RNN", {}),
    ("RNN", {"activations": ["Softsign"], "clip": 0.3}),
]


@pytest.mark.parametrize("lengths", [None, "constant", "input"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attributes"), CELL_ATTRIBUTES)
def test_recurrent_nodes_match_onnx_runtime(tmp_path, op, attributes, direction, lengths):
    b, count, sizes = Builder(), 1 + (direction == "bidirectional"), np.array([2, 5, 0], np.int32)
    attributes = {name: value * count if isinstance(value, list) else value for name, value in attributes.items()}
    feeds = {"x": normal(5, 3, 4), "h": normal(count, 3, 6) / 2} | ({"lengths": sizes} if lengths == "input" else {})
    for name, array in feeds.items():
        b.input(name, array.shape, array.dtype)
    rest = [{None: "", "constant": sizes, "input": "lengths"}[lengths], "h"]
    rest += [b.random(count, 3, 6), 3 * b.random(count, 18)] * (op == "LSTM")
    outputs = b.cell(op, "x", 4, 6, *rest, directions=count, direction=direction, **attributes)
    check_frame(b.save(tmp_path, **dict(zip(("y", "y_h", "y_c"), outputs, strict=False))), **feeds)


@pytest.mark.parametrize("steps", [3, 5])
def test_layout_1_equals_layout_0_transposed(tmp_path, steps):
    x, h, results = normal(steps, 3, 4), normal(2, 3, 6), []
    for layout in (0, 1):
        b, feeds = Builder(), {"x": x.swapaxes(0, layout), "h": h.swapaxes(0, layout)}
        y, y_h, _ = b.cell(
            "LSTM",
            b.input("x", feeds["x"].shape),
            4,
            6,
            "",
            b.input("h", feeds["h"].shape),
            directions=2,
            layout=layout,
        )
        results.append(rs.load(b.save(tmp_path, y=y, y_h=y_h), state={}).stream().step(feeds))
    assert_outputs(results[1], {"y": results[0]["y"].transpose(2, 0, 1, 3), "y_h": results[0]["y_h"].swapaxes(0, 1)})


def test_indices_and_lengths_out_of_range_are_errors_at_run_time(tmp_path):
    b = Builder()
    x = b.Gather(b.random(4, 1, 7), b.Add(b.input("tokens", [3], np.int64), 1), axis=2)
    y = b.cell("GRU", b.Transpose(x, perm=[2, 1, 0]), 4, 2, b.input("lengths", [1], np.int32))[0]
    feeds = {"tokens": np.array([5, -8, 0]), "lengths": np.array([2], np.int32)}
    path = b.save(tmp_path, y=y)
    stream = rs.load(path).stream()
    assert_outputs(stream.step(feeds), expected(path, **feeds))
    for wrong in ({"tokens": [6, 0, 0]}, {"lengths": [4]}, {"lengths": [-1]}):
        with pytest.raises(IndexError, match="-7 to 6 for Gather 'n1'" if "tokens" in wrong else "0 to 3 for GRU"):
            stream.step(feeds | wrong)
