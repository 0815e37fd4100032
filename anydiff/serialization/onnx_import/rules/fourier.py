"""Fourier transforms, as products with small matrices. They are computed in float64, from angles reduced exactly."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from anydiff.ir import Builder, Size, Variable, core, dims, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.patches import without_margins
from anydiff.ops.slicing import pad_with
from anydiff.serialization.onnx_import.table import OnnxNode, rule, same_rank
from anydiff.support.errors import FormatError

_RADIX = 64  # a longer transform is split into ones of at most this length
_LONGEST_DIRECT = 512  # of a transform that cannot be split, and yet is done as one matrix


class _Complex(NamedTuple):
    real: Variable
    imaginary: Variable | None = None

    def map(self, function: Callable[[Variable], Variable]) -> _Complex:
        return _Complex(function(self.real), None if self.imaginary is None else function(self.imaginary))

    def times(self, other: _Complex, product: Callable[[Variable, Variable], Variable] = operator.mul) -> _Complex:
        (a, b), (c, d) = self, other
        assert d is not None
        if b is None:
            return _Complex(product(a, c), product(a, d))
        return _Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _roots(sd: Builder, powers: Variable, order: Size, sign: int) -> _Complex:
    """`exp(sign * 2j * pi * powers / order)`."""
    order = dims.maximum(order, 1)
    angle = (powers % order).astype("float64") * (sign * 2 * math.pi) / order
    return _Complex(sd.math.cos(angle), sd.math.sin(angle))


def _table(sd: Builder, rows: Size, columns: Size, order: Size, sign: int) -> _Complex:
    return _roots(sd, positions_along(sd, rows, 0, 2) * positions_along(sd, columns, 1, 2), order, sign)


def _in_stages(sd: Builder, x: _Complex, factors: list[Size], sign: int) -> _Complex:
    """Cooley and Tukey's transform of the last axis, whose length is the product of `factors`."""
    (first, *others), lead = factors, x.real.shape[:-1]
    matrix, rest = _table(sd, first, first, first, sign), dims.product(others)
    if not others:
        return x.times(matrix, operator.matmul)
    columns = x.map(lambda part: part.reshape((*lead, first, rest))).times(matrix, lambda part, m: m @ part)
    rows = _in_stages(sd, columns.times(_table(sd, first, rest, first * rest, sign)), others, sign)
    return rows.map(lambda part: sd.swapaxes(part, -1, -2).reshape((*lead, first * rest)))


