"""Learning-rate schedules. Each is written in graph ops, so it compiles into the step, saves and exports."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from anydiff.ir import Builder, Variable, shapes

__all__ = ["Exponential", "Schedule"]


@dataclass(frozen=True)
class Schedule(ABC):
    """The base of the schedules. They count updates, not epochs, and the first update is number 0."""

    @property
    @abstractmethod
    def _base(self) -> float:
        """The rate that a step stores, and that `step.learning_rate = ...` replaces."""

    @abstractmethod
    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        """The rate after `done` updates. All three are float64 scalars."""


@dataclass(frozen=True)
class Exponential(Schedule):
    """`learning_rate * gamma ** updates`."""

    learning_rate: float
    gamma: float

    def __post_init__(self) -> None:
        shapes.require_range(self.learning_rate, "learning_rate", 0)
        shapes.require_range(self.gamma, "gamma", 0)

    @property
    def _base(self) -> float:
        return self.learning_rate

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        return base * self.gamma**done
