from collections.abc import Callable

from rnnstream.common.arrays import Array

class Plan:
    def __init__(
        self,
        words: Array,
        read: Callable[[int], Array],
        itemsize: int,
        form: int,
        errors: tuple[tuple[type[Exception], str], ...],
    ) -> None: ...
    def run(
        self,
        inputs: list[Array],
        outputs: list[Array],
        state: Array,
        steps: int,
        lengths: Array | None = ...,
        mask: Array | None = ...,
        resets: Array | None = ...,
        initial: Array | None = ...,
        threads: int = ...,
        stopped: Array | None = ...,
    ) -> list[Array]: ...
