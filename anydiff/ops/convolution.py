"""Convolutions. Three primitives, the convolution and its two adjoints, differentiate into each other."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import (
    FLOATS,
    ArgumentError,
    Array,
    Builder,
    Ints,
    Shape,
    ShapeError,
    Variable,
    core,
    dims,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ops.common.families import Declare, composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.slicing import pad_with
from anydiff.ops.windows import add_windows, require_steps, window_count, window_view


def _output_shape(x: Shape, weight: Shape, stride: Any, padding: Any, dilation: Any, groups: int) -> Shape:
    require_steps(len(x) - 2, stride, dilation)
    require_steps(1, [groups])
    shapes.as_shape([width for pair in padding for width in pair])
    shapes.require_rank(weight, "weight", len(x))
    if 0 in weight[2:]:
        raise ShapeError(f"the kernel {shapes.show(weight[2:])} is empty")
    if dims.is_number(weight[0]) and weight[0] % groups:
        raise ShapeError(f"groups={groups} does not divide the weight's first dim, {weight[0]}")
    shapes.same_size(x[1], weight[1] * groups, "the channels of x and those that the weight expects")
    padded = [size + before + after for size, (before, after) in zip(x[2:], padding, strict=True)]
    return (x[0], weight[0], *map(window_count, padded, weight[2:], stride, dilation))


def _require_output(x: Shape, weight: Shape, y: Shape, geometry: dict[str, Any]) -> None:
    expected = _output_shape(x, weight, **geometry)
    shapes.same_size(y[1], expected[1], "the channels of x and those that the weight expects")
    if shapes.shapes_differ(y, expected):
        raise ShapeError(f"expected shape {shapes.show(expected)}, not {shapes.show(y)}")


def _input_rule(y: Shape, weight: Shape, size: Shape, **geometry: Any) -> list[Shape]:
    if any(dims.is_number(extent) and extent < 1 for extent in size):
        raise ShapeError(f"the padding leaves an output of size {shapes.show(size)}")
    x = (y[0], weight[1] * geometry["groups"], *size)
    _require_output(x, weight, y, geometry)
    return [x]


def _weight_rule(x: Shape, y: Shape, kernel: Shape, **geometry: Any) -> list[Shape]:
    require_steps(1, [geometry["groups"]])
    weight = (y[1], x[1] // geometry["groups"], *kernel)
    _require_output(x, weight, y, geometry)
    return [weight]


def _primitive(result: Any, rule: Any, *inputs: str) -> Declare:
    return kernel_op(
        inputs=dict.fromkeys(inputs, "T"),
        outputs={"z": "T"},
        dtypes={"T": FLOATS},
        shapes=rule,
        namespace="internal",
        form=forms.Convolution(result),
    )


def _patches(xp: Any, x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    """(groups, batch x positions, channels x taps): the convolution is a matrix product with this."""
    rank = len(kernel)
    windows = window_view(xp, xp.pad(x, [(0, 0), (0, 0), *padding]), kernel, stride, dilation)
    count, channels = len(x) * math.prod(windows.shape[2 : 2 + rank]), x.shape[1] // groups
    return xp.moveaxis(windows, 1, 1 + rank).reshape(count, groups, channels * math.prod(kernel)).swapaxes(0, 1)


def _rows(xp: Any, y: Array, groups: int) -> Array:
    """(groups, batch x positions, channels)."""
    count = len(y) * math.prod(y.shape[2:])
    return xp.moveaxis(y, 1, -1).reshape(count, groups, y.shape[1] // groups).swapaxes(0, 1)


def _filters(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


@_primitive("output", lambda x, weight, **geometry: [_output_shape(x, weight, **geometry)], "x", "weight")
def convolve(xp: Any, x: Array, weight: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Array:
    """The cross-correlation of (batch, in, ...) with (out, in / groups, ...). `padding` holds pairs."""
    batch, channels, *positions = _output_shape(x.shape, weight.shape, stride, padding, dilation, groups)
    patches = _patches(xp, x, weight.shape[2:], stride, padding, dilation, groups)
    rows = patches @ _filters(weight, groups).swapaxes(1, 2)
    return xp.moveaxis(rows.swapaxes(0, 1).reshape(batch, *positions, channels), -1, 1)


@_primitive("input", _input_rule, "y", "weight")
def convolve_input(
    xp: Any, y: Array, weight: Array, size: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    """The adjoint of `convolve` in `x`, whose spatial `size` is given."""
    patches = (_rows(xp, y, groups) @ _filters(weight, groups)).swapaxes(0, 1)
    windows = patches.reshape(len(y), *y.shape[2:], weight.shape[1] * groups, *weight.shape[2:])
    padded = [extent + before + after for extent, (before, after) in zip(size, padding, strict=True)]
    x = add_windows(xp, xp.moveaxis(windows, 1 + len(size), 1), padded, stride, dilation)
    return x[..., *(slice(before, before + extent) for extent, (before, _) in zip(size, padding, strict=True))]


@_primitive("weight", _weight_rule, "x", "y")
def convolve_weight(
    xp: Any, x: Array, y: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    """The adjoint of `convolve` in `weight`, whose `kernel` size is given."""
    filters = _rows(xp, y, groups).swapaxes(1, 2) @ _patches(xp, x, kernel, stride, padding, dilation, groups)
    return filters.reshape(y.shape[1], x.shape[1] // groups, *kernel)


def batched(x: Variable, rank: int) -> Variable:
    """`x` as (batch, channels, ...) with `rank` spatial axes. As in PyTorch, it may lack the batch axis."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"x must have rank {rank + 2}, or {rank + 1} without a batch axis, not {x.ndim}")
    return x if x.ndim == rank + 2 else x.expand_dims(0)


