"""One recurrent stack and its input, in the form that each runtime wants."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnstream as rs
from benchmarks.peers import ONNX_PEERS, Peer

torch.set_num_threads(1)
# ONNX's gates, as blocks of PyTorch's.
ONNX_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
TO_LAYOUT = {"TNS": (0, 1, 2), "NTS": (1, 0, 2), "NST": (1, 2, 0)}


class TorchSRU(torch.nn.Module):
    """The best that PyTorch's own operators can do: only one multiply-add is left in the time loop."""

    def __init__(self, size: int, depth: int) -> None:
        super().__init__()
        self.w = torch.nn.ParameterList(torch.randn(size, 3 * size) / size**0.5 for _ in range(depth))
        self.bias = torch.nn.ParameterList(torch.randn(2 * size) / size**0.5 for _ in range(depth))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for w, bias in zip(self.w, self.bias, strict=True):
            products, size = x @ w, len(w)
            f, r = torch.sigmoid(products[..., size:] + bias).chunk(2, -1)
            c, cs = torch.zeros_like(x[0]), []
            for f_t, fresh in zip(f, (1 - f) * products[..., :size], strict=True):
                c = torch.addcmul(fresh, f_t, c)
                cs.append(c)
            x = torch.lerp(x, torch.tanh(torch.stack(cs)), r)
        return x, c