def _factors(length: int) -> list[Size] | None:
    """Lengths of stages that are all short, if there are such."""
    if length <= _RADIX:
        return [length]
    first = next((n for n in range(min(_RADIX, math.isqrt(length)), 1, -1) if length % n == 0), None)
    if first is None:
        return [length] if length <= _LONGEST_DIRECT else None
    others = _factors(length // first)
    return None if others is None else [first, *others]


def _fitted(sd: Builder, x: Variable, length: Size) -> Variable:
    """The last axis cut, or padded with zeros, to `length`."""
    padded = pad_with(sd, x, [(0, 0)] * (x.ndim - 1) + [(0, dims.maximum(length - x.shape[-1], 0))])
    return without_margins(sd, padded, (length,), [(0, 0)])


def _by_convolution(sd: Builder, x: _Complex, length: Size, sign: int) -> _Complex:
    """Bluestein's transform of any length, as a convolution with a chirp, done at a length that can be split."""
    factors, rest = [], dims.maximum(2 * length, 1)
    for _ in range(2):
        factors.append(dims.minimum(rest, _RADIX))
        rest = (rest + _RADIX - 1) // _RADIX
    factors.append(rest)
    longer = dims.product(factors)
    place, around = core(sd).ops.iota((length,)), core(sd).ops.iota((longer,))
    chirp, lag = _roots(sd, place * place, 2 * length, sign), sd.math.minimum(around, longer - around)
    response = _in_stages(sd, _roots(sd, lag * lag, 2 * length, -sign), factors, -1)
    spectrum = _in_stages(sd, x.times(chirp).map(lambda part: _fitted(sd, part, longer)), factors, -1)
    convolved = _in_stages(sd, spectrum.times(response), factors, 1)
    return convolved.map(lambda part: _fitted(sd, part, length) / longer).times(chirp)


def _transformed(sd: Builder, x: _Complex, length: Size, sign: int) -> _Complex:
    x = x.map(lambda part: _fitted(sd, part, length))
    factors = _factors(length) if isinstance(length, int) else None
    return _by_convolution(sd, x, length, sign) if factors is None else _in_stages(sd, x, factors, sign)


def _parts(sd: Builder, node: OnnxNode, x: Variable) -> _Complex:
    """ONNX keeps a real number, or a complex one's two parts, on the last axis."""
    (count,) = node.ints(sd.size(x, -1))
    if count not in (1, 2):
        raise FormatError(f"the signal's last axis must have size 1 or 2, not {count}")
    return _Complex(*sd.unstack(sd.as_variable(with_shape(sd, x, (*x.shape[:-1], count), "x"), "float64"), -1))


def _spectrum(sd: Builder, node: OnnxNode, x: _Complex, length: Size) -> _Complex:
    if node["onesided"] and x.imaginary is not None:
        node.refuse("a complex signal and onesided=1")
    y = _transformed(sd, x, length, -1)
    return y.map(lambda part: _fitted(sd, part, length // 2 + 1)) if node["onesided"] else y


def _signal(sd: Builder, node: OnnxNode, x: _Complex, length: Size) -> _Complex:
    if node["onesided"]:  # each bin also stands for its mirror image, unless it is its own
        twice = 2 * core(sd).ops.iota(x.real.shape[-1:])
        copies = sd.where((twice == 0) | (twice == length), 1, 2)
        x = x.map(lambda part: sd.where(twice <= length, part * copies, 0))
    y = _transformed(sd, x, length, 1).map(lambda part: part / length)
    return _Complex(y.real) if node["onesided"] else y


def _stacked(sd: Builder, y: _Complex, like: Variable) -> Variable:
    return sd.as_variable(sd.stack([part for part in y if part is not None], -1), like.dtype)


def _positive_size(node: OnnxNode, operand: Variable, what: str) -> Size:
    return shapes.as_size(node.sizes(operand.reshape(()))[0], what, least=1)


@rule("DFT", rank=same_rank)
def dft(sd: Builder, node: OnnxNode, x: Variable, dft_length: Variable | None, axis: Variable | None) -> Variable:
    at = shapes.as_axis(node.get("axis", -2) if axis is None else node.ints(axis.reshape(()))[0], x.ndim)
    if at == x.ndim - 1:
        raise FormatError("axis cannot be the last one, which holds the parts of a complex number")
    length = 2 * (x.shape[at] - 1) if node["inverse"] and node["onesided"] else x.shape[at]
    length = (
        shapes.as_size(length, "the length") if dft_length is None else _positive_size(node, dft_length, "dft_length")
    )
    parts = _parts(sd, node, x).map(lambda part: sd.moveaxis(part, at, -1))
    y = (_signal if node["inverse"] else _spectrum)(sd, node, parts, length)
    return _stacked(sd, y.map(lambda part: sd.moveaxis(part, -1, at)), x)


@rule("STFT", rank=lambda *_: 4)
def stft(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    frame_step: Variable,
    window: Variable | None,
    frame_length: Variable | None,
) -> Variable:
    x = x.expand_dims(2) if x.ndim == 2 else x  # as PyTorch writes a real signal
    shapes.require_rank(x.shape, "the signal", 3)
    step, length = _positive_size(node, frame_step, "frame_step"), x.shape[1] if window is None else window.shape[0]
    if frame_length is not None:
        given = _positive_size(node, frame_length, "frame_length")
        length = given if window is None else shapes.same_size(given, length, "frame_length and the window's length")

    def framed(part: Variable) -> Variable:
        if isinstance(step, int):
            frames = core(sd).ops.sliding_windows(part, (length,), (step,), (1,))
        else:
            starts = positions_along(sd, (x.shape[1] - length) // step + 1, 0, 2) * step
            frames = sd.take(part, starts + core(sd).ops.iota((length,)), 1)
        return frames if window is None else frames * with_shape(sd, window, (length,), "the window")

    return _stacked(sd, _spectrum(sd, node, _parts(sd, node, x).map(framed), length), x)
