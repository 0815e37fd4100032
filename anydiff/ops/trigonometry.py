"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Array
from anydiff.ops.common.families import pointwise


@pointwise("sin{f}({0})", cost=40)
def sin(xp: Any, x: Array) -> Array:
    """The sine of `x` in radians."""
    return xp.sin(x)


@pointwise("cos{f}({0})", cost=40)
def cos(xp: Any, x: Array) -> Array:
    """The cosine of `x` in radians."""
    return xp.cos(x)


@pointwise("tan{f}({0})", cost=40)
def tan(xp: Any, x: Array) -> Array:
    """The tangent of `x` in radians."""
    return xp.tan(x)


@pointwise("asin{f}({0})", cost=40)
def asin(xp: Any, x: Array) -> Array:
    """The inverse sine, from -pi/2 to pi/2."""
    return xp.arcsin(x)


@pointwise("acos{f}({0})", cost=40)
def acos(xp: Any, x: Array) -> Array:
    """The inverse cosine, from 0 to pi."""
    return xp.arccos(x)


@pointwise("atan{f}({0})", cost=40)
def atan(xp: Any, x: Array) -> Array:
    """The inverse tangent, from -pi/2 to pi/2."""
    return xp.arctan(x)


@pointwise("atan2{f}({0}, {1})", cost=40)
def atan2(xp: Any, a: Array, b: Array) -> Array:
    """The angle of the point (`b`, `a`), from -pi to pi. At the origin the gradients are 0."""
    return xp.arctan2(a, b)


@pointwise("hypot{f}({0}, {1})", cost=40)
def hypot(xp: Any, a: Array, b: Array) -> Array:
    """`sqrt(a * a + b * b)`, without overflow. At the origin the gradients are 0."""
    return xp.hypot(a, b)


@pointwise("sinh{f}({0})", cost=40)
def sinh(xp: Any, x: Array) -> Array:
    """The hyperbolic sine."""
    return xp.sinh(x)


@pointwise("cosh{f}({0})", cost=40)
def cosh(xp: Any, x: Array) -> Array:
    """The hyperbolic cosine."""
    return xp.cosh(x)


@pointwise("ad_tanh{f}({0})", cost=22)
def tanh(xp: Any, x: Array) -> Array:
    """The hyperbolic tangent."""
    return xp.tanh(x)


@pointwise("asinh{f}({0})", cost=40)
def asinh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic sine."""
    return xp.arcsinh(x)


@pointwise("acosh{f}({0})", cost=40)
def acosh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic cosine."""
    return xp.arccosh(x)


@pointwise("atanh{f}({0})", cost=40)
def atanh(xp: Any, x: Array) -> Array:
    """The inverse hyperbolic tangent."""
    return xp.arctanh(x)
