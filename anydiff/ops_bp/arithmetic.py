"""Derivatives of `ops.arithmetic`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, core, derived_from_body, no_derivative
from anydiff.ops import arithmetic as ops
from anydiff.ops_bp.common.families import float_derivative

Pair = tuple[Variable, Variable]

no_derivative(ops.floor_divide, ops.sign, ops.floor, ops.ceil, ops.trunc, ops.rint, ops.round)
derived_from_body(ops.clip)


@float_derivative(ops.add, "da", "db")
def add_bp(sd: Builder, dy: Variable) -> Pair:
    return dy, dy


@float_derivative(ops.subtract, "da", "db")
def subtract_bp(sd: Builder, dy: Variable) -> Pair:
    return dy, -dy


@float_derivative(ops.multiply, "da", "db")
def multiply_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> Pair:
    return dy * b, dy * a


@float_derivative(ops.divide, "da", "db")
def divide_bp(sd: Builder, b: Variable, y: Variable, dy: Variable) -> Pair:
    da = dy / b
    return da, -(da * y)


@float_derivative(ops.mod, "da", "db")
def mod_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> Pair:
    return dy, -dy * (a // b)


def _log_or_zero(sd: Builder, x: Variable) -> Variable:
    return sd.math.log(sd.where(x == 0, 1, x))


@float_derivative(ops.power, "dx", "db")
def power_bp(sd: Builder, x: Variable, b: Variable, y: Variable, dy: Variable) -> Pair:
    return dy * core(sd).ops.scaled_power(b, x, b - 1), dy * y * _log_or_zero(sd, x)


@float_derivative(ops.scaled_power, "dc", "dx", "db")
def scaled_power_bp(
    sd: Builder, c: Variable, x: Variable, b: Variable, y: Variable, dy: Variable
) -> tuple[Variable, Variable, Variable]:
    return dy * x**b, dy * core(sd).ops.scaled_power(c * b, x, b - 1), dy * y * _log_or_zero(sd, x)


@float_derivative(ops.negative, "dx")
def negative_bp(sd: Builder, dy: Variable) -> Variable:
    return -dy


@float_derivative(ops.abs, "dx")
def abs_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.sign(x)


@float_derivative(ops.sqrt, "dx")
def sqrt_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return dy / (2 * y)


@float_derivative(ops.rsqrt, "dx")
def rsqrt_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return -0.5 * dy * y * y * y


@float_derivative(ops.reciprocal, "dx")
def reciprocal_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return -dy * y * y


@float_derivative(ops.square, "dx")
def square_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return 2 * dy * x


def _to_the_winner(sd: Builder, a_loses: Variable, b_loses: Variable, tie: Variable, dy: Variable) -> Pair:
    share = sd.where(tie, 0.5 * dy, dy)
    return sd.where(a_loses, 0, share), sd.where(b_loses, 0, share)


@float_derivative(ops.maximum, "da", "db")
def maximum_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> Pair:
    return _to_the_winner(sd, a < b, b < a, a == b, dy)


@float_derivative(ops.minimum, "da", "db")
def minimum_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> Pair:
    return _to_the_winner(sd, a > b, b > a, a == b, dy)
