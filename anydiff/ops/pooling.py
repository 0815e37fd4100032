"""Maxima and averages over windows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from anydiff.ir import (
    NUMBERS,
    ArgumentError,
    Builder,
    Ints,
    Op,
    Operand,
    ShapeError,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    function,
    op,
    shapes,
)
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.convolution import batched, batched_like
from anydiff.ops.creation import positions_along
from anydiff.ops.patches import Windows, as_sizes
from anydiff.ops.slicing import pad_with


def spatial_size(x: Variable, rank: int) -> tuple[Size, ...]:
    """The sizes of the last `rank` axes of (batch, channels, ...), which may lack the batch axis."""
    size = batched(x, rank).shape[2:]
    if 0 in size:
        raise ShapeError(f"x has the empty spatial size {shapes.show(size)}")
    return size


def pooling_windows(
    x: Variable, rank: int, kernel_size: Ints, stride: Ints | None, padding: Ints | str, dilation: Ints, ceil_mode: bool
) -> Windows:
    shapes.as_flag(ceil_mode, "ceil_mode")
    kernel = shapes.as_ints(kernel_size, rank, "kernel_size")
    windows = Windows.over(spatial_size(x, rank), kernel, kernel if stride is None else stride, padding, dilation)
    margins = zip(windows.padding, windows.extents, strict=True)
    if not isinstance(padding, str) and any(2 * before > extent for (before, _), extent in margins):
        raise ArgumentError(f"padding {padding} is more than half of a window, which spans {windows.extents}")
    return windows.rounded_up() if ceil_mode else windows


def candidates(sd: Builder, x: Variable, windows: Windows) -> Variable:
    """The windows of `x`, padded with a value that nothing is below."""
    return windows.cut(sd, x, -math.inf if dtypes.is_float(x.dtype) else np.iinfo(x.dtype).min)


def window_places(sd: Builder, windows: Windows) -> Variable:
    """Each window element's flat index among the spatial axes. Padding has the index after the last."""
    area = dims.product(windows.size)
    places = core(sd).ops.iota(windows.size)
    return windows.cut(sd, places.astype("int32") if isinstance(area, int) and area < 2**31 else places, area)


def first_place_of(sd: Builder, largest: Variable, values: Variable, places: Variable, windows: Windows) -> Variable:
    """The lowest of each window's `places` at which `values` is `largest` or NaN, shaped to broadcast against them."""
    wins = (values == largest.expand_dims(windows.taps)) | (values != values)
    return sd.where(wins, places, sd.as_variable(dims.product(windows.size), places.dtype)).min(windows.taps, True)


