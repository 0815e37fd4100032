"""Ops on the bits of integers, and the random generator that is made of them."""

from __future__ import annotations

import numpy as np

from anydiff.ir import Builder, Variable, dtypes
from anydiff.ir.record import kernel_of
from anydiff.ops import random
from anydiff.serialization.onnx_export.rules.arithmetic import same_as
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer


def _of_booleans(onnx: Writer, x: Wire, *others: Wire) -> bool:
    return x.dtype == dtypes.bool_


same_as(_of_booleans, bitwise_and="And", bitwise_or="Or", bitwise_xor="Xor", bitwise_not="Not")
same_as(bitwise_and="BitwiseAnd", bitwise_or="BitwiseOr", bitwise_xor="BitwiseXor", bitwise_not="BitwiseNot")


def _shifted(onnx: Writer, x: Wire, shift: Wire, direction: str) -> Wire:
    """With zeros shifted in. `BitShift` takes only unsigned integers, and is undefined from their width on."""
    width, known = 8 * x.dtype.itemsize, onnx.value_of(shift)
    bits, count = (onnx.cast(operand, f"uint{width}") for operand in (x, shift))
    if known is not None and np.all((known >= 0) & (known < width)):
        return onnx.cast(onnx.op("BitShift", bits, count, direction=direction), x.dtype)
    moved = onnx.op("BitShift", bits, onnx.op("Mod", count, width), direction=direction)
    return onnx.op("Where", onnx.op("Less", count, width), onnx.cast(moved, x.dtype), 0)


@writes("left_shift")
def left_shift(onnx: Writer, x: Wire, shift: Wire) -> Wire:
    return _shifted(onnx, x, shift, "LEFT")


@writes("right_shift")
def right_shift(onnx: Writer, x: Wire, shift: Wire) -> Wire:
    if x.dtype in dtypes.UNSIGNED:
        return _shifted(onnx, x, shift, "RIGHT")

    def inverted_if_negative(bits: Wire) -> Wire:
        return onnx.op("Where", onnx.op("Less", x, 0), onnx.op("Sub", -1, bits), bits)

    return inverted_if_negative(_shifted(onnx, inverted_if_negative(x), shift, "RIGHT"))


@lowers("random_bits")
def random_bits(sd: Builder, key: Variable, counter: Variable) -> Variable:
    """The kernel uses only operators and casts, so it builds its own graph."""
    bits: Variable = kernel_of(random.random_bits)(None, key, counter)
    return bits
