"""Sums, products and extremes over axes."""

from __future__ import annotations

import builtins
from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    FLOATS,
    Array,
    Axes,
    Builder,
    Shape,
    ShapeError,
    ShapeLike,
    Variable,
    core,
    dims,
    dtypes,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ops.common.families import Declare, broadcast_rule, composite, to_float, to_wide_integer
from anydiff.ops.conversion import canonical_shape, same_liveness
from anydiff.ops.creation import positions_along

SUMMABLE = (dtypes.int64, dtypes.uint64, *FLOATS)


def canonical_axes(x: Variable, axis: Axes, keepdims: bool, **others: object) -> dict[str, Any]:
    return {"axis": tuple(sorted(shapes.as_axes(axis, x.ndim))), "keepdims": bool(keepdims)}


def spread(sd: Builder, reduced: Variable, x: Variable, axis: tuple[int, ...]) -> Variable:
    """A reduction of `x`, shaped to broadcast against it."""
    shape = shapes.reduced_shape(x.shape, axis, keepdims=True)
    return reduced if reduced.shape == shape else reduced.reshape(shape)


def _live_before_sum(
    sd: Builder, live: Variable | None, port: str, x: Variable, axis: tuple[int, ...], keepdims: bool
) -> Variable | None:
    if live is None or keepdims or not live.shape:
        return live
    return spread(sd, sd.broadcast_to(live, shapes.reduced_shape(x.shape, axis, keepdims)), x, axis)


def _reduction(combiner: forms.Combiner, accepts: Any, namespace: str, **options: Any) -> Declare:
    def rule(x: Shape, axis: tuple[int, ...], keepdims: bool) -> list[Shape]:
        if combiner in ("min", "max") and namespace == "sd" and builtins.any(x[a] == 0 for a in axis):
            raise ShapeError(f"an empty axis has no {combiner}imum")
        return [shapes.reduced_shape(x, axis, keepdims)]

    return kernel_op(
        inputs={"x": "T"},
        outputs={"y": "T"},
        dtypes={"T": accepts},
        shapes=rule,
        namespace=namespace,
        prepare=canonical_axes,
        form=forms.Reduce(combiner, lambda x, axis, keepdims: axis),
        **options,
    )


def _precise_sum(x: Array, axis: Axes, keepdims: bool) -> Array:
    # NumPy adds pairwise along the last axis only, so float32 would drift along the others.
    return x.sum(axis, dtype="float64" if dtypes.is_float(x.dtype) else None, keepdims=keepdims).astype(x.dtype)


@_reduction("add", SUMMABLE, "sd", promote=to_wide_integer, guard=_live_before_sum)
def sum(xp: Any, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The sum over `axis`, or of everything. Integers and bool are summed in 64 bits."""
    return _precise_sum(x, axis, keepdims)


@_reduction("mul", SUMMABLE, "sd", promote=to_wide_integer)
def prod(xp: Any, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The product over `axis`. Its derivatives are right where factors are 0."""
    return x.prod(axis, keepdims=keepdims)


@_reduction("max", ALL_DTYPES, "sd")
def max(xp: Any, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest value over `axis`, or NaN if there is one. Ties share the gradient evenly."""
    return x.max(axis, keepdims=keepdims)


@_reduction("min", ALL_DTYPES, "sd")
def min(xp: Any, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest value over `axis`, or NaN if there is one. Ties share the gradient evenly."""
    return x.min(axis, keepdims=keepdims)


@_reduction("max", (dtypes.bool_, *FLOATS), "internal")
def reduce_max(xp: Any, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """`max`, except that an empty axis gives -inf, or false."""
    if x.size:
        return x.max(axis, keepdims=keepdims)
    lowest = -xp.inf if dtypes.is_float(x.dtype) else False
    return xp.full(shapes.reduced_shape(x.shape, axis, keepdims), lowest, x.dtype)  # type: ignore[arg-type]


def _summed_axes(x: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    added = len(x) - len(shape)
    return tuple(axis for axis in range(len(x)) if axis < added or shape[axis - added] == 1)


def _summed_shape(x: Shape, shape: Shape) -> list[Shape]:
    shapes.require_broadcast(shape, x)
    return [shape]


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "T"},
    dtypes={"T": SUMMABLE},
    shapes=_summed_shape,
    namespace="sd",
    prepare=canonical_shape,
    promote=to_wide_integer,
    form=forms.Reduce("add", _summed_axes),
    guard=same_liveness,
)
def sum_to(xp: Any, x: Array, shape: ShapeLike) -> Array:
    """`x` summed down to `shape`, which must broadcast to its own. This undoes a broadcast in a derivative."""
    return _precise_sum(x, _summed_axes(x.shape, shape), True).reshape(shape)  # type: ignore[arg-type]


@kernel_op(
    inputs={"total": "float64", "term": "T"},
    outputs={"y": "float64"},
    dtypes={"T": FLOATS},
    shapes=broadcast_rule,
    elementwise=True,
    namespace="internal",
    form=forms.Pointwise(lambda total, term: total + term.astype(total.dtype)),
)
def accumulate(xp: Any, total: Array, term: Array) -> Array:
    """`total + term` in float64. A cast between them would hide a loop's sum of products from the planner."""
    return total + term


def count_over(x: Variable, axes: tuple[int, ...]) -> dims.Size:
    return dims.product(x.shape[axis] for axis in axes)


@composite("sd", promote=to_float, prepare=canonical_axes, guard=_live_before_sum)
def mean(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The average over `axis`. Integers and bool give float64, and an empty axis gives NaN."""
    return x.sum(axis, keepdims) / count_over(x, shapes.as_axes(axis, x.ndim))


@composite("sd", ALL_DTYPES, result="bool")
def any(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Whether any value over `axis` is true, or not zero."""
    return core(sd).ops.reduce_max(x.astype("bool"), axis, keepdims)


@composite("sd", ALL_DTYPES, result="bool")
def all(sd: Builder, x: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Whether every value over `axis` is true, or not zero."""
    return ~sd.any(~x.astype("bool"), axis, keepdims)


def _first_place_of(sd: Builder, extreme: Any, x: Variable, axis: int | None, keepdims: bool) -> Variable:
    if axis is None:
        return _first_place_of(sd, extreme, x.flatten(), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = shapes.as_axis(axis, x.ndim)
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return sd.where(is_extreme, positions_along(sd, x.shape[axis], axis, x.ndim), x.shape[axis]).min(axis, keepdims)


@composite("sd", ALL_DTYPES, result="int64")
def argmax(sd: Builder, x: Variable, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The index of the first largest value (or first NaN) along `axis`, or in the flattened array."""
    return _first_place_of(sd, sd.max, x, axis, keepdims)


@composite("sd", ALL_DTYPES, result="int64")
def argmin(sd: Builder, x: Variable, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The index of the first smallest value (or first NaN) along `axis`, or in the flattened array."""
    return _first_place_of(sd, sd.min, x, axis, keepdims)
