"""Gradients against PyTorch's, and layers as PyTorch modules."""

import inspect
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_activations import ELEMENTWISE
from test_gradients import check_gradients
from zoo import EVERY, build, normal

import rnnstream as rs
from rnnstream import ops

torch = pytest.importorskip("torch")
from torch_modules import CASES  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def check_against_autograd(module, arguments, model):
    arrays = dict(
        zip(inspect.signature(module.forward).parameters, (x.detach().numpy() for x in arguments), strict=True)
    )
    (y, _), pullback = model.vjp(arrays)
    dy = {k: normal(*a.shape) for k, a in (y if isinstance(y, dict) else {"0": y}).items()}
    ours = pullback(dy if isinstance(y, dict) else dy["0"])
    inputs = {name: x.requires_grad_() for name, x in zip(arrays, arguments, strict=True) if x.is_floating_point()}
    results, targets = module(*arguments), inputs | dict(module.named_parameters())
    results = results if isinstance(results, tuple) else [results]
    loss = sum((a * torch.tensor(d)).sum() for a, d in zip(results, dy.values(), strict=True))
    found = ours.weights | (ours.x if isinstance(ours.x, dict) else {next(iter(arrays)): ours.x})
    for name, wanted in zip(targets, torch.autograd.grad(loss, list(targets.values()), allow_unused=True), strict=True):
        if wanted is not None and wanted.any():
            # PyTorch holds the row for padding_idx still.
            found[name] = found[name] * (wanted.numpy() != 0) if name == "embed.weight" else found[name]
            assert_allclose(found[name], wanted, atol=2e-4 * max(1, wanted.abs().max()), err_msg=name)


@pytest.mark.once
@pytest.mark.parametrize("kind", [k for k in CASES if "state" not in k.options], ids=lambda kind: kind.__name__)
def test_modules_as_people_write_them(kind):
    torch.manual_seed(0)
    module = kind().eval()
    check_against_autograd(
        module, module.example(3, 24), rs.from_torch(module, module.example(2, 16), **module.options)
    )


class Drawn(nn.Module):
    """A random graph on (batch, time, 4)."""

    def __init__(self, seed):
        super().__init__()
        rng, self.parts = np.random.default_rng(seed), nn.ModuleList()
        self.initial = nn.Parameter(torch.randn(1, 1, 4))

        def along_time(part):
            return lambda a, b: part(a.transpose(1, 2)).transpose(1, 2)

        def cell(part):
            return lambda a, b: part(a)[0][..., -4:]

        def size(most):
            return int(rng.integers(1, most + 1))

        kinds = [
            lambda: (p := nn.Linear(8, 4), lambda a, b: p(torch.cat([a, a.sin()], -1)).tanh()),
            lambda: (p := nn.LayerNorm(4), lambda a, b: p(a) * b.mean(1, keepdim=True)),
            lambda: (p := nn.LSTM(4, 4, batch_first=True, bidirectional=size(2) == 1), cell(p)),
            lambda: (p := nn.GRU(4, 4, batch_first=True), lambda a, b: p(a, b[:, -1][None].contiguous())[0]),
            lambda: (p := nn.RNN(4, 4, batch_first=True), lambda a, b: p(a, self.initial.expand(1, len(a), 4))[0]),
            lambda: (p := nn.GRU(2, 2, batch_first=True), lambda a, b: p(a.reshape(-1, 2, 2))[0].reshape(a.shape)),
            lambda: (p := nn.Conv1d(4, 4, size(3), size(2), size(4) - 1, size(2), 2 ** (size(3) - 1)), along_time(p)),
            lambda: (p := nn.ConvTranspose1d(4, 4, 1 + size(3), 2), along_time(p)),
            lambda: (p := nn.MaxPool1d(2), along_time(p)),
            lambda: (p := nn.PReLU(), lambda a, b: p(a.cumsum(1)) / 4 + b.amax(1, keepdim=True)),
            lambda: (nn.Identity(), lambda a, b: a.softmax(1) * 9 + a.flip(-1) / (2 + a.cos())),
        ]
        self.steps = []
        for index in range(5):
            part, step = kinds[rng.integers(len(kinds))]()
            self.parts.append(part)
            self.steps.append((step, rng.integers(index + 1)))

    def forward(self, x):
        values = [x]
        for step, other in self.steps:
            values.append(step(values[-1], values[other]))
        return values[-1]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    torch.manual_seed(seed)
    module = Drawn(seed).eval()
    model = rs.from_torch(module, torch.zeros(2, 160, 4), time_axis=1)
    check_against_autograd(module, (torch.randn(3, 150 + seed, 4),), model)


