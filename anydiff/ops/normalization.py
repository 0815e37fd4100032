"""Normalisation layers. Variances take two passes, since one loses all precision far from zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import ArgumentError, Builder, Ints, ShapeError, Size, Variable, dtypes, shapes
from anydiff.ir.variable import holds_state
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.reductions import count_over

FOLLOW = "follow"  # batch norm's `training`, once None has been found to mean `sd.training`


def moments_over(x: Variable, axes: tuple[int, ...]) -> tuple[Variable, Variable]:
    """The mean and the biased variance, shaped to broadcast against `x`."""
    mean = x.mean(axes, keepdims=True)
    return mean, x.graph.math.square(x - mean).mean(axes, keepdims=True)


def along(sd: Builder, parameter: Variable, x: Variable, axes: tuple[int, ...], what: str) -> Variable:
    """A parameter with one value for each position on the sorted `axes`, shaped to broadcast against `x`."""
    parameter = with_shape(sd, parameter, tuple(x.shape[axis] for axis in axes), what)
    return parameter.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])


def other_axes(x: Variable, axes: Any) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def _affine(sd: Builder, x: Variable, gamma: Variable | None, beta: Variable | None, axes: tuple[int, ...]) -> Variable:
    y = x if gamma is None else x * along(sd, gamma, x, axes, "gamma")
    return y if beta is None else y + along(sd, beta, x, axes, "beta")


def batch_norm_statistics(
    sd: Builder, x: Variable, mean: Variable | None, variance: Variable | None, axis: Any, training: Any
) -> tuple[Variable, Variable]:
    """The mean and variance that batch norm divides by, shaped to broadcast against `x`."""
    if mean is None or variance is None:
        return moments_over(x, other_axes(x, axis))
    given = along(sd, mean, x, axis, "mean"), along(sd, variance, x, axis, "variance")
    if training is False:
        return given
    batch = moments_over(x, other_axes(x, axis))
    if training is True:
        return batch
    return sd.where(sd.training, batch[0], given[0]), sd.where(sd.training, batch[1], given[1])


def _prepare_batch_norm(
    x: Variable, mean: Variable | None, variance: Variable | None, *affine: object, **settings: Any
) -> dict[str, Any]:
    training = settings["training"]
    shapes.require_range(settings["epsilon"], "epsilon", 0)
    shapes.require_range(settings["momentum"], "momentum", 0, 1)
    shapes.as_flag(settings["unbiased"], "unbiased")
    if training != FOLLOW:
        shapes.require_choice(training, "training", None, True, False)
    given = [statistic for statistic in (mean, variance) if statistic is not None]
    are_states = len(given) == 2 and all(holds_state(statistic) for statistic in given)
    if training is None:
        training = FOLLOW if are_states else False
    if (training == FOLLOW or not training) and len(given) < 2:
        raise ArgumentError("mean and variance are both required, unless training=True")
    if training != FOLLOW and training and given and not are_states:
        raise ArgumentError("with training=True, mean and variance must both be None, or both be made by sd.state")
    axes = tuple(sorted(shapes.as_axes(() if settings["axis"] is None else settings["axis"], x.ndim)))
    return {"axis": axes, "training": FOLLOW if training == FOLLOW else bool(training)}


def _moved_moments(
    x: Variable, mean: Variable, variance: Variable, axes: tuple[int, ...], momentum: float, lost: int
) -> dict[str, Variable]:
    """Moved toward the moments of `x` over `axes`, averaged over the batch if those leave it out.

    The variance is divided by `lost` less than the count.
    """
    sd = x.graph
    x = sd.as_variable(x, dtypes.widened(x.dtype))
    moments = moments_over(x, axes)
    count = sd.as_variable(count_over(x, axes), x.dtype)
    if x.ndim - len(axes) > mean.ndim:
        moments = moments[0].mean(0), moments[1].mean(0)
        count = sd.where(sd.as_variable(x.shape[0]) > 0, count, 0)
    batch_mean, batch_variance = (moment.reshape(mean.shape) for moment in moments)
    estimate = batch_variance * (count / (count - 1)) if lost else batch_variance
    # Too few values say nothing of the moment, so it stays as it was.
    return {
        "mean": sd.where(count > 0, (1 - momentum) * mean + momentum * batch_mean, mean),
        "variance": sd.where(count > lost, (1 - momentum) * variance + momentum * estimate, variance),
    }


def _running_moments(
    sd: Builder, x: Variable, mean: Variable | None, variance: Variable | None, *affine: object, **settings: Any
) -> dict[str, Variable]:
    if mean is None or variance is None or settings["training"] is False:
        return {}
    axes = other_axes(x, settings["axis"])
    return _moved_moments(x, mean, variance, axes, settings["momentum"], int(settings["unbiased"]))


@composite("nn", prepare=_prepare_batch_norm, updates=_running_moments)
def batch_norm(
    sd: Builder,
    x: Variable,
    mean: Variable | None,
    variance: Variable | None,
    gamma: Variable | None = None,
    beta: Variable | None = None,
    epsilon: float = 1e-5,
    axis: Ints = 1,
    *,
    training: bool | None = None,
    momentum: float = 0.1,
    unbiased: bool = True,
) -> Variable:
    """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, for each channel on `axis` (or axes).

    With `training=False` the given statistics are used, and all five inputs have gradients. With
    `True` the batch's are used: `mean` and `variance` are then `None`, or states that a training
    step moves toward the batch's mean and unbiased variance by the share `momentum`. `None`
    follows `sd.training` if they are states, and otherwise means `False`. With `unbiased=False`
    the running variance follows the biased one, as in ONNX.
    """
    channels = shapes.as_axes(axis, x.ndim)
    center, spread = batch_norm_statistics(sd, x, mean, variance, channels, training)
    return _affine(sd, (x - center) * sd.math.rsqrt(spread + epsilon), gamma, beta, channels)


def standardized(sd: Builder, x: Variable, axes: tuple[int, ...], epsilon: float) -> tuple[Variable, Variable]:
    """`x` with mean 0 and variance 1 over `axes`, and the factor that scaled it."""
    shapes.require_range(epsilon, "epsilon", 0)
    mean, variance = moments_over(x, axes)
    inverse = sd.math.rsqrt(variance + epsilon)
    return (x - mean) * inverse, inverse


def _sorted_axes(x: Variable, *affine: object, axis: Ints, **others: object) -> dict[str, Any]:
    return {"axis": tuple(sorted(shapes.as_axes(axis, x.ndim)))}


@composite("nn", prepare=_sorted_axes)
def layer_norm(
    sd: Builder,
    x: Variable,
    gamma: Variable | None = None,
    beta: Variable | None = None,
    epsilon: float = 1e-5,
    axis: Ints = -1,
) -> Variable:
    """`gamma * (x - mean) / sqrt(variance + epsilon) + beta`, with the mean and biased variance over `axis` (or axes).

    `gamma` and `beta` have the sizes of those axes, in the order that they have in `x`.
    """
    axes = shapes.as_axes(axis, x.ndim)
    return _affine(sd, standardized(sd, x, axes, epsilon)[0], gamma, beta, axes)


@composite("nn")
def group_norm(
    sd: Builder,
    x: Variable,
    num_groups: int,
    gamma: Variable | None = None,
    beta: Variable | None = None,
    epsilon: float = 1e-5,
) -> Variable:
    """`layer_norm` of each of `num_groups` runs of channels in each sample of `x`, which is (batch, channels, ...).

    `gamma` and `beta` have one value for each channel.
    """
    shapes.require_rank(x.shape, "x", 2, or_more=True)
    shapes.require_range(epsilon, "epsilon", 0)
    batch, channels, *space = x.shape
    grouped = batch, num_groups, part_size(channels, "channels", num_groups, "num_groups")

    def group_mean(v: Variable) -> Variable:
        """For each channel, so that no loop over `x` has a group's few channels as its innermost dim."""
        own = v.mean(other_axes(x, (0, 1))) if space else v
        shared = sd.broadcast_to(own.reshape(grouped).mean(2, keepdims=True), grouped)
        return shared.reshape((batch, channels, *[1] * len(space)))

    centered = x - group_mean(x)
    return _affine(sd, centered * sd.math.rsqrt(group_mean(sd.math.square(centered)) + epsilon), gamma, beta, (1,))


