import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from test_files import FIXTURES
from test_real_time import peak_bytes
from zoo import assert_same_bits, build, normal

import rnnstream as rs

MODELS = {
    "layers": build("stack", 3, 18).model,
    "int16": build("stack", 3, 100).model.with_precision("int16"),
    "graph": rs.load(FIXTURES / "v1-graph.safetensors"),
}


@given(st.sampled_from(list(MODELS)), st.data())
def test_any_sequence_of_calls_equals_solo_streams(name, data):
    model, solos, draw = MODELS[name], {}, data.draw
    pool, frame = model.pool(), model.inputs["x"]
    for seed in range(draw(st.integers(1, 25))):
        action = (
            draw(st.sampled_from(["open", "step", "step", "chunks", "close", "reset", "move"])) if solos else "open"
        )
        chosen = draw(st.lists(st.sampled_from(range(len(solos))), unique=True)) if solos else []
        handles = [list(solos)[index] for index in chosen]
        if action == "open":
            solos.update({pool.open(): model.stream() for _ in range(draw(st.integers(1, 5)))})
        elif action == "step":
            x = normal(len(handles), *frame, seed=seed)
            for handle, row, y in zip(handles, x, pool.step(handles, x), strict=True):
                assert_same_bits(y, solos[handle].step(row))
        elif action == "chunks":
            chunks = [normal(draw(st.integers(0, 40)), *frame, seed=seed + k) for k in chosen]
            for handle, chunk, y in zip(handles, chunks, pool.process_chunks(handles, chunks), strict=True):
                assert_same_bits(y, solos[handle].process(chunk))
        elif action == "reset":
            pool.reset(handles)
            for handle in handles:
                solos[handle].reset()
        else:
            saved = [pool.get_state(handle).to_bytes() for handle in handles]
            pool.close(handles)
            for solo, state in zip([solos.pop(handle) for handle in handles], saved, strict=True):
                if action == "move":
                    solos[pool.open(rs.State.from_bytes(state))] = solo
    assert len(pool) == len(solos)
    for handle, solo in solos.items():
        for key, array in pool.get_state(handle).items():
            assert_same_bits(array, solo.state[key])


@pytest.mark.parametrize("name", MODELS)
def test_a_large_pool_on_threads(name):
    model, pool = MODELS[name], MODELS[name].pool(threads=3)
    handles, x = np.array([pool.open() for _ in range(333)])[::-1], normal(30, 333, *model.inputs["x"])
    lengths = np.arange(333) % 31
    assert_same_bits(pool.process(handles, x, lengths), model.stream(333).process(x, lengths))


def test_a_slot_that_held_nan_is_as_new_and_its_old_handle_is_dead():
    model, x = MODELS["layers"], normal(2, 3)
    pool = model.pool()
    poisoned, neighbour = pool.open(), pool.open()
    y = pool.step([poisoned, neighbour], [[np.nan] * 3, x[1]])
    assert np.isnan(y[0]).all()
    assert_same_bits(y[1], model.stream().step(x[1]))
    pool.close(poisoned)
    fresh = pool.open()
    assert (poisoned in pool, fresh in pool) == (False, True)
    assert_same_bits(pool.step([fresh], x[:1])[0], model.stream().step(x[0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool, live, closed: pool.step([live, closed], normal(2, 3)), "is closed"),
        (lambda pool, live, closed: pool.step([live, live], normal(2, 3)), "is repeated"),
        (lambda pool, live, closed: pool.step([live, pool.model.pool().open()], normal(2, 3)), "not of this pool"),
        (lambda pool, live, closed: pool.step([live, -1], normal(2, 3)), "not of this pool"),
        (lambda pool, live, closed: pool.step([0.5], normal(1, 3)), "handles must be"),
        (lambda pool, live, closed: pool.step([live], normal(2, 3)), r"shape \(1, 3\)"),
        (lambda pool, live, closed: pool.close([live, closed]), "is closed"),
        (lambda pool, live, closed: pool.reset([live, live]), "is repeated"),
        (lambda pool, live, closed: pool.get_state(closed), "is closed"),
        (lambda pool, live, closed: pool.set_state(live, {}), "must have the keys"),
        (lambda pool, live, closed: pool.process_chunks([live], []), "one for each handle"),
    ],
)
def test_a_failed_call_changes_nothing(call, message):
    pool, solo = MODELS["layers"].pool(), MODELS["layers"].stream()
    live, closed = pool.open(), pool.open()
    pool.close(closed)
    assert_same_bits(pool.step([live], normal(1, 3))[0], solo.step(normal(3)))
    with pytest.raises((ValueError, TypeError), match=message):
        call(pool, live, closed)
    assert_same_bits(pool.step([live], normal(1, 3))[0], solo.step(normal(3)))


def test_a_tick_with_no_streams_does_nothing():
    model = MODELS["layers"]
    assert model.pool().step([], []).shape == (0, *model.outputs["y"])


def test_the_framer_refuses_raw_bytes():
    with pytest.raises(TypeError, match="frombuffer"):
        rs.Framer(4).push(bytearray(8))


def test_an_open_stream_costs_its_state_and_under_64_bytes():
    pool = rs.LSTM.random(8, 20).pool()
    size, handles = peak_bytes(lambda: np.fromiter((pool.open() for _ in range(100_000)), np.int64, 100_000))
    assert size / len(handles) < 2 * 20 * 4 + 64


@given(st.integers(1, 20), st.data())
def test_the_framer_does_not_depend_on_the_packets(size, data):
    hop, samples = data.draw(st.integers(1, size)), normal(data.draw(st.integers(0, 90)))
    framer, cuts = rs.Framer(size, hop), sorted(data.draw(st.lists(st.integers(0, len(samples)))))
    frames = np.concatenate([*map(framer.push, np.split(samples, cuts)), framer.flush()])
    padded = np.pad(samples, (size - hop, size))
    assert_array_equal(frames, np.reshape([padded[at : at + size] for at in range(0, len(samples), hop)], (-1, size)))
    assert not len(framer.flush())
