"""Ops that rank values. ONNX leaves the place of NaN open, so for training they rank keys that have none."""

from __future__ import annotations

import numpy as np

from anydiff.ir import Size, dims, dtypes, shapes
from anydiff.serialization.onnx_export.rules.structure import HIGHEST, any_over, ordering_key
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer
from anydiff.support.errors import UnsupportedOpError


def _ranks_as_it_is(onnx: Writer, x: Wire, **settings: object) -> bool:
    return not onnx.training or not dtypes.is_float(x.dtype)


def _first_places(onnx: Writer, key: Wire, count: Size, axis: int, largest: bool = False) -> Wire:
    """Of equal keys, TopK takes the one with the lower index first."""
    if count == 0:  # which the checker refuses
        return onnx.cast(onnx.op("Slice", key, [0], [0], [axis]), "int64")
    return onnx.op_outputs(2, "TopK", key, [count], axis=axis, largest=int(largest))[1]


@writes("stable_order")
def stable_order(onnx: Writer, x: Wire, axis: int) -> Wire:
    count = x.shape[axis]
    if _ranks_as_it_is(onnx, x):
        return _first_places(onnx, ordering_key(onnx, x), count, axis)
    is_nan = onnx.op("IsNaN", x)
    order = _first_places(onnx, onnx.op("Where", is_nan, np.inf, x), count, axis)
    marks = onnx.op("GatherElements", onnx.cast(is_nan, "int32"), order, axis=axis)
    return onnx.op("GatherElements", order, _first_places(onnx, marks, count, axis), axis=axis)


@writes("top_k", when=_ranks_as_it_is)
def top_k(onnx: Writer, x: Wire, k: Size, axis: int, largest: bool) -> tuple[Wire, Wire]:
    axis = shapes.as_axis(axis, x.ndim)
    key, count = ordering_key(onnx, x), shapes.as_size(k)
    if key is x and count != 0:
        values, indices = onnx.op_outputs(2, "TopK", x, [count], axis=axis, largest=int(largest))
        return values, indices
    indices = _first_places(onnx, key, count, axis, bool(largest))
    return onnx.op("GatherElements", x, indices, axis=axis), indices


def _place_of_extreme(onnx: Writer, x: Wire, axis: int | None, keepdims: bool, op_type: str) -> Wire:
    key = ordering_key(onnx, x)
    if axis is not None:
        return onnx.op(op_type, key, axis=shapes.as_axis(axis, x.ndim), keepdims=int(bool(keepdims)))
    place = onnx.op(op_type, onnx.reshape(key, [dims.product(x.shape)]), axis=0, keepdims=0)
    return onnx.reshape(place, (1,) * x.ndim) if keepdims else place


@writes("argmax", when=_ranks_as_it_is)
def argmax(onnx: Writer, x: Wire, axis: int | None, keepdims: bool) -> Wire:
    return _place_of_extreme(onnx, x, axis, keepdims, "ArgMax")


@writes("argmin", when=_ranks_as_it_is)
def argmin(onnx: Writer, x: Wire, axis: int | None, keepdims: bool) -> Wire:
    return _place_of_extreme(onnx, x, axis, keepdims, "ArgMin")


@writes("non_max_suppression")
def non_max_suppression(
    onnx: Writer,
    boxes: Wire,
    scores: Wire,
    max_output_size: int | None,
    iou_threshold: float,
    score_threshold: float | None,
) -> Wire:
    if boxes.dtype == dtypes.float64:
        raise UnsupportedOpError("ONNX's NonMaxSuppression takes float32, not float64")
    if score_threshold is None:
        eligible = onnx.op("Not", onnx.op("IsNaN", scores))
    else:
        eligible = onnx.op("Greater", scores, score_threshold)
    places = onnx.op("Squeeze", onnx.op("NonZero", eligible), [0])
    corners = onnx.cast(boxes, "float32")
    # A box that is not finite overlaps nothing, like one without area.
    is_unbounded = any_over(onnx, onnx.op("IsNaN", onnx.op("Sub", corners, corners)), [1], keepdims=True)
    candidates = (onnx.op("Where", is_unbounded, 0, corners), onnx.cast(scores, "float32"))
    corners, ranks = (onnx.op("Gather", x, places) for x in candidates)
    most = (
        scores.shape[0]
        if max_output_size is None
        else dims.minimum(min(int(max_output_size), HIGHEST), scores.shape[0])
    )
    batch = onnx.op("Unsqueeze", corners, [0]), onnx.op("Unsqueeze", ranks, [0, 1])
    kept = onnx.op("NonMaxSuppression", *batch, [most], np.array([iou_threshold], "float32"))
    return onnx.op("Gather", places, onnx.op("Gather", kept, 2, axis=1))
