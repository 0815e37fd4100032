"""Exponentials, logarithms, and circular and hyperbolic functions."""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable
from anydiff.serialization.onnx_export.rules.arithmetic import same_as
from anydiff.serialization.onnx_export.table import lowers

same_as(exp="Exp", log="Log", sin="Sin", cos="Cos", tan="Tan", asin="Asin", acos="Acos", atan="Atan")
same_as(sinh="Sinh", cosh="Cosh", tanh="Tanh", asinh="Asinh", acosh="Acosh", atanh="Atanh")


@lowers("expm1")
def expm1(sd: Builder, x: Variable) -> Variable:
    """An identity in which nothing cancels."""
    return sd.math.tanh(x * 0.5) * (sd.math.exp(x) + 1)


@lowers("log1p")
def log1p(sd: Builder, x: Variable) -> Variable:
    """`log(1 + x)`, less the share of that sum which is rounding. Beyond the clip there is none that matters."""
    near = sd.math.clip(x, -0.5, 2.0**60)
    return sd.math.log(1 + x) - (1 + near - 1 - near) / (1 + near)


def _logarithm(sd: Builder, x: Variable, base: int) -> Variable:
    """Exact at the powers of `base`, where a floor may follow."""
    y = sd.math.log(x) / math.log(base)
    whole = sd.math.rint(y)
    return sd.where((base**whole == x) & (abs(y - whole) < 0.01), whole, y)


lowers("log2")(lambda sd, x: _logarithm(sd, x, 2))
lowers("log10")(lambda sd, x: _logarithm(sd, x, 10))


def _has_minus_sign(x: Variable) -> Variable:
    return x + 1 / x < 0  # true of -0.0 too


def _ratio(sd: Builder, a: Variable, b: Variable) -> Variable:
    """`a / b` of magnitudes: 0 for two zeros, and 1 for two infinities."""
    return sd.where(a == b, sd.math.sign(a), a / b)


@lowers("atan2")
def atan2(sd: Builder, a: Variable, b: Variable) -> Variable:
    acute = sd.math.atan(_ratio(sd, abs(a), abs(b)))
    angle = sd.where(_has_minus_sign(b), math.pi - acute, acute)
    return sd.where(_has_minus_sign(a), -angle, angle)


@lowers("hypot")
def hypot(sd: Builder, a: Variable, b: Variable) -> Variable:
    longer = sd.math.maximum(abs(a), abs(b))
    ratio = _ratio(sd, sd.math.minimum(abs(a), abs(b)), longer)
    length = longer * sd.math.sqrt(1 + ratio * ratio)
    return sd.where(sd.math.isinf(a) | sd.math.isinf(b), math.inf, length)  # even beside a NaN
