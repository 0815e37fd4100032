"""Ops on the bits of integers."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from anydiff.ir import INTEGERS, Array, Axes, Builder, Variable, dtypes, op
from anydiff.ir.scalars import Scalar, constant, select
from anydiff.ops.common.families import composite, pointwise

_BITS = (dtypes.bool_, *INTEGERS)


def _is_short(shift: Scalar) -> Scalar:
    """C leaves other shifts undefined."""
    return shift.astype(dtypes.uint64) < 8 * shift.dtype.itemsize


@pointwise(operator.and_, _BITS, namespace="bitwise")
def bitwise_and(xp: Any, a: Array, b: Array) -> Array:
    """`a & b`."""
    return a & b


@pointwise(operator.or_, _BITS, namespace="bitwise")
def bitwise_or(xp: Any, a: Array, b: Array) -> Array:
    """`a | b`."""
    return a | b


@pointwise(operator.xor, _BITS, namespace="bitwise")
def bitwise_xor(xp: Any, a: Array, b: Array) -> Array:
    """`a ^ b`."""
    return a ^ b


@pointwise(operator.invert, _BITS, namespace="bitwise")
def bitwise_not(xp: Any, x: Array) -> Array:
    """`~x`."""
    return ~x


@pointwise(
    lambda x, n: select(_is_short(n), (x.astype(dtypes.uint64) << n).astype(x.dtype), 0), INTEGERS, namespace="bitwise"
)
def left_shift(xp: Any, x: Array, shift: Array) -> Array:
    """`x << shift`. A negative shift, or one of the dtype's width or more, gives 0."""
    return xp.left_shift(x, shift)


@pointwise(
    lambda x, n: select(_is_short(n), x >> n, select(x < 0, constant(-1, x.dtype), 0)), INTEGERS, namespace="bitwise"
)
def right_shift(xp: Any, x: Array, shift: Array) -> Array:
    """`x >> shift`, keeping the sign. A negative shift, or one of the dtype's width or more, leaves only that."""
    return xp.right_shift(x, shift)


def _unsigned(sd: Builder, x: Variable) -> Variable:
    """The same bits, in a dtype whose right shift brings in zeros."""
    return sd.as_variable(x, f"uint{8 * x.dtype.itemsize}")


def _rotated(sd: Builder, x: Variable, shift: Variable, *, left: bool) -> Variable:
    bits, last = _unsigned(sd, x), 8 * x.dtype.itemsize - 1
    forward = sd.as_variable(shift & last, bits.dtype)
    backward = (last + 1 - forward) & last
    up, down = (forward, backward) if left else (backward, forward)
    return sd.as_variable((bits << up) | (bits >> down), x.dtype)


# The shift has a type of its own: were `x` widened to match it, the bits would go round a longer circle.
_rotation = op(
    inputs={"x": "T", "shift": "I"},
    outputs={"y": "T"},
    dtypes={"T": INTEGERS, "I": INTEGERS},
    elementwise=True,
    namespace="bitwise",
)


@_rotation
def rotate_left(sd: Builder, x: Variable, shift: Variable) -> Variable:
    """`x << shift`, with the bits that leave coming in again on the right. A negative shift rotates the other way."""
    return _rotated(sd, x, shift, left=True)


@_rotation
def rotate_right(sd: Builder, x: Variable, shift: Variable) -> Variable:
    """`x >> shift`, with the bits that leave coming in again on the left. A negative shift rotates the other way."""
    return _rotated(sd, x, shift, left=False)


@composite("bitwise.hamming_distance", INTEGERS, result="int64")
def bits_hamming_distance(sd: Builder, a: Variable, b: Variable, axis: Axes = None, keepdims: bool = False) -> Variable:
    """How many bits differ between `a` and `b`, over `axis` or in all. `axis=()` gives a count for each element."""
    counts = _unsigned(sd, a ^ b)
    everything = int(np.iinfo(counts.dtype).max)
    for width in (1, 2, 4, 8, 16, 32):
        if width < 8 * counts.dtype.itemsize:  # add each field of this width to its neighbour
            mask = everything // (2**width + 1)
            counts = (counts & mask) + ((counts >> width) & mask)
    return counts.astype("int64").sum(axis, keepdims)
