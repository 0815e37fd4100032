"""C for fused elementwise, reduction, gather and scatter kernels.

The innermost loop is always a plain map, which any compiler can vectorise. The loops around it run
over *groups*, each with its own accumulators, and within a group over its *runs*:

- with no reduction, every outer position is a group;
- reducing the innermost dim, the kept positions are the groups, and each run's values go to a small
  array that is then reduced in a fixed order of lanes;
- keeping it, a group has one accumulator for each inner position, and the reduced positions are its runs.

Float sums are blocked, and their blocks are added in float64. The code depends on an `Outline` alone. The outer
dims, however many, are in tables that it is given when it runs, so a new batch size seldom needs new code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from anydiff.executors.expressions import register_type, render, stored_type, total_type, unit_literal
from anydiff.executors.native.kernels import NAME, Call, Source, from_file
from anydiff.executors.planner.algebra import COMBINE
from anydiff.executors.planner.plan import Accumulation, Compute, Load, Offsets, Store
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

BLOCK = 1024  # of the innermost dim
_LANES = 16
_RUNS_IN_A_BLOCK = 32
SCALAR, OUTER, INNER = range(3)  # how often a value changes
# A kernel's first numbers. The outline's open strides follow, and then the tables of the groups and of the runs.
_NUMBERS = ("parts", "shares", "groups", "runs", "kept", "extent", "block_step", "group_table_length")


class Access(NamedTuple):
    dtype: DType
    step: int | None  # along the innermost dim: 0, 1, or left open
    moves: bool  # along any dim
    is_counter: bool


class Outline(NamedTuple):
    """A sweep without its sizes. In `offsets`, an open stride's number stands for each stride."""

    values: tuple[Load | Compute, ...]
    stores: tuple[Store, ...]
    accesses: tuple[Access, ...]  # the reads, and then the writes
    extent: int  # of the innermost dim if it is short and the graph declares it, or else 0
    along: bool  # whether that dim is reduced
    has_runs: bool  # more than one in a group, perhaps
    scatters: bool
    open_strides: int

    @property
    def folds(self) -> list[int]:
        return [n for n, store in enumerate(self.stores) if store.combiner and not self.scatters]

    def written(self, store: int) -> int:
        """The number of a store's access."""
        return len(self.accesses) - len(self.stores) + store

    def levels(self) -> list[int]:
        found: list[int] = []
        for value in self.values:
            if isinstance(value, Load):
                access = self.accesses[value.read]
                own = INNER if access.step != 0 else OUTER if access.moves else SCALAR
                found.append(max([own, *(found[index] for index, _ in value.offsets)]))
            else:
                found.append(max(found[operand] for operand in value.operands))
        return found


def combined(store: Store, left: str, right: str) -> str:
    assert store.combiner is not None
    return COMBINE[store.combiner].format(left, right)


