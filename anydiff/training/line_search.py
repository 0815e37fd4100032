"""A line search for the strong Wolfe conditions, as one loop of graph ops.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright, "Numerical Optimization": longer and longer steps until a
minimum is bracketed, and then cubic interpolation inside the bracket. Its constants and safeguards are PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from anydiff.ir import Builder, Variable

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's two constants
_MIN_GROWTH, _MAX_GROWTH = 0.01, 10.0
_LEAP = 1e4  # the growth of a step that rounding has swallowed
_MARGIN = 0.1  # of a bracket, at each end


class Point(NamedTuple):
    """On the line. All three are float64 scalars."""

    length: Variable
    loss: Variable
    slope: Variable


class _Search(NamedTuple):
    best: Point  # the lowest so far that has sufficient decrease
    gradient: Variable  # there
    other: Point  # the bracket's other end, which is at infinity until there is one
    length: Variable  # the next to try
    was_near_end: Variable
    goes_on: Variable
    trials: Variable


def _chosen(sd: Builder, condition: Variable, a: Point, b: Point) -> Point:
    return Point(*(sd.where(condition, *pair) for pair in zip(a, b, strict=True)))


def _cubic_minimum(sd: Builder, a: Point, b: Point, low: Variable, high: Variable) -> Variable:
    """Between `low` and `high`, of the cubic that fits both points. It is the middle if the cubic has none."""
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
    root = sd.math.sign(b.length - a.length) * sd.math.sqrt(bend * bend - a.slope * b.slope)
    length = b.length - (b.length - a.length) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    return sd.where(sd.math.isnan(length), (low + high) / 2, sd.math.clip(length, low, high))


def _is_finite(sd: Builder, point: Point) -> Variable:
    return sd.math.isfinite(point.loss) & sd.math.isfinite(point.slope)


def _inside(sd: Builder, best: Point, other: Point, was_near_end: Variable) -> tuple[Variable, Variable]:
    """The next length in a bracket, and whether it is near an end. Two such in a row would hardly narrow it."""
    low, high = sd.math.minimum(best.length, other.length), sd.math.maximum(best.length, other.length)
    length = sd.where(_is_finite(sd, other), _cubic_minimum(sd, best, other, low, high), best.length)
    away = sd.math.clip(length, low + _MARGIN * (high - low), high - _MARGIN * (high - low))
    stays_near = (length != away) & ~was_near_end & (length > low) & (length < high)
    return sd.where(stays_near, length, away), stays_near


def strong_wolfe(
    sd: Builder,
    evaluate: Callable[[Variable], tuple[Point, Variable]],
    start: Point,
    gradient: Variable,
    first_length: Variable,
    resolution: Variable,
    max_trials: int,
) -> tuple[Point, Variable]:
    """A point that meets both conditions, and the gradient there, given a function of the length that gives those.

    `resolution` is the length that changes the loss by its rounding. If the bracket gets narrower, or the trials run
    out, the point is the lowest that meets the first condition, which may be `start`. A trial whose loss or slope is
    not finite counts as too long.
    """

    def trial(search: _Search) -> tuple[_Search]:
        new, new_gradient = evaluate(search.length)
        is_swallowed = (new.length < 16 * resolution) | ((new.loss == start.loss) & (new.slope == start.slope))
        is_first = (search.best.length == 0) & sd.math.isinf(search.other.length)
        leaps = is_first & is_swallowed & (new.slope < _CURVATURE * start.slope)
        is_lower = ~leaps & (is_first | (new.loss < search.best.loss))
        improves = _is_finite(sd, new) & (new.loss <= start.loss + _DECREASE * new.length * start.slope) & is_lower
        is_flat = abs(new.slope) <= -_CURVATURE * start.slope
        has_passed = new.slope * sd.math.sign(search.other.length - search.best.length) >= 0
        best = _chosen(sd, improves, new, search.best)
        other = _chosen(sd, improves, _chosen(sd, has_passed, search.best, search.other), new)
        other = _chosen(sd, leaps, search.other, other)

        is_bracketed = sd.math.isfinite(other.length)
        inside, is_near_end = _inside(sd, best, other, search.was_near_end)
        shortest = new.length + _MIN_GROWTH * (new.length - search.best.length)
        beyond = _cubic_minimum(sd, search.best, new, shortest, _MAX_GROWTH * new.length)
        trials = search.trials + 1
        goes_on = ~(improves & is_flat) & (abs(other.length - best.length) > resolution) & (trials < max_trials)
        best_gradient = sd.where(improves, new_gradient, search.gradient)
        length = sd.where(is_bracketed, inside, sd.where(leaps, _LEAP * new.length, beyond))
        return (_Search(best, best_gradient, other, length, is_bracketed & is_near_end, goes_on, trials),)

    far = Point(*[sd.as_variable(math.inf, "float64")] * 3)
    descends = _is_finite(sd, start) & (start.slope < 0) & (first_length > 0)
    first = _Search(start, gradient, far, first_length, sd.as_variable(False), descends, sd.as_variable(0, "int64"))
    (last,) = sd.while_loop(lambda search: search.goes_on, trial, (first,))
    return last.best, last.gradient
