"""Comparisons, logic and selection."""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.serialization.onnx_export.rules.arithmetic import number, of_floats, same_as
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

same_as(equal="Equal", less="Less", less_equal="LessOrEqual", greater="Greater", greater_equal="GreaterOrEqual")
same_as(logical_and="And", logical_or="Or", logical_xor="Xor", logical_not="Not")
same_as(of_floats, isnan="IsNaN", isinf="IsInf")


@lowers("not_equal")
def not_equal(sd: Builder, a: Variable, b: Variable) -> Variable:
    return ~(a == b)


@writes("isnan", "isinf")
def never(onnx: Writer, x: Wire) -> Wire:
    return onnx.expand(onnx.constant(False), x.shape)


@lowers("isfinite")
def isfinite(sd: Builder, x: Variable) -> Variable:
    return abs(x) < math.inf if dtypes.is_float(x.dtype) else ~sd.math.isinf(x)


@writes("where")
def where(onnx: Writer, condition: Wire, a: Wire, b: Wire) -> Wire:
    known = number(onnx, condition)
    if known is not None:  # as `sd.training` is
        return onnx.expand(a if known else b, shapes.broadcast_shapes(a.shape, b.shape))
    if a.dtype == dtypes.bool_:  # runtimes have no boolean Where
        return onnx.op("Or", onnx.op("And", condition, a), onnx.op("And", onnx.op("Not", condition), b))
    return onnx.op("Where", condition, a, b)
