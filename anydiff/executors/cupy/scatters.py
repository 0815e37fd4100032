"""Tasks for scatters. Updates that collide must be applied in order, so they are sorted by where they go.

A pick is one position of the indices. It updates a row of the result, whose columns are done side by side.
"""

from __future__ import annotations

from anydiff.executors.compiler.expressions import register_type
from anydiff.executors.compiler.plan import Strided, Sweep
from anydiff.executors.cupy.sweeps import SweepWriter, total_dtype
from anydiff.executors.cupy.tasks import THREADS, Target, Task, Writer, combined, rounded_up, temporary
from anydiff.ir import dtypes

_CHUNK = 32  # the most picks that one thread goes through
_RUNS_MERGED = 4


def scatter_tasks(sweep: Sweep, target: Target) -> list[Task]:
    scatter = _Scatter(sweep, target)
    if scatter.picks <= _CHUNK:
        return [scatter.in_order()]
    keys, order = (temporary(dtypes.int64, scatter.picks) for _ in range(2))
    tasks, run = [scatter.sorted_in_blocks(keys, order)], THREADS
    while run < scatter.picks:
        merged = temporary(dtypes.int64, scatter.picks), temporary(dtypes.int64, scatter.picks)
        tasks.append(_merge(sweep, run, keys, order, *merged))
        (keys, order), run = merged, run * _RUNS_MERGED
    return tasks + scatter.by_segments(keys, order)


def _merge(sweep: Sweep, run: int, keys: Strided, order: Strided, new_keys: Strided, new_order: Strided) -> Task:
    """Each key's place among several sorted runs is found by searching them. Of equal keys, earlier runs' go first."""
    writer = Writer(sweep)
    grid, count, length = writer.each("at", keys.shape[0]), writer.number(keys.shape[0]), writer.word(run)
    old = writer.reading(keys)
    writer.lines += [
        f"const int64_t key = {old}[at], own = at / {length} * {length};",
        f"const int64_t first = at / ({_RUNS_MERGED} * {length}) * ({_RUNS_MERGED} * {length});",
        "I place = first + at - own;",
        f"for (int64_t low = first; low < {count} && low < first + {_RUNS_MERGED} * {length}; low += {length}) {{",
        f"const I high = low + {length} < {count} ? low + {length} : {count};",
        f"if (low != own) place += ad_count_below<I>({old}, low, high, key + (low < own));",
        "}",
        f"{writer.writing(new_keys)}[place] = key, {writer.writing(new_order)}[place] = {writer.reading(order)}[at];",
    ]
    return writer.task(grid)


class _Scatter:
    def __init__(self, sweep: Sweep, target: Target) -> None:
        self._sweep, self._target, (self._store,), (self._result,) = sweep, target, sweep.stores, sweep.writes
        dims = list(enumerate(self._result.strides))
        self._along, self._picked = ([dim for dim, stride in dims if bool(stride) == moves] for moves in (True, False))
        self._columns, self.picks = map(self._writer().count, (self._along, self._picked))

    def _writer(self) -> SweepWriter:
        return SweepWriter(self._sweep, self._target, may_pack=False)

    def _updated(self, writer: SweepWriter, start: str, key: str, value: str) -> str:
        old, new = (f"{array(self._result)}[{start} + {key}]" for array in (writer.reading, writer.writing))
        return f"{new} = {combined(self._store.combiner, old, value)};"

    def in_order(self) -> Task:
        writer = self._writer()
        grid = writer.each("column", self._columns)
        writer.locate("column", self._along)
        start = writer.place_of(self._result)
        writer.lines.append(f"for (I pick = 0; pick < {writer.number(self.picks)}; pick++) {{")
        writer.locate("pick", self._picked)
        update = self._updated(writer, start, writer.moved(self._store.offsets), f"v{self._store.value}")
        writer.lines += [*writer.values(), update, "}"]
        return writer.task(grid)

    def sorted_in_blocks(self, keys: Strided, order: Strided) -> Task:
        """A pick's key is its row's offset. Its place in a block is the number of picks that go before it."""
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
            "I place = first;",
            "for (int other = 0; other < others; other++) place += all[other] < key + (other < me);",
            f"{writer.writing(keys)}[place] = key, {writer.writing(order)}[place] = pick;",
        ]
        return writer.task(rounded_up(self.picks, THREADS), 8 * THREADS)

    def by_segments(self, keys: Strided, order: Strided) -> list[Task]:
        """A thread combines a run of equal keys, as far as its chunk goes, and applies the result to the row.

        The first run of a chunk may have begun in the one before. So the results of those runs are kept, and are
        the next level's updates.
        """
        tasks, stride, updates = [], 1, None
        dtype = total_dtype(self._result.dtype) if self._store.combiner else self._result.dtype
        while True:
            writer, count = self._writer(), rounded_up(self.picks, stride)
            grid, lines = writer.each("thread", count * self._columns), writer.lines
            lines.append(writer.located("thread", ["first", "column"], [count, self._columns]))
            writer.locate("column", self._along)
            start, width = writer.place_of(self._result), writer.number(self._columns)
            lines += [
                f"const auto key_at = [&](I at) {{ return (I){writer.reading(keys)}[at * {writer.number(stride)}]; }};",
                "const I key = key_at(first);",
                f"if (first % {_CHUNK} && key_at(first - 1) == key) return;",
                f"{register_type(dtype)} total;",
                "I at = first;",
                "do {",
            ]
            if updates is None:
                lines.append(f"const I pick = {writer.reading(order)}[at];")
                writer.locate("pick", self._picked)
                lines += [*writer.values(), f"const auto next = v{self._store.value};"]
            else:
                lines.append(f"const auto next = {writer.reading(updates)}[at * {width} + column];")
            lines.append(f"total = at == first ? next : ({combined(self._store.combiner, 'total', 'next')});")
            lines.append(f"}} while (++at % {_CHUNK} && at < {writer.number(count)} && key_at(at) == key);")
            if count > _CHUNK:
                updates = temporary(dtype, rounded_up(count, _CHUNK), self._columns)
                kept = f"{writer.writing(updates)}[first / {_CHUNK} * {width} + column]"
                lines.append(f"if (first % {_CHUNK} == 0) {kept} = total; else")
            lines.append(self._updated(writer, start, "key", "total"))
            tasks.append(writer.task(grid))
            if count <= _CHUNK:
                return tasks
            stride *= _CHUNK
