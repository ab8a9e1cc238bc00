from enum import IntEnum

from rnnstream.common.arrays import Array

class Function(IntEnum):
    IDENTITY = 0

class Reduction(IntEnum):
    SUM = 0
    SUM_SQUARES = 1
    LARGEST = 2

INSTRUCTION_SET: str
BLAS_ONLY: bool

def available() -> list[str]: ...
def apply_in_place(function: int, alpha: float, beta: float, x: Array, second: Array | None = ...) -> None: ...
def multiply_adds(rounds: int) -> float: ...
