"""Linear quantisation, and products of quantised operands. Integers carry no gradient."""

from __future__ import annotations

import numpy as np

from anydiff.ir import Builder, DType, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.serialization.onnx_import.rules.convolution import conv
from anydiff.serialization.onnx_import.table import OnnxNode, rule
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


def _saturated(sd: Builder, ratio: Variable, zero_point: Variable | None, dtype: DType) -> Variable:
    if dtype not in dtypes.INTEGERS or dtype.itemsize > 2:
        raise FormatError(f"it cannot quantise to {dtype}")
    whole = sd.math.rint(sd.as_variable(ratio, dtypes.widened(ratio.dtype)))
    whole, limits = whole if zero_point is None else whole + zero_point, np.iinfo(dtype)
    return sd.where(whole > limits.min, sd.math.minimum(whole, limits.max), limits.min).astype(dtype)  # NaN too


def _centred(sd: Builder, x: Variable, zero_point: Variable | None, dtype: DType) -> Variable:
    return x.astype(dtype) if zero_point is None else x.astype(dtype) - zero_point.astype(dtype)


@rule("QuantizeLinear")
def quantize(sd: Builder, node: OnnxNode, x: Variable, scale: Variable, zero_point: Variable | None) -> Variable:
    dtype = node.dtype("output_dtype", np.dtype("uint8") if zero_point is None else zero_point.dtype)
    precision = node.dtype("precision", scale.dtype)
    precision = precision if dtypes.is_float(precision) else dtypes.float64
    ratio = sd.as_variable(x, precision) / sd.as_variable(_spread(sd, node, scale, x), precision)
    return _saturated(sd, ratio, None if zero_point is None else _spread(sd, node, zero_point, x), dtype)


@rule("DequantizeLinear")
def dequantize(sd: Builder, node: OnnxNode, x: Variable, scale: Variable, zero_point: Variable | None) -> Variable:
    dtype = node.dtype("output_dtype", scale.dtype)
    wide, zero_point = dtypes.widened(dtype), None if zero_point is None else _spread(sd, node, zero_point, x)
    steps = _centred(sd, x, zero_point, wide if x.dtype.itemsize <= 2 else dtypes.int64)
    return sd.as_variable(sd.as_variable(steps, wide) * _spread(sd, node, scale, x), dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(sd: Builder, node: OnnxNode, x: Variable) -> tuple[Variable, Variable, Variable]:
    with_zero, uint8 = sd.concat([x.flatten(), sd.zeros((1,), x.dtype)]), np.dtype("uint8")
    low, high = with_zero.min(), with_zero.max()
    scale = sd.where(high == low, 1, (high - low) / 255)
    zero_point = _saturated(sd, -low / scale, None, uint8)
    return _saturated(sd, x / scale, zero_point, uint8), scale, zero_point


def _exact_float(terms: Size, *operands: Variable) -> DType:
    """Products are far quicker in floats. This one holds every sum of so many `terms` exactly."""
    if any(x.dtype not in dtypes.INTEGERS or x.dtype.itemsize > 1 for x in operands):
        raise FormatError("its quantised operands must be int8 or uint8")
    return dtypes.float32 if isinstance(terms, int) and terms <= _MAX_FLOAT32_TERMS else dtypes.float64


def _as_int32(sums: Variable) -> Variable:
    return sums.astype("int64").astype("int32")  # a float that overflows would not wrap around


def _per_row(values: Variable) -> Variable:
    return values.reshape(()) if values.size == 1 else values.expand_dims(1) if values.ndim == 1 else values


def _per_column(values: Variable) -> Variable:
    return values.reshape(()) if values.size == 1 else values


@rule("MatMulInteger")
def matmul_integer(
    sd: Builder, node: OnnxNode, a: Variable, b: Variable, a_zero: Variable | None, b_zero: Variable | None
) -> Variable:
    dtype = _exact_float(a.shape[-1], a, b)
    left = _centred(sd, a, None if a_zero is None else _per_row(a_zero), dtype)
    return _as_int32(left @ _centred(sd, b, None if b_zero is None else _per_column(b_zero), dtype))


@rule("ConvInteger")
def conv_integer(
    sd: Builder, node: OnnxNode, x: Variable, weight: Variable, x_zero: Variable | None, weight_zero: Variable | None
) -> Variable:
    dtype = _exact_float(dims.product(weight.shape[1:]), x, weight)
    images = _centred(sd, x, None if x_zero is None else x_zero.reshape(()), dtype)
    filters = _centred(sd, weight, None if weight_zero is None else _along(sd, weight_zero, weight, 0), dtype)
    return _as_int32(conv(sd, node, images, filters, None))


def _requantized(
    sd: Builder, sums: Variable, a_scale: Variable, b_scale: Variable, scale: Variable, zero_point: Variable
) -> Variable:
    factor = sd.as_variable(a_scale, "float32") * b_scale / scale.reshape(())
    return _saturated(sd, sums.astype("float32") * factor, zero_point.reshape(()), zero_point.dtype)


@rule("QLinearMatMul")
def quantized_matmul(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    a_scale, b_scale = _per_row(a_scale), _per_column(b_scale)
    # A vector operand leaves no axis in the product, so the other's scales must lose theirs.
    a_scale = a_scale.squeeze(-1) if b.ndim == 1 and a_scale.ndim else a_scale
    b_scale = b_scale.squeeze(-2) if a.ndim == 1 and b_scale.ndim > 1 else b_scale
    return _requantized(sd, matmul_integer(sd, node, a, b, a_zero, b_zero), a_scale, b_scale, scale, zero_point)


@rule("QLinearConv")
def quantized_conv(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, bias = operands
    sums = conv_integer(sd, node, x, weight, x_zero, weight_zero)
    sums = sums if bias is None else sums + _along(sd, bias, sums, 1)
    return _requantized(sd, sums, x_scale.reshape(()), _along(sd, weight_scale, sums, 1), scale, zero_point)
