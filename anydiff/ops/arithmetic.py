"""Arithmetic, powers and rounding, element by element."""

from __future__ import annotations

import functools
import math
import operator
from numbers import Integral
from typing import Any

from anydiff.ir import ALL_DTYPES, NUMBERS, ArgumentError, Array, Builder, Variable, dtypes, scalars, shapes
from anydiff.ir.forms import unless_constant
from anydiff.ir.scalars import Expression, Scalar, call, calling, constant, picking, select
from anydiff.ops.common.families import Declare, composite, pointwise, to_float


def _without_zero_term(*terms: Any) -> Expression | None:
    """Of the floats, only -0.0 leaves every sum as it is: adding 0.0 turns -0.0 into 0.0."""
    for term, other in zip(terms, (1, 0), strict=True):
        if term == 0 and (isinstance(term, Integral) or math.copysign(1, term) < 0):
            return picking(other)
    return None


@pointwise(scalars.add, ALL_DTYPES, specialize=_without_zero_term)
def add(xp: Any, a: Array, b: Array) -> Array:
    """`a + b`."""
    return a + b


@pointwise(operator.sub, NUMBERS, specialize=lambda a, b: picking(0) if b == 0 and math.copysign(1, b) > 0 else None)
def subtract(xp: Any, a: Array, b: Array) -> Array:
    """`a - b`."""
    return a - b


@pointwise(operator.mul, ALL_DTYPES, specialize=unless_constant((0, 1, 1), (1, 1, 0)))
def multiply(xp: Any, a: Array, b: Array) -> Array:
    """`a * b`."""
    return a * b


@pointwise(operator.truediv, specialize=unless_constant((1, 1, 0)), promote=to_float)
def divide(xp: Any, a: Array, b: Array) -> Array:
    """`a / b`. Two integers give float64."""
    return a / b


@pointwise(
    {
        "float": calling("floor_divide"),
        "int": calling("floor_divide_int"),
        "uint": lambda a, b: select(b.differs(0), a / b, 0),
    },
    NUMBERS,
    flat=True,
)
def floor_divide(xp: Any, a: Array, b: Array) -> Array:
    """`a // b`, rounded toward minus infinity. An integer divided by 0 gives 0."""
    return xp.floor_divide(a, b)


@pointwise(
    {"float": calling("mod"), "int": calling("mod_int"), "uint": lambda a, b: select(b.differs(0), a % b, 0)},
    NUMBERS,
)
def mod(xp: Any, a: Array, b: Array) -> Array:
    """`a % b`, with the sign of `b`. An integer modulo 0 gives 0."""
    return xp.mod(a, b)


def _small_power(exponent: Any) -> Expression | None:
    """What can take the place of `pow`, where the exponent is a small whole number or a half."""

    def root(x: Scalar) -> Scalar:  # unlike sqrt, pow is positive at -0 and at minus infinity
        return select(x.equals(-math.inf), math.inf, call("abs", call("sqrt", x)))

    if exponent in (0.5, -0.5):
        return lambda x, *_: root(x) if exponent > 0 else 1 / root(x)
    if exponent in (1, 2, 3, 4):
        return lambda x, *_: functools.reduce(operator.mul, [x] * int(exponent))
    return (lambda x, *_: constant(1, x.dtype)) if exponent == 0 else None


@pointwise(
    {"float": calling("pow"), "int": calling("power_int"), "uint": calling("power_uint")},
    NUMBERS,
    specialize=lambda x, b: _small_power(b),
)
def power(xp: Any, x: Array, b: Array) -> Array:
    """`x ** b`. With integers, a negative power is rounded toward zero."""
    if dtypes.kind_of(x.dtype) != "int":
        return xp.power(x, b + xp.zeros_like(x))  # a lone exponent of 0.5 would take NumPy's sqrt shortcut
    whole = xp.power(x, xp.where(b < 0, b & 1, b))
    return xp.where((b < 0) & (x != 1) & (x != -1), 0, whole)


def _small_scaled_power(c: Any, x: Any, b: Any) -> Expression | None:
    if c == 0:
        return lambda c, x, b: constant(0, c.dtype)
    powered = _small_power(b)
    return None if c is None or powered is None else lambda c, x, b: c * powered(x)


