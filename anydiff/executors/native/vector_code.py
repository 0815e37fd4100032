"""Fused loops whose innermost loop is written in explicit vectors: contiguous ones of bool and one kind of float.

Left to the compiler, such loops get longer forms of `exp`, scalar remainders and their sums in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anydiff.executors.compiler.expressions import combination, stored_type
from anydiff.executors.compiler.plan import Compute, Load, Store
from anydiff.executors.native.fused_loop_code import BLOCK, INNER, CLoopWriter, LoopSignature
from anydiff.executors.native.sweeps import Sweeps, is_in_vectors, needs_vectors
from anydiff.executors.native.vector_expressions import vector_name, vector_text
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.scalars import FLOAT_FUNCTIONS, operand

_MAX_REPEATED_VALUES = 6
_MAX_UNROLLED_VALUES = 64
_MIN_COST = 3  # of what is left for the vectors, or a second loop would not pay
_MAX_STAGED = 8  # each takes a row of the stack
_MIN_CHAIN = FLOAT_FUNCTIONS["exp"]  # the cost of the shortest polynomial
_MAX_INTERLEAVED, _MAX_INTERLEAVED_COST = 4, 512
_BOUNDS = {"max": "at_least", "min": "at_most"}


def vector_dtype(signature: LoopSignature) -> DType | None:
    """The kind of float in whose vectors its innermost loop is written, if there is one."""
    if signature.extent == 1 or signature.scatters:
        return None
    return next((real for real in (dtypes.float32, dtypes.float64) if _suits(signature, real)), None)


def _suits(signature: LoopSignature, real: DType) -> bool:
    if any(signature.accesses[signature.written(n)].dtype != real for n in signature.reductions):
        return False
    sweeps = Sweeps(signature, real)
    rest = [signature.values[number] for number, sweep in sweeps.of_values.items() if is_in_vectors(sweep)]
    if not sweeps.staged and sweeps.count == 2:
        return True
    cost = sum(value.expression.cost for value in rest if isinstance(value, Compute))
    pays = cost >= _MIN_COST if sweeps.count == 2 else any(map(needs_vectors, rest))
    return pays and len(sweeps.staged) <= _MAX_STAGED


class VectorLoopWriter(CLoopWriter):
    def __init__(self, signature: LoopSignature, real: DType, vector_bytes: int) -> None:
        super().__init__(signature)
        self._real, self._lanes = real, vector_bytes // real.itemsize
        self._type, self._trips = vector_name("type", real), -(-signature.extent // self._lanes)
        self._sweeps = Sweeps(signature, real)
        self._count = sum(map(is_in_vectors, self._sweeps.of_values.values())) + len(self._sweeps.staged)  # of vectors
        self._is_unrolled = 0 < self._trips <= 4 and self._trips * self._count <= _MAX_UNROLLED_VALUES

    def _call(self, function: str, *arguments: object, dtype: DType | None = None) -> str:
        """With `dtype`, the version for masks if that is bool."""
        name = vector_name(function + "_bools" * (dtype is not None and dtype == dtypes.bool_), self._real)
        return f"{name}({', '.join(map(str, arguments))})"

    def _vector(self, number: int, copy: int) -> str:
        if self._levels[number] == INNER:
            return f"v{number}_{copy}"
        return self._call("all", f"v{number}", dtype=self._signature.values[number].dtype)

    def _reduced(self, store: Store, left: str, right: str) -> str:
        return vector_text(combination(store.combiner or "", self._real), (left, right), self._real)

    @contextmanager
    def _each_vector(self, first: str = "0") -> Iterator[None]:
        lanes = self._lanes
        if self._is_unrolled:
            self._lines.append('_Pragma("GCC unroll 4")')  # a row's sums can then stay in registers
        is_even = self._trips and self._signature.extent % lanes == 0
        # In a short body, masking each vector would cost more than the work. A long one would take longer to compile.
        has_tail = not (is_even or self._is_unrolled) and self._count <= _MAX_REPEATED_VALUES and first == "0"
        end = f"(length & -{lanes})" if has_tail else "length"
        with self._block(f"for (int64_t j = {first}; j < {end}; j += {lanes})"):
            count = lanes if is_even or has_tail else f"ad_min(length - j, {lanes})"
            self._lines.append(f"const int64_t count = {count};")
            start = len(self._lines)
            yield
            body = self._lines[start:]
        if has_tail:
            with self._block(f"if (length % {lanes})"):
                self._lines += [f"const int64_t j = {end}, count = length - j;", *body]

    def _along_row(self) -> None:
        sweeps, lines = self._sweeps, self._lines
        lines += [f"_Alignas(64) {self._staged_type(n)} staged{n}[{self._capacity()}];" for n in sorted(sweeps.staged)]
        for number, position in sweeps.positions.items():
            self._declare_bound(number, position)
        for sweep in range(sweeps.count):
            own = [number for number, each in sweeps.of_values.items() if each == sweep]
            storing = [n for n, each in enumerate(sweeps.of_stores) if each == sweep]
            taken, given = sorted(sweeps.taken[sweep]), sorted(sweeps.staged.intersection(own))
            if not (given or storing):
                continue
            if is_in_vectors(sweep):
                self._vector_sweep(taken, own, given, storing)
                continue
            with self._inner_loop():
                lines += [self._plain_definition(number, f"staged{number}[j]") for number in taken]
                lines += [*map(self._plain_definition, own), *(f"staged{n}[j] = v{n};" for n in given)]
                lines += map(self._plain_store, storing)

    def _vector_sweep(self, taken: list[int], own: list[int], given: list[int], storing: list[int]) -> None:
        def body(places: list[str]) -> None:
            """For a vector at each place. They take turns at each value, and are stored in order."""
            for number in taken + own:
                kind = vector_name(
                    "mask" if self._signature.values[number].dtype == dtypes.bool_ else "type", self._real
                )
                for copy, place in enumerate(places):
                    text = self._definition(number, copy, is_staged=number in taken)
                    self._lines.append(f"const {kind} v{number}_{copy} = ({{ {place} {text}; }});")
            for copy, place in enumerate(places):
                stores = [*(self._staging(n, copy) for n in given), *(self._storing(n, copy) for n in storing)]
                self._lines.append(f"{{ {place} {' '.join(stores)} }}")

        lanes, extent, copies = self._lanes, self._signature.extent, self._interleaved(own)
        span = copies * lanes
        if copies > 1:
            with self._block(f"for (int64_t group = 0; group + {span} <= length; group += {span})"):
                body([f"const int64_t j = group + {offset}, count = {lanes};" for offset in range(0, span, lanes)])
        if copies == 1 or not extent or extent % span:
            with self._each_vector(f"length - length % {span}" if copies > 1 else "0"):
                body([""])

    def _interleaved(self, numbers: list[int]) -> int:
        """How many vectors to compute together.

        A polynomial is one long chain of steps that each wait for the last, and a CPU does not look far enough ahead
        to find the next vector's. A body with many of them has enough to do, and would take long to compile.
        """
        values = (self._signature.values[number] for number in numbers)
        computed = [value for value in values if isinstance(value, Compute)]
        costs = [value.expression.cost for value in computed]
        if max(costs, default=0) < _MIN_CHAIN or any(map(needs_vectors, computed)):  # those have branches
            return 1
        copies = min(_MAX_INTERLEAVED, _MAX_INTERLEAVED_COST // sum(costs))
        return max(min(copies, self._signature.extent // self._lanes) if self._signature.extent else copies, 1)

    def _staged_type(self, number: int) -> str:
        dtype = self._signature.values[number].dtype
        return stored_type(self._real if dtype == dtypes.bool_ else dtype)

    def _staging(self, number: int, copy: int) -> str:
        value = operand(0, self._signature.values[number].dtype).astype(self._real)
        text = vector_text(value, [self._vector(number, copy)], self._real)
        return self._call("store", f"staged{number} + j", text, "count") + ";"

    def _definition(self, number: int, copy: int, is_staged: bool) -> str:
        value = self._signature.values[number]
        if is_staged:
            return self._call("load", f"staged{number} + j", "count") + " != 0" * (value.dtype == dtypes.bool_)
        if isinstance(value, Load):
            return self._call("load", f"&{self._element(value.read, value.offsets)}", "count", dtype=value.dtype)
        if (position := self._sweeps.positions.get(number)) is not None:
            sides = (self._call("positions", "j") if each == position else f"bound{number}" for each in value.operands)
            return f" {value.expression.op} ".join(sides)
        return vector_text(value.expression, [self._vector(each, copy) for each in value.operands], self._real)

    def _declare_bound(self, number: int, position: int) -> None:
        """What the position is compared with, counted from the row's start so that it fits a lane."""
        load, (other,) = self._signature.values[position], set(self._signature.values[number].operands) - {position}
        assert isinstance(load, Load)
        start = self._row_start(load.read)
        bound = self._call("all_integers", f"v{other} < {start} ? -1 : ad_min(v{other} - {start}, {2 * BLOCK})")
        self._lines.append(f"const {vector_name('mask', self._real)} bound{number} = {bound};")

    def _storing(self, n: int, copy: int) -> str:
        signature, store = self._signature, self._signature.stores[n]
        value, inside = self._vector(store.value, copy), self._call("first_lanes", "count")
        partial, nan, written = f"partial{n}", f"nan{n}", signature.written(n)
        if n not in self._reductions:
            target, dtype = f"&{self._element(written)}", signature.accesses[written].dtype
            return f"{self._call('store', target, value, 'count', dtype=dtype)};"
        if signature.along and store.combiner in _BOUNDS:  # NaN is tracked apart, which is off the critical path
            value = self._call("select", inside, value, nan)
            bound = self._call(_BOUNDS[store.combiner], partial, value)
            return f"{partial} = {bound}; {nan} = {self._call('select', f'{value} != {value}', value, nan)};"
        partial += "" if signature.along else f"[j / {self._lanes}]"
        if signature.along or signature.period:
            return f"{partial} = {self._call('select', inside, self._reduced(store, partial, value), partial)};"
        return f"{partial} = {self._reduced(store, partial, value)};"

    def _reduce_row(self) -> None:
        self._lines += [
            f"{self._type} partial{n} = {self._call('all', identity)}, nan{n} = partial{n};"
            for n, _, _, identity in self._each_reduction()
        ]
        self._row()
        for n, store, _, _ in self._each_reduction():
            partial = f"partial{n}"
            if store.combiner in _BOUNDS:
                self._lines.append(f"{partial} = {self._call(_BOUNDS[store.combiner], f'nan{n}', partial)};")
            for gap in (gap for gap in (8, 4, 2, 1) if gap < self._lanes):
                swapped = f"const {self._type} other = {self._call('swapped', partial, gap)};"
                self._lines.append(f"{{ {swapped} {partial} = {self._reduced(store, partial, 'other')}; }}")
            self._accumulate(n, f"{partial}[0]")

    def _declare_sums(self) -> None:
        self._lines += [f"{self._type} partial{n}[{self._capacity() // self._lanes}];" for n in self._reductions]

    def _clear_sums(self) -> None:
        with self._each_vector():
            self._lines += [
                f"partial{n}[j / {self._lanes}] = {self._call('all', identity)};"
                for n, _, _, identity in self._each_reduction()
            ]

    def _flush_sums(self) -> None:
        # Copies, all made first: a sum cannot stay in registers if it has an address, or must outlast a call.
        for n in self._reductions if self._is_unrolled else ():
            vectors = ", ".join(f"partial{n}[{v}]" for v in range(self._trips))
            self._lines.append(f"{self._type} copy{n}[] = {{{vectors}}};")
        sums = "copy" if self._is_unrolled else "partial"
        for n in self._reductions:
            self._flush(n, f"({stored_type(self._real)} *){sums}{n}")
