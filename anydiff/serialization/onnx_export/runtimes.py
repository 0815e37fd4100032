"""The dtypes that ONNX allows each op, and those that onnxruntime's CPU kernels lack."""

from __future__ import annotations

from typing import Any

from anydiff.ir import DType, dtypes


def working_dtype(schema: Any, letter: str, dtype: DType) -> DType:
    """The dtype to give a node for its type variable `letter`: `dtype`, or one that gives the same results."""
    return dtype


def is_lacking(op_type: str, dtype: DType) -> bool:
    """Whether onnxruntime cannot load a node that computes in `dtype`."""
    return dtype == dtypes.bfloat16
