"""The dtypes, their families, and the dtype that a mix of them takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from anydiff.support.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | np.dtype[Any]

bool_: DType = np.dtype("bool")
int64: DType = np.dtype("int64")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SIGNED: tuple[DType, ...] = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED: tuple[DType, ...] = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = SIGNED + UNSIGNED
NARROW_FLOATS = (float16, bfloat16)
FLOATS = (*NARROW_FLOATS, float32, float64)
NUMBERS = INTEGERS + FLOATS
ALL_DTYPES = (bool_, *NUMBERS)

_BY_NAME = {dtype.name: dtype for dtype in ALL_DTYPES}
_KINDS = {
    bool_: "bool",
    **dict.fromkeys(SIGNED, "int"),
    **dict.fromkeys(UNSIGNED, "uint"),
    **dict.fromkeys(FLOATS, "float"),
}
_NARROW = frozenset(NARROW_FLOATS)


def as_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, np.dtype) and dtype in _KINDS:
        return dtype
    try:
        name = dtype if isinstance(dtype, str) and dtype in _BY_NAME else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = repr(dtype)
    if dtype is None or name not in _BY_NAME:
        raise DTypeError(f"dtype {dtype and name} is not supported; use one of {list_dtypes(ALL_DTYPES)}")
    return _BY_NAME[name]


def is_dtype_name(name: str) -> bool:
    return name in _BY_NAME


def kind_of(dtype: DType) -> str:
    """One of "bool", "int", "uint" and "float". NumPy's own `kind` misses bfloat16."""
    return _KINDS[dtype]


def is_float(dtype: DType) -> bool:
    return _KINDS.get(dtype) == "float"


def is_narrow(dtype: DType) -> bool:
    return dtype in _NARROW


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in."""
    return float32 if dtype in _NARROW else dtype


def common_dtype(dtypes: Iterable[DType]) -> DType:
    """Floats win over integers and bool, and otherwise the wider dtype wins."""
    distinct = set(dtypes)
    floats = {dtype for dtype in distinct if is_float(dtype)}
    if len(floats) == 1:
        return floats.pop()
    if floats:
        return float64 if float64 in floats else float32
    result: DType = np.result_type(*distinct)
    if is_float(result):
        raise DTypeError(f"no integer dtype holds all of {list_dtypes(distinct)}; cast one of them")
    return result


def list_dtypes(dtypes: Iterable[DType]) -> str:
    present = set(dtypes)
    return ", ".join(dtype.name for dtype in ALL_DTYPES if dtype in present)
