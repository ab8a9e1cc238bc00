"""Runs a module's own Python on tensors that stand for traced ones, through `__torch_function__`.

torch.export and torch.jit.trace both settle a test on a size by the example, and export unrolls recurrent modules or
fixes their length. torch.fx cannot follow sizes at all. Here every call that the module makes is seen as it made it.
"""

import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rnnstream.common.arrays import Array
from rnnstream.formats.torch.functions import DTYPES, FUNCTIONS, VIEWS, setitem
from rnnstream.formats.torch.recurrent import Packing
from rnnstream.graph.weights import Weight
from rnnstream.tracing import sizes
from rnnstream.tracing.constants import fixed, inputs_behind, is_fixed
from rnnstream.tracing.layout import dtype_of
from rnnstream.tracing.reshaping import count_of
from rnnstream.tracing.sizes import Size
from rnnstream.tracing.tensor import Tensor
from rnnstream.tracing.tracer import Tracer, UnsupportedError, active
from rnnstream.tracing.walk import Walk

TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
# Python's names for what PyTorch has as methods.
OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not", "pos": "clone"}
OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
# These ask a tensor what it is, so a real one can answer for itself.
QUESTIONS = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "__hash__", "__repr__"}


@dataclass
class Storage:
    """Views share one. A change through one of them leaves the others out of date."""

    version: int = 0


class Shape(tuple[Any, ...]):
    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)


class Traced(torch.Tensor):
    """It has no memory. A size that is not fixed is one too, since PyTorch takes a tensor in a size's place."""

    value: Any
    tracer: Tracer
    storage_: Storage
    version: int
    parent: tuple["Traced", Any] | None  # what it was indexed from, and how

    @staticmethod
    def of(value: Any, storage: Storage | None = None) -> "Traced":
        with torch._C.DisableTorchFunction():
            traced = torch.empty((), dtype=TORCH_DTYPES.get(dtype_of(value)), device="meta").as_subclass(Traced)
        traced.value, traced.tracer, traced.storage_, traced.parent = value, active(), storage or Storage(), None
        traced.version = traced.storage_.version
        return traced

    def current(self) -> Any:
        if self.tracer is not active():
            raise StaleError
        if self.version != self.storage_.version:
            raise UnsupportedError("a tensor that was changed in place through another view of it")
        return self.value

    def assign(self, value: Any) -> None:
        """A change to the result of indexing goes back into what was indexed."""
        if self.parent:
            self.parent[0].assign(setitem(self.parent[0].current(), self.parent[1], value))
        else:
            self.storage_.version += 1
        self.value, self.version = value, self.storage_.version


class StaleError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "It keeps a tensor in an attribute from one call to the next. Make that an argument and a result, and pair "
            "them with state=."
        )


def _size(size: Any) -> Any:
    return Traced.of(sizes.as_array(size)) if isinstance(size, Size) else size


def _shape(value: Any) -> Any:
    return Shape(map(_size, value.shape)) if any(isinstance(n, Size) for n in value.shape) else torch.Size(value.shape)


def _number(value: Any, convert: Callable[[Any], Any]) -> Any:
    if inputs_behind(value):
        raise UnsupportedError("a Python number or branch that depends on the data (use torch.where)")
    return convert(fixed(value))


ANSWERS: dict[str, Callable[..., Any]] = {
    "shape": _shape,
    "size": lambda x, dim=None: _shape(x) if dim is None else _size(x.shape[dim]),
    **dict.fromkeys(("ndim", "dim", "ndimension"), lambda x: x.ndim),
    **dict.fromkeys(("numel", "nelement"), lambda x: _size(count_of(x.shape))),
    **dict.fromkeys(("is_cuda", "is_nested", "is_sparse", "is_meta", "is_mkldnn", "requires_grad"), lambda x: False),
    **dict.fromkeys(("is_cpu", "is_contiguous", "is_leaf"), lambda x: True),
    "device": lambda x: torch.device("cpu"),
    "layout": lambda x: torch.strided,
    "dtype": lambda x: (
        torch.float64 if active().prefers_float64 and dtype_of(x).kind == "f" else TORCH_DTYPES[dtype_of(x)]
    ),
    "is_floating_point": lambda x: dtype_of(x).kind == "f",
    "is_complex": lambda x: dtype_of(x).kind == "c",
    "__len__": lambda x: sizes.as_int(x.shape[0]),
    "__bool__": lambda x: _number(x, bool),
    "__float__": lambda x: _number(x, lambda array: float(array.item())),
    **dict.fromkeys(("__int__", "__index__"), lambda x: _number(x, lambda array: int(array.item()))),
    "item": lambda x: _size(x.item()) if sizes.is_symbolic(x) else _number(x, np.ndarray.item),
    # A list of lengths goes into pack_padded_sequence as well as a tensor does.
    "tolist": lambda x: Traced.of(x) if inputs_behind(x) else _number(x, np.ndarray.tolist),
    **dict.fromkeys(("__repr__", "__format__"), lambda x, *_, **__: f"<traced tensor of shape {x.shape}>"),
}


