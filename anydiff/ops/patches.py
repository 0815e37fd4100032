"""Patches of an image, and the geometry of padded windows that pooling shares with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from anydiff.ir import ALL_DTYPES, NUMBERS, Builder, Ints, Shape, ShapeError, Size, Variable, core, dims, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.convolution import batched, batched_like, padding_pairs
from anydiff.ops.slicing import WHOLE, pad_with
from anydiff.ops.windows import window_count


@dataclass(frozen=True)
class Windows:
    """Where windows lie on an array's last axes, whose sizes before padding are `size`."""

    size: Shape
    kernel: Shape
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[Size, Size], ...]

    @staticmethod
    def over(size: Shape, kernel: Shape, stride: Ints, padding: Ints | str, dilation: Ints) -> Windows:
        steps, gaps = shapes.as_ints(stride, len(size), "stride"), shapes.as_ints(dilation, len(size), "dilation")
        return Windows(size, kernel, steps, gaps, tuple(padding_pairs(padding, size, kernel, steps, gaps)))

    @property
    def taps(self) -> tuple[int, ...]:
        """The axes of `cut`'s result that run through one window."""
        return tuple(range(-len(self.size), 0))

    @property
    def extents(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def padded(self) -> Shape:
        return tuple(before + n + after for n, (before, after) in zip(self.size, self.padding, strict=True))

    @property
    def counts(self) -> Shape:
        return tuple(map(window_count, self.padded, self.kernel, self.stride, self.dilation))

    def rounded_up(self) -> Windows:
        """With more padding at the end for a last, partial window, unless that would start past the array."""
        padding = []
        for n, extent, step, (before, after) in zip(self.size, self.extents, self.stride, self.padding, strict=True):
            last = dims.minimum(before + n + after - extent + step - 1, before + n - 1) // step
            padding.append((before, dims.maximum(last * step + extent - before - n, after)))
        return replace(self, padding=tuple(padding))

    def cut(self, sd: Builder, x: Variable, fill: Any = None) -> Variable:
        """The windows of `x`, padded with `fill` or zeros, shaped (..., *counts, *kernel)."""
        padded = pad_with(sd, x, [(0, 0)] * (x.ndim - len(self.size)) + list(self.padding), fill)
        return core(sd).ops.sliding_windows(padded, self.kernel, self.stride, self.dilation)

    def add_back(self, sd: Builder, windows: Variable) -> Variable:
        """The adjoint of `cut`."""
        padded = core(sd).ops.overlap_add(windows, self.padded, self.stride, self.dilation)
        return without_margins(sd, padded, self.size, self.padding)


def without_margins(sd: Builder, x: Variable, size: Shape, margins: Any) -> Variable:
    """The part of `x` that is left, of `size`, when (before, after) elements go from each of its last axes."""
    shape = x.shape[: x.ndim - len(size)] + size
    if shape == x.shape:
        return x
    spans = [(before, before + n, 1) for n, (before, _) in zip(size, margins, strict=True)]
    return with_shape(sd, core(sd).ops.strided_slice(x, [WHOLE] * (x.ndim - len(size)) + spans), shape, "the result")


@composite("image", ALL_DTYPES)
def extract_patches(
    sd: Builder, x: Variable, kernel_size: Ints, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1
) -> Variable:
    """The windows that `conv2d` would see in (batch, channels, height, width), each laid along the channel axis.

    The result is (batch, channels * kernel height * kernel width, rows, columns), with the factors
    of its second axis in that order. `padding` adds zeros, and may be "valid" or "same".
    """
    images = batched(x, 2)
    windows = Windows.over(images.shape[2:], shapes.as_ints(kernel_size, 2, "kernel_size"), stride, padding, dilation)
    return batched_like(windows.cut(sd, images).transpose((0, 1, 4, 5, 2, 3)).flatten(1, 3), x, 2)


@composite("cnn", ALL_DTYPES)
def im2col(
    sd: Builder, x: Variable, kernel_size: Ints, dilation: Ints = 1, padding: Ints | str = 0, stride: Ints = 1
) -> Variable:
    """PyTorch's `unfold`: each window of an image as a column, giving (batch, channels * kernel area, windows)."""
    return sd.image.extract_patches(x, kernel_size, stride, padding, dilation).flatten(-2)


def as_sizes(value: Any, count: int, what: str) -> Shape:
    """A positive size or a dim for each of `count` axes, from either that many or a single one."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise ShapeError(f"{what} must be one size or {count}, not {value!r}")
    return tuple(shapes.as_size(size, what, least=1) for size in values)


@composite("cnn", NUMBERS)
def col2im(
    sd: Builder,
    x: Variable,
    output_size: Any,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints | str = 0,
    stride: Ints = 1,
) -> Variable:
    """PyTorch's `fold`, the adjoint of `im2col`: each column is added at its window in an image of `output_size`."""
    columns, kernel = batched(x, 1), shapes.as_ints(kernel_size, 2, "kernel_size")
    windows = Windows.over(as_sizes(output_size, 2, "output_size"), kernel, stride, padding, dilation)
    batch, area = columns.shape[0], dims.product(kernel)
    channels = columns.shape[1] // area
    expected = (batch, channels * area, dims.product(windows.counts))
    columns = with_shape(sd, columns, expected, "x, for this output_size and kernel_size,")
    patches = columns.reshape((batch, channels, *kernel, *windows.counts)).transpose((0, 1, 4, 5, 2, 3))
    return batched_like(windows.add_back(sd, patches), x, 1)
