"""Arithmetic on strided arrays, and the choice of loop orders."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from anydiff.executors.compiler.extents import divides, typical, typical_product
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.tensors import AxisStride

_SHORT, _LONG = 6, 32


def through(
    view: StridedView, shape: Sequence[int], axis_strides: Sequence[AxisStride], starts: Sequence[int]
) -> StridedView:
    """A view of the array at `view`."""
    offset = view.offset + sum(map(operator.mul, starts, view.strides))
    strides = tuple([0 if stride is None else view.strides[stride[0]] * stride[1] for stride in axis_strides])
    return StridedView(view.buffer, offset, tuple(shape), strides)


def reshaped(view: StridedView, shape: Sequence[int]) -> StridedView | None:
    """The same memory in another shape, if strides can express that."""
    (merged,) = coalesce([view])[0]
    runs, strides = list(zip(merged.shape, merged.strides, strict=True)), []
    for size in reversed(shape):
        length, stride = runs.pop() if size != 1 else (1, 0)
        if not divides(size, length):
            return None
        strides.append(stride)
        runs += [(length // size, stride * size)] if length != size else []
    return StridedView(view.buffer, view.offset, tuple(shape), tuple(reversed(strides)))


def coalesce(
    views: Sequence[StridedView], labels: Sequence[object] | None = None
) -> tuple[list[StridedView], list[int]]:
    """Arrays of one shape, with neighbouring dims of equal label merged wherever all of them allow it.

    Also returns, for each dim that is left, the innermost of those that it was made from.
    """
    shape, kept = views[0].shape, list[int]()
    sizes: list[int] = []
    for dim, size in enumerate(shape):
        alike = bool(kept) and (labels is None or labels[kept[-1]] == labels[dim])
        if size == 1:
            continue
        if alike and all(view.strides[kept[-1]] == view.strides[dim] * size for view in views):
            kept[-1], sizes[-1] = dim, sizes[-1] * size
        else:
            kept.append(dim)
            sizes.append(size)
    merged = tuple(sizes)
    return [StridedView(x.buffer, x.offset, merged, tuple([x.strides[dim] for dim in kept])) for x in views], kept


def memory_order(view: StridedView, dims: Sequence[int] | None = None) -> list[int]:
    """The dims from outermost to innermost. Those that it does not move along come first."""
    dims = range(len(view.shape)) if dims is None else dims
    return sorted(dims, key=lambda dim: -abs(typical(view.strides[dim])) if view.strides[dim] else -math.inf)


def footprint(view: StridedView) -> int:
    return math.prod(itertools.compress(view.shape, view.strides))


def typical_footprint(view: StridedView) -> int:
    return typical_product(itertools.compress(view.shape, view.strides))


def preferred_order(views: Sequence[StridedView], rank: int) -> list[int]:
    """The order in which most of the data lies."""
    votes: Counter[tuple[int, ...]] = Counter()
    for view in views:
        if view.buffer.storage.kind != "iota" and sum(map(bool, view.strides)) > 1:
            votes[_order_of(view)] += typical_footprint(view)
    return list(votes.most_common(1)[0][0]) if votes else list(range(rank))


def _order_of(view: StridedView) -> tuple[int, ...]:
    """A dim that it does not move along keeps its place, unless it is last and short, as a pooling window's are."""
    moving = iter(dim for dim in memory_order(view) if view.strides[dim])
    order = [next(moving) if stride else dim for dim, stride in enumerate(view.strides)]
    last = max(position for position, stride in enumerate(view.strides) if stride)
    if typical(view.shape[order[-1]]) < _SHORT <= typical(view.shape[order[last]]):
        order.append(order.pop(last))
    return tuple(order)


def order_for_reshaping(view: StridedView, shape: Sequence[int]) -> list[int]:
    """The order nearest to its own in which a copy could be reshaped: dims that merge stay together."""
    ends = set(itertools.accumulate(shape, operator.mul))
    runs = [list[int]()]
    for dim, size in enumerate(itertools.accumulate(view.shape, operator.mul)):
        runs[-1].append(dim)
        runs += [[]] * (size in ends)
    places = {dim: position for position, dim in enumerate(memory_order(view))}
    return [dim for run in sorted(filter(None, runs), key=lambda run: max(map(places.__getitem__, run))) for dim in run]


def with_long_inner_dim(views: Sequence[StridedView]) -> list[int]:
    """The dims in order, except that a very short last dim gives way to a long one with small strides, for vectors."""
    shape = tuple(map(typical, views[0].shape))
    order = list(range(len(shape)))
    if shape and shape[-1] < _SHORT:
        long = [
            dim for dim in order if shape[dim] >= _LONG and all(abs(typical(p.strides[dim])) <= _LONG for p in views)
        ]
        order += [order.pop(dim) for dim in long[-1:]]
    elif shape and shape[-1] < _LONG:  # a wide window's taps, which go the same way as its positions
        long = [dim for dim in order if shape[dim] >= _LONG and all(view.strides[dim] in (0, 1) for view in views)]
        is_window = any(view.strides[dim] == 1 and view.strides[-1] in (1, -1) for view in views for dim in long[-1:])
        order += [order.pop(dim) for dim in long[-1:] if is_window]
    return order


def with_long_run_of_rows(order: Sequence[int], kept: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Rows are reduced in runs along the last of the `kept` dims, so a very short one gives way to a long one."""
    long = [dim for dim in kept if typical(shape[dim]) >= _SHORT]
    if not long or long[-1] == kept[-1]:
        return list(order)
    moved = [dim for dim in order if dim != long[-1]]
    moved.insert(moved.index(kept[-1]) + 1, long[-1])
    return moved
