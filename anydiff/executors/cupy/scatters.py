"""Subkernels for scatters. Updates that collide must be applied in order, so they are sorted by where they go.

A pick is one position of the indices. It updates a row of the result, whose columns are done side by side.
"""

from __future__ import annotations

from anydiff.executors.compiler.expressions import combined, register_type
from anydiff.executors.compiler.plan import FusedLoop, StridedView
from anydiff.executors.cupy.fused_loops import CudaLoopWriter, accumulator_dtype
from anydiff.executors.cupy.subkernels import (
    THREADS,
    GpuTarget,
    Subkernel,
    SubkernelWriter,
    ceil_div,
    temporary,
)
from anydiff.ir import dtypes

_CHUNK = 32  # the most picks that one thread goes through
_RUNS_MERGED = 4


def scatter_subkernels(fused: FusedLoop, target: GpuTarget) -> list[Subkernel]:
    scatter = _ScatterWriter(fused, target)
    if scatter.picks <= _CHUNK:
        return [scatter.in_order()]
    keys, order = (temporary(dtypes.int64, scatter.picks) for _ in range(2))
    subkernels, run = [scatter.sorted_in_blocks(keys, order)], THREADS
    while run < scatter.picks:
        merged = temporary(dtypes.int64, scatter.picks), temporary(dtypes.int64, scatter.picks)
        subkernels.append(_merge(fused, run, keys, order, *merged))
        (keys, order), run = merged, run * _RUNS_MERGED
    return subkernels + scatter.by_segments(keys, order)


def _merge(
    fused: FusedLoop, run: int, keys: StridedView, order: StridedView, new_keys: StridedView, new_order: StridedView
) -> Subkernel:
    """Each key's rank among several sorted runs is found by searching them. Of equal keys, earlier runs' go first."""
    writer = SubkernelWriter(fused)
    grid, count, length = writer.each("at", keys.shape[0]), writer.number(keys.shape[0]), writer.word(run)
    old = writer.reading(keys)
    writer.lines += [
        f"const int64_t key = {old}[at], own = at / {length} * {length};",
        f"const int64_t first = at / ({_RUNS_MERGED} * {length}) * ({_RUNS_MERGED} * {length});",
        "I rank = first + at - own;",
        f"for (int64_t low = first; low < {count} && low < first + {_RUNS_MERGED} * {length}; low += {length}) {{",
        f"const I high = low + {length} < {count} ? low + {length} : {count};",
        f"if (low != own) rank += ad_count_below<I>({old}, low, high, key + (low < own));",
        "}",
        f"{writer.writing(new_keys)}[rank] = key, {writer.writing(new_order)}[rank] = {writer.reading(order)}[at];",
    ]
    return writer.subkernel(grid)


class _ScatterWriter:
    def __init__(self, fused: FusedLoop, target: GpuTarget) -> None:
        self._fused, self._target, (self._store,), (self._result,) = fused, target, fused.stores, fused.writes
        dims = list(enumerate(self._result.strides))
        self._along, self._picked = ([dim for dim, stride in dims if bool(stride) == moves] for moves in (True, False))
        self._columns, self.picks = map(self._writer().count, (self._along, self._picked))

    def _writer(self) -> CudaLoopWriter:
        return CudaLoopWriter(self._fused, self._target, may_vectorize=False)

    def _updated(self, writer: CudaLoopWriter, start: str, key: str, value: str) -> str:
        old, new = (f"{array(self._result)}[{start} + {key}]" for array in (writer.reading, writer.writing))
        return f"{new} = {combined(self._store.combiner, self._result.dtype, old, value)};"

    def in_order(self) -> Subkernel:
        writer = self._writer()
        grid = writer.each("column", self._columns)
        writer.locate("column", self._along)
        start = writer.offset_of(self._result)
        writer.lines.append(f"for (I pick = 0; pick < {writer.number(self.picks)}; pick++) {{")
        writer.locate("pick", self._picked)
        update = self._updated(writer, start, writer.moved(self._store.offsets), f"v{self._store.value}")
        writer.lines += [*writer.values(), update, "}"]
        return writer.subkernel(grid)

    def sorted_in_blocks(self, keys: StridedView, order: StridedView) -> Subkernel:
        """A pick's key is its row's offset. Its rank in a block is the number of picks that go before it."""
        writer = self._writer()
        count = writer.number(self.picks)
        writer.lines += [
            "I *const all = (I *)shared;",
            "const I me = threadIdx.x, first = (I)block * AD_THREADS, pick = first + me;",
            f"if (pick < {count}) {{",
        ]
        writer.locate("pick", self._picked)
        writer.lines += [
            *writer.values(),
            f"all[me] = {writer.moved(self._store.offsets)};",
            "}",
            "__syncthreads();",
            f"if (pick >= {count}) return;",
            f"const I key = all[me], others = {count} - first < AD_THREADS ? {count} - first : AD_THREADS;",
            "I rank = first;",
            "for (int other = 0; other < others; other++) rank += all[other] < key + (other < me);",
            f"{writer.writing(keys)}[rank] = key, {writer.writing(order)}[rank] = pick;",
        ]
        return writer.subkernel(ceil_div(self.picks, THREADS), 8 * THREADS)

    def by_segments(self, keys: StridedView, order: StridedView) -> list[Subkernel]:
        """A thread combines a run of equal keys, as far as its chunk goes, and applies the result to the row.

        The first run of a chunk may have begun in the one before. So the results of those runs are kept, and are
        the next level's updates.
        """
        subkernels, stride, updates = [], 1, None
        dtype = accumulator_dtype(self._result.dtype) if self._store.combiner else self._result.dtype
        while True:
            writer, count = self._writer(), ceil_div(self.picks, stride)
            grid, lines = writer.each("thread", count * self._columns), writer.lines
            lines.append(writer.located("thread", ["first", "column"], [count, self._columns]))
            writer.locate("column", self._along)
            start, width = writer.offset_of(self._result), writer.number(self._columns)
            lines += [
                f"const auto key_at = [&](I at) {{ return (I){writer.reading(keys)}[at * {writer.number(stride)}]; }};",
                "const I key = key_at(first);",
                f"if (first % {_CHUNK} && key_at(first - 1) == key) return;",
                f"{register_type(dtype)} acc;",
                "I at = first;",
                "do {",
            ]
            if updates is None:
                lines.append(f"const I pick = {writer.reading(order)}[at];")
                writer.locate("pick", self._picked)
                lines += [*writer.values(), f"const auto next = v{self._store.value};"]
            else:
                lines.append(f"const auto next = {writer.reading(updates)}[at * {width} + column];")
            lines.append(
                f"acc = at == first ? next : ({combined(self._store.combiner, self._result.dtype, 'acc', 'next')});"
            )
            lines.append(f"}} while (++at % {_CHUNK} && at < {writer.number(count)} && key_at(at) == key);")
            if count > _CHUNK:
                updates = temporary(dtype, ceil_div(count, _CHUNK), self._columns)
                kept = f"{writer.writing(updates)}[first / {_CHUNK} * {width} + column]"
                lines.append(f"if (first % {_CHUNK} == 0) {kept} = acc; else")
            lines.append(self._updated(writer, start, "key", "acc"))
            subkernels.append(writer.subkernel(grid))
            if count <= _CHUNK:
                return subkernels
            stride *= _CHUNK
