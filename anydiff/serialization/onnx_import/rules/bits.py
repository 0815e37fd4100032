"""Ops on the bits of a number."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from anydiff.ir import Builder, DType, Variable, dtypes
from anydiff.ops.gathering import zeros_if_all
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def bitwise(sd: Builder, node: OnnxNode, *operands: Variable) -> Variable:
    result: Variable = getattr(sd.bitwise, node.op_type.lower().replace("bitwise", "bitwise_"))(*operands)
    return result


@rule("BitShift")
def shift(sd: Builder, node: OnnxNode, x: Variable, places: Variable) -> Variable:
    return x << places if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else x >> places


class _FloatFormat:
    """Between a float and its bits, in int64, by arithmetic that never rounds."""

    def __init__(self, sd: Builder, dtype: DType) -> None:
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        self._sd, self._dtype, self._width = sd, dtype, int(info.nmant)
        self._top = 2 ** int(info.nexp) - 1  # the exponent field of infinity and NaN
        self._sign = -(2 ** (8 * dtype.itemsize - 1))
        # For each exponent field, the value of the leading bit. Subnormals share that of the next field.
        fields = np.clip(np.arange(self._top + 1), 1, self._top - 1)
        self._powers = sd.as_variable(np.ldexp(1.0, fields - self._top // 2), "float64")

    def value(self, bits: Variable) -> Variable:
        sd, one = self._sd, 2**self._width
        field, fraction = (bits >> self._width) & self._top, bits & (one - 1)
        size = sd.where(field == 0, fraction, fraction + one).astype("float64") / one * self._powers[field]
        size = sd.where(field != self._top, size, sd.where(fraction == 0, np.inf, np.nan))
        return sd.as_variable(sd.where((bits & self._sign) == 0, size, -size), self._dtype)

    def bits(self, x: Variable) -> Variable:
        sd, one, wide = self._sd, 2**self._width, self._sd.as_variable(x, "float64")
        size = sd.where(sd.math.isfinite(wide), abs(wide), 0)
        # The nearest power of two is the leading bit, or the one above it.
        field = sd.math.clip(sd.math.rint(sd.math.log2(size)) + self._top // 2, 1, self._top - 1).astype("int64")
        field = sd.math.maximum(field - (size < self._powers[field]).astype("int64"), 1)
        bits = (field - 1) * one + (size / self._powers[field] * one).astype("int64")
        bits = sd.where(sd.math.isinf(wide), self._top * one, bits)
        bits = sd.where((wide < 0) | (1 / wide < 0), bits | self._sign, bits)
        return bits + zeros_if_all(sd, wide == wide, "BitCast cannot read the bits of a NaN")


@rule("BitCast")
def bit_cast(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    dtype = node.dtype("to")
    if dtype.itemsize != x.dtype.itemsize:
        raise FormatError(f"{x.dtype} and {dtype} differ in width")
    if dtype == x.dtype:
        return x
    bits = _FloatFormat(sd, x.dtype).bits(x) if dtypes.is_float(x.dtype) else x
    if dtypes.is_float(dtype):
        return _FloatFormat(sd, dtype).value(sd.as_variable(bits, "int64"))
    return sd.as_variable(bits, dtype)
