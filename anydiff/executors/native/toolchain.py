"""What a C compiler and this machine offer: vectors, registers and threads."""

from __future__ import annotations

from typing import NamedTuple

from anydiff.support.machine import thread_count


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    environment: dict[str, str]  # set for the command, besides the process's own
    identity: str  # of the compiler, its flags and the CPU's features
    vector_bytes: int
    registers: int
    has_vector_functions: bool  # those of vector.h


class CpuTarget(NamedTuple):
    vector_bytes: int
    registers: int
    has_vector_functions: bool
    threads: int

    @classmethod
    def of(cls, toolchain: Toolchain) -> CpuTarget:
        return cls(toolchain.vector_bytes, toolchain.registers, toolchain.has_vector_functions, thread_count())
