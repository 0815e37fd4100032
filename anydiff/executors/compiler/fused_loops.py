"""Building a `FusedLoop` from tensors."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Sequence

import numpy as np

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.plan import Buffer, Compute, FusedLoop, Load, Offsets, Store, StridedView
from anydiff.executors.compiler.strides import coalesce, memory_order, with_long_inner_dim, with_long_run_of_rows
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.executors.program import Instruction


class FusedLoopBuilder:
    """Collects a kernel's values. A tensor that is `in_memory` is loaded, and any other is computed."""

    def __init__(self, locate: Callable[[View], StridedView], in_memory: Container[Tensor]) -> None:
        self._locate, self._in_memory = locate, in_memory
        self._numbers: dict[object, int] = {}
        self._values: list[Load | Compute] = []
        self._origins: dict[Instruction, None] = {}
        self._stores: list[Store] = []
        self._writes: list[StridedView] = []
        self.reads: list[StridedView] = []
        self._gathered: dict[StridedView, StridedView] = {}

    @property
    def reads_as_if_in_order(self) -> list[StridedView]:
        return [self._gathered.get(view, view) for view in self.reads]

    def _number(self, value: Load | Compute) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def load(self, strided: StridedView, offsets: Offsets = ()) -> int:
        if (strided, offsets) not in self._numbers:
            self.reads.append(strided)
            self._numbers[strided, offsets] = self._number(Load(len(self.reads) - 1, offsets, strided.dtype))
        return self._numbers[strided, offsets]

    def value(self, view: View) -> int:
        tensor = view.base
        if tensor in self._in_memory:
            return self.load(self._locate(view))
        if tensor not in self._numbers:
            self.note(tensor)
            if isinstance(tensor, t.Gather):
                table, *indices = tensor.operands
                strides = self._locate(
                    table._replace(shape=(2,) * len(indices), axis_strides=tensor.axis_strides)
                ).strides
                rows, offsets, in_order = self.indexed(self._locate(table), indices, strides)
                self._numbers[tensor], self._gathered[rows] = self.load(rows, offsets), in_order
            else:
                assert isinstance(tensor, t.Map)
                operands = tuple(map(self.value, tensor.operands))
                self._numbers[tensor] = self._number(Compute(tensor.expression, operands))
        return self._numbers[tensor]

    def indexed(
        self, rows: StridedView, indices: Sequence[View], strides: Sequence[int], *, scatters: bool = False
    ) -> tuple[StridedView, Offsets, StridedView]:
        """An array that is gathered or scattered, its offsets, and roughly how it is gone through.

        An index that only counts, as on the other axes of `take_along_axis`, becomes a stride. In a scatter it must
        count along a dim of its own, since updates that differ along a dim with a stride are taken never to collide.
        """
        movers = Counter(dim for index in indices for dim, step in enumerate(index.axis_strides) if step)
        offsets, in_order = list[tuple[int, int]](), [0] * len(rows.shape)
        for index, stride in zip(indices, strides, strict=True):
            dims = [dim for dim, step in enumerate(index.axis_strides) if step]
            counts = self._locate(index) if isinstance(index.base, t.Iota) else None
            if counts is not None and (not scatters or [movers[dim] for dim in dims] == [1]):
                steps = (own + count * stride for own, count in zip(rows.strides, counts.strides, strict=True))
                rows = rows._replace(offset=rows.offset + counts.offset * stride, strides=tuple(steps))
                continue
            offsets.append((self.value(index), stride))
            for dim in dims:  # as if it counted up along them
                in_order[dim] = max(in_order[dim], stride, key=typical)
        farthest = (
            own if typical(own) >= typical(x) or not x else x for own, x in zip(rows.strides, in_order, strict=True)
        )
        return rows, tuple(offsets), rows._replace(strides=tuple(farthest))

    def note(self, tensor: Tensor) -> None:
        if tensor.origin is not None:
            self._origins[tensor.origin] = None

    def store(self, strided: StridedView, store: Store) -> None:
        self._writes.append(strided)
        self._stores.append(store)

    def finish(self, order: Sequence[int], reduced: Container[int] = (), *, scatters: bool = False) -> FusedLoop:
        flags = [dim in reduced for dim in order]
        strided_views, kept = coalesce(_in_order(self.reads + self._writes, order), flags)
        order = range(len(kept)) if scatters else with_long_inner_dim(strided_views)
        if kept and flags[kept[order[-1]]]:
            order = with_long_run_of_rows(order, [dim for dim in order if not flags[kept[dim]]], strided_views[0].shape)
        strided_views, count = _in_order(strided_views, order), len(self.reads)
        return FusedLoop(
            list(self._origins),
            strided_views[:count],
            strided_views[count:],
            strided_views[0].shape,
            tuple(flags[kept[dim]] for dim in order),
            self._values,
            self._stores,
            scatters,
        )


def _in_order(strided_views: list[StridedView], order: Sequence[int]) -> list[StridedView]:
    return strided_views if list(order) == sorted(order) else [strided.select(order) for strided in strided_views]


def with_reads(fused: FusedLoop, reads: list[StridedView]) -> FusedLoop:
    """The same loop over other arrays, which may let more of its dims merge."""
    views, kept = coalesce(reads + fused.writes, fused.reduced)
    reads, writes, reduced = views[: len(reads)], views[len(reads) :], tuple(fused.reduced[dim] for dim in kept)
    return dataclasses.replace(fused, reads=reads, writes=writes, shape=views[0].shape, reduced=reduced)


def copy(source: StridedView, target: StridedView, order: Sequence[int], owner: Tensor) -> FusedLoop:
    builder = FusedLoopBuilder(lambda view: source, ())
    builder.note(owner)
    builder.store(target, Store(builder.load(source)))
    return builder.finish(order)


def zeroing(target: StridedView, origins: list[Instruction]) -> FusedLoop:
    zero = Buffer("constant", target.dtype, 1, array=np.zeros((), target.dtype))
    builder = FusedLoopBuilder(lambda view: target, ())
    builder.store(target, Store(builder.load(StridedView(zero, 0, target.shape, (0,) * len(target.shape)))))
    return dataclasses.replace(builder.finish(memory_order(target)), origins=origins)
