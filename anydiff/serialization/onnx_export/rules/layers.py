"""Normalisation, softmax, attention and dropout.

ONNX holds `epsilon` in float32, and onnxruntime lacks most of these ops in float64, so that dtype takes the bodies.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydiff.ir import Builder, Shape, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.normalization import FOLLOW, along
from anydiff.serialization.onnx_export.rules.structure import any_over, are_known, filled, reduced
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_SMALLEST_EPSILON = float(np.finfo("float32").tiny)
_FLOAT32_EPSILON = float(np.finfo("float32").eps)


def _is_plain(onnx: Writer, x: Variable, *others: object, epsilon: float = 1, **settings: object) -> bool:
    return x.dtype in (dtypes.float16, dtypes.float32) and 0 not in x.shape and epsilon >= _SMALLEST_EPSILON


def _or_filled(onnx: Writer, parameter: Wire | None, value: int, x: Wire, shape: Shape) -> Wire:
    if parameter is not None:
        return parameter
    if are_known(shape):
        return onnx.constant(np.full(tuple(map(int, shape)), value, x.dtype))
    return filled(onnx, shape, value, x.dtype)


def _channel_affine(onnx: Writer, x: Wire, gamma: Wire | None, beta: Wire | None) -> tuple[Wire, Wire]:
    return _or_filled(onnx, gamma, 1, x, x.shape[1:2]), _or_filled(onnx, beta, 0, x, x.shape[1:2])


def _uses_given_statistics(onnx: Writer, x: Variable, *others: object, **settings: Any) -> bool:
    is_training = onnx.training if settings["training"] == FOLLOW else settings["training"]
    return not is_training and settings["axis"] == (1,) and _is_plain(onnx, x, **settings)


@writes("batch_norm", when=_uses_given_statistics)
def batch_norm(
    onnx: Writer, x: Wire, mean: Wire, variance: Wire, gamma: Wire | None, beta: Wire | None, **settings: Any
) -> Wire:
    affine = _channel_affine(onnx, x, gamma, beta)
    return onnx.op("BatchNormalization", x, *affine, mean, variance, epsilon=float(settings["epsilon"]))


def _is_over_last_axes(onnx: Writer, x: Variable, *affine: object, epsilon: float, axis: tuple[int, ...]) -> bool:
    are_last = bool(axis) and axis == tuple(range(axis[0], x.ndim))
    return are_last and are_known(x.shape[axis[0] :]) and _is_plain(onnx, x, epsilon=epsilon)


@writes("layer_norm", since=17, when=_is_over_last_axes)
def layer_norm(
    onnx: Writer, x: Wire, gamma: Wire | None, beta: Wire | None, epsilon: float, axis: tuple[int, ...]
) -> Wire:
    scale = _or_filled(onnx, gamma, 1, x, x.shape[axis[0] :])
    return onnx.op("LayerNormalization", x, scale, *filter(None, [beta]), axis=-len(axis), epsilon=float(epsilon))


def _uses_own_statistics(onnx: Writer, x: Variable, *others: object, **settings: Any) -> bool:
    return others[-1] is None and _is_plain(onnx, x, **settings)


@writes("instance_norm", when=_uses_own_statistics)
def instance_norm(
    onnx: Writer, x: Wire, gamma: Wire | None, beta: Wire | None, *absent: None, epsilon: float, momentum: float
) -> Wire:
    # onnxruntime scales before it subtracts the mean, which loses digits unless that mean is near 0.
    y = onnx.op("Sub", x, reduced(onnx, "ReduceMean", x, range(2, x.ndim), keepdims=True))
    return onnx.op("InstanceNormalization", y, *_channel_affine(onnx, x, gamma, beta), epsilon=float(epsilon))


def _is_plain_inference(onnx: Writer, x: Variable, *others: object, **settings: Any) -> bool:
    return not onnx.training and _is_plain(onnx, x, epsilon=settings.get("epsilon") or 0)


@lowers("group_norm", when=_is_plain_inference)
def group_norm(
    sd: Builder, x: Variable, gamma: Variable | None, beta: Variable | None, num_groups: int, epsilon: float
) -> Variable:
    grouped = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups * dims.product(x.shape[2:])))
    y = sd.nn.instance_norm(grouped, epsilon=epsilon).reshape(x.shape)
    y = y if gamma is None else y * along(sd, gamma, x, (1,), "gamma")
    return y if beta is None else y + along(sd, beta, x, (1,), "beta")


def _is_over_last_axis(onnx: Writer, x: Variable, gamma: Variable | None, epsilon: Any, axis: tuple[int, ...]) -> bool:
    fits = axis == (x.ndim - 1,) and are_known(x.shape[-1:]) and (gamma is None or gamma.shape == x.shape[-1:])
    return fits and x.dtype == dtypes.float32 and _is_plain_inference(onnx, x, epsilon=epsilon or _FLOAT32_EPSILON)


@writes("rms_norm", when=_is_over_last_axis)
def rms_norm(onnx: Writer, x: Wire, gamma: Wire | None, epsilon: float | None, axis: tuple[int, ...]) -> Wire:
    """In the nodes that onnxruntime fuses."""
    square = reduced(onnx, "ReduceMean", onnx.op("Pow", x, np.float32(2)), [-1], keepdims=True)
    y = onnx.op("Div", x, onnx.op("Sqrt", onnx.op("Add", square, _FLOAT32_EPSILON if epsilon is None else epsilon)))
    return y if gamma is None else onnx.op("Mul", gamma, y)


@writes("softmax", when=_is_plain)
def softmax(onnx: Writer, x: Wire, axis: int) -> Wire:
    return onnx.op("Softmax", x, axis=shapes.as_axis(axis, x.ndim))


@writes("log_softmax", when=_is_plain)
def log_softmax(onnx: Writer, x: Wire, axis: int) -> Wire:
    return onnx.op("LogSoftmax", x, axis=shapes.as_axis(axis, x.ndim))


@writes("attention_weights", when=_is_plain)
def attention_weights(onnx: Writer, scores: Wire) -> Wire:
    is_visible = onnx.op("Not", onnx.op("Equal", scores, -np.inf))
    return onnx.op("Where", any_over(onnx, is_visible, [scores.ndim - 1], keepdims=True), softmax(onnx, scores, -1), 0)


def _is_plain_attention(onnx: Writer, q: Variable, k: Variable, v: Variable, mask: Any, **settings: Any) -> bool:
    return not onnx.training and all(_is_plain(onnx, x) for x in (q, k, v)) and isinstance(q.shape[-1], int)


@lowers("dot_product_attention", when=_is_plain_attention)
def attention(
    sd: Builder,
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None,
    is_causal: bool,
    scale: Any,
    dropout_p: float,
) -> Variable:
    """Masks are added to the scores. Which queries see nothing is found from the masks, which are much the smaller."""
    scores = sd.matmul(q, k, trans_b=True) * (1 / math.sqrt(int(q.shape[-1])) if scale is None else scale)
    bias, zero = None, sd.zeros((), scores.dtype)
    if mask is not None:
        mask = mask.reshape((1,) * max(2 - mask.ndim, 0) + mask.shape)
        is_added = dtypes.is_float(mask.dtype)
        bias = mask.astype(scores.dtype) if is_added else sd.where(mask.astype("bool"), zero, -math.inf)
    if is_causal:
        visible = positions_along(sd, k.shape[-2], 1, 2) <= positions_along(sd, q.shape[-2], 0, 2)
        bias = sd.where(visible, zero if bias is None else bias, -math.inf)
    if bias is not None:
        scores = with_shape(sd, scores + bias, scores.shape, "the masked scores")
    weights = sd.nn.softmax(scores)
    y = (sd.nn.dropout(weights, dropout_p) if dropout_p else weights) @ v
    if mask is None or bias is None:
        return y
    return sd.where(core(sd).ops.reduce_max(bias, -1, keepdims=True) == -math.inf, 0, y)


def _is_switched_off(onnx: Writer, x: Variable, p: float, training: bool | None) -> bool:
    return training is None and not onnx.training and 0 < float(np.float32(p)) < 1 and _is_plain(onnx, x)


@writes("dropout", when=_is_switched_off)
def dropout(onnx: Writer, x: Wire, p: float, training: None) -> Wire:
    """It does nothing, but shows other tools where the model drops in training."""
    return onnx.op("Dropout", x, np.float32(p))
