"""Joining arrays, and taking them apart."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    ArgumentError,
    Array,
    Builder,
    Shape,
    ShapeError,
    Size,
    Variable,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ir.forms import IndexMap
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.slicing import slice_along


def _first(arrays: list[Variable]) -> Variable:
    if not arrays:
        raise ArgumentError("arrays is empty: there is nothing to join")
    return arrays[0]


def _joined_shape(arrays: list[Shape], axis: int) -> list[Shape]:
    if len(set(map(len, arrays))) > 1:
        raise ShapeError(f"the ranks differ: {', '.join(str(len(shape)) for shape in arrays)}")

    def joined(place: int, sizes: tuple[Size, ...]) -> Size:
        if place == axis:
            return sum(sizes)
        return functools.reduce(lambda a, b: shapes.same_size(a, b, f"the sizes of axis {place}"), sizes)

    return [tuple(itertools.starmap(joined, enumerate(zip(*arrays, strict=True))))]


def _side_by_side(arrays: list[tuple[int, ...]], axis: int) -> list[IndexMap]:
    rank = len(arrays[0])
    starts = itertools.accumulate((shape[axis] for shape in arrays[:-1]), initial=0)
    axis_strides = tuple((place, 1) for place in range(rank))
    return [IndexMap(axis_strides, tuple(start * (place == axis) for place in range(rank))) for start in starts]


@kernel_op(
    inputs={"arrays": "T*"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=_joined_shape,
    namespace="sd",
    prepare=lambda arrays, axis: {"axis": shapes.as_axis(axis, _first(arrays).ndim)},
    form=forms.Place(_side_by_side),
)
def concat(xp: Any, arrays: list[Array], axis: int = 0) -> Array:
    """The arrays joined along an existing axis."""
    return xp.concatenate(arrays, axis)


@composite("sd", ALL_DTYPES)
def stack(sd: Builder, arrays: list[Variable], axis: int = 0) -> Variable:
    """Arrays of one shape, joined along a new axis."""
    shape = _first(arrays).shape
    axis = shapes.as_axis(axis, len(shape) + 1)
    alike = [with_shape(sd, array, shape, f"arrays[{place}]") for place, array in enumerate(arrays)]
    return sd.concat([array.reshape((*shape[:axis], 1, *shape[axis:])) for array in alike], axis)


@composite("sd", ALL_DTYPES, result="T*")
def split(sd: Builder, x: Variable, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    """`x` cut along `axis` into that many equal parts, or before each of the indices."""
    axis = shapes.as_axis(axis, x.ndim)
    cuts = shapes.plain(indices_or_sections)
    if not isinstance(cuts, tuple | list):
        (count,) = shapes.as_ints(cuts, 1, "indices_or_sections")
        length = x.shape[axis] // count
        if shapes.differ(length * count, x.shape[axis]):
            raise ShapeError(f"axis {axis}, of size {x.shape[axis]}, does not split into {count} equal sections")
        x = with_shape(sd, x, shapes.with_size(x.shape, axis, length * count), "x")
        cuts = [length * part for part in range(1, count)]
    return [slice_along(x, axis, start, stop) for start, stop in itertools.pairwise([None, *cuts, None])]


@composite("sd", ALL_DTYPES, result="T*")
def unstack(sd: Builder, x: Variable, axis: int = 0) -> list[Variable]:
    """The items of `x` along `axis`, whose size must be declared."""
    axis = shapes.as_axis(axis, x.ndim)
    count = x.shape[axis]
    if not isinstance(count, int):
        raise ShapeError(f"axis {axis} has the run-time size {count}; use sd.scan to go through it")
    return [slice_along(x, axis, place, place + 1).squeeze(axis) for place in range(count)]
