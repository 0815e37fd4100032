"""Sorting, and what is found by sorting."""

from __future__ import annotations

from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    Array,
    Builder,
    Operand,
    ShapeError,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    function,
    kernel_op,
    op,
    shapes,
)
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.slicing import slice_along


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "int64"},
    dtypes={"T": ALL_DTYPES},
    shapes=lambda x: [x],
    no_gradient="x",
    namespace="internal",
    prepare=lambda x, axis: {"axis": shapes.as_axis(axis, x.ndim)},
)
def stable_order(xp: Any, x: Array, axis: int) -> Array:
    """The indices that sort `x` along `axis`. Equal elements keep their order, and NaN comes last."""
    if dtypes.is_float(x.dtype):  # CuPy sorts by the bits, which would put a NaN first if its sign bit is set
        x = xp.where(xp.isnan(x), xp.nan, x)
    return xp.argsort(x, axis, kind="stable").astype("int64")


@composite("sd", ALL_DTYPES, result="int64")
def argsort(sd: Builder, x: Variable, axis: int | None = -1, *, descending: bool = False) -> Variable:
    """The indices that sort `x` along `axis`, or the flattened array.

    Equal elements keep their order, in either direction. NaN counts as the largest value.
    """
    x, axis = (x.flatten(), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim))
    return _order(sd, x, axis, descending, None)


def _order(sd: Builder, x: Variable, axis: int, descending: bool, count: Size | None) -> Variable:
    """The first `count` are taken before any arithmetic, so that the compiler sees that the rest are not read."""
    # Negating would misplace NaN and the unsigned, and one flip alone would reverse the ties.
    order = core(sd).ops.stable_order(sd.flip(x, axis) if descending else x, axis)
    order = sd.flip(order, axis) if descending else order
    order = order if count is None else slice_along(order, axis, None, count)
    return x.shape[axis] - 1 - order if descending else order


@composite("sd", ALL_DTYPES)
def sort(sd: Builder, x: Variable, axis: int | None = -1, *, descending: bool = False) -> Variable:
    """`x` in the order that `argsort` gives. Each gradient goes back to the place that its element came from."""
    return sd.take_along_axis(x, sd.argsort(x, axis, descending=descending), axis)


@op(inputs={"x": "T"}, outputs={"values": "T", "indices": "int64"}, dtypes={"T": ALL_DTYPES}, namespace="sd")
def top_k(sd: Builder, x: Variable, k: Size, axis: int = -1, largest: bool = True) -> tuple[Variable, Variable]:
    """The `k` largest (or smallest) values along `axis`, best first, and their indices.

    Of equal values the first wins, and NaN counts as the largest.
    """
    axis, count = shapes.as_axis(axis, x.ndim), shapes.as_size(k, "k")
    if shapes.differ(dims.minimum(count, x.shape[axis]), count):
        raise ShapeError(f"k is {count}, but axis {axis} has only {x.shape[axis]} elements")
    best = _order(sd, x, axis, largest, count)
    indices = with_shape(sd, best, shapes.with_size(x.shape, axis, count), "the best k elements of x")
    return sd.take_along_axis(x, indices, axis), indices


@op(
    inputs={"rows": "T"},
    outputs={"first": "int64", "group": "int64", "counts": "int64"},
    dtypes={"T": ALL_DTYPES},
    no_gradient="rows",
    namespace="internal",
)
def group_rows(sd: Builder, rows: Variable) -> tuple[Variable, Variable, Variable]:
    """Equal rows as groups, in sorted order: each group's first row, each row's group, and each group's size."""

    def by_column(order: Variable, column: Variable) -> tuple[Variable, None]:
        return order[core(sd).ops.stable_order(column[order], 0)], None

    place = core(sd).ops.iota(rows.shape[:1])
    order, _ = sd.scan(by_column, place, rows.T, reverse=True)
    row, previous = rows[order], rows[order[place - 1]]
    begins = (place == 0) | ((row != previous) & ((row == row) | (previous == previous))).any(1)
    first = order[begins]
    group = core(sd).ops.scatter_at(place, [order], begins.cumsum() - 1, "set")
    return first, group, core(sd).ops.scatter_at(sd.zeros_like(first), [group], 1, "add")


@function("sd")
def unique(
    sd: Builder,
    x: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The distinct elements of `x`, or its distinct slices along `axis`, sorted. Their number depends on the data.

    As in NumPy, each flag adds a result: where each first occurs, the indices that rebuild `x` from
    them, and how often each occurs. All NaNs count as one. The gradient goes to the first occurrence.
    """
    source = sd.as_variable(x)
    items = source.flatten() if axis is None else sd.moveaxis(source, shapes.as_axis(axis, source.ndim), 0)
    first, group, counts = core(sd).ops.group_rows(items.reshape((items.shape[0], dims.product(items.shape[1:]))))
    values = sd.take(source, first, axis)
    inverse = group.reshape(source.shape) if axis is None else group
    offered = (first, return_index), (inverse, return_inverse), (counts, return_counts)
    extras = [result for result, asked in offered if asked]
    return (values, *extras) if extras else values
