"""Deeplearning4j's files: one with a recorded output, and others against its equations in float64."""

import json
import struct
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from zoo import shared

import rnnstream as rs
from rnnstream.formats.dl4j.file import JavaStream, read_dl4j

pytestmark = pytest.mark.once
RNG = np.random.default_rng(0)


def test_the_recorded_output():
    paths = (
        shared(f"models/dl4j/SyntheticBidirectionalRNNGraph{part}_100b6.bin") for part in ("", "_Input", "_Output")
    )
    model, x, y = rs.load(next(paths)), *(JavaStream(path.read_bytes()).array() for path in paths)
    assert model.layout == "NST"
    assert_allclose(model.run(x).y, y, atol=1e-6)


class Flat:
    def __init__(self, parameters=None):
        self.given, self.taken = parameters, []

    def __call__(self, *shape, order="F"):
        start, size = sum(map(len, self.taken)), int(np.prod(shape))
        self.taken.append(
            RNG.normal(0, 0.5, size) if self.given is None else self.given[start : start + size].astype(float)
        )
        return self.taken[-1].reshape(shape, order=order)


def lstm(take, x, units, peepholes=0, act=np.tanh):
    """On (batch, feature, time), as LSTMHelpers has it."""
    w, rw, b = take(x.shape[1], 4 * units), take(units, 4 * units + peepholes), take(4 * units)
    w_ff, w_oo, w_gg = rw[:, -3:].T if peepholes else (0, 0, 0)
    h, c, ys = np.zeros((len(x), units)), 0, []
    for frame in x.transpose(2, 0, 1):
        i, f, o, g = np.split(frame @ w + h @ rw[:, : 4 * units] + b, 4, 1)
        c = expit(f + c * w_ff) * c + expit(g + c * w_gg) * act(i)
        h = expit(o + c * w_oo) * act(c)
        ys.append(h)
    return np.stack(ys, 2)


def dense(take, x, units):
    return np.moveaxis(np.moveaxis(x, 1, -1) @ take(x.shape[1], units) + take(units), -1, 1)


@pytest.mark.parametrize("kind", ["LSTM", "CG_LSTM"])
def test_the_files_of_version_0_8(kind):
    path = shared(f"models/dl4j/080_ModelSerializer_Regression_{kind}_1.zip")
    take, x = Flat(read_dl4j(path).parameters), RNG.normal(size=(2, 3, 7))

    def softsign(z):
        return z / (1 + abs(z))

    y = lstm(take, x, 4, 3)
    y = lstm(take, y, 4, 3, softsign) + lstm(take, y[..., ::-1], 4, 3, softsign)[..., ::-1]
    assert_allclose(rs.load(path).run(x).y, softmax(dense(take, y, 5), 1), atol=1e-6)


def text(string):
    return struct.pack(">H", len(string)) + string.encode()


def written(array):
    layout = [2, 1, array.size, 1, 1, 0, 1, ord("c")]
    parts = ("LONG", np.array(layout, ">i8")), ("FLOAT", np.array(array, ">f4"))
    return b"".join(
        text("MIXED_DATA_TYPES") + struct.pack(">q", a.size) + text(kind) + a.tobytes() for kind, a in parts
    )


def layer(kind, nin=0, nout=0, act="Identity", **fields):
    activation = {"@class": f"org.nd4j.linalg.activations.impl.Activation{act}"}
    return {
        "@class": f"org.deeplearning4j.nn.conf.layers.{kind}",
        "nin": nin,
        "nout": nout,
        "activationFn": activation,
        **fields,
    }


def saved(folder, config, take, normaliser=b""):
    with zipfile.ZipFile(folder / "m.zip", "w") as archive:
        archive.writestr("configuration.json", json.dumps(config))
        archive.writestr("coefficients.bin", written(np.concatenate(take.taken)))
        archive.writestr("normalizer.bin", normaliser)
    return folder / "m.zip"


def test_a_network_with_a_normaliser(tmp_path):
    take, x, statistics = Flat(), RNG.normal(size=(3, 4, 9)), RNG.uniform(0.5, 2, (2, 4))
    bias, w = take(5), take(5, 4, 3, order="C")
    padded = np.pad((x - statistics[0, :, None]) / statistics[1, :, None], [(0, 0), (0, 0), (2, 0)])
    y = np.maximum(sum(w[:, :, k] @ padded[..., k : k + 9] for k in range(3)) + bias[:, None], 0)
    y = dense(take, lstm(take, y, 6)[..., -1], 2)
    layers = [
        layer("Convolution1DLayer", 4, 5, "ReLU", kernelSize=[3, 1], convolutionMode="Causal"),
        layer("recurrent.LastTimeStep", underlying=layer("LSTM", 5, 6, "TanH")),
        layer("OutputLayer", 6, 2),
    ]
    normaliser = (
        text("NORMALIZER") + struct.pack(">i", 1) + text("STANDARDIZE") + b"\0" + b"".join(map(written, statistics))
    )
    assert_allclose(
        rs.load(saved(tmp_path, {"confs": [{"layer": k} for k in layers]}, take, normaliser)).run(x).y, y, atol=1e-5
    )


def test_a_graph_of_tokens_and_features(tmp_path):
    take, tokens, static = Flat(), RNG.integers(7, size=(3, 9)), RNG.normal(size=(3, 2))
    y = lstm(take, take(7, 4)[tokens].transpose(0, 2, 1), 5, 3)
    y = dense(take, np.concatenate([y.max(2) * y.mean(2), static], 1), 3)
    vertices = {
        "embed": (layer("EmbeddingSequenceLayer", 7, 4, hasBias=False), ["tokens"]),
        "cell": (layer("GravesLSTM", 4, 5, "TanH"), ["embed"]),
        **{kind: (layer("GlobalPoolingLayer", poolingType=kind), ["cell"]) for kind in ("MAX", "AVG")},
        "both": ({"@class": "ElementWiseVertex", "op": "Product"}, ["MAX", "AVG"]),
        "side": (layer("DenseLayer", 2, 2, hasBias=False), ["static"]),
        "merge": ({"@class": "MergeVertex"}, ["both", "side"]),
        "out": (layer("OutputLayer", 7, 3), ["merge"]),
    }
    take.taken.insert(-2, np.eye(2).ravel())
    config = {"networkInputs": ["tokens", "static"], "networkOutputs": ["out"], "topologicalOrderStr": list(vertices)}
    config["vertices"] = {
        k: {"@class": "LayerVertex", "layerConf": {"layer": v}} if "nin" in v else v for k, (v, _) in vertices.items()
    }
    config["vertexInputs"] = {name: inputs for name, (_, inputs) in vertices.items()}
    assert_allclose(rs.load(saved(tmp_path, config, take)).run({"tokens": tokens, "static": static}).y, y, atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([layer("LSTM", 2, 3), layer("SelfAttentionLayer", 3, 3)], "selfattention"),
        ([layer("LSTM", 2, 2)], "take 40 parameters"),
    ],
)
def test_what_does_not_fit_is_refused(layers, message, tmp_path):
    take = Flat()
    take(72)
    with pytest.raises(ValueError, match=message):
        rs.load(saved(tmp_path, {"confs": [{"layer": k} for k in layers]}, take))
