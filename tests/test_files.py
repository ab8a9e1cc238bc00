"""Our own model and state files, amp models, state dicts, and damaged copies of every format."""

import copy
import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_real_time import run_script
from zoo import EVERY, build, normal

import rnnstream as rs
from rnnstream.common import container

FIXTURES = Path(__file__).parent / "fixtures"
reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("precision", ["float32", "float64", "int16"])
@pytest.mark.parametrize("name", EVERY)
def test_a_saved_model_is_the_same_model(name, precision, tmp_path):
    model, x = build(name, 4, 6).model.with_precision(precision).with_layout("NTS"), normal(2, 5, 4)
    model.with_metadata({"note": "é"}).save(tmp_path / "m.safetensors")
    loaded = rs.load(tmp_path / "m.safetensors")
    assert (repr(loaded), loaded.precision, loaded.metadata) == (repr(model), precision, {"note": "é"})
    assert_array_equal(loaded.run(x).y, model.run(x).y)


@pytest.mark.parametrize("name", ["layers", "graph"])
def test_files_of_format_version_1_still_open(name):
    record = json.loads((FIXTURES / "v1.json").read_text())
    state = rs.State.from_bytes((FIXTURES / f"v1-{name}.state").read_bytes())
    y = rs.load(FIXTURES / f"v1-{name}.safetensors").stream(state=state).process(record["x"])
    assert_allclose(y.reshape(-1), record[name], atol=1e-5)


@pytest.mark.parametrize("name", ["same", "two_way_final"])
def test_graphs_of_format_version_1_that_look_ahead_still_open(name):
    record = json.loads((FIXTURES / "v1.json").read_text())
    assert_allclose(
        rs.load(FIXTURES / f"v1-{name}.safetensors").run(record["sequence"]).y.ravel(), record[name], atol=1e-5
    )


def test_a_state_of_format_version_1_resumes_a_model_that_is_imported_anew(tmp_path):
    b, y = pytest.importorskip("test_onnx_streaming").sequence_model("causal")
    record, state = json.loads((FIXTURES / "v1.json").read_text()), (FIXTURES / "v1-imported.state").read_bytes()
    stream = rs.load(b.save(tmp_path, y=y), time_axis=1).stream(state=rs.State.from_bytes(state))
    assert_allclose(stream.process(record["sequence"][0]).ravel(), record["imported"], atol=1e-5)


def test_a_saved_graph_loads_with_the_core_alone():
    path = str(FIXTURES / "v1-graph.safetensors")
    script = f"import sys, rnnstream as rs; rs.load({path!r}).stream(); print(*sys.modules)"
    modules = set(run_script(script, RNNSTREAM_KERNELS="").stdout.split())
    assert "safetensors" in modules
    assert not {"scipy", "torch", "onnx", "h5py"} & modules


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "m.onnx").touch()
    script = f"import sys, rnnstream as rs; sys.modules['onnx'] = None; rs.load({str(tmp_path / 'm.onnx')!r})"
    assert 'pip install ".[onnx]"' in run_script(script).stderr


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "m.safetensors"
    rs.GRU.random(2, 3).save(path)
    path.chmod(0o600)
    rs.GRU.random(2, 4).save(path)
    assert os.name == "nt" or path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "fsync", lambda _: sys.exit("disk full"))
    with pytest.raises(SystemExit):
        rs.GRU.random(2, 5).save(path)
    assert rs.load(path).output_size == 4
    assert os.listdir(tmp_path) == [path.name]


def test_saved_state_restores_only_into_its_own_model():
    model, x = build("stack", 4, 6).model, normal(5, 2, 4)
    state = model.run(x).state
    for restored in (rs.State.from_bytes(state.to_bytes()), pickle.loads(pickle.dumps(state))):
        assert restored == state
        assert model.with_precision("float64").stream(2, state=restored).state == state
        with pytest.raises(ValueError, match="saved from a model with other weights"):
            build("stack", 4, 6, seed=1).model.run(x, restored)


def test_a_later_format_version_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(container.VERSIONS, "model", 3)
    rs.GRU.random(2, 3).save(tmp_path / "m")
    monkeypatch.undo()
    with pytest.raises(ValueError, match="format version 3, and this rnnstream reads up to 2"):
        rs.load(tmp_path / "m")


