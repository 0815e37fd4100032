"""Runge-Kutta steps, and the control of their size (Hairer, Norsett and Wanner, "Solving ODEs I", II.4 and II.5).

A step is a fraction of the interval between two of the times asked for, and never crosses one. So a time is a
parameter like any other, and its derivatives are as accurate as the solution.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anydiff.ir import Builder, Variable, dims, dtypes
from anydiff.ops.common.solvers import State, total
from anydiff.ops.convergence import goes_on

Field: TypeAlias = Callable[[Variable, State], State]  # from a float64 time and a state, to its slopes
# Each row weighs the slopes so far into the next stage. The last stage is the step's result, and begins the next step.
Tableau: TypeAlias = Sequence[tuple[float, Sequence[float]]]

RK4: Tableau = ((0.5, (0.5,)), (0.5, (0, 0.5)), (1, (0, 0, 1)), (1, (1 / 6, 1 / 3, 1 / 3, 1 / 6)))
DOPRI5: Tableau = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_DOPRI5_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_SAFETY, _MIN_FACTOR, _MAX_FACTOR = 0.9, 0.2, 10.0


def _increments(sd: Builder, size: Variable, weights: Sequence[float], slopes: Sequence[State]) -> State:
    size = sd.as_variable(size, slopes[0][0].dtype)
    return [size * total(w * k for w, k in zip(weights, own, strict=True) if w) for own in zip(*slopes, strict=True)]


def step(
    sd: Builder, field: Field, tableau: Tableau, time: Variable, size: Variable, state: State, slope: State
) -> tuple[State, list[State]]:
    """The state after one step, and the slopes of all its stages."""
    slopes, stage = [slope], state
    for share, weights in tableau:
        stage = [y + change for y, change in zip(state, _increments(sd, size, weights, slopes), strict=True)]
        slopes.append(field(time + share * size, stage))
    return stage, slopes


def after_first(sd: Builder, first: State, later: State, t: Variable) -> State:
    """The states at all the times."""
    joined = (sd.concat([x[None], rest]) for x, rest in zip(first, later, strict=True))
    return [y if y.shape[0] == t.shape[0] else sd.ensure_shape(y, t.shape + y.shape[1:]) for y in joined]


class Tolerance(NamedTuple):
    rtol: float
    atol: float
    is_probe: bool = False  # then the array only informs the size of the steps, and may be NaN


class Progress(NamedTuple):
    interval: Variable
    fraction: Variable  # of that interval, which is done
    state: State
    slope: State
    size: Variable  # of the next step, in time
    tries: Variable  # of the steps so far, those that did not finish an interval


class Controller:
    """Takes Dormand and Prince's steps through the float64 times `t`, with a tolerance for each of a state's arrays."""

    def __init__(self, sd: Builder, field: Field, t: Variable, tolerances: Sequence[Tolerance], max_steps: int) -> None:
        self._sd, self._field, self._t, self._tolerances, self._max_steps = sd, field, t, tolerances, max_steps

    def _norm(self, arrays: State, *states: State) -> Variable:
        """The largest of the arrays' root mean squares, in units of the error that is allowed at these states."""
        sd, norms = self._sd, []
        for x, (rtol, atol, is_probe), *ys in zip(arrays, self._tolerances, *states, strict=True):
            magnitude = functools.reduce(sd.math.maximum, map(abs, ys))
            ratio = sd.where(x == 0, 0, x / (atol + rtol * magnitude)) + 0 * magnitude  # an overflow is NaN
            ratio = sd.where(sd.math.isnan(ratio), 0, ratio) if is_probe else ratio
            norms.append(sd.math.square(ratio).sum().astype(dtypes.float64) / dims.maximum(x.size, 1))
        return sd.stop_gradient(sd.math.sqrt(functools.reduce(sd.math.maximum, norms)))

    def start(self, state: State) -> Progress:
        """The first step changes the state by about a hundredth, and is at most a hundredth of the way."""
        sd, t = self._sd, self._t
        slope, way = self._field(t[0], state), sd.stop_gradient(abs(t[1:] - t[:-1]).sum())
        size, rate = self._norm(state, state), self._norm(slope, state)
        guess = sd.where((size > 1e-5) & (rate > 1e-5), 0.01 * size / rate, 0)
        first = sd.where(way > 0, sd.math.clip(guess, 1e-6 * way, 0.01 * way), 1)
        none = sd.as_variable(0, dtypes.int64)
        return Progress(none, sd.as_variable(0, dtypes.float64), state, slope, first, none)

    def goes_on(self, now: Progress, unfinished: Variable) -> Variable:
        too_many = (
            f"it needs more than max_steps={self._max_steps} steps; the equation may be stiff, or the tolerances "
            "too tight"
        )
        too_short = "its steps have shrunk to nothing; the solution may blow up, or fn may give NaN"
        needs = {too_short: now.size > 0, too_many: now.tries <= self._max_steps}
        return goes_on(self._sd, "odeint", unfinished, needs)

    def attempt(self, now: Progress) -> tuple[Progress, Variable, Variable]:
        """Try one step. Returns the new progress, whether the step was accepted, and the fraction that it aimed at."""
        sd, begin = self._sd, self._t[now.interval]
        span = self._t[now.interval + 1] - begin
        length = sd.stop_gradient(abs(span))
        aim = sd.math.minimum(now.fraction + now.size / length, 1)
        size = (aim - now.fraction) * span
        state, slopes = step(sd, self._field, DOPRI5, begin + now.fraction * span, size, now.state, now.slope)
        error = self._norm(_increments(sd, size, _DOPRI5_ERROR, slopes), now.state, state)
        error = sd.where(sd.math.isnan(error), math.inf, error)
        # Rounding may lengthen the shortest steps, which would then be tried for ever.
        is_accepted, taken = error <= 1, sd.math.minimum((aim - now.fraction) * length, now.size)
        arrives = is_accepted & (aim == 1)
        best = taken * sd.math.clip(_SAFETY * error**-0.2, _MIN_FACTOR, _MAX_FACTOR)

        def chosen(new: State, old: State) -> Any:
            return [sd.where(is_accepted, a, b) for a, b in zip(new, old, strict=True)]

        after = Progress(
            now.interval + arrives,
            sd.where(arrives, 0, sd.where(is_accepted, aim, now.fraction)),
            chosen(state, now.state),
            chosen(slopes[-1], now.slope),
            sd.where(arrives, sd.math.maximum(best, now.size), best),  # the interval's end cut that step short
            now.tries + ~arrives,
        )
        return after, is_accepted, aim
