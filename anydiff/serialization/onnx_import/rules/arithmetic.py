"""Elementwise arithmetic, comparisons and casts."""

from __future__ import annotations

import functools
import math

from onnx import TensorProto

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.serialization.onnx_common import dtype_of
from anydiff.serialization.onnx_import.rules.activations import as_float, widened
from anydiff.serialization.onnx_import.table import OnnxNode, rule

_LOWER_CASE = (
    *("Abs", "Sign", "Ceil", "Floor", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log1p", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Add", "Equal", "Less", "Greater"),
)
_SAME_AS_OURS = {
    **{op_type: op_type.lower() for op_type in _LOWER_CASE},
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "Round": "rint",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
}


def _aligned(node: OnnxNode, *operands: Variable) -> tuple[Variable, ...]:
    """Before opset 7, `axis` said where the second operand's axes begin among the first's."""
    if node.opset >= 7 or not node["broadcast"] or "axis" not in node or operands[1].size == 1:
        return operands
    a, b = operands
    after = a.ndim - shapes.as_axis(node["axis"], a.ndim) - b.ndim
    shapes.require_range(after, "the number of axes after the second operand's", 0)
    return a, b.reshape((*b.shape, *[1] * after))


@rule(*_SAME_AS_OURS)
def same_as_ours(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    result: Variable = getattr(sd.math, _SAME_AS_OURS[node.op_type])(*_aligned(node, *operands))
    return result


@rule("Erf")
def erf(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.as_variable(sd.math.erf(as_float(x)), x.dtype)


@rule("IsInf")
def is_infinite(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    if node["detect_negative"] and node["detect_positive"]:
        return sd.math.isinf(x)
    if node["detect_negative"] or node["detect_positive"]:
        return sd.math.equal(x, math.inf if node["detect_positive"] else -math.inf)
    return sd.zeros_like(x, "bool")


def _cannot_be_negative(node: OnnxNode, x: Variable) -> bool:
    return dtypes.kind_of(x.dtype) == "uint" or node.is_nonnegative(x)


def truncated_quotient(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    """ONNX rounds an integer division toward zero, and we round it down."""
    if not _cannot_be_negative(node, b):
        return a // b + sd.as_variable((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)
    if _cannot_be_negative(node, a):
        return a // b
    # With no comparison in it, this stays a dim if `a` is one.
    return sd.math.maximum(a, 0) // b + (sd.math.minimum(a, 0) + (b - 1)) // b


@rule("Div")
def divide(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    a, b = _aligned(node, a, b)
    return a / b if dtypes.is_float(a.dtype) else truncated_quotient(sd, node, a, b)


@rule("Mod")
def modulo(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    if not node.choice("fmod", 0, 1):
        return a % b
    if not dtypes.is_float(a.dtype):
        return a - truncated_quotient(sd, node, a, b) * b
    sign = sd.as_variable(sd.where(a < 0, -1, 1), a.dtype)
    return sign * ((sign * a) % abs(b))


@rule("Pow")
def power(sd: Builder, node: OnnxNode, x: Variable, exponent: Variable) -> Variable:
    x, exponent = _aligned(node, x, exponent)
    known = node.peek(exponent) if exponent.size == 1 and exponent.ndim <= x.ndim else None
    if known is not None and abs(number := float(known.item())) <= 64 and x.dtype.type(abs(number)) == abs(number):
        return x ** (number if dtypes.is_float(x.dtype) else int(number))  # small powers compile to products
    if x.dtype == exponent.dtype:
        return x**exponent
    wide = dtypes.float64 if dtypes.is_float(x.dtype) or dtypes.is_float(exponent.dtype) else dtypes.int64
    return sd.as_variable(sd.as_variable(x, wide) ** sd.as_variable(exponent, wide), x.dtype)


@rule("Min", "Max")
def extreme(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    return functools.reduce(sd.math.minimum if node.op_type == "Min" else sd.math.maximum, operands)


@rule("Sum", "Mean")
def total(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    result = functools.reduce(sd.math.add, map(widened, operands))
    return sd.as_variable(result / len(operands) if node.op_type == "Mean" else result, operands[0].dtype)


@rule("Clip")
def clip(sd: Builder, node: OnnxNode, x: Variable, low: Variable | None, high: Variable | None) -> Variable:
    def bound(name: str, operand: Variable | None) -> Variable | None:
        if name in node:
            return sd.as_variable(sd.as_variable(node[name], "float32"), x.dtype)
        return None if operand is None else as_scalar(operand)

    low, high = bound("min", low), bound("max", high)
    if dtypes.is_float(x.dtype):
        return sd.math.clip(x, low, high)
    x = x if low is None else sd.math.maximum(x, low)  # these, unlike `clip`, keep a dim a dim
    return x if high is None else sd.math.minimum(x, high)


def as_scalar(operand: Variable) -> Variable:
    """Files often hold a vector of one element where ONNX asks for a scalar."""
    return operand.reshape(()) if operand.ndim else operand


@rule("Cast")
def cast(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    dtype = dtype_of(TensorProto.DataType.Value(node["to"].upper())) if node.opset < 6 else node.dtype("to")
    return sd.as_variable(node.twin(x) if dtypes.is_float(dtype) else x, dtype)


@rule("CastLike")
def cast_like(sd: Builder, node: OnnxNode, x: Variable, like: Variable) -> Variable:
    return sd.as_variable(x, like.dtype)


@rule("Where")
def where(sd: Builder, node: OnnxNode, condition: Variable, a: Variable, b: Variable) -> Variable:
    return sd.where(condition, a, b)
