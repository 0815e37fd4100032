"""Arithmetic, powers and rounding, element by element."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

from anydiff.ir import ALL_DTYPES, NUMBERS, ArgumentError, Array, Builder, Variable, dtypes, shapes
from anydiff.ir.forms import unless_constant
from anydiff.ops.common.families import Declare, composite, pointwise, to_float


def _without_zero_term(*terms: Any) -> str | None:
    """Of the floats, only -0.0 leaves every sum as it is: adding 0.0 turns -0.0 into 0.0."""
    for term, other in zip(terms, ("{1}", "{0}"), strict=True):
        if term == 0 and (isinstance(term, Integral) or math.copysign(1, term) < 0):
            return other
    return None


@pointwise(
    {"any": "{0} + {1}", "bool": "{0} | {1}"},
    ALL_DTYPES,
    specialize=_without_zero_term,
)
def add(xp: Any, a: Array, b: Array) -> Array:
    """`a + b`."""
    return a + b


@pointwise("{0} - {1}", NUMBERS, specialize=lambda a, b: "{0}" if b == 0 and math.copysign(1, b) > 0 else None)
def subtract(xp: Any, a: Array, b: Array) -> Array:
    """`a - b`."""
    return a - b


@pointwise("{0} * {1}", ALL_DTYPES, specialize=unless_constant((0, 1, "{1}"), (1, 1, "{0}")))
def multiply(xp: Any, a: Array, b: Array) -> Array:
    """`a * b`."""
    return a * b


@pointwise("{0} / {1}", cost=4, specialize=unless_constant((1, 1, "{0}")), promote=to_float)
def divide(xp: Any, a: Array, b: Array) -> Array:
    """`a / b`. Two integers give float64."""
    return a / b


@pointwise(
    {
        "float": "ad_floor_divide{f}({0}, {1})",
        "int": "ad_floor_divide_int({0}, {1})",
        "uint": "{1} ? {0} / {1} : 0",
    },
    NUMBERS,
    cost=30,
    flat=True,
)
def floor_divide(xp: Any, a: Array, b: Array) -> Array:
    """`a // b`, rounded toward minus infinity. An integer divided by 0 gives 0."""
    return xp.floor_divide(a, b)


@pointwise(
    {"float": "ad_mod{f}({0}, {1})", "int": "ad_mod_int({0}, {1})", "uint": "{1} ? {0} % {1} : 0"},
    NUMBERS,
    cost=30,
)
def mod(xp: Any, a: Array, b: Array) -> Array:
    """`a % b`, with the sign of `b`. An integer modulo 0 gives 0."""
    return xp.mod(a, b)


def _small_power(base: str, exponent: Any) -> str | None:
    """What can take the place of `pow`, where the exponent is a small whole number or a half."""
    if exponent in (0.5, -0.5):  # unlike sqrt, pow is positive at -0 and at minus infinity
        root = f"({base} == -AD_INFINITY ? AD_INFINITY : fabs{{f}}(sqrt{{f}}({base})))"
        return root if exponent > 0 else f"1 / {root}"
    if exponent not in (0, 1, 2, 3, 4):
        return None
    return " * ".join([base] * int(exponent)) or "1"


@pointwise(
    {"float": "pow{f}({0}, {1})", "int": "ad_power_int({0}, {1})", "uint": "ad_power_uint({0}, {1})"},
    NUMBERS,
    cost=40,
    specialize=lambda x, b: _small_power("{0}", b),
)
def power(xp: Any, x: Array, b: Array) -> Array:
    """`x ** b`. With integers, a negative power is rounded toward zero."""
    if dtypes.kind_of(x.dtype) != "int":
        return xp.power(x, b + xp.zeros_like(x))  # a lone exponent of 0.5 would take NumPy's sqrt shortcut
    whole = xp.power(x, xp.where(b < 0, b & 1, b))
    return xp.where((b < 0) & (x != 1) & (x != -1), 0, whole)


def _small_scaled_power(c: Any, x: Any, b: Any) -> str | None:
    if c == 0:
        return "0"
    factors = _small_power("{1}", b)
    return None if c is None or factors is None else f"{{0}} * ({factors})"


@pointwise("{0} == 0 ? 0 : {0} * pow{f}({1}, {2})", cost=40, specialize=_small_scaled_power, namespace="internal")
def scaled_power(xp: Any, c: Array, x: Array, b: Array) -> Array:
    """`c * x ** b`, and 0 wherever `c` is 0. Derivatives of `power` at any order are of this form."""
    return xp.where(c == 0, 0, c * xp.power(x, b + xp.zeros_like(x)))


@pointwise("-{0}", NUMBERS)
def negative(xp: Any, x: Array) -> Array:
    """`-x`."""
    return -x


@pointwise({"float": "fabs{f}({0})", "int": "{0} < 0 ? -{0} : {0}", "uint": "{0}"}, NUMBERS)
def abs(xp: Any, x: Array) -> Array:
    """The absolute value. Its slope at 0 is 0."""
    return xp.abs(x)


@pointwise("{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", NUMBERS, cost=3, flat=True)
def sign(xp: Any, x: Array) -> Array:
    """-1, 0 or 1, and NaN for NaN."""
    return xp.sign(x)


@pointwise("sqrt{f}({0})", cost=6)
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


@pointwise("({0} > {1}) | ({0} != {0}) ? {0} : {1}", ALL_DTYPES, cost=2)
def maximum(xp: Any, a: Array, b: Array) -> Array:
    """The larger of the two, or NaN if either is. In a tie each gets half of the gradient."""
    return xp.maximum(a, b)


@pointwise("({0} < {1}) | ({0} != {0}) ? {0} : {1}", ALL_DTYPES, cost=2)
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
    return pointwise({"float": function + "{f}({0})", "any": "{0}"}, NUMBERS, flat=True)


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
