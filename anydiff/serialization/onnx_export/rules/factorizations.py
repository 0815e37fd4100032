"""Cholesky, LU and QR, and the solves that rest on them. ONNX has none, so each is a loop over the columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir import Builder, Shape, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.common.lapack import matrix_sizes, square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.diagonals import diagonal_numbers, on_diagonal
from anydiff.ops.gathering import zeros_if_all
from anydiff.serialization.onnx_export.table import lowers


def identity(sd: Builder, shape: Shape, dtype: Any) -> Variable:
    return sd.broadcast_to((diagonal_numbers(sd, *shape[-2:]) == 0).astype(dtype), shape)


def on_finite(
    sd: Builder, routine: Callable[[Variable], Sequence[Variable]], a: Variable, results: Sequence[Shape]
) -> list[Variable]:
    """As for the kernels, a matrix that is not finite gives NaN. `routine` gets at least float32, and nothing empty."""

    def computed() -> list[Variable]:
        is_finite = sd.all(sd.math.isfinite(a), (-2, -1))
        wide = sd.where(is_finite[..., None, None], a.astype(dtypes.widened(a.dtype)), on_diagonal(sd, a))
        made = (with_shape(sd, y, shape, "the result") for y, shape in zip(routine(wide), results, strict=True))
        return [sd.where(is_finite[(..., *[None] * (y.ndim - is_finite.ndim))], y, math.nan) for y in made]

    def zeros() -> list[Variable]:
        return [sd.zeros(shape, dtypes.widened(a.dtype)) for shape in results]

    size = dims.product(a.shape) * dims.product(results[0])
    if isinstance(size, int):
        return [y.astype(a.dtype) for y in (computed() if size else zeros())]
    is_empty = functools.reduce(sd.math.minimum, map(sd.as_variable, (*a.shape, *results[0]))) == 0
    return [y.astype(a.dtype) for y in sd.if_cond(is_empty, zeros, computed)]


def for_each(sd: Builder, count: Size, trip: Callable[..., Any], start: Any, reverse: bool = False) -> Any:
    """The last carry, where `trip(carry, k)` gives the next."""
    return sd.scan(lambda carry, k: (trip(carry, k), None), start, core(sd).ops.iota((count,)), reverse=reverse)[0]


def diagonal(sd: Builder, a: Variable) -> Variable:
    """As a row."""
    return sd.where(on_diagonal(sd, a), a, 0).sum(-2, keepdims=True)


def scale_of(sd: Builder, x: Variable, axis: Any) -> Variable:
    """What to divide by, so that no square overflows."""
    peak = abs(x).max(axis, keepdims=True)
    return sd.where(peak == 0, 1, peak)


def _row(sd: Builder, a: Variable, k: Variable) -> Variable:
    return sd.take(a, k, -2)[..., None, :]


def _column(sd: Builder, a: Variable, k: Variable) -> Variable:
    return sd.take(a, k, -1)[..., None]


def _places(sd: Builder, a: Variable) -> tuple[Variable, Variable]:
    return positions_along(sd, a.shape[-2], 0, 2), positions_along(sd, a.shape[-1], 1, 2)


def _square(sd: Builder, a: Variable) -> Variable:
    return with_shape(sd, a, square_shape(a.shape), "a")


@lowers("cholesky")
def cholesky(sd: Builder, a: Variable, upper: bool) -> Variable:
    a = sd.linalg.tril(_square(sd, a.mT if upper else a))
    rows, columns = _places(sd, a)

    def trip(y: Variable, k: Variable) -> Variable:
        rest = _column(sd, y, k) - y @ sd.where(columns < k, _row(sd, y, k), 0).mT
        return sd.where((columns == k) & (rows >= k), rest / sd.math.sqrt(_row(sd, rest, k)), y)

    def factorize(a: Variable) -> list[Variable]:
        y = for_each(sd, a.shape[-1], trip, a)
        return [y + zeros_if_all(sd, diagonal(sd, y) > 0, "the matrix is not positive definite")]

    (y,) = on_finite(sd, factorize, a, [a.shape])
    return y.mT if upper else y


@lowers("lu")
def lu(sd: Builder, a: Variable) -> tuple[Variable, ...]:
    (batch, height, width, inner), (rows, columns) = matrix_sizes(a.shape), _places(sd, a)

    def trip(carry: tuple[Variable, Variable], k: Variable) -> tuple[Variable, Variable]:
        best = sd.where(rows < k, -1, abs(_column(sd, carry[0], k))).argmax(-2, keepdims=True)
        swap = sd.where(rows == k, best, sd.where(rows == best, k, rows))
        y, order = (sd.take_along_axis(x, sd.broadcast_to(swap, x.shape), -2) for x in carry)
        row = _row(sd, y, k)
        pivot = _column(sd, row, k)
        factors = sd.where((rows > k) & (pivot != 0), _column(sd, y, k) / pivot, 0)
        return sd.where((columns == k) & (rows > k), factors, y - factors * sd.where(columns > k, row, 0)), order

    def factorize(a: Variable) -> list[Variable]:
        y, order = for_each(sd, inner, trip, (a, sd.broadcast_to(rows, (*batch, height, 1))))
        lower = sd.linalg.tril(y[..., :inner], -1)
        moved = (order.mT == rows).astype(a.dtype) - (rows.mT == rows)  # so that a matrix without columns has a `p`
        return [moved, lower + on_diagonal(sd, lower), sd.linalg.triu(y[..., :inner, :])]

    sizes = [(*batch, height, height), (*batch, height, inner), (*batch, inner, width)]
    moved, lower, upper = on_finite(sd, factorize, a, sizes)
    return moved + on_diagonal(sd, moved), lower, upper


def _householder(sd: Builder, a: Variable) -> list[Variable]:
    """`r` above rows of zeros, and the reflections' vectors as columns. Where LAPACK skips one, that is zeros."""
    rows, columns = _places(sd, a)

    def trip(carry: tuple[Variable, Variable], k: Variable) -> tuple[Variable, Variable]:
        x = sd.where(rows < k, 0, _column(sd, carry[0], k))
        is_needed, x = sd.any((rows > k) & (x != 0), -2, keepdims=True), x / scale_of(sd, x, -2)
        length = sd.math.sqrt((x * x).sum(-2, keepdims=True))
        v = sd.where(is_needed, sd.where(rows == k, x + sd.where(x + 1 / x < 0, -length, length), x), 0)
        return _reflected(sd, v, carry[0]), sd.where(columns == k, v, carry[1])

    return list(for_each(sd, matrix_sizes(a.shape)[3], trip, (a, sd.zeros_like(a))))


