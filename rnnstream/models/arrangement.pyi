from typing import Any

from rnnstream.common.arrays import Array
from rnnstream.models.frames import Frame

class Arrangement:
    steps: int
    rows: int
    batch: int | None
    def view(self, frame: Frame, x: Any, steps: int | None = ...) -> Array: ...
    def restore(self, frame: Frame, frames: Array) -> Array: ...
    def mask(self, mask: Any) -> Array: ...
