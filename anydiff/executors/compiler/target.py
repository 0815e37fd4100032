"""What a plan is made for, and the costs that follow from it."""

from __future__ import annotations

from typing import NamedTuple

LINE_BYTES = 64
ALIASING_BYTES = 1024  # lines that are multiples of this apart fall in few of the cache's sets


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int
    first_cache: int  # in bytes, for each core
    second_cache: int
    has_vector_functions: bool = False  # those of the CPU's vector.h
    # Whether a contraction reads float16 and bfloat16 as they are stored. Its result is then float32.
    has_narrow_contractions: bool = False

    @property
    def tile_bytes(self) -> int:
        """The most that one launch should touch in a tile, so that the next still finds it in the cache."""
        return self.second_cache // 4

    @property
    def uncached_bytes(self) -> int:
        """From here up, an array goes to memory and back between the launch that writes it and the next."""
        return 4 * self.second_cache

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize
