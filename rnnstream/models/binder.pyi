from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.engine.plan import Plan
from rnnstream.graph.frame import Graph
from rnnstream.models.arrangement import Arrangement
from rnnstream.models.frames import Frame
from rnnstream.models.state import StateLayout

class Binder:
    plan: Plan
    inputs: tuple[Frame, ...]
    outputs: tuple[Frame, ...]
    def __init__(
        self,
        graph: Graph,
        dtype: np.dtype[Any],
        plan: Plan | None = ...,
        layout: StateLayout | None = ...,
        slots: list[int] | None = ...,
    ) -> None: ...
    def arrange(
        self, x: Any, layout: str | None, default_layout: str
    ) -> tuple[Arrangement, list[Any], dict[str, Any]]: ...
    def run(
        self,
        x: Any,
        state: Mapping[str, Any] | None,
        max_ts_length: Any,
        mask: Any,
        resets: Any,
        layout: str | None,
        default_layout: str,
        threads: int,
    ) -> tuple[Any, Array, bool]: ...
