"""Updaters and schedules, as the names of their classes and their settings."""

from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any

from anydiff import schedules
from anydiff.ir import ArgumentError, Builder, Variable
from anydiff.support.errors import FormatError, UnsupportedOpError
from anydiff.training import updaters
from anydiff.training.lbfgs import LBFGS
from anydiff.training.updater import Change, Moments, Updater, kind_named

_OURS = {name: getattr(module, name) for module in (updaters, schedules) for name in module.__all__} | {"LBFGS": LBFGS}
_COMMON = [field.name for field in dataclasses.fields(Updater)]


@dataclass(frozen=True, repr=False)
class UndefinedUpdater(Updater):
    """Stands for a user's, whose code is in no file. The graph can be run and saved again, but the step cannot."""

    _: KW_ONLY
    kind: str = ""
    settings: tuple[tuple[str, Any], ...] = ()

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        name = self.kind.rpartition(":")[2]
        raise UnsupportedOpError(f"an updater's code is never saved; define {name}, as it was, before ad.load")

    def __repr__(self) -> str:
        return f"<undefined updater {self.kind!r}>"


def as_record(value: Updater | schedules.Schedule) -> tuple[str, dict[str, Any]]:
    if isinstance(value, UndefinedUpdater):
        return value.kind, dict(value.settings)
    name = type(value).__name__
    if _OURS.get(name) is not type(value):
        if not isinstance(value, Updater):
            raise UnsupportedOpError(f"{name} is not one of anydiff's schedules, so it cannot be saved; use a function")
        name = f"{type(value).__module__}:{name}"
    return name, {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def from_record(name: str, settings: dict[str, Any]) -> Any:
    module, is_users, own_name = name.rpartition(":")
    if not is_users:
        if name not in _OURS:
            raise FormatError(f"it is too new: there is no updater or schedule {name!r:.60} in this release")
        return _OURS[name](**settings)
    kind = kind_named(own_name, module)
    if kind is not None and not kind.__module__.startswith("anydiff."):
        try:
            return kind(**settings)
        except ArgumentError:
            pass  # it has been defined again with other settings, and the model must still open
    common = {key: value for key, value in settings.items() if key in _COMMON}
    common["groups"] = [(members, [s for s in own if s[0] in _COMMON]) for members, own in common.get("groups", ())]
    return UndefinedUpdater(**common, kind=name, settings=tuple(settings.items()))
