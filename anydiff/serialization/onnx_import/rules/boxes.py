"""Pooling over boxes in images, and choosing among boxes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from anydiff.ir import Builder, Size, Variable, core, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.pooling import spatial_size
from anydiff.ops.resizing import neighbours
from anydiff.serialization.onnx_import.table import OnnxNode, rule

# What is read for the boxes has the axes (box, row, column, tap down, tap across, channel).


def _on_axis(values: Variable, axis: int) -> Variable:
    """(box, bin, tap) along the image's `axis`, shaped to broadcast against the first five of those axes."""
    return values.expand_dims((2, 4) if axis == 0 else (1, 3))


def _read(sd: Builder, x: Variable, images: Variable, places: list[Variable]) -> Variable:
    first = in_range(sd, images, x.shape[0], "a box's image").expand_dims((1, 2, 3, 4))
    return core(sd).ops.gather_at(sd.moveaxis(x, 1, -1), [first, *(_on_axis(p, axis) for axis, p in enumerate(places))])


def _first_largest(sd: Builder, values: Variable) -> Variable:
    """Over both axes of taps. The first of tied values gets the gradient."""
    taps = values.flatten(3, 4)
    return sd.take_along_axis(taps, sd.argmax(taps, 3, keepdims=True), 3).squeeze(3)


def _most(sd: Builder, node: OnnxNode, counts: Variable) -> Size:
    """The largest of `counts` as a size, and at least 1."""
    return node.sizes(sd.concat([counts.flatten().astype("int64"), sd.ones((1,), "int64")]).max())[0]


class _Samples(NamedTuple):
    """The two pixels around each sample of each bin, along one axis. Each broadcasts to (box, bin, tap)."""

    places: Variable
    weights: Variable  # 0 for a sample outside the image
    is_taken: Variable  # a box may take fewer samples than the others
    per_bin: Variable


def _samples(sd: Builder, node: OnnxNode, start: Variable, length: Variable, bins: int, size: Size) -> _Samples:
    step, most = length / bins, node["sampling_ratio"]
    if most > 0:
        count = sd.full(step.shape, most, step.dtype)
    else:
        count = sd.where(sd.math.isfinite(step) & (step > 0), sd.math.ceil(step), 0)
        most = _most(sd, node, count)
    sample = positions_along(sd, most, 2, 3).astype(step.dtype)
    position = start + positions_along(sd, bins, 1, 3) * step + (sample + 0.5) * step / sd.math.maximum(count, 1)
    is_taken = sample < count
    is_read = is_taken & (position >= -1) & (position <= size)
    places, weights = neighbours(sd, sd.math.clip(sd.where(is_read, position, 0), 0, size - 1), "linear")
    return _Samples(
        sd.math.minimum(places, size - 1).astype("int64").flatten(2),
        sd.where(is_read.expand_dims(-1), weights, 0).flatten(2),
        sd.repeat(is_taken, 2, 2),
        count,
    )


@rule("RoiAlign")
def roi_align(sd: Builder, node: OnnxNode, x: Variable, rois: Variable, images: Variable) -> Variable:
    shapes.require_rank(x.shape, "x", 4)
    shapes.require_rank(images.shape, "batch_indices", 1)
    is_centred = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel"
    bins = shapes.as_ints((node["output_height"], node["output_width"]), 2, "the output's size")
    boxes = sd.as_variable(with_shape(sd, rois, (images.shape[0], 4), "rois"), dtypes.widened(x.dtype))
    left, top, right, bottom = sd.unstack((boxes * node["spatial_scale"] - 0.5 * is_centred).expand_dims((1, 2)), -1)
    down, across = (
        _samples(sd, node, start, end - start if is_centred else sd.math.maximum(end - start, 1), count, size)
        for start, end, count, size in zip((top, left), (bottom, right), bins, spatial_size(x, 2), strict=True)
    )
    weights = (_on_axis(down.weights, 0) * _on_axis(across.weights, 1)).expand_dims(-1)
    pixels = _read(sd, x, images, [down.places, across.places])
    terms = sd.where((weights == 0) & ~sd.math.isfinite(pixels), 0, pixels) * weights
    count = (down.per_bin * across.per_bin).expand_dims(-1)
    if node.choice("mode", "avg", "max") == "avg":
        y = terms.sum((3, 4)) / sd.math.maximum(count, 1)
    else:  # ONNX takes the largest of the weighted pixels, not of the samples that they add up to
        is_taken = (_on_axis(down.is_taken, 0) & _on_axis(across.is_taken, 1)).expand_dims(-1)
        y = sd.where(count > 0, _first_largest(sd, sd.where(is_taken, terms, -math.inf)), 0)
    return sd.as_variable(sd.moveaxis(y, -1, 1), x.dtype)


