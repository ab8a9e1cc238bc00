from typing import Any

from rnnstream.common.arrays import Array
from rnnstream.engine.cells import Cell

class SingleStep:
    def __init__(self, cell: Cell) -> None: ...
    def run(self, x: Array, names: tuple[str, ...], states: tuple[Any, ...]) -> list[Array]: ...
