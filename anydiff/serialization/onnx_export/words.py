"""64-bit random numbers as pairs of int32.

OpenVINO cuts every integer to 32 bits, shifts unsigned ones as if they had a sign, and divides in float32. So a wire of
random bits also has two words, which only signed 32-bit ops make and read. The nodes of the wire itself are dropped
unless a rule that knows nothing of words reads it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import dtypes
from anydiff.ir.types import TensorType
from anydiff.serialization.onnx_export.wires import Wire, Words, draft_of
from anydiff.serialization.onnx_export.writer import Writer

DIVISOR_BITS = 30  # twice a remainder must fit a word
_EXACT_SHIFT = 8  # a word without that many low bits is exact in float32


def word(value: Any) -> Any:
    """The low 32 bits of a number or an array, with a sign."""
    return np.asarray(value, "uint64").astype("uint32").view("int32")


def known_words(onnx: Writer, x: Wire) -> Words | None:
    return draft_of(onnx).words.get(x)


def words_of(onnx: Writer, x: Wire) -> Words:
    """Of any uint64."""
    if (known := known_words(onnx, x)) is not None:
        return known
    if (value := onnx.value_of(x)) is not None:
        return Words(onnx.constant(word(value)), onnx.constant(word(value >> 32)))
    return Words(onnx.cast(x, "int32"), onnx.cast(onnx.op("BitShift", x, 32, direction="RIGHT"), "int32"))


def with_words(onnx: Writer, x: Wire, words: Words) -> Wire:
    draft_of(onnx).words[x] = words
    return x


def joined(onnx: Writer, words: Words) -> Wire:
    low, high = (onnx.cast(onnx.cast(half, "uint32"), "uint64") for half in words[:2])
    return with_words(onnx, onnx.op("Add", onnx.op("Mul", high, 2**32), low), words)


def zeros_like(onnx: Writer, half: Wire) -> Wire:
    return onnx.op("Mul", half, 0)


def counted_from(onnx: Writer, base: int, count: Wire) -> Wire:
    """`base + count`, for a count below 2 ** 31."""
    count = onnx.cast(count, "int32")
    carries = onnx.op("Greater", count, min(2**32 - 1 - base % 2**32, 2**31 - 1))
    high = onnx.op("Add", onnx.cast(carries, "int32"), word(base >> 32))
    return joined(onnx, Words(onnx.op("Add", count, word(base)), high))


def shifted_left(onnx: Writer, x: Wire, count: int) -> Wire:
    return onnx.op("Mul", x, word(1 << count)) if count else x


def shifted_right(onnx: Writer, x: Wire, count: int) -> Wire:
    """With zeros shifted in. The bits that fall off are cleared first, since `Div` would round by them."""
    if count in (0, 31):
        return onnx.cast(onnx.op("Less", x, 0), "int32") if count else x
    if count < _EXACT_SHIFT:
        last = onnx.op("Div", onnx.op("BitwiseAnd", x, (1 << _EXACT_SHIFT) - (1 << count)), 1 << count)
        return onnx.op("Add", shifted_left(onnx, shifted_right(onnx, x, _EXACT_SHIFT), _EXACT_SHIFT - count), last)
    whole = onnx.op("Div", onnx.op("BitwiseAnd", x, -(1 << count)), 1 << count)
    return onnx.op("BitwiseAnd", whole, (1 << (32 - count)) - 1)


def as_divisor(onnx: Writer, x: Wire) -> Wire | None:
    """A uint64 for `remainder`, if it is known to be small enough. 1 stands for 0, which leaves the same remainder."""
    known, value = known_words(onnx, x), onnx.value_of(x)
    is_small = (value < 2**DIVISOR_BITS).all() if value is not None else known and known.bits <= DIVISOR_BITS
    return onnx.op("Max", words_of(onnx, x).low, 1) if is_small else None


def remainder(onnx: Writer, words: Words, divisor: Wire) -> Words:
    """By long division, a bit at a time. `divisor` is an int32 from 1 to 2 ** 30."""
    rest = zero = zeros_like(onnx, words.low)
    for bit in (onnx.op("Less", shifted_left(onnx, half, n), 0) for half in words[1::-1] for n in range(32)):
        less = onnx.op("Sub", onnx.op("Add", onnx.op("Add", rest, rest), onnx.cast(bit, "int32")), divisor)
        rest = onnx.op("Add", less, onnx.op("Mul", shifted_right(onnx, less, 31), divisor))
    return Words(rest, zero, DIVISOR_BITS)


def as_float(onnx: Writer, words: Words) -> Wire:
    """In float64, of a number below 2 ** 53. In a file without that dtype, it must not round up to 2 ** bits."""
    dtype = dtypes.float64
    low, high = (onnx.cast(half, dtype) for half in words[:2])
    carried = onnx.op("Add", high, onnx.cast(onnx.op("Less", words.low, 0), dtype))
    value = onnx.op("Add", onnx.op("Mul", carried, 2.0**32), low)
    return value if draft_of(onnx).root.has_float64 else onnx.op("Min", value, 2.0**words.bits * (1 - 2**-24))


# Into and out of a loop's or branch's body, a uint64 goes as its words, along a new last axis.


def passed_type(type_: TensorType) -> TensorType:
    return TensorType(np.dtype("int32"), (*type_.shape, 2)) if type_.dtype == dtypes.uint64 else type_


def packed(onnx: Writer, x: Wire) -> Wire:
    if x.dtype != dtypes.uint64:
        return x
    halves = (onnx.op("Unsqueeze", half, [x.ndim]) for half in words_of(onnx, x)[:2])
    return Wire(onnx.op("Concat", *halves, axis=x.ndim).number, *passed_type(TensorType(x.dtype, x.shape)))


def unpacked(onnx: Writer, x: Wire, type_: TensorType) -> Wire:
    """`x` itself, unless it was packed from a value of that type."""
    if x.dtype == type_.dtype:
        return x
    low, high = (onnx.op("Gather", x, place, axis=len(type_.shape)) for place in (0, 1))
    return joined(onnx, Words(low, high))
