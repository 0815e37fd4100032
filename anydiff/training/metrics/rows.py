"""Predictions and labels as matrices with one row for each example. Nothing is ever broadcast."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anydiff.ir import DTypeError, ShapeError, dtypes, shapes

Array = NDArray[Any]


def as_numbers(value: Any, what: str) -> Array:
    """An array of one of NumPy's own dtypes."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ShapeError(f"{what} must be an array, but its rows differ in length") from None
    if dtypes.is_narrow(array.dtype):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{what} must be real numbers or bools, not {array.dtype}")
    return array


def as_rows(predictions: Any, labels: Any, axis: int | None) -> tuple[Array, Array]:
    """`axis` becomes the columns. Either array may lack it, and then has one column. Two vectors both lack it."""
    pair = as_numbers(predictions, "predictions"), as_numbers(labels, "labels")
    rank = max(array.ndim for array in pair)
    if pair[0].ndim == pair[1].ndim and (axis is None or rank < 2):
        first, second = (array[..., None] for array in pair)
    else:
        place = shapes.as_axis(-1 if axis is None else axis, rank)
        first, second = (np.moveaxis(array, place, -1) if array.ndim == rank else array[..., None] for array in pair)
    widths = {first.shape[-1], second.shape[-1]} - {1}
    if first.shape[:-1] != second.shape[:-1] or len(widths) > (axis is not None) or 0 in widths:
        along = "" if axis is None else f", with classes or columns along axis {axis}"
        raise ShapeError(f"{describe(*pair)} do not pair up{along}")
    count = math.prod(first.shape[:-1])
    return first.reshape(count, first.shape[-1]), second.reshape(count, second.shape[-1])


def describe(predictions: Any, labels: Any) -> str:
    return f"predictions of shape {np.shape(predictions)} and labels of shape {np.shape(labels)}"


def is_one_hot(rows: Array) -> bool:
    return bool(((rows == 1).any(1) & (np.count_nonzero(rows, axis=1) == 1)).all())
