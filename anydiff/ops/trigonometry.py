"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Array
from anydiff.ir.scalars import calling
from anydiff.ops.common.families import pointwise


@pointwise(calling("sin"))
def sin(xp: Any, x: Array) -> Array:
    """The sine of `x` in radians."""
    return xp.sin(x)


@pointwise(calling("cos"))
def cos(xp: Any, x: Array) -> Array:
    """The cosine of `x` in radians."""
    return xp.cos(x)


@pointwise(calling("tan"))
def tan(xp: Any, x: Array) -> Array:
    """The tangent of `x` in radians."""
    return xp.tan(x)


@pointwise(calling("asin"))
def asin(xp: Any, x: Array) -> Array:
    """The inverse sine, from -pi/2 to pi/2."""
    return xp.arcsin(x)


@pointwise(calling("acos"))
def acos(xp: Any, x: Array) -> Array:
    """The inverse cosine, from 0 to pi."""
    return xp.arccos(x)


@pointwise(calling("atan"))
def atan(xp: Any, x: Array) -> Array:
    """The inverse tangent, from -pi/2 to pi/2."""
    return xp.arctan(x)


@pointwise(calling("atan2"))
def atan2(xp: Any, a: Array, b: Array) -> Array:
    """The angle of the point (`b`, `a`), from -pi to pi. At the origin the gradients are 0."""
    return xp.arctan2(a, b)


@pointwise(calling("hypot"))
def hypot(xp: Any, a: Array, b: Array) -> Array:
    """`sqrt(a * a + b * b)`, without overflow. At the origin the gradients are 0."""
    return xp.hypot(a, b)


@pointwise(calling("sinh"))
def sinh(xp: Any, x: Array) -> Array:
    """The hyperbolic sine."""
    return xp.sinh(x)


@pointwise(calling("cosh"))
def cosh(xp: Any, x: Array) -> Array:
    """The hyperbolic cosine."""
    return xp.cosh(x)


@pointwise(calling("tanh"))
def tanh(xp: Any, x: Array) -> Array:
    """The hyperbolic tangent."""
    return xp.tanh(x)


@pointwise(calling("asinh"))
def asinh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic sine."""
    return xp.arcsinh(x)


@pointwise(calling("acosh"))
def acosh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic cosine."""
    return xp.arccosh(x)


@pointwise(calling("atanh"))
def atanh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic tangent."""
    return xp.arctanh(x)
