from enum import IntEnum

from rnnstream.engine.steps import Step

class Role(IntEnum):
    LOCAL = 0
    CONSTANT = 1
    READ = 2
    WRITE = 3
    KEEP_LAST = 4

class Pass:
    def __init__(
        self,
        steps: tuple[Step, ...],
        values: list[tuple[Role, int, int, int, int, object]],
        state_parts: list[tuple[int, int]],
        state_size: int,
        itemsize: int,
        reverse: bool = ...,
        collapsed: bool = ...,
    ) -> None: ...
