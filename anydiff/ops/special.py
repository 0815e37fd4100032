"""The error and gamma functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anydiff.ir import ArgumentError, Array, Builder, Variable, dtypes, shapes
from anydiff.ir.scalars import calling
from anydiff.ops.common.families import composite, pointwise, special

# B2, B4, ..., B20.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
STIRLING = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]  # of lgamma, for 1 / x, 1 / x ** 3, ...
SHIFT = 10  # from here on, the asymptotic series with those terms is exact to float64
# Up to 1/2. Unlike `sin`, this needs no call for large angles, which would keep a float32 loop from being vectorised.
_SINE_OF_PI_TIMES = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]
_HIGHEST_ORDER = 100  # not far beyond, the coefficients overflow


@pointwise(calling("erf"))
def erf(xp: Any, x: Array) -> Array:
    """The error function."""
    return special(xp).erf(x)


@pointwise(calling("erfc"))
def erfc(xp: Any, x: Array) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return special(xp).erfc(x)


@pointwise(calling("lgamma"))
def lgamma(xp: Any, x: Array) -> Array:
    """The logarithm of the gamma function's absolute value. It is inf at 0 and at the negative integers."""
    # SciPy overflows on subnormal numbers, where the function is -log|x| to the last digit.
    tiny = xp.abs(x) < 1e-30
    return xp.where(xp.isinf(x), xp.abs(x), xp.where(tiny, -xp.log(xp.abs(x)), special(xp).gammaln(x)))


def polynomial(sd: Builder, coefficients: Sequence[float], x: Variable) -> Variable:
    """`c[0] + c[1] * x + ...`, by Horner's rule."""
    total = sd.as_variable(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient if coefficient else total * x
    return total


def _polygamma_of_positive(sd: Builder, n: int, x: Variable) -> Variable:
    """The recurrence carries `x` up by `SHIFT`, to where the asymptotic series holds."""
    inverse = 1 / (x + SHIFT)
    series = [b * (math.factorial(2 * k + n - 1) / math.factorial(2 * k)) for k, b in enumerate(BERNOULLI, 1)]
    factorial = float(math.factorial(n))
    total = inverse ** (n + 1) * (factorial / 2 + inverse * polynomial(sd, series, inverse * inverse))
    for step in reversed(range(SHIFT)):
        total = total + factorial * (1 / (x + step if step else x)) ** (n + 1)
    total = total + (factorial / n * inverse**n if n else -sd.math.log(x + SHIFT))
    return total if n % 2 else -total


def _cotangent_derivative(sd: Builder, n: int, x: Variable) -> Variable:
    """The n-th derivative of `pi * cot(pi * x)`, which is a polynomial in the cotangent."""
    coefficients = [0.0, math.pi]
    for _ in range(n):  # the cotangent's own derivative is -pi * (1 + cot ** 2)
        slope = [-math.pi * power * coefficient for power, coefficient in enumerate(coefficients)][1:]
        coefficients = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    offset = x - sd.math.rint(x)
    cosine, sine = (turn * polynomial(sd, _SINE_OF_PI_TIMES, turn * turn) for turn in (0.5 - abs(offset), offset))
    cotangent = cosine / sine
    return sd.where(offset == 0, -math.inf if n % 2 else math.nan, polynomial(sd, coefficients, cotangent))


@composite("math", elementwise=True)
def polygamma(sd: Builder, n: int, x: Variable) -> Variable:
    """The `n`-th derivative of `digamma`. At the negative integers it is inf for odd `n`, and NaN for even `n`."""
    if not shapes.is_int(n) or not 0 <= n <= _HIGHEST_ORDER:
        raise ArgumentError(f"n must be an integer from 0 to {_HIGHEST_ORDER}, not {n!r}")
    wide = sd.as_variable(x, dtypes.float64)
    y = _polygamma_of_positive(sd, n, sd.where(wide < 0, 1 - wide, wide))
    reflected = (-y if n % 2 else y) - _cotangent_derivative(sd, n, wide)
    return sd.as_variable(sd.where(wide < 0, reflected, y), x.dtype)


@composite("math", elementwise=True)
def digamma(sd: Builder, x: Variable) -> Variable:
    """The derivative of `lgamma`. It is -inf at 0, and NaN at the negative integers."""
    return sd.math.polygamma(0, x)
