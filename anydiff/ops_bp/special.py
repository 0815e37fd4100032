"""Derivatives of `ops.special`."""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable
from anydiff.ops import special as ops
from anydiff.ops_bp.common.families import float_derivative

_ERF_SLOPE = 2 / math.sqrt(math.pi)


@float_derivative(ops.erf, "dx")
def erf_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * _ERF_SLOPE * sd.math.exp(-x * x)


@float_derivative(ops.erfc, "dx")
def erfc_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * -_ERF_SLOPE * sd.math.exp(-x * x)


@float_derivative(ops.lgamma, "dx")
def lgamma_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.digamma(x)


@float_derivative(ops.digamma, "dx")
def digamma_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.polygamma(1, x)


@float_derivative(ops.polygamma, "dx")
def polygamma_bp(sd: Builder, x: Variable, dy: Variable, *, n: int) -> Variable:
    return dy * sd.math.polygamma(n + 1, x)
