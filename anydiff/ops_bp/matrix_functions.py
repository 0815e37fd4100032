"""Derivatives of `ops.matrix_functions`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, core, derived_from_body
from anydiff.ops import matrix_functions as ops
from anydiff.ops.conversion import with_shape
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.expm)


@float_derivative(ops.sqrtm, "da")
def sqrtm_bp(sd: Builder, a: Variable, y: Variable, dy: Variable) -> Variable:
    """From `y @ y = a`. It divides by sums of roots, where the rule of `eigh` would divide by their differences."""
    roots, v = ops.root_spectrum(sd, with_shape(sd, a, y.shape, "a"))
    return core(sd).ops.lyapunov_solve(y, roots, v, (dy + dy.mT) / 2)


@float_derivative(ops.lyapunov_solve, "da", "db")
def lyapunov_solve_bp(
    sd: Builder, a: Variable, w: Variable, v: Variable, y: Variable, dy: Variable
) -> tuple[Variable, Variable]:
    db = core(sd).ops.lyapunov_solve(a, w, v, dy)
    return -(db @ y.mT + y.mT @ db), db
