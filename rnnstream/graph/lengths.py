"""A sequence's length as an exact expression in T, the steps of an input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

LONGEST_PERIOD = 2**16


class NoRuleError(ValueError):
    """No rule says what this does along time. It can still be traced for each length."""


@dataclass(frozen=True)
class Length:
    """`values[T % period] + growth * (T // period)`, in its shortest period.

    Sums and floor divisions of T all have this form, so two lengths are equal exactly if their fields are.
    `clock` tells the T of one input from that of another, which may differ.
    """

    values: tuple[int, ...]
    growth: int = 0
    clock: int = 0

    @staticmethod
    def of(function: Callable[[int], int], period: int, clock: int) -> Length:
        """From a function of T that grows by the same amount in each `period`."""
        if period > LONGEST_PERIOD:
            raise NoRuleError(f"its strides repeat only after more than {LONGEST_PERIOD} steps")
        values = [function(steps) for steps in range(2 * period)]
        for short in (divisor for divisor in range(1, period + 1) if period % divisor == 0):
            growth = values[short] - values[0]
            if all(values[steps + short] - values[steps] == growth for steps in range(period)):
                break
        return Length(tuple(values[:short]), growth, clock if growth or short > 1 else 0)

    @property
    def period(self) -> int:
        return len(self.values)

    @property
    def rate(self) -> Fraction:
        return Fraction(self.growth, self.period)

    @property
    def constant(self) -> int | None:
        return self.values[0] if self.period == 1 and not self.growth else None

    def __call__(self, steps: Any) -> Any:
        """At a number of steps, or an array of them."""
        values: Any = np.array(self.values) if isinstance(steps, np.ndarray) else self.values
        return values[steps % self.period] + self.growth * (steps // self.period)

    def _combined(self, other: Length | int, function: Callable[[int, int], int]) -> Length:
        second = other if isinstance(other, Length) else Length((other,))
        clocks = {length.clock for length in (self, second) if length.constant is None}
        if len(clocks) > 1:
            raise NoRuleError("it combines the lengths of two inputs")
        period = math.lcm(self.period, second.period)
        if period == 1:
            start = function(self.values[0], second.values[0])
            growth = function(self.values[0] + self.growth, second.values[0] + second.growth) - start
            return Length((start,), growth, max(clocks) if growth else 0)
        return Length.of(lambda steps: function(self(steps), second(steps)), period, max(clocks, default=0))

    def __add__(self, other: Length | int) -> Length:
        return self._combined(other, lambda a, b: a + b)

    def __sub__(self, other: Length | int) -> Length:
        return self._combined(other, lambda a, b: a - b)

    def __mul__(self, factor: int) -> Length:
        return self._combined(factor, lambda a, b: a * b)

    def __floordiv__(self, divisor: int) -> Length:
        period = self.period * abs(divisor) // math.gcd(self.growth, divisor)
        return Length.of(lambda steps: self(steps) // divisor, period, self.clock)

    def __mod__(self, divisor: int) -> Length:
        return self - self // divisor * divisor

    def larger(self, other: Length) -> Length:
        """The maximum at each T, of two that grow alike."""
        if self.rate != other.rate:
            raise NoRuleError("it compares lengths that grow at different rates")
        return self._combined(other, max)

    def smaller(self, other: Length) -> Length:
        return self + other - self.larger(other)

    def after(self, inner: Length) -> Length:
        """With `inner` in the place of T."""
        return Length.of(lambda steps: self(inner(steps)), self.period * inner.period, inner.clock)

    def holds_from(self) -> int | None:
        """The least T from which on this is never negative, if there is one."""
        if self.growth <= 0:
            return 0 if self.growth == 0 and min(self.values) >= 0 else None
        last_negatives = [(-value - 1) // self.growth * self.period + at for at, value in enumerate(self.values)]
        return max(*last_negatives, -1) + 1

    def __str__(self) -> str:
        if self.constant is not None:
            return str(self.constant)
        term = "T" if self.rate == 1 else f"{self.rate} T"
        offset = f" {'+-'[self.values[0] < 0]} {abs(self.values[0])}" * bool(self.values[0])
        return f"{'about ' * (self.period > 1)}{term}{offset}"


T = Length((0,), 1)


@dataclass(frozen=True)
class Condition:
    """What a graph takes for granted: that `length` is not negative or, if `exact`, that it is 0."""

    length: Length
    exact: bool
    name: str  # of the node that needs it

    def holds(self, steps: Any) -> Any:
        return self.length(steps) == 0 if self.exact else self.length(steps) >= 0
