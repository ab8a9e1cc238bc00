"""Ctrl-C, and memory that follows the job."""

import gc
import signal
import threading
import time
import tracemalloc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from zoo import assert_same_bits, normal

import rnnstream as rs


@contextmanager
def alarm(handler, delay=0.02):
    earlier = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, delay)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def endless(*rows):
    """Hours of frames, in no memory."""
    return np.broadcast_to(np.float32(1), (2_000_000, *rows, 1))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("call", ["run", "process", "pool", "chunks"])
def test_ctrl_c_stops_a_long_call_and_changes_no_state(call, threads):
    """Left alone, each of these calls would take minutes."""
    model = rs.Sequential(rs.LSTM.random(1, 700), rs.Dense.random(700, 1))
    state = model.run(normal(3, 1)).state
    stream, pool, out = (
        model.stream(2, state=state, threads=threads),
        model.pool(threads),
        np.full((10**6, 2, 1), 7, "f"),
    )
    handles, before = [pool.open(state), pool.open(state)], stream.state
    calls = {
        "run": lambda: model.run(endless(2), threads=threads),
        "process": lambda: stream.process(endless(2)[: len(out)], out=out),
        "pool": lambda: pool.process(handles, endless(2)),
        # With two threads, the caller finishes its row at once and waits for the helper.
        "chunks": lambda: pool.process_chunks(handles, [endless()[:1], endless()]),
    }
    with alarm(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        calls[call]()
    assert (out[-1] == 7).all()
    assert stream.state == before
    assert [pool.get_state(handle) for handle in handles] == [state, state]
    assert_same_bits(pool.step(handles, [[1], [1]]), stream.step([[1], [1]]))


@pytest.mark.once
@pytest.mark.parametrize("part", ["forward", "weight gradient"])
def test_ctrl_c_stops_training(part):
    from rnnstream.engine.blas import outer_sum

    wide, out = np.broadcast_to(np.ones(2000, "f"), (50_000_000, 2000)), np.empty((2000, 2000), "f")
    model, x = rs.Sequential(rs.Dense.random(1, 3000), rs.RNN.random(3000, 3000)), np.ones((20_000, 1), "f")
    frames = []

    def handler(number, frame):
        frames.append(frame)
        raise KeyboardInterrupt

    with alarm(handler, 0.5), pytest.raises(KeyboardInterrupt):
        model.vjp(x) if part == "forward" else outer_sum(wide, wide, out, 2)
    assert len(frames) == 1


@pytest.mark.once
def test_a_handler_sees_the_state_before_the_call_and_may_let_it_go_on():
    model, x = rs.LSTM.random(1, 300), normal(50_000, 1)
    stream, pool = model.stream(), model.pool()
    stream.step([1])
    before, seen = stream.state, []
    handle = pool.open(before)

    def handler(*_):
        # The subnormal shows that the handler has the caller's float mode.
        seen.append((stream.state, pool.get_state(handle), float(np.float32(1e-38) / np.float32(100)) > 0))

    with alarm(handler):
        y = pool.process_chunks([handle], [x])[0]
    with alarm(handler):
        assert_array_equal(stream.process(x), y)
    assert seen == [(before, before, True), (before, stream.state, True)]


@pytest.mark.once
def test_a_signal_does_not_stop_another_threads_call():
    model, x, results = rs.LSTM.random(1, 300), normal(20_000, 1), []
    worker = threading.Thread(target=lambda: results.append(model.run(x).y))
    with alarm(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        worker.start()
        time.sleep(5)
    worker.join()
    assert_array_equal(results, [model.run(x).y])


def test_uneven_chunks_cost_their_own_frames():
    model, chunks = rs.GRU.random(8, 16), [normal(16_000, 8), *normal(499, 1, 8)]
    pool = model.pool()
    handles = [pool.open() for _ in chunks]
    tracemalloc.start()
    try:
        results = pool.process_chunks(handles, chunks)
        assert tracemalloc.get_traced_memory()[1] < 2 * 16_499 * 16 * 4
    finally:
        tracemalloc.stop()
    assert all(y.base is None for y in results)
    for row in (0, 1, 499):
        assert_same_bits(results[row], model.run(chunks[row]).y)


def test_chunks_of_any_type_and_strides():
    model, x = rs.GRU.random(3, 4), normal(9, 3)
    pool, chunks = model.pool(), [x.tolist(), x.astype(float)[::-1], [], np.asfortranarray(x), x[:0]]
    for y, chunk in zip(pool.process_chunks([pool.open() for _ in chunks], iter(chunks)), chunks, strict=True):
        assert_same_bits(y, model.run(np.reshape(chunk, (-1, 3))).y)


USES = {
    "stream": lambda model: model.stream().step([1, 2]),
    "pool": lambda model: model.pool().open(),
    "c_entry": lambda model: model.stream().c_entry().input_size,
    "result": lambda model: [model.run(normal(5, 2)) for _ in range(2)],
    "stream state": lambda model: model.stream().state,
    "gradients": lambda model: model.vjp(normal(5, 2))[1](None),
}


@pytest.mark.parametrize("use", USES)
def test_weights_are_freed_with_the_last_reference_to_their_model(use):
    gc.disable()
    try:
        model = rs.Sequential(rs.LSTM.random(2, 70), rs.Dense.random(70, 1))
        memory = [weakref.ref(w.base) for w in model.weights.values()]
        kept = USES[use](model)
        del model
        assert [reference() for reference in memory] == [None] * 5, kept
    finally:
        gc.enable()


def test_a_state_that_outlives_its_model_still_knows_it():
    state = rs.State.from_bytes(rs.GRU.random(2, 3).run(normal(5, 2)).state.to_bytes())
    assert rs.GRU.random(2, 3).stream(state=state).state == state
    with pytest.raises(ValueError, match="other weights"):
        rs.GRU.random(2, 3, seed=1).stream(state=state)
