"""Ops' expressions as C or CUDA text. The functions that they call are in `scalar.h` and `functions.h`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from anydiff.executors.compiler.algebra import identity_of
from anydiff.ir import dtypes
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

_SCALAR_HEADER = Path(__file__).with_name("scalar.h")
_STORED = {
    dtypes.bool_: "uint8_t",
    **{dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGERS},
    **dict.fromkeys(dtypes.NARROW_FLOATS, "uint16_t"),
    dtypes.float32: "float",
    dtypes.float64: "double",
}


def functions(header: Path = _SCALAR_HEADER) -> str:
    """The source of `functions.h`, after that of the `header` which it is built from."""
    return header.read_text() + Path(__file__).with_name("functions.h").read_text()


def stored_type(dtype: DType) -> str:
    return _STORED[dtype]


def register_type(dtype: DType) -> str:
    """A bool is as wide as a float while in a register, so that the two vectorise together."""
    return "int32_t" if dtype == dtypes.bool_ else _STORED[dtype]


def accumulator_type(dtype: DType) -> str:
    """What a long reduction is added up in."""
    return "double" if dtypes.is_float(dtype) else register_type(dtype)


def render(expression: str, operands: Sequence[str], operand_dtypes: Sequence[DType], dtype: DType) -> str:
    suffix = "f" if dtypes.float32 in operand_dtypes else ""
    return expression.format(*operands, T=register_type(dtype), f=suffix)


def identity_literal(combiner: Combiner, dtype: DType) -> str:
    identity = identity_of(combiner, dtype)
    if isinstance(identity, float):
        return "AD_INFINITY" if identity > 0 else "-AD_INFINITY"
    return f"({identity + 1}LL - 1)" if identity < 0 else f"{identity}ULL" if identity > 1 else str(identity)
