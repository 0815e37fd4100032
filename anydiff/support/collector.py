"""Pausing Python's collector of cycles while a plan or a gradient is made.

Either may be tens of thousands of new objects. They would set off passes over the whole heap that free
next to nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from anydiff.support.forking import in_forked_child

_is_paused_here = False


def _resume() -> None:
    global _is_paused_here
    if _is_paused_here:
        _is_paused_here = False
        gc.enable()


# A fork waits only so long for a plan to be finished, and the child has no thread that would end the pause.
in_forked_child(_resume)


@contextmanager
def collector_paused() -> Iterator[None]:
    """One that the program turned off stays off. A pause that begins within another ends when that one does."""
    global _is_paused_here
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused_here = True
        gc.disable()
        yield
    finally:
        _resume()
