"""Derivatives of `ops.activations`."""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import activations as ops
from anydiff.ops_bp.common.families import float_derivative
from anydiff.ops_bp.special import bell

derived_from_body(ops.relu6, ops.hard_tanh, ops.hard_sigmoid, ops.hard_swish, ops.leaky_relu, ops.prelu)
derived_from_body(ops.selu, ops.celu, ops.softplus, ops.glu)


@float_derivative(ops.relu, "dx")
def relu_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return sd.where(y <= 0, 0, dy)


@float_derivative(ops.sigmoid, "dx")
def sigmoid_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return dy * (y * (1 - y))


@float_derivative(ops.log_sigmoid, "dx")
def log_sigmoid_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.nn.sigmoid(-x)


@float_derivative(ops.elu, "dx")
def elu_bp(sd: Builder, x: Variable, dy: Variable, *, alpha: float) -> Variable:
    return dy * sd.where(x > 0, 1, float(alpha) * sd.math.exp(x))


@float_derivative(ops.softsign, "dx")
def softsign_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy * sd.math.square(sd.math.reciprocal(1 + abs(x)))


def _unsaturated(sd: Builder, x: Variable) -> Variable:
    return sd.math.clip(x, -ops.SATURATED, ops.SATURATED)


@float_derivative(ops.gelu, "dx")
def gelu_bp(sd: Builder, x: Variable, dy: Variable, *, approximate: str) -> Variable:
    x = _unsaturated(sd, x)
    gate = ops.gelu_gate(sd, x, approximate)
    if approximate == "tanh":
        density = gate * (1 - gate) * (ops.GELU_LINEAR + 3 * ops.GELU_CUBIC * x * x)
    else:
        density = bell(sd, -0.5 * x * x) * (2 * math.pi) ** -0.5
    return dy * (gate + x * density)


@float_derivative(ops.silu, "dx")
def silu_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    x = _unsaturated(sd, x)
    gate = sd.nn.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


@float_derivative(ops.mish, "dx")
def mish_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    x = _unsaturated(sd, x)
    gate = ops.mish_gate(sd, x)
    return dy * (gate + x * (1 - gate * gate) * sd.nn.sigmoid(x))


@float_derivative(ops.softmax, "dx")
def softmax_bp(sd: Builder, y: Variable, dy: Variable, *, axis: int) -> Variable:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@float_derivative(ops.log_softmax, "dx")
def log_softmax_bp(sd: Builder, y: Variable, dy: Variable, *, axis: int) -> Variable:
    # A row that a loss ignores may be NaN. It gets no gradient, and must pass on none.
    total = dy.sum(axis, keepdims=True)
    return dy - sd.where((total == 0) & sd.math.isnan(y), 0, sd.math.exp(y)) * total