@pointwise(
    lambda c, x, b: select(c.equals(0), 0, c * call("pow", x, b)), specialize=_small_scaled_power, namespace="internal"
)
def scaled_power(xp: Any, c: Array, x: Array, b: Array) -> Array:
    """`c * x ** b`, and 0 wherever `c` is 0. Derivatives of `power` at any order are of this form."""
    return xp.where(c == 0, 0, c * xp.power(x, b + xp.zeros_like(x)))


@pointwise(operator.neg, NUMBERS)
def negative(xp: Any, x: Array) -> Array:
    """`-x`."""
    return -x


@pointwise({"float": calling("abs"), "int": lambda x: select(x < 0, -x, x), "uint": picking(0)}, NUMBERS)
def abs(xp: Any, x: Array) -> Array:
    """The absolute value. Its slope at 0 is 0."""
    return xp.abs(x)


@pointwise(lambda x: select(x > 0, 1, select(x < 0, -1, select(x.equals(0), 0, x))), NUMBERS, flat=True)
def sign(xp: Any, x: Array) -> Array:
    """-1, 0 or 1, and NaN for NaN."""
    return xp.sign(x)


@pointwise(calling("sqrt"))
def sqrt(xp: Any, x: Array) -> Array:
    """The square root."""
    return xp.sqrt(x)


@composite("math", elementwise=True)
def rsqrt(sd: Builder, x: Variable) -> Variable:
    """`1 / sqrt(x)`."""
    return 1 / sd.math.sqrt(x)


@composite("math", elementwise=True)
def reciprocal(sd: Builder, x: Variable) -> Variable:
    """`1 / x`."""
    return 1 / x


@composite("math", NUMBERS, elementwise=True)
def square(sd: Builder, x: Variable) -> Variable:
    """`x * x`."""
    return x * x


@pointwise(scalars.maximum, ALL_DTYPES)
def maximum(xp: Any, a: Array, b: Array) -> Array:
    """The larger of the two, or NaN if either is. In a tie each gets half of the gradient."""
    return xp.maximum(a, b)


@pointwise(scalars.minimum, ALL_DTYPES)
def minimum(xp: Any, a: Array, b: Array) -> Array:
    """The smaller of the two, or NaN if either is. In a tie each gets half of the gradient."""
    return xp.minimum(a, b)


@composite("math", NUMBERS, elementwise=True)
def clip(sd: Builder, x: Variable, min: Variable | None = None, max: Variable | None = None) -> Variable:
    """`x` kept within `min` and `max`. Exactly at a bound, the gradient goes to `x`."""
    if min is not None:
        x = sd.where((x < min) | (min != min), min, x)
    if max is not None:
        x = sd.where((x > max) | (max != max), max, x)
    return x


def _rounding(function: str) -> Declare:
    return pointwise({"float": calling(function), "any": picking(0)}, NUMBERS, flat=True)


@_rounding("floor")
def floor(xp: Any, x: Array) -> Array:
    """The largest whole number that is at most `x`."""
    return xp.floor(x)


@_rounding("ceil")
def ceil(xp: Any, x: Array) -> Array:
    """The smallest whole number that is at least `x`."""
    return xp.ceil(x)


@_rounding("trunc")
def trunc(xp: Any, x: Array) -> Array:
    """`x` without its fraction."""
    return xp.trunc(x)


@_rounding("rint")
def rint(xp: Any, x: Array) -> Array:
    """The nearest whole number, and the even one in a tie."""
    return xp.rint(x) if dtypes.is_float(x.dtype) else x


@composite("math", NUMBERS, elementwise=True, no_gradient="x")
def round(sd: Builder, x: Variable, decimals: int = 0) -> Variable:
    """`x` rounded to `decimals` places, and to the even digit in a tie."""
    if not shapes.is_int(decimals):
        raise ArgumentError(f"decimals must be an integer, not {decimals!r}")
    if decimals < 0:
        scale = 10.0**-decimals
        return (sd.math.rint(x.astype(to_float(x.dtype)) / scale) * scale).astype(x.dtype)
    return sd.math.rint(x * 10.0**decimals) / 10.0**decimals if dtypes.is_float(x.dtype) else x
