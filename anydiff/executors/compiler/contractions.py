"""Matrix products, convolutions and their adjoints, as contractions of views. No im2col matrix is written."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import divides, is_extent, least, most, typical, typical_product
from anydiff.executors.compiler.target import ALIASING_BYTES, LINE_BYTES
from anydiff.executors.compiler.tensors import AxisStride, Extents, View
from anydiff.ir import dtypes
from anydiff.ir.forms import IndexMap
from anydiff.ir.scalars import COMPARISONS, operand, select

_FEW_CHANNELS = 8  # fewer leave most of a vector idle
_FEW_TAPS, _MAX_TAPS = 9, 49
_MAX_GROWTH = 8  # of the terms for each tap over the input that they are made from
_MAX_WASTE = 2  # the multiply-adds done, over those needed


def matmul(algebra: Algebra, a: View, b: View, shape: Extents, trans_a: bool, trans_b: bool) -> View:
    """As (*batch, rows, columns), even if an operand is a vector."""

    def arranged(view: View, inner: int, slot: int, batch: Extents) -> View:
        """As (*batch, rows, columns, inner), moving along only one of rows and columns."""
        rank = len(view.shape)
        own: list[int | None] = [None, None]
        own[slot] = None if rank == 1 else 2 * rank - 3 - inner
        lead: list[int | None] = list(range(rank - 2))
        return view.select([*[None] * (len(batch) - len(lead)), *lead, *own, inner])

    batch = shape[: max(len(a.shape), len(b.shape), 2) - 2]
    left = arranged(a, max(len(a.shape) - 1 - trans_a, 0), 0, batch)
    right = arranged(b, max(len(b.shape) - 2 + trans_b, 0), 1, batch)
    full = (*batch, left.shape[-3], right.shape[-2], left.shape[-1])
    return algebra.contraction(left.broadcast(full), right.broadcast(full), 1)


class _Space:
    """Named groups of dims, over which a contraction's operands are laid out."""

    def __init__(self, **groups: Sequence[int]) -> None:
        self._groups = groups
        self.shape = tuple(size for sizes in groups.values() for size in sizes)

    def sizes(self, group: str) -> Sequence[int]:
        return self._groups[group]

    def axis_strides(self, **moves: Sequence[AxisStride]) -> list[AxisStride]:
        return [each for name, sizes in self._groups.items() for each in moves.get(name, [None] * len(sizes))]

    def view(self, view: View, starts: Sequence[int] = (), **moves: Sequence[AxisStride]) -> View:
        return view.reindex(self.shape, self.axis_strides(**moves), starts)


def _spatial(steps: Sequence[int]) -> list[AxisStride]:
    return list(enumerate(steps, 2))


def _channels_second(algebra: Algebra, result: View, shape: Extents) -> View:
    """A result computed as (batch, ..., group, channel), as (batch, channels, ...)."""
    merged = algebra.reshape(result, (shape[0], *shape[2:], shape[1]))
    return merged.select([0, len(shape) - 1, *range(1, len(shape) - 1)])


def _spare_channels(view: View, dim: int, taps: Sequence[int]) -> int:
    """A depthwise window's pixels would evict each other from the cache if they were a high power of two apart."""
    is_aliased = divides(ALIASING_BYTES, view.shape[dim] * view.dtype.itemsize) and typical_product(taps) > _FEW_TAPS
    return LINE_BYTES // view.dtype.itemsize * is_aliased


