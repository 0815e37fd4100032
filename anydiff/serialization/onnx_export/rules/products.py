"""Matrix products and determinants."""

from __future__ import annotations

from anydiff.ir import dtypes
from anydiff.serialization.onnx_export.rules._structure import reduced, transposed
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.writer import Wire, Writer


def _swapped(onnx: Writer, x: Wire) -> Wire:
    return x if x.ndim < 2 else transposed(onnx, x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@writes("matmul")
def matmul(onnx: Writer, a: Wire, b: Wire, trans_a: bool, trans_b: bool) -> Wire:
    if (trans_a or trans_b) and a.ndim == b.ndim == 2 and dtypes.is_float(a.dtype):
        return onnx.op("Gemm", a, b, transA=1 if trans_a else None, transB=1 if trans_b else None)
    return onnx.op("MatMul", _swapped(onnx, a) if trans_a else a, _swapped(onnx, b) if trans_b else b)


@writes("linear", when=lambda onnx, x, weight, bias: x.ndim == 2 and bias is not None)
def linear(onnx: Writer, x: Wire, weight: Wire, bias: Wire) -> Wire:
    return onnx.op("Gemm", x, weight, bias, transB=1)


@writes("det")
def det(onnx: Writer, a: Wire) -> Wire:
    nan_unless_finite = reduced(onnx, "ReduceSum", onnx.op("Sub", a, a), [a.ndim - 2, a.ndim - 1], keepdims=False)
    return onnx.op("Add", onnx.op("Det", a), nan_unless_finite)
