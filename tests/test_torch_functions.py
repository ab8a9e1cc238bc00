"""What `from_torch` does with each of PyTorch's functions, with its arguments, and with what it cannot follow."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnnstream as rs

torch = pytest.importorskip("torch")
from torch.nn.utils import parametrizations, prune  # noqa: E402

import rnnstream.integrations.torch as ours  # noqa: E402

pytestmark = pytest.mark.once
nn, F = torch.nn, torch.nn.functional


class Calling(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def assert_same(model, module, *shapes):
    for shape in shapes:
        x = torch.randn(shape)
        with torch.no_grad():
            wanted = module.eval()(x.clone())
        y = model.run(x).y
        wanted = wanted[0] if isinstance(wanted, tuple) else wanted
        y = y["0"] if isinstance(y, dict) else y
        assert y.shape == wanted.shape
        assert_allclose(y, wanted, atol=2e-5, rtol=2e-5)


def written_into(x):
    y = x.new_zeros(x.size(0), x.size(1), 8)
    y[..., 1:7] = x
    y[:, :, 0] += x[:, :, 2]
    y[y < -0.5] = 3
    y[:, 1:] -= y[:, :-1].clone()
    return y.mul_(2).clamp_(max=4)


# Each takes (batch, time, 6).
PROGRAMS = [
    written_into,
    lambda x: 1 - x / 2 + 2**x + (-x) ** 2 - 3 / (x.abs() + 1) + x // 0.7 + x % 0.9,
    lambda x: ((x > 0) & ~(x >= 1) | (x < -2)).float() + (x != x.round()).long(),
    lambda x: x.sin() + x.atan() + x.erf() + x.expm1() + x.abs().log1p() + x.sign() + x.floor() + torch.atan2(x, x + 1),
    lambda x: (
        F.mish(x) + F.hardswish(x) + F.selu(x) + F.celu(x, 0.5) + F.logsigmoid(x) + F.relu6(9 * x) + F.softsign(x)
    ),
    lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.hardtanh(x) + F.tanhshrink(x) + F.softshrink(x),
    lambda x: F.glu(x) + F.normalize(x, dim=-1)[..., ::2] + F.softmin(x, -1)[..., 3:],
    lambda x: x.std(-1, keepdim=True) + x.var(dim=2, correction=0)[..., None] + x.logsumexp(-1, True) + x.amax(2, True),
    lambda x: x.norm(dim=-1) + torch.linalg.norm(x, dim=2, ord=1) + x.prod(-1) + (x > 1).any(-1) + x.min(-1).indices,
    lambda x: x.sort(-1).values + x.topk(2).values.repeat(1, 1, 3) + x.cumsum(1) + x.cumsum(-1),
    lambda x: F.one_hot(x.argmax(-1), 6) + x.gather(2, x.argsort(-1)) + x.index_select(2, torch.tensor([5, 0] * 3)),
    lambda x: torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 1.0),
    lambda x: x.unflatten(-1, (2, 3)).mT.flatten(2).flip(-1).roll(2, 2).narrow(2, 1, 4).repeat_interleave(2, dim=2),
    lambda x: torch.stack(x.unbind(2)[::2], -1).view(x.shape[0], -1, 3) + x[..., [0, 2, 1]],
    lambda x: x.diff(dim=1, prepend=x[:, :1]) + F.pad(x, (0, 0, 2, 0))[:, :-2] + x.flip(1).cumsum(1).flip(1),
    lambda x: F.pad(x.mT, (2, 1), mode="reflect").unfold(2, 4, 1).mean(-1).mT,
    lambda x: F.interpolate(F.avg_pool1d(x.mT, 2, ceil_mode=True), scale_factor=2).mT,
    lambda x: F.adaptive_avg_pool1d(x, 4).sum(1) + F.adaptive_max_pool1d(x.mT, 1).squeeze(-1)[:, :4],
    lambda x: x * torch.sin(torch.arange(x.size(1), device=x.device)[:, None] / torch.logspace(0, 2, 6)) / x.size(1),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: torch.einsum("bti,btj->btij", x, x).tril().sum(-1) @ torch.eye(6).flip(0),
    lambda x: torch.nan_to_num(x.log(), 0.5).masked_fill(x > 1, 2).addcmul(x, x, value=3).type_as(x),
    lambda x: x if x.dim() == 3 and x.size(-1) == 6 and x.is_floating_point() else None,
    lambda x: torch.stack([x[:, t] * t for t in range(x.size(1))], 1),
]
PARTS = [
    *(nn.RMSNorm(6), nn.Bilinear(6, 6, 3), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)),
    *(nn.GroupNorm(2, 6), nn.InstanceNorm1d(6, affine=True), nn.ConvTranspose1d(6, 4, 3, 2, 1, 1)),
    *(nn.Conv1d(6, 4, 3, padding=1, padding_mode="replicate"), nn.LPPool1d(2, 2), nn.Upsample(scale_factor=3)),
    *(nn.LSTM(6, 5, 2, batch_first=True, proj_size=3), nn.RNN(6, 5, bias=False, batch_first=True, bidirectional=True)),
    *(ours.LSTM(6, 5, batch_first=True), ours.GRU(6, 5, batch_first=True), ours.SRU(6, num_layers=2, batch_first=True)),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_right_at_other_sizes(program):
    module = Calling(program)
    assert_same(rs.from_torch(module, torch.zeros(2, 5, 6), time_axis=1), module, (3, 7, 6), (1, 12, 6))


@pytest.mark.parametrize("part", PARTS, ids=lambda part: type(part).__name__)
def test_a_standard_module_is_right_at_other_sizes(part):
    is_on_channels = type(part).__name__.endswith(("1d", "GroupNorm", "Upsample"))
    calls = {True: lambda x, m: m(x.mT).mT, False: lambda x, m: m(x, x) if isinstance(m, nn.Bilinear) else m(x)}
    module = Calling(calls[is_on_channels], part)
    assert_same(rs.from_torch(module, torch.zeros(2, 5, 6), time_axis=1), module, (3, 7, 6), (1, 12, 6))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.h = nn.GRU(6, 4, batch_first=True), None

    def forward(self, x):
        y, self.h = self.gru(x, self.h)
        return y


def through_a_view(x):
    y = x + 1
    y.view(x.shape[0], -1, 2, 3).mul_(2)
    return y


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Calling(lambda x: x - x.mean(0)), "rows of a batch affect each other"),
        (Calling(lambda x: x if x.sum((1, 2))[0] > 0 else -x), "rows of a batch|depends on the data"),
        (Calling(lambda x: x[x > 0]), "no fixed size"),
        (Calling(lambda x: x + torch.randn(6)), "random numbers"),
        (Calling(lambda x: x + torch.randn_like(x)), "randn_like"),
        (Calling(lambda x: F.dropout(x)), "training=True"),
        (Calling(lambda x: torch.from_numpy(x.numpy())), "numpy"),
        (Calling(lambda x: x.lgamma()), "lgamma"),
        (Calling(through_a_view), "another view"),
        (Calling(lambda x, m: m(x), nn.BatchNorm1d(5, track_running_stats=False)), "rows of a batch"),
        (Stateful(), "keeps a tensor in an attribute"),
    ],
)
def test_what_cannot_be_followed_is_refused(module, message):
    with pytest.raises(ValueError, match=message):
        rs.from_torch(module, torch.zeros(1, 5, 6), time_axis=1)
    assert getattr(module, "h", None) is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_time_is_where_the_cell_runs(batch_first):
    module = Calling(lambda x, gru: gru(x)[0].tanh(), nn.GRU(6, 4, batch_first=batch_first))
    model = rs.from_torch(module, torch.zeros(6, 6, 6))
    assert model.layout == ("NTS" if batch_first else "TNS")
    assert_same(model, module, (3, 7, 6))


def test_a_cell_that_would_forget_is_refused():
    module = Calling(lambda x, cell: cell(x), nn.GRUCell(6, 4))
    with pytest.raises(ValueError, match=r"would forget.*state=\{\}"):
        rs.from_torch(module, torch.zeros(1, 6))
    assert rs.from_torch(module, torch.zeros(1, 6), state={}).outputs == {"0": (1, 4)}


def test_a_module_without_a_batch():
    module = nn.GRU(6, 4)
    assert_same(rs.from_torch(module, torch.zeros(5, 6), time_axis=0), module, (9, 6))


def test_a_tuple_of_state_and_an_example_by_name():
    module, x = nn.LSTM(6, 4, 2), torch.randn(7, 1, 6)
    example = {"input": x[:2], "hx": (torch.zeros(2, 1, 4), torch.zeros(2, 1, 4))}
    stream = rs.from_torch(module, example, time_axis=0, state={"hx": 1}).stream()
    y, (h, c) = module(x)
    assert_allclose(
        [stream.step(frame) for frame in x[:, 0]], y[:, 0].detach().reshape(7, *stream.model.outputs["0"]), atol=1e-6
    )
    assert_allclose([stream.state["hx.0"], stream.state["hx.1"]], torch.stack([h, c]).detach(), atol=1e-6)


def test_the_model_keeps_its_own_weights_by_their_names():
    module = Calling(lambda x, m: m(x, x, x)[0], nn.MultiheadAttention(6, 2, batch_first=True))
    model, x = rs.from_torch(module, torch.zeros(2, 5, 6), time_axis=1), torch.randn(3, 8, 6)
    wanted = module(x).detach()
    nn.init.zeros_(module.parts[0].in_proj_weight)
    assert set(model.weights) == set(module.state_dict())
    assert_allclose(model.run(x).y, wanted, atol=1e-5)


def hooked(kind):
    module = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    if kind == "forward":
        module[0].forward = lambda x: 3 * x
    elif kind == "before":
        module.register_forward_pre_hook(lambda _, arguments: arguments[0] + 3)
    else:
        module[1].register_forward_hook(lambda *arguments: arguments[2] + 3)
    return module


@pytest.mark.parametrize("kind", ["forward", "before", "after"])
def test_a_hook_needs_an_example_and_is_then_followed(kind):
    with pytest.raises(TypeError, match="needs an example"):
        rs.from_torch(hooked(kind))
    module = hooked(kind)
    assert_same(rs.from_torch(module, torch.zeros(5, 2, 6), time_axis=0), module, (7, 3, 6))


def test_a_convolution_gives_pytorchs_result_in_its_layout():
    for module in nn.Conv1d(6, 4, 3), nn.Sequential(nn.Conv1d(6, 4, 3, stride=2), nn.Softmax(dim=2)):
        assert_same(rs.from_torch(module), module, (3, 6, 11))
    module = nn.Sequential(nn.Conv1d(6, 4, 3), nn.LayerNorm(4), nn.Linear(4, 2))
    with pytest.raises(TypeError, match="needs an example"):
        rs.from_torch(module)
    assert_same(rs.from_torch(module, torch.zeros(1, 6, 6)), module, (3, 6, 6))


def test_what_a_state_dict_lacks_is_passed():
    conv, norm, x = nn.Conv1d(6, 4, 3, dilation=2), nn.LayerNorm(6, eps=0.5), torch.randn(9, 2, 6)
    with pytest.raises(ValueError, match="Pass dilation="):
        rs.from_torch(conv.state_dict(), kind="Conv1d")
    wanted = conv(F.pad(x.permute(1, 2, 0), (4, 0))).permute(2, 0, 1).detach()
    assert_allclose(rs.from_torch(conv.state_dict(), kind="Conv1d", dilation=2).run(x).y, wanted, atol=1e-6)
    assert_same(rs.from_torch(norm.state_dict(), kind="LayerNorm", eps=0.5), norm, (9, 2, 6))


@pytest.mark.parametrize("change", [nn.utils.weight_norm, parametrizations.weight_norm, prune.random_unstructured])
def test_a_weight_that_is_computed_from_others(change):
    module = nn.LSTM(6, 5)
    with warnings.catch_warnings(action="ignore"):
        change(module, "weight_hh_l0", *[0.4] * (change is prune.random_unstructured))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.rand_like(parameter))
    for arguments in (module,), (module.state_dict(),), (module, torch.zeros(4, 2, 6)):
        assert_same(rs.from_torch(*arguments), module, (7, 3, 6))
    assert np.isfinite(rs.from_torch(module).weights["w_h"]).all()


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gru, self.calls, self.notes = function, torch.nn.GRU(4, 4, batch_first=True), 0, []
        self.register_buffer("memory", torch.ones(4))

    def forward(self, x):
        return self.function(self, x)


def shrinks_a_size(module, x):
    steps = fewer = x.size(1)
    fewer -= 1
    return x * steps + fewer


def activates_chunks_in_place(module, x):
    a, b = (x + 1).chunk(2, -1)
    return a.sigmoid_() * b.tanh_()


def clears_the_middle(module, x):
    y = x.clone()
    y[:, 3:-3] = 0
    return y


@pytest.mark.parametrize(
    "function",
    [
        shrinks_a_size,
        activates_chunks_in_place,
        clears_the_middle,
        lambda module, x: x.where(x > 0, -2 * x),
        lambda module, x: module.gru(x, torch.zeros(1, len(x), 4))[0],
        lambda module, x: x * (2 if isinstance(x.size(1), int) else 3),
        lambda module, x: (3 * x).to(int).masked_fill(x > 1, 2.5).float(),
    ],
)
def test_python_means_what_it_does_in_pytorch(function):
    module = Holder(function)
    model = rs.from_torch(module, torch.zeros(2, 9, 4), time_axis=1)
    for shape in (3, 12, 4), (1, 4, 4):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        np.testing.assert_allclose(model.run(x).y, module(x).detach(), atol=1e-5)


def counts_its_calls(module, x):
    module.calls += 1
    return x * module.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (counts_its_calls, "changes in 'calls'"),
        (lambda module, x: module.notes.append(x) or x, "changes in 'notes'"),
        (lambda module, x: x * module.memory.data.mul_(2), "the module's own tensors"),
        (lambda module, x: x * np.random.random(), "random numbers"),
    ],
)
def test_a_call_that_leaves_a_trace_is_refused_and_changes_nothing(function, message):
    module = Holder(function)
    with pytest.raises(ValueError, match=message):
        rs.from_torch(module, torch.zeros(2, 9, 4), time_axis=1)
    assert (module.calls, module.notes, module.memory.sum(), module.training) == (0, [], 4, True)


def test_an_initial_state_gets_no_time_axis():
    gru, x, h = torch.nn.GRU(4, 5, 2, batch_first=True), torch.randn(3, 6, 4), torch.randn(2, 3, 5)
    model = rs.from_torch(gru, (torch.zeros(2, 7, 4), torch.zeros(2, 2, 5)))
    np.testing.assert_allclose(model.run(x, {"hx": h.transpose(0, 1)[:, :, None]}).y, gru(x, h)[0].detach(), atol=1e-5)
