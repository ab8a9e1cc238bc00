"""Each of the onnx package's node cases gives its expected outputs, or is refused."""

import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_tools import expected, helper, onnx

import rnnstream as rs
from rnnstream.formats.onnx.operators import OPERATORS

pytestmark = [pytest.mark.once, pytest.mark.xdist_group("node cases")]
# This case counts the overhang of ceil_mode as padding. ONNX Runtime and PyTorch do not, and nor do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@cache
def cases_by_operator():
    """Those of several nodes, which spell an operator out, are under None."""
    from onnx.backend.test.case.node import collect_testcases

    cases = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            nodes = case.model.graph.node
            cases[nodes[0].op_type if len(nodes) == 1 and nodes[0].op_type in OPERATORS else None].append(case)
    return cases


def outputs_of(path, values, variable):
    """With these inputs left variable, or None if that is refused."""
    frames = {name: values[name] for name in variable}
    try:
        model = rs.load(path, state={}, constants={k: v for k, v in values.items() if k not in frames})
        y = model.stream().step({name: frames.get(name, 0) for name in model.inputs})
    except ValueError, TypeError:
        return None
    return list(y.values()) if isinstance(y, dict) else [y]


def passes(case, folder):
    """With all inputs variable, with the first, or with none. Any way that loads must be right."""
    inputs, outputs = (list(map(as_array, side)) for side in case.data_sets[0])
    model, path = onnx.ModelProto(), folder / "case.onnx"
    model.CopyFrom(case.model)
    model.ir_version, graph = min(model.ir_version, 10), model.graph
    values = dict(zip([value.name for value in graph.input], inputs, strict=True))
    onnx.save(model, path)
    if case.name == DISPUTED:
        outputs = list(expected(path, **values).values())
    results = [outputs_of(path, values, variable) for variable in (list(values), list(values)[:1])]
    graph.input.append(helper.make_tensor_value_info("spare", onnx.TensorProto.FLOAT, []))
    graph.output.append(graph.input[-1])
    onnx.save(model, path)
    results.append((outputs_of(path, values | {"spare": 0}, ["spare"]) or [None])[:-1] or None)
    for ys in filter(None, results):
        for actual, wanted in zip(ys, map(np.asarray, outputs), strict=True):
            assert actual.shape == wanted.shape, case.name
            # The short floats are computed in float32.
            rtol = 2e-2 if wanted.dtype.name in ("float16", "bfloat16") else case.rtol
            assert_allclose(actual, wanted.astype(float), rtol=rtol, atol=rtol / 500, err_msg=case.name)
    return any(results[:2])


@pytest.mark.parametrize("op", [*sorted(OPERATORS), None])
def test_no_node_case_is_wrong(op, tmp_path):
    verdicts = [passes(case, tmp_path) for case in cases_by_operator()[op]]
    # These have only constant inputs, only cases in opsets older than ours, or ports that are no plain tensors.
    exempt = (
        "Constant",
        "Range",
        "Not",
        "Sequence",
        "SplitToSequence",
        "ConcatFromSequence",
        "DynamicQuantize",
        "com.",
    )
    assert any(verdicts) or op.startswith(exempt)
