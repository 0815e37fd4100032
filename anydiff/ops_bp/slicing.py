"""Derivatives of `ops.slicing`."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable, core, derived_from_body
from anydiff.ops import slicing as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.flip, ops.pad)


@float_derivative(ops.strided_slice, "dx")
def strided_slice_bp(sd: Builder, x: Variable, dy: Variable, *, spans: Any) -> Variable:
    return core(sd).ops.unslice(dy, x.shape, spans)


@float_derivative(ops.unslice, "dx")
def unslice_bp(sd: Builder, dy: Variable, *, spans: Any) -> Variable:
    return core(sd).ops.strided_slice(dy, spans)
