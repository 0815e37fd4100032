"""Allocating a plan's temporary buffers in one arena, so that those never live together share memory."""

from __future__ import annotations

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anydiff.executors.compiler.extents import Extent, Number, maximum, typical
from anydiff.executors.compiler.overwriting import reads_before_writing, tiles_read_before_writing
from anydiff.executors.compiler.plan import Buffer, Launch, Loop, Plan, TileLoop, all_launches, count_uses

ALIGNMENT = 64
_START = operator.attrgetter("start")


def allocate(plan: Plan) -> None:
    uses = count_uses(plan.launches)
    for loop in [launch for launch in all_launches(plan.launches) if isinstance(launch, TileLoop)]:
        shared = {window.buffer.storage for window in loop.windows}
        for buffer, count in count_uses([loop]).items():
            if buffer.kind == "arena" and count == uses[buffer] and buffer not in shared:
                buffer.kind = "private"
        for body in loop.blocks:
            plan.private_bytes = maximum(plan.private_bytes, _allocate(body, "private")[1])
        # Tiles run in parallel, so every shared buffer is live throughout, unless each tile keeps to a part of its own.
        inner = list(all_launches(loop.body))
        loop.reads = [view for launch in inner for view in launch.reads if view.buffer.storage.kind != "private"]
        loop.writes = [view for launch in inner for view in launch.writes if view.buffer.storage.kind != "private"]
    plan.buffers, plan.arena_bytes = _allocate(plan.launches, "arena")


def _allocate(launches: Sequence[Launch], kind: str) -> tuple[list[Buffer], int]:
    """Give an offset to each buffer of this kind. Returns them, and the bytes that they need."""
    lives = _LiveRanges(kind)
    lives.visit(launches)
    ending: dict[int, list[Buffer]] = defaultdict(list)
    arena, freed_before, regions = _Arena(), 0, dict[Buffer, _Region]()
    for buffer, (first, last) in lives.spans.items():  # in order of first use
        for moment in range(freed_before, first):
            for finished in ending.pop(moment, ()):
                arena.free(regions[finished])
        freed_before = first
        launch, end = lives.launches[first]
        old = next((old for old in ending[end] if _can_replace(launch, buffer, old)), None)
        if old is None:
            regions[buffer] = arena.take(_rounded(buffer))
        else:  # it is in the cache already
            regions[buffer] = regions[old]
            ending[end].remove(old)
        ending[last].append(buffer)
    size = arena.settle()
    for buffer, region in regions.items():
        buffer.offset = region.offset
    return list(lives.spans), size


def _can_replace(launch: Launch, new: Buffer, old: Buffer) -> bool:
    if (new.dtype, new.size) != (old.dtype, old.size):
        return False
    if isinstance(launch, TileLoop):
        return tiles_read_before_writing(launch, new, old)
    sides = {view.buffer.storage for view in launch.reads}, {view.buffer.storage for view in launch.writes}
    return old in sides[0] - sides[1] and new not in sides[0] and reads_before_writing(launch, new, old)


def _rounded(buffer: Buffer) -> int:
    # One line more, or arrays whose sizes are powers of two would all fall in the same cache sets.
    is_spaced = typical(buffer.nbytes) >= 4096 or buffer.size == 0
    return ((buffer.nbytes + ALIGNMENT - 1) // ALIGNMENT + is_spaced) * ALIGNMENT


class _LiveRanges:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.spans: dict[Buffer, tuple[int, int]] = {}
        self.launches: dict[int, tuple[Launch, int]] = {}  # by the moment when they begin, with that when they end
        self._now = 0

    def visit(self, launches: Sequence[Launch]) -> set[Buffer]:
        """Returns the buffers that the launches use."""
        used: set[Buffer] = set()
        for launch in launches:
            began = self._now = self._now + 1
            views = launch.reads + launch.writes
            own = [view.buffer.storage for view in views if view.buffer.storage.kind == self._kind]
            self._touch(own)
            inner = set().union(*map(self.visit, launch.blocks))
            self._now += bool(launch.blocks)  # what it uses outlasts the last launch inside it
            self.launches[began] = launch, self._now
            if isinstance(launch, Loop):  # what comes from before a loop is needed again on its next trip
                self._touch([buffer for buffer in inner if self.spans[buffer][0] <= began])
            self._touch(own)
            used.update(own, inner)
        return used

    def _touch(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.spans[buffer] = self.spans.get(buffer, (self._now,))[0], self._now


@dataclass(eq=False)
class _Region:
    start: int  # at the typical sizes
    size: Number
    below: list[_Region] = field(default_factory=list)  # those that were ever its lower neighbour
    offset: Number = 0

    @property
    def end(self) -> int:
        return self.start + typical(self.size)


class _Arena:
    """Finds the best fits at the typical sizes. At other sizes, the regions keep that order and move up or down."""

    def __init__(self) -> None:
        self._typical_size = 0
        self._holes: list[tuple[int, int]] = []  # (offset, size), in order
        self._live: list[_Region] = []  # in order
        self._regions: list[_Region] = []

    def take(self, size: Number) -> _Region:
        region = _Region(self._fit(typical(size)), size)
        index = bisect.bisect_left(self._live, region.start, key=_START)
        region.below += self._live[max(index - 1, 0) : index]
        for above in self._live[index : index + 1]:
            above.below.append(region)
        self._live.insert(index, region)
        self._regions.append(region)
        return region

    def _fit(self, size: int) -> int:
        fitting = [hole for hole in self._holes if hole[1] >= size]
        if not fitting:
            at_end = self._holes and sum(self._holes[-1]) == self._typical_size
            offset = self._holes.pop()[0] if at_end else self._typical_size
            self._typical_size = offset + size
            return offset
        offset, room = min(fitting, key=lambda hole: hole[1])
        index = bisect.bisect_left(self._holes, (offset, room))
        self._holes[index : index + 1] = [(offset + size, room - size)] if room > size else []
        return offset

    def free(self, region: _Region) -> None:
        del self._live[bisect.bisect_left(self._live, region.start, key=_START)]
        offset, size = region.start, region.end - region.start
        index = bisect.bisect_left(self._holes, (offset, size))
        if index < len(self._holes) and self._holes[index][0] == offset + size:
            size += self._holes.pop(index)[1]
        if index and sum(self._holes[index - 1]) == offset:
            index -= 1
            offset, size = self._holes[index][0], size + self._holes.pop(index)[1]
        self._holes.insert(index, (offset, size))

    def settle(self) -> Number:
        """Gives each region its offset. Returns the arena's size."""
        is_symbolic = any(type(region.size) is Extent for region in self._regions)
        ends: dict[_Region, Number] = {}
        for region in sorted(self._regions, key=_START):
            lowest = functools.reduce(maximum, (ends[other] for other in region.below), 0)
            region.offset = lowest if is_symbolic else region.start
            ends[region] = region.offset + region.size
        covered = {other for region in self._regions for other in region.below}
        return functools.reduce(maximum, (end for region, end in ends.items() if region not in covered), 0)
