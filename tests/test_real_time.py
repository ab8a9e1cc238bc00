"""Memory, threads and forks."""

import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from zoo import assert_same_bits, build, normal, random_mask

import rnnstream as rs
from rnnstream.kernels import table


def peak_bytes(call):
    tracemalloc.start()
    try:
        kept = call()
        return tracemalloc.get_traced_memory()[1], kept
    finally:
        tracemalloc.stop()


def run_script(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_step_into_out_allocates_nothing(dtype):
    step, x, out = build("stack", 5, 18).model.stream().step, normal(5).astype(dtype), np.empty(2, np.float32)
    step(x, out)

    def steps(turns):
        for _ in turns:
            step(x, out)

    # The least of several, since the test runner's own threads allocate now and then.
    assert min(peak_bytes(partial(steps, iter([None] * 1000)))[0] for _ in range(10)) == 0


def test_a_stream_costs_its_state_and_under_a_kilobyte():
    model = rs.LSTM.random(128, 128)
    model.stream()
    size, streams = peak_bytes(lambda: [model.stream() for _ in range(10_000)])
    assert size / len(streams) < 2 * 128 * 4 + 1000


def test_scratch_does_not_grow_with_the_sequence():
    stream, x, out = build("stack", 5, 18).model.stream(), normal(100_000, 5), np.empty((100_000, 2), np.float32)
    stream.process(x[:200])
    assert peak_bytes(lambda: stream.process(x, 99_999, out=out))[0] < 10_000


def test_threads_with_a_stream_each_equal_the_serial_run():
    model, x = build("stack", 5, 40).model, normal(8, 2000, 5)
    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(lambda row: model.stream().process(row), x)), [model.run(row).y for row in x])


def test_a_long_call_releases_the_gil_and_a_second_thread_gets_an_error():
    stream, x, stop = rs.LSTM.random(4, 8).stream(), normal(1000, 4), threading.Event()

    def work():
        while not stop.is_set():
            stream.process(x)

    # With so long an interval, only the stream itself can hand the GIL over.
    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(20)
    try:
        worker.start()
        with pytest.raises(RuntimeError, match="in use by another thread"):
            stream.step(x[0])
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        worker.join()


def test_a_short_call_keeps_the_gil():
    stream, x, go, ran = rs.LSTM.random(4, 8).stream(), normal(4), threading.Event(), []
    interval, waiter = sys.getswitchinterval(), threading.Thread(target=lambda: ran.append(go.wait()))
    waiter.start()
    sys.setswitchinterval(20)
    try:
        go.set()
        for _ in range(50_000):
            stream.step(x)
        assert not ran
    finally:
        sys.setswitchinterval(interval)
        waiter.join()


@pytest.mark.parametrize("name", ["stack", "bidirectional_stack", "bidirectional_last"])
@pytest.mark.parametrize("rows", [1, 5, 130])
def test_the_thread_count_changes_no_bit(name, rows):
    model, x, live = build(name, 30, 70).model, normal(150, rows, 30), random_mask(150, rows)
    results = []
    for threads in (1, 3):
        (y, state), pullback = model.vjp(x, mask=live, threads=threads)
        gradients = pullback(y / y.size)
        results.append(
            [model.run(x, mask=live, threads=threads).y, *state.values(), gradients.x, *gradients.weights.values()]
        )
    for alone, shared in zip(*results, strict=True):
        assert_same_bits(shared, alone)


FORK = """
import os, signal, threading, numpy as np, rnnstream as rs
{before}
model, x = rs.LSTM.random(128, 128, dtype="{dtype}"), np.ones((40, 64, 128))
expected = model.run(x, threads=2).y
def keep_busy():
    while True:
        model.run(x, threads=2)
threading.Thread(target=keep_busy, daemon=True).start()
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(int(not np.array_equal(model.run(x, threads=2).y, expected)))
os._exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.once
@pytest.mark.parametrize(("dtype", "with_torch"), [("float32", False), ("float64", False), ("float32", True)])
def test_a_child_forked_in_mid_call_works(dtype, with_torch):
    if with_torch:
        pytest.importorskip("torch")
    before = "import torch; torch.ones(999, 999).sum()" if with_torch else ""
    result = run_script(FORK.format(before=before, dtype=dtype))
    assert result.returncode == 0, result.stderr


BLAS_THREADS = """
import time, numpy as np, rnnstream as rs
def work(size, rows):
    for dtype in ("float32", "float64"):
        model, x = rs.LSTM.random(size, size, dtype=dtype), np.ones((2, rows, size), dtype)
        model.vjp(x)[1](model.run(x).y)
def others():
    time.sleep(1)  # BLAS's threads spin for a while, also when they start
    return time.process_time() - time.thread_time()
work(2, 2)
before = others()
for size, rows in ((100, 1), (300, 2), (129, 257), (400, 30)):
    work(size, rows)
print(others() - before)
"""


@pytest.mark.once
def test_blas_starts_no_thread_of_its_own():
    result = run_script(BLAS_THREADS, OPENBLAS_NUM_THREADS="2", MKL_NUM_THREADS="2")
    assert float(result.stdout) < 0.01, result.stderr


def test_import_and_a_step_load_neither_scipy_nor_torch():
    script = "import sys, rnnstream as rs; rs.GRU.random(2, 3).stream().step([1, 2]); print(*sys.modules)"
    modules = run_script(script, RNNSTREAM_KERNELS="").stdout.split()
    assert "rnnstream.models.stream" in modules
    assert not {"scipy", "torch", "onnx", "h5py"} & set(modules)


def test_the_kernels_can_be_chosen(capsys):
    rs.show_config()
    assert f"kernels:   {table.INSTRUCTION_SET}" in capsys.readouterr().out
    request = os.environ.get("RNNSTREAM_KERNELS", "")
    assert_array_equal(table.INSTRUCTION_SET, table.available()[0] if request in ("", "blas") else request)
    assert "RNNSTREAM_KERNELS must be one of" in run_script("import rnnstream", RNNSTREAM_KERNELS="mmx").stderr
