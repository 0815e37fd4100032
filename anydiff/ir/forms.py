"""What a primitive is, in terms that a code generator can use.

A primitive declares one form. The planner's passes look at forms and never at op names, and a
primitive without one runs its array kernel between generated kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from anydiff.ir.scalars import Expression, picking

Combiner: TypeAlias = Literal["add", "mul", "min", "max"]


class Form:
    pass


@dataclass(frozen=True)
class Pointwise(Form):
    """One scalar expression for each element.

    A mapping picks the expression by the last operand's kind ("bool", "int", "uint", "float"), with "any" as the
    default.
    """

    expression: Expression | Mapping[str, Expression]
    # Given each operand's value where it is one constant (else None): a cheaper expression, or None.
    specialize: Callable[..., Expression | None] | None = None


class Convert(Form):
    """The same values in the result's dtype."""


@dataclass(frozen=True)
class Reshape(Form):
    """The same elements in the same order, in the result's shape."""

    blocks_gradient: bool = False


class Barrier(Form):
    """Its first operand, as a value that no pass takes to be equal to any other, and that waits for the rest."""


class IndexMap(NamedTuple):
    """Element `i` of a view is the base's element at `starts`, plus `i[d] * step` along `axis` for each d."""

    axis_strides: tuple[tuple[int, int] | None, ...]  # (axis, step) for each dim of the view; None broadcasts
    starts: tuple[int, ...]


@dataclass(frozen=True)
class View(Form):
    index_map: Callable[..., IndexMap]  # from the operand's shape and the attributes


@dataclass(frozen=True)
class Place(Form):
    """The operands written side by side into an array of zeros."""

    index_maps: Callable[..., Sequence[IndexMap]]  # from a list of the operands' shapes, and the attributes


@dataclass(frozen=True)
class Reduce(Form):
    combiner: Combiner
    axes: Callable[..., Sequence[int]]  # from the operand's shape and the attributes


@dataclass(frozen=True)
class Cumulative(Form):
    combiner: Combiner


@dataclass(frozen=True)
class Fill(Form):
    """A result that depends on sizes alone, so the planner computes it."""


class Iota(Form):
    """0, 1, 2, ... in row-major order."""


class CheckIndex(Form):
    """Indices made non-negative, or an error if one is out of range."""


class Gather(Form):
    """`x[indices]`, on the leading axes."""


class Scatter(Form):
    """A copy of `x`, with `updates` combined in at `indices` on the leading axes."""


class MatMul(Form):
    pass


@dataclass(frozen=True)
class Convolution(Form):
    result: Literal["output", "input", "weight"]  # which of a convolution's three arrays is computed


class OverlapAdd(Form):
    """The adjoint of taking sliding windows."""


@dataclass(frozen=True)
class Control(Form):
    """An op that runs other nodes. Each executor implements it, so it has no kernel."""

    kind: Literal["scan", "branch", "while"]


def unless_constant(*rules: tuple[int, Any, int]) -> Callable[..., Expression | None]:
    """A `Pointwise.specialize` from rules of (operand, its constant value, the operand that the result is then)."""

    def specialize(*constants: Any) -> Expression | None:
        return next((picking(result) for at, value, result in rules if constants[at] == value), None)

    return specialize
