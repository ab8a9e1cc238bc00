"""ND4J's configurations and enumerations. Wherever a member is wanted, its name will do."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from rnnstream.graph.functions import Formula
from rnnstream.layers.activation import PARAMETERS, as_formula


class RnnDataFormat(Enum):
    TNS = 0
    NST = 1
    NTS = 2


class LSTMDataFormat(Enum):
    TNS = 0
    NTS = 1
    NST = 2
    T2NS = 3


class LSTMDirectionMode(Enum):
    FWD = 0
    BWD = 1
    BIDIR_SUM = 2
    BIDIR_CONCAT = 3
    BIDIR_EXTRA_DIM = 4


class LSTMActivations(Enum):
    TANH = 0
    RELU = 1
    SIGMOID = 2
    AFFINE = 3
    LEAKY_RELU = 4
    THRESHOLD_RELU = 5
    SCALED_TANH = 6
    HARD_SIGMOID = 7
    ELU = 8
    SOFTSIGN = 9
    SOFTPLUS = 10
    # ND4J's spellings.
    THRESHHOLD_RELU = 5
    SCALED_TAHN = 6


def as_member[Choice: Enum](field: str, value: Any, choices: type[Choice]) -> Choice:
    """Integers are refused: the two LSTM ops number their layouts differently."""
    name = value.name if isinstance(value, Enum) else value
    if not isinstance(name, str) or name.upper() not in choices.__members__:
        raise ValueError(f"{field} must be one of {[member.name for member in choices]}, got {value!r}.")
    return choices[name.upper()]


@dataclass(frozen=True)
class LSTMConfiguration:
    """For `lstm_cell` and `lstm_block`. A `clipping_cell_value` of zero or less turns clipping off."""

    peep_hole: bool = False
    data_format: RnnDataFormat | str = RnnDataFormat.TNS
    forget_bias: float = 0.0
    clipping_cell_value: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "data_format", as_member("data_format", self.data_format, RnnDataFormat))
        for field in ("forget_bias", "clipping_cell_value"):
            object.__setattr__(self, field, float(getattr(self, field)))
            if math.isnan(getattr(self, field)):
                raise ValueError(f"{field} must be a number, got NaN.")


@dataclass(frozen=True)
class LSTMLayerConfig:
    """For `lstm_layer`. An alpha or beta left as None has its activation's default."""

    data_format: LSTMDataFormat | str = LSTMDataFormat.TNS
    direction_mode: LSTMDirectionMode | str = LSTMDirectionMode.FWD
    gate_act: LSTMActivations | str = LSTMActivations.SIGMOID
    cell_act: LSTMActivations | str = LSTMActivations.TANH
    out_act: LSTMActivations | str = LSTMActivations.TANH
    cell_clip: float = 0.0
    ret_full_sequence: bool = True
    ret_last_h: bool = False
    ret_last_c: bool = False
    gate_alpha: float | None = None
    gate_beta: float | None = None
    cell_alpha: float | None = None
    cell_beta: float | None = None
    out_alpha: float | None = None
    out_beta: float | None = None

    def __post_init__(self) -> None:
        fields: dict[str, type[Enum]] = {"data_format": LSTMDataFormat, "direction_mode": LSTMDirectionMode}
        fields.update(dict.fromkeys(("gate_act", "cell_act", "out_act"), LSTMActivations))
        for field, choices in fields.items():
            object.__setattr__(self, field, as_member(field, getattr(self, field), choices))
        if (self.data_format is LSTMDataFormat.T2NS) != (self.direction_mode is LSTMDirectionMode.BIDIR_EXTRA_DIM):
            raise ValueError("data_format T2NS and direction_mode BIDIR_EXTRA_DIM go only with each other.")
        if not self.cell_clip >= 0:
            raise ValueError(f"cell_clip must be positive, or 0 for no clipping, got {self.cell_clip}.")
        if not (self.ret_full_sequence or self.ret_last_h or self.ret_last_c):
            raise ValueError("Set at least one of ret_full_sequence, ret_last_h and ret_last_c.")
        self.activations  # noqa: B018 (checks alpha and beta now)

    @cached_property
    def activations(self) -> list[Formula]:
        """For the gates, the candidate and the output. ND4J ignores a parameter that a formula lacks."""
        formulas = []
        for role in ("gate", "cell", "out"):
            name = getattr(self, f"{role}_act").name.lower()
            parameters = [getattr(self, f"{role}_alpha"), getattr(self, f"{role}_beta")]
            formulas.append(as_formula(role, name, *parameters[: len(PARAMETERS[name]) * (name != "hard_sigmoid")]))
        return formulas

    @cached_property
    def layout(self) -> str:
        """That of `x`."""
        return as_member("data_format", self.data_format, LSTMDataFormat).name.replace("2", "")

    @cached_property
    def directions(self) -> int:
        return 1 if self.direction_mode in (LSTMDirectionMode.FWD, LSTMDirectionMode.BWD) else 2
