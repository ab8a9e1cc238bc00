from rnnstream.common.arrays import Array

class Matrix:
    depth: int
    width: int
    def __init__(self, w: Array, bias: Array | None, form: str) -> None: ...
