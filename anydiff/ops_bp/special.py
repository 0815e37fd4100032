"""Derivatives of `ops.special`."""

from __future__ import annotations

import math

import numpy as np

from anydiff.ir import Builder, Variable, dtypes
from anydiff.ops import special as ops
from anydiff.ops_bp.common.families import float_derivative

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def bell(sd: Builder, exponent: Variable) -> Variable:
    """`exp`, but 0 below 1e-19 in float32 and 1e-154 in float64, where `erf` has long been exactly 1.

    Times a gradient, those slopes would be subnormal, and a trained GELU has enough of them to halve the speed
    of the products that follow on Intel's CPUs.
    """
    lowest = math.log(np.finfo(dtypes.widened(exponent.dtype)).tiny) / 2
    return sd.math.exp(sd.where(exponent < lowest, -math.inf, exponent))


@float_derivative(ops.erf, "dx")
def erf_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * _ERF_SLOPE * bell(sd, -x * x)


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
