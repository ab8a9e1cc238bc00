from typing import TypeAlias

from rnnstream.common.arrays import Array

_Activations: TypeAlias = tuple[tuple[int, float, float], ...]

class Cell:
    input_size: int
    output_size: int
    state_size: int
    product_size: int
    tape_size: int
    gates_size: int
    dp_size: int
    units: int
    reset_after: bool

class LstmCell(Cell):
    def __init__(
        self,
        w_x: Array,
        w_h: Array,
        bias: Array | None,
        form: str,
        backward: bool = ...,
        activations: _Activations = ...,
        peepholes: tuple[Array, ...] | None = ...,
        projection: Array | None = ...,
        cell_clip: float = ...,
        gate_clip: float = ...,
        forget_bias: float = ...,
        coupled: bool = ...,
        order: tuple[int, ...] = ...,
    ) -> None: ...

class GruCell(Cell):
    def __init__(
        self,
        w_x: Array | tuple[Array, Array],
        w_h: Array | tuple[Array, Array],
        bias: Array | tuple[Array | None, Array | None] | None,
        form: str,
        backward: bool = ...,
        activations: _Activations = ...,
        candidate_bias: Array | None = ...,
        reset_after: bool = ...,
        gate_clip: float = ...,
    ) -> None: ...

class SruCell(Cell):
    def __init__(self, w: Array, bias: Array | None, form: str, backward: bool = ...) -> None: ...

class RnnCell(Cell):
    def __init__(
        self,
        w_x: Array,
        w_h: Array,
        bias: Array | None,
        form: str,
        backward: bool = ...,
        activations: _Activations = ...,
        gate_clip: float = ...,
    ) -> None: ...
