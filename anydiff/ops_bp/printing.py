"""Derivatives of `ops.printing`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable
from anydiff.ops import printing as ops
from anydiff.ops_bp.common.families import float_derivative


@float_derivative(ops.printed, "dx")
def printed_bp(sd: Builder, dy: Variable) -> Variable:
    return dy
