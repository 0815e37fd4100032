"""Elementwise arithmetic, comparisons and casts."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dtypes
from anydiff.serialization.onnx_import.table import Call, rule

_SAME_AS_OURS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Equal": "equal",
}


@rule(*_SAME_AS_OURS)
def same_as_ours(sd: Builder, node: Call, *operands: Variable) -> Variable:
    result: Variable = sd.apply(_SAME_AS_OURS[node.op_type], *operands)
    return result


@rule("Div")
def divide(sd: Builder, node: Call, a: Variable, b: Variable) -> Variable:
    if dtypes.is_float(a.dtype):
        return a / b
    floored = a // b
    if dtypes.kind_of(a.dtype) == "uint" or (node.is_nonnegative(a) and node.is_nonnegative(b)):
        return floored
    return sd.where((floored < 0) & (floored * b != a), floored + 1, floored)  # ONNX rounds toward zero


@rule("Cast")
def cast(sd: Builder, node: Call, x: Variable) -> Variable:
    return sd.as_variable(x, node.dtype("to"))


@rule("CastLike")
def cast_like(sd: Builder, node: Call, x: Variable, like: Variable) -> Variable:
    return sd.as_variable(x, like.dtype)


@rule("Where")
def where(sd: Builder, node: Call, condition: Variable, a: Variable, b: Variable) -> Variable:
    return sd.where(condition, a, b)
