"""Convolutions over (batch, channels, ...), and their transposes."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from anydiff.ir import ArgumentError, Ints, Variable, shapes
from anydiff.layers.base import Layer, graph_of, size_of
from anydiff.layers.defaults import as_count, as_init, told_fans, uniform_for
from anydiff.ops.convolution import padding_pairs
from anydiff.ops.normalization import part_size

_PAD_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Convolution(Layer):
    """The settings are keywords, so that PyTorch's `(in, out, kernel_size)` is an error and not another layer."""

    rank: ClassVar[int]
    is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        padding: Ints | str = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        init: Any = None,
        bias_init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.out_channels, self.groups = as_count(out_channels, "out_channels"), as_count(groups, "groups")
        part_size(self.out_channels, "output channels", self.groups, "groups")
        self.kernel_size = shapes.as_ints(kernel_size, self.rank, "kernel_size")
        self.stride = shapes.as_ints(stride, self.rank, "stride")
        self.dilation = shapes.as_ints(dilation, self.rank, "dilation")
        self.output_padding = shapes.as_ints(output_padding, self.rank, "output_padding", least=0)
        if any(self.output_padding) and not self.is_transposed:
            raise ArgumentError("only a transposed convolution has output_padding")
        shapes.require_choice(padding_mode, "padding_mode", *(["zeros"] if self.is_transposed else _PAD_MODES))
        self.padding, self.padding_mode = padding, padding_mode
        self.has_bias = shapes.as_flag(bias, "bias")
        self.init, self.bias_init = as_init(init, "init"), as_init(bias_init, "bias_init")

    def __call__(self, x: Variable) -> Variable:
        sd = graph_of(x)
        shapes.require_rank(x.shape, "x", self.rank + 1, or_more=True)
        channels, taps = size_of(x, -self.rank - 1), math.prod(self.kernel_size)
        in_group = int(part_size(channels, "input channels", self.groups, "groups"))
        shape = (channels, self.out_channels // self.groups) if self.is_transposed else (self.out_channels, in_group)
        default = uniform_for(shape[1] * taps)  # PyTorch's fan in, even where that axis is the output
        init = told_fans(self.init, (in_group * taps, shape[self.is_transposed] * taps)) or default
        weight = self.var("weight", x, shape + self.kernel_size, init)
        bias = self.var("bias", x, self.out_channels, self.bias_init or default) if self.has_bias else None
        settings = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        if self.is_transposed:
            settings["output_padding"] = self.output_padding
        elif (mode := _PAD_MODES[self.padding_mode]) is not None:
            pairs = padding_pairs(self.padding, x.shape[-self.rank :], self.kernel_size, self.stride, self.dilation)
            x, settings["padding"] = sd.pad(x, [(0, 0)] * (x.ndim - self.rank) + pairs, mode), 0
        y: Variable = getattr(sd.cnn, f"{'de' * self.is_transposed}conv{self.rank}d")(x, weight, bias, **settings)
        return y


class Conv1d(Convolution):
    """`sd.cnn.conv1d`, with a `weight` of (out, in / groups, length) and a `bias`."""

    rank = 1


class Conv2d(Convolution):
    """`sd.cnn.conv2d`, with a `weight` of (out, in / groups, height, width) and a `bias`."""

    rank = 2


class Conv3d(Convolution):
    """`sd.cnn.conv3d`, with a `weight` of (out, in / groups, depth, height, width) and a `bias`."""

    rank = 3


class ConvTranspose1d(Convolution):
    """`sd.cnn.deconv1d`, with a `weight` of (in, out / groups, length) and a `bias`."""

    rank, is_transposed = 1, True


class ConvTranspose2d(Convolution):
    """`sd.cnn.deconv2d`, with a `weight` of (in, out / groups, height, width) and a `bias`."""

    rank, is_transposed = 2, True


class ConvTranspose3d(Convolution):
    """`sd.cnn.deconv3d`, with a `weight` of (in, out / groups, depth, height, width) and a `bias`."""

    rank, is_transposed = 3, True
