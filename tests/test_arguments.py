"""Input that NumPy alone would misread or refuse."""

import array
import ctypes
import mmap
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from zoo import normal

import rnnstream as rs
from rnnstream import ops

pytestmark = pytest.mark.once
MODEL = rs.GRU.random(1, 2)


def in_pool(x):
    pool = MODEL.pool()
    return pool.process_chunks([pool.open()], [x])[0]


ENTRIES = {
    "run": lambda x: MODEL.run(x).y,
    "process": lambda x: MODEL.stream().process(x),
    "vjp": lambda x: MODEL.vjp(x)[0].y,
    "chunks": in_pool,
    "framer": lambda x: rs.Framer(2).push(x),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_masked_array_is_refused_if_it_hides_anything(entry):
    x = np.ma.masked_equal(np.array([1, -9999, 2, 3], "f"), -9999)
    for hiding in (x, [x[k : k + 1] for k in range(4)]):
        with pytest.raises(ValueError, match="masked array"):
            ENTRIES[entry](hiding)
    assert_array_equal(ENTRIES[entry](x[2:]), ENTRIES[entry]([2, 3]))


def test_a_masked_array_is_refused_as_a_frame_or_a_state():
    hidden = np.ma.masked_all((1, 2), "f")
    for call in (
        lambda: MODEL.stream().step(hidden[0, :1]),
        lambda: MODEL.stream(state={"y": hidden[0]}),
        lambda: ops.sru_cell(np.ones((1, 2), "f"), hidden, ops.SRUWeights(np.ones((2, 6)), None)),
    ):
        with pytest.raises(ValueError, match="masked array"):
            call()


@pytest.mark.parametrize("entry", ENTRIES)
def test_raw_bytes_are_not_taken_for_samples(entry):
    pcm = np.array([1, -2, 3, 4], np.int16).tobytes()
    for raw in (pcm, bytearray(pcm), memoryview(pcm), [bytearray(1)], mmap.mmap(-1, 8), (ctypes.c_ubyte * 8)()):
        with pytest.raises(TypeError, match="frombuffer"):
            ENTRIES[entry](raw)
    for typed in (memoryview(pcm).cast("h"), array.array("h", pcm), array.array("b", [1, -2, 3, 4])):
        assert_array_equal(ENTRIES[entry](typed), ENTRIES[entry]([1, -2, 3, 4]))


@pytest.mark.parametrize("entry", ENTRIES)
def test_short_floats_are_converted(entry):
    torch, ml_dtypes, x = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes"), [0.5, -2, 1.25, 3]
    for short in (
        *(torch.tensor(x).to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn)),
        np.array(x, ml_dtypes.bfloat16),
    ):
        assert_array_equal(ENTRIES[entry](short), ENTRIES[entry](x))


def test_pandas_columns_are_converted():
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    types = ["bool", "boolean", "Int64", "Float32", "double[pyarrow]", "bool[pyarrow]", "float64"]
    table = pd.DataFrame({name: pd.Series([1, 0, 1]).astype(name) for name in types})
    table["decimal"] = [Decimal(1), Decimal(0), Decimal(1)]
    model, x = rs.GRU.random(8, 2), np.repeat([[1], [0], [1]], 8, axis=1)
    assert_array_equal(model.run(table).y, model.run(x).y)
    for name in ("boolean", "bool[pyarrow]"):
        assert_array_equal(model.run(x, mask=table[name]).y, model.run(x, mask=[True, False, True]).y)
    table.loc[1, "Int64"] = pd.NA
    with pytest.raises(TypeError, match=r"<NA> at index \(1, 2\)"):
        model.run(table)
    with pytest.raises(TypeError, match=r"'1' at index \(0, 2\)"):
        model.run(table.assign(Int64="1"))


@pytest.mark.parametrize("given", ["float32", "float64"])
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("value", [0.1, -9999.9, np.nan, np.inf, 0])
def test_masking_finds_its_value_in_any_precision(value, precision, given):
    cell, x = rs.GRU.random(2, 3, dtype=precision), normal(5, 2).astype(given)
    x[[1, 3]] = value
    y = rs.Sequential(rs.Masking(value), cell).run(x).y
    assert_allclose(y, cell.run(x[::2]).y[[0, 0, 1, 1, 2]], atol=1e-6)


@pytest.mark.parametrize("name", ["x.onnx", "x.H5", "x.json", "x.pt", "x.tflite", "x.npz"])
def test_a_model_is_not_saved_under_another_formats_name(tmp_path, name):
    with pytest.raises(ValueError, match="names another format"):
        MODEL.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
