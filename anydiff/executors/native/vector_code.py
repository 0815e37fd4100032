"""Sweeps whose innermost loop is written in vectors: those of float32 and bool that go along their arrays.

Left to the compiler, such loops get longer forms of `exp`, scalar remainders and their sums in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anydiff.executors.compiler.algebra import COMBINE
from anydiff.executors.compiler.plan import Compute, Load, Store
from anydiff.executors.native.sweep_code import INNER, Access, Outline, SweepWriter
from anydiff.executors.native.vector_expressions import vector_form
from anydiff.ir import dtypes

_MOST_UNROLLED_VALUES = 64
_BOUNDS = {"max": "ad_at_least_v", "min": "ad_at_most_v"}


def _form(outline: Outline, value: Compute) -> str | None:
    operands = [outline.values[operand].dtype for operand in value.operands]
    if not {*operands, value.dtype} <= {dtypes.float32, dtypes.bool_}:
        return None
    return vector_form(value.expression, tuple(d == dtypes.bool_ for d in operands), value.dtype == dtypes.bool_)


def suits_vectors(outline: Outline) -> bool:
    if outline.extent == 1 or outline.scatters:
        return False
    found = outline.levels()

    def is_plain(access: Access) -> bool:
        return access.dtype in (dtypes.float32, dtypes.bool_) and access.step == 1

    def suits(value: Load | Compute) -> bool:
        if isinstance(value, Compute):
            return _form(outline, value) is not None
        return is_plain(outline.accesses[value.read]) and all(found[index] != INNER for index, _ in value.offsets)

    stores = zip(outline.accesses[outline.written(0) :], outline.stores, strict=True)
    return all(suits(value) for value, level in zip(outline.values, found, strict=True) if level == INNER) and all(
        access.dtype == dtypes.float32 if store.combiner else is_plain(access) for access, store in stores
    )


def _folded(store: Store, left: str, right: str) -> str:
    form = vector_form(COMBINE[store.combiner or ""], (False, False), False)
    assert form is not None
    return form.format(left, right)


class VectorWriter(SweepWriter):
    def __init__(self, outline: Outline, lanes: int) -> None:
        super().__init__(outline)
        self._lanes, self._trips = lanes, -(-outline.extent // lanes)
        self._is_unrolled = 0 < self._trips <= 4 and self._trips * self._levels.count(INNER) <= _MOST_UNROLLED_VALUES

    def _vector(self, number: int) -> str:
        if self._levels[number] == INNER:
            return f"v{number}"
        is_bool = self._outline.values[number].dtype == dtypes.bool_
        return f"((ad_wholes){{0}} - v{number})" if is_bool else f"ad_all(v{number})"

    @contextmanager
    def _each_vector(self) -> Iterator[None]:
        if self._is_unrolled:
            self._lines.append('_Pragma("GCC unroll 4")')  # a row's sums can then stay in registers
        is_even = self._trips and self._outline.extent % self._lanes == 0
        with self._block("for (int64_t j = 0; j < length; j += AD_LANES)"):
            self._lines.append(f"const int64_t count = {'AD_LANES' if is_even else 'ad_least(length - j, AD_LANES)'};")
            yield

    def _along_row(self) -> None:
        outline = self._outline
        with self._each_vector():
            for number, value in enumerate(outline.values):
                if self._levels[number] == INNER:
                    self._lines.append(self._definition(number, value))
            for n, store in enumerate(outline.stores):
                self._lines.append(self._storing(n, store))

    def _definition(self, number: int, value: Load | Compute) -> str:
        is_bool = value.dtype == dtypes.bool_
        if isinstance(value, Load):
            text = f"ad_load{'_bools' * is_bool}(&{self._element(value.read, value.offsets)}, count)"
        else:
            text = (_form(self._outline, value) or "").format(*map(self._vector, value.operands))
        return f"const {'ad_wholes' if is_bool else 'ad_reals'} v{number} = {text};"

    def _storing(self, n: int, store: Store) -> str:
        outline, value = self._outline, self._vector(store.value)
        if n not in self._folds:
            suffix = "_bools" * (outline.accesses[outline.written(n)].dtype == dtypes.bool_)
            return f"ad_store{suffix}(&{self._element(outline.written(n))}, {value}, count);"
        if outline.along and store.combiner in _BOUNDS:  # NaN is tracked apart, which is off the critical path
            value = f"ad_select_v(ad_first_lanes(count), {value}, nan{n})"
            bound = _BOUNDS[store.combiner]
            return f"some{n} = {bound}(some{n}, {value}); nan{n} = ad_select_v({value} != {value}, {value}, nan{n});"
        if outline.along:
            return f"some{n} = ad_select_v(ad_first_lanes(count), {_folded(store, f'some{n}', value)}, some{n});"
        return f"some{n}[j / AD_LANES] = {_folded(store, f'some{n}[j / AD_LANES]', value)};"

    def _reduce_row(self) -> None:
        self._lines += [
            f"ad_reals some{n} = ad_all((float){unit}), nan{n} = some{n};" for n, _, _, unit in self._each_fold()
        ]
        self._row()
        for n, store, _, _ in self._each_fold():
            if store.combiner in _BOUNDS:
                self._lines.append(f"some{n} = {_BOUNDS[store.combiner]}(nan{n}, some{n});")
            for gap in (gap for gap in (8, 4, 2, 1) if gap < self._lanes):
                swapped = f"const ad_reals other = ad_swapped(some{n}, {gap});"
                self._lines.append(f"{{ {swapped} some{n} = {_folded(store, f'some{n}', 'other')}; }}")
            self._add_to_total(n, f"some{n}[0]")

    def _declare_sums(self) -> None:
        self._lines += [f"ad_reals some{n}[{self._capacity() // self._lanes}];" for n in self._folds]

    def _clear_sums(self) -> None:
        with self._each_vector():
            self._lines += [f"some{n}[j / AD_LANES] = ad_all((float){unit});" for n, _, _, unit in self._each_fold()]

    def _flush_sums(self) -> None:
        # Copies, all made first: a sum cannot stay in registers if it has an address, or must outlast a call.
        for n in self._folds if self._is_unrolled else ():
            vectors = ", ".join(f"some{n}[{v}]" for v in range(self._trips))
            self._lines.append(f"ad_reals copy{n}[] = {{{vectors}}};")
        sums = "copy" if self._is_unrolled else "some"
        self._lines += [f"{self._shared(n, 'flush')}(total{n}, (float *){sums}{n}, length);" for n in self._folds]
