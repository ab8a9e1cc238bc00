"""A program run forward with a tape, and then back. `vjp`, ND4J's ops and the PyTorch modules all do it here."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine.core.records import Form
from rnnstream.graph.cells import Outer
from rnnstream.graph.program import Program
from rnnstream.graph.weights import Weight, accumulate, pull_back

# From this many steps on, packing the matrices once beats reading them in place at each step.
FEWEST_STEPS_TO_PACK = 6


class Frames(NamedTuple):
    """Which frames of a call's (time, row, feature) arrays are live. The others may hold anything, and give zeros."""

    steps: int
    lengths: Array | None = None
    mask: Array | None = None
    resets: Array | None = None
    initial: Array | None = None  # the line to which a reset returns
    threads: int = 1

    @property
    def form(self) -> Form:
        """How to hold a matrix that serves this call alone."""
        return Form.PACKED if self.steps >= FEWEST_STEPS_TO_PACK else Form.PLAIN

    def worth_gathering(self) -> Array | None:
        """The live frames, if enough are not."""
        if self.lengths is None and self.mask is None:
            return None
        live: Any = True if self.lengths is None else np.arange(self.steps)[:, None] < self.lengths
        live = live if self.mask is None else live & self.mask.view(bool)
        return live if 4 * live.sum() < 3 * live.size else None


class Pulled(NamedTuple):
    inputs: list[Array | None]  # the sequences, then those that hold for a whole one
    lines: Array
    lines_at_resets: Array | None  # for each row, the sum of the gradients that its resets stopped
    constants: dict[Weight, Array]


def record(
    program: Program, weights: Mapping[str, Array], inputs: list[Array], lines: Array, frames: Frames
) -> tuple[list[Array], list[Array]]:
    """Update `lines`, and return the outputs and the tape."""
    plan = program.adjoint.forward_schedule(lines.itemsize).load(weights, frames.form)
    results, count = plan.run(inputs, [], lines, *frames), len(program.graph.outputs)
    return results[:count], results[count:]


@cache
def _outer(threads: int) -> Outer:
    from rnnstream.engine.blas import outer_sum  # SciPy is slow to import

    return lambda a, b, out=None: outer_sum(a, b, out, threads)


def unwind(
    program: Program,
    weights: Mapping[str, Array],
    tape: list[Array],
    dys: list[Array],
    dlines: Array,
    frames: Frames,
    wants_dx: bool = True,
) -> Pulled:
    """From the gradients of the outputs and of the final lines, which it may overwrite."""
    adjoint, (rows, size), dtype = program.adjoint, dlines.shape, dlines.dtype
    schedule, ports = adjoint.backward_schedule(dtype.itemsize, wants_dx)
    if adjoint.state_size > size:
        dlines = np.concatenate([dlines, np.zeros((rows, adjoint.state_size - size), dtype)], 1)
    stopped = None if frames.resets is None else np.zeros_like(dlines)
    results = schedule.load(weights, frames.form).run(
        dys + tape, [], dlines, *frames[:4], None, frames.threads, stopped
    )
    arrays, live = dict(zip(ports, dys + tape + results, strict=True)), frames.worth_gathering()
    gradients: dict[Weight, Array]
    outer, gradients = _outer(frames.threads), {}
    for operands, compute in adjoint.totals:
        matrices = []
        for value, offset, count, stride, width, _ in operands:
            array = arrays[value] if live is None or value in schedule.collapsed else arrays[value][live]
            matrices.append(
                array.reshape(-1, stride if count > 1 else adjoint.graph.sizes[value])[:, offset : offset + width]
            )
        for constant, gradient in compute(outer, *matrices):
            if isinstance(constant, Weight):
                accumulate(
                    gradients,
                    constant,
                    gradient if gradient.shape == constant.shape else gradient.reshape(constant.shape),
                )
    dxs = [arrays[value] if wants_dx and value is not None else None for value in adjoint.dxs]
    return Pulled(dxs, dlines[:, :size], None if stopped is None else stopped[:, :size], gradients)


def by_weight(program: Program, weights: Mapping[str, Array], constants: dict[Weight, Array]) -> dict[str, Array]:
    found = pull_back(program.adjoint.recipes, constants, weights)
    return {name: found[name] if name in found else np.zeros_like(array) for name, array in weights.items()}
