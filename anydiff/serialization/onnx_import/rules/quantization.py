"""Linear quantisation, and products of quantised operands. Gradients pass straight through the rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import Builder, DType, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.serialization.onnx_common import MICROSOFT, OWN_DOMAIN
from anydiff.serialization.onnx_import.rules.convolution import conv
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule, rule
from anydiff.support.errors import FormatError

_MAX_FLOAT32_TERMS = 2**24 // 255**2  # a sum of so many products of bytes is exact in float32


def _along(sd: Builder, values: Variable, x: Variable, axis: int) -> Variable:
    """One value, or one for each place on `axis`, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    shapes.require_rank(values.shape, "a scale or a zero point for an axis", 1)
    axis = shapes.as_axis(axis, x.ndim)
    return sd.broadcast_to(values, (x.shape[axis],)).reshape(shapes.with_size((1,) * x.ndim, axis, x.shape[axis]))


def _spread(sd: Builder, node: OnnxNode, values: Variable, x: Variable) -> Variable:
    """A scale or a zero point for the whole of `x`, an axis or blocks, shaped to broadcast against it."""
    axis, block = node.get("axis", 1), shapes.as_size(node.get("block_size", 0), "block_size")
    if not block or values.size == 1:
        return _along(sd, values, x, axis)
    axis = shapes.as_axis(axis, x.ndim)
    size = x.shape[axis]
    values = with_shape(sd, values, shapes.with_size(x.shape, axis, (size + block - 1) // block), "a blocked scale")
    return sd.take(values, core(sd).ops.iota((size,)) // block, axis)


def _saturated(sd: Builder, node: OnnxNode, ratio: Variable, zero_point: Variable | None, dtype: DType) -> Variable:
    """The gradient of `ratio` is that of the result, except where it saturates."""
    if dtype not in dtypes.INTEGERS or dtype.itemsize > 2:
        raise FormatError(f"it cannot quantise to {dtype}")
    ratio, limits = sd.as_variable(ratio, dtypes.widened(ratio.dtype)), np.iinfo(dtype)
    whole = sd.math.rint(sd.stop_gradient(ratio))
    whole = whole if zero_point is None else whole + zero_point
    codes = sd.where(whole > limits.min, sd.math.minimum(whole, limits.max), limits.min)  # NaN too
    passed = sd.where(codes == whole, ratio, 0)
    return node.rounded(codes + (passed - sd.stop_gradient(passed)), dtype)


def _centred(sd: Builder, node: OnnxNode, x: Variable, zero_point: Variable | None, dtype: DType) -> Variable:
    values = sd.as_variable(node.twin(x) if dtypes.is_float(dtype) else x, dtype)
    return values if zero_point is None else values - zero_point.astype(dtype)


@rule("QuantizeLinear")
@foreign_rule(MICROSOFT, "QuantizeLinear", axis=1)
def quantize(sd: Builder, node: OnnxNode, x: Variable, scale: Variable, zero_point: Variable | None = None) -> Variable:
    dtype = node.dtype("output_dtype", np.dtype("uint8") if zero_point is None else zero_point.dtype)
    precision = node.dtype("precision", scale.dtype)
    precision = precision if dtypes.is_float(precision) else dtypes.float64
    ratio = sd.as_variable(x, precision) / sd.as_variable(_spread(sd, node, scale, x), precision)
    return _saturated(sd, node, ratio, None if zero_point is None else _spread(sd, node, zero_point, x), dtype)


@rule("DequantizeLinear")
@foreign_rule(MICROSOFT, "DequantizeLinear", axis=1)
def dequantize(
    sd: Builder, node: OnnxNode, x: Variable, scale: Variable, zero_point: Variable | None = None
) -> Variable:
    dtype = node.dtype("output_dtype", scale.dtype)
    wide, zero_point = dtypes.widened(dtype), None if zero_point is None else _spread(sd, node, zero_point, x)
    steps = _centred(sd, node, x, zero_point, wide if x.dtype.itemsize <= 2 else dtypes.int64)
    return sd.as_variable(sd.as_variable(steps, wide) * _spread(sd, node, scale, x), dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(sd: Builder, node: OnnxNode, x: Variable) -> tuple[Variable, Variable, Variable]:
    with_zero, uint8 = sd.concat([sd.stop_gradient(x).flatten(), sd.zeros((1,), x.dtype)]), np.dtype("uint8")
    low, high = with_zero.min(), with_zero.max()
    scale = sd.where(high == low, 1, (high - low) / 255)
    zero_point = _saturated(sd, node, -low / scale, None, uint8)
    return _saturated(sd, node, x / scale, zero_point, uint8), scale, zero_point


def _exact_float(terms: Size, *operands: Variable) -> DType:
    """Products are far quicker in floats. This one holds every sum of so many `terms` exactly."""
    if any(x.dtype not in dtypes.INTEGERS or x.dtype.itemsize > 1 for x in operands):
        raise FormatError("its quantised operands must be int8 or uint8")
    return dtypes.float32 if isinstance(terms, int) and terms <= _MAX_FLOAT32_TERMS else dtypes.float64


def _as_int32(node: OnnxNode, sums: Variable) -> Variable:
    if sums.dtype == dtypes.float64:  # they may overflow, and then wrap around
        sums = sums - 2.0**32 * sums.graph.math.floor(sums.graph.stop_gradient(sums) / 2.0**32 + 0.5)
    return node.rounded(sums, np.dtype("int32"))


def _per_row(values: Variable) -> Variable:
    return values.reshape(()) if values.size == 1 else values.expand_dims(1) if values.ndim == 1 else values


def _per_column(values: Variable) -> Variable:
    return values.reshape(()) if values.size == 1 else values


@rule("MatMulInteger")
def matmul_integer(
    sd: Builder, node: OnnxNode, a: Variable, b: Variable, a_zero: Variable | None, b_zero: Variable | None
) -> Variable:
    dtype = _exact_float(a.shape[-1], a, b)
    left = _centred(sd, node, a, None if a_zero is None else _per_row(a_zero), dtype)
    return _as_int32(node, left @ _centred(sd, node, b, None if b_zero is None else _per_column(b_zero), dtype))


@rule("ConvInteger")
def conv_integer(
    sd: Builder, node: OnnxNode, x: Variable, weight: Variable, x_zero: Variable | None, weight_zero: Variable | None
) -> Variable:
    dtype = _exact_float(dims.product(weight.shape[1:]), x, weight)
    images = _centred(sd, node, x, None if x_zero is None else x_zero.reshape(()), dtype)
    filters = _centred(sd, node, weight, None if weight_zero is None else _along(sd, weight_zero, weight, 0), dtype)
    return _as_int32(node, conv(sd, node, images, filters, None))


def _requantized(
    sd: Builder,
    node: OnnxNode,
    sums: Variable,
    a_scale: Variable,
    b_scale: Variable,
    scale: Variable,
    zero_point: Variable,
) -> Variable:
    factor = sd.as_variable(a_scale, "float32") * b_scale / scale.reshape(())
    return _saturated(
        sd, node, sd.as_variable(node.twin(sums), "float32") * factor, zero_point.reshape(()), zero_point.dtype
    )


@rule("QLinearMatMul")
def quantized_matmul(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    a_scale, b_scale = _per_row(a_scale), _per_column(b_scale)
    # A vector operand leaves no axis in the product, so the other's scales must lose theirs.
    a_scale = a_scale.squeeze(-1) if b.ndim == 1 and a_scale.ndim else a_scale
    b_scale = b_scale.squeeze(-2) if a.ndim == 1 and b_scale.ndim > 1 else b_scale
    return _requantized(sd, node, matmul_integer(sd, node, a, b, a_zero, b_zero), a_scale, b_scale, scale, zero_point)


@rule("QLinearConv")
def quantized_conv(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, bias = operands
    sums = conv_integer(sd, node, x, weight, x_zero, weight_zero)
    if bias is not None:
        sums = _as_int32(node, node.twin(sums).astype("float64") + _along(sd, bias, sums, 1))
    return _requantized(sd, node, sums, x_scale.reshape(()), _along(sd, weight_scale, sums, 1), scale, zero_point)


# MatMulNBits


def _fields(sd: Builder, packed: Variable, rows: int, bits: int) -> Variable:
    """The numbers of so many `bits` in each row of bytes, lowest first."""
    shifts = np.arange(0, 8, bits, dtype="uint8")
    return (packed.reshape((rows, -1, 1)) >> shifts).flatten(1) & np.uint8(2**bits - 1)


_BITS: dict[str, Any] = {"K": None, "N": None, "bits": 4, "block_size": None, "accuracy_level": 0}


def _rows_from_bits(
    sd: Builder, node: OnnxNode, packed: Variable, scales: Variable, zeros: Variable | None, groups: Variable | None
) -> Variable:
    """The weight, as (N, K). Each block of a row has a scale and a zero point."""
    rows, columns, bits, block = node["N"], node["K"], node.choice("bits", 4, 2, 8), node["block_size"]
    if groups is not None:
        node.refuse("g_idx")
    blocks, wide = -(-columns // block), dtypes.widened(scales.dtype)
    codes = _fields(sd, packed, rows, bits).reshape((rows, blocks, block)).astype(wide)
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = _fields(sd, zeros, rows, bits)[:, :blocks]
    steps = codes - (2 ** (bits - 1) if zeros is None else zeros.reshape((rows, blocks, 1)).astype(wide))
    return sd.as_variable((steps * scales.reshape((rows, blocks, 1))).flatten(1)[:, :columns], scales.dtype)


@foreign_rule(OWN_DOMAIN, "DequantizeBits", **_BITS)
def dequantize_bits(
    sd: Builder,
    node: OnnxNode,
    packed: Variable,
    scales: Variable,
    zeros: Variable | None = None,
    groups: Variable | None = None,
) -> Variable:
    return _rows_from_bits(sd, node, packed, scales, zeros, groups).T


@foreign_rule(MICROSOFT, "MatMulNBits", **_BITS)
def bits_product(sd: Builder, node: OnnxNode, x: Variable, *operands: Any) -> Variable:
    """`accuracy_level` only allows a runtime to round `x`, which we do not."""
    padded: Any = (*operands, None, None, None)
    *weight, bias = padded[:5]
    return sd.nn.linear(x, _rows_from_bits(sd, node, *weight), bias)
