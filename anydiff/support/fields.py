"""The fields of updaters and schedules, which are compared, hashed and saved."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np


def make_plain(settings: Any) -> None:
    """Turn a frozen dataclass's NumPy numbers into Python's, and its lists into tuples."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, _plain(getattr(settings, field.name)))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
