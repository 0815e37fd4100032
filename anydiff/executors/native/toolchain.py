"""Finding the C compiler and its cache, and what it and this machine can do."""

from __future__ import annotations

import atexit
import functools
import hashlib
import importlib.util
import math
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

from anydiff.ir.errors import DeviceError

MOST_THREADS = 256

# No -ffast-math: NaN, infinities and the order of sums all matter.
_FLAGS = ("-std=gnu11", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
_FOR_THIS_CPU = (("-march=native", "-mprefer-vector-width=512"), ("-mcpu=native",), ("-march=native",), ())
_COMPILERS = [["cc"], ["gcc"], ["clang"], ["ziglang"]]
# Unlike clang, zig adds debug information and checks, and keeps a register that tiles need.
_ZIG_FLAGS = ("-g0", "-fno-sanitize=undefined", "-fno-stack-protector", "-fomit-frame-pointer")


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

    @property
    def vector_lanes(self) -> int:
        """Of the vectors of vector.h, or 0."""
        return self.vector_bytes // 4 * self.has_vector_functions

    @classmethod
    def of(cls, toolchain: Toolchain) -> Target:
        return cls(toolchain.vector_bytes, toolchain.registers, toolchain.has_vector_functions, thread_count())


def find_toolchain() -> Toolchain:
    found = _probe(*(os.environ.get(name, "").strip() for name in ("ANYDIFF_CC", "ANYDIFF_CFLAGS")))
    if isinstance(found, str):
        raise DeviceError(
            f"the native executor needs a C compiler, but {found}. Install gcc or clang, or anydiff's extra "
            '`compiler` (pip install ziglang), or use "numpy"'
        )
    return found


@functools.cache
def _probe(chosen: str, extra_flags: str) -> Toolchain | str:
    """The toolchain, or why there is none."""
    try:
        candidates, extra = [shlex.split(chosen)] if chosen else _COMPILERS, shlex.split(extra_flags)
    except ValueError as error:
        return f"ANYDIFF_CC or ANYDIFF_CFLAGS cannot be read: {str(error).lower()}"
    problem = f"ANYDIFF_CC={chosen} was not found" if chosen else "none of cc, gcc and clang is on PATH"
    for name, *options in candidates:
        compiler = _zig() if name == "ziglang" else (name,) if shutil.which(name) else None
        if compiler is None:
            continue
        if name == "ziglang":
            extra = [_as_zig_spells(flag) for flag in extra]
        for tuning in [()] if "-march" in extra_flags else _FOR_THIS_CPU:
            flags = (*options, *_FLAGS, *tuning, *extra)
            try:
                return _described((*compiler, *flags), (name, *flags))
            except (OSError, DeviceError) as error:
                problem = f"{name} failed: {error}"
    return problem


def _described(command: tuple[str, ...], key: tuple[str, ...]) -> Toolchain:
    """`key` is the command without the paths that may change from one process to the next."""
    # The predefined macros tell the compiler's version and every CPU feature that it will use.
    arguments, source = [*command, "-dM", "-E", "-x", "c", "-"], "#include <pthread.h>\n"
    probe = subprocess.run(arguments, input=source, capture_output=True, text=True, errors="replace", check=False)
    macros = probe.stdout
    if probe.returncode or "__GNUC__" not in macros:
        raise DeviceError(probe.stderr.strip()[-300:] or "it is not like gcc or clang")
    identity = hashlib.sha256(repr((key, sorted(macros.splitlines()))).encode()).hexdigest()[:24]
    vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
    registers = 32 if vector_bytes == 64 or "__aarch64__" in macros else 16
    return Toolchain(command, identity, vector_bytes, registers, "__AVX2__" in macros and "__FMA__" in macros)


def _zig() -> tuple[str, ...] | None:
    """The command for the clang inside the package `ziglang`, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    # Left to itself, zig writes to the home folder, and fails if it cannot.
    folder = cache_folder(os.environ.get("ANYDIFF_CACHE_DIR", ""), "zig")
    caches = (f"ZIG_GLOBAL_CACHE_DIR={folder}", f"ZIG_LOCAL_CACHE_DIR={folder}")
    return ("/usr/bin/env", *caches, str(Path(package.origin).with_name("zig")), "cc", *_ZIG_FLAGS)


def _as_zig_spells(flag: str) -> str:
    return "-march=" + flag.removeprefix("-march=").replace("-", "_") if flag.startswith("-march=") else flag


@functools.cache
def cache_folder(chosen: str, name: str) -> Path:
    """A folder in the cache, or a temporary one if that cannot be written, or others could put code in it."""
    try:
        # With no home folder, new versions of platformdirs raise RuntimeError, and old ones leave the "~".
        folder = Path(chosen or platformdirs.user_cache_dir("anydiff"), name).expanduser().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022:
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    except (OSError, RuntimeError):
        pass
    folder, owner = Path(tempfile.mkdtemp(prefix="anydiff-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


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
