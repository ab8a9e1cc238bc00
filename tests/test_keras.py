"""Keras 3 itself, on its PyTorch backend, is the oracle. Keras 2 files are written by hand."""

import inspect
import json
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import normal, shared

import rnnstream as rs

os.environ["KERAS_BACKEND"] = "torch"
h5py = pytest.importorskip("h5py")
pytest.importorskip("torch")
keras = pytest.importorskip("keras")
L = keras.layers
GRAPHS = pytest.importorskip("keras_graphs").GRAPHS
pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

SEQUENCES = {"return_sequences": True}
MODELS = {
    "cells": lambda: [
        L.LSTM(5, **SEQUENCES),
        L.GRU(4, **SEQUENCES),
        L.Dropout(0.5),
        L.SimpleRNN(3, "relu"),
        L.Dense(2, "softmax"),
    ],
    "names_unlike_classes": lambda: [L.LSTM(3, name="b", **SEQUENCES), L.LSTM(3, name="lstm", use_bias=False)],
    "reset_before": lambda: [
        L.GRU(4, "softsign", "hard_sigmoid", reset_after=False, **SEQUENCES),
        L.LSTM(2, "relu", "hard_sigmoid"),
    ],
    "bidirectional": lambda: [
        L.Bidirectional(L.GRU(4, **SEQUENCES), merge) for merge in ("concat", "sum", "mul", "ave")
    ],
    "two_kinds": lambda: [L.Bidirectional(L.LSTM(4), backward_layer=L.GRU(3, go_backwards=True))],
    "backwards": lambda: [L.GRU(4, go_backwards=True), L.Flatten()],
    "backwards_sequence": lambda: [L.GRU(4, go_backwards=True, **SEQUENCES), L.LSTM(2, **SEQUENCES)],
    "causal": lambda: [
        L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="elu"),
        L.BatchNormalization(center=False),
        keras.Sequential([L.LayerNormalization(), L.LeakyReLU(0.1), L.TimeDistributed(L.Dense(3, "tanh"))]),
        L.Activation("softplus"),
        L.Normalization(mean=[1, 2, 3], variance=[1, 4, 9]),
    ],
    "masked": lambda: [L.Masking(0.5), L.LSTM(4, **SEQUENCES), L.Dense(3), L.GRU(2, **SEQUENCES)],
    "masked_last": lambda: [
        L.Masking(0.5),
        L.Bidirectional(L.LSTM(4, **SEQUENCES)),
        L.Bidirectional(L.GRU(2)),
        L.Dense(1),
    ],
    "masked_sequence": lambda: [L.Masking(0.5), L.Bidirectional(L.SimpleRNN(4, **SEQUENCES)), L.Dense(1)],
    "tokens": lambda: [L.Embedding(4, 3, mask_zero=True), L.GRU(4, **SEQUENCES), L.LSTM(2)],
    "tokens_window": lambda: [L.Embedding(4, 3), L.Conv1D(4, 3), L.GlobalMaxPooling1D(), L.Dense(2, "softmax")],
    "window": lambda: [
        *(L.Conv1D(4, 4, padding="same", strides=2, activation="relu"), L.MaxPooling1D(2), L.LayerNormalization()),
        *(
            L.Conv1D(2, 2, padding="causal"),
            L.Bidirectional(L.LSTM(3, **SEQUENCES)),
            L.AveragePooling1D(2, 1),
            L.Flatten(),
            L.Dense(2),
        ),
    ],
    "autoencoder": lambda: [L.LSTM(4), L.RepeatVector(5), L.GRU(3, **SEQUENCES), L.TimeDistributed(L.Dense(3))],
}


def randomised(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(0.1 if "variance" in weight.path else -0.8, 0.8, weight.shape))
    return model