def torch_weights(inputs):
    shapes = {
        "rec.weight_ih_l0": (12, inputs),
        "rec.weight_hh_l0": (12, 3),
        "rec.bias_ih_l0": (12,),
        "rec.bias_hh_l0": (12,),
    }
    shapes |= {"lin.weight": (1, 3), "lin.bias": (1,)}
    return {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}


def amp_files(inputs, skip):
    """One amp in GuitarML's and AIDA-X's formats, and its float64 output for `x`."""
    weights = torch_weights(inputs)
    w_x, w_h, bias, recurrent_bias, head, offset = (w.T.astype(float) for w in weights.values())
    settings = {
        "unit_type": "LSTM",
        "input_size": inputs,
        "hidden_size": 3,
        "num_layers": 1,
        "output_size": 1,
        "skip": skip,
    }
    layers = [("lstm", 3, [w_x, w_h, bias + recurrent_bias]), ("dense", 1, [head, offset])]
    layers = [
        {"type": t, "activation": "", "shape": [None, None, n], "weights": [w.tolist() for w in ws]}
        for t, n, ws in layers
    ]

    def output(x):
        y, _ = reference.lstm(w_x=w_x, w_h=w_h, bias=bias + recurrent_bias)(x, {"c": np.zeros(3), "y": np.zeros(3)})
        return y @ head + offset + skip * x[:, :1]

    guitarml = {"model_data": settings, "state_dict": {name: w.tolist() for name, w in weights.items()}}
    return (
        guitarml,
        {"in_shape": [None, None, inputs], "layers": layers, "in_skip": skip, "in_gain": 20, "out_gain": -20},
        output,
    )


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("inputs", [1, 3])
def test_amp_formats_with_knobs_skips_and_gains(inputs, skip, tmp_path):
    guitarml, aida, output = amp_files(inputs, skip)
    x, path = normal(20, inputs) / 5, tmp_path / "amp.JSON"
    for content, wanted in ((guitarml, output(x)), (aida, output(x * [10, 1, 1][:inputs]) / 10)):
        path.write_text(json.dumps(content), "utf-8-sig")
        assert_allclose(rs.load(path).stream().process(x), wanted, atol=1e-5)


def test_a_state_dict_in_safetensors_loads_by_prefix(tmp_path):
    path, x = tmp_path / "weights.safetensors", normal(9, 2)
    safetensors.numpy.save_file(torch_weights(2), path)
    model = rs.Sequential(rs.load(path, prefix="rec"), rs.load(path, prefix="lin."))
    assert_allclose(model.run(x).y, amp_files(2, 0)[2](x), atol=1e-5)
    with pytest.raises(ValueError, match=r"prefix=.*\['lin', 'rec'\]"):
        rs.load(path)
    with pytest.raises(ValueError, match="time_axis cannot apply to a state dict"):
        rs.load(path, time_axis=1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.tflite", b"TFL3", "TFLite.*tf2onnx"),
        ("m.jit", b"PK", "TorchScript.*torch.onnx.export"),
        ("m.npz", b"PK", "NumPy arrays"),
        ("m.nam", {"architecture": "WaveNet"}, "WaveNet"),
        ("m.nam", {"architecture": "LSTM", "version": "0.8.0"}, "0.5 to 0.7"),
        ("m.json", {"layers": 3, "residual_channels": 16}, "not RTNeural's format"),
        ("m.json", {"model_data": {"model": "GatedConvNet", "layers": 9}}, "GatedConvNet"),
    ],
)
def test_a_format_that_we_do_not_read_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path / name)


def test_aida_x_may_have_a_null_gain_and_its_rate_in_the_metadata(tmp_path):
    (_, aida, output), x = amp_files(1, 0), normal(9, 1)
    (tmp_path / "m.aidax").write_text(json.dumps(aida | {"in_gain": None, "metadata": {"samplerate": "44100"}}))
    assert rs.load(tmp_path / "m.aidax").metadata == {"sample_rate": 44100}
    assert_allclose(rs.load(tmp_path / "m.aidax").run(x).y, output(x) / 10, atol=1e-6)


