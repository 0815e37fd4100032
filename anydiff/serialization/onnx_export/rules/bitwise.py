"""Ops on the bits of integers, and the random generator that is made of them."""

from __future__ import annotations

import functools

import numpy as np

from anydiff.ir import dtypes
from anydiff.ops.random import KEY_PARITY, ROTATIONS
from anydiff.serialization.onnx_export import words
from anydiff.serialization.onnx_export.rules.arithmetic import number, same_as
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire, Words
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


def _constant_shift_of_words(onnx: Writer, x: Wire, shift: Wire) -> tuple[Words, int] | None:
    known, count = words.known_words(onnx, x), number(onnx, shift)
    return None if known is None or x.dtype != dtypes.uint64 or count is None or not 0 < count < 64 else (known, count)


@writes("left_shift")
def left_shift(onnx: Writer, x: Wire, shift: Wire) -> Wire:
    found = _constant_shift_of_words(onnx, x, shift)
    if found is None or found[1] < 32:
        return _shifted(onnx, x, shift, "LEFT")
    low, count = found[0].low, found[1]
    return words.joined(onnx, Words(words.zeros_like(onnx, low), words.shifted_left(onnx, low, count - 32)))


def _words_shifted_right(onnx: Writer, x: Words, count: int) -> Words:
    if count >= 32:
        return Words(words.shifted_right(onnx, x.high, count - 32), words.zeros_like(onnx, x.low), 64 - count)
    low = onnx.op("Add", words.shifted_right(onnx, x.low, count), words.shifted_left(onnx, x.high, 32 - count))
    return Words(low, words.shifted_right(onnx, x.high, count), 64 - count)


@writes("right_shift")
def right_shift(onnx: Writer, x: Wire, shift: Wire) -> Wire:
    if (found := _constant_shift_of_words(onnx, x, shift)) is not None:
        return words.joined(onnx, _words_shifted_right(onnx, *found))
    if x.dtype in dtypes.UNSIGNED:
        return _shifted(onnx, x, shift, "RIGHT")

    def inverted_if_negative(bits: Wire) -> Wire:
        return onnx.op("Where", onnx.op("Less", x, 0), onnx.op("Sub", -1, bits), bits)

    return inverted_if_negative(_shifted(onnx, inverted_if_negative(x), shift, "RIGHT"))


@writes("random_bits")
def random_bits(onnx: Writer, key: Wire, counter: Wire) -> Wire:
    """Threefry, as in the op's kernel."""
    add, xor = (functools.partial(onnx.op, op_type) for op_type in ("Add", "BitwiseXor"))
    keys, counts = list(words.words_of(onnx, key)[:2]), words.words_of(onnx, counter)
    keys.append(xor(xor(*keys), KEY_PARITY))
    low, high = add(counts.low, keys[0]), add(counts.high, keys[1])
    for turn in range(20):
        shift, low = ROTATIONS[turn % 8], add(low, high)
        high = xor(add(words.shifted_left(onnx, high, shift), words.shifted_right(onnx, high, 32 - shift)), low)
        if turn % 4 == 3:
            done = turn // 4 + 1
            low, high = add(low, keys[done % 3]), add(high, add(keys[(done + 1) % 3], done))
    return words.joined(onnx, Words(low, high))
