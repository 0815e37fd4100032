"""C for fused elementwise, reduction, gather and scatter kernels.

The innermost loop is always a plain map, which any compiler can vectorise. The loops around it run
over *groups*, each with its own accumulators, and within a group over its *runs*:

- with no reduction, every outer position is a group;
- reducing the innermost dim, the kept positions are the groups, and each run's values go to a small
  array that is then reduced in a fixed order of lanes;
- keeping it, a group has one accumulator for each inner position, and the reduced positions are its runs.

Float sums are blocked, and their blocks are added in float64. Sizes and strides are arguments, but for
a short innermost extent that the graph declares, so a new batch size seldom needs new code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anydiff.executors.expressions import register_type, render, stored_type, total_type, unit_literal
from anydiff.executors.native.kernels import LEAST_SHARE, NAME, Call, Source, Workspace, from_file, task_count
from anydiff.executors.native.toolchain import Target
from anydiff.executors.planner.algebra import COMBINE
from anydiff.executors.planner.plan import Accumulation, Compute, Load, Offsets, Store, Sweep
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

BLOCK = 1024  # of the innermost dim
_LANES = 16
_RUNS_IN_A_BLOCK = 32
_MOST_PARTS = 16
SCALAR, OUTER, INNER = range(3)  # how often a value changes


def combined(store: Store, left: str, right: str) -> str:
    assert store.combiner is not None
    return COMBINE[store.combiner].format(left, right)


def levels(sweep: Sweep) -> list[int]:
    found: list[int] = []
    for value in sweep.values:
        if isinstance(value, Load):
            strides = sweep.reads[value.read].strides or (0,)
            own = INNER if strides[-1] else OUTER if any(strides) else SCALAR
            found.append(max([own, *(found[index] for index, _ in value.offsets)]))
        else:
            found.append(max(found[operand] for operand in value.operands))
    return found


class SweepWriter:
    def __init__(self, sweep: Sweep, declared: Container[int], target: Target) -> None:
        self._sweep = sweep
        self._places = sweep.reads + sweep.writes
        self._lines: list[str] = []
        self._arguments: list[str] = []
        self._sizes: list[int] = []
        *outer, self._extent = sweep.shape or (1,)
        self._fixed = self._extent == 1 or (bool(outer) and self._extent <= BLOCK and self._extent in declared)
        # Dims are numbered as in the sweep, with the last one counting blocks of the innermost.
        self._counts = [*outer, -(-self._extent // BLOCK)]
        self._inner = len(outer)
        reduced = sweep.reduced or (False,)
        dims = range(len(self._counts) - self._fixed)
        self._groups, self._runs = ([dim for dim in dims if reduced[dim] == wanted] for wanted in (False, True))
        self._along = reduced[-1]
        self._folds = [n for n, store in enumerate(sweep.stores) if store.combiner and not sweep.scatters]
        self._patterns = list(dict.fromkeys(place.strides or (0,) for place in self._places))
        self._levels = levels(sweep)
        cost = sum(
            1 + len(v.expression) // 16 + 12 * ("{f}(" in v.expression) for v in sweep.values if isinstance(v, Compute)
        )
        self._work = 0 if sweep.scatters else math.prod(sweep.shape) * (cost + 3 * len(self._places)) / 24
        groups, runs = (math.prod(self._counts[dim] for dim in dims) for dims in (self._groups, self._runs))
        shares = max(int(self._work // LEAST_SHARE), 1)
        # How the runs are cut changes the rounding, so it depends on the shapes alone and not on the threads.
        is_cut = groups < _MOST_PARTS and not sweep.is_in_one_part
        self._parts = 1 << min(shares, runs, _MOST_PARTS).bit_length() - 1 if is_cut else 1
        self._shares = 1 if self._parts > 1 else min(task_count(self._work, target.threads), groups)
        self._kept = groups * (1 if self._along else min(self._extent, BLOCK))

    def call(self) -> Call:
        self._kernel()
        lines = [f"AD_KERNEL({NAME}) {{", *self._arguments, *self._lines, "}", ""]
        partials = [Workspace(place * self._parts * self._kept * 8) for place in range(len(self._folds))]
        pointers: list[Any] = [*self._places, *partials]
        workspace = len(partials) * self._parts * self._kept * 8 * (self._parts > 1)
        needs = {_totals(store.combiner or "add", dtype) for _, store, dtype, _ in self._each_fold()}
        return Call(
            Source("\n".join(lines), needs=tuple(sorted(needs))),
            pointers,
            self._sizes,
            self._parts * self._shares,
            self._work,
            workspace,
        )

    def _size(self, value: int) -> str:
        """A number that the kernel is given when it runs."""
        name = f"n{len(self._sizes)}"
        self._arguments.append(f"const int64_t {name} = n[{len(self._sizes)}];")
        self._sizes.append(value)
        return name

    @contextmanager
    def _block(self, head: str = "") -> Iterator[None]:
        self._lines.append(f"{head} {{")
        yield
        self._lines.append("}")

    def _declare(self) -> None:
        for n, place in enumerate(self._places):
            self._arguments.append(f"{stored_type(place.dtype)} *const a{n} = (void *)p[{n}];")
        for slot, n in enumerate(self._folds, len(self._places)):
            self._arguments.append(f"{total_type(self._sweep.writes[n].dtype)} *const partial{n} = (void *)p[{slot}];")
        self._count = [self._size(count) for count in self._counts]
        self._length = str(self._extent) if self._fixed else self._size(self._extent)
        self._stride = [
            [
                str(stride) if stride == 0 or (stride == 1 and dim == self._inner) else self._size(stride)
                for dim, stride in enumerate(pattern)
            ]
            for pattern in self._patterns
        ]

    def _product(self, dims: Sequence[int]) -> str:
        return " * ".join(self._count[dim] for dim in dims) or "1"

    @contextmanager
    def _walk(self, dims: Sequence[int], name: str) -> Iterator[None]:
        """Positions `{name}0` to `{name}1` of `dims`. Divisions are done once for each pass along the last."""
        if len(dims) < 2:
            with self._block(f"for (int64_t {name} = {name}0; {name} < {name}1; {name}++)"):
                self._lines += [f"const int64_t i{dim} = {name};" for dim in dims]
                yield
            return
        *upper, last = dims
        with self._block(f"for (int64_t {name} = {name}0; {name} < {name}1;)"):
            self._lines.append(
                f"int64_t i{last} = {name} % {self._count[last]}, {name}_rest = {name} / {self._count[last]};"
            )
            for dim in reversed(upper[1:]):
                self._lines.append(
                    f"const int64_t i{dim} = {name}_rest % {self._count[dim]}; {name}_rest /= {self._count[dim]};"
                )
            self._lines.append(f"const int64_t i{upper[0]} = {name}_rest;")
            self._lines.append(f"const int64_t {name}_end = ad_least({name}1, {name} + {self._count[last]} - i{last});")
            with self._block(f"for (; {name} < {name}_end; {name}++, i{last}++)"):
                yield

    def _position(self, pattern: int, dims: Sequence[int]) -> str:
        strides = self._stride[pattern]
        terms = (
            f"i{dim} * {strides[dim]}" + f" * {BLOCK}" * (dim == self._inner) for dim in dims if strides[dim] != "0"
        )
        return " + ".join(terms) or "0"

    def _pattern(self, access: int) -> int:
        return self._patterns.index(self._places[access].strides or (0,))

    def _element(self, access: int, offsets: Offsets = ()) -> str:
        place, pattern = self._places[access], self._pattern(access)
        stride = self._stride[pattern][self._inner]
        terms = [f"o{pattern}" if any(place.strides) else "0"]
        terms += [] if stride == "0" else ["j" if stride == "1" else f"j * {stride}"]
        terms += [f"v{value} * {self._size(step)}" for value, step in offsets]
        if place.buffer.storage.kind == "counter":  # it begins at address 0
            return " + ".join([f"((int64_t)(intptr_t)a{access} >> 3)", *terms])
        return f"a{access}[{' + '.join(terms)}]"

    def _values(self, level: int) -> None:
        values = self._sweep.values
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

    def _declare_length(self) -> None:
        length = self._length if self._fixed else f"ad_least({BLOCK}, {self._length} - i{self._inner} * {BLOCK})"
        self._lines.append(f"const int64_t length = {length};")

    def _kernel(self) -> None:
        self._declare()
        self._lines.append(f"const int64_t parts = {self._size(self._parts)}, shares = {self._size(self._shares)};")
        self._lines.append(f"const int64_t groups = {self._product(self._groups)}, runs = {self._product(self._runs)};")
        if self._folds:
            self._lines.append(f"const int64_t kept = {self._size(self._kept)};")
            with self._block("if (first < 0)"):
                self._combine_parts()
        self._values(SCALAR)
        with self._block("for (int64_t task = first; task < last; task++)"):
            self._lines.append("const int64_t part = task / shares, share = task % shares;")
            self._lines.append(
                "const int64_t g0 = ad_cut(groups, share, shares), g1 = ad_cut(groups, share + 1, shares);"
            )
            self._lines.append("const int64_t r0 = ad_cut(runs, part, parts), r1 = ad_cut(runs, part + 1, parts);")
            with self._walk(self._groups, "g"):
                if not self._along:
                    self._declare_length()
                if not self._folds:
                    self._run()
                elif self._along:
                    self._reduce_along()
                else:
                    self._reduce_across()

    def _run(self) -> None:
        dims = self._groups + self._runs
        self._lines += [f"const int64_t o{n} = {self._position(n, dims)};" for n in range(len(self._patterns))]
        self._values(OUTER)
        self._along_run()

    def _along_run(self) -> None:
        sweep = self._sweep
        # Scattered elements may collide, unless the loop runs along a row.
        simd = not sweep.scatters or any(sweep.writes[0].strides[-1:])
        with self._inner_loop(simd):
            self._values(INNER)
            for n, store in enumerate(sweep.stores):
                value = f"v{store.value}"
                if n in self._folds:
                    self._lines.append(
                        f"some{n}[j] = {value if self._along else combined(store, f'some{n}[j]', value)};"
                    )
                else:
                    target = self._element(len(sweep.reads) + n, store.offsets)
                    self._lines.append(f"{target} = {combined(store, target, value) if store.combiner else value};")

    def _each_fold(self) -> Iterator[tuple[int, Store, DType, str]]:
        for n in self._folds:
            store, dtype = self._sweep.stores[n], self._sweep.writes[n].dtype
            assert store.combiner is not None
            yield n, store, dtype, unit_literal(store.combiner, dtype)

    def _capacity(self) -> int:
        return -(-self._extent // _LANES) * _LANES if self._fixed else BLOCK

    def _shared(self, n: int, function: str) -> str:
        return f"ad_{self._sweep.stores[n].combiner}_{self._sweep.writes[n].dtype.name}_{function}"

    def _reduce_along(self) -> None:
        self._lines += [f"{total_type(dtype)} total{n} = {unit};" for n, _, dtype, unit in self._each_fold()]
        with self._walk(self._runs, "r"):
            self._declare_length()
            self._reduce_run()
        for n in self._folds:
            self._lines.append(
                f"if (parts > 1) {self._partial(n, 'part')} = total{n}; else {self._result(n)} = total{n};"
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
        with self._block(f"for (int64_t s0 = r0; s0 < r1; s0 += {_RUNS_IN_A_BLOCK})"):
            self._lines.append(f"const int64_t s1 = ad_least(s0 + {_RUNS_IN_A_BLOCK}, r1);")
            self._declare_sums()
            self._clear_sums()
            with self._walk(self._runs, "s"):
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
        width = self._length if self._fixed else f"ad_least({BLOCK}, {self._length})"
        return f"partial{n}[{part} * kept + {'g' if self._along else f'g * {width}'}]"

    def _result(self, n: int) -> str:
        """The first of the group's."""
        access = len(self._sweep.reads) + n
        return f"a{access}[{self._position(self._pattern(access), self._groups)}]"

    def _storing_totals(self, n: int, totals: str) -> str:
        stride = self._stride[self._pattern(len(self._sweep.reads) + n)][self._inner]
        length = "1" if self._along else "length"
        return f"{self._shared(n, 'store')}(&{self._result(n)}, {stride}, {totals}, {length}, parts, kept);"

    def _combine_parts(self) -> None:
        self._lines.append("const int64_t g0 = 0, g1 = groups;")
        with self._walk(self._groups, "g"):
            if not self._along:
                self._declare_length()
            self._lines += [self._storing_totals(n, f"&{self._partial(n, '0')}") for n in self._folds]
        self._lines.append("return;")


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
