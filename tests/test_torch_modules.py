"""PyTorch modules through their own forward, and through both of PyTorch's exporters."""

import copy
import inspect
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnnstream as rs

torch = pytest.importorskip("torch")
from torch_modules import CASES  # noqa: E402

pytestmark = pytest.mark.once
nn, F = torch.nn, torch.nn.functional


def made(kind):
    torch.manual_seed(0)
    module = kind()
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.running_mean.normal_(), part.running_var.uniform_(0.5, 2)
    return module


def in_float64(module, arguments):
    module = copy.deepcopy(module).double().eval()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            results = module(*(x.double() if x.is_floating_point() else x for x in arguments))
    finally:
        torch.set_default_dtype(torch.float32)
    return [y.numpy() for y in (results if isinstance(results, tuple) else [results])]


def check(model, module, batch, steps):
    """Each output and each next state is PyTorch's."""
    arguments, pairs = module.example(batch, steps), module.options.get("state", {})
    arrays = dict(zip(inspect.signature(module.forward).parameters, (x.numpy() for x in arguments), strict=True))
    wanted = in_float64(module, arguments)
    # A state has its rows first, and then the source's shape for one row.
    axes = {name: (*model.initial_state[name].shape, 1).index(1) for name in pairs}
    state = {name: np.stack(np.split(arrays.pop(name), batch, axis)) for name, axis in axes.items()}
    if "time_axis" in module.options:
        y, final = model.run(arrays, state or None)
    else:
        stream = model.stream(batch, state=state)
        y, final = stream.step(arrays), stream.state
        y = {name: np.concatenate(rows) for name, rows in (y if isinstance(y, dict) else {"0": y}).items()}
    outputs = [expected for position, expected in enumerate(wanted) if position not in pairs.values()]
    for actual, expected in zip(y.values() if isinstance(y, dict) else [y], outputs, strict=True):
        assert actual.shape == expected.shape
        assert_allclose(actual, expected, atol=2e-5, rtol=2e-5)
    for name, position in pairs.items():
        assert_allclose(np.concatenate(final[name], axes[name]), wanted[position], atol=2e-5)


def check_all(model, module):
    for batch, steps in (3, 9), (1, 4), (5, 22):
        check(model, module, batch, steps)
    assert (type(model).__name__ == "PerLengthModel") == (module.runs == "fallback")
    assert model.why_not_stream() is None or module.runs != "stream"


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_module_loads_through_its_forward(kind, rows):
    module = made(kind)
    check_all(rs.from_torch(module, module.example(rows, 8), **module.options), module)
    assert module.training


# torch.export cannot capture a packed sequence.
@pytest.mark.parametrize(
    ("kind", "dynamo"), [(k, d) for k in CASES for d in (False, True) if not (d and "Packed" in k.__name__)]
)
def test_a_module_loads_through_an_exporter(kind, dynamo, tmp_path):
    module, path = made(kind).eval(), tmp_path / "m.onnx"
    names, example = list(inspect.signature(module.forward).parameters), module.example(7, 16)
    outputs = [f"y{position}" for position in range(len(in_float64(module, example)))]
    sizes = {7: "batch"} if dynamo in module.frozen else {7: "batch", 16: "time"}
    free = [{axis: sizes[n] for axis, n in enumerate(x.shape) if n in sizes} for x in example]
    axes = {"dynamic_shapes": free} if dynamo else {"dynamic_axes": dict(zip(names, free, strict=True))}
    # Otherwise only a process's first export of each cell keeps the length free.
    for cell in torch.ops.aten.lstm.input, torch.ops.aten.gru.input:
        cell._dispatch_cache.clear()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, example, path, input_names=names, output_names=outputs, dynamo=dynamo, verbose=False, **axes
        )
    options = module.options | {"state": {name: outputs[k] for name, k in module.options.get("state", {}).items()}}
    model = rs.load(path, **options)
    check(model, module, 3, 16) if dynamo in module.frozen else check_all(model, module)
