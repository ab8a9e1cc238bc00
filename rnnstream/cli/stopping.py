"""Ctrl-C and SIGTERM during `rnnstream run`."""

import signal
from collections.abc import Iterator
from typing import Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


class Stopper:
    """Turns a signal into `Stopped`. On a live pipe the first one waits until all that has been read is answered."""

    def __init__(self, is_live: bool) -> None:
        self.may_wait, self.number = is_live, 0
        self.is_forced = False  # a second signal came in the middle of an answer

    def __enter__(self) -> Self:
        self.handlers = [signal.signal(number, self.handle) for number in SIGNALS]
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in zip(SIGNALS, self.handlers, strict=True):
            signal.signal(number, handler)

    def handle(self, number: int, _: object) -> None:
        if self.number or not self.may_wait:
            self.is_forced = self.may_wait
            raise Stopped(number)
        self.number = number

    def watched[T](self, items: Iterator[T]) -> Iterator[T]:
        """A signal ends the wait for the next item."""
        may_wait = self.may_wait
        while True:
            try:
                self.may_wait = False
                if self.number:
                    raise Stopped(self.number)
                item = next(items, None)
            finally:
                self.may_wait = may_wait
            if item is None:
                return
            yield item
