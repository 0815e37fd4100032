"""Derivatives of `ops.reshaping`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derived_from_body
from anydiff.ops import reshaping as ops
from anydiff.ops_bp.common.families import float_derivative

derived_from_body(ops.expand_dims, ops.squeeze, ops.flatten, ops.swapaxes, ops.moveaxis)


@float_derivative(ops.reshape, "dx")
def reshape_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return dy.reshape(x.shape)


@float_derivative(ops.broadcast_to, "dx")
def broadcast_to_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return sd.sum_to(dy, x.shape)


@float_derivative(ops.transpose, "dx")
def transpose_bp(sd: Builder, dy: Variable, *, axes: tuple[int, ...]) -> Variable:
    return dy.transpose([axes.index(axis) for axis in range(len(axes))])
