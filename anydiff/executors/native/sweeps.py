"""Dividing the work on a fused loop's row into sweeps, which are in plain C and in explicit vectors by turns.

Values with no vector form, as those of dropout and of a strided read, then do not keep the rest out
of vectors. A value that a later sweep needs is *staged* in an array on the stack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from anydiff.executors.compiler.plan import Compute, Load
from anydiff.executors.native.fused_loop_code import INNER, Access, LoopSignature
from anydiff.executors.native.vector_expressions import has_vector_form
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.scalars import COMPARISONS, operand

_WITH_RARE_CALLS = ("sin", "cos", "tan", "atan2", "hypot", "lgamma")  # see UNLESS in functions.h


def is_in_vectors(sweep: int) -> bool:
    return sweep % 2 == 1


def needs_vectors(value: Load | Compute) -> bool:
    """Whether a compiler would not vectorise a plain loop that holds it."""
    return isinstance(value, Compute) and any(node.op in _WITH_RARE_CALLS for node in value.expression.nodes())


def _compares_operands(value: Load | Compute) -> bool:
    if not isinstance(value, Compute) or value.expression.op not in COMPARISONS:
        return False
    return value.expression.arguments == (operand(0, dtypes.int64), operand(1, dtypes.int64))


class Sweeps:
    """The sweep of each value that changes along the row, and of each store. No store comes before a load."""

    def __init__(self, signature: LoopSignature, real: DType) -> None:
        values = signature.values
        inner = {number: values[number] for number, level in enumerate(signature.levels()) if level == INNER}

        def is_contiguous(access: Access) -> bool:
            return access.dtype in (real, dtypes.bool_) and access.step == 1

        def suits(value: Load | Compute) -> bool:
            if isinstance(value, Compute):
                return has_vector_form(value.expression, real)
            return is_contiguous(signature.accesses[value.read]) and inner.keys().isdisjoint(value.operands)

        def counts(value: Load | Compute) -> bool:
            access = signature.accesses[value.read] if isinstance(value, Load) and not value.offsets else None
            return access is not None and access.is_iota and access.step == 1

        # Comparisons of the position along the row with a bound, as in a causal mask. Each has its position's number.
        self.positions: dict[int, int] = {}
        for number, value in inner.items():
            changing = [each for each in value.operands if each in inner]
            if _compares_operands(value) and len(changing) == 1 and counts(values[changing[0]]):
                self.positions[number] = changing[0]
        plain = set[int]()
        for number, value in reversed(inner.items()):  # what a plain value is made from is plain too, if it can be
            if number in plain or not (number in self.positions or suits(value)):
                plain.update([number], (each for each in value.operands if not needs_vectors(values[each])))
        self.of_values: dict[int, int] = {}
        self.taken: dict[int, set[int]] = defaultdict(set)  # by each sweep, from earlier ones
        for number, value in inner.items():
            inputs = () if number in self.positions and number not in plain else value.operands
            self.of_values[number] = self._placed(inputs, number not in plain, 0)
        last_load = max((self.of_values[n] for n, value in inner.items() if isinstance(value, Load)), default=0)
        written = signature.accesses[signature.written(0) :]
        self.of_stores = [
            self._placed([store.value], bool(store.combiner) or is_contiguous(access), max(last_load, 1))
            for store, access in zip(signature.stores, written, strict=True)
        ]
        self.staged, self.count = set[int]().union(*self.taken.values()), max(self.of_stores) + 1

    def _placed(self, inputs: Sequence[int], in_vectors: bool, earliest: int) -> int:
        sweep = max([earliest, *(self.of_values.get(number, 0) for number in inputs)])
        sweep += is_in_vectors(sweep) != in_vectors
        self.taken[sweep].update(number for number in inputs if self.of_values.get(number, sweep) < sweep)
        return sweep
