"""A model from a module's own forward and an example of its arguments."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product, zip_longest
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from rnnstream.common.arrays import FLOAT64, Array, as_count
from rnnstream.formats.torch.capture import Capture, StaleError, Traced, as_array
from rnnstream.formats.torch.isolation import evaluation_copy
from rnnstream.formats.torch.recurrent import Packing
from rnnstream.graph.temporal import Recur, Window
from rnnstream.models.model import Model
from rnnstream.tracing.layout import as_operand
from rnnstream.tracing.pairing import ForgetsError, check_remembers, choose_pairs
from rnnstream.tracing.source import Input, Source, Trace
from rnnstream.tracing.tensor import Operand, Tensor
from rnnstream.tracing.tracer import BatchError, Tracer, active
from rnnstream.tracing.walk import InconsistentError

MOST_CHOICES = 16


class Example:
    """The arguments of forward. Each tensor is an input, named after its parameter and its place within that."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        args, kwargs = (
            ((), example)
            if isinstance(example, Mapping)
            else (example if isinstance(example, tuple) else (example,), {})
        )
        self.signature = inspect.signature(module.forward)
        try:
            self.trees = {k: tree_flatten(v) for k, v in self.signature.bind(*args, **kwargs).arguments.items()}
        except TypeError as error:
            raise TypeError(f"The example does not fit {type(module).__name__}.forward: {error}.") from None
        self.names: dict[str, dict[int, str]] = {}
        self.arrays: dict[str, Array] = {}
        for argument, (leaves, _) in self.trees.items():
            places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | np.ndarray)]
            self.names[argument] = {k: argument if len(leaves) == 1 else f"{argument}.{k}" for k in places}
            self.arrays |= {name: as_array(torch.as_tensor(leaves[k])) for k, name in self.names[argument].items()}
        if not self.arrays:
            raise TypeError("The example must be a tensor, or a tuple or dict of the arguments of forward.")

    def with_tensors(self, tensors: Mapping[str, Any]) -> inspect.BoundArguments:
        bound = self.signature.bind_partial()
        for argument, (leaves, structure) in self.trees.items():
            names = self.names[argument]
            bound.arguments[argument] = tree_unflatten(
                [tensors[names[k]] if k in names else leaf for k, leaf in enumerate(leaves)], structure
            )
        return bound

    def expanded(self, what: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
        """Each input that a key names, with its place among those of that key."""
        for key, value in settings.items():
            if not (names := list(self.names.get(key, {}).values()) or [key] * (key in self.arrays)):
                raise ValueError(f"{what} names {key!r}, but the inputs are {list(self.arrays)}.")
            yield from ((name, index, value) for index, name in enumerate(names))


class ModuleSource(Source):
    def __init__(self, attempts: Attempts, inputs: list[Input], batch_is_one: bool) -> None:
        super().__init__(inputs, batch_is_one)
        self.module, self.example, self.state, self.arrays = (
            attempts.module,
            attempts.example,
            attempts.state,
            attempts.arrays,
        )
        self.example_lengths = [
            {port.name: self.example.arrays[port.name].shape[port.time_axis or 0] for port in self.sequences}
        ]

    def run(self, inputs: dict[str, Tensor]) -> Mapping[str, Operand]:
        tracer, capture = active(), Capture(evaluation_copy(self.module), self.arrays)
        tracer.prefers_float64 = any(self.arrays[name].dtype == FLOAT64 for name, _ in self.module.named_parameters())
        with capture.inside():
            before, results = capture.kept(), self.forward(capture, inputs)
            if (after := capture.kept()) != before:
                # A cache settles after one call, and a result that is only put aside is not read by the next.
                with tracer.copy().active():
                    self.forward(capture, inputs)
                if changed := [new or old for old, new in zip_longest(after, capture.kept()) if old != new]:
                    raise StaleError(f"something that changes in {changed[0][0]!r}")
        return results

    def forward(self, capture: Capture, inputs: dict[str, Tensor]) -> dict[str, Operand]:
        bound = self.example.with_tensors({name: Traced.of(x) for name, x in inputs.items()})
        try:
            result = capture.module(*bound.args, **bound.kwargs)
        except (RuntimeError, AssertionError) as error:
            raise InconsistentError(f"{capture.modules[-1]} does not take its input: {error}") from error
        leaves = [leaf for leaf in tree_flatten(dict(result) if isinstance(result, Mapping) else result)[0]]
        is_flat = isinstance(result, Mapping) and len(result) == len(leaves)
        named = zip(map(str, result if is_flat else range(len(leaves))), leaves, strict=True)
        with torch._C.DisableTorchFunction():
            values = {name: capture.unwrapped(leaf) for name, leaf in named if isinstance(leaf, torch.Tensor)}
        if not values or any(isinstance(value, Packing) for value in values.values()):
            raise ValueError("Its forward must return tensors. Pad a packed sequence first.")
        return {name: as_operand(value) for name, value in values.items()}

    def choose_pairs(self, trace: Trace) -> Mapping[str, str]:
        if self.state is None and not trace.is_of_one_length:
            check_remembers(trace)
        return choose_pairs(trace, [port.name for port in self.sequences], self.pairs or self.state)


class Attempts:
    """An example shows sizes, but not which are time and the batch. Only a choice that a trace proves is kept."""

    def __init__(self, module: torch.nn.Module, example: Any, state: Mapping[str, Any] | None) -> None:
        self.module, self.example = evaluation_copy(module), Example(module, example)
        # A copy, since a model may be traced again at another length after the module has changed.
        self.arrays = {name: as_array(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self.state = state and {
            name: str(target + index) if isinstance(target, int) else target
            for name, index, target in self.example.expanded("state", state)
        }
        self.first = next((name for name in self.example.arrays if name not in (self.state or ())), "")
        if not self.first:
            raise ValueError("No input is left to carry the frames.")

    def time_axes(self, time_axis: Any) -> dict[str, int]:
        arrays = self.example.arrays
        if isinstance(time_axis, Mapping):
            axes = {
                name: as_count("time_axis", axis, -64)
                for name, _, axis in self.example.expanded("time_axis", time_axis)
            }
        else:
            # One number applies to the inputs that are as long there as the first, and those that a cell runs along.
            axis = as_count("time_axis", time_axis, -64)
            names = [name for name, array in arrays.items() if -array.ndim <= axis < array.ndim]
            lengths = {name: arrays[name].shape[axis] for name in names if name not in (self.state or ())}
            axes = {self.first: axis} | {name: axis for name, n in lengths.items() if n == lengths.get(self.first)}
            for name in lengths:
                if name not in axes and arrays[name].ndim == arrays[self.first].ndim:
                    times = {other: axis % arrays[other].ndim for other in (*axes, name)}
                    axes |= {name: axis} if self.memories(times, name) else {}
        if wrong := [name for name, axis in axes.items() if not -arrays[name].ndim <= axis < arrays[name].ndim]:
            raise ValueError(f"Input {wrong[0]!r} has {arrays[wrong[0]].ndim} axes, and time_axis names none of them.")
        return {name: axis % arrays[name].ndim for name, axis in axes.items()}

    def source(self, times: Mapping[str, int], batches: Mapping[str, int | None], rows: int = 0) -> ModuleSource:
        """With `rows`, the batch is an ordinary axis of that size."""
        inputs = []
        for name, array in self.example.arrays.items():
            time, batch = times.get(name), batches.get(name)
            shape = tuple(
                0 if axis == time else (rows or 1) if axis == batch else n for axis, n in enumerate(array.shape)
            )
            clock = 0 if time is None else list(times).index(name)
            inputs.append(Input(name, shape, array.dtype, time, None if rows > 1 else batch, clock))
        return ModuleSource(self, inputs, rows > 0)

    def batch_axes(self, times: Mapping[str, int]) -> Iterator[dict[str, int | None]]:
        """The first axis that is not time, and then other axes that are as long."""
        arrays = self.example.arrays
        others = {name: [a for a in range(array.ndim) if a != times.get(name)] for name, array in arrays.items()}
        for first in others[self.first]:
            if (rows := arrays[self.first].shape[first]) != arrays[self.first].shape[others[self.first][0]]:
                continue
            # Inputs of one shape go together, which keeps the choices few.
            kinds = {name: (arrays[name].shape, times.get(name)) for name in arrays if name != self.first}
            options: dict[Any, Sequence[int | None]] = {
                kinds[name]: [a for a in others[name] if arrays[name].shape[a] == rows] or [None] for name in kinds
            }
            for choice in islice(product(*options.values()), MOST_CHOICES):
                chosen = dict(zip(options, choice, strict=True))
                yield {self.first: first, **{name: chosen[kind] for name, kind in kinds.items()}}

    def model(self, times: Mapping[str, int], precision: str | None, layout: str | None) -> Model:
        errors, choices = [], list(self.batch_axes(times))
        for batches in choices:
            try:
                return self.source(times, batches).model(precision, layout)
            except (BatchError, InconsistentError) as error:
                errors.append(error)
        rows = self.example.arrays[self.first].shape[choices[0][self.first] or 0] if choices else 0
        if choices and self.takes(self.source(times, choices[0], rows + 1)):
            raise ValueError(f"The rows of a batch affect each other, or its first axis is no batch: {errors[0]}.")
        # It takes only the example's size there. That is a batch of one, or else a part of each frame.
        return self.source(times, choices[0] if rows == 1 else {}, 1).model(precision, layout)

    @staticmethod
    def takes(source: ModuleSource) -> bool:
        try:
            source.trace(source.example_lengths[0])
        except InconsistentError:
            return False
        return True

    def memories(self, times: Mapping[str, int], name: str) -> set[type]:
        """The kinds of node with memory that run along the time of one input."""
        for batches, rows in [*((batches, 0) for batches in self.batch_axes(times)), ({}, 1)]:
            tracer = Tracer(batch_is_one=bool(rows))
            with suppress(ValueError):
                self.source(times, batches, rows).record(tracer)
            nodes = [op.node for op in tracer.ops if isinstance(op.node, Recur | Window)]
            if kinds := {type(n) for n in nodes if name == self.first or n.length.clock == list(times).index(name)}:
                return set(kinds)
        return set()

    def axis_with_memory(self) -> dict[str, int]:
        """Time is where a cell runs, or else where a convolution or a pool of one dimension does."""
        found: dict[type, list[int]] = {Recur: [], Window: []}
        ndim = self.example.arrays[self.first].ndim
        for axis in range(ndim):
            for kind in self.memories(self.time_axes(axis), self.first):
                found[kind].append(axis)
        axes = found[Recur] or found[Window] * (ndim <= 3)
        if len(axes) > 1:
            raise ValueError(f"It has memory along the axes {axes} of {self.first!r}. Pass one as time_axis.")
        return self.time_axes(axes[0]) if axes else {}


def trace_module(
    module: torch.nn.Module,
    example: Any,
    time_axis: Any,
    state: Mapping[str, Any] | None,
    precision: str | None,
    layout: str | None,
) -> Model:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"With an example, from_torch takes an nn.Module whose forward is Python, got {type(module).__name__}. "
            "Export TorchScript with torch.onnx.export(..., dynamo=False)."
        )
    attempts = Attempts(module, example, state)
    try:
        if time_axis is None:
            return attempts.model({} if state is not None else attempts.axis_with_memory(), precision, layout)
        return attempts.model(attempts.time_axes(time_axis), precision, layout)
    except ValueError as error:
        hint = " If an axis of its input is time, pass that as time_axis." * (time_axis is None)
        hint += " With state={} it loads as it is, and starts afresh at each frame."
        hint *= isinstance(error, ForgetsError)
        raise ValueError(f"Cannot follow {type(module).__name__}: {error}{hint}") from error.__cause__
