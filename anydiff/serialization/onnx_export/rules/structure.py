"""What the rules of reductions, indexing and layers share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anydiff.ir import Size, dims, dtypes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer
from anydiff.support.errors import UnsupportedOpError

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_MAX_LISTED = 64  # a longer count is a Range, which keeps the file small


def shaped(x: Wire, shape: Iterable[Size]) -> Wire:
    return Wire(x.number, x.dtype, tuple(shape))


def are_known(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def require_opset(onnx: Writer, opset: int) -> None:
    if onnx.opset < opset:
        raise UnsupportedOpError(f"it needs opset {opset}")


def filled(onnx: Writer, shape: Sequence[Size], value: Any, dtype: Any) -> Wire:
    return onnx.expand(onnx.constant(value, dtype), shape)


def counting(onnx: Writer, shape: Sequence[Size]) -> Wire:
    """0, 1, 2, ... in row-major order."""
    count = dims.product(shape)
    if isinstance(count, int) and count <= _MAX_LISTED and are_known(shape):
        return onnx.constant(np.arange(count, dtype="int64").reshape(tuple(map(int, shape))))
    return onnx.reshape(shaped(onnx.op("Range", 0, count, 1), [count]), shape)


def transposed(onnx: Writer, x: Wire, order: Sequence[int]) -> Wire:
    if list(order) == list(range(x.ndim)):
        return x
    return shaped(onnx.op("Transpose", x, perm=list(order)), (x.shape[axis] for axis in order))


def reduced(onnx: Writer, op_type: str, x: Wire, axes: Sequence[int], keepdims: bool) -> Wire:
    if not axes:  # which ONNX takes to mean all
        return x
    if onnx.opset >= 18 or op_type == "ReduceSum":
        return onnx.op(op_type, x, list(axes), keepdims=int(keepdims))
    return onnx.op(op_type, x, axes=list(axes), keepdims=int(keepdims))


def matrix_product(onnx: Writer, a: Wire, b: Wire) -> Wire:
    """onnxruntime's unsigned MatMul fails on an empty inner dim, and a signed one gives the same bits."""
    dtype = dtypes.int64 if dtypes.kind_of(a.dtype) == "uint" else a.dtype
    return onnx.cast(onnx.op("MatMul", onnx.cast(a, dtype), onnx.cast(b, dtype)), a.dtype)


def any_over(onnx: Writer, mask: Wire, axes: Sequence[int], keepdims: bool) -> Wire:
    return onnx.op("Greater", reduced(onnx, "ReduceMax", onnx.cast(mask, "int32"), axes, keepdims), 0)


def nan_where(onnx: Writer, mask: Wire, x: Wire) -> Wire:
    return onnx.op("Where", mask, np.nan, x)


def flip_sign_bit(onnx: Writer, x: Wire) -> Wire:
    """Turns uint64 into int64 of the same order, and back once it is cast."""
    return onnx.op("Add", onnx.cast(x, "int64"), LOWEST)


def ordering_key(onnx: Writer, x: Wire) -> Wire:
    """Numbers in the order of `x`, in a dtype that runtimes can rank."""
    if x.dtype == dtypes.uint64:
        return flip_sign_bit(onnx, x)
    if dtypes.is_float(x.dtype):
        return onnx.cast(x, dtypes.widened(x.dtype))
    return onnx.cast(x, "int32" if np.can_cast(x.dtype, "int32") else "int64")


def onnx_pads(pairs: Sequence[Sequence[Size]]) -> list[Size]:
    """(before, after) pairs in ONNX's order: all the beginnings, then all the ends."""
    return [pair[end] for end in (0, 1) for pair in pairs]


def padded(onnx: Writer, x: Wire, pairs: Sequence[Sequence[Size]], value: Any = None) -> Wire:
    """`x` with (before, after) zeros, or copies of `value`, on each of its last axes."""
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + list(pairs)
    if all(width == 0 for width in onnx_pads(pairs)):
        return x
    y = onnx.op("Pad", x, onnx_pads(pairs), *([] if value is None else [value]))
    return shaped(y, (before + size + after for size, (before, after) in zip(x.shape, pairs, strict=True)))


def cropped(onnx: Writer, x: Wire, starts: Sequence[Size], size: Sequence[Size]) -> Wire:
    """The part of `x` that has `size` from `starts` on, along its last axes."""
    ends = [start + count for start, count in zip(starts, size, strict=True)]
    return onnx.op("Slice", x, list(starts), ends, list(range(-len(size), 0)))
