"""What the code generators hand to the assembler."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.planner.plan import Strided

NAME = "AD_THIS_KERNEL"  # stands for a kernel's name in its source, which the name is a hash of
SCRATCH_BYTES = 1 << 19  # for each thread


class Source(NamedTuple):
    text: str
    # Whether a multiply and an add may be fused. Not in elementwise kernels: a value that two of them
    # compute must have the same bits in both, or `x == max(x)` could be false everywhere.
    contracts: bool = False


class Workspace(NamedTuple):
    """A place in the memory that all kernels share for their partial results."""

    offset: int


class Call(NamedTuple):
    source: Source
    pointers: list[Strided | Workspace | np.ndarray[Any, Any]]
    sizes: list[int]
    tasks: int = 1
    work: float = 0  # in cycles, roughly
    workspace_bytes: int = 0  # if not 0, the kernel is called again to combine its partial results


# Below this many cycles a thread, handing work over costs more than it saves.
LEAST_SHARE = 4000
_LEAST_TASK = 40_000
_MOST_TASKS_A_THREAD = 8


def task_count(work: float, threads: int) -> int:
    """Several tasks a thread, if each is still long, so that one that is held up leaves its last to the others."""
    threads = max(min(threads, int(work // LEAST_SHARE)), 1)
    return threads * max(min(int(work // (threads * _LEAST_TASK)), _MOST_TASKS_A_THREAD), 1) if threads > 1 else 1
