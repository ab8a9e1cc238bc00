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
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rnnstream.common.arrays import Array, read_only
from rnnstream.formats.torch.functions import DTYPES, FUNCTIONS, VIEWS, getitem, setitem
from rnnstream.formats.torch.isolation import contents, random_state, standing_in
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
    is_the_modules: bool = False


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
    parent: tuple[Traced, Any] | None  # what it was indexed from, and how

    @staticmethod
    def of(value: Any, storage: Storage | None = None) -> Traced:
        with torch._C.DisableTorchFunction():
            traced = torch.empty((), dtype=TORCH_DTYPES.get(dtype_of(value)), device="meta").as_subclass(Traced)
        traced.value, traced.tracer, traced.storage_, traced.parent = value, active(), storage or Storage(), None
        traced.version = traced.storage_.version
        return traced

    def __hash__(self) -> int:
        return hash(sizes.as_int(self.value.item())) if is_size(self) else id(self)

    def current(self) -> Any:
        if self.tracer is not active() and not is_fixed(self.value):
            raise StaleError("a tensor in an attribute")
        if self.version != self.storage_.version and self.parent:
            self.value, self.version = getitem(self.parent[0].current(), self.parent[1]), self.storage_.version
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
    def __init__(self, what: str) -> None:
        super().__init__(
            f"It keeps {what} from one call to the next. Make that an argument and a result, and pair them with state=."
        )


