"""What a C compiler and this machine offer: vectors, cores, and a folder to keep compiled code in."""

from __future__ import annotations

import atexit
import functools
import math
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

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


@functools.cache
def cache_folder(chosen: str, name: str) -> Path:
    """A folder in the cache, or a temporary one if that cannot be written, or others could put code in it."""
    try:
        # With no home folder, new versions of platformdirs raise RuntimeError, and old ones leave the "~".
        folder = Path(chosen or platformdirs.user_cache_dir("anydiff"), name).expanduser().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            trial = folder / secrets.token_hex(8)  # on Windows, `tempfile` answers a refusal by trying more names
            trial.touch()
            trial.unlink()
            return folder
    except (OSError, RuntimeError):
        pass
    folder, owner = Path(tempfile.mkdtemp(prefix="anydiff-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def _is_private(folder: Path) -> bool:
    if not hasattr(os, "getuid"):  # Windows has access lists instead, and its `stat` says nothing of them
        return True
    return folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022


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
