"""What all updaters share: regularisation, clipping, accumulation and settings for groups of weights."""

from __future__ import annotations

import dataclasses
import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeAlias

from anydiff.ir import ArgumentError, Builder, Shape, Variable, dtypes, shapes
from anydiff.ir.types import TensorType
from anydiff.ops.conversion import with_shape
from anydiff.schedules import Lambda
from anydiff.schedules.base import Schedule, base_rate
from anydiff.support.fields import make_plain

Moments: TypeAlias = dict[str, Variable]
Change: TypeAlias = tuple[Variable, Moments]
Rate: TypeAlias = float | Schedule | Callable[[Variable], Any]

_OTHERS_NAMES = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "beta1": "betas",
    "beta2": "betas",
    "b1": "betas",
    "b2": "betas",
}
_OF_THE_WHOLE_STEP = ("clip_norm", "accumulate", "groups")
_KINDS: dict[tuple[str, str], type[Updater]] = {}  # by name and module, the latest last


@dataclass(frozen=True)
class Updater(ABC):
    """The base of the updaters. `learning_rate` is a number, a schedule, or a function of the count of updates.

    To write your own, make a subclass that is a `@dataclass(frozen=True)` of its settings, name the states that it
    keeps in `moments`, and define `change`.

    A step does the following, in order. It takes the gradient of `accumulate` calls as one batch. It limits each
    element to `clip_value`, then scales all gradients together to a norm of at most `clip_norm`. It
    adds `weight_decay * weight + l1 * sign(weight)`. With `decoupled_weight_decay` it shrinks the
    weight by the share `learning_rate * weight_decay` instead of adding the first of those.

    `groups` maps a weight, a scope, a shell pattern or a tuple of them to the settings that differ there, as in
    `{"encoder": {"learning_rate": 1e-5}}`. Where several match, the later ones win. Under a schedule,
    a number given as a group's rate is that schedule's base there.
    """

    learning_rate: Rate = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    l1: float = 0.0
    clip_value: float | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    groups: Any = ()

    def __init_subclass__(cls) -> None:
        _KINDS.pop((cls.__name__, cls.__module__), None)
        _KINDS[cls.__name__, cls.__module__] = cls

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        for kind in cls.__mro__[: cls.__mro__.index(Updater)]:
            has_settings = "__init__" in vars(kind) or inspect.get_annotations(kind)
            if issubclass(kind, Updater) and has_settings and "__dataclass_fields__" not in vars(kind):
                raise ArgumentError(
                    f"{kind.__name__} must be a @dataclass(frozen=True) whose fields are its settings, "
                    "so that they can be compared and saved"
                )
        known = [field.name for field in dataclasses.fields(cls)]
        for name in settings.keys() - known:
            ours = _OTHERS_NAMES.get(name)
            advice = f"write {ours}=" if ours in known else f"it has: {', '.join(known)}"
            raise ArgumentError(f"{cls.__name__} has no setting {name}=; {advice}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", _frozen_groups(self.groups))
        if callable(self.learning_rate) and not isinstance(self.learning_rate, Schedule):
            if any(not callable(dict(own).get("learning_rate", callable)) for _, own in self.groups):
                raise ArgumentError(
                    "a function has no base rate for a group's number to replace; use ad.schedules.Lambda(rate, factor)"
                )
            object.__setattr__(self, "learning_rate", Lambda(1.0, self.learning_rate))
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
    def moments(self) -> tuple[str, ...]:
        """The names of the states that it keeps for each weight. They start as zeros, in at least float32."""
        return ()

    @property
    def scalars(self) -> tuple[str, ...]:
        """Like `moments`, but one float64 number each. "count" is kept for you: the weight's updates, with this one."""
        return ()

    def moment_shape(self, name: str, shape: Shape) -> Shape:
        """The shape of one of `moments`, given its weight's."""
        return shape

    @property
    def _gain(self) -> float:
        """The most that a change can be, over the rate and the largest gradient so far. See `finiteness.py`."""
        return math.inf

    @abstractmethod
    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        """What to subtract from `weight`, and a dict of the new `moments` and `scalars`, all in graph ops.

        It is called for each weight as the step is built. `rate` is a float64 scalar.
        """

    def __repr__(self) -> str:
        changed = [f.name for f in dataclasses.fields(self)[1:] if getattr(self, f.name) != f.default]
        settings = [repr(self.learning_rate), *(f"{name}={getattr(self, name)!r}" for name in changed)]
        return f"{type(self).__name__}({', '.join(settings)})"


def kind_named(name: str, module: str) -> type[Updater] | None:
    """The subclass of that name. It may have moved, as when a script is imported instead of run."""
    return _KINDS.get((name, module)) or next((kind for key, kind in reversed(_KINDS.items()) if key[0] == name), None)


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
    for what, names in (("moments", updater.moments), ("scalars", updater.scalars)):
        if not isinstance(names, tuple | list) or not all(isinstance(name, str) and name for name in names):
            raise ArgumentError(f"{type(updater).__name__}.{what} must be a tuple of names, not {names!r:.60}")
        for name in names:
            is_used = name == "master" or name.startswith("accumulated")
            if is_used or (what == "moments" and name in ("count", *updater.scalars)):
                raise ArgumentError(f"{type(updater).__name__}.{what} cannot hold {name!r}, which has another use")
    sizes = {name: shapes.as_shape(updater.moment_shape(name, weight.shape)) for name in updater.moments}
    sizes |= dict.fromkeys(
        [*accumulator_names(accumulators), *["master"] * dtypes.is_narrow(weight.dtype)], weight.shape
    )
    kept = {name: TensorType(dtypes.widened(weight.dtype), shape) for name, shape in sizes.items()}
    return kept | dict.fromkeys(updater.scalars, TensorType(dtypes.float64, ()))


def apply_update(
    updater: Updater, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable
) -> tuple[Variable, Moments]:
    counted = {"count": moments["count"] + 1} if "count" in updater.scalars else {}
    if updater.l1:
        gradient = gradient + updater.l1 * sd.math.sign(weight)
    if updater.weight_decay and updater.decoupled_weight_decay:
        weight = weight * (1 - rate * updater.weight_decay).astype(weight.dtype)
    elif updater.weight_decay:
        gradient = gradient + updater.weight_decay * weight
    own = {name: moments[name] for name in (*updater.moments, *updater.scalars)} | counted
    returned, rule = updater.change(sd, weight, gradient, dict(own), rate), f"{type(updater).__name__}.change"
    if not isinstance(returned, tuple) or len(returned) != 2 or not isinstance(returned[1], Mapping):
        raise ArgumentError(f"{rule} must return the change and a dict of the new moments, not {returned!r:.60}")
    change, new = returned[0], {**returned[1], **counted}
    if new.keys() != own.keys():
        raise ArgumentError(f"{rule} must return the moments {sorted(own)}, not {sorted(new, key=str)}")

    def like(old: Variable, value: Any, what: str) -> Variable:
        return with_shape(sd, sd.as_variable(value, old.dtype), old.shape, f"the {what} that {rule} returns")

    return weight - like(weight, change, "change"), {name: like(own[name], value, name) for name, value in new.items()}


def gain_of(updater: Updater) -> float:
    """A user's rule has no known bound, whatever it inherits."""
    return updater._gain if type(updater).__module__.startswith("anydiff.") else math.inf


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
        if callable(rate := settings.get("learning_rate")) and not isinstance(rate, Schedule):
            settings["learning_rate"] = Lambda(1.0, rate)
        frozen.append((names, tuple(settings.items())))
    return tuple(frozen)
