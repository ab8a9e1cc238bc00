"""One direction of one layer in PyTorch's own operators, for the calls that our kernels cannot serve."""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnstream.models.recording import Frames

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Direction(NamedTuple):
    kind: str
    frames: Frames
    reverse: bool = False


def kernels_serve(*tensors: Any) -> bool:
    """Whether these are plain memory of one float type, and nothing records or transforms PyTorch's operators."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch._C._len_torch_dispatch_stack():
        return False
    return all(
        type(tensor) in PLAIN_TENSORS
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and tensor.dtype == tensors[0].dtype in (torch.float32, torch.float64)
        for tensor in tensors
    )


def run_direction(
    way: Direction, x: torch.Tensor, state: torch.Tensor, *weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """On (time, row, feature) frames and a state of c then y. `weights` are in PyTorch's order."""
    kind, frames, reverse = way
    if kind == "sru":
        y, final = sru(x, state, *weights)
        return y, final
    lengths = torch.full((x.shape[1],), frames.steps) if frames.lengths is None else torch.tensor(frames.lengths)
    time = torch.arange(frames.steps)[:, None]
    order = torch.where(time < lengths, lengths - 1 - time, time) if reverse else time
    places = order, torch.arange(x.shape[1])
    packed = pack_padded_sequence(x[places], lengths)
    # One layer in one direction, with no dropout.
    settings = (len(weights) > 3, 1, 0.0, True, False)
    if kind == "gru":
        y, final = torch.gru(packed.data, packed.batch_sizes, state[None], weights, *settings)
    else:
        outputs = weights[1].shape[1]
        hidden = state[None, :, -outputs:], state[None, :, :-outputs]
        y, last, c = torch.lstm(packed.data, packed.batch_sizes, hidden, weights, *settings)
        final = torch.cat([c, last], 2)
    return pad_packed_sequence(packed._replace(data=y))[0][places], final[0]


# Scripting keeps the loop in a trace, which would otherwise hold the example's length.
@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def sru(x: torch.Tensor, c: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    units, products = w.size(0), x @ w
    z, gates = products[:, :, :units], torch.sigmoid(products[:, :, units:] + bias)
    f, r = gates[:, :, :units], gates[:, :, units:]
    fresh, cs = (1 - f) * z, []
    for t in range(x.size(0)):
        c = f[t] * c + fresh[t]
        cs.append(c)
    return r * torch.tanh(torch.stack(cs)) + (1 - r) * x, c


@torch.overrides.wrap_torch_function(lambda *tensors: tensors)
def sru_layer(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`from_torch` sees this as one call, and so keeps it whole."""
    return sru(*tensors)  # type: ignore[no-any-return]
