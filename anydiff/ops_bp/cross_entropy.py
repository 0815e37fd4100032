"""Derivatives of `ops.cross_entropy`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import cross_entropy as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.sigmoid_cross_entropy, ops.softmax_cross_entropy, ops.sparse_softmax_cross_entropy)
derived_from_body(ops.weighted_cross_entropy, ops.log_loss, ops.kl_divergence)


@float_derivative(ops.logistic_loss, "dx", "dtarget")
def logistic_loss_bp(sd: Builder, x: Variable, target: Variable, dy: Variable) -> tuple[Variable, Variable]:
    return dy * (sd.nn.sigmoid(x) - target), -dy * x
