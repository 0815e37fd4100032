"""Losses of regression, and of margins."""

from __future__ import annotations

import math

from anydiff.ir import ArgumentError, Builder, Variable, core, dims, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.common.losses import reduce_losses, weighted
from anydiff.ops.conversion import with_shape

loss = composite("loss")


def _errors(sd: Builder, prediction: Variable, target: Variable) -> Variable:
    return prediction - with_shape(sd, target, prediction.shape, "target")


@loss
def mean_squared_error(
    sd: Builder, prediction: Variable, target: Variable, *, weights: Variable | None = None, reduction: str = "mean"
) -> Variable:
    """`(prediction - target) ** 2`, of equal shapes. As in PyTorch, "mean" divides by the total weight."""
    return reduce_losses(sd, sd.math.square(_errors(sd, prediction, target)), weights, reduction, "total weight")


@loss
def absolute_difference(
    sd: Builder, prediction: Variable, target: Variable, *, weights: Variable | None = None, reduction: str = "mean"
) -> Variable:
    """`abs(prediction - target)`, with slope 0 at 0. As in PyTorch, "mean" divides by the total weight."""
    return reduce_losses(sd, abs(_errors(sd, prediction, target)), weights, reduction, "total weight")


@loss
def huber(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    delta: float = 1.0,
) -> Variable:
    """Half the squared error up to an error of `delta`, and `delta * (abs(error) - delta / 2)` from there on.

    As in PyTorch, "mean" divides by the number of elements, whatever the weights.
    """
    shapes.require_range(delta, "delta", 0)
    if delta == 0:
        raise ArgumentError("delta must be above 0")
    errors = _errors(sd, prediction, target)
    losses = sd.where(abs(errors) < delta, 0.5 * errors * errors, delta * (abs(errors) - 0.5 * delta))
    return reduce_losses(sd, losses, weights, reduction)


@loss
def l2(
    sd: Builder,
    prediction: Variable,
    target: Variable | None = None,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
) -> Variable:
    """`(prediction - target) ** 2 / 2`, with a target of 0 by default. "mean" divides by the number of elements.

    The weight penalty of SameDiff and TensorFlow is `l2(w, reduction="sum")`.
    """
    errors = prediction if target is None else _errors(sd, prediction, target)
    return reduce_losses(sd, 0.5 * sd.math.square(errors), weights, reduction)


@loss
def mean_pairwise_squared_error(
    sd: Builder, prediction: Variable, target: Variable, *, weights: Variable | None = None, reduction: str = "mean"
) -> Variable:
    """For each sample on axis 0, the mean of `(error[i] - error[j]) ** 2` over all pairs of its elements.

    A sample of one element gives 0. `weights` has one value for each sample, and as in SameDiff,
    "mean" divides by the number of weights that are not 0.
    """
    shapes.require_rank(prediction.shape, "prediction", 2, or_more=True)
    errors = _errors(sd, prediction, target)
    errors = errors.reshape((errors.shape[0], dims.product(errors.shape[1:])))  # `flatten` would stop a `where`'s guard
    spread = sd.math.square(errors - errors.mean(1, keepdims=True)).sum(1)
    return reduce_losses(sd, 2 * spread / dims.maximum(errors.shape[1] - 1, 1), weights, reduction, "nonzero weight")


@loss
def log_poisson(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    log_input: bool = True,
    full: bool = False,
    epsilon: float = 1e-8,
) -> Variable:
    """`rate - target * log(rate)`: minus the Poisson log-likelihood of the counts `target`, as in PyTorch.

    `prediction` is the log of the rate. Without `log_input` it is the rate, and `epsilon` is added
    inside the logarithm. `full` adds Stirling's approximation of `log(target!)` where `target`
    exceeds 1. "mean" divides by the number of elements.
    """
    shapes.require_range(epsilon, "epsilon", 0)
    shapes.as_flag(log_input, "log_input")
    shapes.as_flag(full, "full")
    target = with_shape(sd, target, prediction.shape, "target")
    rate, log = (sd.math.exp(prediction), prediction) if log_input else (prediction, sd.math.log(prediction + epsilon))
    losses = rate - weighted(sd, target, log)
    if full:
        stirling = (target + 0.5) * sd.math.log(target) - target + 0.5 * math.log(2 * math.pi)
        losses = losses + sd.where(target > 1, stirling, 0)
    return reduce_losses(sd, losses, weights, reduction)


@loss
def hinge(
    sd: Builder, prediction: Variable, target: Variable, *, weights: Variable | None = None, reduction: str = "mean"
) -> Variable:
    """`max(0, 1 - sign * prediction)`, where `sign` is 1 for a target of 1, and -1 for a target of 0 or -1.

    Its slope at the margin is 0. As in SameDiff, "mean" divides by the number of weights that are not 0.
    """
    sign = sd.math.clip(2 * with_shape(sd, target, prediction.shape, "target") - 1, -1)
    shortfall = 1 - sign * prediction
    losses = sd.where(shortfall <= 0, 0, shortfall)  # behind `relu`, an infinite prediction would give the target NaN
    return reduce_losses(sd, losses, weights, reduction, "nonzero weight")


@loss
def cosine_distance(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    axis: int = -1,
    epsilon: float = 1e-8,
) -> Variable:
    """1 minus the cosine of the angle between the vectors along `axis`. They need not have length 1.

    A length below `epsilon` counts as `epsilon`. `weights` has one value for each vector, and as
    in SameDiff, "mean" divides by the number of weights that are not 0.
    """
    shapes.require_range(epsilon, "epsilon", 0)
    axis = shapes.as_axis(axis, prediction.ndim)

    def direction(x: Variable) -> Variable:
        # In units of the largest element, so that the squares neither overflow nor underflow.
        unit = sd.stop_gradient(sd.math.maximum(core(sd).ops.reduce_max(abs(x), axis, keepdims=True), epsilon))
        scaled = x / unit
        squares = sd.math.square(scaled).sum(axis, keepdims=True)
        return scaled * sd.math.rsqrt(sd.math.clip(squares, sd.math.square(epsilon / unit)))

    cosines = (direction(prediction) * direction(with_shape(sd, target, prediction.shape, "target"))).sum(axis)
    return reduce_losses(sd, 1 - cosines, weights, reduction, "nonzero weight")
