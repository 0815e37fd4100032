"""Derivatives of `ops.exponentials`."""

from __future__ import annotations

import math

from anydiff.ir import Axes, Builder, Variable, shapes
from anydiff.ops import exponentials as ops
from anydiff.ops.reductions import spread
from anydiff.ops_bp.common.families import float_derivative


@float_derivative(ops.exp, "dx")
def exp_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return dy * y


@float_derivative(ops.expm1, "dx")
def expm1_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.exp(x)


@float_derivative(ops.log, "dx")
def log_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / x


@float_derivative(ops.log1p, "dx")
def log1p_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / (1 + x)


@float_derivative(ops.log2, "dx")
def log2_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / (x * math.log(2))


@float_derivative(ops.log10, "dx")
def log10_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy / (x * math.log(10))


@float_derivative(ops.logaddexp, "da", "db")
def logaddexp_bp(sd: Builder, a: Variable, b: Variable, dy: Variable) -> tuple[Variable, Variable]:
    gap = sd.where((a == b) & sd.math.isinf(a), 0, a - b)
    dy = sd.where((a == -math.inf) & (b == -math.inf), 0, dy)
    return dy * sd.nn.sigmoid(gap), dy * sd.nn.sigmoid(-gap)


@float_derivative(ops.logsumexp, "dx")
def logsumexp_bp(sd: Builder, x: Variable, dy: Variable, *, axis: Axes) -> Variable:
    # Not exp(x - y): far from zero, y is rounded too coarsely for that.
    axes = shapes.as_axes(axis, x.ndim)
    weights = sd.math.exp(x - ops.finite_peak(sd, x, axes))
    total = weights.sum(axes, keepdims=True)
    return weights * (spread(sd, dy, x, axes) / sd.where(total == 0, 1, total))
