"""Comparisons, logic and selection."""

from __future__ import annotations

import math
import operator
from typing import Any

from anydiff.ir import ALL_DTYPES, Array, Builder, Variable, dtypes, forms, kernel_op
from anydiff.ir.forms import unless_constant
from anydiff.ir.scalars import Expression, Scalar, call, constant, select
from anydiff.ops.common.families import Declare, broadcast_rule, pointwise


def _comparison(expression: Expression) -> Declare:
    return pointwise(expression, ALL_DTYPES, result="bool")


@_comparison(Scalar.equals)
def equal(xp: Any, a: Array, b: Array) -> Array:
    """`a == b`."""
    return a == b


@_comparison(Scalar.differs)
def not_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a != b`."""
    return a != b


@_comparison(operator.lt)
def less(xp: Any, a: Array, b: Array) -> Array:
    """`a < b`."""
    return a < b


@_comparison(operator.le)
def less_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a <= b`."""
    return a <= b


@_comparison(operator.gt)
def greater(xp: Any, a: Array, b: Array) -> Array:
    """`a > b`."""
    return a > b


@_comparison(operator.ge)
def greater_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a >= b`."""
    return a >= b


def _logical(expression: Expression, *rules: tuple[int, bool, int]) -> Declare:
    return pointwise(expression, (dtypes.bool_,), specialize=unless_constant(*rules))


@_logical(operator.and_, (0, True, 1), (1, True, 0), (0, False, 0), (1, False, 1))
def logical_and(xp: Any, a: Array, b: Array) -> Array:
    """`a & b` of booleans."""
    return a & b


@_logical(operator.or_, (0, False, 1), (1, False, 0), (0, True, 0), (1, True, 1))
def logical_or(xp: Any, a: Array, b: Array) -> Array:
    """`a | b` of booleans."""
    return a | b


@_logical(operator.xor)
def logical_xor(xp: Any, a: Array, b: Array) -> Array:
    """`a ^ b` of booleans."""
    return a ^ b


@_logical(operator.invert)
def logical_not(xp: Any, x: Array) -> Array:
    """`~x` of booleans."""
    return ~x


@pointwise(lambda x: x.differs(x), ALL_DTYPES, result="bool")
def isnan(xp: Any, x: Array) -> Array:
    """Whether `x` is NaN."""
    return xp.isnan(x)


@pointwise(
    {"float": lambda x: call("abs", x).equals(math.inf), "any": lambda x: constant(0, dtypes.bool_)},
    ALL_DTYPES,
    result="bool",
)
def isinf(xp: Any, x: Array) -> Array:
    """Whether `x` is plus or minus infinity."""
    return xp.isinf(x)


@pointwise(
    {"float": lambda x: call("abs", x) < math.inf, "any": lambda x: constant(1, dtypes.bool_)},
    ALL_DTYPES,
    result="bool",
)
def isfinite(xp: Any, x: Array) -> Array:
    """Whether `x` is neither infinite nor NaN."""
    return xp.isfinite(x)


def _selected(sd: Builder, live: Variable | None, port: str, condition: Variable, *branches: Variable) -> Variable:
    chosen = condition if port == "a" else ~condition
    return chosen if live is None else live & chosen


@kernel_op(
    inputs={"condition": "bool", "a": "T", "b": "T"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=broadcast_rule,
    elementwise=True,
    namespace="sd",
    form=forms.Pointwise(select, specialize=unless_constant((0, True, 1), (0, False, 2))),
    guard=_selected,
)
def where(xp: Any, condition: Array, a: Array, b: Array) -> Array:
    """`a` where `condition` holds, and `b` elsewhere.

    Elementwise ops, broadcasts and sums that feed it add nothing to a gradient where they were not
    selected, even if they are NaN or infinite there.
    """
    return xp.where(condition, a, b)
