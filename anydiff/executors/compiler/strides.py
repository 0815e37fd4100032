"""Arithmetic on strided arrays, and the choice of loop orders."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from anydiff.executors.compiler.plan import Strided
from anydiff.executors.compiler.tensors import Walk

_SHORT, _LONG = 6, 32


def through(place: Strided, shape: Sequence[int], walks: Sequence[Walk], starts: Sequence[int]) -> Strided:
    """A view of the array at `place`."""
    offset = place.offset + sum(map(operator.mul, starts, place.strides))
    strides = tuple([0 if walk is None else place.strides[walk[0]] * walk[1] for walk in walks])
    return Strided(place.buffer, offset, tuple(shape), strides)


def reshaped(place: Strided, shape: Sequence[int]) -> Strided | None:
    """The same memory in another shape, if strides can express that."""
    (merged,) = coalesce([place])[0]
    runs, strides = list(zip(merged.shape, merged.strides, strict=True)), []
    for size in reversed(shape):
        length, stride = runs.pop() if size > 1 else (1, 0)
        if length % size:
            return None
        strides.append(stride)
        runs += [(length // size, stride * size)] if length > size else []
    return Strided(place.buffer, place.offset, tuple(shape), tuple(reversed(strides)))


def coalesce(places: Sequence[Strided], labels: Sequence[object] | None = None) -> tuple[list[Strided], list[int]]:
    """Arrays of one shape, with neighbouring dims of equal label merged wherever all of them allow it.

    Also returns, for each dim that is left, the innermost of those that it was made from.
    """
    shape, kept = places[0].shape, list[int]()
    sizes: list[int] = []
    for dim, size in enumerate(shape):
        alike = bool(kept) and (labels is None or labels[kept[-1]] == labels[dim])
        if size == 1:
            continue
        if alike and all(place.strides[kept[-1]] == place.strides[dim] * size for place in places):
            kept[-1], sizes[-1] = dim, sizes[-1] * size
        else:
            kept.append(dim)
            sizes.append(size)
    merged = tuple(sizes)
    return [Strided(x.buffer, x.offset, merged, tuple([x.strides[dim] for dim in kept])) for x in places], kept


def memory_order(place: Strided, dims: Sequence[int] | None = None) -> list[int]:
    """The dims from outermost to innermost. Those that it does not move along come first."""
    dims = range(len(place.shape)) if dims is None else dims
    return sorted(dims, key=lambda dim: -abs(place.strides[dim]) if place.strides[dim] else -math.inf)


def footprint(place: Strided) -> int:
    return math.prod(itertools.compress(place.shape, place.strides))


def preferred_order(places: Sequence[Strided], rank: int) -> list[int]:
    """The order in which most of the data lies."""
    votes: Counter[tuple[int, ...]] = Counter()
    for place in places:
        if place.buffer.kind != "counter" and sum(map(bool, place.strides)) > 1:
            moving = iter(dim for dim in memory_order(place) if place.strides[dim])
            votes[tuple(next(moving) if stride else dim for dim, stride in enumerate(place.strides))] += footprint(
                place
            )
    return list(votes.most_common(1)[0][0]) if votes else list(range(rank))


def with_long_inner_dim(places: Sequence[Strided]) -> list[int]:
    """The dims in order, unless the last is very short, and a long one that takes short steps can take its place."""
    shape = places[0].shape
    order = list(range(len(shape)))
    if shape and shape[-1] < _SHORT:
        long = [dim for dim in order if shape[dim] >= _LONG and all(abs(p.strides[dim]) <= _LONG for p in places)]
        order += [order.pop(dim) for dim in long[-1:]]
    return order
