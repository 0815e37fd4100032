"""A plan's extents and guards as straight-line code for `formulas.c`, which works them out for each set of sizes."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence

from anydiff.executors.compiler.extents import Extent, Monomial, Number, Space
from anydiff.executors.native.kernels import Source, from_file

_LIMIT = 2**62


class Formula(enum.IntEnum):
    """Each has two arguments, and its result goes to the next register. All but the first take registers."""

    NUMBER = 1
    SUM = 2
    PRODUCT = 3
    FLOORDIV = 4
    MOD = 5
    MIN = 6
    MAX = 7
    SCALED = 8
    # Guards.
    NONNEGATIVE = 9
    ZERO = 10
    NONZERO = 11


_GUARDS = {">= 0": Formula.NONNEGATIVE, "== 0": Formula.ZERO, "!= 0": Formula.NONZERO}


@functools.cache
def formulas_source() -> Source:
    return from_file("formulas.c", {formula.name: formula.value for formula in Formula})


class Formulas:
    """The first registers hold the run's sizes. It is made once the plan has all of its extents and guards."""

    def __init__(self, space: Space, sizes: int) -> None:
        self._sizes, self._words = sizes, list[int]()
        self._registers: dict[object, int] = {}
        self._atoms: list[int] = []
        for kind, operands, _, _ in space.atoms:
            if kind == "size":
                self._atoms.append(operands[0])
            else:
                formula = Formula.FLOORDIV if kind == "quotient" else Formula[kind.upper()]
                self._atoms.append(self._emit(formula, *map(self.register, operands)))
        for relation, extent in space.guards:
            self._emit(_GUARDS[relation], self.register(extent), 0)

    @property
    def register_count(self) -> int:
        return self._sizes + len(self._words) // 3

    def program(self, template: Sequence[Number]) -> list[int]:
        """For `formulas.c`. It works out the registers, and follows them with the template's numbers."""
        patches = [x for at, word in enumerate(template) if type(word) is Extent for x in (at, self.register(word))]
        header = [self._sizes, len(self._words) // 3, len(template), len(patches) // 2]
        return [*header, *self._words, *(0 if type(word) is Extent else word for word in template), *patches]

    def value(self, number: Number, registers: Sequence[int]) -> int:
        if type(number) is not Extent:
            return number  # type: ignore[no-any-return]
        terms = number.terms.items()
        return sum(times * math.prod([registers[self._atoms[atom]] for atom in atoms]) for atoms, times in terms)

    def register(self, number: Number) -> int:
        if type(number) is not Extent:
            return self._emit(Formula.NUMBER, number, 0)
        if number not in self._registers:
            if max(-number.values.low, number.values.high) >= _LIMIT:
                raise OverflowError  # the plan is then made for one size, in Python's integers
            total, *terms = (self._term(monomial, coefficient) for monomial, coefficient in number.terms.items())
            for term in terms:
                total = self._emit(Formula.SUM, total, term)
            self._registers[number] = total
        return self._registers[number]

    def _term(self, monomial: Monomial, coefficient: int) -> int:
        factors = [self._atoms[atom] for atom in monomial]
        product, *others = factors + ([self.register(coefficient)] if coefficient != 1 or not factors else [])
        for factor in others:
            product = self._emit(Formula.PRODUCT, product, factor)
        return product

    def _emit(self, formula: Formula, a: int, b: int) -> int:
        if (formula, a, b) not in self._registers:
            self._registers[formula, a, b] = self.register_count
            self._words += [formula, a, b]
        return self._registers[formula, a, b]