@pytest.mark.parametrize(("suffix", "functional"), [("keras", False), ("keras", True), ("h5", False), ("h5", True)])
@pytest.mark.parametrize("name", MODELS)
def test_keras_3_files(name, suffix, functional, tmp_path):
    x = np.random.default_rng(0).integers(0, 4, (4, 13)) if name.startswith("tokens") else normal(4, 13, 3)
    if name.startswith("masked"):
        x[0, :3] = x[1, 5:7] = x[1, 10:] = x[2] = x[3, 4, 0] = 0.5
    y = source = keras.Input(x.shape[1:], dtype=x.dtype.name)
    for layer in MODELS[name]() if functional else ():
        y = layer(y)
    theirs = randomised(keras.Model(source, y) if functional else keras.Sequential([source, *MODELS[name]()]))
    theirs.save(tmp_path / f"model.{suffix}")
    model = rs.load(tmp_path / f"model.{suffix}")
    assert_allclose(model.run(x).y, theirs.predict(x, verbose=0), atol=2e-5)
    if isinstance(model, rs.Layer):
        model.save(tmp_path / "ours")
        assert_allclose(rs.load(tmp_path / "ours").run(x[1]).y, model.run(x).y[1], atol=1e-6)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("name", GRAPHS)
def test_functional_graphs(name, suffix, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"model.{suffix}"
    shapes = {key: parameter.default for key, parameter in inspect.signature(GRAPHS[name]).parameters.items()}
    inputs = [keras.Input(shape, name=key) for key, shape in shapes.items()]
    theirs = randomised(keras.Model(inputs if len(inputs) > 1 else inputs[0], GRAPHS[name](*inputs)))
    xs = [normal(3, *(size or 11 + k for size in shape)) for k, shape in enumerate(shapes.values())]
    xs = [rng.integers(0, 4, x.shape) if key in ("item", "tokens") else x for key, x in zip(shapes, xs, strict=True)]
    if "mask" in name:
        xs[0][0, :3] = xs[0][1, 5:7] = xs[0][1, 8:] = 0.5
    theirs.save(path)
    model, wanted = rs.load(path), theirs.predict(xs if len(xs) > 1 else xs[0], verbose=0)
    assert len(xs) == 1 or [*model.inputs, *model.given] == sorted(shapes, key=lambda key: key in model.given)
    y = model.run(dict(zip(shapes, xs, strict=True)) if len(xs) > 1 else xs[0]).y
    if isinstance(wanted, dict):
        y, wanted = {key: y[key] for key in wanted}, list(wanted.values())
    for ours, expected in zip(y.values(), wanted, strict=True) if isinstance(y, dict) else [(y, wanted)]:
        assert ours.shape == expected.shape
        assert_allclose(ours, expected, atol=2e-5, rtol=2e-5)
    is_traced_for_each_length = "each length" in str(model.why_not_stream())
    assert is_traced_for_each_length == (name in ("masked_self_attention", "norms"))


@pytest.mark.parametrize("folder", ["keras-suite", "keras-cases"])
def test_files_of_other_releases(folder):
    golden, digit = np.load(shared("models", folder, "golden.npz")), "0" * (folder == "keras-suite")
    for name in {key.rpartition(".")[0] for key in golden}:
        path = shared("models", folder, name + ".h5" * len(digit))
        if "training" in name:
            with pytest.raises(ValueError, match="BatchNormalization with training=True"):
                rs.load(path)
        else:
            y = rs.load(path).run(golden[f"{name}.x{digit}"]).y
            assert_allclose(y, golden[f"{name}.y{digit}"], atol=2e-5, rtol=2e-5, err_msg=name)


@pytest.mark.parametrize("name", ["masked", "masked_last"])
def test_masks_pass_through_recurrent_layers_in_other_releases(name, tmp_path):
    layers, x = MODELS[name](), normal(2, 9, 3)
    x[0, :3] = x[1, 4] = x[1, 7:] = 0.5
    for layer in layers:
        layer.supports_masking = True
    theirs = randomised(keras.Sequential([keras.Input((9, 3)), *layers]))
    theirs.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "a") as file:
        file.attrs["keras_version"] = "3.15.1"
    assert_allclose(rs.load(tmp_path / "model.h5").run(x).y, theirs.predict(x, verbose=0), atol=2e-5)


def test_a_stateful_model_streams(tmp_path):
    theirs, x = (
        randomised(keras.Sequential([keras.Input(batch_shape=(1, 1, 2)), L.LSTM(3, stateful=True)])),
        normal(5, 2),
    )
    theirs.save(tmp_path / "model.keras")
    wanted = [theirs.predict(frame[None, None], verbose=0)[0] for frame in x]
    assert_allclose(rs.load(tmp_path / "model.keras").stream().process(x), wanted, atol=1e-5)


