"""Finding the C compiler, and what it and this machine can do."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from anydiff.ir.errors import DeviceError

MOST_THREADS = 256

# No -ffast-math: NaN, infinities and the order of sums all matter.
_FLAGS = ("-std=gnu11", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
_FOR_THIS_CPU = (("-march=native", "-mprefer-vector-width=512"), ("-mcpu=native",), ("-march=native",), ())


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    identity: str  # of the compiler, its flags and the CPU's features
    vector_bytes: int
    registers: int
    has_vector_functions: bool  # those of vector.h


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    has_vector_functions: bool
    threads: int

    @classmethod
    def of(cls, toolchain: Toolchain) -> Target:
        return cls(toolchain.vector_bytes, toolchain.registers, toolchain.has_vector_functions, thread_count())


def find_toolchain() -> Toolchain:
    found = _probe(os.environ.get("ANYDIFF_CC", ""), os.environ.get("ANYDIFF_CFLAGS", ""))
    if isinstance(found, str):
        raise DeviceError(f'the native executor needs a C compiler, but {found}. Install gcc or clang, or use "numpy"')
    return found


@functools.cache
def _probe(chosen: str, extra_flags: str) -> Toolchain | str:
    """The toolchain, or why there is none."""
    candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    problem = f"ANYDIFF_CC={chosen} was not found" if chosen else "none of cc, gcc and clang is on PATH"
    for compiler in (candidate for candidate in candidates if shutil.which(candidate[0])):
        for tuning in [()] if "-march" in extra_flags else _FOR_THIS_CPU:
            command = (*compiler, *_FLAGS, *tuning, *shlex.split(extra_flags))
            # The predefined macros tell the compiler's version and every CPU feature that it will use.
            arguments = [*command, "-dM", "-E", "-x", "c", "-"]
            probe = subprocess.run(
                arguments, input="#include <pthread.h>\n", capture_output=True, text=True, check=False
            )
            if probe.returncode == 0 and "__GNUC__" in probe.stdout:
                macros = probe.stdout
                identity = hashlib.sha256(repr((command, sorted(macros.splitlines()))).encode()).hexdigest()[:24]
                vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
                registers = 32 if vector_bytes == 64 or "__aarch64__" in macros else 16
                return Toolchain(
                    command, identity, vector_bytes, registers, "__AVX2__" in macros and "__FMA__" in macros
                )
            problem = f"{compiler[0]} failed: {probe.stderr.strip()[-300:]}"
    return problem


def thread_count() -> int:
    """The fewest of the cores that the process may use, its cgroup's quota, and `OMP_NUM_THREADS`."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST_THREADS]
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits += [int(asked)] if asked.isdecimal() and int(asked) else []
    return min(limits + cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
