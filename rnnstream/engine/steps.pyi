from typing import TypeAlias

from rnnstream.common.arrays import Array
from rnnstream.engine.matrix import Matrix
from rnnstream.graph.node import View

_Formula: TypeAlias = tuple[int, float, float]

class Step:
    itemsize: int
    cost: int
    def in_slots(self, slots: int) -> Step: ...

class Product(Step):
    def __init__(self, a: View, out: int, matrices: tuple[Matrix, ...], activation: _Formula) -> None: ...

class PairProduct(Step):
    def __init__(self, a: View, b: View | None, out: int, depth: int, itemsize: int) -> None: ...

class Elementwise(Step):
    def __init__(self, a: View, b: View | None, out: int, formula: _Formula, itemsize: int) -> None: ...

class Chain(Step):
    def __init__(self, a: View, b: View, out: int, formula: _Formula, itemsize: int) -> None: ...

class Reduce(Step):
    def __init__(
        self, a: View, out: int, reduction: int, terms: int, scale: float, weights: Array | None, itemsize: int
    ) -> None: ...

class Lookup(Step):
    def __init__(self, a: View, b: View, out: int, width: int, wraps: bool, failure: int, itemsize: int) -> None: ...

class Exact(Step):
    def __init__(self, a: View, out: int, failure: int, itemsize: int) -> None: ...

class Copy(Step):
    def __init__(self, source: int, out: int, runs: Array, singles: Array, itemsize: int) -> None: ...
