"""The cores, their caches and the memory that this process may use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from anydiff.support.errors import TooLargeError

MAX_THREADS = 256
_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_count() -> int:
    """The fewest of the cores that the process may use, its cgroup's quota, and `OMP_NUM_THREADS`."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS]
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits += [int(asked)] if asked.isdecimal() and int(asked) else []
    return min(limits + cpu_quotas(*_CGROUPS))


@functools.cache
def cache_sizes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> tuple[int, int]:
    """A core's first and second data caches, in bytes. Only Linux is asked; elsewhere they are typical ones."""
    found = {"1": 32 << 10, "2": 1 << 20}
    for cache in folder.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and int(size.removesuffix("K")):
                found[level] = int(size.removesuffix("K")) << 10
    return found["1"], found["2"]


@functools.cache
def memory_limit() -> int:
    """The least of the machine's memory and its cgroups' limits, in bytes."""
    return min([_machine_bytes(), *memory_limits(*_CGROUPS)])


def require_memory(size: int, what: str = "this run") -> None:
    """Linux would grant too much, and then kill the process when it is written to."""
    _require(size, memory_limit(), what + " needs {}, but this process may use {} of memory")


def require_within(size: int, limit: int | None) -> None:
    """`limit` is the user's."""
    _require(size, limit or size, "this run needs {} of working memory, but memory_limit is {}")


def _require(size: int, limit: int, message: str) -> None:
    if size > limit:
        error = TooLargeError(message.format(_show(size), _show(limit)))
        error.share = size / limit
        raise error


def _show(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / unit:,.1f} {name}"


def _machine_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def cpu_quotas(root: Path, membership: Path) -> list[int]:
    """In whole cores."""
    found = _cgroup_limits(root, membership, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return [math.ceil(quota / period) for quota, period in found]


def memory_limits(root: Path, membership: Path) -> list[int]:
    return [limit for (limit,) in _cgroup_limits(root, membership, "memory", ["memory.max"], ["memory.limit_in_bytes"])]


def _cgroup_limits(
    root: Path, membership: Path, controller: str, new: list[str], old: list[str]
) -> Iterator[list[int]]:
    """The numbers in the files of the process's cgroup and its ancestors: `new` in version 2, and `old` in 1."""
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own, (top, names) = Path(path.lstrip("/")), (root / controller, old) if controllers else (root, new)
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # without a limit, it says "max" or -1
                    numbers = [int(word) for name in names for word in (top / folder / name).read_text().split()]
                    yield from [numbers] if min(numbers) > 0 else []
