"""An op's attributes: the arguments that are not variables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from anydiff.ir.dims import Sizes, Symbolic
from anydiff.ir.node import Function
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError


def freeze(name: str, value: Any) -> Any:
    """A copy that the caller can no longer change."""
    if type(value) in (tuple, list):
        return tuple(freeze(name, item) for item in value)
    if isinstance(value, dict):
        return {key: freeze(name, item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = False
    if isinstance(value, Variable):
        raise ArgumentError(f'{name} must be known when the op is built, so it cannot be "{value.name}"')
    return value


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def key_of(value: Any) -> Hashable:
    """Equal only for values that an op cannot tell apart: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if value is None or type(value) in (int, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return tuple(map(key_of, value))
    if isinstance(value, dict):
        return dict, *((key, key_of(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return np.ndarray, value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Symbolic):
        return Symbolic, value.key
    if isinstance(value, np.dtype):
        return np.dtype, value.num
    if isinstance(value, bool | float):
        return "number", repr(value)
    return _Identity(value)


def substitute_sizes(
    attributes: Mapping[str, Any], sizes: Sizes, on_function: Callable[[Function], Function] | None = None
) -> dict[str, Any]:
    def substituted(value: Any) -> Any:
        if isinstance(value, Symbolic):
            return value.substitute(sizes)
        if isinstance(value, Function) and on_function:
            return on_function(value)
        return tuple(map(substituted, value)) if type(value) is tuple else value

    return {name: substituted(value) for name, value in attributes.items()}
