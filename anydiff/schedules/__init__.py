"""Learning-rate schedules. Each is written in graph ops, so it compiles into the step, saves and exports."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anydiff.ir import ArgumentError, Builder, Variable, shapes
from anydiff.schedules import recording as _recording
from anydiff.schedules.base import Schedule
from anydiff.schedules.base import base_rate as _base_rate
from anydiff.schedules.base import rate_in_graph as _rate_in_graph
from anydiff.schedules.base import require_count as _require_count

__all__ = [
    "Cosine",
    "Exponential",
    "Inverse",
    "Lambda",
    "OneCycle",
    "Piecewise",
    "Polynomial",
    "Schedule",
    "Step",
    "WarmUp",
]


def _require_finite(value: float, what: str, *, positive: bool = False) -> None:
    shapes.require_range(value, what, 0)
    if value == math.inf or (positive and not value):
        raise ArgumentError(f"{what} must be finite{' and above 0' * positive}, not {value!r}")


def _half_cosine(sd: Builder, progress: Variable) -> Variable:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + sd.math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class _FromRate(Schedule):
    """Schedules whose first argument is their base rate."""

    learning_rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_finite(self.learning_rate, "learning_rate")

    @property
    def _base(self) -> float:
        return self.learning_rate


@dataclass(frozen=True)
class Step(_FromRate):
    """`learning_rate * gamma ** (updates // step_size)`."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count(self.step_size, "step_size")
        _require_finite(self.gamma, "gamma")

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        return base * self.gamma ** (done // self.step_size)


@dataclass(frozen=True)
class Exponential(_FromRate):
    """`learning_rate * gamma ** updates`."""

    gamma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_finite(self.gamma, "gamma")

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        return base * self.gamma**done


@dataclass(frozen=True)
class Inverse(_FromRate):
    """`learning_rate / (1 + gamma * updates) ** power`."""

    gamma: float
    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_finite(self.gamma, "gamma")
        _require_finite(self.power, "power")

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        return base / (1 + self.gamma * done) ** self.power


@dataclass(frozen=True)
class Lambda(_FromRate):
    """`learning_rate * factor(updates)`, for any function in graph ops. It is given a float64 scalar variable.

    The function is called once, here. What is kept, compared and saved is the ops that it built.
    """

    factor: Callable[[Variable], Any] | _recording.Recording = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor", _recording.recorded(self.factor))
        super().__post_init__()

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        return base * _recording.replayed(sd, self.factor, done)


@dataclass(frozen=True)
class _Annealing(_FromRate):
    """Schedules that go from `learning_rate` to `final_rate` in `total_updates`, and stay there."""

    total_updates: int
    final_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count(self.total_updates, "total_updates")
        _require_finite(self.final_rate, "final_rate")
        if self.final_rate and not self.learning_rate:
            raise ArgumentError("learning_rate must be above 0 if final_rate is; WarmUp makes a rate rise from 0")

    @abstractmethod
    def _remaining(self, sd: Builder, progress: Variable) -> Variable:
        """The share of the way that is left, from 1 to 0."""

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        final = base / self.learning_rate * self.final_rate if self.final_rate else 0.0
        remaining = self._remaining(sd, sd.math.minimum(done / self.total_updates, 1))
        return remaining * base + (1 - remaining) * final


@dataclass(frozen=True)
class Polynomial(_Annealing):
    """Goes to `final_rate` as `(1 - updates / total_updates) ** power` goes to 0, and stays there."""

    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_finite(self.power, "power", positive=True)

    def _remaining(self, sd: Builder, progress: Variable) -> Variable:
        return (1 - progress) ** self.power


@dataclass(frozen=True)
class Cosine(_Annealing):
    """Goes to `final_rate` along half a cosine wave of `total_updates`, and stays there."""

    def _remaining(self, sd: Builder, progress: Variable) -> Variable:
        return _half_cosine(sd, progress)


@dataclass(frozen=True)
class Piecewise(Schedule):
    """Constant rates, each from the update that is its key: `Piecewise({0: 0.1, 1000: 0.01})`.

    The base rate is the first that is above 0.
    """

    rates: Mapping[int, float] | tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        try:
            rates = dict(self.rates)
        except (TypeError, ValueError):
            raise ArgumentError(
                f"rates must map updates to rates, as in {{0: 0.1, 1000: 0.01}}, not {self.rates!r:.60}"
            ) from None
        for start, rate in rates.items():
            _require_count(start, "each key of rates", 0)
            _require_finite(rate, "each rate")
        if 0 not in rates:
            raise ArgumentError("rates needs the key 0, for the rate of the first update")
        if not any(rates.values()):
            raise ArgumentError("rates needs a rate above 0")
        object.__setattr__(self, "rates", sorted(rates.items()))
        super().__post_init__()

    @property
    def _base(self) -> float:
        return next(rate for rate in dict(self.rates).values() if rate)

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        (_, first), *later = dict(self.rates).items()
        current = sd.as_variable(first, "float64")
        for start, rate in later:
            current = sd.where(done >= start, rate, current)
        return base / self._base * current


@dataclass(frozen=True)
class OneCycle(_FromRate):
    """Rises to `learning_rate` for the share `pct_start` of `total_updates`, and falls for the rest.

    It starts at `learning_rate / div_factor`, ends at that over `final_div_factor`, and stays there.
    With `three_phase` it first falls back to its start as fast as it rose. Momentum is not cycled.
    """

    total_updates: int
    pct_start: float = 0.3
    anneal_strategy: str = "cos"
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_count(self.total_updates, "total_updates")
        shapes.require_range(self.pct_start, "pct_start", 0, 1)
        shapes.require_choice(self.anneal_strategy, "anneal_strategy", "cos", "linear")
        _require_finite(self.div_factor, "div_factor", positive=True)
        _require_finite(self.final_div_factor, "final_div_factor", positive=True)
        if shapes.as_flag(self.three_phase, "three_phase"):
            shapes.require_range(self.pct_start, "with three_phase, pct_start", 0, 0.5)

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        peak, first = self.pct_start * self.total_updates - 1, 1 / self.div_factor
        last = first / self.final_div_factor
        corners = [(0, first), (peak, 1), *[(2 * peak, first)] * self.three_phase, (self.total_updates - 1, last)]
        share = sd.as_variable(last, "float64")
        for (start, before), (end, after) in reversed(list(itertools.pairwise(corners))):
            if end > start:
                progress = (done - start) / (end - start)
                remaining = _half_cosine(sd, progress) if self.anneal_strategy == "cos" else 1 - progress
                share = sd.where(done <= end, after + (before - after) * remaining, share)
        return base * share


@dataclass(frozen=True)
class WarmUp(Schedule):
    """Rises in a straight line for `updates`, from `start_factor` times the first rate of `learning_rate`.

    `learning_rate` is a number or another schedule, which starts from its own update 0 once the rise is over.
    """

    learning_rate: float | Schedule
    updates: int
    start_factor: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.learning_rate, Schedule):
            _require_finite(self.learning_rate, "learning_rate")
        _require_count(self.updates, "updates", 0)
        shapes.require_range(self.start_factor, "start_factor", 0, 1)

    @property
    def _base(self) -> float:
        return _base_rate(self.learning_rate)

    def _rate(self, sd: Builder, base: Variable, done: Variable) -> Variable:
        rate = base
        if isinstance(self.learning_rate, Schedule):
            rate = _rate_in_graph(self.learning_rate, sd, base, sd.math.maximum(done - self.updates, 0))
        if not self.updates:
            return rate
        return rate * (self.start_factor + (1 - self.start_factor) * sd.math.minimum(done / self.updates, 1))
