from rnnstream.common.arrays import Array
from rnnstream.engine.steps import Step
from rnnstream.graph.node import View

COUNTER_BASE: int

class History(Step):
    def __init__(
        self,
        x: View,
        out: int,
        pieces: Array,
        frame: int,
        x_slots: int,
        out_slots: int,
        state: int,
        size: int,
        itemsize: int,
    ) -> None: ...

class Counter(Step):
    def __init__(self, out: int, change: float, state: int, itemsize: int) -> None: ...

class Running(Step):
    def __init__(
        self, x: View, live: View | None, out: int, formula: tuple[int, float, float], state: int, itemsize: int
    ) -> None: ...

class Seed(Step):
    def __init__(self, x: View, state: int, size: int, itemsize: int) -> None: ...

class Held(Step):
    def __init__(self, out: int, state: int, size: int, itemsize: int) -> None: ...

class Loop(Step):
    def __init__(self, steps: tuple[Step, ...], values: Array, memories: Array, itemsize: int) -> None: ...
