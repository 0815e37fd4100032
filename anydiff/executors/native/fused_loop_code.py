"""C for fused loops: elementwise, reduction, gather and scatter kernels.

A kernel goes through the rows that `fused_loop.h` gives it. Along a row it is a plain map, which any compiler can
vectorise. If the row is reduced, its values are then combined in a fixed order of lanes. If instead the rows are
reduced with each other, there is an accumulator for each column.

Float sums are blocked, and their blocks are added in float64. The code depends on a `LoopSignature` alone, which leaves
out the outer dims, so a new batch size seldom needs new code.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from anydiff.executors.compiler.expressions import (
    accumulator_type,
    c_text,
    combined,
    identity_literal,
    register_type,
    stored_type,
)
from anydiff.executors.compiler.plan import Compute, Load, Offsets, Store
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.kernels import NAME, Source, from_file
from anydiff.executors.native.short_rows import MAX_JOINED
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

BLOCK = 1024  # of the innermost dim, at most
_LANES = 16
ROWS_IN_A_BLOCK = 32
_ROW_LENGTH = "left > 1 ? usual_length : last_length"
SCALAR, OUTER, INNER = range(3)  # how often a value changes


def block_length(target: Target) -> int:
    """No lane adds up more than 128 float32s before its sum goes to float64."""
    return min(BLOCK, 128 * target.lanes(4))


class Access(NamedTuple):
    dtype: DType
    step: int | None  # along the innermost dim: 0, 1, or left open
    moves: bool  # from row to row
    is_iota: bool
    # If set, it is always `shift` elements past that access, and needs no address of its own.
    leader: int | None = None
    shift: int = 0
    is_repeated: bool = False  # along the row, with the loop's `period`


class LoopSignature(NamedTuple):
    """A fused loop without its sizes. Its `offsets` hold the numbers of strides that are passed at run time."""

    values: tuple[Load | Compute, ...]
    stores: tuple[Store, ...]
    accesses: tuple[Access, ...]  # the reads, and then the writes
    extent: int  # of the innermost dim if it is short and the graph declares it, or else 0
    along: bool  # whether that dim is reduced
    scatters: bool
    open_strides: int
    period: int = 0  # unless 0, a row is many of this length: see short_rows.py

    @property
    def reductions(self) -> list[int]:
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


class CLoopWriter:
    """In the code, `a{n}` is the address of access n at the start of the row."""

    def __init__(self, signature: LoopSignature) -> None:
        self._signature, self._reductions, self._levels = signature, signature.reductions, signature.levels()
        self._lines: list[str] = []
        self._open = [n for n, access in enumerate(signature.accesses) if access.step is None]

    def source(self) -> Source:
        signature, lines = self._signature, self._lines
        with self._block(f"void {NAME}(ad_pass *pass)"):
            for reduction, (n, _, dtype, _) in enumerate(self._each_reduction()):
                lines.append(
                    f"{accumulator_type(dtype)} *const acc{n} = {self._shared(n, 'begin')}(pass, {reduction});"
                )
            lines += [f"intptr_t a{n} = pass->at[{n}];" for n, x in enumerate(signature.accesses) if x.leader is None]
            lines += [f"const int64_t stride{n} = pass->open[{n}];" for n in range(signature.open_strides)]
            lines.append("const int64_t *const table = pass->table, rows = pass->rows, acc_step = pass->acc_step;")
            lines.append("const int64_t usual_length = pass->length, last_length = pass->last_length;")
            lines.append("int64_t left = table[0] - pass->indices[0];")
            self._repeat_reads()
            self._values(SCALAR)
            if self._reductions and not signature.along:
                self._reduce_across()
            else:
                with self._each_row("0", "rows"):
                    lines.append(f"const int64_t length = {signature.extent or _ROW_LENGTH};")
                    (self._reduce_row if self._reductions else self._row)()
            lines += [f"{self._shared(n, 'end')}(pass, acc{n}, {signature.written(n)});" for n in self._reductions]
        needs = {_reduction_functions(store.combiner or "add", dtype) for _, store, dtype, _ in self._each_reduction()}
        return Source("\n".join([*lines, ""]), needs=tuple(sorted(needs)))

    @contextmanager
    def _block(self, head: str = "") -> Iterator[None]:
        self._lines.append(f"{head} {{")
        yield
        self._lines.append("}")

    @contextmanager
    def _each_row(self, first: str, end: str) -> Iterator[None]:
        accesses, accumulators = self._signature.accesses, list(map(self._signature.written, self._reductions))
        with self._block(f"for (int64_t row = {first}; row < {end}; row++)"):
            yield
            self._lines.append(f"const int64_t *const moves = ad_next_row(pass, table, {len(accesses)}, &left);")
            self._lines += [
                f"a{n} += moves[{n}];"
                for n, each in enumerate(accesses)
                if each.moves and each.leader is None and n not in accumulators
            ]

    def _repeat_reads(self) -> None:
        signature, period = self._signature, self._signature.period
        for n, access in enumerate(signature.accesses[: signature.written(0)]):
            if access.is_repeated:
                self._lines.append(f"_Alignas(64) {stored_type(access.dtype)} repeated{n}[{MAX_JOINED}];")
                with self._block(f"for (int64_t j = 0; j < usual_length; j += {period})"):
                    self._lines.append(
                        f"__builtin_memcpy(repeated{n} + j, (void *)a{n}, {period} * sizeof *repeated{n});"
                    )

    def _element(self, number: int, offsets: Offsets = ()) -> str:
        access = self._signature.accesses[number]
        if access.is_repeated:
            return f"repeated{number}[j]"
        if access.leader is not None:
            return f"(&{self._element(access.leader)})[{access.shift}]"
        terms = [f"j * stride{self._open.index(number)}" if access.step is None else "j" if access.step else "0"]
        terms += [f"v{value} * stride{stride}" for value, stride in offsets]
        if access.is_iota:
            return " + ".join([self._row_start(number), *terms])
        return f"(({stored_type(access.dtype)} *)a{number})[{' + '.join(terms)}]"

    def _row_start(self, iota: int) -> str:
        return f"((int64_t)a{iota} >> 3)"  # it begins at address 0

    def _values(self, level: int) -> None:
        self._lines += [self._plain_definition(number) for number, own in enumerate(self._levels) if own == level]

    def _plain_definition(self, number: int, given: str = "") -> str:
        value = self._signature.values[number]
        if isinstance(value, Load):
            text = self._element(value.read, value.offsets)
        else:
            text = c_text(value.expression, [f"v{operand}" for operand in value.operands])
        return f"const {register_type(value.dtype)} v{number} = {given or text};"

    def _plain_store(self, n: int) -> str:
        signature, store = self._signature, self._signature.stores[n]
        target, value = self._element(signature.written(n), store.offsets), f"v{store.value}"
        if n in self._reductions:
            return f"partial{n}[j] = {value if signature.along else self._combined(n, f'partial{n}[j]', value)};"
        return f"{target} = {self._combined(n, target, value)};"

    def _inner_loop(self, simd: bool = True) -> Any:
        self._lines += ['_Pragma("omp simd")'] * simd
        return self._block("for (int64_t j = 0; j < length; j++)")

    def _row(self) -> None:
        self._values(OUTER)
        self._along_row()

    def _along_row(self) -> None:
        signature = self._signature
        # Scattered elements may collide, unless the loop runs along a row.
        simd = not signature.scatters or signature.accesses[-1].step != 0
        with self._inner_loop(simd):
            self._values(INNER)
            self._lines += map(self._plain_store, range(len(signature.stores)))

    def _combined(self, n: int, old: str, new: str) -> str:
        signature = self._signature
        return combined(signature.stores[n].combiner, signature.accesses[signature.written(n)].dtype, old, new)

    def _each_reduction(self) -> Iterator[tuple[int, Store, DType, str]]:
        for n in self._reductions:
            store, dtype = self._signature.stores[n], self._signature.accesses[self._signature.written(n)].dtype
            assert store.combiner is not None
            yield n, store, dtype, identity_literal(store.combiner, dtype)

    def _capacity(self) -> int:
        """An odd number of cache lines, so that many such arrays do not evict each other."""
        return (-(-(self._signature.extent or BLOCK) // _LANES) | 1) * _LANES

    def _shared(self, n: int, function: str) -> str:
        signature = self._signature
        return f"ad_{signature.stores[n].combiner}_{signature.accesses[signature.written(n)].dtype.name}_{function}"

    def _reduce_row(self) -> None:
        self._declare_sums()
        self._row()
        for n, _, dtype, _ in self._each_reduction():
            self._lines.append(
                f"const {register_type(dtype)} row{n} = {self._shared(n, 'reduce')}(partial{n}, length);"
            )
            self._accumulate(n, f"row{n}")

    def _accumulate(self, n: int, value: str) -> None:
        acc = f"acc{n}[row * acc_step]"
        self._lines.append(f"{acc} = {self._combined(n, acc, value)};")

    def _reduce_across(self) -> None:
        self._lines.append(f"const int64_t length = {self._signature.extent or 'usual_length'};")
        with self._block(f"for (int64_t first = 0; first < rows; first += {ROWS_IN_A_BLOCK})"):
            self._lines.append(f"const int64_t end = ad_min(first + {ROWS_IN_A_BLOCK}, rows);")
            self._declare_sums()
            self._clear_sums()
            with self._each_row("first", "end"):
                self._lines += [f"const int64_t length = {_ROW_LENGTH};"] * bool(self._signature.period)
                self._row()
            self._flush_sums()

    def _declare_sums(self) -> None:
        for n, _, dtype, _ in self._each_reduction():
            self._lines.append(f"_Alignas(64) {register_type(dtype)} partial{n}[{self._capacity()}];")

    def _clear_sums(self) -> None:
        with self._inner_loop():
            self._lines += [f"partial{n}[j] = {identity};" for n, _, _, identity in self._each_reduction()]

    def _flush_sums(self) -> None:
        for n in self._reductions:
            self._flush(n, f"partial{n}")

    def _flush(self, n: int, sums: str) -> None:
        period = self._signature.period or "length"
        self._lines.append(
            f"for (int64_t j = 0; j < length; j += {period}) {self._shared(n, 'flush')}(acc{n}, {sums} + j, {period});"
        )


@functools.cache
def _reduction_functions(combiner: Combiner, dtype: DType) -> str:
    macros = {"NAME(x)": f"ad_{combiner}_{dtype.name}_##x", "IDENTITY": identity_literal(combiner, dtype)}
    macros |= {"STORED": stored_type(dtype), "PARTIAL": register_type(dtype), "ACCUMULATOR": accumulator_type(dtype)}
    return from_file("reduction.h", macros | {"COMBINED(a, b)": combined(combiner, dtype, "a", "b")}).text
