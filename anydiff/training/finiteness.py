"""Finding out, before a step stores anything, that all of it will be finite.

To look at every new weight and moment, a step must hold them aside and then copy them, which takes a quarter longer.
So it usually looks at the gradients alone. While those are below `LARGE_GRADIENT`, each updater's moments stay
finite, and its `_gain` bounds the change of a weight. A change below `_MAX_CHANGE` is lost in the rounding of the
largest float32, so it cannot overflow any weight.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anydiff.ir import Builder, Variable, dtypes
from anydiff.training.updater import Moments, Updater, gain_of

MESSAGE = "the loss, a gradient or a new value is not finite"
LARGE_GRADIENT = 1e12
_MAX_CHANGE = 1e30


class Scale(NamedTuple):
    updater: Updater
    weight: Variable
    gradient: Variable
    rate: Variable


def _total(sd: Builder, arrays: Iterable[Variable]) -> Variable:
    sums = [sd.as_variable(array.sum(), dtypes.float32) for array in arrays]
    return functools.reduce(operator.add, sums) if sums else sd.as_variable(0, dtypes.float32)


def are_finite(sd: Builder, values: Sequence[Variable], changes: Mapping[Variable, Variable]) -> Variable:
    """`changes` maps stored values to their next ones. An infinity that is there already, as in a mask, may stay."""
    traces = [value - value for value in values]  # each element is 0 or NaN
    return _total(sd, traces + [sd.where(new == old, 0, new - new) for old, new in changes.items()]) == 0


def are_moderate(sd: Builder, scales: Sequence[Scale]) -> Variable:
    terms, limits = [], dict[Variable, float]()
    for updater, weight, gradient, rate in scales:
        decay = updater.weight_decay
        is_added = decay and not updater.decoupled_weight_decay
        terms += [gradient * gradient + sd.math.square(decay * weight) if is_added else gradient * gradient]
        limit = _MAX_CHANGE / (3 * LARGE_GRADIENT * gain_of(updater)) if updater.l1 < LARGE_GRADIENT else 0
        limits[rate] = min(limits.get(rate, limit), limit, 1 / decay if decay and not is_added else limit)
    holds = (abs(rate) < limit for rate, limit in limits.items())
    return functools.reduce(operator.and_, holds, _total(sd, terms) < LARGE_GRADIENT**2)


def can_be_bounded(updaters: Iterable[Updater], moments: Iterable[Moments]) -> bool:
    """Whether `are_moderate` can ever hold, and the moments are what moderate gradients leave."""
    means = (own[name] for own in moments for name in ("mean", "velocity") if name in own)
    is_moderate = all(np.abs(mean.value).max(initial=0) < LARGE_GRADIENT for mean in means)
    return is_moderate and all(np.isfinite(gain_of(updater)) for updater in updaters)
