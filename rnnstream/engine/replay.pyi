from collections.abc import Hashable

from rnnstream.common.arrays import Array
from rnnstream.engine.plan import Plan

def form_of(x: object, layout: object) -> Hashable: ...
def is_read_in_place(x: Array, frames: Array) -> bool: ...

class Replay:
    steps: int
    rows: int
    batch: int | None
    def __init__(self, plan: Plan, frames: list[Array], y: Array, collapsed: bool, batched: bool) -> None: ...
    def run(self, x: Array, state: Array, lengths: Array | None, threads: int) -> Array: ...
