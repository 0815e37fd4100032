"""Elementwise arithmetic, powers and rounding."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from anydiff.ir import Builder, Variable, dtypes
from anydiff.serialization.onnx_export import words
from anydiff.serialization.onnx_export.table import Condition, lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer


def same_as(when: Condition | None = None, **op_types: str) -> None:
    """Write each of our ops as the ONNX op that takes the same operands."""
    for ours, theirs in op_types.items():
        writes(ours, when=when)(lambda onnx, *operands, op_type=theirs: onnx.op(op_type, *operands))


def of_floats(onnx: Writer, x: Wire, *others: object, **attributes: object) -> bool:
    return dtypes.is_float(x.dtype)


def number(onnx: Writer, x: Wire) -> Any:
    """The value of a constant of rank 0, and None for any other wire."""
    known = onnx.value_of(x)
    return None if known is None or known.shape else known.item()


same_as(add="Add", multiply="Mul", divide="Div", negative="Neg", abs="Abs", sign="Sign", sqrt="Sqrt")
same_as(reciprocal="Reciprocal", maximum="Max", minimum="Min")


@writes("subtract")
def subtract(onnx: Writer, a: Wire, b: Wire) -> Wire:
    first, second = number(onnx, a), number(onnx, b)
    if first is not None and second == 1 and dtypes.is_float(a.dtype):  # a power's derivative keeps a known exponent
        return onnx.constant(first - second, a.dtype)
    return onnx.op("Sub", a, b)


def _float_remainder(onnx: Writer, a: Wire, b: Wire) -> tuple[Wire, Wire]:
    """C's remainder, which has the sign of `a`, and where that is not the sign of `b`."""
    rest = onnx.op("Mod", a, b, fmod=1)
    return rest, onnx.op("Less", onnx.op("Mul", rest, onnx.op("Sign", b)), 0)


@writes("mod", when=of_floats)
def float_mod(onnx: Writer, a: Wire, b: Wire) -> Wire:
    rest, is_opposed = _float_remainder(onnx, a, b)
    return onnx.op("Where", is_opposed, onnx.op("Add", rest, b), rest)


@writes("floor_divide", when=of_floats)
def float_floor_divide(onnx: Writer, a: Wire, b: Wire) -> Wire:
    """Not `Floor(a / b)`: the quotient may have been rounded up to a whole number, as `1 / 0.1` is."""
    dtype = a.dtype
    a, b = (onnx.cast(x, dtypes.widened(dtype)) for x in (a, b))
    rest, is_opposed = _float_remainder(onnx, a, b)
    truncated = onnx.op("Round", onnx.op("Div", onnx.op("Sub", a, rest), b))
    floored = onnx.op("Sub", truncated, onnx.cast(is_opposed, a.dtype))
    return onnx.cast(onnx.op("Where", onnx.op("Equal", b, 0), onnx.op("Div", a, b), floored), dtype)


def _safe_divisor(onnx: Writer, b: Wire) -> tuple[Wire, Wire | None]:
    """`b` with 1 in place of 0 and -1, and where those were. Runtimes fail on 0, and on the lowest integer over -1."""
    traps = (0, -1) if b.dtype in dtypes.SIGNED else (0,)
    known = onnx.value_of(b)
    if known is not None and not np.isin(known, traps).any():
        return b, None
    is_trap = functools.reduce(functools.partial(onnx.op, "Or"), (onnx.op("Equal", b, trap) for trap in traps))
    return onnx.op("Where", is_trap, 1, b), is_trap


@writes("mod")
def integer_mod(onnx: Writer, a: Wire, b: Wire) -> Wire:
    drawn = words.known_words(onnx, a) if a.dtype == dtypes.uint64 else None
    if drawn is not None and (divisor := words.as_divisor(onnx, b)) is not None:
        return words.joined(onnx, words.remainder(onnx, drawn, divisor))
    return onnx.op("Mod", a, _safe_divisor(onnx, b)[0])


@writes("floor_divide")
def integer_floor_divide(onnx: Writer, a: Wire, b: Wire) -> Wire:
    divisor, is_trap = _safe_divisor(onnx, b)
    quotient = onnx.op("Div", a, divisor)
    if a.dtype in dtypes.SIGNED:  # `Div` rounds toward zero, and has rounded up where its remainder is not `Mod`'s
        rest = onnx.op("Sub", a, onnx.op("Mul", quotient, divisor))
        is_floor = onnx.op("Equal", rest, onnx.op("Mod", a, divisor))
        quotient = onnx.op("Sub", quotient, onnx.cast(onnx.op("Not", is_floor), a.dtype))
    return quotient if is_trap is None else onnx.op("Where", is_trap, onnx.op("Mul", a, b), quotient)


@writes("power", when=of_floats)
def float_power(onnx: Writer, x: Wire, b: Wire) -> Wire:
    return x if number(onnx, b) == 1 else onnx.op("Pow", x, b)


@writes("power")
def integer_power(onnx: Writer, x: Wire, b: Wire) -> Wire:
    """By repeated squaring: runtimes compute `Pow` in floats, which neither holds 64 bits nor wraps around."""
    multiply, known = functools.partial(onnx.op, "Mul"), number(onnx, b)
    squares = [x]
    if known is not None and known > 0:
        while len(squares) < known.bit_length():
            squares.append(multiply(squares[-1], squares[-1]))
        return functools.reduce(multiply, (square for bit, square in enumerate(squares) if known >> bit & 1))
    factors, rest = [], onnx.cast(b, f"uint{8 * b.dtype.itemsize}")
    for _ in range(8 * b.dtype.itemsize):
        factors.append(onnx.op("Where", onnx.op("Equal", onnx.op("Mod", rest, 2), 1), squares[-1], 1))
        squares.append(multiply(squares[-1], squares[-1]))
        rest = onnx.op("Div", rest, 2)
    is_fraction = onnx.op("And", onnx.op("Less", b, 0), onnx.op("Not", onnx.op("Equal", onnx.op("Abs", x), 1)))
    return onnx.op("Where", is_fraction, 0, functools.reduce(multiply, factors))


@writes("scaled_power")
def scaled_power(onnx: Writer, c: Wire, x: Wire, b: Wire) -> Wire:
    is_never_zero, dtype = number(onnx, c), x.dtype
    c, x, b = (onnx.cast(operand, dtypes.widened(dtype)) for operand in (c, x, b))
    y = onnx.op("Mul", c, float_power(onnx, x, b))
    return onnx.cast(y if is_never_zero else onnx.op("Where", onnx.op("Equal", c, 0), 0, y), dtype)


same_as(of_floats, floor="Floor", ceil="Ceil", rint="Round")


@lowers("trunc", when=of_floats)
def trunc(sd: Builder, x: Variable) -> Variable:
    return sd.math.sign(x) * sd.math.floor(abs(x))


@writes("floor", "ceil", "rint", "trunc")
def already_whole(onnx: Writer, x: Wire) -> Wire:
    return x


@writes("clip")
def clip(onnx: Writer, x: Wire, min: Wire | None, max: Wire | None) -> Wire:
    """`Clip` takes only scalars, ignores a NaN among them, and has the largest finite number for an absent one."""
    known = [None if bound is None else number(onnx, bound) for bound in (min, max)]
    if all(bound is not None and not math.isnan(bound) for bound in known):
        return onnx.op("Clip", x, min, max)
    x = x if min is None else onnx.op("Max", x, min)
    return x if max is None else onnx.op("Min", x, max)