def batched_like(y: Variable, x: Variable, rank: int) -> Variable:
    """A result computed from `batched(x, rank)`, without the batch axis if `x` had none."""
    return y if x.ndim == rank + 2 else y.squeeze(0)


def _geometry(weight: Variable, rank: int, stride: Ints, dilation: Ints, groups: int) -> dict[str, Any]:
    shapes.require_rank(weight.shape, "weight", rank + 2)
    return {
        "stride": shapes.as_ints(stride, rank, "stride"),
        "dilation": shapes.as_ints(dilation, rank, "dilation"),
        "groups": shapes.as_ints(groups, 1, "groups")[0],
    }


def padding_pairs(padding: Ints | str, size: Shape, kernel: Shape, stride: Any, dilation: Any) -> list[Any]:
    """(before, after) for each axis. "same" gives `ceil(size / stride)` outputs, with any odd unit after."""
    if not isinstance(padding, str):
        return [(width, width) for width in shapes.as_ints(padding, len(size), "padding", least=0)]
    shapes.require_choice(padding, "padding", "valid", "same")
    if padding == "valid":
        return [(0, 0)] * len(size)
    totals = [
        dims.maximum((n - 1) // s * s + d * (k - 1) + 1 - n, 0)
        for n, k, s, d in zip(size, kernel, stride, dilation, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _finish(sd: Builder, y: Variable, bias: Variable | None, x: Variable) -> Variable:
    if bias is not None:
        y = y + with_shape(sd, bias, y.shape[1:2], "bias").reshape((y.shape[1], *[1] * (y.ndim - 2)))
    return batched_like(y, x, y.ndim - 2)


def _conv(rank: int) -> Any:
    def conv(
        sd: Builder,
        x: Variable,
        weight: Variable,
        bias: Variable | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Variable:
        images, geometry = batched(x, rank), _geometry(weight, rank, stride, dilation, groups)
        pairs = padding_pairs(padding, images.shape[2:], weight.shape[2:], geometry["stride"], geometry["dilation"])
        return _finish(sd, core(sd).ops.convolve(images, weight, padding=pairs, **geometry), bias, x)

    conv.__name__ = f"conv{rank}d"
    conv.__doc__ = f"""PyTorch's `conv{rank}d`: `x` is (batch, in, ...) and `weight` is (out, in / groups, ...).

    `padding` may be "valid", or "same" for `ceil(size / stride)` outputs.
    """
    return composite("cnn")(conv)


def _deconv(rank: int) -> Any:
    def deconv(
        sd: Builder,
        x: Variable,
        weight: Variable,
        bias: Variable | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Variable:
        images, geometry = batched(x, rank), _geometry(weight, rank, stride, dilation, groups)
        steps = list(zip(images.shape[2:], weight.shape[2:], geometry["stride"], geometry["dilation"], strict=True))
        extra = shapes.as_ints(output_padding, rank, "output_padding", least=0)
        if any(more >= max(s, d) for more, (_, _, s, d) in zip(extra, steps, strict=True)):
            raise ArgumentError(f"output_padding {output_padding} must be smaller than the stride or the dilation")
        if padding == "same" and any(extra):
            raise ArgumentError('output_padding must be 0 with padding="same"')
        size = tuple(n * s for n, _, s, _ in steps)
        pairs = padding_pairs(padding, size, weight.shape[2:], geometry["stride"], geometry["dilation"])
        if padding != "same":
            size = tuple(
                (n - 1) * s + d * (k - 1) + 1 + more - sum(pair)
                for (n, k, s, d), more, pair in zip(steps, extra, pairs, strict=True)
            )
        # With a dilation, output_padding can make room for whole windows that x has no values for.
        missing = [(0, more // s) for more, (_, _, s, _) in zip(extra, steps, strict=True)]
        images = pad_with(sd, images, [(0, 0), (0, 0), *missing])
        return _finish(sd, core(sd).ops.convolve_input(images, weight, size, padding=pairs, **geometry), bias, x)

    deconv.__name__ = f"deconv{rank}d"
    deconv.__doc__ = f"""PyTorch's `conv_transpose{rank}d`: `x` is (batch, in, ...), `weight` (in, out / groups, ...).

    `padding` may be "valid", or "same" for `size * stride` outputs.
    """
    return composite("cnn")(deconv)


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
deconv1d, deconv2d, deconv3d = map(_deconv, (1, 2, 3))


@composite("cnn")
def depthwise_conv2d(
    sd: Builder,
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
) -> Variable:
    """`conv2d` with one group for each channel of `x`: `weight` is (channels * multiplier, 1, height, width)."""
    channels = batched(x, 2).shape[1]
    if not isinstance(channels, int):
        raise ShapeError(f"the channels of x must be declared, but they have the run-time size {channels}")
    return sd.cnn.conv2d(x, weight, bias, stride, padding, dilation, channels)


@composite("cnn")
def separable_conv2d(
    sd: Builder,
    x: Variable,
    depthwise_weight: Variable,
    pointwise_weight: Variable,
    bias: Variable | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
) -> Variable:
    """`depthwise_conv2d`, then a `conv2d` with `pointwise_weight`, (out, channels * multiplier, 1, 1), and `bias`."""
    shapes.require_rank(depthwise_weight.shape, "depthwise_weight", 4)
    shapes.require_rank(pointwise_weight.shape, "pointwise_weight", 4)
    mixing = (pointwise_weight.shape[0], depthwise_weight.shape[0], 1, 1)
    filtered = sd.cnn.depthwise_conv2d(x, depthwise_weight, None, stride, padding, dilation)
    return sd.cnn.conv2d(filtered, with_shape(sd, pointwise_weight, mixing, "pointwise_weight"), bias)
