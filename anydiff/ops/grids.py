"""Arrays made from positions: even steps, coordinates, and masks that mark places."""

from __future__ import annotations

from anydiff.ir import (
    ALL_DTYPES,
    INTEGERS,
    ArgumentError,
    Builder,
    Dim,
    DTypeLike,
    Operand,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    function,
    op,
    operands,
    shapes,
    weak,
)
from anydiff.ir.variable import twins_of
from anydiff.ops.common.families import Declare
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range


def _marking(**inputs: str) -> Declare:
    return op(inputs=inputs, outputs={"y": "D"}, dtypes={"I": INTEGERS, "D": ALL_DTYPES}, namespace="sd")


@function("sd")
def linspace(
    sd: Builder,
    start: Operand,
    stop: Operand,
    num: Size = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Variable:
    """`num` evenly spaced numbers from `start` to `stop`, as in NumPy, and differentiable in both.

    If they are arrays, the numbers lie along a new `axis`. An integer `dtype` rounds down.
    """
    count = shapes.as_size(num, "num")
    ends = operands.unify(sd, [start, stop])
    given, is_weak = (
        ends[0].dtype,
        dtype is None and all(twins_of(end) or not dtypes.is_float(end.dtype) for end in ends),
    )
    result = dtypes.as_dtype(dtype or (given if dtypes.is_float(given) else dtypes.float32))
    first, last = (sd.as_variable(end, dtypes.float64) for end in (start, stop))
    rank = max(first.ndim, last.ndim) + 1
    axis = shapes.as_axis(axis, rank)
    steps = dims.maximum(count - bool(endpoint), 1)
    place = positions_along(sd, count, 0, rank)
    values = sd.where(place == steps, last, place * ((last - first) / steps) + first)
    values = values if dtypes.is_float(result) else sd.math.floor(values)
    values = sd.moveaxis(values, 0, axis) if axis else values
    return weak.rounded(values) if is_weak else sd.as_variable(values, result)


@_marking()
def eye(sd: Builder, N: Size, M: Size | None = None, k: Size = 0, dtype: DTypeLike = "float32") -> Variable:
    """An `N` by `M` matrix, square by default, with ones on the `k`-th diagonal above the main one."""
    rows, columns = shapes.as_size(N, "N"), shapes.as_size(N if M is None else M, "M")
    if not shapes.is_int(k) and not isinstance(k, Dim):
        raise ArgumentError(f"k must be an integer or a dim, not {k!r}")
    return sd.as_variable(positions_along(sd, rows, 0, 2) + k == positions_along(sd, columns, 1, 2), dtype)


@function("sd")
def meshgrid(sd: Builder, *xi: Operand, indexing: str = "xy", sparse: bool = False) -> list[Variable]:
    """Coordinate arrays from coordinate vectors, as in NumPy. "xy" swaps the first two axes, and "ij" does not."""
    shapes.require_choice(indexing, "indexing", "xy", "ij")
    vectors = [sd.flatten(sd.as_variable(x)) for x in xi]
    rank = len(vectors)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    lines = [x.reshape(shapes.with_size((1,) * rank, axis, x.size)) for x, axis in zip(vectors, axes, strict=True)]
    return lines if sparse else [sd.broadcast_to(line, [vectors[axis].size for axis in axes]) for line in lines]


@_marking(indices="I")
def one_hot(
    sd: Builder, indices: Variable, num_classes: Size, axis: int = -1, dtype: DTypeLike = "float32"
) -> Variable:
    """A new `axis` of size `num_classes`, with 1 at each index and 0 elsewhere. A negative index is an error too."""
    classes, axis = shapes.as_size(num_classes, "num_classes"), shapes.as_axis(axis, indices.ndim + 1)
    chosen = in_range(sd, indices, classes, "indices").expand_dims(axis)
    return sd.as_variable(chosen == positions_along(sd, classes, axis, chosen.ndim), dtype)


@_marking(lengths="I")
def sequence_mask(
    sd: Builder, lengths: Variable, max_length: Size | None = None, dtype: DTypeLike = "bool"
) -> Variable:
    """For each length, a row that is true in that many first places. A length outside 0 to `max_length` is an error.

    Without `max_length` the rows are as long as the longest, so the shape depends on the data.
    """
    if max_length is None:
        longest = sd.concat([lengths.astype("int64").flatten(), [0]]).max()
        places = core(sd).ops.count_up(longest)
    else:
        places = core(sd).ops.iota((shapes.as_size(max_length, "max_length"),))
    ends = in_range(sd, lengths, places.size + 1, "lengths")
    return sd.as_variable(places < ends.expand_dims(-1), dtype)