def _own_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of PyTorch's Python functions, less its first step, which would hand the call back to us."""
    names = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")}
    body = types.FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


class Capture(TorchFunctionMode):
    """`arrays` has a copy of each of the module's parameters and buffers."""

    def __init__(self, module: torch.nn.Module, arrays: Mapping[str, Array]) -> None:
        super().__init__()
        self.module, self.walk, self.modules = module, Walk(), ["the module"]
        self.parameters = {id(tensor): (name, arrays[name]) for name, tensor in module.named_parameters()}
        self.buffers = {id(tensor): arrays[name] for name, tensor in module.named_buffers() if name in arrays}

    def unwrapped(self, item: Any) -> Any:
        if isinstance(item, Traced):
            value = item.current()
            return value.item() if sizes.is_symbolic(value) and not value.ndim else value
        if isinstance(item, slice):
            return slice(*map(self.unwrapped, (item.start, item.stop, item.step)))
        if isinstance(item, tuple | list):
            return (list if isinstance(item, list) else tuple)(map(self.unwrapped, item))
        if id(item) in self.parameters:
            return active().weight(*self.parameters[id(item)])
        if id(item) in self.buffers:
            return self.buffers[id(item)]
        if isinstance(item, torch.Tensor) and item.is_meta:
            raise UnsupportedError("a tensor from code that PyTorch does not show, such as TorchScript or an extension")
        return as_array(item) if isinstance(item, torch.Tensor) else item

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        leaves = [leaf for leaf in tree_leaves([list(a) if isinstance(a, Shape) else a for a in args] + [kwargs])]
        is_real = not any(isinstance(leaf, Traced) for leaf in leaves)
        if name == "__hash__" or (is_real and name in QUESTIONS and not _is_traced_attribute(function)):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        name = function.__self__.__name__ if name == "__get__" else name
        if inspect.isfunction(function) and _canonical(name)[0] not in FUNCTIONS.keys() | ANSWERS.keys():
            with self:
                return _own_body(function)(*args, **kwargs)
        label = f"{name.strip('_')} in {self.modules[-1]}"
        with self.walk.listing_all(), torch._C.DisableTorchFunction():
            return self.walk.step(label, name.strip("_"), lambda: self.call(name, function, args, kwargs))

    def call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments, options = self.unwrapped(args), {key: self.unwrapped(value) for key, value in kwargs.items()}
        if (
            arguments
            and isinstance(arguments[0], Size)
            and isinstance(args[0], Traced)
            and name not in ("zeros", "ones", "empty", "arange", "full")
        ):
            arguments = (args[0].value, *arguments[1:])
        if name in ANSWERS:
            return ANSWERS[name](*arguments, **options)
        if name == "__setitem__":
            return self.target(args[0]).assign(setitem(*arguments))
        name, is_in_place, is_swapped = _canonical(name)
        is_in_place |= options.pop("inplace", False)
        options = {"dim" if key == "axis" else "keepdim" if key == "keepdims" else key: v for key, v in options.items()}
        options = {k: v for k, v in options.items() if k not in IGNORED and not (k in ("out", "dtype") and v is None)}
        try:
            ours = FUNCTIONS[name]
            inspect.signature(ours).bind(*arguments, **options)
            result = ours(*(arguments[::-1] if is_swapped else arguments), **options)
        except (KeyError, TypeError, UnsupportedError) as error:
            if (
                not all(is_fixed(leaf) for leaf in tree_leaves([arguments, options]) if isinstance(leaf, Tensor | Size))
                or is_in_place
            ):
                if isinstance(error, UnsupportedError):
                    raise
                raise UnsupportedError("these arguments" * (name in FUNCTIONS)) from error
            result = self.unwrapped(_computed_now(function, args, kwargs))
        if is_in_place:
            self.target(args[0]).assign(result)
            return args[0]
        return self.wrapped(result, args[0] if name in VIEWS and isinstance(args[0], Traced) else None, name, arguments)

    @staticmethod
    def target(tensor: Any) -> Traced:
        if not isinstance(tensor, Traced):
            raise UnsupportedError("a change to the module's own tensors (make state an argument and a result)")
        return tensor

    def wrapped(self, result: Any, base: Traced | None, name: str, arguments: Any) -> Any:
        if isinstance(result, tuple | list):
            items = [self.wrapped(item, base, "", ()) for item in result]
            return type(result)(*items) if hasattr(result, "_fields") else tuple(items)
        if not isinstance(result, Tensor | Weight | np.ndarray | np.generic | Size | Packing):
            return result
        value = (
            sizes.as_array(result)
            if isinstance(result, Size)
            else np.asarray(result)
            if isinstance(result, np.generic)
            else result
        )
        if base is not None and value is base.value:
            return base
        is_basic = name == "getitem" and not any(
            isinstance(i, Tensor | np.ndarray | list)
            for i in (arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]])
        )
        traced = Traced.of(value, base.storage_ if base is not None and (is_basic or name != "getitem") else None)
        traced.parent = (base, arguments[1]) if is_basic and base is not None else None
        return traced

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Run it as in evaluation, and leave it as it was."""
        named = list(self.module.named_modules())
        saved = [
            (m, vars(m).copy(), {k: v.copy() for k, v in vars(m).items() if isinstance(v, dict | list)})
            for _, m in named
        ]
        try:
            for name, part in named[1:]:
                if not isinstance(part, torch.jit.ScriptModule):
                    label = f"{type(part).__name__} {name!r}"
                    part.register_forward_pre_hook(lambda *_, label=label: self.modules.append(label), prepend=True)
                    part.register_forward_hook(lambda *_: self.modules.pop() and None)
            for _, part in named:
                if isinstance(part, torch.nn.RNNBase):
                    # For a packed sequence this check makes a Python number of the batch size.
                    vars(part)["check_forward_args"] = lambda x, h, packing, check=part.check_forward_args: (
                        packing is not None or check(x, h, None)
                    )
            self.module.eval()
            with torch.no_grad(), self:
                yield
        finally:
            for part, attributes, containers in saved:
                vars(part).clear()
                vars(part).update(attributes)
                for key, contents in containers.items():
                    attributes[key].clear()
                    (attributes[key].update if isinstance(contents, dict) else attributes[key].extend)(contents)


# Arguments that say where or how a tensor is kept.
IGNORED = ("device", "requires_grad", "layout", "pin_memory", "memory_format", "non_blocking", "_stacklevel")


def _is_traced_attribute(function: Any) -> bool:
    return function.__name__ == "__get__" and function.__self__.__name__ in FUNCTIONS


def _canonical(name: str) -> tuple[str, bool, bool]:
    """Its name in the table, whether it works in place, and whether its operands are swapped."""
    is_operator, is_in_place, bare = name.startswith("__"), name.endswith("_"), name.strip("_")
    name = bare.removeprefix("special_")
    for prefix in ("", "i", "r") if is_operator else ():
        if (found := OPERATORS.get(bare.removeprefix(prefix), bare.removeprefix(prefix))) in FUNCTIONS and not (
            bare == "rsub" and not prefix
        ):
            return found, prefix == "i", prefix == "r"
    return name, not is_operator and is_in_place and bare != "requires_grad", False


def as_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy())


def _computed_now(function: Any, args: Any, kwargs: Any) -> Any:
    """What the table lacks, PyTorch can do on constants. The result is no longer trainable."""

    def real(item: Any) -> Any:
        if not isinstance(item, Traced):
            return list(map(real, item)) if isinstance(item, Shape) else item
        numbers = torch.from_numpy(np.array(fixed(item.current())))
        return numbers.double() if active().prefers_float64 and numbers.is_floating_point() else numbers

    before = torch.get_rng_state()
    result = function(*tree_map(real, args), **tree_map(real, kwargs))
    if kwargs.get("generator") or not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise UnsupportedError("random numbers")
    return result