def test_what_is_not_supported_is_listed(tmp_path):
    layers = [L.Dense(2, "sparsemax"), L.Lambda(keras.ops.abs, name="own"), L.GRU(2), L.Discretization([0.0])]
    keras.Sequential([keras.Input((5, 2)), *layers]).save(tmp_path / "a.keras")
    with pytest.raises(ValueError, match=r"a\.keras: .*activation sparsemax .*; Lambda \(at Lambda 'own'\); Discre"):
        rs.load(tmp_path / "a.keras")


def write_keras_2(path, version, layers, weights):
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
        if version:
            file.attrs["keras_version"] = version
        for name, arrays in weights.items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = [f"{name}/w{9 - k}:0".encode() for k in range(len(arrays))]
            for k, array in enumerate(arrays):
                group[f"{name}/w{9 - k}:0"] = np.asarray(array, "f")
    return path


def rnn_config(activation):
    return {
        "class_name": "SimpleRNN",
        "config": {"name": "rnn", "units": 1, "activation": activation, "return_sequences": True},
    }


@pytest.mark.parametrize(("version", "value"), [("2.1.4", 0.7), ("3.0.0", 2 / 3), (None, 0.7)])
def test_the_hard_sigmoid_follows_the_files_version(version, value, tmp_path):
    path = write_keras_2(tmp_path / "m.h5", version, [rnn_config("hard_sigmoid")], {"rnn": [[[1]], [[0]], [0]]})
    if not version:
        with pytest.raises(ValueError, match="Pass hard_sigmoid_slope"):
            rs.load(path)
    assert rs.load(path, hard_sigmoid_slope=None if version else 0.2).stream().step(1.0) == pytest.approx(value)


def test_masked_steps_repeat_alone_and_are_zero_in_a_keras_2_bidirectional(tmp_path):
    masking, one = {"class_name": "Masking", "config": {"name": "mask", "mask_value": 0.0}}, [[[1]], [[1]], [0]]
    both = {
        "class_name": "Bidirectional",
        "config": {"name": "rnn", "merge_mode": "concat", "layer": rnn_config("linear")},
    }
    for layer, weights, wanted in (
        (rnn_config("linear"), one, [[1], [3], [3], [3]]),
        (both, one * 2, [[1, 3], [3, 2], [0, 0], [0, 0]]),
    ):
        path = write_keras_2(tmp_path / "m.h5", "2.15.0", [masking, layer], {"rnn": weights})
        assert rs.load(path).run([1, 2, 0, 0]).y.tolist() == wanted


def test_weights_outside_the_file_are_not_read(tmp_path):
    path = write_keras_2(tmp_path / "m.h5", "2.15.0", [rnn_config("tanh")], {"rnn": [[[1]], [[0]], [0]]})
    other = write_keras_2(tmp_path / "other.h5", "2.15.0", [], {"rnn": [[[1]]]})
    with h5py.File(path, "a") as file:
        del file["model_weights/rnn/rnn/w9:0"]
        file["model_weights/rnn/rnn/w9:0"] = h5py.ExternalLink(other, "model_weights/rnn/rnn/w9:0")
    with pytest.raises(ValueError, match="outside the file"):
        rs.load(path)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers(kind, tmp_path):
    theirs, x = randomised(keras.Sequential([keras.Input((6, 3)), getattr(L, kind)(4, **SEQUENCES)])), normal(2, 6, 3)
    kernel, recurrent, bias = theirs.get_weights()
    # As Keras 2 converts them.
    kernel = np.hstack([k.T.reshape(k.shape) for k in np.hsplit(kernel, kernel.shape[1] // 4)])
    recurrent = np.hstack([k.T for k in np.hsplit(recurrent, recurrent.shape[1] // 4)])
    weights = {"rnn": [kernel, recurrent, np.hstack([bias / 4, 0.75 * bias]) if kind == "LSTM" else bias.ravel()]}
    layers = [{"class_name": f"CuDNN{kind}", "config": {"name": "rnn", "units": 4, **SEQUENCES}}]
    model = rs.load(write_keras_2(tmp_path / "m.h5", "2.2.4", layers, weights))
    assert_allclose(model.run(x).y, theirs.predict(x, verbose=0), atol=2e-5)
