"""Reading and writing at indices. A runtime's Gather fails on an index out of range, and every check rests on that."""

from __future__ import annotations

import numpy as np

from anydiff.ir import Builder, Size, Variable, core, dims, dtypes, shapes
from anydiff.serialization.onnx_export.rules.structure import counting, filled, nan_where, require_opset, shaped
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_FIRST_OPSET = {"add": 16, "mul": 16, "min": 18, "max": 18}
_FOR_BOOL = {"add": "max", "mul": "min"}


@writes("check_index")
def check_index(onnx: Writer, indices: Wire, size: Size, wrap: bool = True, message: str = "") -> Wire:
    wraps, known = wrap and dtypes.kind_of(indices.dtype) == "int", onnx.value_of(indices)
    if known is not None and isinstance(size, int) and ((known >= (-size if wraps else 0)) & (known < size)).all():
        return onnx.constant(np.where(known < 0, known.astype("int64") + size, known.astype("int64")))
    places = onnx.cast(indices, "int64")
    if wraps:
        places = onnx.op("Where", onnx.op("Less", places, 0), onnx.op("Add", places, size), places)
    is_outside = onnx.op("Or", onnx.op("Less", places, 0), onnx.op("GreaterOrEqual", places, size))
    zeros = onnx.op("Gather", onnx.constant([0], "int64"), onnx.cast(is_outside, "int64"))
    return shaped(onnx.op("Add", places, zeros), indices.shape)


def _for_gather(onnx: Writer, indices: Wire, size: Size, wrap: bool = True) -> Wire:
    """int32 or int64 indices, in which a negative one that must not count from the end is out of range."""
    places = indices if indices.dtype == "int32" and wrap else onnx.cast(indices, "int64")
    if not wrap or indices.dtype == dtypes.uint64:
        return onnx.op("Where", onnx.op("Less", places, 0), size, places)
    # onnxruntime turns a Gather straight from a Range into a Slice, which clamps where it should fail.
    may_be_range = indices.ndim == 1 and indices.dtype == dtypes.int64 and onnx.value_of(indices) is None
    return onnx.op("Min", places, size) if may_be_range else places


@writes("take")
def take(onnx: Writer, x: Wire, indices: Wire, axis: int | None) -> Wire:
    x, axis = (onnx.reshape(x, [dims.product(x.shape)]), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim))
    return onnx.op("Gather", x, _for_gather(onnx, indices, x.shape[axis]), axis=axis)


@writes("embedding", when=lambda onnx, *_, padding_idx, max_norm, norm_type: padding_idx is max_norm is None)
def embedding(onnx: Writer, indices: Wire, weight: Wire, **settings: object) -> Wire:
    return onnx.op("Gather", weight, _for_gather(onnx, indices, weight.shape[0], wrap=False), axis=0)


def _needs_no_broadcast(onnx: Writer, x: Variable, indices: Variable, axis: int | None) -> bool:
    if axis is None:
        return False
    axis = shapes.as_axis(axis, x.ndim)
    return shapes.with_size(x.shape, axis, 1) == shapes.with_size(indices.shape, axis, 1)


@writes("take_along_axis", when=_needs_no_broadcast)
def take_along_axis(onnx: Writer, x: Wire, indices: Wire, axis: int) -> Wire:
    axis = shapes.as_axis(axis, x.ndim)
    return onnx.op("GatherElements", x, _for_gather(onnx, indices, x.shape[axis]), axis=axis)


def _has_one_index(onnx: Writer, x: Variable, indices: list[Variable], *updates: Variable, **mode: str) -> bool:
    return len(indices) == 1


def _with_one_index(sd: Builder, x: Variable, indices: list[Variable]) -> tuple[Variable, list[Variable]]:
    """`x` with its indexed axes merged, and the index into that."""
    flat = core(sd).ops.check_index(indices[0], x.shape[0])
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        flat = flat * size + core(sd).ops.check_index(index, size)
    return x.reshape((dims.product(x.shape[: len(indices)]), *x.shape[len(indices) :])), [flat]


@writes("gather_at", when=_has_one_index)
def gather_rows(onnx: Writer, x: Wire, indices: list[Wire]) -> Wire:
    return onnx.op("Gather", x, _for_gather(onnx, indices[0], x.shape[0]), axis=0)


@lowers("gather_at")
def gather_at(sd: Builder, x: Variable, indices: list[Variable]) -> Variable:
    return core(sd).ops.gather_at(*_with_one_index(sd, x, indices))


@writes("scatter_at", when=_has_one_index)
def scatter_rows(onnx: Writer, x: Wire, indices: list[Wire], updates: Wire, mode: str) -> Wire:
    """With ScatterElements, since onnxruntime's ScatterND loses updates where two threads meet a repeated index."""
    checked = check_index(onnx, indices[0], x.shape[0])
    count, trailing, known = dims.product(checked.shape), x.shape[1:], onnx.value_of(checked)
    rows = onnx.reshape(onnx.expand(updates, checked.shape + trailing), (count, *trailing))
    places = onnx.expand(onnx.reshape(checked, (count, *[1] * len(trailing))), rows.shape)
    if mode != "set":
        return _combined(onnx, x, places, rows, mode)
    are_distinct = count == 1 or (known is not None and len(np.unique(known)) == known.size)
    if not are_distinct:  # ONNX does not say which update wins, so all those to one place are made the last one
        flat = onnx.reshape(checked, [count])
        last = _reducing(onnx, filled(onnx, x.shape[:1], 0, "int64"), flat, counting(onnx, [count]), "max")
        rows = onnx.op("Gather", rows, onnx.op("Gather", last, flat))
    return onnx.op("ScatterElements", x, places, rows)


def _reducing(onnx: Writer, x: Wire, places: Wire, rows: Wire, mode: str) -> Wire:
    require_opset(onnx, _FIRST_OPSET[mode])
    return onnx.op("ScatterElements", x, places, rows, reduction=mode)


def _combined(onnx: Writer, x: Wire, places: Wire, rows: Wire, mode: str) -> Wire:
    dtype, mode = ("int32", _FOR_BOOL.get(mode, mode)) if x.dtype == bool else (dtypes.widened(x.dtype), mode)
    y = onnx.cast(_reducing(onnx, onnx.cast(x, dtype), places, onnx.cast(rows, dtype), mode), x.dtype)
    if mode in ("add", "mul") or not dtypes.is_float(x.dtype) or not onnx.training:
        return y
    return nan_where(onnx, _combined(onnx, onnx.op("IsNaN", x), places, onnx.op("IsNaN", rows), "max"), y)


@lowers("scatter_at")
def scatter_at(sd: Builder, x: Variable, indices: list[Variable], updates: Variable, mode: str) -> Variable:
    return core(sd).ops.scatter_at(*_with_one_index(sd, x, indices), updates, mode).reshape(x.shape)


@writes("true_positions")
def true_positions(onnx: Writer, mask: Wire) -> Wire:
    positions = onnx.op("NonZero", onnx.reshape(mask, mask.shape or (1,)))
    return positions if mask.shape else onnx.op("Slice", positions, [0], [0])