def test_a_pickle_is_never_opened(tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="can run code"):
        rs.load(tmp_path / "model.pt")


def damaged(original, draw):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        data[draw(st.integers(0, len(data) - 1))] ^= draw(st.integers(1, 255))
    return bytes(data[: draw(st.integers(0, len(data)))] if draw(st.integers(0, 4)) == 0 else data)


def load_and_run(path):
    """Return the model, or None if it is refused. Anything else, such as a crash, fails the test."""
    try:
        model = rs.load(path)
    except ValueError as error:
        assert path.name in str(error)
        return None
    if isinstance(model.inputs, dict) and model.why_not_stream(carry=True) is None:
        try:
            model.stream(2, carry=True).process(
                {name: np.zeros((3, 2, *shape)) for name, shape in model.inputs.items()}
            )
        except IndexError as error:
            assert "out of range" in str(error)
    return model


@reusing_tmp_path
@given(st.sampled_from(["layers", "graph"]), st.data())
def test_damaged_copies_of_our_files_are_refused_or_whole(tmp_path, name, data):
    source = FIXTURES / f"v1-{name}.safetensors"
    (tmp_path / "m.safetensors").write_bytes(damaged(source.read_bytes(), data.draw))
    if model := load_and_run(tmp_path / "m.safetensors"):
        assert rs.State(model.weights) == rs.load(source).weights
    original = source.with_suffix(".state").read_bytes()
    try:
        assert rs.State.from_bytes(damaged(original, data.draw)) == rs.State.from_bytes(original)
    except ValueError as error:
        assert "Cannot restore the state" in str(error)


def mutated(tree, draw):
    """A copy of a JSON tree with one entry changed or removed."""
    tree, places = copy.deepcopy(tree), []

    def walk(node):
        for key in node if isinstance(node, dict) else range(min(len(node), 40)) if isinstance(node, list) else ():
            places.append((node, key))
            walk(node[key])

    walk(tree)
    node, key = places[draw(st.integers(0, len(places) - 1))]
    nearby = [node[key] + 1, node[key] - 1, 2 * node[key]] * 3 if type(node[key]) is int else []
    node[key] = draw(st.sampled_from([*nearby, 0, -1, 2**31, 2**70, 1.5, True, None, "add", [], {}, "remove"]))
    if node[key] == "remove":
        del node[key]
    return tree


@settings(reusing_tmp_path, max_examples=10 * settings().max_examples)
@given(st.sampled_from(["layers", "graph", "graph"]), st.data())
def test_every_index_is_checked_even_under_a_valid_checksum(tmp_path, name, data):
    metadata, arrays = container.read_safetensors((FIXTURES / f"v1-{name}.safetensors").read_bytes())
    description = json.loads(metadata["model"])
    if data.draw(st.integers(0, 3)):
        description = mutated(description, data.draw)
    else:
        key = data.draw(st.sampled_from(sorted(arrays)))
        arrays[key] = data.draw(
            st.sampled_from([arrays[key].T, arrays[key][1:], arrays[key] + 1, arrays[key][..., None], -arrays[key]])
        )
    (tmp_path / "m.safetensors").write_bytes(container.pack("model", description, arrays))
    load_and_run(tmp_path / "m.safetensors")


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(reusing_tmp_path, max_examples=5 * settings().max_examples)
@given(st.sampled_from(["small.onnx", "small.h5", "small.keras", "guitarml.json", "aida.json"]), st.data())
def test_damaged_copies_of_other_formats_load_or_are_refused(tmp_path, name, data):
    if name.endswith("json"):
        (tmp_path / name).write_text(json.dumps(mutated(amp_files(1, 1)[name == "aida.json"], data.draw)))
    else:
        pytest.importorskip("onnx" if name.endswith("onnx") else "h5py")
        (tmp_path / name).write_bytes(damaged((FIXTURES / name).read_bytes(), data.draw))
    load_and_run(tmp_path / name)


def test_a_state_that_the_first_release_pickled_still_opens():
    state = pickle.loads((FIXTURES / "v1-layers.pickle").read_bytes())
    assert state == rs.State.from_bytes((FIXTURES / "v1-layers.state").read_bytes())
    assert rs.load(FIXTURES / "v1-layers.safetensors").stream(state=state).state == state
