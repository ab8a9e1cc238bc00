"""Keras 3 itself, on its PyTorch backend, is the oracle. Keras 2 files are written by hand."""

import json
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import normal

import rnnstream as rs

os.environ["KERAS_BACKEND"] = "torch"
h5py = pytest.importorskip("h5py")
pytest.importorskip("torch")
keras = pytest.importorskip("keras")
L = keras.layers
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
    source = keras.Input((5, 2))
    keras.Sequential([source, L.Dense(2, "gelu"), L.UpSampling1D(), L.GRU(2), L.UnitNormalization()]).save(
        tmp_path / "a.keras"
    )
    with pytest.raises(ValueError, match=r"a\.keras: .*activation gelu .*; UpSampling1D .*; UnitNormalization"):
        rs.load(tmp_path / "a.keras")
    keras.Model(source, L.Add(name="join")([source, L.Dense(2)(source)])).save(tmp_path / "b.keras")
    with pytest.raises(ValueError, match=r"not one chain, at \['join'\]"):
        rs.load(tmp_path / "b.keras")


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
