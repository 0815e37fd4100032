"""Fused quantised ops, as the nodes that they were fused from: dequantise, compute in floats, and quantise."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import NodeProto, TensorProto

from anydiff.serialization.onnx_common import MICROSOFT, qualified_name
from anydiff.serialization.onnx_import.draft import Draft, attributes_of, input_at, replace_nodes
from anydiff.serialization.onnx_import.reading import describe
from anydiff.support.errors import UnsupportedOpError


class Steps:
    """The nodes that take the place of one. The last of them makes its outputs."""

    def __init__(self, draft: Draft, node: NodeProto) -> None:
        self.draft, self.node, self.attributes = draft, node, dict(attributes_of(node))
        self.nodes: list[NodeProto] = []

    def __getitem__(self, place: int) -> str:
        return input_at(self.node, place)

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(self.draft.node(op_type, inputs, f"{self.node.output[0]}/{op_type}", **attributes))
        self.nodes[-1].name = self.node.name
        return self.nodes[-1].output[0]

    def dequantized(self, x: str, scale: str, zero_point: str = "", axis: int = 1) -> str:
        # onnxruntime's own has an axis at every opset.
        return self.add("DequantizeLinear", x, scale, zero_point, axis=axis, domain=MICROSOFT)

    def operand(self, first: int, axis: int = 1) -> str:
        """The inputs from `first` on are a tensor, its scale and its zero point."""
        return self.dequantized(self[first], self[first + 1], self[first + 2], axis)

    def quantized(self, y: str, first: int) -> None:
        """The inputs from `first` on are the result's scale and zero point."""
        if not self[first + 1]:
            raise UnsupportedOpError(f"{describe(self.node)}: a result with no zero point is not supported")
        self.add("QuantizeLinear", y, self[first], self[first + 1], domain=MICROSOFT)

    def bias(self, place: int, left_scale: int, right_scale: int) -> str:
        """An int32 bias, whose scale is that of the product."""
        if not self[place]:
            return ""
        return self.dequantized(self[place], self.add("Mul", self[left_scale], self[right_scale]), axis=-1)


Expansion = Callable[[Steps], None]


def _on_floats(op_type: str, operands: int) -> Expansion:
    def expand(steps: Steps) -> None:
        inputs = [steps.operand(3 * place) for place in range(operands)]
        if steps.attributes.pop("channels_last", 0):
            raise UnsupportedOpError(f"{describe(steps.node)}: channels_last is not supported")
        if (steps.attributes.pop("opset", steps.draft.opset) < 13) != (steps.draft.opset < 13):
            raise UnsupportedOpError(f"{describe(steps.node)}: an opset other than the model's is not supported")
        defaults = {"axis": -1} if op_type == "Softmax" else {}
        steps.quantized(steps.add(op_type, *inputs, **defaults | steps.attributes), 3 * operands)

    return expand


def _concat(steps: Steps) -> None:
    inputs = [steps.operand(first) for first in range(2, len(steps.node.input), 3)]
    steps.quantized(steps.add("Concat", *inputs, **steps.attributes), 0)


def _where(steps: Steps) -> None:
    steps.quantized(steps.add("Where", steps[0], steps.operand(1), steps.operand(4)), 7)


def _gemm(steps: Steps) -> None:
    a, b = steps.operand(0), steps.operand(3, 0 if steps.attributes.get("transB") else 1)
    bias = [steps.bias(6, 1, 4)] if steps[6] else []
    y = steps.add("Gemm", a, b, *bias, beta=steps.attributes.get("alpha", 1.0), **steps.attributes)
    if steps[7]:
        steps.quantized(y, 7)


def _scaled_product(steps: Steps, a: Sequence[str], b: Sequence[str], bias: str) -> None:
    """`a` and `b` are each a tensor, its scale and its zero point."""
    sums = steps.add("Cast", steps.add("MatMulInteger", a[0], b[0], a[2], b[2]), to=TensorProto.FLOAT)
    y = steps.add("Mul", sums, steps.add("Mul", a[1], b[1]))
    if bias:
        steps.add("Add", y, bias)


def _dynamic_product(steps: Steps) -> None:
    codes = steps.add("DynamicQuantizeLinear", steps[0])
    steps.nodes[-1].output.extend(steps.draft.fresh(f"{codes}_{what}") for what in ("scale", "zero_point"))
    _scaled_product(steps, steps.nodes[-1].output, (steps[1], steps[2], steps[3]), steps[4])


def _integer_product(steps: Steps) -> None:
    _scaled_product(steps, (steps[0], steps[2], steps[4]), (steps[1], steps[3], steps[5]), steps[6])


def _attention(steps: Steps) -> None:
    x, weights = steps.dequantized(steps[0], steps[3], steps[6]), steps.dequantized(steps[1], steps[4], steps[7])
    steps.add("Attention", x, weights, steps[2], steps[5], steps[8], domain=MICROSOFT, **steps.attributes)


def _conv(steps: Steps) -> None:
    steps.quantized(
        steps.add("Conv", steps.operand(0), steps.operand(3, 0), steps.bias(8, 1, 4), **steps.attributes), 6
    )


def _matmul(steps: Steps) -> None:
    steps.quantized(steps.add("MatMul", steps.operand(0, -2), steps.operand(3, -1)), 6)


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
EXPANSIONS: dict[str, Expansion] = {
    f"{MICROSOFT}.{name}": expansion
    for name, expansion in {
        **{f"QLinear{op_type}": _on_floats(op_type, 1) for op_type in _UNARY},
        **{f"QLinear{op_type}": _on_floats(op_type, 2) for op_type in ("Add", "Mul")},
        "QLinearConcat": _concat,
        "QLinearWhere": _where,
        "QGemm": _gemm,
        "QAttention": _attention,
        "DynamicQuantizeMatMul": _dynamic_product,
        "MatMulIntegerToFloat": _integer_product,
    }.items()
}
# These have exact rules of their own, so they are expanded only to reach their weights.
PRODUCTS: dict[str, Expansion] = {"QLinearConv": _conv, "QLinearMatMul": _matmul}


def expand(draft: Draft, expansions: Mapping[str, Expansion]) -> None:
    def replacement(node: NodeProto) -> list[NodeProto] | None:
        if qualified_name(node) not in expansions:
            return None
        steps = Steps(draft, node)
        expansions[qualified_name(node)](steps)
        if not steps.nodes:
            return None
        steps.nodes[-1].output[:] = node.output
        return steps.nodes

    for graph in draft.graphs():
        replace_nodes(graph, replacement)
