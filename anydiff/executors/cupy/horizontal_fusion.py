"""Horizontal fusion: independent subkernels share one combo kernel, since most take less time than a launch does."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from anydiff.executors.compiler.plan import Buffer, Launch, Loop, all_launches
from anydiff.executors.cupy.dependences import dependences
from anydiff.executors.cupy.subkernels import GpuTarget, Subkernel

_MAX_WORDS = 500  # a kernel's arguments may have 4,096 bytes
_MAX_SUBKERNELS = 32
_MAX_EPILOGUE = 6
_MAX_INDEPENDENT_IN_EPILOGUE = 2  # more are quicker in a kernel of their own
_MAX_BYTES_AHEAD = 2**26  # that are filled sooner than in the compiler's order, which keeps memory low
_SMALL_BYTES = 2**16
_LEAD = 2  # how many launches early a subkernel may run, if it fills more than that


@dataclass(eq=False)
class ComboKernel(Launch):
    """One kernel. Each of `subkernels` has its own blocks. The last block to finish runs the `epilogue` in order."""

    subkernels: list[Subkernel]
    epilogue: list[Subkernel]


def is_device_only(launch: Launch) -> bool:
    """Whether it can be queued without the host looking at any result."""
    if isinstance(launch, Loop):
        return launch.flag is None and all(map(is_device_only, launch.body))
    return not launch.blocks and not launch.can_fail


def fuse_horizontally(launches: Sequence[Launch], target: GpuTarget) -> list[Launch]:
    return _ComboScheduler(launches, target).schedule()


class _ComboScheduler:
    """List scheduling, by `heights`: the most launches that must follow each, one after another."""

    def __init__(self, launches: Sequence[Launch], target: GpuTarget) -> None:
        self._launches, self._target, needs = launches, target, dependences(launches)
        self._waiting, self._users = list(map(len, needs)), [list[int]() for _ in launches]
        self._heights = [0] * len(launches)
        for number in reversed(range(len(launches))):
            for needed in needs[number]:
                self._users[needed].append(number)
                self._heights[needed] = max(self._heights[needed], self._heights[number] + 1)
        self._ready = {number for number, count in enumerate(self._waiting) if not count}
        self._written = [
            {x.buffer.storage for inner in all_launches([launch]) for x in inner.writes} for launch in launches
        ]
        self._begun: set[Buffer] = set()
        self._oldest, self._bytes_ahead = 0, 0
        self._ahead: dict[int, int] = {}  # the bytes of each launch that was taken before the oldest

    def _new_bytes(self, number: int) -> int:
        return sum(buffer.nbytes for buffer in self._written[number] - self._begun if buffer.kind == "arena")

    def _fits(self, number: int) -> bool:
        return number == self._oldest or self._bytes_ahead + self._new_bytes(number) <= _MAX_BYTES_AHEAD

    def _take(self, number: int) -> None:
        self._ready.remove(number)
        self._ahead[number] = self._new_bytes(number)
        self._bytes_ahead += self._ahead[number]
        self._begun |= self._written[number]
        while self._oldest in self._ahead:
            self._bytes_ahead -= self._ahead.pop(self._oldest)
            self._oldest += 1

    def _finish(self, numbers: Iterable[int]) -> None:
        for user in (user for number in numbers for user in self._users[number]):
            self._waiting[user] -= 1
            if not self._waiting[user]:
                self._ready.add(user)

    def _by_urgency(self) -> list[int]:
        return sorted(self._ready, key=lambda number: (-self._heights[number], number))

    def _is_scan(self, number: int) -> bool:
        return isinstance(self._launches[number], Loop) and is_device_only(self._launches[number])

    def schedule(self) -> list[Launch]:
        """Scans wait until nothing else can run, so that those with the same trips can become one."""
        result: list[Launch] = []
        while self._ready:
            ready = self._by_urgency()
            fitting = list(filter(self._fits, ready))
            subkernels = [number for number in fitting if isinstance(self._launches[number], Subkernel)]
            lone = [n for n in fitting if not isinstance(self._launches[n], Subkernel) and not self._is_scan(n)]
            if subkernels and not lone:
                result.append(self._combo(subkernels[0], ready))
                continue
            launch = self._alone(lone[0]) if lone else self._merged_scans(fitting)
            for block in launch.blocks:
                block[:] = fuse_horizontally(block, self._target)
            result.append(launch)
        return result

    def _alone(self, number: int) -> Launch:
        self._take(number)
        self._finish([number])
        return self._launches[number]

    def _merged_scans(self, numbers: Sequence[int]) -> Loop:
        loops = {number: loop for number in numbers if isinstance(loop := self._launches[number], Loop)}
        merged, taken = Loop([], [], [], [], [], loops[numbers[0]].trips, [], None), []
        for number, loop in loops.items():
            if loop.trips == merged.trips and self._fits(number):
                self._take(number)
                taken.append(number)
                for field in ("origins", "reads", "writes", "windows", "body"):
                    getattr(merged, field).extend(getattr(loop, field))
        self._finish(taken)
        return merged

    def _is_large(self, subkernel: Subkernel) -> bool:
        return not subkernel.is_contraction and subkernel.grid > 8 * self._target.processors

    def _combo(self, leader: int, ready: Sequence[int]) -> ComboKernel:
        chosen: dict[int, Subkernel] = {}
        for number in dict.fromkeys([leader, *ready]):
            subkernel = self._launches[number]
            if len(chosen) == _MAX_SUBKERNELS:
                break
            if not isinstance(subkernel, Subkernel) or not self._fits(number):
                continue
            is_due = number <= leader or self._heights[number] >= self._heights[leader] - _LEAD
            together = [subkernel, *chosen.values()]
            # A contraction's registers would leave a large subkernel too few threads to keep memory busy.
            clashes = any(other.is_contraction for other in together) and any(map(self._is_large, together))
            has_room = not chosen or _words(together) <= _MAX_WORDS
            if has_room and not clashes and (is_due or self._new_bytes(number) <= _SMALL_BYTES):
                self._take(number)
                chosen[number] = subkernel
        self._finish(chosen)
        subkernels = sorted(
            chosen.values(), key=lambda subkernel: (not subkernel.is_contraction, subkernel.source)
        )  # the slow ones first
        epilogue = (
            self._epilogue(subkernels)
            if sum(subkernel.grid for subkernel in subkernels) <= 8 * self._target.processors
            else []
        )
        return _combo_of(subkernels, epilogue)

    def _epilogue(self, subkernels: Sequence[Subkernel]) -> list[Subkernel]:
        """Subkernels of one block, for as long as nothing else is on the critical path."""
        epilogue: list[Subkernel] = []
        while self._ready:
            top = max(self._heights[number] for number in self._ready)
            urgent = sorted(number for number in self._ready if self._heights[number] == top)
            launches = (self._launches[number] for number in urgent if self._fits(number))
            tiny = [x for x in launches if isinstance(x, Subkernel) and x.grid == 1 and not x.is_contraction]
            room = min(_MAX_INDEPENDENT_IN_EPILOGUE, _MAX_EPILOGUE - len(epilogue))
            if not len(urgent) == len(tiny) <= room or _words([*subkernels, *epilogue, *tiny]) > _MAX_WORDS:
                break
            for number in urgent:
                self._take(number)
            self._finish(urgent)
            epilogue += tiny
        return epilogue


def _words(subkernels: Sequence[Subkernel]) -> int:
    return sum(len(subkernel.words) + 1 for subkernel in subkernels)


def _combo_of(subkernels: list[Subkernel], epilogue: list[Subkernel]) -> ComboKernel:
    every = subkernels + epilogue
    origins, reads, writes = (
        list(dict.fromkeys(itertools.chain(*lists)))
        for lists in zip(*((t.origins, t.reads, t.writes) for t in every), strict=True)
    )
    labels = [subkernel.label for subkernel in every if subkernel.label]
    kinds = Counter(kind.partition(" of ")[0] for kind, _ in labels)
    kind = ", ".join(f"{kind} x {count}" if count > 1 else kind for kind, count in kinds.items())
    largest = max(subkernels, key=lambda subkernel: (subkernel.is_contraction, subkernel.grid)).label
    assert largest is not None
    return ComboKernel(origins, reads, writes, subkernels, epilogue, label=(kind, largest[1]) if every[1:] else largest)
