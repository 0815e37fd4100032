"""A runtime decides for itself what it keeps."""

from __future__ import annotations

from anydiff.ir import Builder, Variable
from anydiff.serialization.onnx_export.table import lowers


@lowers("barrier")
def barrier(sd: Builder, x: Variable, after: list[Variable]) -> Variable:
    return x
