"""Sums, products and extremes over axes, and running ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anydiff.ir import Builder, DType, Shape, Size, Variable, dims, dtypes, shapes
from anydiff.ops.slicing import slice_along
from anydiff.serialization.onnx_export.rules.structure import (
    any_over,
    filled,
    flip_sign_bit,
    matrix_product,
    nan_where,
    reduced,
    shaped,
    transposed,
)
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire, draft_of
from anydiff.serialization.onnx_export.writer import Writer

_MAX_FLOAT32_TERMS = 2**14  # runtimes add one term at a time, so a longer sum drifts


def _count(x: Any, axes: Sequence[int]) -> Size:
    return dims.product(x.shape[axis] for axis in axes)


def _is_short(count: Size) -> bool:
    return isinstance(count, int) and count <= _MAX_FLOAT32_TERMS


def _may_drift(onnx: Writer, x: Wire, count: Size) -> bool:
    is_wide = x.dtype == dtypes.float64 and draft_of(onnx).root.has_float64
    return dtypes.is_float(x.dtype) and not is_wide and not _is_short(count)


def _among_zeros(onnx: Writer, before: int, middle: Sequence[Wire], after: int) -> Wire:
    first, last = ([onnx.constant([0] * count, "int64")] if count else [] for count in (before, after))
    return onnx.op("Concat", *first, *middle, *last, axis=0)


def _in_blocks(onnx: Writer, x: Wire, axis: int) -> tuple[Wire, Wire]:
    """`x` with zeros added to that axis, and it folded into two of one size; and the product of those sizes."""
    size, after = onnx.sizes([x.shape[axis]]), x.ndim - axis - 1
    side = onnx.op("Add", onnx.cast(onnx.op("Sqrt", onnx.cast(size, "float32")), "int64"), 1)
    area = onnx.op("Mul", side, side)
    longer = onnx.op("Pad", x, _among_zeros(onnx, x.ndim + axis, [onnx.op("Sub", area, size)], after))
    shape = _among_zeros(onnx, axis, [side, side], after)  # to Reshape, 0 is the operand's size
    return onnx.op("Reshape", onnx.op("Unsqueeze", longer, [axis]), shape), area


def _added(onnx: Writer, x: Wire, axes: Sequence[int], keepdims: bool) -> Wire:
    """A long sum goes in stages, each of which is short. The axes that are short together go first."""
    y, short = onnx.cast(x, dtypes.widened(x.dtype)), list[int]()
    for axis in reversed(axes):
        short += [] if _may_drift(onnx, x, _count(x, [*short, axis])) else [axis]
    if len(short) == len(axes):
        return onnx.cast(reduced(onnx, "ReduceSum", y, axes, keepdims), x.dtype)
    y = shaped(reduced(onnx, "ReduceSum", y, sorted(short), True), shapes.reduced_shape(x.shape, short, True))
    for axis in (axis for axis in reversed(axes) if axis not in short):
        terms = y
        if not _is_short(x.shape[axis]):
            terms = reduced(onnx, "ReduceSum", _in_blocks(onnx, y, axis)[0], [axis + 1], False)
        y = shaped(reduced(onnx, "ReduceSum", terms, [axis], True), shapes.with_size(y.shape, axis, 1))
    return onnx.cast(y if keepdims else onnx.op("Squeeze", y, list(axes)), x.dtype)


@writes("sum")
def total(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    shape = shapes.reduced_shape(x.shape, axis, keepdims)
    if _count(x, axis) == 1:
        return onnx.reshape(x, shape)
    if dtypes.is_float(x.dtype):
        return shaped(_added(onnx, x, axis, keepdims), shape)
    # onnxruntime's ReduceSum takes integers through float64, which neither keeps their low bits nor wraps.
    kept, count = [other for other in range(x.ndim) if other not in axis], _count(x, axis)
    rows = onnx.reshape(transposed(onnx, x, [*kept, *axis]), (_count(x, kept), count))
    return onnx.reshape(matrix_product(onnx, rows, filled(onnx, (count, 1), 1, x.dtype)), shape)


@lowers("accumulate")
def accumulate(sd: Builder, total: Variable, term: Variable) -> Variable:
    return total + term


@writes("sum_to")
def sum_to(onnx: Writer, x: Wire, shape: Shape) -> Wire:
    sizes: list[Size] = []
    axes = []
    for size, target in zip(x.shape, (1,) * (x.ndim - len(shape)) + shape, strict=True):
        if target == size or (isinstance(target, int) and target != 1):
            sizes.append(size)
        else:  # a dim turns out to be either `size` or 1, which leaves 1 or `size` to be summed
            axes.append(len(sizes))
            sizes += [size] if target == 1 else [size - target + 1, target]
    keepdims = len(sizes) == len(shape)
    return onnx.reshape(total(onnx, onnx.reshape(x, sizes), axes, keepdims), shape)


def _is_plain_mean(onnx: Writer, x: Variable, axis: Sequence[int], keepdims: bool) -> bool:
    """Of nothing, onnxruntime gives 0."""
    return _is_short(count := _count(x, axis)) and count != 0


@writes("mean", when=_is_plain_mean)
def mean(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    return onnx.cast(reduced(onnx, "ReduceMean", onnx.cast(x, dtypes.widened(x.dtype)), axis, keepdims), x.dtype)


@writes("prod", when=lambda onnx, x, **settings: dtypes.is_float(x.dtype))
def float_product(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    return reduced(onnx, "ReduceProd", x, axis, keepdims)


@lowers("prod")
def integer_product(sd: Builder, x: Variable, axis: Sequence[int], keepdims: bool) -> Variable:
    """onnxruntime's ReduceProd takes integers through float64 too."""
    kept = [other for other in range(x.ndim) if other not in axis]
    rows = x.transpose([*axis, *kept]).reshape((_count(x, axis), _count(x, kept)))
    return _products_from_one(sd, rows)[0].reshape(shapes.reduced_shape(x.shape, axis, keepdims))


