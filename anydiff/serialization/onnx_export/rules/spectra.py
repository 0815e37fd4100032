"""Eigenvalues and singular values, by Jacobi's method, which needs no more than gathers and arithmetic.

In round `r` of a sweep, column `i` is rotated with column `(r - i) % n`. So a round's pairs are disjoint, and a sweep
has each pair once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anydiff.ir import Builder, Variable, core, dims, dtypes
from anydiff.ops.common.lapack import matrix_sizes, square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.diagonals import symmetric_from_lower
from anydiff.ops.spectra import NEAR_TIE
from anydiff.serialization.onnx_export.rules.factorizations import diagonal, for_each, identity, on_finite, scale_of
from anydiff.serialization.onnx_export.table import lowers

_MAX_SWEEPS = 40  # about ten suffice

# From a matrix and each column's partner, the diagonal of the matrix to be diagonalised, and each pair's other element.
Elements = Callable[[Variable, Variable], tuple[Variable, Variable]]


def _jacobi(sd: Builder, a: Variable, elements: Elements, is_two_sided: bool) -> tuple[Variable, Variable]:
    """The square `a` after all the rotations, and their product. Its largest element is about 1."""
    size, epsilon = a.shape[-1], float(np.finfo(a.dtype).eps)
    places, negligible = core(sd).ops.iota((size,)), epsilon**2 if is_two_sided else epsilon**4

    def rotate(carry: tuple[Variable, ...], number: Variable) -> tuple[Variable, ...]:
        (x, v, has_moved), partners = carry, (number + size - places) % size
        own, off = elements(x, partners)
        other, off = sd.take(own, partners, -1), off + sd.take(off, partners, -1)  # twice it, and alike for the two
        is_large = abs(off) > 4 * epsilon * sd.math.sqrt(abs(own)) * sd.math.sqrt(abs(other)) + negligible
        is_needed, gap = is_large & (places != partners), other - own
        tangent = sd.where(is_needed, off / (abs(gap) + sd.math.hypot(gap, off)), 0)
        tangent = sd.where((gap < 0) | ((gap == 0) & (places > partners)), -tangent, tangent)
        secant = sd.math.sqrt(1 + tangent * tangent)

        def turned(y: Variable) -> Variable:
            """As a correction to `y`, since a cosine that rounds to 1 would stretch it."""
            return y - tangent / secant * (sd.take(y, partners, -1) + tangent / (1 + secant) * y)

        x = turned(x)
        if is_two_sided:
            x = sd.where(is_needed & (places[:, None] == partners), 0, turned(x.mT))
        return x, turned(v), has_moved | is_needed.any()

    def sweep(x: Variable, v: Variable, has_moved: Variable, done: Variable) -> tuple[Variable, ...]:
        return *for_each(sd, size, rotate, (x, v, ~has_moved)), done + 1

    start = a, identity(sd, a.shape, a.dtype), sd.as_variable(True), sd.as_variable(0, "int64")
    x, v, *_ = sd.while_loop(lambda x, v, has_moved, done: has_moved & (done < _MAX_SWEEPS), sweep, start)
    return x, v


def _in_order(sd: Builder, keys: Variable, *arrays: Variable) -> list[Variable]:
    """With their columns sorted by the row `keys`."""
    order = sd.argsort(keys, -1)
    return [sd.take_along_axis(x, sd.broadcast_to(order, x.shape), -1) for x in arrays]


def _column_signs(sd: Builder, vectors: Variable) -> Variable:
    is_leading = abs(vectors) >= NEAR_TIE * abs(vectors).max(-2, keepdims=True)
    return sd.math.sign(sd.take_along_axis(vectors, is_leading.argmax(-2, keepdims=True), -2))


@lowers("eigh")
def eigh(sd: Builder, a: Variable, UPLO: str) -> tuple[Variable, ...]:
    a = symmetric_from_lower(sd, with_shape(sd, a if UPLO == "L" else a.mT, square_shape(a.shape), "a"))

    def elements(x: Variable, partners: Variable) -> tuple[Variable, Variable]:
        def at(rows: Variable) -> Variable:
            return sd.take_along_axis(x, sd.broadcast_to(rows, (*x.shape[:-2], 1, x.shape[-1])), -2)

        return at(core(sd).ops.iota(partners.shape)), at(partners)

    def decompose(a: Variable) -> list[Variable]:
        scale = scale_of(sd, a, (-2, -1))
        x, v = _jacobi(sd, a / scale, elements, is_two_sided=True)
        w, v = _in_order(sd, diagonal(sd, x), diagonal(sd, x) * scale, v)
        return [w[..., 0, :], v * _column_signs(sd, v)]

    return tuple(on_finite(sd, decompose, a, [a.shape[:-1], a.shape]))


@lowers("reduced_svd")
def reduced_svd(sd: Builder, a: Variable) -> tuple[Variable, ...]:
    batch, height, width, inner = matrix_sizes(a.shape)

    def qr(x: Variable, columns: Any = inner) -> tuple[Variable, Variable]:
        q, r = core(sd).ops.reduced_qr(x)
        return with_shape(sd, q, (*x.shape[:-1], inner), "q"), with_shape(sd, r, (*batch, inner, columns), "r")

    def elements(x: Variable, partners: Variable) -> tuple[Variable, Variable]:
        return (x * x).sum(-2, keepdims=True), (x * sd.take(x, partners, -1)).sum(-2, keepdims=True)

    def decompose(a: Variable) -> list[Variable]:
        scale = scale_of(sd, a, (-2, -1))
        left, trapezoid = qr(a / scale, width)  # the two of these leave a square, whichever side of `a` is the longer
        right, square = qr(trapezoid.mT)
        x, v = _jacobi(sd, square.mT, elements, is_two_sided=False)
        s = sd.math.sqrt((x * x).sum(-2, keepdims=True))
        s, x, v = _in_order(sd, -s, s, x, v)
        q, r = qr(x)  # unlike `x / s`, it has vectors for values of 0
        u = left @ sd.where(diagonal(sd, r) < 0, -q, q)
        signs = _column_signs(sd, u)
        return [u * signs, (s * scale)[..., 0, :], (right @ v * signs).mT]

    return tuple(on_finite(sd, decompose, a, [(*batch, height, inner), (*batch, inner), (*batch, inner, width)]))


@lowers("singular_values")
def singular_values(sd: Builder, a: Variable) -> Variable:
    values: Variable = core(sd).ops.reduced_svd(a)[1]
    return values


@lowers("pseudo_inverse")
def pseudo_inverse(sd: Builder, a: Variable, rcond: float | None, epsilon: float) -> tuple[Variable, ...]:
    u, s, vh = core(sd).ops.reduced_svd(a.astype(dtypes.widened(a.dtype)))
    largest = sd.where(core(sd).ops.iota(s.shape[-1:]) == 0, s, 0).sum(-1, keepdims=True)
    rounding = largest * epsilon * sd.as_variable(dims.maximum(*a.shape[-2:]), s.dtype)
    is_kept = s > (rounding if rcond is None else rcond * largest)
    y = (vh.mT * sd.where(is_kept, 1 / s, 0)[..., None, :]) @ u.mT
    return y.astype(a.dtype), is_kept.sum(-1), (~is_kept & (s > rounding)).any(-1)
