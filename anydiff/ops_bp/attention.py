"""Derivatives of `ops.attention`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import attention as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.dot_product_attention, ops.multi_head_attention)


@float_derivative(ops.attention_weights, "dscores")
def attention_weights_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return y * (dy - (dy * y).sum(-1, keepdims=True))
