"""Sizes that are only known at run time, and arithmetic on them.

A `Dim` is a polynomial with integer coefficients, kept in one canonical form so that equal
sizes compare equal. What is not polynomial (a floor division, a broadcast) is an opaque factor.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeGuard

from anydiff.support.errors import ShapeError

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Sizes: TypeAlias = "Mapping[Symbol, Size]"
_Monomial: TypeAlias = "tuple[Symbol | SizeCall, ...]"

_serials = itertools.count()


class Traced:
    """A size that a compiler keeps symbolic. Unlike a `Dim` it has a value, so shape rules treat it as a number."""

    __slots__ = ()

    def scaled(self, factor: float) -> Any:
        """`floor(self * factor)` in float64."""
        raise NotImplementedError


def is_number(size: object) -> TypeGuard[int]:
    return isinstance(size, int | Traced)


class Keyed:
    """Compared, hashed and ordered by a canonical text."""

    key: str
    symbols: frozenset[Symbol]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Symbol(Keyed):
    """One run-time size. Named symbols are equal by name; each unnamed one equals only itself."""

    def __init__(self, name: str | None = None, *, from_data: bool = False) -> None:
        self.name = name
        self.from_data = from_data
        self.key = f"?{next(_serials):012}" if name is None else repr(name)
        self.symbols = frozenset([self])

    def substitute(self, sizes: Sizes) -> Size:
        return sizes[self] if self in sizes else self.dim()

    def dim(self) -> Size:
        return polynomial({(self,): 1})

    def __str__(self) -> str:
        return "?" if self.name is None else self.name


class SizeCall(Keyed):
    """A function of sizes that has no polynomial form."""

    def __init__(self, function: Callable[..., Size], *arguments: Size | None) -> None:
        self.function = function
        self.arguments = arguments
        self.key = f"{function.__name__}({','.join(map(_key_of, arguments))})"
        self.symbols = _symbols_of(arguments)

    def substitute(self, sizes: Sizes) -> Size:
        return self.function(*(a.substitute(sizes) if isinstance(a, Dim) else a for a in self.arguments))

    def __str__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.arguments))})"


def _real_operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, other: object) -> Any:
        if not isinstance(other, Real | Symbolic):
            return NotImplemented
        return Formula(function, other, self) if reflected else Formula(function, self, other)

    return method


class Symbolic(Keyed):
    """A number that depends on run-time sizes. Ops take one wherever they take a scalar."""

    __array_ufunc__ = None  # so that NumPy scalars leave the arithmetic to us

    def substitute(self, sizes: Sizes) -> Any:
        raise NotImplementedError

    __add__ = __radd__ = _real_operator(operator.add)
    __mul__ = __rmul__ = _real_operator(operator.mul)
    __sub__, __rsub__ = _real_operator(operator.sub), _real_operator(operator.sub, reflected=True)
    __truediv__ = _real_operator(operator.truediv)
    __rtruediv__ = _real_operator(operator.truediv, reflected=True)
    __pow__, __rpow__ = _real_operator(operator.pow), _real_operator(operator.pow, reflected=True)

    def __neg__(self) -> Any:
        return self * -1

    def _not_known(self) -> ShapeError:
        return ShapeError(f"{self} is only known at run time; pass it to an op instead of using its value")

    def __bool__(self) -> bool:
        raise self._not_known()

    def __int__(self) -> int:
        raise self._not_known()

    def __float__(self) -> float:
        raise self._not_known()

    def __lt__(self, other: object) -> bool:
        if isinstance(other, Real | Symbolic):
            raise self._not_known()
        return NotImplemented  # a variable compares element by element

    __le__ = __gt__ = __ge__ = __lt__


class Formula(Symbolic):
    """A real number computed from sizes, such as `1 / batch`."""

    def __init__(self, function: Callable[[Any, Any], Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments
        self.key = f"{function.__name__}<{','.join(map(_key_of, arguments))}>"
        self.symbols = _symbols_of(arguments)

    def substitute(self, sizes: Sizes) -> Any:
        left, right = (a.substitute(sizes) if isinstance(a, Symbolic) else a for a in self.arguments)
        try:
            return self.function(left, right)
        except ZeroDivisionError:  # an empty batch: answer as float arithmetic does
            return math.inf * left if self.function is operator.truediv else math.inf

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.arguments))})"


class Dim(Symbolic):
    """A size that is not a number until the graph runs: `Dim("batch")`, or `Dim()` for an unknown one."""

    def __init__(self, name: str | None = None) -> None:
        self._set_terms({(Symbol(name),): 1})

    def _set_terms(self, terms: Mapping[_Monomial, int]) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [f.key for f in term[0]])))
        self.key = "+".join(f"{c}*{'*'.join(f.key for f in factors)}" for factors, c in self._terms.items())
        self.symbols = frozenset().union(*(f.symbols for factors in terms for f in factors))
        factor = _lone_factor(self)
        self.symbol = factor if isinstance(factor, Symbol) else None

    @property
    def name(self) -> str | None:
        """The name, if this is a plain named dim."""
        return self.symbol.name if self.symbol else None

    def substitute(self, sizes: Sizes) -> Size:
        if self.symbol is not None:
            return sizes.get(self.symbol, self)
        total: Size = 0
        for factors, coefficient in self._terms.items():
            total = total + coefficient * product(factor.substitute(sizes) for factor in factors)
        return total

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return super().__add__(other)
        terms = dict(self._terms)
        for factors, coefficient in _terms_of(other).items():
            terms[factors] = terms.get(factors, 0) + coefficient
        return polynomial(terms)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Integral | Dim):
            return super().__mul__(other)
        terms: dict[_Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self._terms.items(), _terms_of(other).items()):
            factors = tuple(sorted(left + right, key=lambda factor: factor.key))
            terms[factors] = terms.get(factors, 0) + a * b
        return polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Integral):
            return self + -int(other)
        return self + -other if isinstance(other, Dim) else super().__sub__(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, other: Any) -> Any:
        return product([self] * other) if isinstance(other, int) and other >= 0 else super().__pow__(other)

    def __floordiv__(self, other: Any) -> Any:
        return floordiv(self, _as_size(other)) if isinstance(other, Integral | Dim) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return floordiv(int(other), self) if isinstance(other, Integral) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if isinstance(other, Integral | Dim) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if isinstance(other, Integral) else NotImplemented

    def __eq__(self, other: object) -> bool:
        """True only where the two are provably equal. A named dim also equals its name."""
        if isinstance(other, str):
            return self.name == other
        return self.key == other.key if isinstance(other, Dim) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name or self.key)

    def __repr__(self) -> str:
        texts = []
        for factors, coefficient in self._terms.items():
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
            texts.append(("-" if coefficient < 0 else "+") + "*".join(scale + [str(f) for f in factors]))
        return "".join(texts).removeprefix("+")


def _as_size(size: Integral | Dim) -> Size:
    return size if isinstance(size, Dim) else int(size)


def _key_of(value: object) -> str:
    return value.key if isinstance(value, Keyed) else repr(value)


def _symbols_of(values: Iterable[object]) -> frozenset[Symbol]:
    return frozenset().union(*(value.symbols for value in values if isinstance(value, Keyed)))


def _terms_of(size: Any) -> Mapping[_Monomial, int]:
    return size._terms if isinstance(size, Dim) else {(): int(size)}


def _lone_factor(size: Size) -> Symbol | SizeCall | None:
    (factors, coefficient), *others = _terms_of(size).items()
    return factors[0] if not others and coefficient == 1 and len(factors) == 1 else None


def polynomial(terms: Mapping[_Monomial, int]) -> Size:
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    dim = Dim.__new__(Dim)
    dim._set_terms(terms)
    return dim


def _opaque(function: Callable[..., Size], *arguments: Size | None) -> Size:
    return polynomial({(SizeCall(function, *arguments),): 1})


def never_negative(size: Size) -> bool:
    def safe(factor: Symbol | SizeCall) -> bool:
        if isinstance(factor, Symbol) or factor.function in (broadcast, slice_length):
            return True
        known = [never_negative(argument) for argument in factor.arguments if argument is not None]
        return any(known) if factor.function is maximum else all(known)

    return all(c >= 0 and all(map(safe, factors)) for factors, c in _terms_of(size).items())


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def floordiv(size: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ShapeError(f"the size {size} is divided by zero")
    if not isinstance(size, Dim) and not isinstance(divisor, Dim):
        return size // divisor
    (factors, scale), *others = _terms_of(divisor).items()
    exact: dict[_Monomial, int] = {}
    for monomial, coefficient in () if others else _terms_of(size).items():
        if coefficient % scale == 0 and all(monomial.count(f) >= factors.count(f) for f in factors):
            remaining = list(monomial)
            for factor in factors:
                remaining.remove(factor)
            exact[tuple(remaining)] = coefficient // scale
    quotient = polynomial(exact)
    rest = size - quotient * divisor
    if rest == 0:
        return quotient
    symbolic = isinstance(rest, Dim) or isinstance(divisor, Dim)
    return quotient + (_opaque(floordiv, rest, divisor) if symbolic else rest // divisor)


def scaled(size: Size, numerator: int, denominator: int) -> Size:
    """`floor(size * factor)` in float64, where the float `factor` is given as its exact ratio."""
    if max(numerator, denominator) <= 2**20:  # the product is not rounded
        return floordiv(size * numerator, denominator)
    if isinstance(size, Dim):
        return _opaque(scaled, size, numerator, denominator)
    factor = numerator / denominator
    return size.scaled(factor) if isinstance(size, Traced) else math.floor(size * factor)


def maximum(a: Size, b: Size) -> Size:
    if is_number(a) and is_number(b):
        return max(a, b)
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else _opaque(maximum, *sorted((a, b), key=_key_of))


def minimum(a: Size, b: Size) -> Size:
    if is_number(a) and is_number(b):
        return min(a, b)
    if never_negative(a - b):
        return b
    return a if never_negative(b - a) else _opaque(minimum, *sorted((a, b), key=_key_of))


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to. Any `Dim` may turn out to be 1."""
    if all(map(is_number, sizes)):
        first, *others = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
        if all(size == first for size in others):
            return first
    distinct: set[Size] = set()
    for size in sizes:
        factor = _lone_factor(size) if isinstance(size, Dim) else None
        nested = isinstance(factor, SizeCall) and factor.function is broadcast
        distinct.update(factor.arguments if nested else [size])  # type: ignore[union-attr, arg-type]
    distinct.discard(1)
    distinct -= {size for size in distinct if any(other in distinct for other in _capped(size))}
    numbers = [size for size in distinct if is_number(size)]
    if len(numbers) > 1:
        raise ShapeError(f"sizes {' and '.join(map(str, sorted(numbers)))} do not broadcast")
    if numbers or len(distinct) < 2:
        return numbers[0] if numbers else next(iter(distinct), 1)
    return _opaque(broadcast, *sorted(distinct, key=_key_of))


