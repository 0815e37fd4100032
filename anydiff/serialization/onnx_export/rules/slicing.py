"""Slices, padding, and windows."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Shape, Size, Variable, core, dims, dtypes
from anydiff.ops.creation import positions_along
from anydiff.ops.slicing import Span
from anydiff.ops.windows import window_count
from anydiff.serialization.onnx_export.rules.structure import (
    HIGHEST,
    LOWEST,
    are_known,
    counting,
    filled,
    onnx_pads,
    padded,
    transposed,
)
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer


def _in_int64(span: Span) -> Any:
    """The same slice of any array that fits in memory, without numbers that overflow."""
    return tuple(max(-(2**62), min(part, 2**62)) if isinstance(part, int) else part for part in span)


def _is_whole(size: Size, span: Span) -> bool:
    return span[2] == 1 and dims.slice_length(size, *span) == size


def _positions(onnx: Writer, size: Size, span: Span) -> Wire:
    """The indices that the slice takes."""
    start, _, step = span
    forward = 0 if start is None else dims.slice_length(size, None, start, 1)
    backward = size - 1 - (0 if start is None else dims.slice_length(size, None, start, -1))
    if isinstance(step, int):
        first: Any = forward if step > 0 else backward
    else:
        first = onnx.op("Where", onnx.op("Less", step, 0), backward, forward)
    return onnx.op("Add", onnx.op("Mul", counting(onnx, [dims.slice_length(size, *span)]), step), first)


def _onnx_span(size: Size, span: Any) -> tuple[Size, Size, Size] | None:
    """Operands for Slice, if it can agree. Going backward, it moves a start before the first item onto that item."""
    start, stop, step = span
    if isinstance(size, int) and are_known(part for part in span if part is not None):
        taken = range(size)[slice(*span)]
        return (taken.start, taken.stop if taken.stop >= 0 else LOWEST, taken.step) if taken else (0, 0, 1)
    if isinstance(step, int) and step > 0:
        return 0 if start is None else start, HIGHEST if stop is None else stop, step
    if isinstance(step, int) and start is None and stop is None:
        return -1, LOWEST, step
    return None


@writes("strided_slice")
def strided_slice(onnx: Writer, x: Wire, spans: tuple[Span, ...]) -> Wire:
    y, operands = x, []
    for axis, (size, span) in enumerate(zip(x.shape, map(_in_int64, spans), strict=True)):
        if _is_whole(size, span):
            continue
        if bounds := _onnx_span(size, span):
            operands.append((*bounds[:2], axis, bounds[2]))
        else:
            y = onnx.op("Gather", y, _positions(onnx, size, span), axis=axis)
    return onnx.op("Slice", y, *zip(*operands, strict=True)) if operands else y


@writes("unslice")
def unslice(onnx: Writer, x: Wire, shape: Shape, spans: tuple[Span, ...]) -> Wire:
    margins: list[tuple[Size, Size]] = []
    sources = {}
    for axis, (size, count, span) in enumerate(zip(shape, x.shape, map(_in_int64, spans), strict=True)):
        start, _, step = span
        if _is_whole(size, span):
            margins.append((0, 0))
        elif step == 1:
            before = 0 if start is None else dims.slice_length(size, None, start, 1)
            margins.append((before, size - before - count))
        else:  # each place reads its item, or a zero that is put after the last
            margins.append((0, 1))
            nowhere, items = filled(onnx, [size], count, "int64"), counting(onnx, [count])
            sources[axis] = onnx.op("ScatterElements", nowhere, _positions(onnx, size, span), items)
    y = padded(onnx, x, margins)
    for axis, source in sources.items():
        y = onnx.op("Gather", y, source, axis=axis)
    return y


def _is_plain_pad(onnx: Writer, x: Variable, constant_values: Variable, pad_width: Any, mode: str) -> bool:
    if mode == "constant":
        return not constant_values.shape
    widened = [(size, *pair) for size, pair in zip(x.shape, pad_width, strict=True) if pair != (0, 0)]
    if mode == "reflect":  # runtimes reflect only once
        return all(are_known(sizes) and max(sizes[1:]) < sizes[0] for sizes in widened)
    return mode == "edge"


@writes("pad", when=_is_plain_pad)
def pad(onnx: Writer, x: Wire, constant_values: Wire, pad_width: Any, mode: str) -> Wire:
    if mode == "constant" or all(pair == (0, 0) for pair in pad_width):
        return padded(onnx, x, pad_width, constant_values)
    return onnx.op("Pad", x, onnx_pads(pad_width), mode=mode)


def _window_places(sd: Builder, size: Shape, kernel: Shape, stride: Any, dilation: Any) -> Variable:
    """The flat index of each window's elements, shaped (*positions, *kernel)."""
    rank, places = len(size), sd.as_variable(0, "int64")
    for axis, (n, k, s, d) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
        starts = positions_along(sd, window_count(n, k, s, d), axis, 2 * rank) * s
        places = places * n + (starts + positions_along(sd, k, rank + axis, 2 * rank) * d)
    return places


@lowers("sliding_windows")
def sliding_windows(sd: Builder, x: Variable, kernel: Shape, stride: Any, dilation: Any) -> Variable:
    lead, size = x.shape[: x.ndim - len(kernel)], x.shape[x.ndim - len(kernel) :]
    return sd.take(x.reshape((*lead, dims.product(size))), _window_places(sd, size, kernel, stride, dilation), -1)


def _holds_image_patches(onnx: Writer, x: Variable, size: Shape, **geometry: object) -> bool:
    """Col2Im is much the quicker, but onnxruntime's is for float32 alone."""
    return x.dtype == dtypes.float32 and len(size) == 2 and are_known(x.shape[-2:]) and 0 not in x.shape


@writes("overlap_add", since=18, when=_holds_image_patches)
def patches_added(onnx: Writer, x: Wire, size: Shape, stride: Any, dilation: Any) -> Wire:
    lead, kernel = x.shape[:-4], x.shape[-2:]
    patches = onnx.reshape(x, (dims.product(lead), dims.product(x.shape[-4:-2]), dims.product(kernel)))
    y = onnx.op("Col2Im", transposed(onnx, patches, (0, 2, 1)), size, kernel, strides=stride, dilations=dilation)
    return onnx.reshape(y, lead + size)


@lowers("overlap_add")
def overlap_add(sd: Builder, x: Variable, size: Shape, stride: Any, dilation: Any) -> Variable:
    lead = x.shape[: -2 * len(size)]
    places = _window_places(sd, size, x.shape[-len(size) :], stride, dilation).flatten()
    rows = x.reshape((dims.product(lead), places.size)).T
    total = core(sd).ops.scatter_at(sd.zeros((dims.product(size), rows.shape[1]), x.dtype), [places], rows, "add")
    return total.T.reshape(lead + size)


def _holds_matrices(onnx: Writer, x: Variable, k: int) -> bool:
    return x.ndim >= 2 and isinstance(k, int) and abs(k) < 2**31


@writes("tril", since=14, when=_holds_matrices)
def tril(onnx: Writer, x: Wire, k: int) -> Wire:
    return onnx.op("Trilu", x, int(k), upper=0)


@writes("triu", since=14, when=_holds_matrices)
def triu(onnx: Writer, x: Wire, k: int) -> Wire:
    return onnx.op("Trilu", x, int(k), upper=1)
