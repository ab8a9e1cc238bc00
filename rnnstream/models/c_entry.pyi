from collections.abc import Callable

from rnnstream.models.stream import Stream

class CEntry:
    stream: Stream
    address: int
    function: int
    context: int
    input_size: int
    output_size: int
    ctypes: Callable[[int, int, int, int], int]
    def __init__(self, stream: Stream) -> None: ...
