"""What all schedules share, and what a step asks of one."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, overload

from anydiff.ir import ArgumentError, Builder, Variable, shapes
from anydiff.runtime.graph import BaseGraph
from anydiff.support.fields import make_plain

_MAX_UPDATES = 2**53  # what a float64 counts exactly


@dataclass(frozen=True)
class Schedule(ABC):
    """The base of the schedules. They count updates, not epochs, and the first update is number 0.

    Every rate of a schedule is proportional to its base rate, so changing that scales the whole curve.
    """

    def __post_init__(self) -> None:
        make_plain(self)

    @overload
    def __call__(self, updates: int) -> float: ...
    @overload
    def __call__(self, updates: Variable) -> Variable: ...
    def __call__(self, updates: Any) -> Any:
        """The rate of the update that follows `updates` earlier ones. A variable gives a variable."""
        if isinstance(updates, Variable):
            sd = updates.graph
            return self._rate(sd, sd.as_variable(self._base, "float64"), sd.as_variable(updates, "float64"))
        require_count(updates, "updates", 0)
        return rate_after(self, self._base, updates)

    @property
    @abstractmethod
    def _base(self) -> float:
        """The rate that a step stores, and that `step.learning_rate = ...` replaces."""

    @abstractmethod
    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        """The rate after `done` updates. All three are float64 scalars."""


@functools.lru_cache(maxsize=32)
def _as_graph(schedule: Schedule) -> Variable:
    sd = BaseGraph(seed=0, executor="numpy")
    return schedule._rate(sd, sd.placeholder("base", (), "float64"), sd.placeholder("done", (), "float64"))


def require_count(value: int, what: str, least: int = 1) -> None:
    if not shapes.is_int(value) or not least <= value <= _MAX_UPDATES:
        raise ArgumentError(f"{what} must be an integer from {least} to 2**53, not {value!r:.60}")


def base_rate(rate: Any) -> float:
    """Of a number or a schedule."""
    base: float = rate._base if isinstance(rate, Schedule) else rate
    return base


def rate_in_graph(schedule: Schedule, sd: Builder, base: Variable, done: Variable) -> Variable:
    return schedule._rate(sd, base, done)


def rate_after(schedule: Schedule, base: float, updates: int) -> float:
    return float(_as_graph(schedule).eval({"base": base, "done": float(updates)}))
