"""Locks that survive `fork`, which copies a held lock but not the thread that would release it.

A fork waits for each lock, so that the child sees no half-made change.
"""

from __future__ import annotations

import enum
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from anydiff.support.errors import Error

Value = TypeVar("Value")

_MAX_SECONDS_WAITED = 10.0  # whoever holds a lock may be waiting for the thread that forks


class Protects(enum.IntEnum):
    """In the order in which one thread may take the locks."""

    STRUCTURE = enum.auto()
    VALUES = enum.auto()
    # What the rest protect is of use even if the work on it was cut short.
    DEVICE = enum.auto()
    PLANS = enum.auto()
    BOOKKEEPING = enum.auto()


class _Place(NamedTuple):
    protects: Protects
    attribute: str
    owner: object


class _Abandoned:
    """Stands for the lock of a graph that was left half changed."""

    def __enter__(self) -> NoReturn:
        raise Error(
            f"this process was forked while another thread had been busy with the graph for over "
            f"{_MAX_SECONDS_WAITED:g} s, so it may be half changed; fork at a quieter time, or use spawn"
        )

    def __exit__(self, *_: object) -> None: ...


class Living:
    """Objects, for as long as they live. A `WeakSet` runs Python code as they go, where a Ctrl-C would be dropped."""

    def __init__(self) -> None:
        self._references: dict[weakref.ref[Any], None] = {}

    def add(self, member: object) -> None:
        self._references[weakref.ref(member, self._references.pop)] = None

    def members(self) -> list[Any]:
        return [member for reference in self._references.copy() if (member := reference()) is not None]


_owners: dict[tuple[Protects, str], Living] = {}
_forking = threading.local()
lineage: list[int] = []  # for each fork that led to this process, which of its parent's it was
_forks = 0


def fork_safe_lock(owner: object, attribute: str, protects: Protects) -> threading.RLock:
    """A plain lock, and so as quick as one. Keep it in that attribute of `owner`, where a child may replace it."""
    _owners.setdefault((protects, attribute), Living()).add(owner)
    return threading.RLock()


def _locks() -> list[tuple[_Place, Any]]:
    places = (_Place(*key, owner) for key in sorted(_owners) for owner in _owners[key].members())
    found = ((place, getattr(place.owner, place.attribute, None)) for place in places)
    return [(place, lock) for place, lock in found if not isinstance(lock, _Abandoned | None)]


def _acquire_all() -> None:
    global _forks
    _forks = _forking.number = _forks + 1
    deadline, _forking.held = time.monotonic() + _MAX_SECONDS_WAITED, []
    for _, lock in _locks():
        # One that is stuck must not cost the others their turn.
        if lock.acquire(timeout=max(deadline - time.monotonic(), _MAX_SECONDS_WAITED / 100)):
            _forking.held.append(lock)


def _release_all() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


def _mend_in_child() -> None:
    lineage.append(_forking.number)
    _release_all()
    for place, lock in _locks():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            is_harmless = place.protects > Protects.VALUES
            setattr(place.owner, place.attribute, threading.RLock() if is_harmless else _Abandoned())


def in_forked_child(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_mend_in_child)


class cached_property(Generic[Value]):
    """That of `functools` holds one lock for all instances before Python 3.12."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
