"""Reading images at computed positions: grids and deformed kernels."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.resizing import neighbours
from anydiff.ops.warping import Taps, weighted_pixels
from anydiff.serialization.onnx_import.rules.convolution import groups_of, kernel_of, windows_of, with_bias
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError


@rule("GridSample")
def grid_sample(sd: Builder, node: OnnxNode, x: Variable, grid: Variable) -> Variable:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding_mode = node.choice("padding_mode", "zeros", "border", "reflection")
    dtype = dtypes.common_dtype([x.dtype, grid.dtype]) if dtypes.is_float(x.dtype) else dtypes.float64
    images, points = sd.as_variable(x, dtype), sd.as_variable(grid, dtype)
    y = sd.image.grid_sample(images, points, mode, padding_mode, bool(node["align_corners"]))
    return sd.as_variable(y, x.dtype)


@rule("AffineGrid")
def affine_grid(sd: Builder, node: OnnxNode, theta: Variable, size: Variable) -> Variable:
    batch, _, *counts = node.sizes(size)
    rank, wide = len(counts), dtypes.widened(theta.dtype)
    if rank not in (2, 3):
        raise FormatError(f"size must hold 4 or 5 numbers, not {rank + 2}")
    batch = shapes.same_size(batch, theta.shape[0], "the batch sizes of theta and size")
    matrices = sd.as_variable(with_shape(sd, theta, (batch, rank, rank + 1), "theta"), wide)
    *slopes, grid = sd.unstack(matrices.reshape((batch, *[1] * rank, rank, rank + 1)), -1)
    for axis, (count, slope) in enumerate(zip(counts, slopes[::-1], strict=True)):
        span = dims.maximum(count - 1, 1) if node["align_corners"] else count
        grid = grid + slope * ((2 * positions_along(sd, count, axis, rank + 1) + (1 - count)).astype(wide) / span)
    return sd.as_variable(grid, theta.dtype)


@rule("DeformConv")
def deform_conv(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    weight: Variable,
    offset: Variable,
    bias: Variable | None,
    mask: Variable | None,
) -> Variable:
    windows = windows_of(node, x.shape[2:], kernel_of(x, weight))
    batch, channels, rank, wide = x.shape[0], x.shape[1], x.ndim - 2, dtypes.widened(x.dtype)
    groups, parts = groups_of(node), groups_of(node, "offset_group")
    area, counts = dims.product(windows.kernel), windows.counts
    shapes.same_size(channels, weight.shape[1] * groups, "the channels of x and those that the weight expects")
    if shapes.differ(channels % parts, 0) or shapes.differ(weight.shape[0] % groups, 0):
        raise FormatError("offset_group must divide the input's channels, and group the output's")

    # Each part of the channels is an image of its own, read at (*kernel, *counts).
    images = sd.as_variable(x, wide).reshape((batch * parts, channels // parts, *windows.size))
    offset = sd.as_variable(with_shape(sd, offset, (batch, parts * area * rank, *counts), "offset"), wide)
    axes = []
    for axis, shift in enumerate(sd.unstack(offset.reshape((batch * parts, *windows.kernel, rank, *counts)), 1 + rank)):
        tap = positions_along(sd, windows.kernel[axis], axis, 2 * rank) * windows.dilation[axis]
        start = positions_along(sd, counts[axis], axis, rank) * windows.stride[axis] - windows.padding[axis][0]
        position = sd.math.clip(shift + (start + tap), -2, windows.size[axis] + 1)  # an infinity has no fraction
        axes.append(Taps(*neighbours(sd, position, "linear")))
    samples = weighted_pixels(sd, images, positions_along(sd, batch * parts, 0, 1 + rank), axes)
    if mask is not None:
        mask = with_shape(sd, mask, (batch, parts * area, *counts), "mask")
        samples = samples * mask.reshape((batch * parts, 1, *windows.kernel, *counts))

    depth = weight.shape[1] * area
    filters = weight.reshape((groups, weight.shape[0] // groups, depth))
    y = filters @ samples.reshape((batch, groups, depth, dims.product(counts)))
    return with_bias(sd, sd.as_variable(y.reshape((batch, weight.shape[0], *counts)), x.dtype), bias)
