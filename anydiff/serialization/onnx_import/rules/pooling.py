"""Pooling over windows and over whole images, and its partial inverse."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from anydiff.ir import Builder, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import in_range
from anydiff.ops.patches import Windows
from anydiff.ops.pooling import candidates, first_place_of, window_places
from anydiff.ops.slicing import pad_with
from anydiff.serialization.onnx_import.rules.convolution import (
    OUR_RANKS,
    listed,
    our_padding,
    spatial_rank,
    windows_of,
)
from anydiff.serialization.onnx_import.table import OnnxNode, rule, same_rank


def _asked_windows(node: OnnxNode, x: Variable) -> Windows:
    return windows_of(node, x.shape[2:], listed(node, "kernel_shape", spatial_rank(x), 1))


def _pooled_windows(node: OnnxNode, asked: Windows) -> Windows:
    """With `ceil_mode`, a last partial window is added, and none may start in the padding at the end."""
    if not node["ceil_mode"]:
        return asked
    margins = zip(asked.padding, asked.extents, strict=True)
    padding = tuple((before, dims.minimum(after, extent - 1)) for (before, after), extent in margins)
    return replace(asked, padding=padding).rounded_up()


def _pooling_padding(node: OnnxNode, asked: Windows) -> tuple[int, ...] | str | None:
    """`our_padding`, for ops that take no more than half of a window."""
    padding = our_padding(node, asked)
    is_wide = isinstance(padding, tuple) and any(2 * p > e for p, e in zip(padding, asked.extents, strict=True))
    return None if is_wide else padding


def _winners(sd: Builder, x: Variable, windows: Windows) -> Variable:
    """The flat place in its image of each window's first largest value, with the windows' own axes kept."""
    values = candidates(sd, x, windows)
    return first_place_of(sd, values.max(windows.taps), values, window_places(sd, windows), windows)


def _largest(sd: Builder, node: OnnxNode, x: Variable, asked: Windows) -> Variable:
    windows, padding = _pooled_windows(node, asked), _pooling_padding(node, asked)
    lowest = -math.inf if dtypes.is_float(x.dtype) else np.iinfo(x.dtype).min
    if x.ndim - 2 not in OUR_RANKS:  # a plain `max` would share the gradient among ties
        wins = window_places(sd, windows) == _winners(sd, x, windows)
        return sd.where(wins, candidates(sd, x, windows), lowest).max(windows.taps)
    ceil_mode = bool(node["ceil_mode"])
    if padding is None:
        x, padding, ceil_mode = pad_with(sd, x, [(0, 0), (0, 0), *windows.padding], lowest), "valid", False
    ours = (sd.cnn.max_pool1d, sd.cnn.max_pool2d, sd.cnn.max_pool3d)[x.ndim - 3]
    y: Variable = ours(x, node["kernel_shape"], asked.stride, padding, asked.dilation, ceil_mode)
    return y


def _indices(sd: Builder, node: OnnxNode, x: Variable, windows: Windows) -> Variable:
    """Places in the whole of `x`. `storage_order` turns only the spatial axes around."""
    area = dims.product(windows.size)
    first = place = _winners(sd, x, windows).squeeze(windows.taps).astype("int64")
    if node.choice("storage_order", 0, 1):
        place = sd.zeros_like(first)
        for axis, size in enumerate(windows.size):
            along = first // dims.product(windows.size[axis + 1 :]) % size
            place = place + along * dims.product(windows.size[:axis])
    image = core(sd).ops.iota((*x.shape[:2], *[1] * len(windows.size)))
    return sd.where(first == area, -1, image * area + place)


@rule("MaxPool")
def max_pool(sd: Builder, node: OnnxNode, x: Variable) -> tuple[Variable, Variable | None]:
    asked = _asked_windows(node, x)
    y = _largest(sd, node, x, asked)
    return y, _indices(sd, node, x, _pooled_windows(node, asked)) if node.wants(1) else None


@rule("AveragePool")
def average_pool(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    asked, counts_padding = _asked_windows(node, x), bool(node["count_include_pad"])
    padding, ceil_mode = _pooling_padding(node, asked), bool(node["ceil_mode"])
    if padding is not None:
        ours = (sd.cnn.avg_pool1d, sd.cnn.avg_pool2d, sd.cnn.avg_pool3d)[x.ndim - 3]
        return ours(x, node["kernel_shape"], asked.stride, padding, ceil_mode, counts_padding, dilation=asked.dilation)
    windows = counted = _pooled_windows(node, asked)
    if counts_padding:  # but never what ceil_mode adds
        size = tuple(map(dims.minimum, asked.padded, windows.padded))
        beyond = tuple((0, whole - part) for whole, part in zip(windows.padded, size, strict=True))
        counted = replace(windows, size=size, padding=beyond)
    wide = dtypes.widened(x.dtype)
    total = windows.cut(sd, sd.as_variable(x, wide)).sum(windows.taps)
    return sd.as_variable(total / counted.cut(sd, sd.ones(counted.size, wide)).sum(windows.taps), x.dtype)


def _norm(sd: Builder, node: OnnxNode, x: Variable, rank: int) -> Variable:
    """Over the last `rank` axes."""
    if not node["p"] > 0:
        node.refuse(f"p={node['p']}")
    return sd.linalg.norm(x.flatten(-rank), node["p"], -1)


@rule("LpPool")
def lp_pool(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return _norm(sd, node, _pooled_windows(node, _asked_windows(node, x)).cut(sd, x), x.ndim - 2)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    axes = tuple(range(2, 2 + spatial_rank(x)))
    if node.op_type == "GlobalAveragePool":
        return x.mean(axes, keepdims=True)
    if node.op_type == "GlobalLpPool":
        return _norm(sd, node, x, len(axes)).expand_dims(axes)
    pixels = x.flatten(2)  # as in any pooling window, the first of tied values gets the gradient
    return sd.take_along_axis(pixels, sd.argmax(pixels, 2, keepdims=True), 2).reshape(x.shape[:2] + (1,) * len(axes))


@rule("MaxUnpool", rank=same_rank)
def max_unpool(sd: Builder, node: OnnxNode, x: Variable, indices: Variable, output_shape: Variable | None) -> Variable:
    if output_shape is None:
        windows = _asked_windows(node, x)
        steps = zip(windows.size, windows.stride, windows.kernel, windows.padding, strict=True)
        shape = shapes.as_shape([*x.shape[:2], *((n - 1) * step + k - sum(pair) for n, step, k, pair in steps)])
    else:
        shape = node.sizes(with_shape(sd, output_shape, (x.ndim,), "output_shape"))
    count = dims.product(shape)
    places = in_range(sd, with_shape(sd, indices, x.shape, "the indices").flatten(), count, "the indices")
    return core(sd).ops.scatter_at(sd.zeros((count,), x.dtype), [places], x.flatten(), "set").reshape(shape)
