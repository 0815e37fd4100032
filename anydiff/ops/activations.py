"""Activation functions."""

from __future__ import annotations

import math
from numbers import Real

from anydiff.ir import NUMBERS, ArgumentError, Builder, ShapeError, Variable, core, namespaces, shapes
from anydiff.ir.record import kernel_of
from anydiff.ops.common.families import composite
from anydiff.ops.trigonometry import tanh

activation = composite("nn", elementwise=True)

# From here on, every smooth gate is exactly 0 or 1 in float64. Clipping to it keeps `inf * 0` out of the formulas.
SATURATED = 1000.0
# GELU's tanh approximation has the gate sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x ** 2)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

namespaces.add_op("nn", tanh, kernel_of(tanh))


@composite("nn", NUMBERS, elementwise=True)
def relu(sd: Builder, x: Variable) -> Variable:
    """`max(x, 0)`. Its slope at 0 is 0."""
    return sd.where(x <= 0, 0, x)


@activation
def relu6(sd: Builder, x: Variable) -> Variable:
    """`min(max(x, 0), 6)`. Its slope at 0 and at 6 is 0."""
    return sd.nn.hard_tanh(x, 0, 6)


@activation
def hard_tanh(sd: Builder, x: Variable, min_val: float = -1.0, max_val: float = 1.0) -> Variable:
    """`x` kept within `min_val` and `max_val`. Its slope at either is 0."""
    shapes.require_range(min_val, "min_val", -math.inf)
    shapes.require_range(max_val, "max_val", min_val)
    return sd.where(x <= min_val, min_val, sd.where(x >= max_val, max_val, x))


@activation
def hard_sigmoid(sd: Builder, x: Variable) -> Variable:
    """`x / 6 + 1 / 2`, kept within 0 and 1. Its slope at -3 and at 3 is 0."""
    return (sd.nn.hard_tanh(x, -3, 3) + 3) / 6


@activation
def hard_swish(sd: Builder, x: Variable) -> Variable:
    """`x * hard_sigmoid(x)`. Its slope is 0 at -3, and 1 at 3."""
    return sd.where(x <= -3, 0, sd.where(x >= 3, x, x * (x + 3) / 6))


@activation
def leaky_relu(sd: Builder, x: Variable, negative_slope: float = 0.01) -> Variable:
    """`x` where it is positive, else `negative_slope * x`."""
    return sd.where(x > 0, x, x * float(negative_slope))


@composite("nn")
def prelu(sd: Builder, x: Variable, weight: Variable) -> Variable:
    """`x` where it is positive, else `weight * x`. `weight` has one value, or one for each channel on axis 1."""
    channels = x.shape[1:2]
    if weight.ndim > 1 or (weight.shape not in ((), (1,)) and shapes.shapes_differ(weight.shape, channels or (1,))):
        raise ShapeError(f"weight must have one value, or one for each channel, not shape {shapes.show(weight.shape)}")
    slopes = (
        sd.broadcast_to(weight, channels).reshape(channels + (1,) * (x.ndim - 2)) if channels else weight.reshape(())
    )
    return sd.where(x > 0, x, x * slopes)


@activation
def elu(sd: Builder, x: Variable, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return sd.where(x > 0, x, float(alpha) * sd.math.expm1(x))


@activation
def selu(sd: Builder, x: Variable) -> Variable:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1. At 0 it has the slope from the left."""
    return _SELU_SCALE * sd.nn.elu(x, _SELU_ALPHA)


def _require_nonzero(value: float, what: str) -> None:
    if not isinstance(value, Real) or not 0 < abs(value) < math.inf:
        raise ArgumentError(f"{what} must be a finite number other than 0, not {value!r}")


@activation
def celu(sd: Builder, x: Variable, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    _require_nonzero(alpha, "alpha")
    return sd.where(x > 0, x, alpha * sd.math.expm1(x / alpha))


@activation
def sigmoid(sd: Builder, x: Variable) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + sd.math.exp(-x))


@activation
def log_sigmoid(sd: Builder, x: Variable) -> Variable:
    """`log(sigmoid(x))`, accurate for large `x` of either sign."""
    return sd.math.minimum(x, 0) - sd.math.log1p(sd.math.exp(-abs(x)))


@activation
def softplus(sd: Builder, x: Variable, beta: float = 1.0, threshold: float = 20.0) -> Variable:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    _require_nonzero(beta, "beta")
    shapes.require_range(threshold, "threshold", -math.inf)
    scaled = beta * x
    return sd.where(scaled > threshold, x, sd.nn.log_sigmoid(-scaled) / -beta)


@activation
def softsign(sd: Builder, x: Variable) -> Variable:
    """`x / (1 + abs(x))`. At 0 its second derivative jumps, and is given as 0."""
    return sd.where(sd.math.isinf(x), sd.math.sign(x), x / (1 + abs(x)))


def _gated(sd: Builder, x: Variable, gate: Variable) -> Variable:
    return sd.math.clip(x, -SATURATED) * gate


def gelu_gate(sd: Builder, x: Variable, approximate: str) -> Variable:
    if approximate == "tanh":
        return sd.nn.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    return 0.5 + 0.5 * sd.math.erf(x * math.sqrt(0.5))


@activation
def gelu(sd: Builder, x: Variable, approximate: str = "none") -> Variable:
    """`x` times the standard normal distribution function of `x`.

    With `approximate="tanh"`, it is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`.
    """
    shapes.require_choice(approximate, "approximate", "none", "tanh")
    return _gated(sd, x, gelu_gate(sd, x, approximate))


@activation
def silu(sd: Builder, x: Variable) -> Variable:
    """`x * sigmoid(x)`, also called swish."""
    return _gated(sd, x, sd.nn.sigmoid(x))


def mish_gate(sd: Builder, x: Variable) -> Variable:
    return sd.math.tanh(-sd.nn.log_sigmoid(-x))


@activation
def mish(sd: Builder, x: Variable) -> Variable:
    """`x * tanh(softplus(x))`."""
    return _gated(sd, x, mish_gate(sd, x))


@composite("nn")
def glu(sd: Builder, x: Variable, axis: int = -1) -> Variable:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    axis = shapes.as_axis(axis, x.ndim)
    if shapes.differ(x.shape[axis] % 2, 0):
        raise ShapeError(f"x must have an even size on axis {axis}, not {x.shape[axis]}")
    values, gates = sd.unstack(x.reshape((*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :])), axis)
    return values * sd.nn.sigmoid(gates)


def _below_peak(sd: Builder, x: Variable, axis: int) -> Variable:
    return x - core(sd).ops.reduce_max(x, shapes.as_axis(axis, x.ndim), keepdims=True)


@composite("nn")
def softmax(sd: Builder, x: Variable, axis: int = -1) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = sd.math.exp(_below_peak(sd, x, axis))
    return weights * (1 / weights.sum(axis, keepdims=True))


@composite("nn")
def log_softmax(sd: Builder, x: Variable, axis: int = -1) -> Variable:
    """`log(softmax(x))`, without overflow or underflow."""
    shifted = _below_peak(sd, x, axis)
    return shifted - sd.math.log(sd.math.exp(shifted).sum(axis, keepdims=True))
