"""Eigenvalues and singular values, with their vectors."""

from __future__ import annotations

from typing import Any

from anydiff.ir import FLOATS, Array, Builder, Operand, Shape, Variable, function, op, shapes
from anydiff.ops.common.families import to_float
from anydiff.ops.common.lapack import lapack_op, matrix_sizes, on_finite, square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.diagonals import symmetric_from_lower
from anydiff.ops.factorizations import complement

# Exact ties are common, as in [1, -1], and rounding must not be what breaks them.
_NEAR_TIE = 0.99


def _column_signs(xp: Any, vectors: Array) -> Array:
    if not vectors.size:
        return xp.ones(())
    sizes = xp.abs(vectors)
    leading = (sizes >= _NEAR_TIE * sizes.max(-2, keepdims=True)).argmax(-2, keepdims=True)
    return xp.sign(xp.take_along_axis(vectors, leading, -2))


def _eigh_shapes(a: Shape, UPLO: str) -> list[Shape]:
    shapes.require_choice(UPLO, "UPLO", "L", "U")
    return [square_shape(a)[:-1], square_shape(a)]


@lapack_op("linalg", "a", "w v", _eigh_shapes)
def eigh(xp: Any, a: Array, UPLO: str = "L") -> list[Array]:
    """`(w, v)`: the eigenvalues of each symmetric matrix in rising order, and its eigenvectors as columns.

    As in NumPy, only the lower triangle is read, or with "U" the upper, so the other has gradient 0.
    Each vector's largest element is positive: the first, of those within 1% of the largest.
    A matrix that is not finite gives NaN.

    Where eigenvalues repeat, the gradient of `w` alone is finite, and is the true one for a function
    that treats them alike. A gradient through `v`, or a higher one of `w`, is then NaN or infinite,
    and it loses its accuracy as two eigenvalues come within rounding of each other.
    """

    def decompose(a: Array) -> list[Array]:
        w, v = xp.linalg.eigh(a)
        return [w, v * _column_signs(xp, v)]

    return on_finite(xp, decompose, xp.tril(a if UPLO == "L" else a.mT))


def _svd_shapes(a: Shape) -> list[Shape]:
    batch, rows, columns, inner = matrix_sizes(a)
    return [(*batch, rows, inner), (*batch, inner), (*batch, inner, columns)]


@lapack_op("_core", "a", "s", lambda a: _svd_shapes(a)[1:2])
def singular_values(xp: Any, a: Array) -> Array:
    """`svd` without the vectors."""
    return on_finite(xp, lambda a: [xp.linalg.svd(a, compute_uv=False)], a)[0]


@lapack_op("_core", "a", "u s vh", _svd_shapes)
def reduced_svd(xp: Any, a: Array) -> list[Array]:
    """`svd` with one pair of vectors for each singular value."""

    def decompose(a: Array) -> list[Array]:
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        signs = _column_signs(xp, u)
        return [u * signs, s, (vh.mT * signs).mT]

    return on_finite(xp, decompose, a)


def _completed(sd: Builder, vectors: Variable) -> Variable:
    if vectors.shape[-2] == vectors.shape[-1]:
        return vectors
    return sd.concat([vectors, complement(sd, vectors, sd._core.reduced_qr(vectors)[0])], -1)


@op(
    inputs={"a": "T"},
    outputs={"u": "T", "s": "T", "vh": "T"},
    dtypes={"T": FLOATS},
    namespace="_core",
    promote=to_float,
)
def full_svd(sd: Builder, a: Variable) -> tuple[Variable, Variable, Variable]:
    """`svd` with square `u` and `vh`."""
    u, s, vh = sd._core.reduced_svd(a)
    return _completed(sd, u), s, _completed(sd, vh.mT).mT


@function("linalg")
def svd(sd: Builder, a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`(u, s, vh)` as in NumPy, or without `compute_uv` the singular values `s` alone, in falling order.

    With `hermitian`, only the lower triangle is read. The columns of `u` that have a singular value
    are signed as by `eigh`. A matrix that is not finite gives NaN.

    Where singular values repeat or are 0, the gradient of `s` alone is finite: `u @ diag(ds) @ vh`.
    A gradient through `u` or `vh`, or a higher one of `s`, is NaN or infinite where they repeat, and
    also at a 0 if the matrix is not square. It loses its accuracy within rounding of such a matrix.
    """
    if hermitian:
        matrix = sd.as_variable(a)
        a = symmetric_from_lower(sd, with_shape(sd, matrix, square_shape(matrix.shape), "a"))
    if not compute_uv:
        return sd._core.singular_values(a)
    return sd._core.full_svd(a) if full_matrices else sd._core.reduced_svd(a)
