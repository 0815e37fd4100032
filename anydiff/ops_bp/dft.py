"""Derivatives of `ops.dft`. The transpose of each transform is the one in the other direction."""

from __future__ import annotations

from anydiff.ir import Builder, Size, Variable, core, derived_from_body
from anydiff.ops import dft as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.dft)


@float_derivative(ops.fast_dft, "dx")
def fast_dft_bp(sd: Builder, dy: Variable, *, length: Size, kind: str) -> Variable:
    if kind == "rfft":
        return core(sd).ops.fast_dft(dy / ops.copies(sd, length), length, "irfft")
    if kind == "irfft":
        return core(sd).ops.fast_dft(dy, length, "rfft") * ops.copies(sd, length)
    return core(sd).ops.fast_dft(dy, length, "ifft" if kind == "fft" else "fft")
