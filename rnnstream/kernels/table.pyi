from enum import IntEnum

class Function(IntEnum):
    IDENTITY = 0
    ADD = 18

class Reduction(IntEnum):
    SUM = 0
    SUM_SQUARES = 1
    LARGEST = 2

INSTRUCTION_SET: str
BLAS_ONLY: bool

def available() -> list[str]: ...
def multiply_adds(rounds: int) -> float: ...
