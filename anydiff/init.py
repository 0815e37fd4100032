"""Initialisers, for `sd.var(name, shape=..., init=...)`.

An initialiser is any function from a shape and a NumPy generator to an array. Those that need a
weight's fans take them from `in_axis`, or else from the first product or convolution that uses the weight.
Until there is one, a matrix is (in, out), and anything of higher rank is (out, in, ...).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from anydiff.ir import ArgumentError, ShapeError, shapes
from anydiff.runtime.fans import ScaledByFans as _ScaledByFans

__all__ = [
    "Constant",
    "He",
    "HeUniform",
    "Identity",
    "LeCun",
    "LeCunUniform",
    "Normal",
    "Orthogonal",
    "Uniform",
    "Xavier",
    "XavierUniform",
]

_Shape = tuple[int, ...]
_Array = np.ndarray[Any, Any]


def _fans(shape: _Shape, in_axis: int | None) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    axis = int(len(shape) > 2) if in_axis is None else shapes.as_axis(in_axis, len(shape), "in_axis")
    # The output axis is the other of the first two, or else the last, as in (height, width, in, out).
    out_axis = 1 - axis if axis < 2 else len(shape) - 1 if axis < len(shape) - 1 else len(shape) - 2
    taps = math.prod(size for place, size in enumerate(shape) if place not in (axis, out_axis))
    return shape[axis] * taps, shape[out_axis] * taps


@dataclass(frozen=True)
class _Scaled(_ScaledByFans):
    """Zero mean, and a variance of `gain ** 2 * scale / fan`."""

    gain: float = 1.0
    in_axis: int | None = None
    _scale: ClassVar[float] = 1.0
    _averages_fans: ClassVar[bool] = False
    _uniform: ClassVar[bool] = False

    def __call__(self, shape: _Shape, generator: np.random.Generator, fans: tuple[int, int] | None = None) -> _Array:
        fan_in, fan_out = fans or _fans(shape, self.in_axis)
        fan = (fan_in + fan_out) / 2 if self._averages_fans else fan_in
        deviation = self.gain * math.sqrt(self._scale / max(fan, 1))
        if self._uniform:
            return deviation * generator.uniform(-math.sqrt(3), math.sqrt(3), shape)
        return deviation * generator.standard_normal(shape)


class Xavier(_Scaled):
    """Normal, of variance 2 / (fan in + fan out)."""

    _averages_fans = True


class XavierUniform(Xavier):
    """Uniform, of variance 2 / (fan in + fan out)."""

    _uniform = True


class He(_Scaled):
    """Normal, of variance 2 / fan in."""

    _scale = 2.0


class HeUniform(He):
    """Uniform, of variance 2 / fan in."""

    _uniform = True


class LeCun(_Scaled):
    """Normal, of variance 1 / fan in."""


class LeCunUniform(LeCun):
    """Uniform, of variance 1 / fan in."""

    _uniform = True


@dataclass(frozen=True)
class Normal:
    """Normal, of this mean and standard deviation."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: _Shape, generator: np.random.Generator) -> _Array:
        shapes.require_range(self.std, "std", 0)
        return generator.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Uniform:
    """Uniform, from `low` up to `high`."""

    low: float = 0.0
    high: float = 1.0

    def __call__(self, shape: _Shape, generator: np.random.Generator) -> _Array:
        if self.high < self.low:
            raise ArgumentError(f"high, {self.high}, is below low, {self.low}")
        return generator.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Constant:
    """`value` everywhere."""

    value: float = 0.0

    def __call__(self, shape: _Shape, generator: np.random.Generator) -> _Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Orthogonal:
    """As a matrix of `shape[0]` rows, it has orthonormal rows or columns, whichever are fewer."""

    gain: float = 1.0

    def __call__(self, shape: _Shape, generator: np.random.Generator) -> _Array:
        shapes.require_rank(shape, "an orthogonal weight", 2, or_more=True)
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diagonal(r))  # without this, the factorisation favours some signs
        tall: _Array = self.gain * (q if rows >= columns else q.T)
        return tall.reshape(shape)


@dataclass(frozen=True)
class Identity:
    """An identity matrix, or a convolution that passes each channel through."""

    gain: float = 1.0

    def __call__(self, shape: _Shape, generator: np.random.Generator) -> _Array:
        if len(shape) < 2:
            raise ShapeError(f"an identity weight must have rank 2 or more, not {len(shape)}")
        weight = np.zeros(shape)
        center: Any = (slice(None), slice(None), *(size // 2 for size in shape[2:]))
        weight[center] = self.gain * np.eye(shape[0], shape[1])
        return weight
