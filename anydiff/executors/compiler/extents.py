"""Symbolic integers, with which one plan serves a range of sizes.

An `Extent` is a polynomial in the run's sizes. The passes compute with it as with an int, and ask of it in three ways:

- `a == b`, `divides` and `surely_less` hold only if that can be proved for every size in the range. Their "no" must be
  the safe answer, as in "these dims cannot be merged".
- `typical(a)` is its value in the middle of the range. It is for choices that only affect speed.
- `a < b` and `bool(a)` are answered for the sizes in hand, and leave a *guard*. The plan is used only for sizes that
  pass its guards, so for those every pass would have done the same.

Whatever needs the number itself, such as `range(a)`, gets it, and the plan is made again for that size alone.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

from anydiff.executors.program import typical_size
from anydiff.ir.dims import Traced, scaled

Number: TypeAlias = Any  # an int or an `Extent`
Monomial: TypeAlias = tuple[int, ...]  # the numbers of its atoms, in order
Terms: TypeAlias = dict[Monomial, int]
Relation: TypeAlias = Literal[">= 0", "== 0", "!= 0"]

_INT64, _FLOAT64 = struct.Struct("q"), struct.Struct("d")
_FUNCTIONS: dict[str, Any] = {"floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max}
_FUNCTIONS["scaled"] = lambda a, bits: scaled(a, *_FLOAT64.unpack(_INT64.pack(bits))[0].as_integer_ratio())
_MAX_RESIDUES = 64
_MAX_SPREAD, _SMALL = 8, 64  # of a size's greatest value over its least, unless the greatest is small


class Values(NamedTuple):
    """What is known of a number."""

    actual: int
    typical: int
    low: int
    high: int


def range_of(size: int, is_wide: bool) -> Values:
    """From a power of two to just below the next, or the same for powers of four. 0 and 1 have ranges of their own."""
    low = 1 << size.bit_length() >> 1
    if not is_wide or size < 4:
        return Values(size, typical_size(size), low, max(2 * low - 1, 0))
    low >>= low.bit_length() % 2 == 0
    return Values(size, 2 * low, low, 4 * low - 1)


class Atom(NamedTuple):
    """A factor. A "size" is the run's size of that number, and a "quotient" a new unknown: its operands' floordiv.

    The second operand of a "scaled" holds the bits of a float64.
    """

    kind: str
    operands: tuple[Number, ...]
    values: Values
    unknowns: frozenset[int]


class Extent(Traced):
    """Equal polynomials are one object."""

    __slots__ = ("space", "terms", "values")
    __array_ufunc__ = None

    def __init__(self, space: Space, terms: Terms) -> None:
        self.space, self.terms = space, terms
        actual = typical = low = high = 0
        for monomial, coefficient in terms.items():
            term = Values(coefficient, coefficient, coefficient, coefficient)
            for atom in monomial:
                term = _product(term, space.atoms[atom].values)
            actual, typical, low, high = actual + term[0], typical + term[1], low + term[2], high + term[3]
        signs = {times > 0 for monomial, times in terms.items() if monomial}
        if len(signs) > 1 and low <= 0 <= high and any(_is_quotient(space, monomial) for monomial in terms):
            lowest, highest = _relaxed_bounds(space, terms)
            low, high = max(low, lowest), min(high, highest)
        self.values = Values(actual, typical, low, high)

    def __add__(self, other: Any) -> Number:
        return self.space.apply(_add, self, other) if other is not _ZERO else self

    def __mul__(self, other: Any) -> Number:
        return self.space.apply(_multiply, self, other) if other is not _ONE else self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Number:
        return self * -1

    def __sub__(self, other: Any) -> Number:
        return self + -other

    def __rsub__(self, other: Any) -> Number:
        return -self + other

    def __floordiv__(self, other: Any) -> Number:
        return self.space.apply(_floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Number:
        return self.space.apply(_floordiv, other, self)

    def __mod__(self, other: Any) -> Number:
        return self.space.apply(_mod, self, other)

    def __rmod__(self, other: Any) -> Number:
        return self.space.apply(_mod, other, self)

    def scaled(self, factor: float) -> Number:
        return self.space.atom("scaled", self, _INT64.unpack(_FLOAT64.pack(factor))[0])

    def __abs__(self) -> Number:
        return -self if self < 0 else self

    def __ge__(self, other: Any) -> bool:
        return self.space.is_nonnegative(self - other)

    def __le__(self, other: Any) -> bool:
        return self.space.is_nonnegative(other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self.values.low > 0 or not self.space.is_zero(self)

    def __eq__(self, other: object) -> bool:
        if self is other or not self.space.is_checking or not isinstance(other, Extent | Integral):
            return self is other
        return self.space.is_zero(self - other)

    __hash__ = object.__hash__

    def __index__(self) -> int:
        self.space.pin(self.space.unknowns_of(self))
        return self.values.actual

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __format__(self, format_spec: str) -> str:
        return format(self.values.actual, format_spec)

    def __repr__(self) -> str:
        return str(self.values.actual)


_ZERO, _ONE = 0, 1


def is_extent(number: Number) -> bool:
    return type(number) is Extent


def values_of(number: Number) -> Values:
    return number.values if type(number) is Extent else Values(number, number, number, number)


def typical(number: Number) -> int:
    """Positive if it can be: `n - 28` may count tasks or bytes, in a range whose middle is 24."""
    if type(number) is not Extent:
        return int(number)
    _, middle, _, high = number.values
    return high if middle < 1 <= high else middle


def actual(number: Number) -> int:
    """For messages. A plan must not depend on it."""
    return number.values.actual if type(number) is Extent else number


def least(number: Number) -> int:
    return values_of(number).low


def most(number: Number) -> int:
    return values_of(number).high


def typical_product(numbers: Iterable[Number]) -> int:
    return math.prod(map(typical, numbers))


def surely_less(a: Number, b: Number) -> bool:
    return least(b - a) > 0


def divides(divisor: Number, number: Number) -> bool:
    if type(divisor) is int and type(number) is int:
        return not number % divisor
    return _divided(_terms(number), _terms(divisor))[1] == {}


def minimum(a: Number, b: Number) -> Number:
    """Unlike `min`, it leaves no guard."""
    return a if least(b - a) >= 0 else b if most(b - a) <= 0 else _space_of(a, b).atom("min", a, b)


def maximum(a: Number, b: Number) -> Number:
    return b if least(b - a) >= 0 else a if most(b - a) <= 0 else _space_of(a, b).atom("max", a, b)


def gcd(a: Number, b: Number) -> Number:
    """A divisor of both: the greatest that is easily found."""
    if type(a) is int and type(b) is int:
        return math.gcd(a, b)
    if a == 0 or b == 0:
        return a + b
    factor = math.gcd(*_terms(a).values(), *_terms(b).values())
    for number in (a, b):
        primitive = number // math.gcd(*_terms(number).values())
        if divides(primitive, a) and divides(primitive, b):
            return factor * primitive
    return _space_of(a, b).polynomial({_common_monomial([*_terms(a), *_terms(b)]): factor})


class Space:
    """The extents of one plan, and what it has assumed of them.

    When two extents turn out to be equal, one unknown is replaced by the others. What has been made so far then holds
    the same number in two forms, so the plan `is_stale`, and is made again.
    """

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[tuple[Relation, Extent], None] = {}
        self.is_stale = self.is_checking = False
        self._replacements: dict[int, Number] = {}
        self._extents: dict[frozenset[tuple[Monomial, int]], Extent] = {}
        self._results: dict[Any, Number] = {}

    def size(self, number: int, values: Values) -> Number:
        return self._new_atom("size", (number,), values, None)

    def polynomial(self, terms: Terms) -> Number:
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._extents:
            self._extents[key] = Extent(self, dict(sorted(terms.items())))
        return self._extents[key]

    def apply(self, function: Any, a: Any, b: Any) -> Number:
        if not {type(a), type(b)} <= _NUMBERS:
            if not all(isinstance(x, Extent | Integral) for x in (a, b)):
                return _IN_FLOATS[function](*(int(x) if type(x) is Extent else x for x in (a, b)))
            a, b = (x if type(x) is Extent else int(x) for x in (a, b))
        key = function, _key(a), _key(b)
        if key not in self._results:
            with self.checking(False):
                self._results[key] = function(self, a, b)
        return self._results[key]

    def atom(self, kind: str, a: Number, b: Number) -> Number:
        key = kind, _key(a), _key(b)
        if key not in self._results:
            x, y, function = values_of(a), values_of(b), _FUNCTIONS[kind]
            divisors = max(y.low, 1), max(y.high, 1)
            if kind == "mod":
                ends = [0, divisors[1] - 1]
            elif kind == "floordiv":
                ends = [end // divisor for end in x[2:] for divisor in divisors]
            else:
                ends = [function(x.low, y.low), function(x.high, y.high)]
            usual = function(x.typical, y.typical if kind in ("min", "max") else max(y.typical, 1))
            values = Values(function(x.actual, y.actual), usual, min(ends), max(ends))
            self._results[key] = self._new_atom(kind, (a, b), values, self.unknowns_of(a) | self.unknowns_of(b))
        return self._results[key]

    def _new_atom(self, kind: str, operands: tuple[Number, ...], values: Values, unknowns: Any) -> Number:
        if values.low == values.high:
            return values.low
        self.atoms.append(Atom(kind, operands, values, frozenset([len(self.atoms)]) if unknowns is None else unknowns))
        return self.polynomial({(len(self.atoms) - 1,): 1})

    def unknowns_of(self, number: Number) -> frozenset[int]:
        return frozenset().union(*(self.atoms[atom].unknowns for monomial in _terms(number) for atom in monomial))

    # Guards

    @contextmanager
    def checking(self, is_checking: bool = True) -> Iterator[None]:
        """For shape rules, where "no" is not the safe answer: `==` is then answered for the sizes in hand."""
        before, self.is_checking = self.is_checking, is_checking
        try:
            yield
        finally:
            self.is_checking = before

    def is_nonnegative(self, number: Number) -> bool:
        values = values_of(number)
        if values.low < 0 <= values.high:
            self.guards[">= 0", number if values.actual >= 0 else -1 - number] = None
        return values.actual >= 0

    def is_zero(self, number: Number) -> bool:
        values = values_of(number)
        if type(number) is Extent and values.low <= 0 <= values.high:
            self.guards["!= 0" if values.actual else "== 0", number] = None
            if not values.actual:
                with self.checking(False):
                    self._solve(self.simplified(number))
        return not values.actual

    def pin(self, unknowns: Iterable[int]) -> None:
        """Has the plan serve only the values that these have now."""
        for unknown in sorted(unknowns):
            self.is_zero(self.polynomial({(unknown,): 1}) - self.atoms[unknown].values.actual)

    def narrow(self, size: Number) -> None:
        """Gives a positive `n - m` a range of its own, if those of n and m say little of it. Then n is m plus that."""
        values = values_of(size)
        if values.high < max(_MAX_SPREAD * values.low, _SMALL):
            return
        if (simpler := self.simplified(size)) is not size:
            return self.narrow(simpler)
        (monomial, coefficient), *others = sorted(size.terms.items(), key=lambda term: -term[1])
        rest = self.polynomial({monomial: 1}) - size
        if coefficient == 1 and others and others[0][1] < 0 and self._can_replace(monomial, rest):
            own = range_of(values.actual, is_wide=True)
            self.is_nonnegative(size - own.low)
            self.is_nonnegative(own.high - size)
            self._replacements[monomial[0]] = rest + self._new_atom("quotient", (size, 1), own, None)
            self.is_stale = True

    def _can_replace(self, monomial: Monomial, by: Number) -> bool:
        is_unknown = len(monomial) == 1 and self.atoms[monomial[0]].kind in ("size", "quotient")
        return is_unknown and monomial[0] not in self.unknowns_of(by)

    def _solve(self, zero: Number) -> None:
        self.is_stale = True
        if type(zero) is not Extent:
            return
        factor = tuple(atom for atom in _common_monomial(zero.terms) if self.atoms[atom].values.low > 0)
        zero = zero // self.polynomial({factor: math.gcd(*zero.terms.values())})
        for monomial, coefficient in reversed(_terms(zero).items()):
            rest = zero - self.polynomial({monomial: coefficient})
            if abs(coefficient) == 1 and self._can_replace(monomial, rest):
                self._replacements[monomial[0]] = -coefficient * rest
                return
        for atom in (self.atoms[atom] for monomial in _terms(zero) for atom in monomial):
            divisor = atom.operands[-1]
            if atom.kind in ("floordiv", "mod") and type(divisor) is int and divisor <= _MAX_RESIDUES:
                return self._split_by_residue(min(atom.unknowns), divisor)
        self.pin(self.unknowns_of(zero))

    def _split_by_residue(self, unknown: int, divisor: int) -> None:
        """As for `n == n // 2 * 2`: from here on, n is 2 times a new unknown."""
        old = self.polynomial({(unknown,): 1})
        values = Values(*(value // divisor for value in old.values))
        new = self._new_atom("quotient", (old, divisor), values, None) * divisor + old.values.actual % divisor
        self.guards["== 0", old - new] = None
        self._replacements[unknown] = new

    def simplified(self, number: Number) -> Number:
        """Without the unknowns that have been replaced."""

        def factor(number: int) -> Number:
            atom = self.atoms[number]
            if number in self._replacements:
                return self.simplified(self._replacements[number])
            if atom.unknowns.isdisjoint(self._replacements):
                return self.polynomial({(number,): 1})
            function: Any = {"min": minimum, "max": maximum}.get(atom.kind) or _FUNCTIONS[atom.kind]
            return function(*map(self.simplified, atom.operands))

        return sum(coefficient * math.prod(map(factor, monomial)) for monomial, coefficient in _terms(number).items())


_NUMBERS = {int, Extent}


def _key(number: Number) -> Any:
    return number if type(number) is int else (id(number),)


def _space_of(a: Number, b: Number) -> Space:
    return (a if type(a) is Extent else b).space


def _terms(number: Number) -> Terms:
    return number.terms if type(number) is Extent else {(): number} if number else {}


def _product(a: Values, b: Values) -> Values:
    ends = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
    return Values(a.actual * b.actual, a.typical * b.typical, min(ends), max(ends))


def _is_quotient(space: Space, monomial: Monomial) -> bool:
    """Whether it is a lone floordiv by a plain number."""
    return (
        len(monomial) == 1 and (atom := space.atoms[monomial[0]]).kind == "floordiv" and type(atom.operands[1]) is int
    )


def _relaxed_bounds(space: Space, terms: Terms) -> tuple[int, int]:
    """With each `n // d` as `n / d` less a fraction, so that the n cancels in `n - n // 2 * 2`."""
    pending: list[tuple[Monomial, Any]] = list(terms.items())
    exact, ends = defaultdict[Monomial, Any](int), []
    for monomial, times in pending:
        if _is_quotient(space, monomial):
            dividend, divisor = space.atoms[monomial[0]].operands
            share = Fraction(times, divisor)
            pending += [(each, own * share) for each, own in dividend.terms.items()]
            ends.append((0, share - times))
        else:
            exact[monomial] += times
    for monomial, times in exact.items():
        values = functools.reduce(_product, (space.atoms[atom].values for atom in monomial), Values(1, 1, 1, 1))
        ends.append((times * values.low, times * values.high))
    return math.ceil(sum(map(min, ends))), math.floor(sum(map(max, ends)))


def _add(space: Space, a: Number, b: Number) -> Number:
    terms = dict(_terms(a))
    for monomial, coefficient in _terms(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return space.polynomial(terms)


def _multiply(space: Space, a: Number, b: Number) -> Number:
    terms: Terms = {}
    for left, x in _terms(a).items():
        for right, y in _terms(b).items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return space.polynomial(terms)


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _common_monomial(monomials: Iterable[Monomial]) -> Monomial:
    def common(a: Monomial, b: Monomial) -> Monomial:
        return tuple(atom for n, atom in enumerate(a) if a[: n + 1].count(atom) <= b.count(atom))

    return functools.reduce(common, monomials)


def _divided(dividend: Mapping[Monomial, int], divisor: Mapping[Monomial, int]) -> tuple[Terms, Terms]:
    """Long division: the quotient, and the terms that are left."""

    def order(monomial: Monomial) -> Any:
        return len(monomial), monomial[::-1]

    leading, pending, quotient, left = max(divisor, key=order), dict(dividend), Terms(), Terms()
    while pending:
        monomial = max(pending, key=order)
        coefficient, factor = pending.pop(monomial), _without(monomial, leading)
        if coefficient and (factor is None or coefficient % divisor[leading]):
            left[monomial] = coefficient
        elif coefficient and factor is not None:
            times = quotient[factor] = coefficient // divisor[leading]
            for other in divisor.keys() - {leading}:
                product = tuple(sorted(other + factor))
                pending[product] = pending.get(product, 0) - times * divisor[other]
    return quotient, left


def _split(space: Space, a: Number, b: Number) -> tuple[Number, Number]:
    """A part of the quotient by a positive `b`, and what is left of `a`."""
    quotient, left = map(space.polynomial, _divided(_terms(a), _terms(b)))
    whole = _terms(left).get((), 0) // b if type(b) is int else 0
    return quotient + whole, left - whole * b


def _floordiv(space: Space, a: Number, b: Number) -> Number:
    if b < 0:
        return -a // -b
    if not b:
        raise ZeroDivisionError
    quotient, left = _split(space, a, b)
    if least(left) >= 0 and (left == 0 or surely_less(left, b)):
        return quotient
    # A size after several strides has one form, whether or not an exporter has merged them.
    varying = {monomial: times for monomial, times in _terms(left).items() if monomial} if type(b) is int else {}
    if varying and (common := math.gcd(b, *varying.values())) > 1:
        return quotient + left // common // (b // common)
    if [*varying.values()] == [1] and _is_quotient(space, monomial := next(iter(varying))):
        dividend, inner = space.atoms[monomial[0]].operands
        return quotient + (dividend + inner * left.terms.get((), 0)) // (inner * b)
    return quotient + space.atom("floordiv", left, b)


def _mod(space: Space, a: Number, b: Number) -> Number:
    if b < 0:
        return -(-a % -b)
    if not b:
        raise ZeroDivisionError
    left = _split(space, a, b)[1]
    return left if least(left) >= 0 and (left == 0 or surely_less(left, b)) else space.atom("mod", left, b)


_IN_FLOATS = {_add: operator.add, _multiply: operator.mul, _floordiv: operator.floordiv, _mod: operator.mod}
