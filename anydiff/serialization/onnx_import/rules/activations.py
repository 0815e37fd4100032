"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.ir.variable import producer
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.serialization.onnx_import.rules.shapes import as_matrix
from anydiff.serialization.onnx_import.table import OnnxNode, rule

# From here on, softplus(x) is x in float64.
SOFTPLUS_IS_LINEAR = 40.0

# Our op, and the attributes that it takes in order.
_SAME_AS_OURS = {
    "Relu": ("relu",),
    "Sigmoid": ("sigmoid",),
    "HardSwish": ("hard_swish",),
    "Softsign": ("softsign",),
    "Mish": ("mish",),
    "Elu": ("elu", "alpha"),
    "Celu": ("celu", "alpha"),
    "LeakyRelu": ("leaky_relu", "alpha"),
    "Gelu": ("gelu", "approximate"),
}


def widened(x: Variable) -> Variable:
    """A formula of several ops runs in float32 when given a narrower float, and is rounded once at the end."""
    return x.graph.as_variable(x, dtypes.widened(x.dtype))


def as_float(x: Variable) -> Variable:
    """`x` in a dtype that is safe for intermediate results."""
    return widened(x) if dtypes.is_float(x.dtype) else x.astype("float64")


@rule(*_SAME_AS_OURS)
def same_as_ours(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    name, *attributes = _SAME_AS_OURS[node.op_type]
    result: Variable = getattr(sd.nn, name)(x, *(node[attribute] for attribute in attributes))
    return result


@rule("Softplus")
def softplus(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.nn.softplus(x, threshold=SOFTPLUS_IS_LINEAR)


@rule("Selu")
def selu(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.as_variable(sd.nn.elu(widened(x), node["alpha"]) * node["gamma"], x.dtype)


@rule("PRelu")
def prelu(sd: Builder, node: OnnxNode, x: Variable, slope: Variable) -> Variable:
    if node.opset < 7 and slope.ndim == 1:  # one for each channel
        return sd.nn.prelu(x, slope)
    return sd.where(x > 0, x, x * sd.broadcast_to(slope, x.shape))


def hard_sigmoid_of(x: Variable, alpha: float, beta: float) -> Variable:
    return x.graph.as_variable(x.graph.nn.hard_tanh(widened(x) * alpha + beta, 0, 1), x.dtype)


@rule("HardSigmoid")
def hard_sigmoid(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return hard_sigmoid_of(x, node["alpha"], node["beta"])


@rule("ThresholdedRelu")
def thresholded_relu(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.where(widened(x) > node["alpha"], x, 0)


@rule("Shrink")
def shrink(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    real = as_float(x)
    bias, limit = node["bias"], node["lambd"]
    return sd.as_variable(sd.where(real < -limit, real + bias, sd.where(real > limit, real - bias, 0)), x.dtype)


def _swish(sd: Builder, x: Variable, alpha: float) -> Variable:
    return sd.nn.silu(x) if alpha == 1 else x * sd.nn.sigmoid(x * alpha)


@rule("Swish")
def swish(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.as_variable(_swish(sd, widened(x), node["alpha"]), x.dtype)


@rule("SwiGLU", "GeGLU")
def gated_unit(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    x = widened(a)
    gate = _swish(sd, x, node["alpha"]) if node.op_type == "SwiGLU" else sd.nn.gelu(x, node["approximate"])
    return sd.as_variable(gate * widened(with_shape(sd, b, a.shape, "B")), a.dtype)


def _hardmax(x: Variable, axis: int) -> Variable:
    sd, axis = x.graph, shapes.as_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        return x
    return (positions_along(sd, x.shape[axis], axis, x.ndim) == sd.argmax(x, axis, keepdims=True)).astype(x.dtype)


def precise_log_softmax(x: Variable, axis: int) -> Variable:
    """ONNX asks for full precision near 0. There a log-probability comes from the other classes' probabilities."""
    sd = x.graph
    logs = sd.nn.log_softmax(widened(x), axis)
    is_likely = logs > -0.5
    others = sd.where(is_likely, 0, sd.math.exp(logs)).sum(axis, keepdims=True)
    return sd.as_variable(sd.where(is_likely, sd.math.log1p(-sd.where(others < 0.5, others, 0)), logs), x.dtype)


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    along: Callable[[Variable, int], Variable] = {"LogSoftmax": precise_log_softmax, "Hardmax": _hardmax}.get(
        node.op_type, sd.nn.softmax
    )
    if node.opset >= 13 or node["axis"] in (-1, x.ndim - 1):
        return along(x, node["axis"])
    return along(as_matrix(x, node["axis"]), 1).reshape(x.shape)  # older opsets take all the axes from there on


def _operands(variable: Variable, op_name: str) -> list[Variable]:
    """The inputs of the op that made `variable`, if it has that name."""
    while (node := producer(variable)) is not None and node.op.name == "identity":
        variable = node.inputs[0]
    return list(node.inputs) if node is not None and node.op.name == op_name else []


@rule("Log")
def log(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    """A log-softmax that was written out has `log(sum(exp(v - max(v))))`, which rounds small probabilities away."""
    for powers in _operands(x, "sum"):
        for shifted in _operands(powers, "exp"):
            pair = _operands(shifted, "subtract")
            if (
                pair
                and any(v is pair[0] for v in _operands(pair[1], "max"))
                and x.shape == pair[1].shape != shifted.shape
            ):
                axes: tuple[int, ...] = maker.attributes.get("axis", ()) if (maker := producer(x)) else ()
                if len(axes) == 1 and x.ndim == shifted.ndim:
                    # One of the terms is 1 by value, but it still has a derivative.
                    is_first = _hardmax(shifted, axes[0]) > 0
                    rest = sd.where(is_first, sd.math.expm1(widened(shifted)), sd.math.exp(widened(shifted)))
                    return sd.as_variable(sd.math.log1p(rest.sum(axes, keepdims=True)), x.dtype)
    return sd.math.log(x)
