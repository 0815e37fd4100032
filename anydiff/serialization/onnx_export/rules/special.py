"""The error and gamma functions. ONNX has only `Erf`, so the others are computed in float64 from `Exp` and `Log`."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from anydiff.ir import Builder, Variable, dtypes
from anydiff.ops.common.families import special
from anydiff.ops.special import SHIFT, STIRLING, polynomial
from anydiff.serialization.onnx_export.rules.arithmetic import same_as
from anydiff.serialization.onnx_export.table import lowers

_MIDDLE = 3.75  # (x - this) / (x + this) maps the positive numbers to where a polynomial of low degree fits
_ERFC_IS_ZERO = 28.0  # from here on, in float64

same_as(erf="Erf")


@functools.cache
def _erfc_fit(degree: int) -> list[float]:
    """The coefficients of `(1 + 2 x) exp(x ** 2) erfc(x)`, which stays near 1, in the mapped variable."""
    chebyshev = np.polynomial.chebyshev
    mapped = chebyshev.chebpts1(256)
    x = _MIDDLE * (1 + mapped) / (1 - mapped)
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebfit(mapped, (1 + 2 * x) * special(np).erfcx(x), degree))))


@lowers("erfc")
def erfc(sd: Builder, x: Variable) -> Variable:
    size = sd.math.minimum(abs(x.astype("float64")), _ERFC_IS_ZERO)
    fit = polynomial(sd, _erfc_fit(22 if x.dtype == dtypes.float64 else 12), (size - _MIDDLE) / (size + _MIDDLE))
    coarse = sd.math.rint(size * 64) / 64  # its square is exact, also in a file without float64
    gaussian = sd.math.exp(-coarse * coarse) * sd.math.exp((coarse - size) * (coarse + size))
    tail = sd.where(size == 0, 1, fit / (1 + 2 * size) * gaussian)
    return sd.where(x < 0, 2 - tail, tail).astype(x.dtype)


def _lgamma_of_positive(sd: Builder, x: Variable) -> Variable:
    """Stirling's series. The recurrence carries a small `x` up by `SHIFT`, to where that holds."""
    is_small = x < SHIFT
    z = sd.where(is_small, x + SHIFT, x)
    passed = sd.where(is_small, functools.reduce(operator.mul, (x + step for step in range(1, SHIFT)), x), 1)
    series = polynomial(sd, STIRLING, 1 / (z * z)) / z
    y = (z - 0.5) * (sd.math.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - sd.math.log(passed)
    return sd.where((x == 1) | (x == 2), 0, y)


@lowers("lgamma")
def lgamma(sd: Builder, x: Variable) -> Variable:
    wide = x.astype("float64")
    y = _lgamma_of_positive(sd, sd.where(wide < 0, 1 - wide, wide))
    offset = abs(wide - sd.math.rint(wide))
    reflected = -sd.math.log(sd.math.sin(math.pi * offset) / math.pi) - y
    return sd.where(wide < 0, sd.where(offset > 0, reflected, math.inf), y).astype(x.dtype)