def masked():
    cells = [
        rs.LSTM.random(5, 5, initial_state={"c": normal(5), "y": normal(5)}),
        rs.GRU.random(5, 5),
        rs.SRU.random(5),
    ]
    return rs.Sequential(rs.Masking(), rs.Bidirectional(*cells[:2], "mean"), *cells, rs.Last())


OTHERS = {
    "masked": masked,
    "activations": lambda: rs.Sequential(rs.Dense.random(5, 5), *(rs.Residual(rs.Activation(*a)) for a in ELEMENTWISE)),
    "nd4j": lambda: ops.GRUWeights(normal(9, 8), normal(9, 4)).to_layer(),
}


@pytest.mark.once
@pytest.mark.parametrize("layout", ["TNS", "NST"])
@pytest.mark.parametrize("name", [*EVERY, *OTHERS])
def test_to_torch_and_back(name, layout):
    model = (
        (OTHERS[name]() if name in OTHERS else build(name, 5, 7).model).with_layout(layout).with_precision("float64")
    )
    x = (normal(9, 3, 5) * (normal(9, 3, 1) > -0.5)).astype(float)
    x, module = x if layout == "TNS" else x.transpose(1, 2, 0), model.to_torch()
    assert_allclose(module(torch.tensor(x)).detach(), model.run(x).y, rtol=1e-9, atol=1e-9)
    module(torch.tensor(x)).sum().backward()
    torch.optim.Adam(module.parameters(), 0.01).step()
    assert_allclose(rs.from_torch(module).run(x).y, module(torch.tensor(x)).detach(), rtol=1e-9, atol=1e-9)


def tagger():
    both = rs.Bidirectional(rs.LSTM.random(4, 3), rs.GRU.random(4, 3))
    return rs.Sequential(rs.Embedding.random(7, 4), rs.Conv1d.random(4, 4), both, rs.LayerNorm.random(6), layout="NTS")


@pytest.mark.once
def test_to_torch_uses_stock_modules_and_exports(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), tagger()
    module, tokens = model.to_torch().eval(), np.arange(36).reshape(3, 12) % 7
    assert {nn.LSTM, nn.GRU, nn.Conv1d, nn.Embedding, nn.LayerNorm} < set(map(type, module.modules()))
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 1: "t"}}, "dynamo": False}
        torch.onnx.export(module, torch.zeros(1, 5, dtype=int), tmp_path / "m.onnx", **options)
    assert_allclose(
        runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": tokens})[0], model.run(tokens).y, atol=1e-4
    )


@pytest.mark.once
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_to_torch_on_a_gpu():
    model, tokens = tagger(), np.arange(36).reshape(3, 12) % 7
    assert_allclose(model.to_torch().cuda()(torch.tensor(tokens).cuda()).detach().cpu(), model.run(tokens).y, atol=1e-2)


def test_resets_pass_their_gradient_to_a_learnt_initial_state():
    module, x = Drawn(0), normal(3, 9, 4)
    module.parts, module.steps = (
        nn.GRU(4, 4, batch_first=True),
        [(lambda a, b: module.parts(a, module.initial.expand(1, a.size(0), 4))[0], 0)],
    )
    model = rs.from_torch(module, torch.tensor(x), time_axis=1)
    assert "initial" in model.weights
    check_gradients(model, x, resets=normal(3, 9) > 0.5)


def test_an_imported_model_takes_another_layout():
    model, x = rs.from_torch(nn.GRU(3, 3, batch_first=True), torch.zeros(2, 5, 3)), normal(3, 3, 3)
    assert_allclose(
        model.with_layout("TNS").run(x).y["0"], model.run(x.swapaxes(0, 1)).y["0"].swapaxes(0, 1), atol=1e-6
    )
