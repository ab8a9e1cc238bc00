"""What the readers of all formats share as they go through a program's nodes: the handling of errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rnnstream.graph.lengths import NoRuleError
from rnnstream.tracing.constants import NotConstantError
from rnnstream.tracing.tracer import BatchError, UnsupportedError, active

# The result of a node that could not be traced, or that reads such a result.
UNKNOWN: Any = object()
_FROM_BAD_NODES = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, RuntimeError)


class InconsistentError(ValueError):
    """A node's operands or settings do not fit each other."""


class Walk:
    """It goes on past what is unsupported, so that one error lists all of that."""

    def __init__(self) -> None:
        self.unsupported: dict[str, str] = {}  # what, and the first node that has it

    def step(self, label: str, kind: str, trace: Callable[[], Any]) -> Any:
        active().name = label
        try:
            return trace()
        except UnsupportedError as error:
            self.unsupported.setdefault(f"{kind} with {error}" if str(error) else kind, label)
            return UNKNOWN
        except NoRuleError, BatchError, NotConstantError, InconsistentError:
            raise
        except _FROM_BAD_NODES as error:
            raise InconsistentError(f"{label} is inconsistent: {error}") from error

    @contextmanager
    def listing_all(self) -> Iterator[None]:
        try:
            yield
        except ValueError:
            if not self.unsupported:
                raise
        if self.unsupported:
            listing = "; ".join(f"{what} (at {where})" for what, where in self.unsupported.items())
            raise UnsupportedError(f"It uses what rnnstream does not support: {listing}.")
