"""Derivatives of `ops.norms`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import norms as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.norm)


@float_derivative(ops.power_norm, "dx")
def power_norm_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, *, p: float) -> Variable:
    is_smooth = p > 0 and p % 2 == 0  # an even power has no kink where an element is 0
    flat = y == 0 if is_smooth else (y == 0) | (x == 0)
    share = sd.where(flat, 1, x) / sd.where(y == 0, 1, y)
    slope = share if p == 2 else share ** (p - 1) if is_smooth else sd.math.sign(x) * abs(share) ** (p - 1)
    return sd.where(flat, 0, dy * slope)
