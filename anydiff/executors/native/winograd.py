"""Finding the contractions that are 3x3 convolutions or their adjoints, for `winograd.h`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import Extent, Number, divides, least, typical, typical_product
from anydiff.executors.compiler.plan import StridedView
from anydiff.executors.compiler.strides import memory_order
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.blocking import best_width
from anydiff.executors.native.packing import PackedWeightCache

# With fewer, the transforms cost more than the multiplies that they save.
_MIN_CHANNELS = 24
_MIN_TILES, _MIN_TILES_STEADY = 96, 32
_MIN_SIDE = 4


class Convolution(NamedTuple):
    """Each view is over (*items, height, width, filters, 3, 3, *channels). Any other taps count as channels."""

    x: StridedView
    y: StridedView
    weight: StridedView
    items: range
    channels: range

    @property
    def positions(self) -> range:
        return range(self.items.stop, self.items.stop + 2)

    @property
    def filters(self) -> range:
        return range(self.items.stop + 2, self.items.stop + 3)

    @property
    def taps(self) -> range:
        return range(self.items.stop + 3, self.channels.start)

    @property
    def tiles(self) -> Number:
        return self.extent(self.items) * math.prod((size + 1) // 2 for size in self.x.select(self.positions).shape)

    def extent(self, dims: range) -> Number:
        return math.prod(self.x.select(dims).shape)

    def panel_width(self, dims: range, target: Target) -> int:
        return best_width(typical(self.extent(dims)), self.x.dtype.itemsize, target)


@dataclass(eq=False)
class FilterTransform(p.Launch):
    convolution: Convolution


@dataclass(eq=False)
class Winograd(p.Launch):
    """It gives the outputs if its last read is a `FilterTransform`'s result, and otherwise the weight's gradient."""

    convolution: Convolution
    contraction: p.ContractionLaunch  # for the cases that `winograd.h` leaves to it


def use_winograd(plan: p.Plan, target: Target, steady_inputs: Container[int], weight_cache: PackedWeightCache) -> None:
    def replacements(launch: p.Launch) -> Iterator[p.Launch]:
        for block in () if isinstance(launch, p.Loop) and launch.is_parallel else launch.blocks:
            block[:] = [each for inner in block for each in replacements(inner)]
        found = _convolution(launch, target) if isinstance(launch, p.ContractionLaunch) else None
        if found is None:
            yield launch
            return
        assert isinstance(launch, p.ContractionLaunch)
        weight, width = found.weight, found.panel_width(found.filters, target)
        own = weight.select(range(found.filters.start, len(weight.shape)))
        is_steady = weight.buffer.kind == "input" and weight.buffer.index in steady_inputs
        is_steady &= Extent not in map(type, (own.offset, *own.shape, *own.strides))
        if typical(found.tiles) < (_MIN_TILES_STEADY if is_steady else _MIN_TILES) or least(found.tiles) < 1:
            yield launch
            return
        reads = list(launch.reads)
        if weight.buffer is not launch.writes[0].buffer:
            size = 16 * found.extent(found.channels) * ((found.extent(found.filters) + width - 1) // width) * width
            buffer = p.Buffer("arena", weight.dtype, size)
            cached = weight_cache.buffer(("winograd", weight.buffer.index, *own[1:]), buffer) if is_steady else None
            reads.append(p.dense(cached or buffer, (size,)))
            transform = FilterTransform(launch.origins, [own], reads[-1:], found)
            if cached:
                plan.preparation.append(transform)
            else:
                yield transform
        yield Winograd(launch.origins, reads, launch.writes, found, launch, follows_barrier=launch.follows_barrier)

    if target.has_vector_functions:
        plan.launches = [each for launch in plan.launches for each in replacements(launch)]


def _convolution(launch: p.ContractionLaunch, target: Target) -> Convolution | None:
    """Of the three arrays, the input is the one that moves along positions and taps alike."""
    (a, b), (c,) = launch.reads, launch.writes
    if launch.adds or launch.extent(launch.batch) != 1 or a.shape.count(3) < 2:
        return None
    lanes = target.lanes(a.dtype.itemsize)
    roles = [(a, c, b), (b, c, a), (a, b, c), (b, a, c)]
    found = next(filter(None, (_arranged(x, y, weight, lanes) for x, y, weight in roles)), None)
    if found is None or found.weight.buffer is not c.buffer:
        return found
    return found if any(_are_vectors(found.weight, dims, lanes) for dims in (found.channels, found.filters)) else None


def _arranged(x: StridedView, y: StridedView, weight: StridedView, lanes: int) -> Convolution | None:
    dims = [dim for dim in memory_order(x) if x.shape[dim] != 1]
    outer, filters, inner = ([dim for dim in dims if not view.strides[dim]] for view in (weight, x, y))
    pairs = [
        (position, tap)
        for position, tap in itertools.product(outer, inner)
        if x.shape[tap] == 3 and x.strides[tap] in (x.strides[position], -x.strides[position])
        if typical(x.shape[position]) >= _MIN_SIDE
    ][-2:]
    positions, taps = [position for position, _ in pairs], [tap for _, tap in pairs]
    if len({*positions, *taps}) != 4 or len(filters) != 1 or len(outer + filters + inner) != len(dims):
        return None
    items, channels = ([dim for dim in group if dim not in positions + taps] for group in (outer, inner))
    if not _are_vectors(x, channels, lanes) or not _are_vectors(y, filters, lanes):
        return None
    for position, tap in pairs:
        if x.strides[tap] != x.strides[position]:  # as in the input's gradient
            x, weight = _reversed(x, tap), _reversed(weight, tap)
    order = items + positions + filters + taps + channels
    x, y, weight = (view.select(order) for view in (x, y, weight))
    return Convolution(x, y, weight, range(len(items)), range(len(order) - len(channels), len(order)))


def _are_vectors(view: StridedView, dims: Sequence[int], lanes: int) -> bool:
    """Whether the dims are long enough, and each vector's worth of their elements lies side by side."""
    if not dims or typical_product(view.shape[dim] for dim in dims) < _MIN_CHANNELS:
        return False
    return view.strides[dims[-1]] == 1 and (len(dims) == 1 or divides(lanes, view.shape[dims[-1]]))


def _reversed(view: StridedView, dim: int) -> StridedView:
    strides = (*view.strides[:dim], -view.strides[dim], *view.strides[dim + 1 :])
    return view._replace(offset=view.offset + (view.shape[dim] - 1) * view.strides[dim], strides=strides)
