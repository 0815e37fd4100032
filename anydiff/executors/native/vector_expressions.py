"""Printing scalar expressions for the vectors of `vector.h`, in which a bool is a mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from anydiff.executors.compiler.expressions import literal
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.scalars import FLOAT_FUNCTIONS, Scalar

_ON_MASKS = {"*": "{} & {}", "==": "~({} ^ {})", "!=": "{} ^ {}"}
_ON_MASKS |= {"<": "~{} & {}", "<=": "~{} | {}", ">": "{} & ~{}", ">=": "{} | ~{}"}


def vector_name(name: str, real: DType) -> str:
    return f"ad_vector_{name}_{real.name}"


@functools.cache
def has_vector_form(expression: Scalar, real: DType) -> bool:
    return all(node.dtype in (real, dtypes.bool_) for node in expression.nodes())


def vector_text(expression: Scalar, operands: Sequence[str], real: DType) -> str:
    """`real` is the dtype of all of its floats."""
    op, is_mask = expression.op, expression.dtype == dtypes.bool_
    parts = [vector_text(argument, operands, real) for argument in expression.arguments]
    if op == "operand":
        return operands[expression.value]  # type: ignore[no-any-return]
    if op == "constant":
        return f"{vector_name('all_bools' if is_mask else 'all', real)}({literal(expression)})"
    if op == "cast":
        op, parts = "select", [*parts, *(f"{vector_name('all', real)}({number})" for number in (1, 0))]
    if op == "select" and is_mask:
        return "(({0} & {1}) | (~{0} & {2}))".format(*parts)
    if op == "select" or op in FLOAT_FUNCTIONS:
        return f"{vector_name(op, real)}({', '.join(parts)})"
    if expression.arguments[0].dtype == dtypes.bool_ and op in _ON_MASKS:
        return f"({_ON_MASKS[op].format(*parts)})"
    return f"({op}{parts[0]})" if len(parts) == 1 else f"({parts[0]} {op} {parts[1]})"
