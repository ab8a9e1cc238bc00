"""Our modules give what torch.nn's do under each of PyTorch's tools."""

import copy
import io

import pytest

import rnnstream as rs

torch = pytest.importorskip("torch")
modules = pytest.importorskip("rnnstream.integrations.torch")
nn, func, rnn_utils = torch.nn, torch.func, torch.nn.utils.rnn
pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]


class PlainSRU(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.weight_l0, self.bias_l0 = nn.Parameter(torch.empty(units, 3 * units)), nn.Parameter(torch.empty(2 * units))

    def forward(self, x):
        c, ys, (b_f, b_r) = 0, [], self.bias_l0.chunk(2)
        for frame in x:
            z, f, r = (frame @ self.weight_l0).chunk(3, -1)
            f, r = torch.sigmoid(f + b_f), torch.sigmoid(r + b_r)
            c = f * c + (1 - f) * z
            ys.append(r * torch.tanh(c) + (1 - r) * frame)
        return torch.stack(ys), c


class Net(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.front, self.rnn = nn.Linear(3, 4), rnn

    def forward(self, x):
        return self.rnn(self.front(x))[0]


def pair(kind, **options):
    """Our module and PyTorch's, with the same weights."""
    torch.manual_seed(0)
    ours = Net(getattr(modules, kind)(4, 4, **options))
    theirs = Net(PlainSRU(4) if kind == "SRU" else getattr(nn, kind)(4, 4, **options))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def in_onnx_runtime(file, x):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


# TorchScript is private from PyTorch 2.16 on, but the torch extra allows releases in which it is not.
def traced(net, x):
    with torch.no_grad():
        return torch.jit._trace.trace(net, torch.zeros(5, 2, 3))(x)


def legacy_onnx(net, x):
    file = io.BytesIO()
    with torch.no_grad():
        example = (torch.zeros(5, 2, 3),)
        torch.onnx.export(net, example, file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "time"}})
    return in_onnx_runtime(file.getvalue(), x)


def default_onnx(net, x):
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(net.eval(), (torch.zeros_like(x),), verbose=False)
    return in_onnx_runtime(program.model_proto.SerializeToString(), x)


def penalty(net, x):
    (dx,) = torch.autograd.grad(net(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *net.parameters()])


def func_grad(net, x):
    return func.grad(lambda weights: func.functional_call(net, weights, (x,)).square().sum())(
        dict(net.named_parameters())
    )


def forward_mode(net, x):
    with torch.autograd.forward_ad.dual_level(), torch.backends.mkldnn.flags(enabled=False):
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(net(dual)).tangent


def autocast(net, x):
    with torch.autocast("cpu"), torch.backends.mkldnn.flags(enabled=False):
        return net(x).bfloat16()


def checkpointed(net, x):
    y = torch.utils.checkpoint.checkpoint(net, x.requires_grad_(), use_reentrant=False)
    return torch.autograd.grad(y.sum(), x)


def on_cuda(net, x):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return net.cuda()(x.cuda())


TOOLS = {
    "trace": traced,
    "script": lambda net, x: torch.jit._script.script(net)(x),
    "legacy onnx": legacy_onnx,
    "default onnx": default_onnx,
    "export": lambda net, x: torch.export.export(net, (torch.zeros_like(x),)).module()(x),
    "compile": lambda net, x: torch.compile(net, backend="eager")(x),
    "fx": lambda net, x: torch.fx.symbolic_trace(net)(x),
    "make_fx": lambda net, x: torch.fx.experimental.proxy_tensor.make_fx(net)(torch.zeros_like(x))(x),
    "func.grad": func_grad,
    "func.jacrev": lambda net, x: func.jacrev(net.double())(x.double()),
    "forward mode": forward_mode,
    "penalty": penalty,
    "batched gradients": lambda net, x: torch.autograd.functional.jacobian(net.double(), x.double(), vectorize=True),
    "checkpoint": checkpointed,
    "autocast": autocast,
    "half": lambda net, x: net.bfloat16()(x.bfloat16()),
    "meta": lambda net, x: list(net.to("meta")(x.to("meta")).shape),
    "deepcopy": lambda net, x: copy.deepcopy(net)(x),
    "cuda": on_cuda,
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_lstm_and_gru(kind, tool):
    (ours, theirs), x = pair(kind, num_layers=2, bidirectional=True), torch.randn(7, 2, 3)
    torch.testing.assert_close(TOOLS[tool](ours, x.clone()), TOOLS[tool](theirs, x.clone()))


@pytest.mark.parametrize("tool", TOOLS)
def test_the_sru_is_right_or_raises(tool):
    (ours, theirs), x = pair("SRU"), torch.randn(7, 2, 3)
    if tool in ("script", "fx"):
        with pytest.raises((RuntimeError, torch.fx.proxy.TraceError)):
            TOOLS[tool](ours, x)
        return
    # A trace of the plain loop would hold the example's length.
    wanted = theirs(x) if tool in ("trace", "legacy onnx") else TOOLS[tool](theirs, x.clone())
    tolerance = {"atol": 0.03, "rtol": 0} if tool in ("autocast", "half") else {}
    torch.testing.assert_close(TOOLS[tool](ours, x.clone()), wanted, **tolerance)


@pytest.mark.parametrize(("kind", "options"), [("LSTM", {"proj_size": 3}), ("LSTM", {"bias": False}), ("GRU", {})])
def test_second_derivatives_through_packed_sequences_and_tied_weights(kind, options):
    def derivatives(net):
        rnn = net.rnn.double()
        rnn.weight_ih_l0_reverse = rnn.weight_ih_l0
        x = torch.randn(5, 3, 4, generator=torch.manual_seed(1), dtype=torch.float64, requires_grad=True)
        packed = rnn_utils.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
        y, state = rnn(packed, rnn(packed)[1])
        loss = y.data.square().sum() + state[-1].square().sum()
        first = torch.autograd.grad(loss, [x, *rnn.parameters()], create_graph=True)
        return first, torch.autograd.grad(sum(d.square().sum() for d in first), [x, *rnn.parameters()])

    torch.testing.assert_close(*map(derivatives, pair(kind, bidirectional=True, **options)))


def test_plain_calls_do_run_on_our_kernels(monkeypatch):
    for name in ("lstm", "gru"):
        monkeypatch.setattr(torch._VF, name, None, raising=False)
        monkeypatch.setattr(torch, name, None)
    for kind in ("LSTM", "GRU"):
        module, x = getattr(modules, kind)(3, 4), torch.randn(5, 2, 3)
        module(x)[0].sum().backward()
        torch.testing.assert_close(module(x)[0], torch.from_numpy(rs.from_torch(module).run(x).y))
