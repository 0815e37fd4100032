"""Many runs may read a graph's stored values at once, but whatever changes them runs alone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from anydiff.support.forking import Living, Protects, fork_safe_lock, in_forked_child

Result = TypeVar("Result")


class ValueLock:
    def __init__(self) -> None:
        # A writer holds it throughout, and a reader only to come in.
        self._gate = fork_safe_lock(self, "_gate", Protects.VALUES)
        self._writes = 0
        self.forget_readers()
        _all_locks.add(self)

    def forget_readers(self) -> None:
        self._readers: set[object] = set()
        self._no_readers = threading.Event()
        self._writer_waits = False

    def revision(self) -> int:
        return self._writes

    def reading(self, action: Callable[..., Result], *args: Any) -> Result:
        token = object()
        try:
            with self._gate:
                self._readers.add(token)
            return action(*args)
        finally:
            self._readers.discard(token)
            if self._writer_waits and not self._readers:
                self._no_readers.set()

    def writing(self, action: Callable[..., Result], *args: Any) -> Result:
        with self._gate:
            while self._readers:
                self._writer_waits = True
                self._no_readers.wait(0.01)
                self._no_readers.clear()
            self._writer_waits = False
            try:
                return action(*args)
            finally:
                self._writes += 1


_all_locks = Living()


def _forget_other_threads() -> None:
    for lock in _all_locks.members():
        lock.forget_readers()


in_forked_child(_forget_other_threads)
