"""Derivatives of `ops.trigonometry`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable
from anydiff.ops import trigonometry as ops
from anydiff.ops_bp.common.families import float_derivative


@float_derivative(ops.sin, "dx")
def sin_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.cos(x)


@float_derivative(ops.cos, "dx")
def cos_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return -dy * sd.math.sin(x)


@float_derivative(ops.tan, "dx")
def tan_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return dy * (1 + y * y)


@float_derivative(ops.asin, "dx")
def asin_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.rsqrt((1 - x) * (1 + x))


@float_derivative(ops.acos, "dx")
def acos_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return -dy * sd.math.rsqrt((1 - x) * (1 + x))


@float_derivative(ops.atan, "dx")
def atan_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / (1 + x * x)


@float_derivative(ops.sinh, "dx")
def sinh_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.cosh(x)


@float_derivative(ops.cosh, "dx")
def cosh_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.sinh(x)


@float_derivative(ops.tanh, "dx")
def tanh_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return dy * (1 - y * y)


@float_derivative(ops.asinh, "dx")
def asinh_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / sd.math.hypot(x, 1)


@float_derivative(ops.acosh, "dx")
def acosh_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.rsqrt(x - 1) * sd.math.rsqrt(x + 1)


@float_derivative(ops.atanh, "dx")
def atanh_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / ((1 - x) * (1 + x))


def _over_radius(sd: Builder, value: Variable, radius: Variable) -> Variable:
    return sd.where(radius == 0, 0, value / radius)


@float_derivative(ops.atan2, "da", "db")
def atan2_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> tuple[Variable, Variable]:
    radius = sd.math.hypot(a, b)
    scale = _over_radius(sd, dy, radius)
    return scale * _over_radius(sd, b, radius), -scale * _over_radius(sd, a, radius)


@float_derivative(ops.hypot, "da", "db")
def hypot_bp(sd: Builder, a: Variable, b: Variable, y: Variable, dy: Variable) -> tuple[Variable, Variable]:
    return dy * _over_radius(sd, a, y), dy * _over_radius(sd, b, y)
