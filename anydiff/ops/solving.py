"""Inverses, linear systems and least squares."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from anydiff.ir import (
    FLOATS,
    ArgumentError,
    Array,
    Builder,
    Operand,
    Shape,
    Variable,
    core,
    dtypes,
    function,
    kernel_op,
    op,
    operands,
    shapes,
)
from anydiff.ops.common.families import composite, to_float
from anydiff.ops.common.lapack import bad_matrix, blaming, lapack_op, matrix_sizes, on_finite, square_shape

_EPSILON = float(np.finfo("float64").eps)


@lapack_op("linalg", "a", "y", lambda a: [square_shape(a)])
def inv(xp: Any, a: Array) -> Array:
    """The inverse of each matrix, or NaN for one that is not finite.

    A singular matrix is an error when the graph runs. As in NumPy, that means a pivot of exactly 0:
    a matrix that is singular only to within rounding gives huge numbers.
    """
    return on_finite(xp, blaming(xp.linalg.inv, "singular"), a)[0]


def _solution_shape(a: Shape, b: Shape) -> list[Shape]:
    shapes.require_rank(b, "b", 1, or_more=True)
    rows, *columns = b[-2:]
    size = shapes.same_size(square_shape(a)[-1], rows, "the rows of a and b")
    return [(*shapes.broadcast_shapes(a[:-2], b[:-2]), size, *columns)]


def _broadcasting(xp: Any, solver: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Run a solver that needs equal batches, as CuPy's do. Systems that share a matrix become more columns."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b, sizes = xp.broadcast_to(b, batch + b.shape[-2:]), (1,) * (len(batch) + 2 - a.ndim) + a.shape[:-2]
    if not b.size:
        return xp.zeros(b.shape)
    shared = [axis for axis, size in enumerate(sizes) if size == 1]
    own, last = tuple(size for size in sizes if size > 1), range(b.ndim - len(shared), b.ndim)
    columns = xp.moveaxis(b, shared, last).astype("float64")
    y = solver(a.reshape(own + a.shape[-2:]), columns.reshape((*own, a.shape[-1], -1)))
    return xp.moveaxis(y.reshape(columns.shape), last, shared)


def _solved(xp: Any, solver: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Run a solver of finite matrices, which takes `b` as columns."""
    columns = b[:, None] if b.ndim == 1 else b
    run = blaming(lambda a: solver(a, columns), "singular", xp.linalg.inv)
    # With the result's rank, a matrix that is not finite lines up with the solutions that it spoils.
    y = on_finite(xp, lambda finite: run(finite.reshape(a.shape)), a[(None,) * (columns.ndim - a.ndim)])[0]
    return y[..., 0] if b.ndim == 1 else y


@lapack_op("linalg", "a b", "y", _solution_shape)
def solve(xp: Any, a: Array, b: Array) -> Array:
    """The `y` for which `a @ y` is `b`. `b` is one vector, or matrices whose batch broadcasts with that of `a`.

    Matrices that are singular or not finite are treated as by `inv`.
    """
    return _solved(xp, np.linalg.solve if xp is np else functools.partial(_broadcasting, xp, xp.linalg.solve), a, b)


def _prepare_flags(a: Variable, b: Variable, **flags: Any) -> dict[str, bool]:
    return {what: shapes.as_flag(flag, what) for what, flag in flags.items()}


@lapack_op("linalg", "a b", "y", _solution_shape, prepare=_prepare_flags)
def triangular_solve(
    xp: Any, a: Array, b: Array, *, lower: bool = False, trans: bool = False, unit_diagonal: bool = False
) -> Array:
    """`solve` with the upper triangle of `a`, or the `lower`. The rest of `a` is not read, and has gradient 0.

    `trans` solves with the triangle's transpose, and `unit_diagonal` takes the diagonal to be ones.
    A 0 on the diagonal is an error when the graph runs.
    """
    from scipy.linalg.blas import dtrsm

    def substitute(a: Array, b: Array) -> Array:
        for place in xp.argwhere(a.diagonal(0, -2, -1) == 0)[:1].tolist():
            raise bad_matrix(place[:-1], f"singular: element {place[-1]} of its diagonal is 0")
        if xp is not np:
            solver = importlib.import_module("cupyx.scipy.linalg").solve_triangular
            return _broadcasting(xp, functools.partial(solver, trans=int(trans), lower=lower), a, b)
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, y = xp.broadcast_to(a, batch + a.shape[-2:]), xp.broadcast_to(b, batch + b.shape[-2:]).astype("float64")
        for at in np.ndindex(batch) if y.size else ():
            y[at] = dtrsm(1.0, a[at], y[at], lower=lower, trans_a=trans)
        return y

    triangle = xp.tril(a) if lower else xp.triu(a)
    return _solved(
        xp, substitute, xp.where(xp.eye(a.shape[-1], dtype=bool), 1, triangle) if unit_diagonal else triangle, b
    )


