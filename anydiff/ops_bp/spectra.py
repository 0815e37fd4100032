"""Derivatives of `ops.spectra`.

Only the vectors' gradients are divided by the gaps between values. A gap of 0 is left to give NaN:
any finite stand-in would be silently wrong for a function of the matrix, such as its logarithm.
"""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import spectra as ops
from anydiff.ops.diagonals import on_diagonal
from anydiff.ops_bp.common.families import float_derivative
from anydiff.ops_bp.factorizations import lower_with_half_diagonal

derived_from_body(ops.full_svd)


def _turn_over(sd: Builder, turn: Variable, gaps: Variable) -> Variable:
    """The antisymmetric part of `turn`, divided by `gaps` off the diagonal."""
    diagonal = on_diagonal(sd, turn)
    return sd.where(diagonal, 0, (turn - turn.mT) / sd.where(diagonal, 1, 2 * gaps))


def _total(terms: list[Variable]) -> Variable:
    return sum(terms[1:], terms[0])


@float_derivative(ops.eigh, "da")
def eigh_bp(sd: Builder, w: Variable, v: Variable, dw: Variable | None, dv: Variable | None, *, UPLO: str) -> Variable:
    terms = [] if dw is None else [v * dw[..., None, :]]
    if dv is not None:
        terms.append(v @ _turn_over(sd, v.mT @ dv, w[..., None, :] - w[..., None]))
    da = lower_with_half_diagonal(sd, 2 * (_total(terms) @ v.mT))
    return da if UPLO == "L" else da.mT


@float_derivative(ops.singular_values, "da")
def singular_values_bp(sd: Builder, a: Variable, ds: Variable) -> Variable:
    u, _, vh = sd._core.reduced_svd(a)
    return (u * ds[..., None, :]) @ vh


def _through_vectors(sd: Builder, u: Variable, s: Variable, vh: Variable, du: Variable) -> Variable:
    """The gradient that comes through `u`. That through `vh` is the same, for the transposed matrix."""
    row, column, turn = s[..., None, :], s[..., None], u.mT @ du
    left = u @ (_turn_over(sd, turn, row - column) + _turn_over(sd, turn, row + column))
    size, count = u.shape[-2:]
    if size != count:  # the vectors can also leave the space that they span, unless it turns out to be all
        is_tall = sd.as_variable(size) > count
        left = left + sd.where(is_tall, (du - u @ turn) / sd.where(is_tall, row, 1), 0)
    return left @ vh


@float_derivative(ops.reduced_svd, "da")
def reduced_svd_bp(
    sd: Builder, u: Variable, s: Variable, vh: Variable, du: Variable | None, ds: Variable | None, dvh: Variable | None
) -> Variable:
    terms = [] if ds is None else [(u * ds[..., None, :]) @ vh]
    if du is not None:
        terms.append(_through_vectors(sd, u, s, vh, du))
    if dvh is not None:
        terms.append(_through_vectors(sd, vh.mT, s, u.mT, dvh.mT).mT)
    return _total(terms)
