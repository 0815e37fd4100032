"""PyTorch's first values for weights, and checks of the settings that several layers take."""

from __future__ import annotations

import functools
import math
from typing import Any

from anydiff.init import Uniform
from anydiff.ir import ArgumentError, shapes
from anydiff.runtime.fans import Fans, ScaledByFans


def uniform_for(fan_in: int) -> Uniform:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return Uniform(-bound, bound)


def as_init(init: Any, what: str) -> Any:
    if init is not None and (not callable(init) or isinstance(init, type)):
        raise ArgumentError(f"{what} must be an initialiser such as ad.init.Constant(0), not {init!r:.60}")
    return init


def told_fans(init: Any, fans: Fans) -> Any:
    """A layer knows its weight's fans, so the initialiser need not wait for the first product."""
    return functools.partial(init, fans=fans) if isinstance(init, ScaledByFans) and init.in_axis is None else init


def as_count(value: Any, what: str) -> int:
    if not shapes.is_int(count := shapes.plain(value)) or count < 1:
        raise ArgumentError(f"{what} must be an integer of at least 1, not {value!r:.60}")
    return int(count)


def as_share(value: float, what: str) -> float:
    shapes.require_range(value, what, 0, 1)
    return value
