"""Ops that cut an array, or add to its ends."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anydiff.ir import Builder, Dim, Size, Variable, core, dims, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import zeros_if_all
from anydiff.ops.slicing import WHOLE, Span, slice_along
from anydiff.serialization.onnx_import.rules.arithmetic import as_scalar
from anydiff.serialization.onnx_import.rules.shapes import axes_of
from anydiff.serialization.onnx_import.table import OnnxNode, rule, same_rank
from anydiff.support.errors import FormatError

_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


def _chosen_axes(x: Variable, axes: Sequence[int] | None, default: int) -> tuple[int, ...]:
    return shapes.as_axes(tuple(range(default) if axes is None else axes), x.ndim)


def _require_count(what: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise FormatError(f"{what} must hold {count} values, not {len(values)}")


def _span(size: Size, start: Size, stop: Size, step: int) -> Span:
    """A Python slice, with None wherever that is right, so that its length is as plain as can be."""
    far = _ENDLESS if isinstance(size, Dim) else size + 1

    def beyond(bound: Size, direction: int) -> bool:
        return isinstance(bound, int) and bound * direction >= far

    step = max(-far, min(step, far))
    if step > 0:
        first = None if start == 0 or beyond(start, -1) else start
        return first, None if stop == size or beyond(stop, 1) else stop, step
    # Going backward from before the first item, ONNX takes that item, and Python does not.
    first = None if start in (-1, size - 1) or beyond(start, 1) else dims.maximum(start, -size)
    return first, None if beyond(stop, -1) else stop, step


def _sliced_positions(sd: Builder, size: Size, start: Variable, stop: Variable, step: Variable) -> Variable:
    step = step + zeros_if_all(sd, step != 0, "a slice's step must not be 0")
    length, backward = sd.as_variable(size, "int64"), sd.as_variable(step < 0, "int64")
    start, stop = (bound + sd.where(bound < 0, length, 0) for bound in (start, stop))
    start, stop = sd.math.clip(start, 0, length - backward), sd.math.clip(stop, -backward, length - backward)
    return sd.arange(start, stop, step)


@rule("Slice", rank=same_rank)
def slice_(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    starts: Variable | None,
    ends: Variable | None,
    axes: Variable | None,
    steps: Variable | None,
) -> Variable:
    if starts is None or ends is None:
        starts, ends = (sd.as_variable(list(node[name]), "int64") for name in ("starts", "ends"))
    count = len(node.symbolic(starts))
    chosen = _chosen_axes(x, axes_of(node, axes), count)
    operands = starts, ends, sd.ones((count,), "int64") if steps is None else steps
    known = [node.symbolic(operand) for operand in operands]
    for what, values in zip(("starts", "ends", "steps"), known, strict=True):
        _require_count(what, values, len(chosen))
    spans, positions = [WHOLE] * x.ndim, {}
    for place, (axis, start, stop, step) in enumerate(zip(chosen, *known, strict=True)):
        if step == 0:
            raise FormatError("a step must not be 0")
        if start is not None and stop is not None and isinstance(step, int):
            spans[axis] = _span(x.shape[axis], start, stop, step)
        else:
            bounds = (sd.as_variable(operand.reshape(-1)[place], "int64") for operand in operands)
            positions[axis] = _sliced_positions(sd, x.shape[axis], *bounds)
    x = _cut(x, spans)
    for axis, taken in positions.items():
        x = sd.take(x, taken, axis)
    return x


def _cut(x: Variable, spans: Sequence[Span]) -> Variable:
    return x if all(span == WHOLE for span in spans) else core(x.graph).ops.strided_slice(x, spans)


def split_by_lengths(x: Variable, axis: int, lengths: Sequence[Size]) -> list[Variable]:
    sd, axis = x.graph, shapes.as_axis(axis, x.ndim)
    ends = list(itertools.accumulate((shapes.as_size(n, "each part's length") for n in lengths), initial=0))
    x = with_shape(sd, x, shapes.with_size(x.shape, axis, ends[-1]), "the array that is split")
    return [
        with_shape(sd, slice_along(x, axis, start, stop), shapes.with_size(x.shape, axis, stop - start), "a part")
        for start, stop in itertools.pairwise(ends)
    ]


@rule("Split", rank=same_rank)
def split(sd: Builder, node: OnnxNode, x: Variable, lengths: Variable | None) -> tuple[Variable, ...]:
    axis, count = shapes.as_axis(node.get("axis", 0), x.ndim), len(node.proto.output)
    size = x.shape[axis]
    given = node["split"] if lengths is None else node.sizes(lengths)
    if given:
        _require_count("split", given, count)
    elif node.get("num_outputs", count) != count:
        raise FormatError(f"num_outputs is {node['num_outputs']}, but it has {count} outputs")
    elif "num_outputs" in node:
        usual = (size + count - 1) // count
        given = [*[usual] * (count - 1), size - usual * (count - 1)]
    return tuple(split_by_lengths(x, axis, given or [size // count] * count))


def _cropped(x: Variable, widths: Sequence[tuple[Size, Size]]) -> Variable:
    ends = [(before, size - after) for size, (before, after) in zip(x.shape, widths, strict=True)]
    spans = [WHOLE if end == (0, size) else (*end, 1) for size, end in zip(x.shape, ends, strict=True)]
    shape = shapes.as_shape([stop - start for start, stop in ends])
    return with_shape(x.graph, _cut(x, spans), shape, "what is left by the negative pads")


def _padded(sd: Builder, node: OnnxNode, x: Variable, axes: Sequence[int], pads: Variable, value: Variable) -> Variable:
    """`pads` holds the widths before each of `axes`, then those after. A negative one crops."""

    def by_axis(widths: Sequence[Size]) -> list[tuple[Size, Size]]:
        _require_count("pads", widths, 2 * len(axes))
        pairs = {axis: (widths[place], widths[len(axes) + place]) for place, axis in enumerate(axes)}
        return [pairs.get(axis, (0, 0)) for axis in range(x.ndim)]

    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    added, removed = (by_axis(node.sizes(sd.math.maximum(widths, 0))) for widths in (pads, -pads))
    if mode == "constant":
        y = _cropped(sd.pad(x, added, constant_values=value), removed)
    else:
        y = sd.pad(_cropped(x, removed), added, mode)
    known = [width for width in node.symbolic(pads) if width is not None]
    if len(known) < 2 * len(axes):
        return y
    return with_shape(sd, y, tuple(n + a + b for n, (a, b) in zip(x.shape, by_axis(known), strict=True)), "the result")


@rule("Pad", rank=same_rank)
def pad(
    sd: Builder, node: OnnxNode, x: Variable, pads: Variable | None, value: Variable | None, axes: Variable | None
) -> Variable:
    if pads is None:
        pads = sd.as_variable(list(node["pads"] or node["paddings"]), "int64")
    if value is None or value.size == 0:
        value = sd.as_variable(node.get("value", 0.0), "float32")
    chosen = _chosen_axes(x, axes_of(node, axes), x.ndim)
    return _padded(sd, node, x, chosen, pads, sd.as_variable(as_scalar(value), x.dtype))


@rule("CenterCropPad", rank=same_rank)
def center_crop_pad(sd: Builder, node: OnnxNode, x: Variable, shape: Variable) -> Variable:
    axes, sizes = _chosen_axes(x, node["axes"], x.ndim), node.sizes(shape)
    _require_count("shape", sizes, len(axes))
    wanted = tuple(dict(zip(axes, sizes, strict=True)).get(axis, size) for axis, size in enumerate(x.shape))

    def halves(larger: Sequence[Size], smaller: Sequence[Size]) -> list[tuple[Size, Size]]:
        gaps = [dims.maximum(a - b, 0) for a, b in zip(larger, smaller, strict=True)]
        return [(gap // 2, gap - gap // 2) for gap in gaps]

    return with_shape(sd, sd.pad(_cropped(x, halves(x.shape, wanted)), halves(wanted, x.shape)), wanted, "the result")


@rule("Tile", rank=same_rank)
def tile(sd: Builder, node: OnnxNode, x: Variable, repeats: Variable, axis: Variable | None = None) -> Variable:
    if axis is not None:  # before opset 6, one axis was tiled
        return sd.tile(
            x, shapes.with_size((1,) * x.ndim, shapes.as_axis(node.ints(axis)[0], x.ndim), *node.ints(repeats))
        )
    counts = node.sizes(repeats)
    _require_count("repeats", counts, x.ndim)
    return sd.tile(x, counts)
