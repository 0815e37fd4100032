"""Derivatives of `ops.cumulative`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import cumulative as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.cumsum, ops.cumprod)


@float_derivative(ops.running_sum, "dx")
def running_sum_bp(sd: Builder, dy: Variable, *, axis: int) -> Variable:
    return sd.cumsum(dy, axis, reverse=True)


@float_derivative(ops.running_product, "dx")
def running_product_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, *, axis: int) -> Variable:
    # A recurrence from the end, in place of the usual division by x, which fails at 0.
    def trip(later: Variable, item: tuple[Variable, Variable]) -> tuple[Variable, Variable]:
        total = later + item[1]
        return total * item[0], sd.as_variable(total, x.dtype)

    sequences = sd.moveaxis(x, axis, 0), sd.moveaxis(dy, axis, 0)
    _, totals = sd.scan(trip, sd.zeros(sequences[0].shape[1:], "float64"), sequences, reverse=True)
    return ops.shifted(sd, y, axis, 1) * sd.moveaxis(totals, 0, axis)
