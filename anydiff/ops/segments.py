"""Reductions over the items that share an id."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydiff.ir import FLOATS, INTEGERS, NUMBERS, Builder, DType, Size, Variable, core, dtypes, op, shapes
from anydiff.ops.common.families import Declare, to_wide_integer
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import in_range
from anydiff.ops.reductions import SUMMABLE


def _segmented(accepts: tuple[DType, ...], **options: Any) -> Declare:
    inputs = {"x": "T", "segment_ids": "I"}
    return op(inputs=inputs, outputs={"y": "T"}, dtypes={"T": accepts, "I": INTEGERS}, namespace="sd", **options)


def _combined(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size, mode: str, unit: Any) -> Variable:
    count, rank = shapes.as_size(num_segments, "num_segments"), segment_ids.ndim
    shapes.require_rank(x.shape, "x", rank, or_more=True)
    places = in_range(sd, with_shape(sd, segment_ids, x.shape[:rank], "segment_ids"), count, "segment_ids")
    start = sd.broadcast_to(sd.as_variable(unit, x.dtype), (count, *x.shape[rank:]))
    return core(sd).ops.scatter_at(start, [places], x, mode)


def _wide(sd: Builder, x: Variable) -> Variable:
    """Items are combined one by one, so a long float32 sum would drift."""
    return sd.as_variable(x, dtypes.float64) if dtypes.is_float(x.dtype) else x


def _limits(dtype: DType) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtypes.is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@_segmented(SUMMABLE, promote=to_wide_integer)
def segment_sum(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size) -> Variable:
    """For each id below `num_segments`, the sum of the items of `x` that have it, or 0 if none has.

    `segment_ids` has the shape of the first axes of `x`, and need not be sorted. An id that is
    negative or too large is an error. Integers and bool are summed in 64 bits.
    """
    return sd.as_variable(_combined(sd, _wide(sd, x), segment_ids, num_segments, "add", 0), x.dtype)


@_segmented(FLOATS)
def segment_mean(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size) -> Variable:
    """The average of each segment, with `segment_sum`'s arguments. An empty segment gives 0."""
    ones = sd.ones(segment_ids.shape + (1,) * (x.ndim - segment_ids.ndim), "int64")
    totals = sd.segment_sum(_wide(sd, x), segment_ids, num_segments)
    return sd.as_variable(totals / sd.math.maximum(sd.segment_sum(ones, segment_ids, num_segments), 1), x.dtype)


@_segmented(SUMMABLE, promote=to_wide_integer)
def segment_prod(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size) -> Variable:
    """The product of each segment, or 1 if it is empty. Its derivatives are right where factors are 0."""
    return _combined(sd, x, segment_ids, num_segments, "mul", 1)


@_segmented(NUMBERS)
def segment_min(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size) -> Variable:
    """The smallest value of each segment. An empty one gives inf, or the largest integer. Ties share the gradient."""
    return _combined(sd, x, segment_ids, num_segments, "min", _limits(x.dtype)[1])


@_segmented(NUMBERS)
def segment_max(sd: Builder, x: Variable, segment_ids: Variable, num_segments: Size) -> Variable:
    """The largest value of each segment. An empty one gives -inf, or the smallest integer. Ties share the gradient."""
    return _combined(sd, x, segment_ids, num_segments, "max", _limits(x.dtype)[0])
