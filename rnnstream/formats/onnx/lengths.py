"""Finds thresholds on a sequence's length that lie beyond two short traces, such as `x[:64]` or `max(length, 50)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from rnnstream.formats.onnx.file import attributes, label
from rnnstream.tracing.tracer import NotFrameWiseError, TooShortError

ENDLESS = 10**9  # exporters write "to the end" as a bound of at least this
# These pass a length on, or scale or shift it, so two lengths show all that they do.
TRANSPARENT = {"Add", "Sub", "Mul", "Neg", "ReduceProd", "Range", "ConstantOfShape", "Shape", "Size", "Identity"}
TRANSPARENT |= {"Concat", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Split", "Expand", "Tile"}


class Visit(NamedTuple):
    """A node, and the arguments that it had in one trace."""

    node: NodeProto
    arguments: list[Any]


def check_no_thresholds(short: Sequence[Visit], long: Sequence[Visit], steps: int) -> None:
    """`short` and `long` are traces of `steps` steps and of one more."""
    for (node, first), (other, second) in zip(short, long, strict=False):
        if node.output != other.output:
            raise NotFrameWiseError("its branches depend on the length of the sequence")
        varies = [
            isinstance(a, np.ndarray) and not np.array_equal(a, b, True) for a, b in zip(first, second, strict=True)
        ]
        if node.op_type == "Slice":
            _check_slice(node, first, second, steps)
        is_folded = all(argument is None or isinstance(argument, np.ndarray) for argument in first)
        if is_folded and any(varies) and not _is_transparent(node, first, second, varies):
            raise NotFrameWiseError(f"{label(node)} depends on the length of the sequence")


def _is_transparent(node: NodeProto, first: list[Any], second: list[Any], varies: list[bool]) -> bool:
    match node.op_type:
        case "Slice" | "Gather":
            return not any(varies[1:])
        case "Where":
            return not varies[0]
        case "Cast":
            return bool(attributes(node)["to"] != TensorProto.BOOL)
        case "Div":
            return not varies[1] and all(b.all() and not (a % b).any() for a, b in (first, second))
        case "Equal":
            # Exports of `expand` and `squeeze` compare sizes with -1 and 1.
            return any(not changed and (a <= 1).all() for a, changed in zip(first, varies, strict=True))
    return node.op_type in TRANSPARENT


def _check_slice(node: NodeProto, first: list[Any], second: list[Any], steps: int) -> None:
    def settings(arguments: list[Any]) -> dict[str, Any]:
        given = dict(zip(("starts", "ends", "axes", "steps"), arguments[1:], strict=False)) | attributes(node)
        return {name: np.ravel(value).tolist() for name, value in given.items() if value is not None}

    ours, theirs = settings(first), settings(second)
    for index, axis in enumerate(ours.pop("axes", range(len(ours["starts"])))):
        sizes = first[0].shape[axis], second[0].shape[axis]
        for name in ours:
            bounds = ours[name][index], theirs[name][index]
            # A bound changes its meaning at the length where it crosses 0, or an end of the axis.
            for now, next_ in bounds, [size - abs(bound) for size, bound in zip(sizes, bounds, strict=True)]:
                if now != next_ and now * (next_ - now) <= 0 and abs(bounds[0]) < ENDLESS:
                    raise TooShortError(label(node), steps + abs(now) + 3)