def _capped(size: Size) -> list[Size | None]:
    """[n] if `size` is `minimum(n, limit)`. With a limit above 1, a broadcast of the two is n, or else fails."""
    factor = _lone_factor(size) if isinstance(size, Dim) else None
    parts = factor.arguments if isinstance(factor, SizeCall) and factor.function is minimum else ()
    is_capped = any(isinstance(part, int) and part > 1 for part in parts)
    return [part for part in parts if is_capped and isinstance(part, Dim)]


def slice_indices(size: Any, start: Any, stop: Any, step: Any) -> tuple[int, int, int]:
    """`slice.indices`, for traced sizes too."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(end: Any, default: Any) -> Any:
        return default if end is None else max(end + size, low) if end < 0 else min(end, high)

    return clamped(start, low if step > 0 else high), clamped(stop, high if step > 0 else low), step


def slice_length(size: Size, start: Size | None, stop: Size | None, step: Size) -> Size:
    """How many of `size` items `[start:stop:step]` takes."""
    if not any(isinstance(part, Dim) for part in (size, start, stop, step)):
        begin, end, stride = slice_indices(size, start, stop, step)
        return max((end - begin + stride + (-1 if stride > 0 else 1)) // stride, 0)
    start, stop = (max(min(end, 2**62), -(2**62)) if isinstance(end, int) else end for end in (start, stop))
    if start is None and stop is None and isinstance(step, int):
        return floordiv(size + abs(step) - 1, abs(step))
    first = 0 if start is None else start
    if step == 1 and never_negative(first):
        if stop is None or (isinstance(stop, int) and stop < 0):
            return maximum(size + (stop or 0) - first, 0)
        if never_negative(stop):
            return maximum(minimum(stop, size) - first, 0)
    return _opaque(slice_length, size, start, stop, step)


def terms_of(size: Dim) -> Any:
    """The polynomial: each product of factors, with its coefficient."""
    return size._terms