class Geometry(NamedTuple):
    stride: Extents
    padding: tuple[tuple[int, int], ...]
    dilation: Extents
    groups: int

    def padded(self, algebra: Algebra, x: View, widths: Sequence[tuple[int, int]], taps: Sequence[int]) -> View:
        is_copied = x.shape[1] == self.groups and any(width != (0, 0) for width in widths)
        return algebra.pad(x, [(0, 0), (0, _spare_channels(x, 1, taps) * is_copied), *widths])

    def windows(self, algebra: Algebra, space: _Space, x: View) -> View:
        padded = self.padded(algebra, x, self.padding, space.sizes("taps"))
        return space.view(
            padded,
            batch=[(0, 1)],
            group=[(1, x.shape[1] // self.groups)],
            inward=[(1, 1)],
            positions=_spatial(self.stride),
            taps=_spatial(self.dilation),
        )

    def outputs(self, space: _Space, y: View, starts: Sequence[int] = (), **more: Any) -> View:
        positions = _spatial([1] * len(self.stride))
        group = [(1, y.shape[1] // self.groups)]
        return space.view(y, starts, batch=[(0, 1)], group=group, outward=[(1, 1)], positions=positions, **more)

    def filters(self, space: _Space, weight: View, starts: Sequence[int] = (), steps: Sequence[int] = ()) -> View:
        taps = _spatial(steps or [1] * len(self.stride))
        group = [(0, weight.shape[0] // self.groups)]
        return space.view(weight, starts, group=group, outward=[(0, 1)], inward=[(1, 1)], taps=taps)

    def space(self, order: str, y: Extents, weight: Extents, **changes: Sequence[int]) -> _Space:
        sizes = {
            "batch": y[:1],
            "positions": y[2:],
            "group": (self.groups,),
            "outward": (weight[0] // self.groups,),
            "inward": weight[1:2],
            "taps": weight[2:],
        }
        return _Space(**{name: changes.get(name, sizes[name]) for name in order.split()})


def _taps(view: View, first: int, rank: int) -> list[View]:
    """The view at each index of `rank` dims, which it keeps with size 1."""
    shape = (*view.shape[:first], *[1] * rank, *view.shape[first + rank :])
    same: list[AxisStride] = [(dim, 1) for dim in range(len(shape))]
    return [view.reindex(shape, same, (*[0] * first, *tap)) for tap in np.ndindex(view.shape[first : first + rank])]


def _is_depthwise(taps: Sequence[int], *channels: int) -> bool:
    """Then nothing is shared between a microtile's columns, and it is quicker to write each tap out."""
    return all(type(size) is int for size in taps) and math.prod(taps) <= _MAX_TAPS and channels == (1, 1)


def _over_windows(algebra: Algebra, windows: View, filters: View, rank: int) -> View:
    """Both are (..., group, channel, *taps, summed channel)."""
    first = len(windows.shape) - rank - 1
    if not _is_depthwise(windows.shape[first:-1], windows.shape[first - 1], windows.shape[-1]):
        return algebra.contraction(windows, filters, rank + 1)
    dims = [*range(first, first + rank), first - 2]  # each tap's channels side by side
    spare = _spare_channels(filters, first - 2, windows.shape[first:-1])
    wider = algebra.pad(filters.select(dims), [(0, 0)] * rank + [(0, spare)])
    filters = algebra.dense(wider, range(rank + 1)).spread(dims, filters.shape)
    pairs = zip(_taps(windows, first, rank), _taps(filters, first, rank), strict=True)
    return algebra.combine("add", [algebra.contraction(x, weight, rank + 1) for x, weight in pairs])


def convolve(algebra: Algebra, x: View, weight: View, shape: Extents, geometry: Geometry) -> View:
    if _has_few_outputs(weight, shape, geometry):
        return _convolve_by_taps(algebra, x, weight, shape, geometry)
    space = geometry.space("batch positions group outward taps inward", shape, weight.shape)
    result = _over_windows(
        algebra, geometry.windows(algebra, space, x), geometry.filters(space, weight), len(shape) - 2
    )
    return _channels_second(algebra, result, shape)


def _has_few_outputs(weight: View, shape: Extents, geometry: Geometry) -> bool:
    if any(map(is_extent, weight.shape)) or set(geometry.stride) != {1}:
        return False
    outward, inward, taps = weight.shape[0] // geometry.groups, weight.shape[1], math.prod(weight.shape[2:])
    positions = list(map(typical, shape[2:]))
    pixels = (n + (k - 1) * gap for n, k, gap in zip(positions, weight.shape[2:], geometry.dilation, strict=True))
    is_narrow = 2 * outward <= _FEW_CHANNELS <= inward // 2 and outward < outward * taps <= _MAX_GROWTH * inward
    return is_narrow and math.prod(pixels) <= _MAX_WASTE * math.prod(positions)


def _convolve_by_taps(algebra: Algebra, x: View, weight: View, shape: Extents, geometry: Geometry) -> View:
    """Few outputs would leave most of a vector idle. So each pixel gives a term for each tap, and those are added."""
    padded, rank = algebra.pad(x, [(0, 0), (0, 0), *geometry.padding]), len(shape) - 2
    space = geometry.space("batch group outward taps positions inward", shape, weight.shape, positions=padded.shape[2:])
    pixels = space.view(
        padded, batch=[(0, 1)], group=[(1, weight.shape[1])], inward=[(1, 1)], positions=_spatial([1] * rank)
    )
    terms = algebra.contraction(geometry.filters(space, weight), pixels, 1)
    pieces, same = list[View](), terms.shape[:3] + shape[2:]
    moves: list[AxisStride] = [(dim, 1) for dim in (0, 1, 2, *range(3 + rank, 3 + 2 * rank))]
    for tap in np.ndindex(weight.shape[2:]):
        pieces.append(terms.reindex(same, moves, (0, 0, 0, *tap, *map(operator.mul, tap, geometry.dilation))))
    return algebra.reshape(algebra.combine("add", pieces), shape)


def convolve_weight(algebra: Algebra, x: View, y: View, shape: Extents, geometry: Geometry) -> View:
    space = geometry.space("group outward taps inward batch positions", y.shape, shape)
    windows, outputs, rank = geometry.windows(algebra, space, x), geometry.outputs(space, y), len(shape) - 2
    if not _is_depthwise(shape[2:], *windows.shape[1 : rank + 3 : rank + 1]):
        gradient = _channels_second(algebra, algebra.contraction(windows, outputs, rank + 1), shape)
        return algebra.dense(gradient, range(len(shape)))  # as the weights lie, so that one loop updates them
    pairs = zip(_taps(windows, 2, rank), _taps(outputs, 2, rank), np.ndindex(shape[2:]), strict=True)
    pieces = [
        (algebra.contraction(a, b, rank + 1).select([0]), IndexMap(((0, 1),), (0, 0, *tap))) for a, b, tap in pairs
    ]
    return algebra.concat(shape, dtypes.widened(y.dtype), pieces)


class _Phase(NamedTuple):
    """Along one axis, the input positions `first`, `first + stride`, ...: the same taps reach them all.

    Position number j gets tap `first_tap + u * tap_step` from window `window + j - u * window_step`.
    """

    first: int
    length: int
    first_tap: int
    taps: int
    tap_step: int
    window: int
    window_step: int


def _phases(size: int, kernel: int, stride: int, before: int, dilation: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    step = stride // common
    for first in range(min(stride, size)):
        tap = next((tap for tap in range(step) if not (first + before - tap * dilation) % stride), None)
        if tap is not None and tap < kernel:
            window, count = (first + before - tap * dilation) // stride, (size - first + stride - 1) // stride
            yield _Phase(first, count, tap, (kernel - tap + step - 1) // step, step, window, dilation // common)


def _margins(phases: Sequence[_Phase], windows: int) -> tuple[int, int]:
    """How many windows of zeros must be added at each end, for every phase to find all of its own."""
    before = max([0] + [(p.taps - 1) * p.window_step - p.window for p in phases])
    afters = (p.window + p.length - windows for p in phases)
    # One too many costs little. Otherwise each stride in a network would double the plans, for odd and even sizes.
    return before, max([0] + [most(after) if most(after) - least(after) <= 2 else after for after in afters])


def _interleaved(phases: Sequence[_Phase], stride: Extents, lead: int) -> IndexMap:
    axis_strides = tuple(enumerate((1,) * lead + stride))
    return IndexMap(axis_strides, (0,) * lead + tuple(phase.first for phase in phases))


def convolve_input(algebra: Algebra, y: View, weight: View, shape: Extents, geometry: Geometry) -> View:
    """One convolution for each phase of the stride, so that nothing is multiplied by the zeros between samples."""
    stride, dilation, befores = geometry.stride, geometry.dilation, [before for before, _ in geometry.padding]
    axes = [list(_phases(*axis)) for axis in zip(shape[2:], weight.shape[2:], stride, befores, dilation, strict=True)]
    done = typical_product(sum(phase.length * phase.taps for phase in phases) for phases in axes)
    needed = typical_product(y.shape[2:] + weight.shape[2:])
    has_few_channels = typical(weight.shape[1]) < _FEW_CHANNELS <= typical(weight.shape[0]) // geometry.groups
    # `overlap_add` makes a term for each tap, so it needs their number.
    if (done > _MAX_WASTE * needed or has_few_channels) and not any(map(is_extent, weight.shape[2:])):
        space = geometry.space("batch positions taps group inward outward", y.shape, weight.shape)
        patches = algebra.contraction(geometry.outputs(space, y), geometry.filters(space, weight), 1)
        patches = _channels_second(algebra, patches, (*shape[:2], *y.shape[2:], *weight.shape[2:]))
        return overlap_add(algebra, patches, shape, stride, dilation, befores)
    margins = list(map(_margins, axes, y.shape[2:]))
    padded, pieces = geometry.padded(algebra, y, margins, weight.shape[2:]), []
    for phases in itertools.product(*axes):
        counts, taps = [phase.length for phase in phases], [phase.taps for phase in phases]
        space = geometry.space(
            "batch positions group inward taps outward", y.shape, weight.shape, positions=counts, taps=taps
        )
        starts = [0, 0] + [phase.window + before for phase, (before, _) in zip(phases, margins, strict=True)]
        windows = geometry.outputs(space, padded, starts, taps=_spatial([-phase.window_step for phase in phases]))
        filters = geometry.filters(space, weight, [0, 0] + [p.first_tap for p in phases], [p.tap_step for p in phases])
        piece = _channels_second(
            algebra, _over_windows(algebra, windows, filters, len(shape) - 2), (*shape[:2], *counts)
        )
        pieces.append((piece, _interleaved(phases, stride, 2)))
    return algebra.concat(shape, dtypes.widened(y.dtype), pieces)


def overlap_add(
    algebra: Algebra, patches: View, shape: Extents, stride: Extents, dilation: Extents, befores: Sequence[int]
) -> View:
    """The sum of `patches`, (..., *windows, *taps), each at its window, less the first `befores` on each axis."""
    rank, lead = len(stride), len(shape) - len(stride)
    windows, kernel = patches.shape[lead : lead + rank], patches.shape[lead + rank :]
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    same: list[AxisStride] = [(dim, 1) for dim in range(len(shape))]
    if all(count == 1 or span <= step for count, span, step in zip(windows, spans, stride, strict=True)):
        reach = zip(shape[lead:], befores, windows, stride, spans, strict=True)
        padded = (*shape[:lead], *(max(size + before, (n - 1) * s + span) for size, before, n, s, span in reach))
        where = IndexMap((*same[:lead], *enumerate(stride, lead), *enumerate(dilation, lead)), (0,) * len(shape))
        summed = algebra.concat(padded, patches.dtype, [(patches, where)])
        return summed.reindex(shape, same, [0] * lead + list(befores))
    axes = [list(_phases(*axis)) for axis in zip(shape[lead:], kernel, stride, befores, dilation, strict=True)]
    margins = list(map(_margins, axes, windows))
    tap_of, pieces = _padded_taps(algebra, patches, [(0, 0)] * lead + margins + [(0, 0)] * rank), []
    for phases in itertools.product(*axes):
        counts, terms = (*shape[:lead], *(phase.length for phase in phases)), []
        for tap in itertools.product(*(range(phase.taps) for phase in phases)):
            at = [p.window + margin[0] - u * p.window_step for p, margin, u in zip(phases, margins, tap, strict=True)]
            which = [p.first_tap + u * p.tap_step for p, u in zip(phases, tap, strict=True)]
            terms.append(tap_of(counts, same, [0] * lead + at + which))
        pieces.append((algebra.combine("add", terms), _interleaved(phases, stride, lead)))
    return algebra.concat(shape, patches.dtype, pieces)


def _padded_taps(
    algebra: Algebra, view: View, widths: Sequence[tuple[int, int]], needs_zeros: bool = True
) -> Callable[..., View]:
    """`reindex` of the padded view. A pooling's gradient is the same for all taps but for a mask, and is not stored."""
    base = view.base
    if isinstance(base, t.Map) and base.expression.cost <= 1:
        operands = [x.reindex(*view[1:]) for x in base.operands]
        is_where = len(operands) == 3 and base.expression is select(
            *map(operand, range(3), (x.dtype for x in operands))
        )
        is_masked = is_where and operands[2].scalar == 0
        if (is_masked and not operands[1].axis_strides[-1]) or (not needs_zeros and base.expression.op in COMPARISONS):
            parts = [_padded_taps(algebra, x, widths, is_masked and n == 1) for n, x in enumerate(operands)]
            return lambda *where: algebra.like(base, [part(*where) for part in parts])
    dims = [dim for dim, step in enumerate(view.axis_strides) if step or (needs_zeros and widths[dim] != (0, 0))]
    shape = [size + sum(pair) for size, pair in zip(view.shape, widths, strict=True)]
    return algebra.pad(view.select(dims), [widths[dim] for dim in dims]).spread(dims, shape).reindex
