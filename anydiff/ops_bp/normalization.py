"""Derivatives of `ops.normalization`."""

from __future__ import annotations

from typing import Any

from anydiff.ir import FLOATS, Builder, Variable, derivative, derived_from_body
from anydiff.ops import normalization as ops
from anydiff.ops.reductions import count_over
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.group_norm, ops.instance_norm, ops.rms_norm)


@derivative(
    ops.batch_norm,
    inputs={"x": "T", "mean": "T?", "variance": "T?", "gamma": "T?", "beta": "T?", "dy": "T"},
    outputs={"dx": "T", "dmean": "T?", "dvariance": "T?", "dgamma": "T?", "dbeta": "T?"},
    dtypes={"T": FLOATS},
)
def batch_norm_bp(
    sd: Builder,
    x: Variable,
    mean: Variable | None,
    variance: Variable | None,
    gamma: Variable | None,
    beta: Variable | None,
    dy: Variable,
    *,
    epsilon: float,
    axis: tuple[int, ...],
    training: Any,
) -> tuple[Variable | None, ...]:
    # The statistics are computed again, not saved, so that higher orders see how they depend on x.
    center, spread = ops.batch_norm_statistics(sd, x, mean, variance, axis, training)
    summed = ops.other_axes(x, axis)
    inverse = sd.math.rsqrt(spread + epsilon)
    normalized = (x - center) * inverse
    scale = inverse if gamma is None else inverse * ops.along(sd, gamma, x, axis, "gamma")
    dbeta, dgamma = dy.sum(summed, keepdims=True), (dy * normalized).sum(summed, keepdims=True)
    dmean, dvariance = -scale * dbeta, -0.5 * scale * inverse * dgamma
    if training is not False:
        count = count_over(x, summed)
        through_statistics = dbeta / count + normalized * (dgamma / count)
        uses_batch = training is True or sd.training
        dy = dy - sd.where(uses_batch, through_statistics, 0)
        dmean, dvariance = sd.where(uses_batch, 0, dmean), sd.where(uses_batch, 0, dvariance)
    channels = [x.shape[a] for a in axis]
    return dy * scale, *(gradient.reshape(channels) for gradient in (dmean, dvariance, dgamma, dbeta))


@float_derivative(ops.layer_norm, "dx", "dgamma?", "dbeta?")
def layer_norm_bp(
    sd: Builder, x: Variable, gamma: Variable | None, dy: Variable, *, epsilon: float, axis: tuple[int, ...]
) -> tuple[Variable, Variable, Variable]:
    normalized, inverse = ops.standardized(sd, x, axis, epsilon)
    scaled = dy if gamma is None else dy * ops.along(sd, gamma, x, axis, "gamma")
    through_statistics = scaled.mean(axis, keepdims=True) + normalized * (scaled * normalized).mean(axis, keepdims=True)
    rows = ops.other_axes(x, axis)
    return (scaled - through_statistics) * inverse, (dy * normalized).sum(rows), dy.sum(rows)
