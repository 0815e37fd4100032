"""Typed expressions of scalars: what a pointwise primitive computes for one element. Each target prints them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# The functions that targets provide, and what each costs in additions.
FLOAT_FUNCTIONS = {
    **dict.fromkeys(("abs", "floor", "ceil", "trunc", "rint"), 1),
    **{"sqrt": 6, "exp": 14, "expm1": 16, "log": 20, "tanh": 22, "log1p": 26, "erf": 30},
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"), 26),
    **dict.fromkeys(("asinh", "acosh", "atanh"), 40),
    **dict.fromkeys(("log2", "log10", "pow", "hypot", "erfc", "lgamma", "floor_divide", "mod"), 60),
}
_COSTS: dict[str, float] = {
    **FLOAT_FUNCTIONS,
    **{"operand": 0, "constant": 0, "/": 4, "%": 30, "threefry": 100},
    **dict.fromkeys((*COMPARISONS, "select", "&", "|", "^"), 0.5),
    **dict.fromkeys(("floor_divide_int", "mod_int", "power_int", "power_uint"), 30),
    **{"from_float16": 4, "from_bfloat16": 4, "to_float16": 6, "to_bfloat16": 6},
}


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        pair = self, _like(self, other)
        return _node(symbol, dtypes.bool_ if symbol in COMPARISONS else self.dtype, pair[::-1] if reflected else pair)

    return method


@dataclass(frozen=True, eq=False)
class Scalar:
    """Equal expressions are one object, so `==` compares them; `equals` and `differs` build a comparison.

    `op` is "operand", "constant", "cast", "select", one of C's operators, or a function's name.
    """

    op: str
    dtype: DType
    arguments: tuple[Scalar, ...]
    value: Any  # a constant's, or an operand's number

    __add__, __sub__, __mul__, __truediv__, __mod__ = map(_operator, "+-*/%")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("&", "|", "^", "<<", ">>"))
    equals, differs, __lt__, __le__, __gt__, __ge__ = map(_operator, COMPARISONS)
    __rtruediv__ = _operator("/", reflected=True)

    def __neg__(self) -> Scalar:
        return _node("-", self.dtype, (self,))

    def __invert__(self) -> Scalar:
        return self ^ 1 if self.dtype == dtypes.bool_ else _node("~", self.dtype, (self,))

    def astype(self, dtype: DType) -> Scalar:
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == dtypes.bool_ else _node("cast", dtype, (self,))

    def nodes(self) -> Iterator[Scalar]:
        """Each after its arguments, and as often as it is used."""
        for argument in self.arguments:
            yield from argument.nodes()
        yield self

    def renumbered(self, numbers: Mapping[int, int]) -> Scalar:
        """With other operands."""
        value = numbers[self.value] if self.op == "operand" else self.value
        return _node(self.op, self.dtype, tuple(each.renumbered(numbers) for each in self.arguments), value)

    @property
    def cost(self) -> int:
        """In additions. A costly value is stored instead of being computed again."""
        return _cost(self)


Expression: TypeAlias = Callable[..., Scalar]  # from the operands

_made: dict[Any, Scalar] = {}


def _node(op: str, dtype: DType, arguments: tuple[Scalar, ...] = (), value: Any = None) -> Scalar:
    key = op, dtype, arguments, value
    return _made.get(key) or _made.setdefault(key, Scalar(*key))


@functools.cache
def _cost(expression: Scalar) -> int:
    return math.ceil(sum(_COSTS.get(node.op, 1) for node in set(expression.nodes())))


def _like(model: Scalar, value: Any) -> Scalar:
    return value if isinstance(value, Scalar) else constant(value, model.dtype)


def operand(number: int, dtype: DType) -> Scalar:
    return _node("operand", dtype, (), number)


def constant(value: float, dtype: DType) -> Scalar:
    """A small whole number, or an infinity."""
    return _node("constant", dtype, (), value)


def select(condition: Scalar, chosen: Any, otherwise: Any) -> Scalar:
    model = chosen if isinstance(chosen, Scalar) else otherwise
    return _node("select", model.dtype, (condition, _like(model, chosen), _like(model, otherwise)))


def call(function: str, *arguments: Scalar, dtype: DType | None = None) -> Scalar:
    return _node(function, arguments[0].dtype if dtype is None else dtype, arguments)


def calling(function: str) -> Expression:
    return functools.partial(call, function)


def picking(number: int) -> Expression:
    return lambda *operands: operands[number]


def add(a: Scalar, b: Scalar) -> Scalar:
    return a | b if a.dtype == dtypes.bool_ else a + b


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """NaN if either is."""
    return select((a > b) | a.differs(a), a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return select((a < b) | a.differs(a), a, b)


COMBINERS: dict[str, Expression] = {"add": add, "mul": Scalar.__mul__, "max": maximum, "min": minimum}
