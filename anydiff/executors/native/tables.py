"""Laying out the tables of offsets through which contractions read and write. `tables.c` fills them."""

from __future__ import annotations

import functools
import math

from anydiff.executors.compiler.extents import Number
from anydiff.executors.native.kernels import Source, Table, from_file


@functools.cache
def tables_source() -> Source:
    return from_file("tables.c", {})


class Tables:
    """Tables that lie together, in `length` words."""

    def __init__(self) -> None:
        self.length: Number = 0
        self._starts: dict[Table, Number] = {}
        self._descriptions: list[Number] = []

    @property
    def descriptions(self) -> list[Number]:
        return [*self._descriptions, -1]

    def start(self, table: Table) -> Number:
        if table not in self._starts:
            length = math.prod(table.shape)
            if table.lanes:
                fields = [self.start(table._replace(lanes=0)), length]
                length = length // (8 * table.lanes) + 1
            else:
                fields = [len(table.shape), *(x for dim in zip(table.shape, table.strides, strict=True) for x in dim)]
            self._descriptions += [self.length, table.lanes, *fields]
            self._starts[table], self.length = self.length, self.length + length
        return self._starts[table]