def is_size(item: Any) -> bool:
    return isinstance(item, Traced) and sizes.is_symbolic(item.value) and not item.value.ndim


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
        self.errors: list[ValueError] = []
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
        if function is torch.Tensor.where:
            function, args = torch.where, (*args[1:2], args[0], *args[2:])
        if getattr(function, "__module__", "") == "torch.nn.init" and name == "constant_":
            with self:
                return kwargs["tensor"].fill_(kwargs["val"])
        if inspect.isfunction(function) and _canonical(name)[0] not in FUNCTIONS.keys() | ANSWERS.keys():
            with self:
                return _own_body(function)(*args, **kwargs)
        label = f"{name.strip('_')} in {self.modules[-1]}"
        try:
            with self.walk.listing_all(), torch._C.DisableTorchFunction():
                return self.walk.step(label, name.strip("_"), lambda: self.call(name, function, args, kwargs))
        except ValueError as error:
            self.errors.append(error)
            raise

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
        if name == "__set__" or options.get("out") is not None:
            raise UnsupportedError("an assignment to a tensor's attribute, or out=")
        # In the module's eyes a size is an int, which `n -= 1` does not change.
        is_int = bool(args) and is_size(args[0])
        name, is_in_place, is_swapped = _canonical(name)
        is_in_place = (is_in_place and not is_int) or options.pop("inplace", False)
        is_double = any(isinstance(leaf, Tensor) and leaf.dtype == np.float64 for leaf in tree_leaves(arguments))
        if is_double and name not in VIEWS and not active().prefers_float64:
            active().needs_float64 = f"{self.modules[-1].capitalize()} computes in float64"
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
            real = _computed_now(function, args, kwargs)
            if isinstance(real, np.ndarray):
                return read_only(real)
            result = self.unwrapped(real)
            if isinstance(real, torch.Tensor) and real._is_view():
                return self.wrapped(result, real, None)
        if is_in_place:
            if name in VIEWS:
                self.target(args[0]).value, args[0].parent = result, None
            else:
                self.target(args[0]).assign(result)
            return args[0]
        is_view = (name in VIEWS or "dropout" in name) and not options.get("copy")
        base = args[0] if is_view and args and isinstance(args[0], torch.Tensor) else None
        keys = _keys_of_parts(name, result, arguments, options)
        if isinstance(result, tuple | list):
            items = [
                self.wrapped(item, base, key) for item, key in zip(result, keys or [None] * len(result), strict=True)
            ]
            return type(result)(*items) if hasattr(result, "_fields") else tuple(items)
        # Whether `contiguous` copies depends on strides, so a change to either tensor puts the other out of date.
        is_itself = isinstance(base, Traced) and result is base.value and name not in ("contiguous", "reshape")
        return base if is_itself and not keys else self.wrapped(result, base, keys[0] if keys else None)

    @staticmethod
    def target(tensor: Any) -> Traced:
        if not isinstance(tensor, Traced) or tensor.storage_.is_the_modules:
            raise UnsupportedError("a change to the module's own tensors (make state an argument and a result)")
        return tensor

    @staticmethod
    def wrapped(result: Any, base: torch.Tensor | None, key: Any) -> Any:
        """It may share memory with `base`. With a `key`, it is exactly `base[key]`."""
        if not isinstance(result, Tensor | Weight | np.ndarray | np.generic | Size | Packing):
            return result
        result = np.asarray(result) if isinstance(result, np.generic) else result
        value = sizes.as_array(result) if isinstance(result, Size) else result
        if base is None or key is COPIED:
            return Traced.of(value)
        traced = Traced.of(value, base.storage_ if isinstance(base, Traced) else Storage(is_the_modules=True))
        traced.parent = (base, key) if key is not None and isinstance(base, Traced) else None
        return traced

    def kept(self) -> list[tuple[str, Any]]:
        """What the module holds, in a form that is equal as long as a call could not tell the difference."""

        def summary(item: Any) -> Any:
            if isinstance(item, Traced):
                return item.value.tolist() if isinstance(item.value, np.ndarray) else "traced"
            return (
                id(item)
                if isinstance(item, torch.Tensor)
                else hash(item.tobytes())
                if hasattr(item, "tobytes")
                else item
            )

        with torch._C.DisableTorchFunction():
            return [(path, summary(item)) for path, item in contents(self.module)]

    @contextmanager
    def inside(self) -> Iterator[None]:
        for name, part in list(self.module.named_modules())[1:]:
            if not isinstance(part, torch.jit.ScriptModule):
                label = f"{type(part).__name__} {name!r}"
                part.register_forward_pre_hook(lambda *_, label=label: self.modules.append(label), prepend=True)
                part.register_forward_hook(lambda *_: self.modules.pop() and None)
        for part in self.module.modules():
            if isinstance(part, torch.nn.RNNBase):
                # For a packed sequence this check makes a Python number of the batch size.
                vars(part)["check_forward_args"] = lambda x, h, packing, check=part.check_forward_args: (
                    packing is not None or check(x, h, None)
                )
        before = random_state()
        with torch.no_grad(), standing_in(self.module, STAND_INS), self:
            yield
        if self.errors:
            raise self.errors[0]  # the module caught it, and took a path that it would not take in PyTorch
        if random_state() != before:
            raise ValueError("It draws random numbers.")


# PyTorch does not show these calls, and `len` can only return an int.
STAND_INS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "len": (len, lambda item: item.size(0) if isinstance(item, Traced) else len(item)),
    "isinstance": (isinstance, lambda item, kinds: isinstance(0 if is_size(item) else item, kinds)),
    "Variable": (torch.autograd.Variable, lambda tensor, *_, **__: tensor),
}
COPIED = object()


def _keys_of_parts(name: str, result: Any, arguments: Any, options: Mapping[str, Any]) -> list[Any]:
    """The index that gives each of a view's results, where one does."""
    if name == "getitem":
        items = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        return [COPIED if any(isinstance(item, Tensor | np.ndarray | list) for item in items) else items]
    if name in ("chunk", "split", "split_with_sizes") and arguments:
        axis = options.get("dim", arguments[2] if len(arguments) > 2 else 0) % arguments[0].ndim
        ends = accumulate((part.shape[axis] for part in result), initial=0)
        return [(*[slice(None)] * axis, slice(start, end)) for start, end in pairwise(ends)]
    return [(...,)] if name in ("detach", "data") else []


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
