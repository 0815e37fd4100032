"""Activations that ONNX has. It holds their settings in float32, so float64 is written as the ops' bodies.

So are sigmoid, elu, selu, celu and gelu's approximation, whose kernels in onnxruntime lose every digit of a small
result: its `Sigmoid` of -18 is five times too large, and a little further on is 0.
"""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable, dtypes
from anydiff.ops.activations import SATURATED
from anydiff.serialization.onnx_export.rules.arithmetic import of_floats, same_as
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_SOFTPLUS_IS_LINEAR = 17  # from here on, in float32
_SOFTSIGN_IS_ONE = 2.0**30  # from here on, in float32


def _within_float32(onnx: Writer, x: Wire, *others: object, **attributes: object) -> bool:
    return x.dtype != dtypes.float64


same_as(of_floats, relu="Relu")


@lowers("sigmoid")
def sigmoid(sd: Builder, x: Variable) -> Variable:
    """Its `exp` never overflows, so whoever differentiates the nodes gets no NaN. `abs` would have no slope at 0."""
    small = sd.math.exp(sd.where(x < 0, x, -x))
    return sd.where(x < 0, small, 1) / (1 + small)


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


# ONNX's forms of those below give NaN for an infinity, so that is kept from them.


@writes("softsign", when=lambda onnx, x: x.dtype == dtypes.float32)
def softsign(onnx: Writer, x: Wire) -> Wire:
    return onnx.op("Softsign", onnx.op("Clip", x, -_SOFTSIGN_IS_ONE, _SOFTSIGN_IS_ONE))


@writes("hard_swish", since=14, when=_within_float32)
def hard_swish(onnx: Writer, x: Wire) -> Wire:
    return onnx.op("HardSwish", onnx.op("Max", x, -3))


@writes("mish", since=18, when=_within_float32)
def mish(onnx: Writer, x: Wire) -> Wire:
    return onnx.op("Mish", onnx.op("Max", x, -SATURATED))


@writes("gelu", since=20, when=lambda onnx, x, approximate: _within_float32(onnx, x) and approximate == "none")
def gelu(onnx: Writer, x: Wire, approximate: str) -> Wire:
    return onnx.op("Gelu", onnx.op("Max", x, -SATURATED))
