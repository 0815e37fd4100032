"""Allocating a plan's temporary buffers in one arena, so that those never live together share memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from anydiff.executors.compiler.overwriting import reads_before_writing
from anydiff.executors.compiler.plan import Buffer, FusedLoop, Launch, Loop

ALIGNMENT = 64


def allocate(launches: Sequence[Launch], kind: str = "arena") -> tuple[list[Buffer], int]:
    """Give an offset to each buffer of this kind. Returns them, and the bytes that they need."""
    lives = _LiveRanges(kind)
    lives.visit(launches)
    ending: dict[int, list[Buffer]] = defaultdict(list)
    arena, freed_before = _Arena(), 0
    for buffer, (first, last) in lives.spans.items():  # in order of first use
        for moment in range(freed_before, first):
            for finished in ending.pop(moment, ()):
                arena.free(finished.offset, _rounded(finished))
        freed_before = first
        old = next((old for old in ending[first] if _can_replace(lives.launches[first], buffer, old)), None)
        if old is None:
            buffer.offset = arena.take(_rounded(buffer))
        else:  # it is in the cache already
            buffer.offset = old.offset
            ending[first].remove(old)
        ending[last].append(buffer)
    return list(lives.spans), arena.size


def _can_replace(launch: Launch, new: Buffer, old: Buffer) -> bool:
    is_alike = isinstance(launch, FusedLoop) and (new.dtype, new.size) == (old.dtype, old.size)
    sides = {view.buffer.storage for view in launch.reads}, {view.buffer.storage for view in launch.writes}
    return is_alike and old in sides[0] - sides[1] and new not in sides[0] and reads_before_writing(launch, new, old)


def _rounded(buffer: Buffer) -> int:
    # One line more, or arrays whose sizes are powers of two would all fall in the same cache sets.
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT + ALIGNMENT * (buffer.nbytes >= 4096 or not buffer.size)


class _LiveRanges:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.spans: dict[Buffer, tuple[int, int]] = {}
        self.launches: dict[int, Launch] = {}  # by the moment when they begin
        self._now = 0

    def visit(self, launches: Sequence[Launch]) -> set[Buffer]:
        """Returns the buffers that the launches use."""
        used: set[Buffer] = set()
        for launch in launches:
            began = self._now = self._now + 1
            self.launches[began] = launch
            views = launch.reads + launch.writes
            own = [view.buffer.storage for view in views if view.buffer.storage.kind == self._kind]
            self._touch(own)
            inner = set().union(*map(self.visit, launch.blocks))
            self._now += bool(launch.blocks)  # what it uses outlasts the last launch inside it
            if isinstance(launch, Loop):  # what comes from before a loop is needed again on its next trip
                self._touch([buffer for buffer in inner if self.spans[buffer][0] <= began])
            self._touch(own)
            used.update(own, inner)
        return used

    def _touch(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.spans[buffer] = self.spans.get(buffer, (self._now,))[0], self._now


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (offset, size), in order

    def take(self, size: int) -> int:
        fitting = [hole for hole in self._holes if hole[1] >= size]
        if not fitting:
            at_end = self._holes and sum(self._holes[-1]) == self.size
            offset = self._holes.pop()[0] if at_end else self.size
            self.size = offset + size
            return offset
        offset, room = min(fitting, key=lambda hole: hole[1])
        index = bisect.bisect_left(self._holes, (offset, room))
        self._holes[index : index + 1] = [(offset + size, room - size)] if room > size else []
        return offset

    def free(self, offset: int, size: int) -> None:
        index = bisect.bisect_left(self._holes, (offset, size))
        if index < len(self._holes) and self._holes[index][0] == offset + size:
            size += self._holes.pop(index)[1]
        if index and sum(self._holes[index - 1]) == offset:
            index -= 1
            offset, size = self._holes[index][0], size + self._holes.pop(index)[1]
        self._holes.insert(index, (offset, size))
