"""One ONNX node with its arguments, as the operators see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.tracing.tracer import Tensor, Tracer


class UnsupportedError(ValueError):
    pass


class NotConstantError(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


@dataclass
class Call:
    tracer: Tracer
    arguments: list[Any]  # tensors, constant arrays, or None where one is left out
    attributes: dict[str, Any]
    opset: int
    outputs: list[str]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def optional(self, index: int) -> Any:
        return self.arguments[index] if index < len(self.arguments) else None

    def constant(self, index: int, default: Any = None) -> Any:
        argument = self.optional(index)
        if isinstance(argument, Tensor):
            raise NotConstantError(index)
        return default if argument is None else argument

    def weights(self, index: int) -> Any:
        """An optional constant in a float type that arithmetic at load time can use."""
        array: Array | None = self.constant(index)
        return array if array is None or array.dtype in (np.float32, np.float64) else array.astype(np.float64)

    def tensor(self, index: int = 0) -> Tensor:
        argument = self.arguments[index]
        return argument if isinstance(argument, Tensor) else Tensor(self.tracer.lift(argument))

    def axes(self, axes: Any) -> list[int]:
        """Axes of the first argument, counted from the front."""
        return list(
            np.lib.array_utils.normalize_axis_tuple(np.ravel(axes).astype(int).tolist(), len(self.arguments[0].shape))
        )

    def one_output(self, why: str) -> None:
        if any(self.outputs[1:]):
            raise UnsupportedError(why)
