"""A plan's bytecode, and the instances of it that `runtime.c` runs: one for each set of sizes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import Number, Space
from anydiff.executors.native.formulas import Formulas, formulas_source
from anydiff.executors.native.kernels import Source
from anydiff.executors.native.tables import Tables, tables_source

_HELPER = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Assembly(NamedTuple):
    """What the assembler makes of a plan. Its words and addresses may hold extents."""

    words: list[Number]
    kernels: dict[int, Source]  # by the position of the word for its address
    preparation: int  # where its commands begin
    slot_count: int
    workspace_bytes: Number
    launches: dict[int, p.Launch]  # by the position of their commands
    address: Callable[[p.StridedView], tuple[int, Number]]
    fixed_tables: Tables
    tables: Tables  # those that depend on the sizes


def helper_sources() -> list[Source]:
    return [formulas_source(), tables_source()]


class Instance(NamedTuple):
    words: np.ndarray[Any, Any]
    start: int  # their address
    value: Callable[[Number], int]  # of any of the plan's extents


class Bytecode:
    def __init__(self, assembly: Assembly, addresses: Mapping[Source, int], space: Space, sizes: int) -> None:
        self.assembly = assembly
        self._instantiate, self._fill_tables = (_HELPER(addresses[source]) for source in helper_sources())
        template = [*assembly.words, *assembly.tables.descriptions]
        for position, source in assembly.kernels.items():
            template[position] = addresses[source]
        self._formulas = Formulas(space, sizes)
        self._program = np.array(self._formulas.program(template), np.int64)
        self._program_address, self._length = self._program.ctypes.data, len(template)
        descriptions = np.array(assembly.fixed_tables.descriptions, np.int64)
        self.fixed_tables = self._filled(descriptions.ctypes.data, assembly.fixed_tables.length)

    def instance(self, sizes: Sequence[int]) -> Instance | None:
        """None if the sizes fail one of the plan's guards."""
        count = self._formulas.register_count
        numbers = np.empty(count + self._length, np.int64)
        numbers[: len(sizes)], address = sizes, numbers.ctypes.data
        if not self._instantiate(self._program_address, address):
            return None
        value = functools.partial(self._formulas.value, registers=numbers.data)
        return Instance(numbers[count:], address + 8 * count, value)

    def tables(self, instance: Instance) -> np.ndarray[Any, Any]:
        return self._filled(instance.start + 8 * len(self.assembly.words), instance.value(self.assembly.tables.length))

    def _filled(self, descriptions: int, length: int) -> np.ndarray[Any, Any]:
        tables = np.empty(length, np.int64)
        self._fill_tables(descriptions, tables.ctypes.data)
        return tables
