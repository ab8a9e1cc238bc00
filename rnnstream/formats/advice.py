"""The error that tells how to load a file which leaves something unsaid."""

from typing import Any


class MissingArgumentsError(ValueError):
    """`calls` holds the keyword arguments of calls to `load` that have been shown to be right. There may be none."""

    def __init__(self, path: str, problem: str, calls: list[dict[str, Any]]) -> None:
        super().__init__(path, problem, calls)
        self.path, self.problem, self.calls = path, f"Cannot load {path}: {problem}", calls

    def __str__(self) -> str:
        lists = [
            ", ".join([repr(self.path), *(f"{name}={value!r}" for name, value in call.items())]) for call in self.calls
        ]
        calls = " or ".join(f"rnnstream.load({arguments})" for arguments in lists)
        return f"{self.problem} Call {calls}" if calls else self.problem
