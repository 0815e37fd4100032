"""Fused loops whose innermost loop is written in explicit vectors: contiguous ones of float32 and bool.

Left to the compiler, such loops get longer forms of `exp`, scalar remainders and their sums in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anydiff.executors.compiler.algebra import COMBINE
from anydiff.executors.compiler.plan import Compute, Load, Store
from anydiff.executors.native.fused_loop_code import INNER, Access, CLoopWriter, LoopSignature
from anydiff.executors.native.vector_expressions import vector_form
from anydiff.ir import dtypes

_MAX_UNROLLED_VALUES = 64
_BOUNDS = {"max": "ad_at_least_v", "min": "ad_at_most_v"}


def _form(signature: LoopSignature, value: Compute) -> str | None:
    operands = [signature.values[operand].dtype for operand in value.operands]
    if not {*operands, value.dtype} <= {dtypes.float32, dtypes.bool_}:
        return None
    return vector_form(value.expression, tuple(d == dtypes.bool_ for d in operands), value.dtype == dtypes.bool_)


def suits_vectors(signature: LoopSignature) -> bool:
    if signature.extent == 1 or signature.scatters:
        return False
    found = signature.levels()

    def is_plain(access: Access) -> bool:
        return access.dtype in (dtypes.float32, dtypes.bool_) and access.step == 1

    def suits(value: Load | Compute) -> bool:
        if isinstance(value, Compute):
            return _form(signature, value) is not None
        return is_plain(signature.accesses[value.read]) and all(found[index] != INNER for index, _ in value.offsets)

    stores = zip(signature.accesses[signature.written(0) :], signature.stores, strict=True)
    return all(suits(value) for value, level in zip(signature.values, found, strict=True) if level == INNER) and all(
        access.dtype == dtypes.float32 if store.combiner else is_plain(access) for access, store in stores
    )


def _reduced(store: Store, left: str, right: str) -> str:
    form = vector_form(COMBINE[store.combiner or ""], (False, False), False)
    assert form is not None
    return form.format(left, right)


class VectorLoopWriter(CLoopWriter):
    def __init__(self, signature: LoopSignature, lanes: int) -> None:
        super().__init__(signature)
        self._lanes, self._trips = lanes, -(-signature.extent // lanes)
        self._is_unrolled = 0 < self._trips <= 4 and self._trips * self._levels.count(INNER) <= _MAX_UNROLLED_VALUES

    def _vector(self, number: int) -> str:
        if self._levels[number] == INNER:
            return f"v{number}"
        is_bool = self._signature.values[number].dtype == dtypes.bool_
        return f"((ad_ints){{0}} - v{number})" if is_bool else f"ad_all(v{number})"

    @contextmanager
    def _each_vector(self) -> Iterator[None]:
        if self._is_unrolled:
            self._lines.append('_Pragma("GCC unroll 4")')  # a row's sums can then stay in registers
        is_even = self._trips and self._signature.extent % self._lanes == 0
        with self._block("for (int64_t j = 0; j < length; j += AD_LANES)"):
            self._lines.append(f"const int64_t count = {'AD_LANES' if is_even else 'ad_min(length - j, AD_LANES)'};")
            yield

    def _along_row(self) -> None:
        signature = self._signature
        with self._each_vector():
            for number, value in enumerate(signature.values):
                if self._levels[number] == INNER:
                    self._lines.append(self._definition(number, value))
            for n, store in enumerate(signature.stores):
                self._lines.append(self._storing(n, store))

    def _definition(self, number: int, value: Load | Compute) -> str:
        is_bool = value.dtype == dtypes.bool_
        if isinstance(value, Load):
            text = f"ad_load{'_bools' * is_bool}(&{self._element(value.read, value.offsets)}, count)"
        else:
            text = (_form(self._signature, value) or "").format(*map(self._vector, value.operands))
        return f"const {'ad_ints' if is_bool else 'ad_floats'} v{number} = {text};"

    def _storing(self, n: int, store: Store) -> str:
        signature, value = self._signature, self._vector(store.value)
        if n not in self._reductions:
            suffix = "_bools" * (signature.accesses[signature.written(n)].dtype == dtypes.bool_)
            return f"ad_store{suffix}(&{self._element(signature.written(n))}, {value}, count);"
        if signature.along and store.combiner in _BOUNDS:  # NaN is tracked apart, which is off the critical path
            value = f"ad_select_v(ad_first_lanes(count), {value}, nan{n})"
            bound = _BOUNDS[store.combiner]
            return (
                f"partial{n} = {bound}(partial{n}, {value}); nan{n} = ad_select_v({value} != {value}, {value}, nan{n});"
            )
        if signature.along:
            return (
                f"partial{n} = ad_select_v(ad_first_lanes(count), {_reduced(store, f'partial{n}', value)}, partial{n});"
            )
        return f"partial{n}[j / AD_LANES] = {_reduced(store, f'partial{n}[j / AD_LANES]', value)};"

    def _reduce_row(self) -> None:
        self._lines += [
            f"ad_floats partial{n} = ad_all((float){identity}), nan{n} = partial{n};"
            for n, _, _, identity in self._each_reduction()
        ]
        self._row()
        for n, store, _, _ in self._each_reduction():
            if store.combiner in _BOUNDS:
                self._lines.append(f"partial{n} = {_BOUNDS[store.combiner]}(nan{n}, partial{n});")
            for gap in (gap for gap in (8, 4, 2, 1) if gap < self._lanes):
                swapped = f"const ad_floats other = ad_swapped(partial{n}, {gap});"
                self._lines.append(f"{{ {swapped} partial{n} = {_reduced(store, f'partial{n}', 'other')}; }}")
            self._accumulate(n, f"partial{n}[0]")

    def _declare_sums(self) -> None:
        self._lines += [f"ad_floats partial{n}[{self._capacity() // self._lanes}];" for n in self._reductions]

    def _clear_sums(self) -> None:
        with self._each_vector():
            self._lines += [
                f"partial{n}[j / AD_LANES] = ad_all((float){identity});" for n, _, _, identity in self._each_reduction()
            ]

    def _flush_sums(self) -> None:
        # Copies, all made first: a sum cannot stay in registers if it has an address, or must outlast a call.
        for n in self._reductions if self._is_unrolled else ():
            vectors = ", ".join(f"partial{n}[{v}]" for v in range(self._trips))
            self._lines.append(f"ad_floats copy{n}[] = {{{vectors}}};")
        sums = "copy" if self._is_unrolled else "partial"
        self._lines += [f"{self._shared(n, 'flush')}(acc{n}, (float *){sums}{n}, length);" for n in self._reductions]
