"""Each ND4J op beside PyTorch's nearest call."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.timing import Call, header, number, race, ratio, row
from rnnstream import ops

CELL_SHAPES = [(1, 1, 64, 64), (1, 3, 5, 7), (1, 2, 256, 256), (1, 16, 100, 200), (1, 1, 512, 512), (1, 128, 512, 512)]
SEQUENCE_SHAPES = [(1, 1, 16, 16), (5, 3, 33, 65), (8, 2, 512, 512), (200, 1, 128, 128), (100, 32, 128, 128)]


def torch_call(case: Case, backward: bool, single_step: bool) -> Call:
    x = torch.from_numpy(case.x)
    module, forward, inputs = case.module, lambda: case.torch_forward(x), [x]
    if single_step and case.cell != "SRU":
        module, x = getattr(torch.nn, case.cell + "Cell")(case.inputs, case.hidden, dtype=x.dtype), x[0]
        state = torch.zeros(case.batch, case.hidden, dtype=x.dtype)
        inputs = [x, state]  # our op returns the state's gradient too
        forward = (lambda: module(x, (state, state))[0]) if case.cell == "LSTM" else (lambda: module(x, state))
    if not backward:
        return forward
    targets = [*(tensor.requires_grad_() for tensor in inputs), *module.parameters()]
    dy = torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), targets, dy)


def op_call(name: str, case: Case) -> Call:
    """The op on weights of the case's sizes. tests/test_ops.py checks what it computes."""
    rng, x, inputs, units = np.random.default_rng(0), case.x, case.inputs, case.hidden

    def draw(*shape: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / units**0.5).astype(case.dtype)

    state, op = draw(case.batch, units), getattr(ops, name)
    dy = draw(*[{"T": case.steps, "N": case.batch, "S": units}[axis] for axis in case.layout])
    frame = x.reshape(case.batch, inputs) if case.steps == 1 else None
    if name.startswith("lstm_layer"):
        weights = ops.LSTMLayerWeights(draw(inputs, 4 * units), draw(units, 4 * units), draw(4 * units))
        config, extra = ops.LSTMLayerConfig(case.layout), {"dl_dh": dy} if name.endswith("bp") else {}
        return lambda: op(x, weights, config, max_ts_length=case.lengths, **extra)
    if name.startswith("lstm"):
        weights = ops.LSTMWeights(draw(inputs + units, 4 * units), bias=draw(4 * units))
        config = ops.LSTMConfiguration(data_format=case.layout)
        return (
            (lambda: op(x, weights, config))
            if name == "lstm_block"
            else (lambda: op(frame, state, state, weights, config))
        )
    if name.startswith("gru_cell"):
        weights = ops.GRUWeights(
            draw(inputs + units, 2 * units), draw(inputs + units, units), draw(2 * units), draw(units)
        )
        return (
            (lambda: op(frame, state, weights))
            if name == "gru_cell"
            else (lambda: op(frame, state, weights, dl_dh=state))
        )
    if name.startswith("gru"):
        arguments = (x, state, draw(inputs, 3 * units), draw(units, 3 * units), draw(3 * units), dy)
        return (lambda: op(*arguments[:-1])) if name == "gru" else (lambda: op(*arguments))
    weights = ops.SRUWeights(draw(units, 3 * units), draw(2 * units))
    if name == "sru_bp":
        c = ops.sru(x, state, weights).c
        return lambda: op(x, state, weights, c, state, dy)
    return lambda: op(x if name == "sru" else frame, state, weights)


def op_case(name: str, shape: tuple[int, int, int, int], dtype: str = "float32") -> Case:
    steps, batch, inputs, units = shape
    cell = name.split("_")[0].upper()
    layout = "NST" if name in ("sru", "sru_bp") else "TNS"
    return Case(cell, steps, batch, units if cell == "SRU" else inputs, units, layout=layout, dtype=dtype)


def time_op(name: str, case: Case, timer: Callable[..., dict[str, float]] = race) -> dict[str, float]:
    backward = name.endswith("bp")
    calls = {"PyTorch": torch_call(case, backward, "cell" in name), "ours": op_call(name, case)}
    with torch.inference_mode(not backward):
        return timer(calls)


def main() -> None:
    for names, shapes in (
        (("lstm_cell", "gru_cell", "sru_cell", "gru_cell_bp"), CELL_SHAPES),
        (("lstm_block", "lstm_layer", "gru", "sru", "lstm_layer_bp", "gru_bp", "sru_bp"), SEQUENCE_SHAPES),
    ):
        titles = [", ".join(map(str, shape)) for shape in shapes]
        header("ND4J ops: microseconds and ratio to PyTorch, by T, batch, in, hidden", "Op", *titles)
        for name in names:
            results = [time_op(name, op_case(name, shape)) for shape in shapes]
            row(name, *(f"{number(t['ours'])}, {ratio(t['PyTorch'] / t['ours'])}" for t in results))
