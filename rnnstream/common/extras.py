"""Imports optional dependencies, and names the extra that brings a missing one."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. Install it with pip install ".[{extra}]" in the rnnstream folder.',
            name=error.name,
        ) from None
