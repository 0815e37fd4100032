"""Putting tasks that do not depend on each other into one kernel. Most take less time than a launch does."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from anydiff.executors.compiler.plan import Buffer, Launch, Loop, all_launches
from anydiff.executors.cupy.dependences import dependences
from anydiff.executors.cupy.tasks import Target, Task

_MAX_WORDS = 500  # a kernel's arguments may have 4,096 bytes
_MAX_TASKS = 32
_MAX_TAIL = 6
_MAX_SIDE_BY_SIDE_IN_TAIL = 2  # more are quicker in a kernel of their own
_MAX_BYTES_AHEAD = 2**26  # that are filled sooner than in the planner's order, which keeps memory low
_SMALL_BYTES = 2**16
_LEAD = 2  # how many waves before its results are needed a task may run, if it fills more than that


@dataclass(eq=False)
class Wave(Launch):
    """One kernel. Each of `tasks` has its own blocks, and the last block to finish then does the `tail` in order."""

    tasks: list[Task]
    tail: list[Task]


def is_device_only(launch: Launch) -> bool:
    """Whether it can be queued without the host looking at any result."""
    if isinstance(launch, Loop):
        return launch.flag is None and all(map(is_device_only, launch.body))
    return not launch.blocks and not launch.can_fail


def in_waves(launches: Sequence[Launch], target: Target) -> list[Launch]:
    return _Scheduler(launches, target).schedule()


class _Scheduler:
    """List scheduling, by `heights`: the most launches that must follow each, one after another."""

    def __init__(self, launches: Sequence[Launch], target: Target) -> None:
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
            tasks = [number for number in fitting if isinstance(self._launches[number], Task)]
            lone = [n for n in fitting if not isinstance(self._launches[n], Task) and not self._is_scan(n)]
            if tasks and not lone:
                result.append(self._wave(tasks[0], ready))
                continue
            launch = self._alone(lone[0]) if lone else self._merged_scans(fitting)
            for block in launch.blocks:
                block[:] = in_waves(block, self._target)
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

    def _is_large(self, task: Task) -> bool:
        return not task.is_product and task.grid > 8 * self._target.processors

    def _wave(self, leader: int, ready: Sequence[int]) -> Wave:
        chosen: dict[int, Task] = {}
        for number in dict.fromkeys([leader, *ready]):
            task = self._launches[number]
            if len(chosen) == _MAX_TASKS:
                break
            if not isinstance(task, Task) or not self._fits(number):
                continue
            is_due = number <= leader or self._heights[number] >= self._heights[leader] - _LEAD
            together = [task, *chosen.values()]
            # A product's registers would leave a large task too few threads to keep memory busy.
            clashes = any(other.is_product for other in together) and any(map(self._is_large, together))
            has_room = not chosen or _words(together) <= _MAX_WORDS
            if has_room and not clashes and (is_due or self._new_bytes(number) <= _SMALL_BYTES):
                self._take(number)
                chosen[number] = task
        self._finish(chosen)
        tasks = sorted(chosen.values(), key=lambda task: (not task.is_product, task.source))  # the slow ones first
        tail = self._tail(tasks) if sum(task.grid for task in tasks) <= 8 * self._target.processors else []
        return _wave_of(tasks, tail)

    def _tail(self, tasks: Sequence[Task]) -> list[Task]:
        """Tasks of one block, for as long as they are all that the longest chains wait for."""
        tail: list[Task] = []
        while self._ready:
            top = max(self._heights[number] for number in self._ready)
            urgent = sorted(number for number in self._ready if self._heights[number] == top)
            launches = (self._launches[number] for number in urgent if self._fits(number))
            tiny = [x for x in launches if isinstance(x, Task) and x.grid == 1 and not x.is_product]
            room = min(_MAX_SIDE_BY_SIDE_IN_TAIL, _MAX_TAIL - len(tail))
            if not len(urgent) == len(tiny) <= room or _words([*tasks, *tail, *tiny]) > _MAX_WORDS:
                break
            for number in urgent:
                self._take(number)
            self._finish(urgent)
            tail += tiny
        return tail


def _words(tasks: Sequence[Task]) -> int:
    return sum(len(task.words) + 1 for task in tasks)


def _wave_of(tasks: list[Task], tail: list[Task]) -> Wave:
    every = tasks + tail
    origins, reads, writes = (
        list(dict.fromkeys(itertools.chain(*lists)))
        for lists in zip(*((t.origins, t.reads, t.writes) for t in every), strict=True)
    )
    labels = [task.label for task in every if task.label]
    kinds = Counter(kind.partition(" of ")[0] for kind, _ in labels)
    kind = ", ".join(f"{kind} x {count}" if count > 1 else kind for kind, count in kinds.items())
    largest = max(tasks, key=lambda task: (task.is_product, task.grid)).label
    assert largest is not None
    return Wave(origins, reads, writes, tasks, tail, label=(kind, largest[1]) if every[1:] else largest)
