"""Runs a user's module without changing it, and shows what a call leaves behind."""

import builtins
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch


def contents(item: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Every tensor, array and number that attributes and containers lead to."""
    seen = set() if seen is None else seen
    if item is None or isinstance(item, torch.Tensor | np.ndarray | int | float | str):
        yield path, item
    elif id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType | MethodType):
        seen.add(id(item))
        if isinstance(item, Mapping):
            parts = list(item.items())
        else:
            is_list = isinstance(item, list | tuple) or hasattr(item, "maxlen")
            parts = list(enumerate(item) if is_list else getattr(item, "__dict__", {}).items())
        for key, part in parts:
            yield from contents(part, str(key) if isinstance(key, str) else path, seen)


def evaluation_copy(module: torch.nn.Module) -> torch.nn.Module:
    """It shares the module's tensors, and any attribute that cannot be copied."""
    shared: dict[int, Any] = {id(item): item for _, item in contents(module) if isinstance(item, torch.Tensor)}
    shared |= {id(part): part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)}
    standard, parts = vars(torch.nn.Module()), {id(part): part for part in module.modules()}
    for item in (item for part in parts.values() for key, item in vars(part).items() if key not in standard):
        try:
            copy.deepcopy(item, shared | parts)
        except TypeError, RuntimeError, copy.Error:
            shared[id(item)] = item
    return copy.deepcopy(module, shared).eval()


def random_state() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), *legacy[2:]


@contextmanager
def standing_in(module: torch.nn.Module, stand_ins: Mapping[str, tuple[Any, Callable[..., Any]]]) -> Iterator[None]:
    """For the module's own code, each name that means the first of its pair means the second for a while."""
    methods = (
        item for part in module.modules() for kind in (part, *type(part).__mro__) for item in vars(kind).values()
    )
    scopes = {id(item.__globals__): item.__globals__ for item in methods if isinstance(item, FunctionType)}
    changed = [
        (scope, name, name in scope)
        for scope in scopes.values()
        if scope.get("__name__", "").partition(".")[0] not in ("torch", "rnnstream")
        for name, (original, _) in stand_ins.items()
        if scope.get(name, getattr(builtins, name, None)) is original
    ]
    try:
        for scope, name, _ in changed:
            scope[name] = stand_ins[name][1]
        yield
    finally:
        for scope, name, was_there in changed:
            scope[name] = stand_ins[name][0]
            if not was_there:
                del scope[name]
