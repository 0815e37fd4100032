"""Derivatives of `ops.solving`."""

from __future__ import annotations

import math
from collections.abc import Callable

from anydiff.ir import Builder, Variable, derivative, derived_from_body
from anydiff.ops import solving as ops
from anydiff.ops_bp.common.families import float_derivative, summed_to

derived_from_body(ops.lstsq, ops.pinv)


@float_derivative(ops.inv, "da")
def inv_bp(sd: Builder, y: Variable, dy: Variable) -> Variable:
    return -(y.mT @ dy @ y.mT)


def _system_gradients(
    sd: Builder, solve_transposed: Callable[[Variable], Variable], a: Variable, b: Variable, y: Variable, dy: Variable
) -> tuple[Variable, Variable]:
    if b.ndim == 1:
        y, dy = y[..., None], dy[..., None]
    db = solve_transposed(dy)
    return summed_to(sd, -(db @ y.mT), a.shape), summed_to(sd, db[..., 0] if b.ndim == 1 else db, b.shape)


@float_derivative(ops.solve, "da", "db")
def solve_bp(sd: Builder, a: Variable, b: Variable, y: Variable, dy: Variable) -> tuple[Variable, Variable]:
    return _system_gradients(sd, lambda right: sd.linalg.solve(a.mT, right), a, b, y, dy)


@float_derivative(ops.triangular_solve, "da", "db")
def triangular_solve_bp(
    sd: Builder, a: Variable, b: Variable, y: Variable, dy: Variable, *, lower: bool, trans: bool, unit_diagonal: bool
) -> tuple[Variable, Variable]:
    def solve_transposed(right: Variable) -> Variable:
        return sd.linalg.triangular_solve(a, right, lower=lower, trans=not trans, unit_diagonal=unit_diagonal)

    da, db = _system_gradients(sd, solve_transposed, a, b, y, dy)
    da, unread = da.mT if trans else da, int(unit_diagonal)
    return sd.linalg.tril(da, -unread) if lower else sd.linalg.triu(da, unread), db


def _pseudo_inverse_gradient(sd: Builder, a: Variable, y: Variable, rank: Variable, dy: Variable) -> Variable:
    """Golub and Pereyra's formula. Its products are ordered so that none has the rows of `a` on both sides."""
    rows, columns = a.shape[-2:]
    left, right = dy.mT @ (y @ y.mT), y @ dy.mT
    # At full rank these projections give 0, but would round to something that the inverse's square magnifies.
    beyond_range = sd.where(rank < rows, left - a @ (y @ left), 0)
    in_null_space = sd.where(rank < columns, y.mT @ (right - right @ (y @ a)), 0)
    return beyond_range + in_null_space - y.mT @ right.mT


@derivative(
    ops.pseudo_inverse,
    inputs={"a": "T", "y": "T", "rank": "int64", "truncated": "bool", "dy": "T"},
    outputs={"da": "T"},
)
def pseudo_inverse_bp(
    sd: Builder, a: Variable, y: Variable, rank: Variable, truncated: Variable, dy: Variable
) -> Variable:
    rows, columns = a.shape[-2:]
    rank = rank[..., None, None]
    if isinstance(rows, int) and isinstance(columns, int) and rows < columns:
        da = _pseudo_inverse_gradient(sd, a.mT, y.mT, rank, dy.mT).mT
    else:
        da = _pseudo_inverse_gradient(sd, a, y, rank, dy)
    return da * sd.where(truncated[..., None, None], sd.as_variable(math.nan, a.dtype), 1)
