"""ONNX cannot print."""

from __future__ import annotations

from anydiff.ir import Builder, Variable
from anydiff.serialization.onnx_export.table import lowers


@lowers("printed")
def printed(sd: Builder, x: Variable, label: str) -> Variable:
    return x
