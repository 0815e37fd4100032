"""The native executor: plans written as C, compiled on this machine, and run without the GIL."""

from __future__ import annotations

import functools

from anydiff.executors.jobs import Executable, Job
from anydiff.executors.native.probe import find_toolchain
from anydiff.executors.native.running import Compiled
from anydiff.executors.stages import Backend, in_stages
from anydiff.ir.errors import DeviceError
from anydiff.ir.source import warn


def compile_job(job: Job) -> Executable:
    return in_stages(job, Backend(Compiled))


def is_available() -> bool:
    """Whether there is a compiler. If not, the first call warns."""
    try:
        find_toolchain()
    except DeviceError as error:
        _warn_once(str(error))
        return False
    return True


@functools.cache
def _warn_once(reason: str) -> None:
    warn(f"running on NumPy, which is much slower: {reason}")
