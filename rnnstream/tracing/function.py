"""`from_function`: a model from a NumPy function of one frame."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array, as_count, as_numbers, by_name, fits
from rnnstream.graph.frame import Port
from rnnstream.models.graph_model import GraphModel
from rnnstream.models.model import Model, check_precision
from rnnstream.tracing.elementwise import exact
from rnnstream.tracing.layout import as_operand, as_tensor
from rnnstream.tracing.lowering import Memory, lower
from rnnstream.tracing.numpy_names import Frame, unwrapped
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import Tracer


def from_function(
    function: Callable[..., Any],
    shapes: Any,
    *,
    state: Mapping[str, Any] | None = None,
    given: Mapping[str, Any] | None = None,
    dtype: Any = "float32",
    layout: str = "TNS",
) -> Model:
    """Make a model of a function of one frame, written in NumPy. The function is called once, here.

    It may call any model on a frame, and each such call has state of its own. Arrays of floats that it uses become the
    model's weights, under their variables' names. What cannot be traced, such as an `if` on the data, raises a
    TypeError at its own line.

    Parameters
    ----------
    function : callable
        Returns an array, or a tuple or dict of them. With `state` it returns that and a dict of the next state.
    shapes : tuple or dict
        The frame's shape, or a shape for each argument by name.
    state : dict, optional
        The initial value of each argument that is state.
    given : dict, optional
        The shape of each argument that holds for a whole sequence.
    """
    initial = {name: as_numbers(f"state[{name!r}]", value) for name, value in (state or {}).items()}
    if not isinstance(shapes, Mapping):
        names = [name for name in inspect.signature(function).parameters if name not in (*initial, *(given or ()))]
        shapes = {next(iter(names), "x"): shapes}
    ports = [Port(name, 0, _shape(name, shape)) for name, shape in shapes.items()]
    ports += [Port(name, 0, _shape(name, shape), length=None) for name, shape in (given or {}).items()]
    frames = {port.name: port.shape for port in ports} | {name: array.shape for name, array in initial.items()}
    if len(frames) < len(ports) + len(initial) or not all(map(math.prod, frames.values())):
        raise ValueError(f"Each argument must be named once, and not be empty; got {frames}.")
    tracer = Tracer(name=getattr(function, "__name__", "the function"))
    with tracer.active():
        old = {
            name: tracer.new_value(math.prod(shape), name not in (given or ())).reshape(shape)
            for name, shape in frames.items()
        }
        result = _called(function, {name: Frame(Tensor(addresses)) for name, addresses in old.items()})
        y, new = _with_next_state(result, initial) if initial else (result, {})
        named = (
            y if isinstance(y, Mapping) else {str(k): v for k, v in enumerate(y)} if isinstance(y, tuple) else {"y": y}
        )
        outputs = [
            (Port(name, 0, addresses.shape), addresses)
            for name, value in named.items()
            for addresses in [_result(name, value)]
        ]
        memories = {name: Memory(old[name], new[name], array.astype(float)) for name, array in initial.items()}
        graph = lower(tracer, [(port, old[port.name]) for port in ports], outputs, memories, False)
    return GraphModel(graph, tracer.weights, check_precision(dtype), layout)


def _shape(name: str, shape: Any) -> tuple[int, ...]:
    return tuple(as_count(f"A size of {name!r}", size) for size in (shape if np.iterable(shape) else [shape]))


def _called(function: Callable[..., Any], arguments: dict[str, Frame]) -> Any:
    parameters = inspect.signature(function).parameters
    by_position = [
        name
        for name, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_ONLY and name in arguments
    ]
    return function(
        *(arguments[name] for name in by_position), **{k: v for k, v in arguments.items() if k not in by_position}
    )


def _result(name: str, value: Any) -> Array:
    if value is None:
        raise TypeError(f"The function must return an array for {name!r}, got None.")
    addresses = exact(as_tensor(as_operand(unwrapped(value)))).addresses
    if not addresses.size:
        raise ValueError(f"The function's result {name!r} is empty.")
    return addresses


def _with_next_state(result: Any, initial: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"With state, the function must return its output and a dict with the keys {list(initial)}.")
    values = by_name("The next state", result[1], list(initial))
    new = {name: _result(name, value) for name, value in zip(initial, values, strict=True)}
    for name, addresses in new.items():
        if not (fits(addresses.shape, initial[name].shape) or fits(initial[name].shape, addresses.shape)):
            raise ValueError(f"The next state[{name!r}] must have shape {initial[name].shape}, got {addresses.shape}.")
    return result[0], new
