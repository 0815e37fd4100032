"""Resize and Upsample, one axis at a time.

Scales, sizes and the region are all worked with as ops, so they may be fed. Those that are known pick shortcuts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from anydiff.ir import Builder, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import zeros_if_all
from anydiff.ops.resizing import RADIUS, cubic_weight, pixels_at
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError

_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class _Axis(NamedTuple):
    """The scale is `over / under`, kept apart so that a position on a tie is exact."""

    size: Size
    new_size: Size
    over: Variable
    under: Variable
    times: int | None  # the scale, if it is known to be whole
    region: tuple[Variable, Variable] | None = None


def _by_scale(sd: Builder, node: OnnxNode, size: Size, scale: Variable) -> _Axis:
    known, message = node.peek(scale), "each scale must be a positive number"
    if known is None:
        scale = scale + zeros_if_all(sd, (scale > 0) & (scale < math.inf), message)
    elif not 0 < known < math.inf:
        raise FormatError(f"{message}, not {known}")
    times = int(known) if known is not None and known % 1 == 0 else None
    # The product is rounded to the scale's float32, so that 10 times 0.7 is 7.
    count = size * times if times else node.sizes(sd.math.floor(sd.as_variable(size, scale.dtype) * scale))[0]
    return _Axis(size, count, sd.stop_gradient(scale), sd.as_variable(1, scale.dtype), times)


def _by_size(sd: Builder, size: Size, count: Size) -> _Axis:
    times = 1 if count == size else count // size if size != 0 else None
    over, under = (sd.as_variable(dims.maximum(n, 1), "float64") for n in (count, size))
    return _Axis(size, count, over, under, times if isinstance(times, int) and times * size == count else None)


def _by_sizes(sd: Builder, node: OnnxNode, before: list[Size], sizes: Variable) -> list[_Axis]:
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        counts = (shapes.as_size(count, "each of sizes") for count in node.sizes(sizes))
        return [_by_size(sd, size, count) for size, count in zip(before, counts, strict=True)]
    lengths = [sd.as_variable(dims.maximum(size, 1), "int64") for size in before]
    over, under = sizes[0], lengths[0]
    for place, length in enumerate(lengths):
        gap = sizes[place] * under - over * length
        decides = gap < 0 if policy == "not_larger" else gap > 0
        over, under = sd.where(decides, sizes[place], over), sd.where(decides, length, under)
    ratio = sd.math.maximum(over, 1).astype("float64"), under.astype("float64")
    return [_Axis(size, node.sizes((2 * over * size + under) // (2 * under))[0], *ratio, None) for size in before]


def _positions(sd: Builder, axis: _Axis, transform: str, precise: bool) -> Variable:
    """Where each result is read. Unless they are `precise`, they are rounded as the scale was."""
    dtype = dtypes.float64 if precise or transform in ("align_corners", _CROP) else axis.over.dtype
    index, over, under = (
        sd.as_variable(v, dtype) for v in (core(sd).ops.iota((axis.new_size,)), axis.over, axis.under)
    )
    size, count = sd.as_variable(axis.size, dtype), sd.as_variable(axis.new_size, dtype)
    steps = sd.math.maximum(count - 1, 1)
    if axis.region is not None:
        start, end = axis.region
        return sd.where(
            count > 1, start * (size - 1) + index * (end - start) * (size - 1) / steps, (start + end) / 2 * (size - 1)
        )
    if transform in ("align_corners", _CROP):
        return sd.where((count > 1) | (transform != _CROP), index * (size - 1) / steps, (size - 1) / 2)
    if transform == "asymmetric":
        return index * under / over
    centre = (index + 0.5) * under / over
    if transform == "tf_half_pixel_for_nn":
        return sd.where(over == under, index, centre)
    if transform == "half_pixel_symmetric":
        return (size - count * under / over) / 2 + centre - 0.5
    return centre - 0.5 if transform == "half_pixel" else sd.where(count > 1, centre - 0.5, 0)


def _only_repeats(times: int, transform: str, rounding: str) -> bool:
    """Whether the nearest pixel of each result is the one at its index over `times`."""
    if transform in _CENTRED:
        return rounding.startswith("round")
    if transform == "asymmetric" and rounding == "round_prefer_floor":
        return times == 2
    return transform in ("asymmetric", "tf_half_pixel_for_nn") and rounding in ("floor", "outward")


def _rounded(sd: Builder, position: Variable, axis: _Axis, rounding: str) -> Variable:
    below, above = sd.math.floor(position), sd.math.ceil(position)
    if rounding in ("floor", "ceil"):
        return below if rounding == "floor" else above
    if rounding == "outward":
        return sd.where(axis.over < axis.under, above, below)
    fraction = position - below
    return sd.where(fraction > 0.5 if rounding == "round_prefer_floor" else fraction >= 0.5, above, below)


def _taps(sd: Builder, node: OnnxNode, position: Variable, axis: _Axis, mode: str) -> tuple[Variable, Variable]:
    """The whole places around each position, and their weights, along a new last axis."""
    reach: Size = RADIUS[mode]
    stretch: Variable | int = 1
    if node["antialias"]:
        stretch = sd.math.maximum(axis.under.astype("float64") / axis.over, 1)
        reach = node.sizes(sd.math.ceil(stretch * reach))[0]
    position, offset = position.expand_dims(-1), core(sd).ops.iota((2 * reach,)) + (1 - reach)
    places = sd.math.floor(position) + offset
    # The side is told by the offset, since `abs` would lose the slope at a whole position.
    distance = sd.where(offset > 0, places - position, position - places) / stretch
    weights = 1 - distance if mode == "linear" else cubic_weight(sd, distance, distance < 1, node["cubic_coeff_a"])
    if node["antialias"]:
        weights = sd.where(distance < RADIUS[mode], weights, 0)
    if node["exclude_outside"]:
        weights = sd.where((places >= 0) & (places < axis.size), weights, 0)
    if node["antialias"] or node["exclude_outside"]:
        weights = weights / weights.sum(-1, keepdims=True)
    return places, weights


def _resampled(
    sd: Builder, node: OnnxNode, x: Variable, axes: dict[int, _Axis], transform: str, rounding: str
) -> Variable:
    mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear").removeprefix("bi")
    if mode != "nearest" and x.dtype == dtypes.bool_:
        node.refuse(f"mode={mode!r} for bool")
    wide = dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.float64
    y, is_inside = x if mode == "nearest" else sd.as_variable(x, wide), None
    for at, axis in axes.items():
        if axis.times == 1 and axis.region is None:
            continue
        if mode == "nearest" and axis.times and _only_repeats(axis.times, transform, rounding):
            y = sd.repeat(y, axis.times, at)
            continue
        position, trailing = _positions(sd, axis, transform, precise=mode != "nearest"), (1,) * (x.ndim - at - 1)
        if axis.region is not None:
            inside = (position >= 0) & (position <= axis.size - 1)
            position, inside = sd.where(inside, position, 0), inside.reshape((axis.new_size, *trailing))
            is_inside = inside if is_inside is None else is_inside & inside
        if mode == "nearest":
            y = pixels_at(sd, y, _rounded(sd, position, axis, rounding), at)
            continue
        places, weights = _taps(sd, node, position, axis, mode)
        weights, pixels = weights.astype(wide).reshape(weights.shape + trailing), pixels_at(sd, y, places, at)
        y = (sd.where((weights == 0) & ~sd.math.isfinite(pixels), 0, pixels) * weights).sum(at + 1)
    if y.dtype != x.dtype and not dtypes.is_float(x.dtype):
        limits = np.iinfo(x.dtype)
        y = sd.math.clip(sd.math.rint(y), float(limits.min), math.nextafter(limits.max + 1.0, 0))
    y = sd.as_variable(y, x.dtype)
    return (
        y if is_inside is None else sd.where(is_inside, y, sd.as_variable(node["extrapolation_value"]).astype(x.dtype))
    )


def _by_scales(sd: Builder, node: OnnxNode, before: list[Size], scales: Variable) -> list[_Axis]:
    scales = with_shape(sd, scales, (len(before),), "scales")
    return [_by_scale(sd, node, size, scales[place]) for place, size in enumerate(before)]


def _cropped(sd: Builder, node: OnnxNode, axes: list[_Axis], roi: Variable) -> list[_Axis]:
    ends = sd.as_variable(with_shape(sd, roi, (2 * len(axes),), "roi"), "float64")
    regions = [(ends[place], ends[len(axes) + place]) for place in range(len(axes))]
    return [
        axis if [node.peek(end) for end in region] == [0, 1] else axis._replace(region=region)
        for axis, region in zip(axes, regions, strict=True)
    ]


@rule("Upsample")
def upsample(sd: Builder, node: OnnxNode, x: Variable, scales: Variable | None) -> Variable:
    if scales is None:
        scales = sd.as_variable(node["scales"] or (1, 1, node["height_scale"], node["width_scale"]), "float32")
    return _resampled(sd, node, x, dict(enumerate(_by_scales(sd, node, [*x.shape], scales))), "asymmetric", "outward")


@rule("Resize")
def resize(
    sd: Builder, node: OnnxNode, x: Variable, roi: Variable | None, scales: Variable | None, sizes: Variable | None
) -> Variable:
    if node.opset < 11:  # the second input is the scales
        y: Variable = upsample(sd, node, x, roi)
        return y
    roi, scales, sizes = (None if given is None or given.size == 0 else given for given in (roi, scales, sizes))
    chosen = shapes.as_axes(node["axes"], x.ndim, "axes")
    before = [x.shape[at] for at in chosen]
    if sizes is not None and (scales is None or not isinstance(scales.size, int)):
        axes = _by_sizes(sd, node, before, with_shape(sd, sizes, (len(chosen),), "sizes"))
    elif scales is not None and sizes is None:
        axes = _by_scales(sd, node, before, scales)
    else:
        raise FormatError("it must have exactly one of scales and sizes")
    transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    if transform == _CROP and roi is not None:
        axes = _cropped(sd, node, axes, roi)
    rounding = node.choice("nearest_mode", *_ROUNDINGS)
    return _resampled(sd, node, x, dict(zip(chosen, axes, strict=True)), transform, rounding)
