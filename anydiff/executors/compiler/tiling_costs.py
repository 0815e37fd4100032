"""When running launches a tile at a time pays, and how high a tile should be."""

from __future__ import annotations

import math

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import divides, typical, typical_product
from anydiff.executors.compiler.strides import typical_footprint
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tiled_axes import MIN_UNITS, FusionGroup, GroupMember, TiledAxis

MIN_TILES = 8
_MIN_MEMBERS = 16  # of a group whose launches are not large
_MIN_ROWS = 48  # of a contraction in a tile, since each tile reads all of the other operand
_MIN_ROWS_UNCACHED = 192  # the same, if that operand is too large to stay in the cache
_MIN_LOOP_ROWS = 12  # the same in a loop, if that operand stays in the first cache
_MICROTILE_ROWS = 6  # a contraction in a loop has so few rows that a partly filled microtile wastes much
_MIN_RUN = 1024  # elements in a large array's inner dim, or tiling that dim leaves fragments
_MAX_LIGHT_CYCLES, _MIN_CHAIN_CYCLES = 40_000, 10_000  # of a launch in a chain, and of all of them
_PARTIAL_OVERHEAD = 3  # how often a partial reduction passes through the cache


class TilingCosts:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._max_weight_bytes = 2 * target.tile_bytes  # that stay in the cache from one trip to the next

    @property
    def min_bytes(self) -> int:
        """Of a launch, or of a loop over all its trips, that may begin a group."""
        return self.target.tile_bytes // 2

    def max_tiles(self, axis: TiledAxis) -> float:
        """The most tiles that leave a contraction enough rows in each to pay for reading its other operand."""
        launch = axis.launch
        if not isinstance(launch, p.ContractionLaunch):
            return math.inf
        role = next(dims for dims in (launch.batch, launch.rows, launch.columns, launch.inner) if axis.dim in dims)
        if role is launch.batch:
            return launch.typical_extent(role)
        if axis.loop is None and axis.invariant_bytes > self._max_weight_bytes:
            return launch.typical_extent(role) // _MIN_ROWS_UNCACHED
        if axis.loop is None or axis.invariant_bytes > self._max_weight_bytes:
            return launch.typical_extent(role) // _MIN_ROWS
        return launch.typical_extent(role) // (_MIN_LOOP_ROWS * (1 + (axis.invariant_bytes > self.target.first_cache)))

    def pays(self, axis: TiledAxis, tiles: int = MIN_TILES) -> bool:
        """Whether tiling saves more traffic than its partial reductions add, given about this many `tiles`."""
        launch, partial_bytes = axis.launch, sum(typical_footprint(x) * x.dtype.itemsize for x in axis.reductions)
        if _PARTIAL_OVERHEAD * tiles * partial_bytes > axis.tiled_bytes:
            return False
        if not isinstance(launch, p.ContractionLaunch):
            return True
        # Weights that are split between tiles could not stay packed.
        splits_weights = axis.dim in launch.columns and launch.reads[1].buffer.kind == "input"
        return not splits_weights and self.max_tiles(axis) >= MIN_TILES

    def pays_with_no_loop(self, axis: TiledAxis, tiles: int) -> bool:
        """Only a loop excuses fragments: in a [trips, rows, ...] array, a tile of rows is never contiguous."""

        def is_fragmented(view: p.StridedView) -> bool:
            advance, is_large = axis.advance(view), typical_footprint(view) * view.dtype.itemsize > self.min_bytes
            # An input comes from memory, so each tile needs long runs of it.
            is_inner = 0 < typical(advance) < _MIN_RUN * (tiles if view.buffer.kind == "input" else 1)
            return is_large and is_inner and any(step and divides(advance, step) for step in view.strides)

        return self.pays(axis, tiles) and not any(map(is_fragmented, axis.reads + axis.writes))

    def loop_pays(self, group: FusionGroup) -> bool:
        """With large weights and few rows, it is better that each thread keeps a part of the weights in its cache."""
        axes = group.axes
        if any(axis.invariant_bytes > self._max_weight_bytes and self.max_tiles(axis) < 2 for axis in axes):
            return False
        loop = group.members[0].launch
        assert isinstance(loop, p.Loop)
        each_trip = (x for axis in axes for x in axis.launch.reads + axis.launch.writes if axis.advance(x))
        return typical(loop.trips) * sum(typical_footprint(x) * x.dtype.itemsize for x in each_trip) >= self.min_bytes

    def can_share_a_group(self, loop: GroupMember) -> bool:
        """Whether the loop allows enough tiles to be grouped with other launches.

        A group's partial reductions fix its number of tiles, however many threads there are. So few tiles are
        acceptable only if the work is light.
        """
        weight_bytes = max(axis.invariant_bytes for axis in loop.axes)
        min_tiles = MIN_TILES // 2 if weight_bytes <= self.target.first_cache else MIN_TILES
        return weight_bytes <= self._max_weight_bytes and min(map(self.max_tiles, loop.axes)) >= min_tiles

    def is_long(self, group: FusionGroup) -> bool:
        traffic = sum(axis.tiled_bytes for axis in group.axes)
        return len(group.members) >= _MIN_MEMBERS and traffic >= self.target.uncached_bytes

    def is_light(self, axis: TiledAxis) -> bool:
        """Whether the launch is so short that threads would spend much of it waiting for each other."""
        if axis.reductions or axis.invariant_bytes > self._max_weight_bytes or self._cycles(axis) > _MAX_LIGHT_CYCLES:
            return False
        return not isinstance(axis.launch, p.ContractionLaunch) or axis.dim not in axis.launch.columns

    def chain_pays(self, group: FusionGroup) -> bool:
        cycles = sum(map(self._cycles, group.axes))
        return len(group.members) > 2 and typical(group.units) >= 2 * MIN_UNITS and cycles >= _MIN_CHAIN_CYCLES

    def _cycles(self, axis: TiledAxis) -> float:
        view = axis.launch.writes[0]
        vectors = typical_product(view.shape) / self.target.lanes(view.dtype.itemsize)
        return vectors / 2 if isinstance(axis.launch, p.ContractionLaunch) else 4 * vectors

    def height(self, group: FusionGroup) -> int:
        """That of a tile, in the group's units."""
        axes = group.axes
        count = max(-(-max(axis.tiled_bytes for axis in axes) // self.target.tile_bytes), MIN_TILES)
        count = int(min([count, *map(self.max_tiles, axes)]))
        height = -(-typical(group.units) // (count + -count % 4))
        if height > _MICROTILE_ROWS and any(x.loop and isinstance(x.launch, p.ContractionLaunch) for x in axes):
            return round(height / _MICROTILE_ROWS) * _MICROTILE_ROWS
        return height + -height % 16 * (height > 32)  # whole vectors, and whole lines of the cache
