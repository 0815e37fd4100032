"""Checking a user's function before it is called, so that a TypeError from inside it is known to be its own."""

from __future__ import annotations

import inspect
from typing import Any

from anydiff.support.errors import ArgumentError, Error


def require_function(function: Any, what: str) -> None:
    if not callable(function):
        raise ArgumentError(f"{what} must be a function, not {function!r:.60}")


def require_callable(function: Any, what: str, *arguments: str, error: type[Error] = ArgumentError) -> None:
    """Refuse `function` unless it can be called with the positional `arguments`."""
    expected = f"{what} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise error(f"{expected}, not {function!r:.60}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some functions written in C tell nothing
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise error(f"{expected}, but takes ({', '.join(signature.parameters)})") from None
