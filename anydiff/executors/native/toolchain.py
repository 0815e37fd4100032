"""What a C compiler and this machine offer: vectors and cores."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

MOST_THREADS = 256


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    environment: dict[str, str]  # set for the command, besides the process's own
    identity: str  # of the compiler, its flags and the CPU's features
    vector_bytes: int
    registers: int
    has_vector_functions: bool  # those of vector.h


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    has_vector_functions: bool
    threads: int

    @property
    def vector_lanes(self) -> int:
        """Of the vectors of vector.h, or 0."""
        return self.vector_bytes // 4 * self.has_vector_functions

    @classmethod
    def of(cls, toolchain: Toolchain) -> Target:
        return cls(toolchain.vector_bytes, toolchain.registers, toolchain.has_vector_functions, thread_count())


def thread_count() -> int:
    """The fewest of the cores that the process may use, its cgroup's quota, and `OMP_NUM_THREADS`."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST_THREADS]
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits += [int(asked)] if asked.isdecimal() and int(asked) else []
    return min(limits + cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@functools.cache
def cgroup_quotas(root: Path, membership: Path) -> list[int]:
    """In whole cores: those of the process's cgroup and its ancestors (version 2), or of its container (version 1)."""
    own = next((line[3:].lstrip("/") for line in _words(membership) if line.startswith("0::")), "")
    pairs = [_words(root / folder / "cpu.max") for folder in (Path(own), *Path(own).parents)]
    pairs.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    return [math.ceil(int(p[0]) / int(p[1])) for p in pairs if len(p) == 2 and p[0].isdecimal() and int(p[0])]
