"""Refusing what cannot fit in memory. Linux would grant it, and then kill the process when it is written to."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

from anydiff.executors.program import Bindings, Program, Value
from anydiff.ir import forms
from anydiff.ir.errors import DeviceError, ShapeError

# The kernels of the other forms may return views, which take no room however large they are.
_ALLOCATING = (
    forms.Pointwise,
    forms.Convert,
    forms.MatMul,
    forms.Convolution,
    forms.Gather,
    forms.Scatter,
    forms.Place,
    forms.Iota,
)


def require_memory(size: int, what: str = "this run") -> None:
    limit = memory_limit()
    if size > limit:
        raise DeviceError(f"{what} needs {_show(size)}, but this process may use {_show(limit)} of memory")


def _show(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


@functools.cache
def memory_limit() -> int:
    """The least of the machine's memory and its cgroups' limits, in bytes."""
    return min([_machine_bytes(), *cgroup_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def _machine_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup_limits(root: Path, membership: Path) -> list[int]:
    """Those of the process's cgroup and its ancestors, in either version."""
    files, limits = list[Path](), []
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            if not controllers:
                files += [root / folder / "memory.max" for folder in (own, *own.parents)]
            elif "memory" in controllers.split(","):
                files += [root / "memory" / folder / "memory.limit_in_bytes" for folder in (own, *own.parents)]
    for file in files:
        with suppress(OSError, ValueError):  # it says "max" if there is no limit
            limits.append(int(file.read_text()))
    return limits


def least_bytes_interpreted(program: Program, sizes: Bindings) -> int:
    """What the NumPy executor is sure to hold at once. Kernels' temporaries and bodies come on top of it."""

    def size_of(value: Value) -> int:
        try:
            shape = value.type.substitute(sizes).shape
        except ShapeError:  # the interpreter will say where
            return 0
        return math.prod(size if isinstance(size, int) else 0 for size in shape) * value.type.dtype.itemsize

    live: dict[Value, int] = {}
    held = peak = 0
    for step, finished in zip(program.steps, program.last_uses, strict=True):
        allocates = isinstance(step.form, _ALLOCATING) or step.form == forms.Control("scan")
        for value in step.outputs[step.carries :] if allocates else ():
            live[value] = size_of(value)
            held += live[value]
        peak = max(peak, held)
        held -= sum(live.pop(value, 0) for value in finished)
    return max(peak, held + sum(map(size_of, program.outputs)))  # results are copied
