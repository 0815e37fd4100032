"""Derivatives of `ops.convolution`."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable, core, derived_from_body
from anydiff.ops import convolution as ops
from anydiff.ops_bp.common.families import float_derivative

Pair = tuple[Variable, Variable]

derived_from_body(ops.conv1d, ops.conv2d, ops.conv3d, ops.deconv1d, ops.deconv2d, ops.deconv3d)
derived_from_body(ops.depthwise_conv2d, ops.separable_conv2d)


@float_derivative(ops.convolve, "dx", "dweight")
def convolve_bp(
    sd: Builder,
    x: Variable,
    weight: Variable,
    dz: Variable,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Pair:
    geometry = stride, padding, dilation, groups
    dx = core(sd).ops.convolve_input(dz, weight, x.shape[2:], *geometry)
    return dx, core(sd).ops.convolve_weight(x, dz, weight.shape[2:], *geometry)


@float_derivative(ops.convolve_input, "dy", "dweight")
def convolve_input_bp(
    sd: Builder,
    y: Variable,
    weight: Variable,
    dz: Variable,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Pair:
    geometry = stride, padding, dilation, groups
    return core(sd).ops.convolve(dz, weight, *geometry), core(sd).ops.convolve_weight(
        dz, y, weight.shape[2:], *geometry
    )


@float_derivative(ops.convolve_weight, "dx", "dy")
def convolve_weight_bp(
    sd: Builder,
    x: Variable,
    y: Variable,
    dz: Variable,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Pair:
    geometry = stride, padding, dilation, groups
    return core(sd).ops.convolve_input(y, dz, x.shape[2:], *geometry), core(sd).ops.convolve(x, dz, *geometry)
