"""Derivatives of `ops.products`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import products as ops
from anydiff.ops_bp.common.families import float_derivative, summed_to

derived_from_body(ops.linear)


@float_derivative(ops.matmul, "da", "db")
def matmul_bp(
    sd: Builder, a: Variable, b: Variable, dy: Variable, *, trans_a: bool, trans_b: bool
) -> tuple[Variable, Variable]:
    left, right = a, b
    if b.ndim == 1:
        right, dy, trans_b = b.expand_dims(1), dy.expand_dims(-1), False
    if a.ndim == 1:
        left, dy, trans_a = a.expand_dims(0), dy.expand_dims(-2), False
    if right.ndim == 2 and left.ndim > 2 and not trans_a:  # one tall product, in place of a sum of many
        left, dy = left.flatten(0, -2), dy.flatten(0, -2)
    da = sd.matmul(right, dy, trans_b, True) if trans_a else sd.matmul(dy, right, False, not trans_b)
    db = sd.matmul(dy, left, True, trans_a) if trans_b else sd.matmul(left, dy, not trans_a, False)
    da, db = summed_to(sd, da, left.shape), summed_to(sd, db, right.shape)
    return da if left is a else da.reshape(a.shape), db if right is b else db.reshape(b.shape)