@composite("internal", NUMBERS, result="int64")
def max_pool_indices(
    sd: Builder,
    x: Variable,
    rank: int,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Variable:
    """The flat index, among the last `rank` axes, of each window's first largest value. -1 if it is all padding."""
    windows = pooling_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    values = candidates(sd, x, windows)
    first = first_place_of(sd, values.max(windows.taps), values, window_places(sd, windows), windows)
    indices = first.squeeze(windows.taps).astype("int64")
    return sd.where(indices == dims.product(windows.size), -1, indices)


def _max_pool(rank: int) -> Op:
    def largest(
        sd: Builder,
        x: Variable,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Variable:
        windows = pooling_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return candidates(sd, x, windows).max(windows.taps)

    def max_pool(
        sd: Builder,
        x: Operand,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        shapes.as_flag(return_indices, "return_indices")
        geometry = kernel_size, stride, padding, dilation, ceil_mode
        y = sd.apply(pool, x, *geometry)
        return (y, core(sd).ops.max_pool_indices(x, rank, *geometry)) if return_indices else y

    largest.__name__ = max_pool.__name__ = f"max_pool{rank}d"
    largest.__doc__ = "The largest value in each window. The first of tied values gets the gradient."
    max_pool.__doc__ = f"""PyTorch's `max_pool{rank}d`: the largest value in each window of (batch, channels, ...).

    `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
    outputs. The first of tied values, or the first NaN, gets the whole gradient. With
    `return_indices` the result is `(y, indices)`, where each index is that value's place in the
    flattened spatial axes. A dilated window that meets only padding gives -inf and the index -1.
    """
    # The method is a function around the op, because the number of its results depends on an argument.
    pool = op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": NUMBERS})(largest)
    function("cnn")(max_pool)
    return pool


def _avg_pool(rank: int) -> Op:
    def avg_pool(
        sd: Builder,
        x: Variable,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | str = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Ints = 1,
    ) -> Variable:
        shapes.as_flag(count_include_pad, "count_include_pad")
        windows = counted = pooling_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        total = windows.cut(sd, x).sum(windows.taps)
        if divisor_override is not None:
            if not shapes.is_int(divisor_override) or divisor_override == 0:
                raise ArgumentError(f"divisor_override must be an integer other than 0, not {divisor_override!r}")
            return total / divisor_override
        if count_include_pad:  # but never the padding that ceil_mode adds
            asked = pooling_windows(x, rank, kernel_size, stride, padding, dilation, False).padded
            beyond = tuple((0, whole - part) for whole, part in zip(windows.padded, asked, strict=True))
            counted = replace(windows, size=asked, padding=beyond)
        if counted.padded == counted.size:
            return total / dims.product(windows.kernel)
        return total / counted.cut(sd, sd.ones(counted.size, x.dtype)).sum(windows.taps)

    avg_pool.__name__ = f"avg_pool{rank}d"
    avg_pool.__doc__ = f"""PyTorch's `avg_pool{rank}d`: the mean of each window of (batch, channels, ...).

    `stride` defaults to `kernel_size`. `padding` may be "valid", or "same" for `ceil(size / stride)`
    outputs. Its zeros count toward the mean unless `count_include_pad` is false; what a `ceil_mode`
    window covers beyond them never does. `divisor_override` divides each sum in place of the count.
    """
    return composite("cnn")(avg_pool)


def adaptive_means(sd: Builder, x: Variable, axis: int, count: Size) -> Variable:
    """`count` means along `axis`. The i-th is over `floor(i * size / count)` up to `ceil((i + 1) * size / count)`."""
    size = x.shape[axis]
    if count == size:
        return x
    if size % count == 0:
        return x.reshape((*x.shape[:axis], count, size // count, *x.shape[axis + 1 :])).mean(axis + 1)
    part = positions_along(sd, count, 0, x.ndim - axis + 1)
    start, stop = part * size // count, ((part + 1) * size + count - 1) // count
    places = start + positions_along(sd, (size + count - 1) // count + 1, 1, part.ndim)
    values = sd.take(x, sd.math.minimum(places, size - 1).reshape(places.shape[:2]), axis)
    return sd.where(places < stop, values, 0).sum(axis + 1) / (stop - start).squeeze(1)


def _adaptive_avg_pool(rank: int) -> Op:
    def adaptive_avg_pool(sd: Builder, x: Variable, output_size: Any) -> Variable:
        size = spatial_size(x, rank)
        if isinstance(output_size, tuple) and len(output_size) == rank:
            output_size = [n if count is None else count for count, n in zip(output_size, size, strict=True)]
        for axis, count in enumerate(as_sizes(output_size, rank, "output_size"), x.ndim - rank):
            x = adaptive_means(sd, x, axis, count)
        return x

    adaptive_avg_pool.__name__ = f"adaptive_avg_pool{rank}d"
    adaptive_avg_pool.__doc__ = f"""PyTorch's `adaptive_avg_pool{rank}d`: means over windows that give `output_size`.

    `x` is (batch, channels, ...). A `None` in `output_size` keeps that axis as it is.
    """
    return composite("cnn")(adaptive_avg_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


@composite("cnn")
def dilation2d(
    sd: Builder, x: Variable, weight: Variable, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1
) -> Variable:
    """Grey-scale dilation: the largest of `window + weight`, for each window and channel.

    `x` is (batch, channels, height, width) and `weight` is (channels, kernel height, kernel width).
    Padding never wins, and the first of tied values gets the whole gradient.
    """
    images = batched(x, 2)
    shapes.require_rank(weight.shape, "weight", 3)
    if 0 in weight.shape[1:]:
        raise ShapeError(f"the kernel {shapes.show(weight.shape[1:])} is empty")
    weight = with_shape(sd, weight, (images.shape[1], *weight.shape[1:]), "weight")
    windows = Windows.over(images.shape[2:], weight.shape[1:], stride, padding, dilation)
    places = window_places(sd, windows)
    inside = places < sd.as_variable(dims.product(windows.size), places.dtype)
    values = sd.where(inside, windows.cut(sd, images) + weight.expand_dims((1, 2)), -math.inf)
    first = first_place_of(sd, values.max(windows.taps), values, places, windows)
    return batched_like(sd.where(places == first, values, 0).sum(windows.taps), x, 2)


@composite("cnn")
def local_response_norm(
    sd: Builder, x: Variable, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Variable:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels, as in PyTorch.

    `x` is (batch, channels, ...). Channels past either end count as 0, and an even `size` reaches
    one further back than forward.
    """
    shapes.require_rank(x.shape, "x", 2, or_more=True)
    (size,) = shapes.as_ints(size, 1, "size")
    for what, value in {"alpha": alpha, "beta": beta, "k": k}.items():
        shapes.require_range(value, what, -math.inf)
    ones = (1,) * (x.ndim - 1)
    squares = pad_with(sd, x * x, [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)])
    neighbours = core(sd).ops.sliding_windows(squares, (size, *ones[1:]), ones, ones)
    return x * (k + alpha * neighbours.mean(tuple(range(x.ndim, neighbours.ndim)))) ** -beta
