import numpy as np
import pytest
from numpy.testing import assert_allclose
from zoo import normal

import rnnstream as rs

torch = pytest.importorskip("torch")
nn, rnn_utils = torch.nn, torch.nn.utils.rnn
modules = pytest.importorskip("rnnstream.integrations.torch")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

OPTIONS = [{}, {"num_layers": 3, "bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
STACKS = [(kind, options) for kind in ("LSTM", "GRU") for options in OPTIONS]
STACKS.append(("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True}))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(actual, expected, atol=1e-5):
    assert_allclose(torch.as_tensor(actual).detach(), expected.detach(), atol=atol, rtol=atol)


@pytest.mark.parametrize(
    ("kind", "options"), [*STACKS, ("RNN", {}), ("RNN", {"nonlinearity": "relu", "num_layers": 2})]
)
def test_modules_and_their_state_dicts_convert(kind, options):
    module, x = getattr(nn, kind)(5, 7, **options), torch.randn(4, 6, 5, requires_grad=True)
    expected, final = module(x)
    model = rs.from_torch(module)
    (y, state), pullback = model.vjp(x)
    close(model.run(x).y, expected)
    close(np.stack([v for name, v in state.items() if name.endswith("y")]), final[0] if kind == "LSTM" else final)
    close(pullback(y).x, torch.autograd.grad(expected, x, expected)[0])
    saved = {"rnn." + name: value for name, value in module.state_dict().items()} | {"head.weight": x}
    bare = rs.from_torch(saved, prefix="rnn", nonlinearity=getattr(module, "nonlinearity", None), layout=model.layout)
    close(bare.run(x).y, expected)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cells_convert(kind):
    cell, state = getattr(nn, kind)(5, 7), None
    stream = rs.from_torch(cell).stream(2)
    for x in torch.randn(4, 2, 5):
        state = cell(x, state)
        close(stream.step(x), state[0] if kind == "LSTMCell" else state)


def test_a_list_of_modules_converts():
    embed, conv, lstm = nn.Embedding(9, 4), nn.Conv1d(4, 5, 3, dilation=2, padding=4), nn.LSTM(5, 6, batch_first=True)
    activations = [nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Hardsigmoid(), nn.Softplus(), nn.Tanh(), nn.Dropout()]
    head = nn.Sequential(nn.LayerNorm(6, eps=0.1), *activations, nn.Linear(6, 3), nn.LogSoftmax(-1)).eval()
    tokens = torch.randint(9, (2, 8))
    expected = head(lstm(conv(embed(tokens).mT)[..., :8].mT)[0])
    close(rs.from_torch([embed, conv, lstm, head]).run(tokens).y, expected)
    close(rs.from_torch([embed, conv, lstm, rs.Last(), head]).run(tokens).y, expected[:, -1])


class Custom(nn.LSTM):
    pass


def without(key):
    return {name: value for name, value in nn.GRU(2, 3, 3).state_dict().items() if name != key}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: Custom(2, 3), "needs an example"),
        (lambda: nn.GELU(), "no layer for GELU"),
        (lambda: [nn.Conv1d(2, 3, 3, padding=1)], "no layer for Conv1d"),
        (lambda: nn.RNN(2, 3).state_dict(), "nonlinearity="),
        (lambda: nn.Embedding(2, 3).state_dict(), "kind="),
        (lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)).state_dict(), r"prefix=.*\['0', '1'\]"),
        (lambda: without("bias_hh_l1"), "lacks 'bias_hh_l1'"),
        (lambda: without("weight_ih_l2"), "lacks 'weight_ih_l2'"),
        (lambda: without("") | {"weight_hh_l0_mask": normal(9, 3)}, "fit nowhere.*weight_hh_l0_mask"),
    ],
)
def test_what_cannot_be_converted_is_refused(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rs.from_torch(source())


def test_truncated_backprop_matches_a_detached_state():
    module, x = nn.LSTM(3, 4), torch.randn(10, 2, 3)
    y = module(x[5:], [part.detach() for part in module(x[:5])[1]])[0]
    y.sum().backward()
    model = rs.from_torch(module)
    gradients = model.vjp(x[5:], model.run(x[:5]).state)[1](np.ones(y.shape)).weights
    for ours, theirs in (("w_x", "weight_ih_l0"), ("w_h", "weight_hh_l0"), ("bias", "bias_hh_l0")):
        close(gradients[ours].T, getattr(module, theirs).grad)


@pytest.mark.parametrize("form", ["batch", "single", "packed", "sorted"])
@pytest.mark.parametrize(("kind", "options"), STACKS)
def test_our_modules_replace_torchs(kind, options, form):
    theirs, ours = getattr(nn, kind)(5, 7, **options), getattr(modules, kind)(5, 7, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn((8, 5) if form == "single" else (8, 8, 5), requires_grad=True)
    final = theirs(x)[1]
    initial = [torch.randn_like(part).requires_grad_() for part in (final if kind == "LSTM" else [final])]

    def call(module):
        given, lengths = x, [3, 8, 1, 5, 5, 2, 7, 4]
        if form in ("packed", "sorted"):
            lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
            given = rnn_utils.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=form == "sorted")
        y, state = module(given, tuple(initial) if kind == "LSTM" else initial[0])
        return [y if given is x else rnn_utils.pad_packed_sequence(y)[0], *(state if kind == "LSTM" else [state])]

    def with_gradients(module):
        outputs = call(module)
        loss = sum((output**2).sum() for output in outputs)
        return [*outputs, *torch.autograd.grad(loss, [x, *initial, *module.parameters()])]

    expected = with_gradients(theirs)
    with torch.no_grad():
        inferred = call(ours)
    for actual, wanted in [*zip(with_gradients(ours), expected, strict=True), *zip(inferred, expected, strict=False)]:
        close(actual, wanted, 1e-4)


def test_dropout_acts_between_layers_in_training_only():
    module, x = modules.GRU(3, 16, 2, dropout=0.5), torch.randn(4, 3)
    assert not torch.equal(module(x)[0], module(x)[0])
    close(rs.from_torch(module).run(x).y, module.eval()(x)[0])


def test_the_sru_module_has_right_gradients_and_converts():
    module = modules.SRU(4, num_layers=2, batch_first=True).double()
    x, c = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5, 4), (2, 3, 4)))
    names = dict(module.named_parameters())

    def call(x, c, *weights):
        return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), (x, c))

    assert torch.autograd.gradcheck(call, (x, c, *names.values()))
    close(rs.from_torch(module).run(x).y, module(x)[0])


def test_our_modules_refuse_what_torchs_do():
    module = modules.LSTM(3, 4)
    with pytest.raises(RuntimeError, match="3 features"):
        module(torch.ones(2, 5))
    with pytest.raises((RuntimeError, ValueError), match="dtype"):
        module(torch.ones(2, 3).double())
    module.bias_ih_l0 = nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match=r"bias_ih must have shape \(16,\)"):
        module(torch.ones(2, 3))
