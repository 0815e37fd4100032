"""Moving blocks of pixels between the spatial axes and the channel or batch axis."""

from __future__ import annotations

from typing import Any

from anydiff.ir import ALL_DTYPES, ArgumentError, Builder, Ints, Shape, ShapeError, Size, Variable, dims, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.convolution import batched, batched_like
from anydiff.ops.patches import without_margins
from anydiff.ops.slicing import pad_with


def _divided(size: Size, parts: Size, what: str) -> Size:
    """`size / parts`. With a run-time size, the reshape that follows refuses a remainder."""
    if shapes.differ(size % parts, 0):
        raise ShapeError(f"{what}, {size}, is not a multiple of {parts}, as block_size needs")
    return size // parts


def _split_blocks(x: Variable, block: Shape) -> Variable:
    """(batch, channels, *size) as (*block, batch, channels, *counts)."""
    pairs = [(_divided(n, side, "a spatial size of x"), side) for n, side in zip(x.shape[2:], block, strict=True)]
    split = x.reshape((*x.shape[:2], *(size for pair in pairs for size in pair)))
    return split.transpose((*range(3, split.ndim, 2), 0, 1, *range(2, split.ndim, 2)))


def _join_blocks(x: Variable) -> Variable:
    """The inverse of `_split_blocks`."""
    rank = x.ndim // 2 - 1
    woven = x.transpose((rank, rank + 1, *(axis for side in range(rank) for axis in (rank + 2 + side, side))))
    return woven.reshape((*woven.shape[:2], *(x.shape[side] * x.shape[rank + 2 + side] for side in range(rank))))


def _block_axes(mode: str) -> tuple[int, int]:
    """Where a block's row and column are among the axes of batch, channel, row, column, height and width."""
    shapes.require_choice(mode, "mode", "CRD", "DCR")
    return (2, 3) if mode == "CRD" else (1, 2)


@composite("cnn", ALL_DTYPES)
def space_to_depth(sd: Builder, x: Variable, block_size: Ints, mode: str = "CRD") -> Variable:
    """Each block of (batch, channels, height, width) moved into the channels of one pixel.

    With `mode="CRD"` the new channels run through (channel, row, column), as in PyTorch's
    `pixel_unshuffle`. With "DCR" they run through (row, column, channel), as in ONNX and SameDiff.
    """
    blocks = _split_blocks(batched(x, 2), shapes.as_ints(block_size, 2, "block_size"))
    return batched_like(sd.moveaxis(blocks, (0, 1), _block_axes(mode)).flatten(1, 3), x, 2)


@composite("cnn", ALL_DTYPES)
def depth_to_space(sd: Builder, x: Variable, block_size: Ints, mode: str = "CRD") -> Variable:
    """The inverse of `space_to_depth`. With `mode="CRD"` it is PyTorch's `pixel_shuffle`."""
    images, block = batched(x, 2), shapes.as_ints(block_size, 2, "block_size")
    channels = _divided(images.shape[1], dims.product(block), "the number of channels")
    depth = (channels, *block) if mode == "CRD" else (*block, channels)
    split = images.reshape((images.shape[0], *depth, *images.shape[2:]))
    return batched_like(_join_blocks(sd.moveaxis(split, _block_axes(mode), (0, 1))), x, 2)


def _block_and_margins(x: Variable, block_size: Ints, margins: Any, what: str) -> tuple[Shape, list[tuple[int, ...]]]:
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    rank = x.ndim - 2
    each = margins if isinstance(margins, tuple) else (margins,) * rank
    if len(each) != rank:
        raise ArgumentError(f"{what} must be one integer, or hold an integer or a pair for each of {rank} axes")
    return shapes.as_ints(block_size, rank, "block_size"), [shapes.as_ints(pair, 2, what, least=0) for pair in each]


@composite("cnn", ALL_DTYPES)
def space_to_batch(sd: Builder, x: Variable, block_size: Ints, padding: Any = 0) -> Variable:
    """(batch, channels, ...) taken apart into one smaller image for each place in a block.

    The new batch runs through (place in the block, batch). Zeros are added first: `padding` is one
    width, or holds a width or a (before, after) pair for each spatial axis.
    """
    block, margins = _block_and_margins(x, block_size, padding, "padding")
    return _split_blocks(pad_with(sd, x, [(0, 0), (0, 0), *margins]), block).flatten(0, len(block))


@composite("cnn", ALL_DTYPES)
def batch_to_space(sd: Builder, x: Variable, block_size: Ints, crops: Any = 0) -> Variable:
    """The inverse of `space_to_batch`. `crops` has the form of its `padding`, and is cut off at the end."""
    block, margins = _block_and_margins(x, block_size, crops, "crops")
    y = _join_blocks(x.reshape((*block, _divided(x.shape[0], dims.product(block), "the batch size"), *x.shape[1:])))
    size = tuple(n - sum(pair) for n, pair in zip(y.shape[2:], margins, strict=True))
    if any(isinstance(n, int) and n < 0 for n in size):
        raise ShapeError(f"crops {crops} are more than the size {shapes.show(y.shape[2:])}")
    return without_margins(sd, y, size, margins)
