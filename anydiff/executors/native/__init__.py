"""The native executor: plans written as C, compiled on this machine, and run without the GIL."""

from __future__ import annotations

from anydiff.executors.compiler.stages import Backend, in_stages
from anydiff.executors.native.probe import find_toolchain
from anydiff.executors.native.running import NativeExecutable, warn_of_numpy
from anydiff.executors.requests import CompileRequest, Executable
from anydiff.support.errors import DeviceError


def compile_request(request: CompileRequest, may_interpret: bool = False) -> Executable:
    return in_stages(request, Backend(NativeExecutable, may_interpret=may_interpret))


def is_available() -> bool:
    """Whether there is a compiler. If not, the first call warns."""
    try:
        find_toolchain()
    except DeviceError as error:
        warn_of_numpy(str(error))
        return False
    return True
