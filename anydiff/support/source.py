"""The user's line that made a node."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

# Our context managers are entered and left through contextlib.
_NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.contextmanager.__code__.co_filename)


class Source(NamedTuple):
    path: str
    line: int

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}   {linecache.getline(self.path, self.line).strip()}".rstrip()


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> Source:
    """The innermost call that is not in this package."""
    frame, _ = _user_frame()
    return Source(frame.f_code.co_filename, frame.f_lineno)


def warn(message: str) -> None:
    """Warn at the user's line."""
    warnings.warn(message, stacklevel=_user_frame()[1])
