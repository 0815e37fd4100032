"""Activations that ONNX has. It holds their settings in float32, so float64 is written as the ops' bodies.

onnxruntime's kernels for sigmoid, elu, selu and celu are right to about 1e-7, which is every digit of a small result:
its `Sigmoid` of -18 is five times too large. ONNX's forms of the gates give NaN for an infinity. So those are for
inference alone.
"""

from __future__ import annotations

import math

import numpy as np

from anydiff.ir import dtypes
from anydiff.ops.activations import GELU_CUBIC, GELU_LINEAR
from anydiff.serialization.onnx_export.rules.arithmetic import of_floats, same_as
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_SOFTPLUS_IS_LINEAR = 17  # from here on, in float32


def _within_float32(onnx: Writer, x: Wire, *others: object, **attributes: object) -> bool:
    return x.dtype != dtypes.float64


def _is_standard(onnx: Writer, x: Wire, *others: object, **attributes: object) -> bool:
    return not onnx.training and _within_float32(onnx, x)


same_as(of_floats, relu="Relu")
same_as(_is_standard, sigmoid="Sigmoid", selu="Selu", softsign="Softsign")
writes("hard_swish", since=14, when=_is_standard)(lambda onnx, x: onnx.op("HardSwish", x))
writes("mish", since=18, when=_is_standard)(lambda onnx, x: onnx.op("Mish", x))
writes("silu", when=_is_standard)(lambda onnx, x: onnx.op("Mul", x, onnx.op("Sigmoid", x)))
writes("elu", when=_is_standard)(lambda onnx, x, alpha: onnx.op("Elu", x, alpha=float(alpha)))
writes("celu", when=_is_standard)(lambda onnx, x, alpha: onnx.op("Celu", x, alpha=float(alpha)))


@writes("sigmoid")
def exact_sigmoid(onnx: Writer, x: Wire) -> Wire:
    """Its `Exp` never overflows, so whoever differentiates the nodes gets no NaN. `Abs` would have no slope at 0."""
    wide = onnx.cast(x, dtypes.widened(x.dtype))
    is_negative = onnx.op("Less", wide, 0)
    small = onnx.op("Exp", onnx.op("Where", is_negative, wide, onnx.op("Neg", wide)))
    return onnx.cast(onnx.op("Div", onnx.op("Where", is_negative, small, 1), onnx.op("Add", small, 1)), x.dtype)


@writes("gelu", when=_is_standard)
def gelu(onnx: Writer, x: Wire, approximate: str) -> Wire:
    """Before ONNX had the op, it is the nodes that runtimes recognise as it, in their order."""
    if onnx.opset >= 20:
        return onnx.op("Gelu", x, approximate=approximate)
    wide = onnx.cast(x, dtypes.widened(x.dtype))
    if approximate == "none":
        gate = onnx.op("Erf", onnx.op("Div", wide, math.sqrt(2)))
    else:
        inner = onnx.op("Add", wide, onnx.op("Mul", onnx.op("Pow", wide, np.float32(3)), GELU_CUBIC / GELU_LINEAR))
        gate = onnx.op("Tanh", onnx.op("Mul", inner, GELU_LINEAR / 2))
    return onnx.cast(onnx.op("Mul", onnx.op("Mul", wide, 0.5), onnx.op("Add", gate, 1)), x.dtype)


@writes("hard_tanh")
def hard_tanh(onnx: Writer, x: Wire, min_val: float, max_val: float) -> Wire:
    return onnx.op("Clip", x, min_val, max_val)


@writes("hard_sigmoid", when=_within_float32)
def hard_sigmoid(onnx: Writer, x: Wire) -> Wire:
    return onnx.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@writes("leaky_relu", when=_within_float32)
def leaky_relu(onnx: Writer, x: Wire, negative_slope: float) -> Wire:
    return onnx.op("LeakyRelu", x, alpha=float(negative_slope))


@writes("prelu", when=_within_float32)
def prelu(onnx: Writer, x: Wire, weight: Wire) -> Wire:
    return onnx.op(
        "PRelu", x, onnx.reshape(weight, (math.prod(weight.shape), *[1] * (x.ndim - 2)) if x.ndim > 1 else ())
    )


def _is_plain_softplus(onnx: Writer, x: Wire, beta: float, threshold: float) -> bool:
    return _within_float32(onnx, x) and beta == 1 and threshold >= _SOFTPLUS_IS_LINEAR


@writes("softplus", when=_is_plain_softplus)
def softplus(onnx: Writer, x: Wire, **settings: float) -> Wire:
    return onnx.op("Softplus", x)


@writes("log_sigmoid", when=_within_float32)
def log_sigmoid(onnx: Writer, x: Wire) -> Wire:
    return onnx.op("Neg", onnx.op("Softplus", onnx.op("Neg", x)))