@rule("MaxRoiPool")
def max_roi_pool(sd: Builder, node: OnnxNode, x: Variable, rois: Variable) -> Variable:
    shapes.require_rank(x.shape, "x", 4)
    rois = sd.as_variable(sd.stop_gradient(with_shape(sd, rois, (rois.shape[0], 5), "rois")), dtypes.widened(x.dtype))
    scaled = rois[:, 1:] * node["spatial_scale"]
    whole = sd.math.trunc(scaled)
    left, top, right, bottom = sd.unstack((whole + sd.math.trunc(2 * (scaled - whole))).expand_dims((1, 2)), -1)
    places, has_pixels = [], sd.as_variable(True)
    axes = zip((top, left), (bottom, right), shapes.as_ints(node["pooled_shape"], 2, "pooled_shape"), strict=True)
    for axis, (first, last, bins) in enumerate(axes):
        size, index = spatial_size(x, 2)[axis], positions_along(sd, bins, 1, 3)
        step = sd.math.maximum(last - first + 1, 1) / bins
        edges = sd.math.floor(index * step) + first, sd.math.ceil((index + 1) * step) + first
        start, stop = (sd.where(edge > 0, sd.math.minimum(edge, size), 0).astype("int64") for edge in edges)
        taps = start + positions_along(sd, _most(sd, node, stop - start), 2, 3)
        places.append(sd.math.maximum(sd.math.minimum(taps, stop - 1), 0))  # a short bin repeats its last pixel
        has_pixels = has_pixels & _on_axis(stop > start, axis)
    largest = _first_largest(sd, _read(sd, x, rois[:, 0].astype("int64"), places))
    return sd.moveaxis(sd.where(has_pixels.squeeze(-1), largest, 0), -1, 1)


@rule("NonMaxSuppression", rank=lambda *_: 2)
def non_max_suppression(
    sd: Builder,
    node: OnnxNode,
    boxes: Variable,
    scores: Variable,
    most: Variable | None,
    iou_threshold: Variable | None,
    score_threshold: Variable | None,
) -> Variable:
    shapes.require_rank(scores.shape, "scores", 3)
    batch, classes, count = scores.shape
    boxes = sd.stop_gradient(with_shape(sd, boxes, (batch, count, 4), "boxes"))
    if node.choice("center_point_box", 0, 1):
        centre, half = boxes[..., :2], boxes[..., 2:] / 2
        boxes = sd.concat([centre - half, centre + half], -1)
    if score_threshold is not None:
        scores = sd.where(scores > score_threshold.reshape(()), scores, math.nan)
    limit = sd.as_variable(0, "int64") if most is None else most.reshape(())
    known_limit = node.peek(limit)
    threshold = np.float32(0 if iou_threshold is None else node.array(iou_threshold).item())
    shapes.require_range(threshold, "iou_threshold", 0, 1)
    # Overlaps are found in float64. One that rounds to the threshold in float32 is not above it.
    highest = min(float(threshold) + float(np.spacing(threshold)) / 2, 1.0)

    def choose(_: None, item: tuple[Variable, Variable]) -> tuple[None, Variable]:
        image, own_scores = item
        enough = None if known_limit is None else max(int(known_limit), 0)
        kept = sd.image.non_max_suppression(sd.take(boxes, image, 0), own_scores, enough, highest)
        return None, core(sd).ops.scatter_at(
            sd.full((count,), -1, "int64"), [core(sd).ops.iota(kept.shape)], kept, "set"
        )

    items = sd.repeat(core(sd).ops.iota((batch,)), classes), sd.stop_gradient(scores).flatten(0, 1)
    ranked = sd.scan(choose, None, items)[1].reshape((batch, classes, count))
    image, label, place = sd.nonzero((ranked >= 0) & (core(sd).ops.iota((count,)) < limit))
    return sd.stack([image, label, core(sd).ops.gather_at(ranked, [image, label, place])], 1)
