"""What all updaters share: regularisation, clipping, accumulation and settings for groups of weights."""

from __future__ import annotations

import dataclasses
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from anydiff.ir import ArgumentError, Builder, Variable, dtypes, shapes
from anydiff.ir.types import TensorType
from anydiff.schedules.base import Schedule, base_rate
from anydiff.support.fields import make_plain

Moments = dict[str, Variable]

_OTHERS_NAMES = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "beta1": "betas",
    "beta2": "betas",
    "b1": "betas",
    "b2": "betas",
}
_OF_THE_WHOLE_STEP = ("clip_norm", "accumulate", "groups")


@dataclass(frozen=True)
class Updater(ABC):
    """The base of the updaters. `learning_rate` is a number or a schedule.

    A step does the following, in order. It takes the gradient of `accumulate` calls as one batch. It limits each
    element to `clip_value`, then scales all gradients together to a norm of at most `clip_norm`. It
    adds `weight_decay * weight + l1 * sign(weight)`. With `decoupled_weight_decay` it shrinks the
    weight by the share `learning_rate * weight_decay` instead of adding the first of those.

    `groups` maps a weight, a scope, a shell pattern or a tuple of them to the settings that differ there, as in
    `{"encoder": {"learning_rate": 1e-5}}`. Where several match, the later ones win. Under a schedule,
    a number given as a group's rate is that schedule's base there.
    """

    learning_rate: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    l1: float = 0.0
    clip_value: float | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    groups: Any = ()

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in settings.keys() - known:
            ours = _OTHERS_NAMES.get(name)
            advice = f"write {ours}=" if ours in known else f"it has: {', '.join(known)}"
            raise ArgumentError(f"{cls.__name__} has no setting {name}=; {advice}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", _frozen_groups(self.groups))
        make_plain(self)
        if not isinstance(self.learning_rate, Schedule):
            shapes.require_range(self.learning_rate, "learning_rate", 0, sys.float_info.max)
        shapes.require_range(self.weight_decay, "weight_decay", 0)
        shapes.require_range(self.l1, "l1", 0)
        shapes.as_flag(self.decoupled_weight_decay, "decoupled_weight_decay")
        for name in ("clip_value", "clip_norm"):
            if getattr(self, name) is not None:
                shapes.require_range(getattr(self, name), name, 0)
        if not shapes.is_int(self.accumulate) or self.accumulate < 1:
            raise ArgumentError(f"accumulate must be an integer of at least 1, not {self.accumulate!r}")
        for number in range(len(self.groups)):
            for_groups(self, [number])

    @property
    @abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the states that it keeps for each weight. They start as zeros."""

    @property
    def _scalars(self) -> tuple[str, ...]:
        """Like `_moments`, but one float64 number each. "count" is given: the weight's updates, with this one."""
        return ()

    @property
    def _gain(self) -> float:
        """The most that a change can be, over the rate and the largest gradient so far. See `finiteness.py`."""
        return math.inf

    @abstractmethod
    def _change(self, sd: Builder, gradient: Variable, moments: Moments, rate: Variable) -> tuple[Variable, Moments]:
        """What to subtract from the weight, and the new moments. `rate` is a float64 scalar."""

    def __repr__(self) -> str:
        changed = [f.name for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default]
        settings = [repr(self.learning_rate), *(f"{name}={getattr(self, name)!r}" for name in changed)]
        return f"{type(self).__name__}({', '.join(settings)})"


def group_rates(updater: Updater) -> dict[int, float]:
    """The base rate of each group that has its own."""
    rates = (dict(settings).get("learning_rate") for _, settings in updater.groups)
    return {number: base_rate(rate) for number, rate in enumerate(rates) if rate is not None}


def for_groups(updater: Updater, numbers: Sequence[int]) -> Updater:
    """The updater of a weight that is in these groups."""
    settings = dict(setting for number in numbers for setting in updater.groups[number][1])
    allowed = [field.name for field in dataclasses.fields(updater) if field.name not in _OF_THE_WHOLE_STEP]
    for name in settings:
        if name not in allowed:
            raise ArgumentError(f"a group cannot set {name!r}; it can set: {', '.join(allowed)}")
    changed = dataclasses.replace(updater, groups=(), **settings) if numbers else updater
    if isinstance(updater.learning_rate, Schedule) and not isinstance(changed.learning_rate, Schedule):
        return dataclasses.replace(changed, learning_rate=updater.learning_rate)  # the number is its base
    return changed


def kept_states(updater: Updater, weight: Variable, accumulators: int) -> dict[str, TensorType]:
    """What a step keeps for the weight. Most changes are too small for a narrow float, so it has a wide master."""
    arrays = (*updater._moments, *accumulator_names(accumulators), *["master"] * dtypes.is_narrow(weight.dtype))
    kept = dict.fromkeys(arrays, TensorType(dtypes.widened(weight.dtype), weight.shape))
    return kept | dict.fromkeys(updater._scalars, TensorType(dtypes.float64, ()))


def apply_update(
    updater: Updater, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable
) -> tuple[Variable, Moments]:
    counted = {"count": moments["count"] + 1} if "count" in updater._scalars else {}
    if updater.l1:
        gradient = gradient + updater.l1 * sd.math.sign(weight)
    if updater.weight_decay and updater.decoupled_weight_decay:
        weight = weight * (1 - rate * updater.weight_decay).astype(weight.dtype)
    elif updater.weight_decay:
        gradient = gradient + updater.weight_decay * weight
    change, moments = updater._change(sd, gradient, moments | counted, rate)
    return weight - change, moments | counted


def gain_of(updater: Updater) -> float:
    return updater._gain


def accumulator_names(count: int) -> list[str]:
    return [f"accumulated_{number}" if number else "accumulated" for number in range(count)]


def _frozen_groups(groups: Any) -> tuple[Any, ...]:
    """((names, ((setting, value), ...)), ...), which can be compared and saved."""
    form = 'groups must map weights or scopes to settings, as in {"encoder": {"learning_rate": 1e-5}}'
    try:
        pairs = [(members, dict(settings)) for members, settings in dict(groups or ()).items()]
    except (TypeError, ValueError):
        raise ArgumentError(f"{form}, not {groups!r:.60}") from None
    frozen = []
    for members, settings in pairs:
        listed = members if isinstance(members, tuple | frozenset) else (members,)
        if not all(isinstance(member, str | Variable) for member in listed):
            raise ArgumentError(f"{form}, but has the key {members!r:.60}")
        names = tuple(sorted(member if isinstance(member, str) else member.name for member in listed))
        frozen.append((names, tuple(settings.items())))
    return tuple(frozen)
