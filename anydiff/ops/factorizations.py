"""The triangular factorisations: Cholesky, LU and QR."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import FLOATS, Array, Builder, Operand, Shape, Variable, core, function, op, shapes
from anydiff.ops.common.families import to_float
from anydiff.ops.common.lapack import blaming, lapack_op, matrix_sizes, on_finite, on_host, square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.diagonals import diagonal_numbers, on_diagonal
from anydiff.ops.slicing import pad_with


@lapack_op("linalg", "a", "y", lambda a: [square_shape(a)])
def cholesky(xp: Any, a: Array, *, upper: bool = False) -> Array:
    """The lower triangular `y` for which `y @ y.mT` is `a`, or with `upper` its transpose.

    As in NumPy, only that triangle of `a` is read, so the other has gradient 0. A matrix that is
    not positive definite is an error when the graph runs, and one that is not finite gives NaN.
    """
    y = on_finite(xp, blaming(xp.linalg.cholesky, "not positive definite"), xp.tril(a.mT if upper else a))[0]
    return y.mT if upper else y


def _two_factors(a: Shape) -> list[Shape]:
    batch, rows, columns, inner = matrix_sizes(a)
    return [(*batch, rows, inner), (*batch, inner, columns)]


@lapack_op("linalg", "a", "p lower upper", lambda a: [(*matrix_sizes(a)[0], a[-2], a[-2]), *_two_factors(a)])
def lu(xp: Any, a: Array) -> list[Array]:
    """`(p, lower, upper)`, whose product is `a`, as in SciPy. `p` permutes the rows, and `lower` has a unit diagonal.

    A matrix that is not finite gives NaN. The derivative holds `p` fixed, and running it is an error
    if `upper` has a 0 on its diagonal.
    """
    return on_host(xp, "lu", _lu, a)


def _lu(a: Array) -> list[Array]:
    import scipy.linalg

    if not a.size:
        p = np.broadcast_to(np.eye(a.shape[-2], dtype=a.dtype), (*a.shape[:-1], a.shape[-2]))
        return [p, *(np.zeros(shape, a.dtype) for shape in _two_factors(a.shape))]  # type: ignore[type-var]
    return on_finite(np, scipy.linalg.lu, a)


@lapack_op("internal", "a", "q r", _two_factors)
def reduced_qr(xp: Any, a: Array) -> list[Array]:
    """`qr` with no more columns in `q` than `a` has."""
    return on_finite(xp, xp.linalg.qr, a)


@lapack_op("internal", "a", "y", lambda a: [(*a[:-2], matrix_sizes(a)[3])], no_gradient="a")
def reflection_signs(xp: Any, a: Array) -> Array:
    """For each column of `qr`'s `q`: 1, or -1 where LAPACK skipped a reflection that would only have negated it."""
    return on_finite(xp, lambda a: [xp.where(xp.linalg.qr(a, "raw")[1] == 0, -1.0, 1.0)], a)[0]


def complement(sd: Builder, a: Variable, q: Variable) -> Variable:
    """The columns that make square the `q` of `a`'s reduced QR.

    They are those of Householder's reflections, written as a formula in `q` so that they have a true
    derivative. The signs keep the system in it far from singular.
    """
    size, given = q.shape[-2:]
    mirrors = q * core(sd).ops.reflection_signs(a)[..., None, :] - on_diagonal(sd, q)
    weights = sd.linalg.solve(mirrors[..., :given, :].mT, mirrors[..., given:, :].mT)
    others = mirrors @ weights + (diagonal_numbers(sd, size, size - given) == -given)
    return with_shape(sd, others, (*q.shape[:-1], size - given), "the complement")


@op(inputs={"a": "T"}, outputs={"q": "T", "r": "T"}, dtypes={"T": FLOATS}, namespace="internal", promote=to_float)
def complete_qr(sd: Builder, a: Variable) -> tuple[Variable, Variable]:
    """`qr` with a square `q`."""
    q, r = core(sd).ops.reduced_qr(a)
    missing = q.shape[-2] - q.shape[-1]
    if missing == 0:
        return q, r
    return sd.concat([q, complement(sd, a, q)], -1), pad_with(sd, r, [(0, 0)] * (a.ndim - 2) + [(0, missing), (0, 0)])


@function("linalg")
def qr(sd: Builder, a: Operand, mode: str = "reduced") -> Any:
    """`(q, r)`, whose product is `a`: `q` has orthonormal columns and `r` is upper triangular, with NumPy's signs.

    `mode` is "reduced", "complete" for a square `q`, or "r" for `r` alone. A matrix that is not finite
    gives NaN. The derivative holds the signs on the diagonal of `r` fixed; they jump at some matrices,
    triangular ones among them. Running it is an error if that diagonal has a 0.
    """
    shapes.require_choice(mode, "mode", "reduced", "complete", "r")
    q, r = core(sd).ops.complete_qr(a) if mode == "complete" else core(sd).ops.reduced_qr(a)
    return r if mode == "r" else (q, r)
