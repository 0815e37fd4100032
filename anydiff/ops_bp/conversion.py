"""Derivatives of `ops.conversion`."""

from __future__ import annotations

from anydiff.ir import FLOATS, Builder, Variable, derivative, no_derivative
from anydiff.ops import conversion as ops
from anydiff.ops_bp.common.families import float_derivative

no_derivative(ops.stop_gradient)


@derivative(ops.cast, inputs={"x": "T", "dy": "D"}, outputs={"dx": "T"}, dtypes={"T": FLOATS, "D": FLOATS})
def cast_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return sd.as_variable(dy, x.dtype)


@float_derivative(ops.identity, "dx")
def identity_bp(sd: Builder, dy: Variable) -> Variable:
    return dy


@float_derivative(ops.ensure_shape, "dx")
def ensure_shape_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return sd.ensure_shape(dy, x.shape)
