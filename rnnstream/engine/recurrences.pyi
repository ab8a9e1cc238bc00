from typing import TypeAlias

from rnnstream.common.arrays import Array
from rnnstream.engine.cells import Cell
from rnnstream.engine.steps import Step
from rnnstream.graph.frame import View

_Operand: TypeAlias = View | int | None

class Recur(Step):
    def __init__(
        self,
        cell: Cell,
        x: _Operand,
        y: int,
        state: int,
        live: _Operand = ...,
        repeat: bool = ...,
        tape: int | None = ...,
        gates: int | None = ...,
    ) -> None: ...

class Unwind(Step):
    def __init__(
        self, cell: Cell, tape: int, dy: int, dgates: int | None, dp: int, dx: int, wants_dx: bool
    ) -> None: ...

class Scan(Step):
    def __init__(
        self,
        cell: Cell,
        x: _Operand,
        initial: _Operand,
        live: _Operand,
        y: int,
        final: int,
        rows: int,
        length: int,
        reverse: bool,
    ) -> None: ...

class Delay(Step):
    def __init__(self, x: View, out: int, delays: Array, state: int, itemsize: int) -> None: ...

class Loop(Step):
    def __init__(
        self, steps: tuple[Step, ...], values: Array, memory: int, update: int, state: int, size: int, itemsize: int
    ) -> None: ...
