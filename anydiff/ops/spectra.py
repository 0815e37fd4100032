"""Eigenvalues and singular values, with their vectors."""

from __future__ import annotations

from typing import Any

from anydiff.ir import FLOATS, Array, Builder, Operand, Shape, Variable, core, function, op, shapes
from anydiff.ops.common.families import to_float
from anydiff.ops.common.lapack import lapack_op, matrix_sizes, on_finite, square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.diagonals import on_diagonal, symmetric_from_lower
from anydiff.ops.factorizations import complement

# Exact ties are common, as in [1, -1], and rounding must not be what breaks them.
NEAR_TIE = 0.99


def _column_signs(xp: Any, vectors: Array) -> Array:
    if not vectors.size:
        return xp.ones(())
    sizes = xp.abs(vectors)
    leading = (sizes >= NEAR_TIE * sizes.max(-2, keepdims=True)).argmax(-2, keepdims=True)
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

    An eigenvalue that does not repeat has derivatives of every order, and so has its vector, even if
    others repeat. Pick them out before any matrix product, loop or branch, which uses all that it is
    given: `x @ v[:, -1]`, not `(x @ v)[:, -1]`.

    The gradient of a repeated value is finite, and is the true one for a function that treats the
    equal values alike. Its higher derivatives, and any through its vector, are NaN or infinite. They
    lose their accuracy as a value that is used comes within rounding of another.
    """

    def decompose(a: Array) -> list[Array]:
        w, v = xp.linalg.eigh(a)
        return [w, v * _column_signs(xp, v)]

    return on_finite(xp, decompose, xp.tril(a if UPLO == "L" else a.mT))


def _over_gaps(sd: Builder, x: Variable, values: Variable, used: Variable) -> tuple[Variable, Variable]:
    """`x[i, j] / (values[j] - values[i])` off the diagonal of the used columns and else 0, and where that is."""
    kept = used[..., None, :] & ~on_diagonal(sd, x)
    return sd.where(kept, x / sd.where(kept, values[..., None, :] - values[..., None], 1), 0), kept


@op(
    inputs={"a": "T", "w": "T", "v": "T", "b": "T", "used": "bool"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS},
    no_gradient=("w", "v"),
    namespace="internal",
)
def eigh_resolvent(sd: Builder, a: Variable, w: Variable, v: Variable, b: Variable, used: Variable) -> Variable:
    """`pinv(w[j] * I - a) @ b[:, j]` as column j where `used[j]`, and else 0.

    `w` and `v` must be `eigh` of the symmetric `a`. The result is smooth in `a` even where the other
    vectors are not, so the whole gradient goes to `a`.
    """
    return v @ _over_gaps(sd, v.mT @ b, w, used)[0]


def _svd_shapes(a: Shape) -> list[Shape]:
    batch, rows, columns, inner = matrix_sizes(a)
    return [(*batch, rows, inner), (*batch, inner), (*batch, inner, columns)]


@lapack_op("internal", "a", "s", lambda a: _svd_shapes(a)[1:2])
def singular_values(xp: Any, a: Array) -> Array:
    """`svd` without the vectors."""
    return on_finite(xp, lambda a: [xp.linalg.svd(a, compute_uv=False)], a)[0]


@lapack_op("internal", "a", "u s vh", _svd_shapes)
def reduced_svd(xp: Any, a: Array) -> list[Array]:
    """`svd` with one pair of vectors for each singular value."""

    def decompose(a: Array) -> list[Array]:
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        signs = _column_signs(xp, u)
        return [u * signs, s, (vh.mT * signs).mT]

    return on_finite(xp, decompose, a)


def outside_span(sd: Builder, u: Variable, s: Variable, b: Variable, turn: Variable, used: Variable | bool) -> Variable:
    """The part of `b` that `u` does not span, over `s`, given `turn = u.mT @ b`. A square `u` leaves only rounding."""
    size, count = u.shape[-2:]
    kept = (sd.as_variable(size) > count) & used
    return sd.where(kept, (b - u @ turn) / sd.where(kept, s[..., None, :], 1), 0)


@op(
    inputs={"a": "T", "u": "T", "s": "T", "v": "T", "b": "T", "used": "bool"},
    outputs={"y": "T", "z": "T"},
    dtypes={"T": FLOATS},
    no_gradient=("u", "s", "v"),
    namespace="internal",
)
def svd_resolvent(
    sd: Builder, a: Variable, u: Variable, s: Variable, v: Variable, b: Variable, used: Variable
) -> tuple[Variable, Variable]:
    """`eigh_resolvent` of `[[0, a], [a.mT, 0]]` at `s`, on `b` above zeros. It gives `y` above `z`.

    `u`, `s` and `v.mT` must be the reduced `svd` of `a`. Column j leaves out the eigenvalue `-s[j]` too,
    which adds nothing to a gradient but would cancel badly where it is small.
    """
    row, column, turn = s[..., None, :], s[..., None], u.mT @ b
    ratios, kept = _over_gaps(sd, turn, s, used)
    sums = sd.where(kept, row + column, 1)
    y = u @ (ratios * (row / sums))
    if u.shape[-2] != u.shape[-1]:
        y = y + outside_span(sd, u, s, b, turn, used[..., None, :])
    return y, v @ (ratios * (column / sums))


def completed(sd: Builder, vectors: Variable) -> Variable:
    if vectors.shape[-2] == vectors.shape[-1]:
        return vectors
    return sd.concat([vectors, complement(sd, vectors, core(sd).ops.reduced_qr(vectors)[0])], -1)


@op(
    inputs={"a": "T"},
    outputs={"u": "T", "s": "T", "vh": "T"},
    dtypes={"T": FLOATS},
    namespace="internal",
    promote=to_float,
)
def full_svd(sd: Builder, a: Variable) -> tuple[Variable, Variable, Variable]:
    """`svd` with square `u` and `vh`."""
    u, s, vh = core(sd).ops.reduced_svd(a)
    return completed(sd, u), s, completed(sd, vh.mT).mT


@function("linalg")
def svd(sd: Builder, a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """`(u, s, vh)` as in NumPy, or without `compute_uv` the singular values `s` alone, in falling order.

    With `hermitian`, only the lower triangle is read. The columns of `u` that have a singular value
    are signed as by `eigh`. A matrix that is not finite gives NaN.

    A singular value that neither repeats nor is 0 has derivatives of every order, and so have its
    vectors, whatever the others are. Pick them out as for `eigh`. If `full_matrices` adds just one
    vector, that has them at full rank. If it adds more, each uses all the vectors on its side.

    The gradient of `s` alone is always finite: `u @ diag(ds) @ vh`. A value's higher derivatives, and
    any through its vectors, are NaN or infinite where it repeats, and can be where it is 0 if the
    matrix is not square. They lose their accuracy within rounding of such a matrix.
    """
    if hermitian:
        matrix = sd.as_variable(a)
        a = symmetric_from_lower(sd, with_shape(sd, matrix, square_shape(matrix.shape), "a"))
    if not compute_uv:
        return core(sd).ops.singular_values(a)
    return core(sd).ops.full_svd(a) if full_matrices else core(sd).ops.reduced_svd(a)
