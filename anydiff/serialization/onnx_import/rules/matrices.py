"""Matrix products and determinants."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.serialization.onnx_import.rules.activations import as_float, widened
from anydiff.serialization.onnx_import.table import OnnxNode, rule


@rule("MatMul")
def matmul(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    return sd.as_variable(a @ b, a.dtype)


def _scaled(x: Variable, factor: float) -> Variable:
    if factor == 1:
        return x
    return x * int(factor) if dtypes.kind_of(x.dtype) == "int" and factor.is_integer() else as_float(x) * factor


@rule("Gemm")
def gemm(sd: Builder, node: OnnxNode, a: Variable, b: Variable, c: Variable | None) -> Variable:
    shapes.require_rank(a.shape, "A", 2 if node.opset < 29 else 1, or_more=node.opset >= 29)
    shapes.require_rank(b.shape, "B", 2)
    product = sd.matmul(widened(a), widened(b), bool(node["transA"] and a.ndim > 1), bool(node["transB"]))
    y = _scaled(product, node["alpha"])
    if c is not None and node["beta"] != 0:
        y = y + sd.broadcast_to(_scaled(c, node["beta"]), y.shape)
    return sd.as_variable(y, a.dtype)


@rule("Einsum")
def einsum(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    return sd.as_variable(sd.einsum(node["equation"], *operands), operands[0].dtype)


@rule("Det")
def determinant(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.as_variable(sd.linalg.det(as_float(x)), x.dtype)