@function("linalg")
def cho_solve(sd: Builder, c_and_lower: tuple[Operand, bool], b: Operand) -> Variable:
    """`solve` with a matrix's Cholesky factor `c`, as in SciPy: `cho_solve((sd.linalg.cholesky(a), True), b)`.

    `lower` says which triangle of `c` holds the factor. The other is not read.
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise ArgumentError("the first argument must be a pair (c, lower), such as (sd.linalg.cholesky(a), True)")
    (c, right), lower = operands.unify(sd, [c_and_lower[0], b]), shapes.as_flag(c_and_lower[1], "lower")
    y = right[:, None] if right.ndim == 1 else right
    for trans in (not lower, lower):
        y = sd.linalg.triangular_solve(c, y, lower=lower, trans=trans)
    return y[..., 0] if right.ndim == 1 else y


def _pseudo_inverse_shapes(a: Shape) -> list[Shape]:
    batch, rows, columns, _ = matrix_sizes(a)
    return [(*batch, columns, rows), batch, batch]


@kernel_op(
    inputs={"a": "T"},
    outputs={"y": "T", "rank": "int64", "truncated": "bool"},
    dtypes={"T": FLOATS},
    shapes=_pseudo_inverse_shapes,
    namespace="internal",
)
def pseudo_inverse(xp: Any, a: Array, rcond: float | None = None, epsilon: float = _EPSILON) -> list[Array]:
    """The pseudo-inverse, the rank, and whether `rcond` dropped a singular value that is more than rounding.

    `epsilon` is the precision that `a` was computed in.
    """
    rounding = epsilon * max(a.shape[-2:])

    def invert(a: Array) -> list[Array]:
        u, values, vh = xp.linalg.svd(a, full_matrices=False)
        kept = values > (rounding if rcond is None else rcond) * values[..., :1]
        truncated = ~kept & (values > rounding * values[..., :1])
        return [(vh.mT * xp.where(kept, 1 / values, 0)[..., None, :]) @ u.mT, kept.sum(-1), truncated.any(-1)]

    return on_finite(xp, invert, a)


@composite("linalg", promote=to_float)
def pinv(sd: Builder, a: Variable, rcond: float | None = None) -> Variable:
    """The pseudo-inverse of each matrix, or NaN for one that is not finite.

    Singular values of at most `rcond` times the largest count as 0. As in SciPy, that is by default the precision of
    the dtype, or of float32 if that is finer, times the longer side. The derivative is as for `lstsq`.
    """
    if rcond is not None:
        shapes.require_range(rcond, "rcond", 0, 1)
    return core(sd).ops.pseudo_inverse(a, rcond, float(np.finfo(a.dtype).eps))[0]


@op(
    inputs={"a": "T", "b": "T"},
    outputs={"x": "T", "residuals": "T", "rank": "int64", "s": "T"},
    dtypes={"T": FLOATS},
    namespace="linalg",
    promote=to_float,
)
def lstsq(sd: Builder, a: Variable, b: Variable, rcond: float | None = None) -> tuple[Variable, ...]:
    """`(x, residuals, rank, s)`: the shortest `x` that minimises the norm of `a @ x - b`, with `b` as for `solve`.

    `residuals` is the squared error of each column. Unlike NumPy's it is never left empty, since a
    shape cannot depend on the rank. Singular values `s` of at most `rcond` times the largest count
    as 0: by default that is float64's precision times the longer side, and -1 is the precision alone.
    A matrix that is not finite gives NaN and rank 0.

    Below full rank, the derivative holds for changes of `a` that keep the rank. Where `rcond` drops
    a singular value that is more than rounding, the gradient for `a` is NaN.
    """
    rows = matrix_sizes(a.shape)[1]
    shapes.require_rank(b.shape, "b", 1, or_more=True)
    shapes.same_size(rows, b.shape[-2:][0], "the rows of a and b")
    if rcond is not None:
        shapes.require_range(rcond, "rcond", -1, 1)
        rcond = rcond if rcond > 0 else _EPSILON
    # A product with the inverse loses the condition number's worth of digits, which float32 cannot spare.
    matrix, columns = (sd.as_variable(v, dtypes.float64) for v in (a, b[:, None] if b.ndim == 1 else b))
    inverse, rank, _ = core(sd).ops.pseudo_inverse(matrix, rcond)
    x = inverse @ columns
    residuals = sd.math.square(matrix @ x - columns).sum(-2)
    return (
        (x[..., 0] if b.ndim == 1 else x).astype(a.dtype),
        residuals.astype(a.dtype),
        rank,
        core(sd).ops.singular_values(a),
    )
