"""Printing scalar expressions as C, which is CUDA too, and the source of the functions that they call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anydiff.executors.compiler.algebra import identity_of
from anydiff.executors.compiler.polynomials import CONSTANTS, POLYNOMIALS
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner
from anydiff.ir.scalars import COMBINERS, FLOAT_FUNCTIONS, Scalar, operand

_FOLDER = Path(__file__).parent
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
_STORED = {
    dtypes.bool_: "uint8_t",
    **{dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGERS},
    **dict.fromkeys(dtypes.NARROW_FLOATS, "uint16_t"),
    dtypes.float32: "float",
    dtypes.float64: "double",
}


def functions(precisions: Sequence[DType] = tuple(POLYNOMIALS)) -> str:
    return float_functions((_FOLDER / "scalar.h").read_text(), precisions) + (_FOLDER / "integers.h").read_text()


def float_functions(header: str, precisions: Sequence[DType]) -> str:
    """`functions.h` for each precision, after the `header` of the operations that it is built from."""
    text, source = header + (_FOLDER / "functions.h").read_text(), ""
    for dtype in precisions:
        defined = "".join(f"#define {name} {value}\n" for name, value in _precision(dtype).items()) + text
        source += defined + "".join(f"#undef {name}\n" for name in dict.fromkeys(_MACRO.findall(defined)))
    return source


def _precision(dtype: DType) -> dict[str, object]:
    facts, bits = np.finfo(dtype), 8 * dtype.itemsize
    macros = {"ELEMENT": _STORED[dtype], "SIGNED": f"int{bits}_t", "UNSIGNED": f"uint{bits}_t"}
    macros |= {"TYPED(name)": f"ad_##name##_{dtype.name}", "LIBRARY(name)": "name##f" if bits == 32 else "name"}
    numbers = CONSTANTS[dtype] | {"SMALLEST_NORMAL": float(facts.smallest_normal)}
    macros |= {name: f"K({number})" for name, number in numbers.items()}
    for name, coefficients in POLYNOMIALS[dtype].items():
        terms = (f"K({coefficient})" for coefficient in coefficients)
        macros[f"{name}(x)"] = functools.reduce("AD(fma)(ALL({}), x, ALL({}))".format, terms)
    return {"ELEMENT_BYTES": dtype.itemsize, "FRACTION_BITS": facts.nmant, "BIAS": facts.maxexp - 1, **macros}


def stored_type(dtype: DType) -> str:
    return _STORED[dtype]


def register_type(dtype: DType) -> str:
    """A bool is as wide as a float while in a register, so that the two vectorise together."""
    return "int32_t" if dtype == dtypes.bool_ else _STORED[dtype]


def accumulator_type(dtype: DType) -> str:
    """What a long reduction is added up in."""
    return "double" if dtypes.is_float(dtype) else register_type(dtype)


def literal(constant: Scalar) -> str:
    value = constant.value
    return f"({register_type(constant.dtype)}){'-' * (value < 0)}{'AD_INFINITY' if math.isinf(value) else abs(value)}"


def c_text(expression: Scalar, operands: Sequence[str]) -> str:
    op, dtype = expression.op, expression.dtype
    parts = [c_text(argument, operands) for argument in expression.arguments]
    if op == "operand":
        return operands[expression.value]  # type: ignore[no-any-return]
    if op == "constant":
        return literal(expression)
    if op == "cast":
        return f"({register_type(dtype)}){parts[0]}"
    if op == "select":
        return "({} ? {} : {})".format(*parts)
    if op.isidentifier():
        text = f"ad_{op}{f'_{dtype.name}' * (op in FLOAT_FUNCTIONS)}({', '.join(parts)})"
    else:
        text = f"({op}{parts[0]})" if len(parts) == 1 else f"({parts[0]} {op} {parts[1]})"
    return f"({register_type(dtype)}){text}" if dtype in dtypes.INTEGERS else text  # C widens narrow ones


def combination(combiner: str, dtype: DType) -> Scalar:
    return COMBINERS[combiner](operand(0, dtype), operand(1, dtype))


def combined(combiner: str | None, dtype: DType, old: str, new: str) -> str:
    """`new`, if there is no combiner."""
    return c_text(combination(combiner, dtype), (old, new)) if combiner else new


def identity_literal(combiner: Combiner, dtype: DType) -> str:
    identity = identity_of(combiner, dtype)
    if isinstance(identity, float):
        return "AD_INFINITY" if identity > 0 else "-AD_INFINITY"
    return f"({identity + 1}LL - 1)" if identity < 0 else f"{identity}ULL" if identity > 1 else str(identity)
