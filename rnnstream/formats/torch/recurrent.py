"""PyTorch's recurrent functions, kept whole on the cell kernels, and its packed sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rnnstream.graph.cells import SIGMOID, TANH, FedBack, Gru, Lstm, Rnn, Sru
from rnnstream.graph.functions import Formula
from rnnstream.tracing import sizes
from rnnstream.tracing.constants import weights_in
from rnnstream.tracing.elementwise import apply, where
from rnnstream.tracing.indexing import arange, concatenate, stack, take
from rnnstream.tracing.layout import expand_dims, reshape, swapaxes, transpose
from rnnstream.tracing.padding import pad_along
from rnnstream.tracing.recurrences import live_steps, recur
from rnnstream.tracing.sizes import Dim
from rnnstream.tracing.tracer import UnsupportedError


@dataclass
class Packing:
    """Stands for a packed sequence's `batch_sizes`. Its data is the whole padded batch, time first."""

    lengths: Any
    steps: Dim
    rows: Dim
    ndim, dtype = 1, np.dtype(np.int64)

    @property
    def shape(self) -> tuple[Dim]:
        return (self.steps,)

    def unpacked(self, data: Any) -> Any:
        return reshape(data, [self.steps, self.rows, *data.shape[1:]])

    def packed(self, x: Any) -> Any:
        return reshape(x, [self.steps * self.rows, *x.shape[2:]])


def pack(x: Any, lengths: Any, batch_first: bool) -> tuple[Any, Packing]:
    x = swapaxes(x, 0, 1) if batch_first else x
    packing = Packing(lengths, *x.shape[:2])
    return packing.packed(x), packing


def pad(data: Any, packing: Packing, batch_first: bool, padding_value: float, total_length: Dim) -> tuple[Any, Any]:
    x, live = packing.unpacked(data), apply("less", expand_dims(arange(0, packing.steps), 1), packing.lengths)
    x = where(expand_dims(live, range(2, x.ndim)), x, padding_value)
    x = pad_along(x, 0, 0, sizes.larger(total_length - packing.steps, 0), value=padding_value)
    return swapaxes(x, 0, 1) if batch_first else x, packing.lengths


def _cell(kind: type[FedBack], act: Formula, weights: Sequence[Any]) -> FedBack:
    """From the two matrices, the two biases if it has them, and a projection if it has one."""
    w_x, w_h, *rest = (weights_in(w) for w in weights if w is not None)
    options = {"projection": transpose(rest.pop())} if len(rest) % 2 else {}
    cell = kind(w_x=transpose(w_x), w_h=transpose(w_h), activations=(SIGMOID, act, TANH), **options)
    return cell.with_two_biases(*rest) if rest else cell


def stack_of_cells(kind: type[FedBack], act: Formula, x: Any, *arguments: Any) -> tuple[Any, ...]:
    packing = arguments[0] if isinstance(arguments[0], Packing) else None
    hx, weights, _, layers, dropout, train, bidirectional, *batch_first = arguments[bool(packing) :]
    if train and dropout and layers > 1:
        raise UnsupportedError("dropout in training")
    x = packing.unpacked(x) if packing else swapaxes(x, 0, 1) if batch_first[0] else x
    live, initial = live_steps(packing.lengths, packing.steps) if packing else None, hx[::-1] if kind is Lstm else [hx]
    count, finals = len(weights) // (layers * (1 + bidirectional)), list[Any]()
    for _ in range(layers):
        ys = []
        for backwards in (False, True)[: 1 + bidirectional]:
            cell = _cell(kind, act, weights[count * len(finals) :][:count])
            y, final = recur(cell, x, [take(part, len(finals), 0) for part in initial], live, backwards)
            ys.append(y)
            finals.append(final[::-1])
        x = concatenate(ys, 2)
    y = packing.packed(x) if packing else swapaxes(x, 0, 1) if batch_first[0] else x
    return y, *(stack(parts) for parts in zip(*finals, strict=True))


def one_step(kind: type[FedBack], act: Formula, x: Any, hx: Any, *weights: Any) -> Any:
    final = recur(_cell(kind, act, weights), expand_dims(x, 0), hx[::-1] if kind is Lstm else [hx])[1]
    return tuple(final[::-1]) if kind is Lstm else final[0]


def sru(x: Any, c: Any, w: Any, bias: Any) -> tuple[Any, Any]:
    """One layer of our own PyTorch module."""
    y, (final,) = recur(Sru(w_x=weights_in(w), bias=weights_in(bias)), x, [c])
    return y, final


_KINDS: dict[str, tuple[type[FedBack], Formula]] = {"lstm": (Lstm, TANH), "gru": (Gru, TANH)}
_KINDS |= {"rnn_tanh": (Rnn, TANH), "rnn_relu": (Rnn, Formula("relu"))}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(stack_of_cells, *kind) for name, kind in _KINDS.items()},
    **{f"{name}_cell": partial(one_step, *kind) for name, kind in _KINDS.items()},
    "pack_padded_sequence": pack,
    "pad_packed_sequence": pad,
    "sru_layer": sru,
}
