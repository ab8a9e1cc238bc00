from typing import TypeAlias

from rnnstream.engine.cells import Cell
from rnnstream.engine.steps import Step
from rnnstream.graph.node import View

_Operand: TypeAlias = View | int | None

class Recur(Step):
    def __init__(
        self,
        cell: Cell,
        x: _Operand,
        y: _Operand,
        state: int,
        live: _Operand = ...,
        repeat: bool = ...,
        states: _Operand = ...,
        tape: int | None = ...,
        gates: int | None = ...,
        lanes: int = ...,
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
