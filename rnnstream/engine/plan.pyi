from rnnstream.common.arrays import Array
from rnnstream.engine.driver import Pass
from rnnstream.engine.steps import Step

MOST_PORTS: int

class Plan:
    def __init__(
        self,
        stages: tuple[tuple[Pass, ...], ...],
        temporaries: list[tuple[int, bool]],
        state_size: int,
        itemsize: int,
        errors: tuple[tuple[type[Exception], str], ...] = ...,
    ) -> None: ...
    def run(
        self,
        sequences: list[Array],
        state: Array,
        steps: int,
        lengths: Array | None = ...,
        mask: Array | None = ...,
        threads: int = ...,
    ) -> None: ...

def plan_of_step(step: Step, inputs: list[int], outputs: list[int], state_size: int, reverse: bool) -> Plan: ...