def part_size(size: Size, items: str, parts: int, what: str) -> Size:
    """The size of each of `parts` equal parts. A reshape to it catches a dim that turns out not to divide."""
    if not shapes.is_int(parts) or parts < 1:
        raise ArgumentError(f"{what} must be an integer of at least 1, not {parts!r}")
    if shapes.differ(size % parts, 0):
        raise ShapeError(f"{what}, which is {parts}, must divide the {size} {items}")
    return size // parts


def _running_instance_moments(
    sd: Builder, x: Variable, gamma: object, beta: object, mean: Any, variance: Any, epsilon: float, momentum: float
) -> dict[str, Variable]:
    if mean is None or not (holds_state(mean) and holds_state(variance)):
        return {}
    return _moved_moments(x, mean, variance, other_axes(x, (0, 1)), momentum, 1)


@composite("nn", updates=_running_instance_moments)
def instance_norm(
    sd: Builder,
    x: Variable,
    gamma: Variable | None = None,
    beta: Variable | None = None,
    epsilon: float = 1e-5,
    *,
    mean: Variable | None = None,
    variance: Variable | None = None,
    momentum: float = 0.1,
) -> Variable:
    """`layer_norm` of each channel in each sample of `x`, which is (batch, channels, length, ...).

    `gamma` and `beta` have one value for each channel, and so have `mean` and `variance`, which take the place of each
    sample's own if they are given. If they are states, they do so only outside training, and a step moves them
    by the share `momentum` toward the samples' average mean and unbiased variance.
    """
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    shapes.require_range(epsilon, "epsilon", 0)
    shapes.require_range(momentum, "momentum", 0, 1)
    if mean is None and variance is None:
        return _affine(sd, sd.nn.layer_norm(x, epsilon=epsilon, axis=other_axes(x, (0, 1))), gamma, beta, (1,))
    if mean is None or variance is None:
        raise ArgumentError("give both mean and variance, or neither")
    center, spread = along(sd, mean, x, (1,), "mean"), along(sd, variance, x, (1,), "variance")
    if holds_state(mean) and holds_state(variance):
        own = moments_over(x, other_axes(x, (0, 1)))
        center, spread = sd.where(sd.training, own[0], center), sd.where(sd.training, own[1], spread)
    return _affine(sd, (x - center) * sd.math.rsqrt(spread + epsilon), gamma, beta, (1,))


@composite("nn", prepare=_sorted_axes)
def rms_norm(
    sd: Builder, x: Variable, gamma: Variable | None = None, epsilon: float | None = None, axis: Ints = -1
) -> Variable:
    """`gamma * x / sqrt(mean(x ** 2) + epsilon)`, with the mean over `axis` (or axes), whose sizes `gamma` has.

    As in PyTorch, `epsilon` is by default the machine epsilon of float64 for that dtype, and else of float32.
    """
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    shapes.require_range(epsilon, "epsilon", 0)
    axes = shapes.as_axes(axis, x.ndim)
    return _affine(sd, x * sd.math.rsqrt(sd.math.square(x).mean(axes, keepdims=True) + epsilon), gamma, None, axes)
