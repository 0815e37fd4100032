"""What the code generators hand to the assembler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anydiff.executors.compiler.plan import StridedView

NAME = "AD_THIS_KERNEL"  # stands for a kernel's name in its source, which the name is a hash of
MAX_POINTERS = 512
SCRATCH_BYTES = 1 << 20  # each thread's scratch memory, for blocks of a kernel's operands


class Source(NamedTuple):
    text: str
    # Whether a multiply and an add may be fused. Not in elementwise kernels: a value that two of them
    # compute must have the same bits in both, or `x == max(x)` could be false everywhere.
    contracts: bool = False
    needs: tuple[str, ...] = ()  # functions that it shares with other kernels


def from_file(names: str, macros: Mapping[str, object], contracts: bool = False) -> Source:
    """Several names are separated by spaces."""
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    undefines = "".join(f"#undef {macro.partition('(')[0]}\n" for macro in macros)
    text = "".join(Path(__file__).with_name(name).read_text() for name in names.split())
    return Source(defines + text + undefines, contracts)


def vector_kernel(name: str, type_: str, lanes: int, *, contracts: bool, **macros: object) -> Source:
    """From a file that is written for any type of element and any width of vector."""
    common = {"KERNEL": NAME, "NAME(x)": f"{NAME}_##x", "T": type_, "LANES": lanes}
    return from_file(name, common | macros, contracts)


def zips(lanes: int) -> dict[str, object]:
    """The macros that AD_TRANSPOSE needs."""
    even, odd = (", ".join(str(half * lanes // 2 + i // 2 + i % 2 * lanes) for i in range(lanes)) for half in (0, 1))
    return {"EVEN_ZIP": even, "ODD_ZIP": odd}


def threads_header() -> str:
    return Path(__file__).with_name("threads.h").read_text()


class Workspace(NamedTuple):
    """An offset into the memory that all kernels share for their partial results."""

    offset: int


class Table(NamedTuple):
    """The offset of each element of an array. With `lanes`, whether each vector's worth of those is consecutive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lanes: int = 0


def table_of(view: StridedView, dims: Sequence[int], lanes: int = 0) -> Table:
    return Table(*view.select(dims)[2:], lanes)


class KernelCall(NamedTuple):
    source: Source
    pointers: list[StridedView | Workspace | Table]
    sizes: Sequence[int]
    tasks: int = 1
    work: float = 0  # in cycles, roughly
    workspace_bytes: int = 0  # if not 0, the kernel is called again to combine its partial results
    callees: Sequence[Source] = ()  # their addresses come before the sizes


# Below this many cycles a thread, handing work over costs more than it saves.
MIN_SHARE = 4000
_MIN_TASK = 40_000
_MAX_TASKS_A_THREAD = 8


def threads_for(work: float, max_threads: int) -> int:
    return max(min(max_threads, int(work // MIN_SHARE)), 1)


def task_count(work: float, threads: int) -> int:
    """Several tasks a thread, if each is still long, so that one that is held up leaves its last to the others."""
    threads = threads_for(work, threads)
    return threads * max(min(int(work // (threads * _MIN_TASK)), _MAX_TASKS_A_THREAD), 1) if threads > 1 else 1
