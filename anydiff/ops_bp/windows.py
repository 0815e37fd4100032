"""Derivatives of `ops.windows`."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable, core
from anydiff.ops import windows as ops
from anydiff.ops_bp.common.families import float_derivative


@float_derivative(ops.sliding_windows, "dx")
def sliding_windows_bp(sd: Builder, x: Variable, dy: Variable, *, stride: Any, dilation: Any) -> Variable:
    return core(sd).ops.overlap_add(dy, x.shape[-len(stride) :], stride, dilation)


@float_derivative(ops.overlap_add, "dx")
def overlap_add_bp(sd: Builder, x: Variable, dy: Variable, *, stride: Any, dilation: Any) -> Variable:
    return core(sd).ops.sliding_windows(dy, x.shape[-len(stride) :], stride, dilation)
