"""Running a fusion group, loops included, one tile of rows at a time.

What one launch writes is then still in the cache when the next reads it, and threads need no barrier in between and
never fetch each other's rows. This fuses a contraction with the work before and after it, the passes of a softmax or a
layer norm with each other, and a recurrent layer with its derivatives.

How a reduction is split between tiles depends on the shapes alone, so results do not depend on the threads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import divides, maximum, typical
from anydiff.executors.compiler.fused_loops import FusedLoopBuilder
from anydiff.executors.compiler.fusion_groups import GroupFinder
from anydiff.executors.compiler.plan import Buffer, Launch, StridedView, dense
from anydiff.executors.compiler.strides import footprint, memory_order
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tiled_axes import MIN_UNITS, FusionGroup, GroupMember, TiledAxis
from anydiff.executors.compiler.tiling_costs import TilingCosts


def tile_launches(plan: p.Plan, target: Target) -> None:
    costs, launches = TilingCosts(target), list(map(_collapsed, plan.launches))
    uses = p.count_uses(launches)

    def tiled(launches: list[Launch]) -> Iterator[Launch]:
        finder = GroupFinder(launches, costs, uses)
        for item in finder.items:
            if isinstance(item, FusionGroup):
                yield from _tile_group(item, finder, costs)
                continue
            for block in () if isinstance(item, p.TileLoop) else item.blocks:
                block[:] = tiled(block)
            yield item

    plan.launches = list(tiled(launches))


def _collapsed(launch: Launch) -> Launch:
    """With each nest of parallel loops as one loop over tiles, which threads share out."""
    axes, body = [], [launch]
    while len(body) == 1 and isinstance(loop := body[0], p.Loop) and loop.is_parallel:
        axes.append(p.TileAxis(loop.trips, loop.windows))
        body = loop.body
    if not axes:
        for block in launch.blocks:
            block[:] = map(_collapsed, block)
        return launch
    for inner in p.all_launches(body):
        inner.is_in_one_part = True
    return p.TileLoop(launch.origins, [], [], axes, body, [])


class _Tiler:
    """Redirects a group's views to one tile: a window of a shared buffer, a private buffer or a partial reduction."""

    def __init__(self, group: FusionGroup, height: int, private: Container[Buffer]) -> None:
        self._group, self._height, self._private = group, height, private
        self._shared: dict[object, Buffer] = {}
        self.count = (group.units + height - 1) // height
        self.windows: list[p.Window] = []
        self.combining: list[p.FusedLoop] = []

    def body(self, units: int) -> list[Launch]:
        """The launches for a tile of this height."""
        self._units, self._own = units, dict[Buffer, Buffer]()
        self._room = units if type(units) is int else self._height
        return [self._member(member) for member in self._group.members] if units else []

    def _member(self, member: GroupMember) -> Launch:
        self._trip_windows: dict[tuple[Buffer, int], p.Window] = {}
        self._rebased: dict[Buffer, StridedView] = {}  # by the storage that it stands for
        body = [axis.tile(self._units, self._group.units, self._moved) for axis in member.axes]
        loop = member.launch
        if not isinstance(loop, p.Loop):
            return body[0]
        reads, writes = (
            [self._rebased[view.buffer.storage] for view in views if view.buffer.storage in self._rebased]
            for views in (loop.reads, loop.writes)
        )
        return dataclasses.replace(loop, reads=reads, writes=writes, windows=[*self._trip_windows.values()], body=body)

    def _moved(self, axis: TiledAxis, view: StridedView) -> StridedView:
        new = self._rebased[view.buffer.storage] = self._in_tile(axis, view)
        if len(view.shape) == len(axis.launch.writes[0].shape):
            return new
        *strides, step = new.strides
        if (new.buffer, step) not in self._trip_windows:
            window = Buffer("window", new.dtype, 0, parent=new.buffer)
            self._trip_windows[new.buffer, step] = p.Window(window, 0, step)
        return StridedView(self._trip_windows[new.buffer, step].buffer, new.offset, new.shape[:-1], tuple(strides))

    def _in_tile(self, axis: TiledAxis, view: StridedView) -> StridedView:
        buffer, each = view.buffer, axis.advance(view) // self._group.units
        if view in axis.reductions:
            return self._partial(axis.launch, view)
        if buffer not in self._private:
            return view._replace(buffer=self._window(buffer, each * self._height))
        # A stride must not shrink to 1: that could choose a kernel which rounds differently.
        period, share = self._group.periods[buffer], maximum(each * self._room, 2)
        if buffer not in self._own:
            size = buffer.size if period is None else -(-buffer.size // period) * share
            self._own[buffer] = Buffer("private", buffer.dtype, size)
        if period is None:
            return view._replace(buffer=self._own[buffer])
        strides = tuple(stride // period * share if divides(period, stride) else stride for stride in view.strides)
        return StridedView(self._own[buffer], view.offset // period * share + view.offset % period, view.shape, strides)

    def _window(self, buffer: Buffer, step: int) -> Buffer:
        if step and (buffer, step) not in self._shared:
            self._shared[buffer, step] = Buffer("window", buffer.dtype, 0, parent=buffer)
            self.windows.append(p.Window(self._shared[buffer, step], 0, step))
        return self._shared[buffer, step] if step else buffer

    def _partial(self, launch: Launch, result: StridedView) -> StridedView:
        dims = [dim for dim in memory_order(result) if result.strides[dim]]
        size, target = footprint(result), result.select(dims)
        is_new = result not in self._shared
        buffer = self._shared.setdefault(result, Buffer("arena", result.dtype, self.count * size))
        parts = dense(buffer, (self.count, *target.shape))
        if is_new:
            written = [view.buffer.home for view in launch.writes]
            combiner = (
                launch.stores[written.index(result.buffer)].combiner if isinstance(launch, p.FusedLoop) else "add"
            )
            builder = FusedLoopBuilder(lambda view: parts, ())
            builder.store(
                target._replace(shape=parts.shape, strides=(0, *target.strides)), p.Store(builder.load(parts), combiner)
            )
            self.combining.append(builder.finish(range(len(parts.shape)), [0]))
            self.combining[-1].origins, self.combining[-1].combines_tiles = launch.origins, True
        strides = dict(zip(dims, parts.strides[1:], strict=True))
        return StridedView(
            self._window(buffer, size), 0, result.shape, tuple(strides.get(d, 0) for d in range(len(result.shape)))
        )


def _tiled(group: FusionGroup, height: int, private: Container[Buffer]) -> tuple[p.TileLoop, list[p.FusedLoop]]:
    """The tile loop, and the launches that combine its partial reductions."""
    tiler = _Tiler(group, height, private)
    left = 0 if divides(height, group.units) else (group.units - 1) % height + 1
    body, last = tiler.body(height), tiler.body(left)
    axis = p.TileAxis(tiler.count, tiler.windows)
    return p.TileLoop(group.members[0].launch.origins, [], [], [axis], body, last), tiler.combining


def _tile_group(group: FusionGroup, finder: GroupFinder, costs: TilingCosts) -> list[Launch]:
    launches, threads = [member.launch for member in group.members], costs.target.threads
    is_one_loop = len(launches) == 1 and isinstance(launches[0], p.Loop)
    if is_one_loop or group.follows_threads:  # a loop alone has no partial reductions either
        count = max(min(threads, typical(group.units) // MIN_UNITS), 1)
        private = finder.only_inside(launches[0].blocks[1] if is_one_loop else launches)
        return [_tiled(group, (group.units + count - 1) // count, private)[0]]
    if len(launches) == 1:
        return launches
    tiles, combining = _tiled(group, costs.height(group), finder.only_inside(launches))
    if typical(tiles.count) < threads and not combining and not any(launch.blocks for launch in launches):
        # The launches themselves can keep more threads busy.
        return [dataclasses.replace(launch, is_in_one_part=True) for launch in launches]
    return [tiles, *combining]
