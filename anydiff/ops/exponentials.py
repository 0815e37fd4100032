"""Exponentials and logarithms."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import Array, Axes, Builder, Variable, core, shapes
from anydiff.ir.scalars import calling
from anydiff.ops.common.families import composite, pointwise


@pointwise(calling("exp"))
def exp(xp: Any, x: Array) -> Array:
    """e to the power of `x`."""
    return xp.exp(x)


@pointwise(calling("expm1"))
def expm1(xp: Any, x: Array) -> Array:
    """`exp(x) - 1`, accurate near 0."""
    return xp.expm1(x)


@pointwise(calling("log"))
def log(xp: Any, x: Array) -> Array:
    """The natural logarithm."""
    return xp.log(x)


@pointwise(calling("log1p"))
def log1p(xp: Any, x: Array) -> Array:
    """`log(1 + x)`, accurate near 0."""
    return xp.log1p(x)


@pointwise(calling("log2"))
def log2(xp: Any, x: Array) -> Array:
    """The logarithm to base 2."""
    return xp.log2(x)


@pointwise(calling("log10"))
def log10(xp: Any, x: Array) -> Array:
    """The logarithm to base 10."""
    return xp.log10(x)


@composite("math", elementwise=True)
def logaddexp(sd: Builder, a: Variable, b: Variable) -> Variable:
    """`log(exp(a) + exp(b))`, without overflow. Where both are -inf, the gradients are 0."""
    gap = sd.where(a == b, 0, sd.math.abs(a - b))
    return sd.math.maximum(a, b) + sd.math.log1p(sd.math.exp(-gap))


def finite_peak(sd: Builder, x: Variable, axes: tuple[int, ...]) -> Variable:
    """A shift that keeps `exp` in range. Results do not depend on it, so it has no gradient."""
    peak = sd.stop_gradient(core(sd).ops.reduce_max(x, axes, keepdims=True))
    return sd.where(sd.math.abs(peak) == math.inf, 0, peak)


@composite("math")
def logsumexp(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x)))`, without overflow. Where all of `x` is -inf, it is -inf and the gradient is 0."""
    axes = shapes.as_axes(axis, x.ndim)
    peak = finite_peak(sd, x, axes)
    total = sd.math.log(sd.math.exp(x - peak).sum(axes, keepdims=True)) + peak
    return total.reshape(shapes.reduced_shape(x.shape, axes, keepdims))