def _products_from_one(sd: Builder, rows: Variable) -> tuple[Variable, Variable]:
    """The product of the rows, and those of the first 0, 1, ... rows. The extra row keeps the scan from being empty."""
    one = sd.ones(rows.shape[1:], rows.dtype)
    last, every = sd.scan(lambda product, row: (product * row,) * 2, one, sd.concat([one.expand_dims(0), rows]))
    return last, every


def _extreme(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool, op_type: str) -> Wire:
    if not axis:
        return x
    if x.dtype == dtypes.uint64:
        return onnx.cast(flip_sign_bit(onnx, reduced(onnx, op_type, flip_sign_bit(onnx, x), axis, keepdims)), x.dtype)
    if x.dtype == dtypes.bool_:
        return onnx.op("Greater", reduced(onnx, op_type, onnx.cast(x, "int32"), axis, keepdims), 0)
    y = reduced(onnx, op_type, x, axis, keepdims)
    if not dtypes.is_float(x.dtype) or not onnx.training:
        return y
    return nan_where(onnx, any_over(onnx, onnx.op("IsNaN", x), axis, keepdims), y)  # runtimes may skip a NaN


@writes("max", "reduce_max")
def largest(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    return _extreme(onnx, x, axis, keepdims, "ReduceMax")


@writes("min")
def smallest(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    return _extreme(onnx, x, axis, keepdims, "ReduceMin")


@writes("running_sum")
def running_sum(onnx: Writer, x: Wire, axis: int) -> Wire:
    wide = onnx.cast(x, dtypes.widened(x.dtype))
    if not _may_drift(onnx, x, x.shape[axis]):
        return onnx.cast(onnx.op("CumSum", wide, axis), x.dtype)
    blocks, area = _in_blocks(onnx, wide, axis)
    earlier = onnx.op("CumSum", reduced(onnx, "ReduceSum", blocks, [axis + 1], True), axis, exclusive=1)
    totals = onnx.op("Add", onnx.op("CumSum", blocks, axis + 1), earlier)
    # Not a Concat, in which onnxruntime would put -1 for `area`, and then fail if `x` is empty.
    first, second = np.eye(x.ndim + 1, dtype="int64")[axis : axis + 2]
    unfolded = onnx.op("Add", onnx.op("Mul", area, second), first)
    y = onnx.op("Squeeze", onnx.op("Reshape", totals, unfolded), [axis])
    return onnx.cast(onnx.op("Slice", y, [0], [x.shape[axis]], [axis]), x.dtype)


def _multiplying_dtype(x: Any) -> DType:
    return dtypes.float64 if dtypes.is_float(x.dtype) else x.dtype


@writes("running_product", since=26)
def running_product(onnx: Writer, x: Wire, axis: int) -> Wire:
    return onnx.cast(onnx.op("CumProd", onnx.cast(x, _multiplying_dtype(x)), axis), x.dtype)


@lowers("running_product")
def running_product_by_scan(sd: Builder, x: Variable, axis: int) -> Variable:
    """In order, since another grouping of the factors could overflow where the running product does not."""
    _, products = _products_from_one(sd, sd.moveaxis(x.astype(_multiplying_dtype(x)), axis, 0))
    return sd.ensure_shape(sd.moveaxis(slice_along(products, 0, 1, None), 0, axis), x.shape).astype(x.dtype)
