"""Reading images at positions that are computed or drawn."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from anydiff.ir import ALL_DTYPES, FLOATS, INTEGERS, Builder, ShapeError, Size, Variable, core, dims, op, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.patches import as_sizes
from anydiff.ops.pooling import spatial_size
from anydiff.ops.random import fresh_bits
from anydiff.ops.resizing import neighbours, plain_mode


class Taps(NamedTuple):
    """What each result reads along one spatial axis. Both broadcast to (images, *results, taps)."""

    places: Variable  # whole numbers, as floats
    weights: Variable


def _single_tap(sd: Builder, place: Variable) -> Taps:
    place = place.expand_dims(-1)
    return Taps(place, sd.where(sd.math.isnan(place), place, 1))


def weighted_pixels(sd: Builder, x: Variable, images: Variable, axes: list[Taps]) -> Variable:
    """The weighted sums of the pixels of `x[images]`, shaped (images, channels, *results). A pixel outside is 0."""
    rank = len(axes)
    indices, insides, weights = [images.reshape(images.shape + (1,) * 2 * rank)], [], []
    for axis, taps in enumerate(axes):
        others = tuple(other - rank for other in range(rank) if other != axis)
        places = taps.places.expand_dims(others)
        insides.append((places >= 0) & (places < x.shape[2 + axis]))
        indices.append(sd.where(insides[-1], places, 0).astype("int64"))
        weights.append(taps.weights.expand_dims(others))
    inside = functools.reduce(operator.and_, insides).expand_dims(-1)
    pixels = sd.where(inside, core(sd).ops.gather_at(sd.moveaxis(x, 1, -1), indices), 0)
    weighted = pixels * functools.reduce(operator.mul, weights).expand_dims(-1)
    return sd.moveaxis(weighted.sum(tuple(range(-1 - rank, -1))), -1, 1)


def _brought_inside(sd: Builder, position: Variable, size: Size, padding_mode: str, align_corners: bool) -> Variable:
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        margin, span = (0, dims.maximum(size - 1, 1)) if align_corners else (0.5, size)
        phase = abs(position + margin) % (2 * span)
        position = sd.where(phase < span, phase, 2 * span - phase) - margin
    return sd.where(
        position <= 0, 0, sd.where(position >= size - 1, sd.as_variable(size - 1, position.dtype), position)
    )


def _grid_taps(sd: Builder, share: Variable, size: Size, mode: str, padding_mode: str, align_corners: bool) -> Taps:
    position = (share + 1) * ((size - 1) / 2) if align_corners else (share + 1) * (size / 2) - 0.5
    if padding_mode != "reflection":  # nothing changes further out, and an infinity has no fraction
        position = sd.math.clip(position, -3, size + 2)
    if mode == "cubic":  # as in PyTorch, each tap is brought inside on its own
        places, weights = neighbours(sd, position, mode)
        return Taps(_brought_inside(sd, places, size, padding_mode, align_corners), weights)
    position = _brought_inside(sd, position, size, padding_mode, align_corners)
    return _single_tap(sd, sd.math.rint(position)) if mode == "nearest" else Taps(*neighbours(sd, position, mode))


@composite("image")
def grid_sample(
    sd: Builder,
    x: Variable,
    grid: Variable,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Variable:
    """PyTorch's `grid_sample`: (batch, channels, height, width) read at the points in `grid`, (batch, ..., 2).

    A point is (x, y), each from -1 to 1 across the image. Any other number of spatial axes works
    alike, the last axis first. `mode` is "nearest", "bilinear" (or "linear") or "bicubic" (or
    "cubic"), and `padding_mode` is "zeros", "border" or "reflection". A NaN point gives NaN. On a
    pixel's centre, the linear slope in `grid` is that toward the next pixel, and it is 0 on an edge
    that "border" or "reflection" acts at.
    """
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    shapes.require_rank(grid.shape, "grid", x.ndim)
    shapes.require_choice(padding_mode, "padding_mode", "zeros", "border", "reflection")
    shapes.require_choice(align_corners, "align_corners", None, False, True)
    size, mode = spatial_size(x, x.ndim - 2), plain_mode(mode, "nearest", "linear", "cubic")
    shares = sd.unstack(with_shape(sd, grid, (x.shape[0], *grid.shape[1:-1], len(size)), "grid"), -1)[::-1]
    axes = [_grid_taps(sd, s, n, mode, padding_mode, bool(align_corners)) for s, n in zip(shares, size, strict=True)]
    return weighted_pixels(sd, x, core(sd).ops.iota(x.shape[:1]), axes)


@op(
    inputs={"x": "T", "boxes": "T", "box_indices": "I"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS, "I": INTEGERS},
    namespace="image",
)
def crop_and_resize(
    sd: Builder,
    x: Variable,
    boxes: Variable,
    box_indices: Variable,
    size: Any,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Variable:
    """Boxes cut from (batch, channels, height, width) and resampled, giving (boxes, channels, *size).

    Each row of `boxes` is (top, left, bottom, right) in the image that `box_indices` names, where 0
    and 1 are the centres of the first and last pixels. The samples run from corner to corner, so a
    reversed box flips its crop; a single sample is at the middle. One outside the image is
    `extrapolation_value`. `mode` is "bilinear" (or "linear") or "nearest". On a pixel's centre, the
    slope in `boxes` is that toward the next pixel, or 0 at the last.
    """
    shapes.require_rank(x.shape, "x", 4)
    shapes.require_rank(box_indices.shape, "box_indices", 1)
    mode = plain_mode(mode, "nearest", "linear")
    edges = sd.unstack(with_shape(sd, boxes, (box_indices.shape[0], 4), "boxes").expand_dims((1, 2)), -1)
    axes, outside = [], sd.as_variable(False)
    for axis, (extent, count) in enumerate(zip(spatial_size(x, 2), as_sizes(size, 2, "size"), strict=True)):
        steps = sd.as_variable(count - 1, x.dtype)
        share = sd.where(steps == 0, 0.5, positions_along(sd, count, axis, 2) / steps)
        # In this form both ends are exact, so rounding never puts the edge of a whole image outside it.
        position = (edges[axis] * (1 - share) + edges[axis + 2] * share) * (extent - 1)
        outside = outside | (position < 0) | (position > extent - 1)
        position = sd.math.clip(position, 0, extent - 1)
        nearest = mode == "nearest"
        places, weights = _single_tap(sd, sd.math.floor(position + 0.5)) if nearest else neighbours(sd, position, mode)
        axes.append(Taps(sd.math.minimum(places, extent - 1), weights))
    crops = weighted_pixels(sd, x, in_range(sd, box_indices, x.shape[0], "box_indices"), axes)
    return sd.where(outside.expand_dims(1), float(extrapolation_value), crops)


@composite("image", ALL_DTYPES)
def random_crop(sd: Builder, x: Variable, size: Any, *, per_image: bool = False) -> Variable:
    """A part of `x` at a uniformly random place. `size` is for its last axes, and one number is a square.

    With `per_image`, each item along the first axis has a place of its own. It crops whether or not
    the graph is training.
    """
    shapes.as_flag(per_image, "per_image")
    counts = as_sizes(size, len(size) if isinstance(size, tuple) and size else 2, "size")
    rank, own = len(counts), int(per_image)
    shapes.require_rank(x.shape, "x", rank + own, or_more=True)
    indices = [positions_along(sd, x.shape[0], 0, rank + 1)] if per_image else []
    for axis, (extent, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        spare = extent - count
        if isinstance(spare, int) and spare < 0:
            raise ShapeError(f"size {shapes.show(counts)} does not fit in {shapes.show(x.shape[-rank:])}")
        choices = sd.as_variable(dims.maximum(spare, 0) + 1, "uint64")
        start = (fresh_bits(sd, x.shape[:own] + (1,) * rank) % choices).astype("int64")
        indices.append(start + positions_along(sd, count, axis, rank))
    last, first = tuple(range(-rank, 0)), tuple(range(own, own + rank))
    return sd.moveaxis(core(sd).ops.gather_at(sd.moveaxis(x, last, first), indices), first, last)
