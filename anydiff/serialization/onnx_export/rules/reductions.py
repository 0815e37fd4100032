"""Sums, products and extremes over axes, and running ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_MAX_FLOAT32_TERMS = 2**14  # runtimes add one term at a time, so a longer sum drifts


def _count(x: Any, axes: Sequence[int]) -> Size:
    return dims.product(x.shape[axis] for axis in axes)


def _adding_dtype(x: Wire, axes: Sequence[int]) -> DType:
    if not dtypes.is_float(x.dtype):
        return x.dtype
    count = _count(x, axes)
    return dtypes.widened(x.dtype) if isinstance(count, int) and count <= _MAX_FLOAT32_TERMS else dtypes.float64


def _added(onnx: Writer, op_type: str, x: Wire, axes: Sequence[int], keepdims: bool) -> Wire:
    return onnx.cast(reduced(onnx, op_type, onnx.cast(x, _adding_dtype(x, axes)), axes, keepdims), x.dtype)


@writes("sum")
def total(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    shape = shapes.reduced_shape(x.shape, axis, keepdims)
    if _count(x, axis) == 1:
        return onnx.reshape(x, shape)
    if dtypes.is_float(x.dtype):
        return shaped(_added(onnx, "ReduceSum", x, axis, keepdims), shape)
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


def _is_never_empty(onnx: Writer, x: Variable, axis: Sequence[int], keepdims: bool) -> bool:
    count = _count(x, axis)
    return isinstance(count, int) and count > 0


@writes("mean", when=_is_never_empty)  # of nothing, onnxruntime gives 0
def mean(onnx: Writer, x: Wire, axis: Sequence[int], keepdims: bool) -> Wire:
    return _added(onnx, "ReduceMean", x, axis, keepdims)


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
    y = onnx.cast(reduced(onnx, op_type, onnx.cast(x, "uint8") if x.dtype == bool else x, axis, keepdims), x.dtype)
    if not dtypes.is_float(x.dtype):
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
    return onnx.cast(onnx.op("CumSum", onnx.cast(x, _adding_dtype(x, [axis])), axis), x.dtype)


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
