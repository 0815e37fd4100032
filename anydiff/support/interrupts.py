"""Ctrl-C at a safe moment, and never lost. Python drops one that comes in a finalizer or a weakref's callback."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_is_pending, _holds = False, 0


def _handle(*details: Any) -> None:
    global _is_pending
    was_pending, _is_pending = _is_pending, True
    if was_pending or not _holds:
        raise KeyboardInterrupt


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def remembered() -> Iterator[None]:
    """Inside, `raise_if_pending` raises a Ctrl-C again. A handler of the program's own is left alone."""
    global _is_pending
    if not _is_main() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        _is_pending = False
        signal.signal(signal.SIGINT, _handle)
        yield
        raise_if_pending()
    finally:
        _is_pending = False
        if signal.getsignal(signal.SIGINT) is _handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def raise_if_pending() -> None:
    if _is_pending and not _holds and _is_main():
        raise KeyboardInterrupt


@contextmanager
def held() -> Iterator[None]:
    """A first Ctrl-C waits for the end. A second does not, so that what never ends can be stopped."""
    global _holds
    with remembered():
        before = _holds
        try:
            _holds = _holds + 1 if _is_main() else _holds
            yield
        finally:
            _holds = before if _is_main() else _holds
        raise_if_pending()
