"""Constants that are computed from a model's named weights.

A graph holds these recipes and no weights, so it serves every set of weights with those names and shapes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array, Shape
from rnnstream.common.limits import LARGEST_WEIGHT, check_limit
from rnnstream.graph.functions import FUNCTIONS, Formula


@dataclass(frozen=True, eq=False)
class Weight:
    """The weight named `setting` or, with operands, a step of `RECIPES` with that setting."""

    step: str
    operands: tuple[Constant, ...]
    setting: Any
    shape: Shape
    dtype = FLOAT32

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


type Constant = Weight | Array


class Table(NamedTuple):
    """A constant in a plan."""

    constant: Any  # None where an optional one is absent
    is_matrix: bool | None = False  # else it is flattened; None for integers


def named(name: str, shape: Shape) -> Weight:
    return Weight("named", (), name, shape)


class Recipe(NamedTuple):
    shape: Callable[..., Shape]  # of the setting and the operands' shapes
    compute: Callable[..., Array]  # of the setting and the operands
    # Of the setting, the result's gradient, the operands' shapes, a function that computes them, and which is meant.
    pullback: Callable[..., Array | None]


def _stand_in(shape: Shape) -> Array:
    return np.broadcast_to(np.False_, shape)


def _with_axis(shape: Shape, axis: int, size: int) -> Shape:
    if not 0 <= axis < len(shape):
        raise ValueError(f"shape {shape} has no axis {axis}")
    return (*shape[:axis], size, *shape[axis + 1 :])


def _taken_shape(setting: tuple[int, range | Array], shape: Shape) -> Shape:
    axis, indices = setting
    ends = [indices[0], indices[-1]] if isinstance(indices, range) and indices else indices
    if len(indices) and not 0 <= np.min(ends) <= np.max(ends) < shape[axis]:
        raise IndexError(f"an index is out of range for an axis of {shape[axis]}")
    return _with_axis(shape, axis, len(indices))


def _take(setting: tuple[int, range | Array], array: Array) -> Array:
    axis, indices = setting
    if not isinstance(indices, range):
        # Indexing follows the array's order in memory, which numpy.take does not.
        return array[(slice(None),) * axis + (indices,)]
    chosen = slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step) if indices else slice(0)
    return array[(slice(None),) * axis + (chosen,)]


def _joined_shape(axis: int, *shapes: Shape) -> Shape:
    if len({_with_axis(shape, axis, 0) for shape in shapes}) != 1:
        raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
    return _with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _applied_shape(formula: Formula, *shapes: Shape) -> Shape:
    if FUNCTIONS[formula.name].operands != len(shapes):
        raise ValueError(f"{formula.name} does not take {len(shapes)} operands")
    return np.broadcast_shapes(*shapes)


def _apply(formula: Formula, *arrays: Array) -> Array:
    if formula.name in ("add", "mul"):
        # These meet whole matrices, and NumPy keeps their order in memory.
        return np.asarray(arrays[0] + arrays[1] if formula.name == "add" else arrays[0] * arrays[1])
    return formula.compute(np.result_type(*arrays), *arrays)


def _product_shape(_: None, a: Shape, b: Shape) -> Shape:
    if not (len(a) == len(b) == 3 and a[0] == b[0] and a[2] == b[1]):
        raise ValueError(f"shapes {a} and {b} cannot be multiplied")
    return a[0], a[1], b[2]


def _unbroadcast(d: Array, shape: Shape) -> Array:
    padded = (1,) * (d.ndim - len(shape)) + shape
    return d.sum(tuple(axis for axis, size in enumerate(padded) if size != d.shape[axis])).reshape(shape)


def _untake(setting: tuple[int, range | Array], d: Array, shapes: list[Shape], *_: Any) -> Array:
    gradient, (axis, indices) = np.zeros(shapes[0], d.dtype), setting
    if isinstance(indices, range):
        _take(setting, gradient)[...] = d
    elif len(np.unique(indices)) == len(indices):
        gradient[(slice(None),) * axis + (indices,)] = d
    else:
        np.add.at(gradient, (slice(None),) * axis + (indices,), d)
    return gradient


def _unjoin(axis: int, d: Array, shapes: list[Shape], _: Any, index: int) -> Array:
    start = sum(shape[axis] for shape in shapes[:index])
    return _take((axis, range(start, start + shapes[index][axis])), d)


def _unapply(formula: Formula, d: Array, shapes: list[Shape], operands: Callable[[], list[Array]], index: int) -> Any:
    def apply(function: Formula | str, *arrays: Array) -> Array:
        return (Formula(function) if isinstance(function, str) else function).compute(d.dtype, *arrays)

    if len(shapes) == 1:
        return formula.compute(d.dtype, *operands(), d, chain=True)
    derivative = FUNCTIONS[formula.name].derivatives[index]
    return derivative and _unbroadcast(d if formula.name == "add" else derivative(apply, d, *operands()), shapes[index])


RECIPES = {
    "reshape": Recipe(
        lambda new, old: _stand_in(old).reshape(new).shape,
        lambda shape, a: a.reshape(shape),
        lambda _, d, shapes, *__: d.reshape(shapes[0]),
    ),
    "transpose": Recipe(
        lambda axes, old: _stand_in(old).transpose(axes).shape,
        lambda axes, a: a.transpose(axes),
        lambda axes, d, *_: d.transpose(sorted(range(d.ndim), key=axes.__getitem__)),
    ),
    "broadcast": Recipe(
        lambda new, old: np.broadcast_to(_stand_in(old), new).shape,
        lambda shape, a: np.broadcast_to(a, shape),
        lambda _, d, shapes, *__: _unbroadcast(d, shapes[0]),
    ),
    "take": Recipe(_taken_shape, _take, _untake),
    "concatenate": Recipe(_joined_shape, lambda axis, *arrays: np.concatenate(arrays, axis), _unjoin),
    "apply": Recipe(_applied_shape, _apply, _unapply),
    "sum": Recipe(
        lambda axis, old: _with_axis(old, axis, 1),
        lambda axis, a: a.sum(axis, keepdims=True),
        lambda _, d, shapes, *__: np.broadcast_to(d, shapes[0]).copy(),
    ),
    # NumPy's matmul would start its BLAS's threads.
    "matmul": Recipe(
        _product_shape,
        lambda _, a, b: np.einsum("gmk,gkn->gmn", a, b),
        lambda _, d, __, operands, k: np.einsum(("gmn,gkn->gmk", "gmn,gmk->gkn")[k], d, operands()[1 - k]),
    ),
}


def derive(step: str, setting: Any, *operands: Constant) -> Any:
    """A step of `RECIPES`: done at once on arrays, and noted down if any operand is a weight."""
    shape = RECIPES[step].shape(setting, *(operand.shape for operand in operands))
    check_limit("The size of a constant", math.prod(shape), LARGEST_WEIGHT)
    if not any(isinstance(operand, Weight) for operand in operands):
        return RECIPES[step].compute(setting, *operands)
    if step in ("reshape", "broadcast") and shape == operands[0].shape:
        return operands[0]
    return Weight(step, operands, setting, shape)


def part_of(constant: Constant, axis: int, start: int, stop: int) -> Constant:
    """A slice. If it is one of the parts that were joined, it is that part itself, which can be read in place."""
    if isinstance(constant, Weight) and constant.step == "concatenate" and constant.setting == axis:
        end = 0
        for part in constant.operands:
            if (end, end := end + part.shape[axis]) == (start, stop):
                return part
    return derive("take", (axis, range(start, stop)), constant)  # type: ignore[no-any-return]


def pull_back(recipes: list[Weight], gradients: dict[Weight, Array], weights: Mapping[str, Array]) -> dict[str, Array]:
    """From the gradients of constants to those of the named weights. `recipes` stand after their operands."""
    by_name: dict[Any, Array] = {}
    for part in reversed(recipes):
        if (d := gradients.pop(part, None)) is None:
            continue
        if not part.operands:
            accumulate(by_name, part.setting, d)
            continue
        shapes = [operand.shape for operand in part.operands]
        for index, operand in enumerate(part.operands):
            if isinstance(operand, Weight):
                values = partial(_values, part.operands, weights, d.dtype)
                if (gradient := RECIPES[part.step].pullback(part.setting, d, shapes, values, index)) is not None:
                    accumulate(gradients, operand, gradient)
    return by_name


def accumulate(totals: dict[Any, Array], key: Any, term: Array) -> None:
    totals[key] = totals[key] + term if key in totals else term


def _values(constants: tuple[Constant, ...], weights: Mapping[str, Array], dtype: np.dtype[Any]) -> list[Array]:
    return [evaluate(constant, weights, dtype) for constant in constants]


def evaluate(constant: Constant, weights: Mapping[str, Array], dtype: np.dtype[Any]) -> Array:
    if isinstance(constant, Weight):
        # The usual cases, in the calls that cost least.
        if not constant.operands:
            return weights[constant.setting].astype(dtype, copy=False)
        if constant.step in ("transpose", "reshape"):
            return getattr(evaluate(constant.operands[0], weights, dtype), constant.step)(constant.setting)  # type: ignore[no-any-return]
    with np.errstate(all="ignore"):
        return _value(constant, weights, dtype, {})


def _value(part: Constant, weights: Mapping[str, Array], dtype: np.dtype[Any], done: dict[int, Array]) -> Array:
    if not isinstance(part, Weight):
        return part.astype(dtype, copy=False)
    if not part.operands:
        return weights[part.setting].astype(dtype, copy=False)
    if id(part) not in done:
        operands = [_value(operand, weights, dtype, done) for operand in part.operands]
        done[id(part)] = RECIPES[part.step].compute(part.setting, *operands)
    return done[id(part)]


def parts_of(constant: Constant, seen: set[int]) -> Iterator[Weight]:
    """Each weight and step that is not yet among the ids in `seen`, after its operands."""
    if isinstance(constant, Weight) and id(constant) not in seen:
        seen.add(id(constant))
        for operand in constant.operands:
            yield from parts_of(operand, seen)
        yield constant


def renamed(constant: Constant, prefix: str) -> Constant:
    copies: dict[int, Constant] = {}
    for part in parts_of(constant, set()):
        operands = tuple(copies.get(id(operand), operand) for operand in part.operands)
        copies[id(part)] = replace(part, operands=operands) if operands else named(prefix + part.setting, part.shape)
    return copies.get(id(constant), constant)
