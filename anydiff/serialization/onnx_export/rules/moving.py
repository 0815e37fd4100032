"""Ops that move values without changing them."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Dim, DType, Shape, dtypes
from anydiff.ir.types import TensorType
from anydiff.serialization.onnx_common import OP_KEY
from anydiff.serialization.onnx_export import sizes, words
from anydiff.serialization.onnx_export.rules.structure import counting, transposed
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire, Words, Written, draft_of
from anydiff.serialization.onnx_export.writer import Writer


@writes("cast")
def cast(onnx: Writer, x: Wire, dtype: DType) -> Wire:
    known = words.known_words(onnx, x)
    if known is not None and dtype in (dtypes.int64, dtypes.uint64):
        is_small = known.bits < 32 and dtype != x.dtype
        return words.with_words(onnx, onnx.cast(known.low if is_small else x, dtype), known)
    if known is not None and 32 <= known.bits <= 53 and dtype == dtypes.float64:
        return words.as_float(onnx, known)
    return onnx.cast(known.low if known is not None and (dtype == "int32" or known.bits < 32) else x, dtype)


@writes("ensure_shape")
def ensure_shape(onnx: Writer, x: Wire, shape: Shape, what: str) -> Wire:
    return sizes.ensured(onnx, x, shape, [axis for axis, size in enumerate(shape) if size != x.shape[axis]])  # type: ignore[no-any-return]


@writes("stop_gradient")
def stop_gradient(onnx: Writer, x: Wire) -> Wire:
    marked = Written("Identity", [x], (), {}, {OP_KEY: "stop_gradient"})
    return draft_of(onnx).add_typed(marked, [TensorType(x.dtype, x.shape)])[0]


@writes("reshape")
def reshape(onnx: Writer, x: Wire, shape: Shape) -> Wire:
    return onnx.reshape(x, shape)


@writes("broadcast_to")
def broadcast_to(onnx: Writer, x: Wire, shape: Shape) -> Wire:
    return onnx.expand(x, shape)


@writes("transpose")
def transpose(onnx: Writer, x: Wire, axes: tuple[int, ...]) -> Wire:
    return transposed(onnx, x, axes)


@writes("size_value")
def size_value(onnx: Writer, size: Any, dtype: DType) -> Wire:
    y = onnx.constant(size, dtype)
    if dtype == dtypes.uint64 and isinstance(size, Dim):  # as for the places that a random crop chooses among
        low = onnx.constant(size, "int32")
        return words.with_words(onnx, y, Words(low, words.zeros_like(onnx, low), words.DIVISOR_BITS))
    return y


@writes("concat")
def concat(onnx: Writer, arrays: list[Wire], axis: int) -> Wire:
    return onnx.op("Concat", *arrays, axis=axis)


@writes("iota")
def iota(onnx: Writer, shape: Shape) -> Wire:
    """Its words are for a random draw's counters, of which one array holds fewer than 2 ** 32."""
    y = counting(onnx, shape)
    low = onnx.cast(y, "int32")
    return words.with_words(onnx, y, Words(low, words.zeros_like(onnx, low)))


@writes("count_up")
def count_up(onnx: Writer, count: Wire) -> Wire:
    return onnx.op("Range", 0, count, 1)
