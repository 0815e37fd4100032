"""Diagonals, triangles and bands of matrices."""

from __future__ import annotations

from anydiff.ir import ALL_DTYPES, ArgumentError, Builder, Dim, ShapeError, Size, Variable, core, dims, shapes
from anydiff.ops.common.families import composite, to_wide_integer
from anydiff.ops.creation import positions_along
from anydiff.ops.reductions import SUMMABLE


def _require_integers(**arguments: object) -> None:
    for what, value in arguments.items():
        if not shapes.is_int(value):
            raise ArgumentError(f"{what} must be an integer, not {value!r}")


def diagonal_numbers(sd: Builder, rows: Size, columns: Size) -> Variable:
    """For each element of a matrix, the diagonal that it is on: 0 is the main one, and 1 is above it."""
    return positions_along(sd, columns, 1, 2) - positions_along(sd, rows, 0, 2)


def on_diagonal(sd: Builder, x: Variable) -> Variable:
    return diagonal_numbers(sd, *x.shape[-2:]) == 0


def _diagonals_of(sd: Builder, x: Variable, k: Size = 0) -> Variable:
    if not isinstance(k, Dim):
        _require_integers(k=k)
    shapes.require_rank(x.shape, "x", 1, or_more=True)
    return diagonal_numbers(sd, x.shape[-2:][0], x.shape[-1])


def _zero_outside(sd: Builder, kept: Variable, x: Variable) -> Variable:
    return sd.where(kept, x, sd.as_variable(0, x.dtype))


@composite("linalg", ALL_DTYPES)
def tril(sd: Builder, x: Variable, k: Size = 0) -> Variable:
    """Each matrix with zeros above its diagonal `k`. The main diagonal is 0, and those above it are positive."""
    return _zero_outside(sd, _diagonals_of(sd, x, k) <= k, x)


@composite("linalg", ALL_DTYPES)
def triu(sd: Builder, x: Variable, k: Size = 0) -> Variable:
    """Each matrix with zeros below its diagonal `k`. The main diagonal is 0, and those above it are positive."""
    return _zero_outside(sd, _diagonals_of(sd, x, k) >= k, x)


@composite("linalg", ALL_DTYPES)
def band_part(sd: Builder, x: Variable, num_lower: int, num_upper: int) -> Variable:
    """Each matrix with zeros outside its main diagonal, `num_lower` below it and `num_upper` above it.

    A negative count keeps that whole triangle.
    """
    _require_integers(num_lower=num_lower, num_upper=num_upper)
    shapes.require_rank(x.shape, "x", 2, or_more=True)
    x = x if num_lower < 0 else sd.linalg.triu(x, -num_lower)
    return x if num_upper < 0 else sd.linalg.tril(x, num_upper)


@composite("linalg", ALL_DTYPES)
def diagonal(sd: Builder, x: Variable, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Variable:
    """The diagonal `offset` of the matrices along `axis1` and `axis2`, as the result's last axis.

    As in NumPy, the default axes are the last two here, and the first two in the method `x.diagonal()`.
    """
    _require_integers(offset=offset)
    shapes.require_rank(x.shape, "x", 2, or_more=True)
    axes = shapes.as_axis(axis1, x.ndim, "axis1"), shapes.as_axis(axis2, x.ndim, "axis2")
    if axes[0] == axes[1]:
        raise ShapeError(f"axis1 and axis2 must differ, but both are {axes[0]}")
    row, column = max(-offset, 0), max(offset, 0)
    length = dims.maximum(dims.minimum(x.shape[axes[0]] - row, x.shape[axes[1]] - column), 0)
    steps = core(sd).ops.iota((length,))
    return sd.moveaxis(core(sd).ops.gather_at(sd.moveaxis(x, axes, (0, 1)), [steps + row, steps + column]), 0, -1)


@composite("linalg", SUMMABLE, promote=to_wide_integer)
def trace(sd: Builder, x: Variable, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Variable:
    """The sum of `diagonal`, with its arguments. Integers and bool are summed in 64 bits."""
    return sd.linalg.diagonal(x, offset, axis1, axis2).sum(-1)


@composite("linalg", ALL_DTYPES)
def diag(sd: Builder, x: Variable, k: int = 0) -> Variable:
    """The square matrix with the vector `x` on its diagonal `k`, or the diagonal `k` of the matrix `x`."""
    _require_integers(k=k)
    if x.ndim not in (1, 2):
        raise ShapeError(f"x must have rank 1 or 2, not {x.ndim}; sd.linalg.diagonal takes a batch")
    if x.ndim == 2:
        return sd.linalg.diagonal(x, k)
    size = x.shape[0] + abs(k)
    by_column = sd.pad(x, (max(k, 0), max(-k, 0)))
    return _zero_outside(sd, diagonal_numbers(sd, size, size) == k, by_column)


def symmetric_from_lower(sd: Builder, x: Variable) -> Variable:
    return sd.where(_diagonals_of(sd, x) <= 0, x, x.mT)
