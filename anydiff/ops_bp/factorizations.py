"""Derivatives of `ops.factorizations`.

A rectangular matrix is a square with a strip below it or beside it. Which of the two may be known
only at run time, so a rule handles each strip that is not provably empty.
"""

from __future__ import annotations

from anydiff.ir import Builder, Shape, Variable, core, derived_from_body, no_derivative
from anydiff.ops import factorizations as ops
from anydiff.ops.diagonals import on_diagonal, symmetric_from_lower
from anydiff.ops.slicing import WHOLE, Span, pad_with
from anydiff.ops_bp.common.families import float_derivative

_MIN_HALVED = 192  # rows of a Cholesky factor

no_derivative(ops.reflection_signs)
derived_from_body(ops.complete_qr)


def lower_with_half_diagonal(sd: Builder, x: Variable) -> Variable:
    """Of `g + g.mT`, this is the gradient of the triangle that stands for a symmetric matrix with gradient `g`."""
    return sd.where(on_diagonal(sd, x), 0.5 * x, sd.linalg.tril(x))


@float_derivative(ops.cholesky, "da")
def cholesky_bp(sd: Builder, y: Variable, dy: Variable, *, upper: bool) -> Variable:
    return _cholesky_gradient(sd, y.mT, dy.mT).mT if upper else _cholesky_gradient(sd, y, dy)


def _cholesky_gradient(sd: Builder, y: Variable, dy: Variable) -> Variable:
    """A large factor is taken in halves, as in Murray's blocked rule (2016), for a fifth of the arithmetic."""

    def solved(factor: Variable, right: Variable) -> Variable:
        return sd.linalg.triangular_solve(factor, right, lower=True, trans=True)

    size = y.shape[-1]
    if not isinstance(size, int) or size < _MIN_HALVED:
        middle = symmetric_from_lower(sd, y.mT @ sd.linalg.tril(dy))
        return lower_with_half_diagonal(sd, solved(y, solved(y, middle).mT))
    top, bottom = slice(size // 2), slice(size // 2, size)
    first, below = y[..., top, top], y[..., bottom, top]
    d_last = _cholesky_gradient(sd, y[..., bottom, bottom], dy[..., bottom, bottom])
    d_below = solved(first, (dy[..., bottom, top] - (d_last + d_last.mT) @ below).mT).mT
    d_first = _cholesky_gradient(sd, first, dy[..., top, top] - d_below.mT @ below)
    upper_rows = pad_with(sd, d_first, [(0, 0)] * (y.ndim - 1) + [(0, size - size // 2)])
    return sd.concat([upper_rows, sd.concat([d_below, d_last], -1)], -2)


def _over_transposed(sd: Builder, x: Variable, upper: Variable) -> Variable:
    """`x @ inv(upper).mT`."""
    return sd.linalg.triangular_solve(upper, x.mT).mT


def _placed(sd: Builder, block: Variable, shape: Shape, rows: Span, columns: Span) -> Variable:
    return (
        block
        if block.shape == shape
        else core(sd).ops.unslice(block, shape, [*[WHOLE] * (len(shape) - 2), rows, columns])
    )


def _plus(first: Variable | None, second: Variable) -> Variable:
    return second if first is None else first + second


@float_derivative(ops.lu, "da?")
def lu_bp(
    sd: Builder,
    a: Variable,
    p: Variable,
    lower: Variable,
    upper: Variable,
    dlower: Variable | None,
    dupper: Variable | None,
) -> Variable | None:
    size = lower.shape[-1]
    inside, outside = (None, size, 1), (size, None, 1)
    left, right = lower[..., :size, :], upper[..., :size]

    def under_left(x: Variable) -> Variable:
        return sd.linalg.triangular_solve(left, x, lower=True, trans=True, unit_diagonal=True)

    dleft = None if dlower is None else dlower[..., :size, :]
    dright = None if dupper is None else dupper[..., :size]
    strips = middle = None
    if dlower is not None and a.shape[-2] != size:
        below = _over_transposed(sd, dlower[..., size:, :], right)
        strips, dright = _placed(sd, below, a.shape, outside, inside), _plus(dright, -(lower[..., size:, :].mT @ below))
    if dupper is not None and a.shape[-1] != size:
        beside = under_left(dupper[..., size:])
        strips = _plus(strips, _placed(sd, beside, a.shape, inside, outside))
        dleft = _plus(dleft, -(beside @ upper[..., size:].mT))
    if dleft is not None:
        middle = sd.linalg.tril(left.mT @ sd.linalg.tril(dleft, -1), -1)
    if dright is not None:
        middle = _plus(middle, sd.linalg.triu(sd.linalg.triu(dright) @ right.mT))
    if middle is None:
        return None
    square = _over_transposed(sd, under_left(middle), right)
    return p @ _plus(strips, _placed(sd, square, a.shape, inside, inside))


@float_derivative(ops.reduced_qr, "da")
def reduced_qr_bp(
    sd: Builder, a: Variable, q: Variable, r: Variable, dq: Variable | None, dr: Variable | None
) -> Variable:
    size = q.shape[-1]
    square, strip, middle = r[..., :size], None, None
    if dr is not None:
        middle = square @ sd.linalg.triu(dr[..., :size]).mT
    if dr is not None and a.shape[-1] != size:
        strip = _placed(sd, q @ dr[..., size:], a.shape, WHOLE, (size, None, 1))
        dq = _plus(dq, a[..., size:] @ dr[..., size:].mT)
    if dq is not None:
        middle = _plus(middle, -(dq.mT @ q))
    assert middle is not None
    first_columns = _over_transposed(sd, _plus(dq, q @ symmetric_from_lower(sd, middle)), square)
    return _plus(strip, _placed(sd, first_columns, a.shape, WHOLE, (None, size, 1)))