class SweepWriter:
    """In the code, `g{n}` and `r{n}` are the addresses of access n at the start of a group and of a run."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._folds, self._levels = outline, outline.folds, outline.levels()
        self._lines: list[str] = []
        self._totals = [outline.written(n) for n in self._folds]
        self._moving = [n for n, access in enumerate(outline.accesses) if access.moves and n not in self._totals]
        self._open = [n for n, access in enumerate(outline.accesses) if access.step is None]

    def source(self) -> Source:
        with self._block(f"AD_KERNEL({NAME})"):
            self._declare()
            self._kernel()
        needs = {_totals(store.combiner or "add", dtype) for _, store, dtype, _ in self._each_fold()}
        return Source("\n".join([*self._lines, ""]), needs=tuple(sorted(needs)))

    @contextmanager
    def _block(self, head: str = "") -> Iterator[None]:
        self._lines.append(f"{head} {{")
        yield
        self._lines.append("}")

    def _declare(self) -> None:
        outline = self._outline
        names = [*_NUMBERS, *(f"stride{number}" for number in range(outline.open_strides))]
        self._lines += [f"const int64_t {name} = n[{place}];" for place, name in enumerate(names)]
        self._lines.append(f"const int64_t *g_table = n + {len(names)}, *r_table = g_table + group_table_length;")
        self._lines += [f"const intptr_t a{n} = (intptr_t)p[{n}];" for n in range(len(outline.accesses))]
        for slot, (n, _, dtype, _) in enumerate(self._each_fold(), len(outline.accesses)):
            self._lines.append(f"{total_type(dtype)} *const partial{n} = (void *)p[{slot}];")

    @contextmanager
    def _walk(self, name: str, ends: tuple[str, str], accesses: Sequence[int]) -> Iterator[None]:
        """Over the groups "g" or the runs "r". Divisions are done once for each pass along their last dim."""
        outer, count, table = {"g": "a", "r": "g"}[name], len(self._outline.accesses), f"{name}_table"
        if name == "r" and not self._outline.has_runs:
            self._lines += [f"const intptr_t r{n} = g{n};" for n in accesses]
            self._declare_length(name)
            yield
            return
        with self._block(f"for (int64_t {name} = {ends[0]}; {name} < {ends[1]};)"):
            self._lines += [f"intptr_t {name}{n} = {outer}{n};" for n in accesses]
            self._lines.append(f"int64_t {name}_index = 0;")
            moves = " ".join(f"{name}{n} += steps * strides[{n}];" for n in accesses)
            self._lines.append(f"AD_LOCATE({table}, {count}, {name}, {name}_index, {moves})")
            self._lines.append(f"const int64_t {name}_end = ad_least({ends[1]}, {name} + {table}[0] - {name}_index);")
            steps = "".join(f", {name}{n} += {table}[{n + 1}]" for n in accesses)
            with self._block(f"for (; {name} < {name}_end; {name}++, {name}_index++{steps})"):
                self._declare_length(name)
                yield

    def _declare_length(self, walk: str) -> None:
        """In the walk that goes over the innermost dim's blocks."""
        if self._outline.along == (walk == "r"):
            length = self._outline.extent or f"ad_least({BLOCK}, extent - {walk}_index * block_step)"
            self._lines.append(f"const int64_t length = {length};")

    def _element(self, number: int, offsets: Offsets = ()) -> str:
        access = self._outline.accesses[number]
        start = f"{'a' if not access.moves else 'r' if self._folds else 'g'}{number}"
        terms = [f"j * stride{self._open.index(number)}" if access.step is None else "j" if access.step else "0"]
        terms += [f"v{value} * stride{stride}" for value, stride in offsets]
        if access.is_counter:  # it begins at address 0
            return " + ".join([f"((int64_t){start} >> 3)", *terms])
        return f"(({stored_type(access.dtype)} *){start})[{' + '.join(terms)}]"

    def _values(self, level: int) -> None:
        values = self._outline.values
        for number, value in enumerate(values):
            if self._levels[number] != level:
                continue
            if isinstance(value, Load):
                text = self._element(value.read, value.offsets)
            else:
                operands = [f"v{operand}" for operand in value.operands]
                text = render(value.expression, operands, [values[n].dtype for n in value.operands], value.dtype)
            self._lines.append(f"const {register_type(value.dtype)} v{number} = {text};")

    def _inner_loop(self, simd: bool = True) -> Any:
        self._lines += ['_Pragma("omp simd")'] * simd
        return self._block("for (int64_t j = 0; j < length; j++)")

    def _kernel(self) -> None:
        if self._folds:
            with self._block("if (first < 0)"):
                with self._walk("g", ("0", "groups"), self._totals):
                    self._lines += [self._storing_totals(n, f"&{self._partial(n, '0')}") for n in self._folds]
                self._lines.append("return;")
        self._values(SCALAR)
        with self._block("for (int64_t task = first; task < last; task++)"):
            self._lines.append("const int64_t part = task / shares, share = task % shares;")
            for name, count, index, parts in (("g", "groups", "share", "shares"), ("r", "runs", "part", "parts")):
                self._lines.append(f"const int64_t {name}_first = ad_cut({count}, {index}, {parts});")
                self._lines.append(f"const int64_t {name}_last = ad_cut({count}, {index} + 1, {parts});")
            with self._walk("g", ("g_first", "g_last"), self._moving + self._totals):
                if not self._folds:
                    self._run()
                elif self._outline.along:
                    self._reduce_along()
                else:
                    self._reduce_across()

    def _run(self) -> None:
        self._values(OUTER)
        self._along_run()

    def _along_run(self) -> None:
        outline = self._outline
        # Scattered elements may collide, unless the loop runs along a row.
        simd = not outline.scatters or outline.accesses[-1].step != 0
        with self._inner_loop(simd):
            self._values(INNER)
            for n, store in enumerate(outline.stores):
                value = f"v{store.value}"
                if n in self._folds:
                    self._lines.append(
                        f"some{n}[j] = {value if outline.along else combined(store, f'some{n}[j]', value)};"
                    )
                else:
                    target = self._element(outline.written(n), store.offsets)
                    self._lines.append(f"{target} = {combined(store, target, value) if store.combiner else value};")

    def _each_fold(self) -> Iterator[tuple[int, Store, DType, str]]:
        for n in self._folds:
            store, dtype = self._outline.stores[n], self._outline.accesses[self._outline.written(n)].dtype
            assert store.combiner is not None
            yield n, store, dtype, unit_literal(store.combiner, dtype)

    def _capacity(self) -> int:
        return -(-self._outline.extent // _LANES) * _LANES or BLOCK

    def _shared(self, n: int, function: str) -> str:
        outline = self._outline
        return f"ad_{outline.stores[n].combiner}_{outline.accesses[outline.written(n)].dtype.name}_{function}"

    def _reduce_along(self) -> None:
        self._lines += [f"{total_type(dtype)} total{n} = {unit};" for n, _, dtype, unit in self._each_fold()]
        with self._walk("r", ("r_first", "r_last"), self._moving):
            self._reduce_run()
        for n in self._folds:
            self._lines.append(
                f"if (parts > 1) {self._partial(n, 'part')} = total{n}; else *{self._result(n)} = total{n};"
            )

    def _reduce_run(self) -> None:
        self._declare_sums()
        self._run()
        for n, store, dtype, _ in self._each_fold():
            self._lines.append(f"const {register_type(dtype)} run{n} = {self._shared(n, 'reduce')}(some{n}, length);")
            self._lines.append(f"total{n} = {combined(store, f'total{n}', f'run{n}')};")

    def _reduce_across(self) -> None:
        for n, _, dtype, _ in self._each_fold():
            self._lines += [
                f"_Alignas(64) {total_type(dtype)} own{n}[{self._capacity()}];",
                f"{total_type(dtype)} *const total{n} = parts > 1 ? &{self._partial(n, 'part')} : own{n};",
                f"{self._shared(n, 'begin')}(total{n}, length);",
            ]
        with self._block(f"for (int64_t s0 = r_first; s0 < r_last; s0 += {_RUNS_IN_A_BLOCK})"):
            self._lines.append(f"const int64_t s1 = ad_least(s0 + {_RUNS_IN_A_BLOCK}, r_last);")
            self._declare_sums()
            self._clear_sums()
            with self._walk("r", ("s0", "s1"), self._moving):
                self._run()
            self._flush_sums()
        with self._block("if (parts == 1)"):
            self._lines += [self._storing_totals(n, f"total{n}") for n in self._folds]

    def _declare_sums(self) -> None:
        for n, _, dtype, _ in self._each_fold():
            self._lines.append(f"_Alignas(64) {register_type(dtype)} some{n}[{self._capacity()}];")

    def _clear_sums(self) -> None:
        with self._inner_loop():
            self._lines += [f"some{n}[j] = {unit};" for n, _, _, unit in self._each_fold()]

    def _flush_sums(self) -> None:
        self._lines += [f"{self._shared(n, 'flush')}(total{n}, some{n}, length);" for n in self._folds]

    def _partial(self, n: int, part: str) -> str:
        return f"partial{n}[{part} * kept + {'g' if self._outline.along else f'g * ad_least({BLOCK}, extent)'}]"

    def _result(self, n: int) -> str:
        """The address of the group's first."""
        number = self._outline.written(n)
        return f"({stored_type(self._outline.accesses[number].dtype)} *)g{number}"

    def _storing_totals(self, n: int, totals: str) -> str:
        number = self._outline.written(n)
        stride = f"stride{self._open.index(number)}" if number in self._open else "1"
        length = "1" if self._outline.along else "length"
        return f"{self._shared(n, 'store')}({self._result(n)}, {stride}, {totals}, {length}, parts, kept);"


@functools.cache
def _totals(combiner: Combiner, dtype: DType) -> str:
    macros = {"NAME(x)": f"ad_{combiner}_{dtype.name}_##x", "UNIT": unit_literal(combiner, dtype)}
    macros |= {"STORED": stored_type(dtype), "SOME": register_type(dtype), "TOTAL": total_type(dtype)}
    return from_file("totals.h", macros | {"COMBINED(a, b)": f"({COMBINE[combiner].format('a', 'b')})"}).text


def accumulation_call(launch: Accumulation) -> Call:
    source, target = launch.reads[0], launch.writes[0]
    type_, total = stored_type(source.dtype), total_type(source.dtype)
    text = f"""AD_KERNEL({NAME}) {{
  for (int64_t i = first; i < last; i++)
    for (int64_t k = 0; k < n[1]; k++) {{
      const {type_} *x = ({type_} *)p[0] + i * n[2] + k * n[4];
      {type_} *y = ({type_} *)p[1] + i * n[0] * n[1] + k;
      {total} total = {unit_literal(launch.combiner, source.dtype)};
      for (int64_t j = 0; j < n[0]; j++)
        y[j * n[1]] = total = {COMBINE[launch.combiner].format("total", "x[j * n[3]]")};
    }}
}}
"""
    pointers: list[Any] = [source, target]
    return Call(
        Source(text), pointers, [*source.shape[1:], *source.strides], source.shape[0], 4 * math.prod(source.shape)
    )
