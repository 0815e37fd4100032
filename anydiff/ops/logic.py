"""Comparisons, logic and selection."""

from __future__ import annotations

from typing import Any

from anydiff.ir import ALL_DTYPES, Array, Builder, Variable, dtypes, forms, kernel_op
from anydiff.ir.forms import unless_constant
from anydiff.ops.common.families import Declare, broadcast_rule, pointwise


def _comparison(symbol: str) -> Declare:
    return pointwise(f"{{0}} {symbol} {{1}}", ALL_DTYPES, result="bool")


@_comparison("==")
def equal(xp: Any, a: Array, b: Array) -> Array:
    """`a == b`."""
    return a == b


@_comparison("!=")
def not_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a != b`."""
    return a != b


@_comparison("<")
def less(xp: Any, a: Array, b: Array) -> Array:
    """`a < b`."""
    return a < b


@_comparison("<=")
def less_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a <= b`."""
    return a <= b


@_comparison(">")
def greater(xp: Any, a: Array, b: Array) -> Array:
    """`a > b`."""
    return a > b


@_comparison(">=")
def greater_equal(xp: Any, a: Array, b: Array) -> Array:
    """`a >= b`."""
    return a >= b


def _logical(expression: str, *rules: tuple[int, bool, str]) -> Declare:
    return pointwise(expression, (dtypes.bool_,), specialize=unless_constant(*rules))


@_logical("{0} & {1}", (0, True, "{1}"), (1, True, "{0}"), (0, False, "{0}"), (1, False, "{1}"))
def logical_and(xp: Any, a: Array, b: Array) -> Array:
    """`a & b` of booleans."""
    return a & b


@_logical("{0} | {1}", (0, False, "{1}"), (1, False, "{0}"), (0, True, "{0}"), (1, True, "{1}"))
def logical_or(xp: Any, a: Array, b: Array) -> Array:
    """`a | b` of booleans."""
    return a | b


@_logical("{0} ^ {1}")
def logical_xor(xp: Any, a: Array, b: Array) -> Array:
    """`a ^ b` of booleans."""
    return a ^ b


@_logical("{0} ^ 1")
def logical_not(xp: Any, x: Array) -> Array:
    """`~x` of booleans."""
    return ~x


@pointwise("{0} != {0}", ALL_DTYPES, result="bool")
def isnan(xp: Any, x: Array) -> Array:
    """Whether `x` is NaN."""
    return xp.isnan(x)


@pointwise({"float": "fabs{f}({0}) == AD_INFINITY", "any": "0"}, ALL_DTYPES, result="bool")
def isinf(xp: Any, x: Array) -> Array:
    """Whether `x` is plus or minus infinity."""
    return xp.isinf(x)


@pointwise({"float": "fabs{f}({0}) < AD_INFINITY", "any": "1"}, ALL_DTYPES, result="bool")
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
    form=forms.Pointwise("{0} ? {1} : {2}", specialize=unless_constant((0, True, "{1}"), (0, False, "{2}"))),
    guard=_selected,
)
def where(xp: Any, condition: Array, a: Array, b: Array) -> Array:
    """`a` where `condition` holds, and `b` elsewhere.

    Elementwise ops, broadcasts and sums that feed it add nothing to a gradient where they were not
    selected, even if they are NaN or infinite there.
    """
    return xp.where(condition, a, b)
