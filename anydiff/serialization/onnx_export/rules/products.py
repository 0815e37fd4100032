"""Matrix products and determinants."""

from __future__ import annotations

from anydiff.ir import dtypes
from anydiff.serialization.onnx_export.rules.structure import matrix_product, reduced, transposed
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer


def _swapped(onnx: Writer, x: Wire) -> Wire:
    return transposed(onnx, x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@writes("matmul")
def matmul(onnx: Writer, a: Wire, b: Wire, trans_a: bool, trans_b: bool) -> Wire:
    if (trans_a or trans_b) and a.ndim == b.ndim == 2 and dtypes.is_float(a.dtype):
        return onnx.op("Gemm", a, b, transA=1 if trans_a else None, transB=1 if trans_b else None)
    # Vectors are made matrices, since onnxruntime gives wrong numbers once it has fused a Transpose with them.
    left = onnx.op("Unsqueeze", a, [0]) if a.ndim == 1 else _swapped(onnx, a) if trans_a else a
    right = onnx.op("Unsqueeze", b, [1]) if b.ndim == 1 else _swapped(onnx, b) if trans_b else b
    y, added = matrix_product(onnx, left, right), [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return onnx.op("Squeeze", y, added) if added else y


@writes("linear", when=lambda onnx, x, weight, bias: x.ndim == 2 and bias is not None)
def linear(onnx: Writer, x: Wire, weight: Wire, bias: Wire) -> Wire:
    return onnx.op("Gemm", x, weight, bias, transB=1)


@writes("det")
def det(onnx: Writer, a: Wire) -> Wire:
    if not onnx.training:
        return onnx.op("Det", a)
    nan_unless_finite = reduced(onnx, "ReduceSum", onnx.op("Sub", a, a), [a.ndim - 2, a.ndim - 1], keepdims=False)
    return onnx.op("Add", onnx.op("Det", a), nan_unless_finite)