def _reflected(sd: Builder, v: Variable, x: Variable) -> Variable:
    square = v.mT @ v
    return x - sd.where(square == 0, 0, 2 * v / square) * (v.mT @ x)


@lowers("reduced_qr")
def reduced_qr(sd: Builder, a: Variable) -> tuple[Variable, ...]:
    batch, height, width, inner = matrix_sizes(a.shape)

    def factorize(a: Variable) -> list[Variable]:
        (r, vectors), start = _householder(sd, a), identity(sd, (*batch, height, inner), a.dtype)
        q = for_each(sd, inner, lambda q, k: _reflected(sd, _column(sd, vectors, k), q), start, reverse=True)
        return [q, sd.linalg.triu(r[..., :inner, :])]

    return tuple(on_finite(sd, factorize, a, [(*batch, height, inner), (*batch, inner, width)]))


@lowers("reflection_signs")
def reflection_signs(sd: Builder, a: Variable) -> Variable:
    batch, _, _, inner = matrix_sizes(a.shape)

    def signs(a: Variable) -> list[Variable]:
        return [sd.any(_householder(sd, a)[1][..., :inner] != 0, -2).astype(a.dtype) * 2 - 1]

    return on_finite(sd, signs, a, [(*batch, inner)])[0]


@lowers("triangular_solve")
def triangular_solve(sd: Builder, a: Variable, b: Variable, lower: bool, trans: bool, unit_diagonal: bool) -> Variable:
    a, right = _square(sd, a.mT if trans else a), b[:, None] if b.ndim == 1 else b
    a = sd.linalg.tril(a) if lower != trans else sd.linalg.triu(a)
    a, right = sd.where(on_diagonal(sd, a), 1, a) if unit_diagonal else a, _with_rows(sd, right, a.shape[-1])
    shape, rows = shapes.broadcast_shapes(a.shape[:-2], right.shape[:-2]) + right.shape[-2:], _places(sd, a)[0]

    def substitute(a: Variable) -> list[Variable]:
        def trip(y: Variable, k: Variable) -> Variable:
            column = _column(sd, a, k)
            found = _row(sd, y, k) / _row(sd, column, k)
            return sd.where(rows == k, found, sd.where(rows > k if lower != trans else rows < k, y - column * found, y))

        zeros = zeros_if_all(sd, diagonal(sd, a) != 0, "the matrix is singular")
        start = sd.broadcast_to(right.astype(a.dtype) + zeros.mT, shape)
        return [for_each(sd, a.shape[-1], trip, start, reverse=lower == trans)]

    (y,) = on_finite(sd, substitute, a[(None,) * (len(shape) - a.ndim)], [shape])
    return y[..., 0] if b.ndim == 1 else y


def _with_rows(sd: Builder, b: Variable, count: Size) -> Variable:
    return with_shape(sd, b, (*b.shape[:-2], shapes.same_size(count, b.shape[-2], "the rows"), b.shape[-1]), "b")


@lowers("solve")
def solve(sd: Builder, a: Variable, b: Variable) -> Variable:
    wide, right = (x.astype(dtypes.widened(a.dtype)) for x in (_square(sd, a), b[:, None] if b.ndim == 1 else b))
    p, lower, upper = sd.linalg.lu(wide)
    y = sd.linalg.triangular_solve(lower, p.mT @ _with_rows(sd, right, p.shape[-1]), lower=True)
    y = sd.linalg.triangular_solve(upper, y).astype(a.dtype)
    return y[..., 0] if b.ndim == 1 else y


@lowers("inv")
def inv(sd: Builder, a: Variable) -> Variable:
    return sd.linalg.solve(a, identity(sd, square_shape(a.shape)[-2:], a.dtype))


@lowers("slogdet")
def slogdet(sd: Builder, a: Variable) -> tuple[Variable, Variable]:
    p, _, upper = sd.linalg.lu(_square(sd, a).astype(dtypes.widened(a.dtype)))
    pivots = diagonal(sd, upper)[..., 0, :]
    sign = sd.linalg.det(p.astype("float32")) * sd.math.sign(pivots).prod(-1)
    return sign.astype(a.dtype), sd.math.log(abs(pivots)).sum(-1).astype(a.dtype)