@dataclass(frozen=True)
class Case:
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    depth: int = 1
    bidirectional: bool = False
    ragged: bool = False
    layout: str = "TNS"
    dtype: str = "float32"

    def __str__(self) -> str:
        notes = [f"depth {self.depth}"] * (self.depth > 1) + ["bidirectional"] * self.bidirectional
        notes += ["ragged"] * self.ragged + [v for v in (self.layout, self.dtype) if v not in ("TNS", "float32")]
        return ", ".join([str(self.steps), str(self.batch), str(self.inputs), str(self.hidden), *notes])

    @cached_property
    def module(self) -> torch.nn.Module:
        torch.manual_seed(0)
        if self.cell == "SRU":
            module = TorchSRU(self.hidden, self.depth)
        else:
            module = getattr(torch.nn, self.cell)(
                self.inputs, self.hidden, self.depth, bidirectional=self.bidirectional
            )
        return module.to(getattr(torch, self.dtype))

    @cached_property
    def model(self) -> rs.Layer:
        if self.cell == "SRU":
            layers = [rs.SRU(w, b, dtype=self.dtype) for w, b in zip(self.module.w, self.module.bias, strict=True)]
            return rs.Sequential(*layers, layout=self.layout)
        return rs.from_torch(self.module, dtype=self.dtype, layout=self.layout)

    @cached_property
    def x(self) -> np.ndarray:
        """In the case's layout."""
        x = np.random.default_rng(0).standard_normal((self.steps, self.batch, self.inputs)).astype(self.dtype)
        return np.ascontiguousarray(x.transpose(TO_LAYOUT[self.layout]))

    @cached_property
    def lengths(self) -> np.ndarray | None:
        if not self.ragged:
            return None
        lengths = np.linspace(self.steps, max(1, self.steps // 10), self.batch).round().astype(np.int32)
        return np.random.default_rng(0).permutation(lengths)

    @property
    def multiply_adds(self) -> int:
        frames = self.steps * self.batch if self.lengths is None else int(self.lengths.sum())
        return frames * sum(w.size for w in self.model.weights.values() if w.ndim == 2)

    def torch_forward(self, x: torch.Tensor, module: torch.nn.Module | None = None) -> torch.Tensor:
        module = module or self.module
        if self.layout != "TNS":
            x = x.permute(*np.argsort(TO_LAYOUT[self.layout]))
        if self.lengths is None:
            y = module(x)[0]
        elif self.cell == "SRU":
            y = module(x)[0] * torch.from_numpy(np.arange(self.steps)[:, None] < self.lengths)[..., None]
        else:
            packed = pack_padded_sequence(x, torch.from_numpy(self.lengths), enforce_sorted=False)
            y = pad_packed_sequence(module(packed)[0])[0]
        return y if self.layout == "TNS" else y.permute(*TO_LAYOUT[self.layout])

    def peers(self) -> dict[str, Peer]:
        """Call them in `torch.inference_mode()`."""
        x = torch.from_numpy(self.x)
        peers = {"PyTorch": Peer(lambda: self.torch_forward(x), self.torch_forward(x).detach().numpy())}
        if self.steps == 1 and self.depth == 1 and self.cell != "SRU" and not self.bidirectional:
            cell = getattr(torch.nn, self.cell + "Cell")(self.inputs, self.hidden, dtype=x.dtype)
            cell.load_state_dict({k.removesuffix("_l0"): v for k, v in self.module.state_dict().items()})
            frame = x.reshape(self.batch, self.inputs)
            state = cell(frame)
            peers["PyTorch"] = Peer(
                lambda: cell(frame, state), (state[0] if self.cell == "LSTM" else state).detach().numpy()
            )
        if self.dtype == "float32":
            model, feeds = self.onnx_model()
            peers.update({name: make(model, feeds) for name, make in ONNX_PEERS.items()})
        return peers

    def onnx_model(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        graph = OnnxBuilder(self)
        x = "x" if self.layout == "TNS" else graph.node("Transpose", "x", perm=np.argsort(TO_LAYOUT[self.layout]))
        for layer in range(self.depth):
            x = graph.sru(x, layer) if self.cell == "SRU" else graph.recurrent(x, layer)
        if self.layout != "TNS":
            x = graph.node("Transpose", x, perm=TO_LAYOUT[self.layout])
        return graph.finish(x), graph.feeds


class OnnxBuilder:
    def __init__(self, case: Case) -> None:
        self.case, self.nodes, self.constants, self.states = case, [], [], []
        self.feeds = {"x": case.x}
        self.weights = {name: value.numpy() for name, value in case.module.state_dict().items()}

    def node(self, op: str, *inputs: str | np.ndarray, outputs: int = 1, **attributes: object) -> str | list[str]:
        names = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.name(value) for value in inputs], names, **attributes))
        return names if outputs > 1 or op == "Split" else names[0]

    def name(self, value: str | np.ndarray) -> str:
        if isinstance(value, np.ndarray):
            self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
            return self.constants[-1].name
        return value

    def state_input(self, directions: int) -> str:
        name = f"state{len(self.feeds)}"
        self.feeds[name] = np.zeros((directions, self.case.batch, self.case.hidden), np.float32)
        return name

    def recurrent(self, x: str, layer: int) -> str:
        case, order = self.case, ONNX_ORDER[self.case.cell]
        suffixes = ["", "_reverse"][: 1 + case.bidirectional]

        def stacked(part: str) -> np.ndarray:
            blocks = [np.split(self.weights[f"{part}_l{layer}{suffix}"], len(order)) for suffix in suffixes]
            return np.stack([np.concatenate([direction[gate] for gate in order]) for direction in blocks])

        bias = np.concatenate([stacked("bias_ih"), stacked("bias_hh")], axis=1)
        if case.ragged:
            self.feeds["lengths"] = case.lengths
        initial = [self.state_input(len(suffixes)) for _ in range(2 if case.cell == "LSTM" else 1)]
        y, *states = self.node(
            case.cell,
            *(x, stacked("weight_ih"), stacked("weight_hh"), bias, "lengths" if case.ragged else "", *initial),
            outputs=1 + len(initial),
            hidden_size=case.hidden,
            direction="bidirectional" if case.bidirectional else "forward",
            **({"linear_before_reset": 1} if case.cell == "GRU" else {}),
        )
        self.states += states
        if not case.bidirectional:
            return y if layer == case.depth - 1 and case.layout == "TNS" else self.node("Squeeze", y, np.array([1]))
        return self.node("Reshape", self.node("Transpose", y, perm=[0, 2, 1, 3]), np.array([0, 0, -1]))

    def sru(self, x: str, layer: int) -> str:
        case, node = self.case, self.node
        bias = np.concatenate([np.zeros(case.hidden, np.float32), self.weights[f"bias.{layer}"]])
        z, f, r = node("Split", node("Add", node("MatMul", x, self.weights[f"w.{layer}"]), bias), outputs=3, axis=2)
        f, r = node("Sigmoid", f), node("Sigmoid", r)
        fresh = node("Sub", z, node("Mul", f, z))
        cs = [self.state_input(1)]
        for f_t, fresh_t in zip(*(node("Split", v, outputs=case.steps, axis=0) for v in (f, fresh)), strict=True):
            cs.append(node("Add", node("Mul", f_t, cs[-1]), fresh_t))
        self.states.append(cs[-1])
        y = node("Add", x, node("Mul", r, node("Sub", node("Tanh", node("Concat", *cs[1:], axis=0)), x)))
        if case.ragged:
            y = node("Mul", y, (np.arange(case.steps)[:, None] < case.lengths)[..., None].astype(np.float32))
        return y

    def finish(self, y: str) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in [y, *self.states]]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
