"""Random programs over time equal ONNX Runtime, and their streams equal their `run`."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_tools import session
from programs import Program
from test_gradients import check_gradients
from zoo import assert_same_bits

import rnnstream as rs
from rnnstream.models.per_length import PerLengthModel

PROGRAMS = 20_000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 150


def by_name(y):
    return y if isinstance(y, dict) else {"y": y}


def reference(runtime, x):
    """None where the sequence is too short for the program."""
    try:
        *ys, shortest = runtime.run(None, {"x": x})
    except Exception:
        return None
    return ys if shortest.min() > 0 else None


def check_ragged(model, runtime, rng, x):
    lengths = rng.integers(x.shape[2] // 2, x.shape[2] + 1, len(x))
    rows = [reference(runtime, row[None, :, :length]) for row, length in zip(x, lengths, strict=True)]
    if None not in rows:
        x = np.where(np.arange(x.shape[2]) < lengths[:, None, None], x, np.nan)
        for index, y in enumerate(by_name(model.run(x, max_ts_length=lengths).y).values()):
            for row, wanted in zip(y, (ys[index][0] for ys in rows), strict=True):
                assert_allclose(row[:, : wanted.shape[1]], wanted, atol=1e-4, rtol=1e-4)
                assert not row[:, wanted.shape[1] :].any()


def check_stream(model, rng, x):
    stream, frames = model.stream(len(x), delayed=True), x.transpose(2, 0, 1)
    cuts = np.sort(rng.integers(0, len(frames) // model.hop + 1, 4)) * model.hop
    parts = [by_name(stream.process(chunk)) for chunk in np.split(frames, cuts)] + [by_name(stream.flush())]
    for index, (name, wanted) in enumerate(by_name(model.run(x).y).items()):
        y = np.concatenate([part[name] for part in parts])[:, :, 0]
        if model._graph.outputs[index].length:
            delay = model._program.timing.delays[name]
            assert not y[:delay].any()
            assert_same_bits(y[delay:].transpose(1, 2, 0), wanted)


def check_program(seed, folder):
    program, rng = Program(seed), np.random.default_rng(seed)
    b, path = program.b, folder / "m.onnx"
    lengths = b.Cast(b.Concat(*map(program.length, program.values), *program.must_be_positive, axis=0), to=1)
    runtime = session(b.save(folder, **program.outputs, lengths=lengths))
    try:
        model = rs.load(b.save(folder, **program.outputs), time_axis=2)
    except ValueError:
        assert not reference(runtime, np.zeros((1, program.channels, 1024), np.float32))
        return None
    if isinstance(model, PerLengthModel):
        assert "inconsistent" not in model.why_not_stream()
    for steps in (1, 2, 3, *rng.integers(4, 60, 3), rng.integers(60, 1001)):
        x = rng.standard_normal((rng.choice([1, 2, 5]), program.channels, steps), np.float32)
        if wanted := reference(runtime, x):
            for y, expected in zip(by_name(model.run(x).y).values(), wanted, strict=True):
                assert y.shape == expected.shape
                assert_allclose(y, expected, atol=1e-4, rtol=1e-4)
            check_ragged(model, runtime, rng, x)
    if not isinstance(model, PerLengthModel):
        model.save(path.with_suffix(".safetensors"))
        model = rs.load(path.with_suffix(".safetensors"))
    x = rng.standard_normal((2, program.channels, 300 // model.hop * model.hop + model.hop), np.float32)
    if model.latency is not None and reference(runtime, x):
        check_stream(model, rng, x)
    if reference(runtime, x[..., :201]) and reference(runtime, x[..., :150]):
        check_gradients(model, x[..., :201], max_ts_length=[201, 150])
    return model


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_program_over_time_equals_onnx_runtime(seed, tmp_path):
    check_program(seed, tmp_path)
