"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import ArgumentError, Axes, Builder, ShapeError, Variable, core, shapes
from anydiff.ops.common.families import composite, to_float

_MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
_SAFE_TO_SQUARE = 1e10  # between this and its reciprocal, a sum of squares fits float32


@composite("internal")
def power_norm(sd: Builder, x: Variable, p: float, axis: tuple[int, ...]) -> Variable:
    """`sum(abs(x) ** p) ** (1 / p)` over `axis`, which is kept. No power overflows or underflows on the way."""
    size = abs(x)
    scale = core(sd).ops.reduce_max(size, axis, True) if p > 0 else -core(sd).ops.reduce_max(-size, axis, True)
    scale = sd.where((scale > 0) & (scale < math.inf), scale, 1)
    if p != 2:
        return scale * ((size / scale) ** p).sum(axis, keepdims=True) ** (1 / p)
    # Dividing rounds, and would take the norm of [5, 12] off 13.
    scale = sd.where((scale > _SAFE_TO_SQUARE) | (scale < 1 / _SAFE_TO_SQUARE), scale, 1)
    return scale * sd.math.sqrt(sd.math.square(x / scale).sum(axis, keepdims=True))


def _vector_norm(sd: Builder, x: Variable, ord: float, axis: tuple[int, ...]) -> Variable:
    if ord == 0:
        return (x != 0).sum(axis, keepdims=True).astype(x.dtype)
    if ord == 1:
        return abs(x).sum(axis, keepdims=True)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=True)
    if ord == math.inf:
        largest = core(sd).ops.reduce_max(abs(x), axis, True)
        return sd.where(largest < 0, 0, largest)
    return core(sd).ops.power_norm(x, ord, axis)


def _spectral_norm(sd: Builder, x: Variable, ord: Any, axes: tuple[int, int]) -> Variable:
    # At a matrix of zeros all singular values repeat, so its derivatives are cut off on both sides.
    is_zero = sd.all(x == 0, axes, keepdims=True)
    values = core(sd).ops.singular_values(sd.moveaxis(sd.where(is_zero, 0, x), axes, (-2, -1)))
    y = _vector_norm(sd, values, 1 if ord == "nuc" else math.copysign(math.inf, ord), (values.ndim - 1,))
    return sd.where(is_zero, 0, y.reshape(is_zero.shape))


def _matrix_norm(sd: Builder, x: Variable, ord: Any, rows: int, columns: int) -> Variable:
    if ord in ("nuc", 2, -2):
        return _spectral_norm(sd, x, ord, (rows, columns))
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    return _vector_norm(sd, _vector_norm(sd, x, 1, (summed,)), math.copysign(math.inf, ord), (compared,))


def _prepare_norm(x: Variable, ord: Any, axis: Axes, keepdims: bool) -> dict[str, Any]:
    axes = shapes.as_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and axis is not None:
        raise ShapeError(f"axis must name one axis or two, not {axis}")
    if len(axes) not in (1, 2) and ord is not None:
        raise ShapeError(f"with an ord and no axis, x must have rank 1 or 2, not {x.ndim}")
    if len(axes) == 2:
        shapes.require_choice(ord, "the ord of a matrix", *_MATRIX_ORDERS)
    elif ord is not None and (not isinstance(ord, int | float) or math.isnan(ord)):
        raise ArgumentError(f"the ord of a vector must be a number, not {ord!r}")
    return {"axis": None if axis is None else axes, "keepdims": bool(keepdims)}


@composite("linalg", promote=to_float, prepare=_prepare_norm)
def norm(
    sd: Builder, x: Variable, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Variable:
    """The norm of the vectors along one axis, or of the matrices along two, as in NumPy.

    By default it is the Euclidean norm of all elements. For vectors `ord` is any number; for matrices
    it is "fro", "nuc", 1, -1, 2, -2, inf or -inf. At a vector or matrix of zeros, the derivatives of
    every order are 0. A vector's element that is 0 has slope 0, and ties for the largest or smallest
    share the gradient. "nuc", 2 and -2 of a matrix are differentiated as the singular values of `svd` are.
    """
    axes = shapes.as_axes(axis, x.ndim)
    if ord is None or ord == "fro":
        y = _vector_norm(sd, x, 2, axes)
    else:
        y = _matrix_norm(sd, x, ord, *axes) if len(axes) == 2 else _vector_norm(sd, x, float(ord), axes)
    return y if keepdims else y.reshape(shapes.reduced_shape(x.shape, axes, keepdims=False))
