"""What a C compiler and this machine offer: vectors, registers, threads and caches."""

from __future__ import annotations

from typing import NamedTuple

from anydiff.executors.compiler.target import Target
from anydiff.support.machine import cache_sizes, thread_count


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    environment: dict[str, str]  # set for the command, besides the process's own
    identity: str  # of the compiler, its flags and the CPU's features
    vector_bytes: int
    registers: int
    has_vector_functions: bool  # those of vector.h
    scheduling: tuple[str, ...]  # gcc's flags for interleaving a fused loop's independent instructions

    @property
    def target(self) -> Target:
        return Target(self.vector_bytes, self.registers, thread_count(), *cache_sizes(), self.has_vector_functions)
