"""Functions that were called on a model's tensors between its layers: those of keras.ops, and TensorFlow's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnnstream.formats.keras.file import snake_case
from rnnstream.formats.keras.layers import ACTIVATIONS, activate
from rnnstream.formats.keras.model import Entry
from rnnstream.tracing import reductions, subscripts
from rnnstream.tracing.elementwise import astype
from rnnstream.tracing.layout import broadcast_to, reshape
from rnnstream.tracing.numpy_names import FUNCTIONS


def _filled(value: int, x: Any, dtype: Any = None) -> Any:
    return broadcast_to(np.array(value, dtype or np.float32), x.shape)


def _subscript(x: Any, key: Any = None, slice_spec: Any = None) -> Any:
    items = key if slice_spec is None else slice_spec
    items = items if isinstance(items, list | tuple) else [items]
    return subscripts.getitem(
        x, tuple(slice(i["start"], i["stop"], i["step"]) if isinstance(i, dict) else i for i in items)
    )


_RENAMED = {"true_divide": "divide", "truediv": "divide", "abs": "absolute"}
_RENAMED |= {f"reduce_{name}": name for name in ("sum", "mean", "max", "min", "prod", "any", "all")}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(activate, activation) for name, activation in ACTIVATIONS.items() if name},
    **FUNCTIONS,
    **{theirs: FUNCTIONS[ours] for theirs, ours in _RENAMED.items()},
    **dict.fromkeys(("get_item", "getitem"), _subscript),
    **{name: lambda x, y, ours=FUNCTIONS[name]: ours(x, y) for name in ("add", "subtract", "multiply")},
    "softmax": lambda x, axis=-1: reductions.softmax(x, -1 if axis is None else axis),
    "cast": lambda x, dtype: astype(x, np.dtype(dtype)),
    "reshape": lambda x, newshape=None, shape=None: reshape(x, newshape or shape),
    "ones_like": partial(_filled, 1),
    "zeros_like": partial(_filled, 0),
    "broadcast_to": lambda x, shape: broadcast_to(x, [size or 1 for size in shape]),
}


def operation_for(entry: Entry) -> tuple[str, Callable[..., Any] | None]:
    name = snake_case(entry.kind) if entry.is_operation else str(entry.config["function"]).rpartition(".")[2]
    return name, _OPERATIONS.get(name)
