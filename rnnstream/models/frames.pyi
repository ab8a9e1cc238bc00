from typing import Any

import numpy as np

from rnnstream.graph.frame import Port

class Frame:
    port: Port
    def __init__(self, port: Port, label: str, dtype: np.dtype[Any], slots: int) -> None: ...
