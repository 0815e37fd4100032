"""Elementwise arithmetic, comparisons and selection."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.writer import Wire, Writer


def same_as(**op_types: str) -> None:
    """Write each of our ops as the ONNX op that takes the same operands."""
    for ours, theirs in op_types.items():
        writes(ours)(lambda onnx, *operands, op_type=theirs: onnx.op(op_type, *operands))


same_as(add="Add", subtract="Sub", multiply="Mul", divide="Div", less="Less", greater="Greater", negative="Neg")


@lowers("isfinite")
def isfinite(sd: Builder, x: Variable) -> Variable:
    return x - x < 1


@writes("where")
def where(onnx: Writer, condition: Wire, a: Wire, b: Wire) -> Wire:
    known = onnx.value_of(condition)
    if known is not None and not known.shape:  # as `sd.training` is
        return onnx.expand(a if known else b, shapes.broadcast_shapes(a.shape, b.shape))
    if a.dtype == dtypes.bool_:  # runtimes have no boolean Where
        return onnx.op("Or", onnx.op("And", condition, a), onnx.op("And", onnx.op("Not", condition), b))
    return onnx.op("Where", condition, a, b)
