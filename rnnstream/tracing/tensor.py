"""A traced tensor: its addresses, and what is proved about its time and its batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.graph.lengths import Length
from rnnstream.graph.weights import Constant
from rnnstream.tracing.sizes import Dim, Size, length_of
from rnnstream.tracing.tracer import active

# The sorts that have been applied to the rows, each by its number. A negative number undoes one.
type Order = tuple[int, ...]


class Place(NamedTuple):
    """Where time or the batch lies. It may share its axis, of which `inner` addresses come after it."""

    axis: int
    size: Size
    inner: int = 1
    order: Order = ()  # of the batch's rows


class Head(NamedTuple):
    """The positions before a sequence's first: a column of `addresses` for each of its sorted `places`."""

    places: Array
    addresses: Array


class Timeline(NamedTuple):
    """Position p is position p * stride + shift of the addresses, which are zero outside their `source` length.

    Crops, pads and strides only change this, so that they cost one window together, or join a convolution's.
    """

    source: Length
    shift: int = 0
    stride: int = 1
    head: Head | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    """`addresses` are those of one step of one row."""

    addresses: Array
    dtype: np.dtype[Any] = FLOAT32  # the source's; all are computed as floats
    places: tuple[Place, ...] = ()  # the outermost first
    timeline: Timeline | None = None
    flipped: bool = False  # time runs backwards in it
    is_exact: bool = field(default=False, kw_only=True)  # its integers are known to fit a float

    @cached_property
    def shape(self) -> tuple[Dim, ...]:
        sizes: list[Dim] = list(self.addresses.shape)
        for place in self.places:
            if not (place.size.batch and active().batch_is_one):
                sizes[place.axis] = place.size if sizes[place.axis] == 1 else place.size * sizes[place.axis]
        return tuple(sizes)

    @property
    def ndim(self) -> int:
        return self.addresses.ndim

    @property
    def time(self) -> Place | None:
        return next((place for place in self.places if not place.size.batch), None)

    @property
    def batch(self) -> Place | None:
        return next((place for place in self.places if place.size.batch), None)

    @property
    def length(self) -> Length:
        assert self.time
        return length_of(self.time.size)

    def has_time_at(self, *axes: int) -> bool:
        return self.time is not None and self.time.axis in axes

    def changed(self, **fields: Any) -> Self:
        return replace(self, **fields)

    def moved(self, addresses: Array, axes: Sequence[int | None]) -> Self:
        """With other addresses, in which each axis has gone to the one in `axes`."""
        places = [place._replace(axis=axis) for place in self.places if (axis := axes[place.axis]) is not None]
        return replace(self, addresses=addresses, places=tuple(sorted(places, key=lambda place: place.axis)))

    def holding(self, addresses: Array, dtype: np.dtype[Any] | None = None) -> Tensor:
        """A new result with this tensor's axes."""
        return Tensor(addresses, self.dtype if dtype is None else dtype, self.places, None, self.flipped)

    def with_length(self, length: Length, timeline: Timeline | None) -> Self:
        places = tuple(place._replace(size=Size(length)) if place is self.time else place for place in self.places)
        return replace(self, places=places, timeline=timeline)

    def without(self, dropped: Place | None) -> Self:
        places = tuple(place for place in self.places if place is not dropped)
        if dropped is not self.time:
            return replace(self, places=places)
        return replace(self, places=places, timeline=None, flipped=False)


# A constant may also be an array of objects, some of which are sizes.
type Operand = Tensor | Constant


def memory_order(addresses: Array) -> list[int]:
    """The axes from the slowest in memory to the fastest, judged in the middle, away from any padding."""
    if not addresses.size:
        return list(range(addresses.ndim))
    middle = tuple(size // 2 for size in addresses.shape)
    here = addresses.item(middle)
    strides = [
        (size > 1 and abs(here - addresses.item((*middle[:axis], middle[axis] - 1, *middle[axis + 1 :])))) or math.inf
        for axis, size in enumerate(addresses.shape)
    ]
    return sorted(range(addresses.ndim), key=lambda axis: -strides[axis])
