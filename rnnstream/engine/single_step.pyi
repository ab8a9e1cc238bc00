from typing import Any

from rnnstream.common.arrays import Array
from rnnstream.engine.plan import Plan

class SingleStep:
    def __init__(self, plan: Plan) -> None: ...
    def run(self, x: Array, names: tuple[str, ...], states: tuple[Any, ...]) -> list[Array]: ...
