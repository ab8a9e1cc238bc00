import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_files import FIXTURES
from test_real_time import run_script
from zoo import assert_same_bits, build, normal

import rnnstream as rs

OK, BAD_INDEX, BAD_ARGUMENT = 0, 2, 3

# PyDLL holds the GIL throughout, so the C thread would hang if it needed it.
FROM_A_C_THREAD = """
import ctypes, numpy as np, rnnstream as rs
count = ctypes.PyDLL({library!r}).allocations_while_stepping
count.argtypes, count.restype = [ctypes.c_void_p] * 3 + [ctypes.c_size_t], ctypes.c_long
for model in (rs.load({saved!r}), rs.LSTM.random(64, 100, dtype="int16")):
    x = np.random.default_rng(0).standard_normal((10_000, 2, *model.inputs["x"]), "f")
    expected = model.stream(2).process(x)
    entry, y = model.stream(2).c_entry(), np.empty_like(expected)
    print(count(entry.address, x.ctypes.data, y.ctypes.data, len(x)), np.array_equal(y, expected))
"""


@pytest.mark.once
@pytest.mark.preloads
@pytest.mark.skipif(sys.platform != "linux", reason="counts allocations through glibc")
def test_a_c_thread_steps_with_no_gil_and_no_allocation(tmp_path):
    library, source = str(tmp_path / "count.so"), Path(__file__).with_name("count_allocations.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-I", rs.get_include(), source, "-o", library],
        check=True,
    )
    script = FROM_A_C_THREAD.format(library=library, saved=str(FIXTURES / "v1-graph.safetensors"))
    result = run_script(script, LD_PRELOAD=library, RNNSTREAM_KERNELS="")
    # The one allocation is the counter's own proof.
    assert result.stdout.split() == ["1", "True"] * 2, result.stderr


def call(entry, x, y, steps=None):
    return entry.ctypes(entry.context, x.ctypes.data, y.ctypes.data, len(x) if steps is None else steps)


@pytest.mark.parametrize("rows", [1, 3, 200])
def test_the_entry_shares_the_streams_state_and_keeps_it_alive(rows):
    x, y = normal(300, rows, 5), np.empty((300, rows, 2), np.float32)
    expected = build("stack", 5, 18).model.run(x).y
    entry = build("stack", 5, 18).model.stream(rows).c_entry()
    gc.collect()
    assert (entry.input_size, entry.output_size) == (5 * rows, 2 * rows)
    y[0] = entry.stream.step(x[0])
    assert call(entry, x[1:], y[1:]) == OK
    assert_same_bits(y, expected)


def test_in_place_and_bad_buffers():
    model, x = rs.Residual(rs.SRU.random(3)), normal(5000, 3)
    entry, expected = model.stream().c_entry(), model.run(x).y
    assert call(entry, x[:-1], x[1:]) == entry.ctypes(entry.context, None, None, 1) == BAD_ARGUMENT
    assert call(entry, x, x) == call(entry, x, x, 0) == OK
    assert_same_bits(x, expected)


def test_a_bad_token_changes_nothing():
    entry = rs.Sequential(rs.Embedding.random(5, 3), rs.GRU.random(3, 2)).stream().c_entry()
    assert call(entry, np.array([1] * 200 + [5], "f"), np.empty((201, 2), "f")) == BAD_INDEX
    assert entry.stream.state == entry.stream.model.initial_state


def test_float64_has_no_entry():
    with pytest.raises(ValueError, match="float32 and rounded"):
        rs.GRU.random(1, 2, dtype="float64").stream().c_entry()
