"""Convolutional networks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import Trained
from benchmarks.weights import Arrays, Weights


def _normalized_conv(net: Adapter, layer: str, x: Array, stride: int = 1, padding: int = 1, groups: int = 1) -> Array:
    return net.batch_norm(f"{layer}_norm", net.conv(layer, x, stride, padding, groups))


@dataclass
class Gon(Trained):
    """A variational Gradient Origin Network: its code for an image is a gradient of its own loss."""

    batch: int = 64
    latent: int = 48
    width: int = 32
    channels: int = 1

    small: ClassVar = {"batch": 3, "latent": 5, "width": 3}
    other: ClassVar = {"batch": 45, "latent": 37, "width": 27}

    def arrays(self, p: Weights) -> Arrays:
        p.add_linear("mean", self.latent, self.latent)
        p.add_linear("log_variance", self.latent, self.latent)
        widths = [self.latent, 4 * self.width, 2 * self.width, self.width, self.channels]
        for n, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            p.add_layer(f"deconv{n}", inputs, outputs, 4, 4, bias=outputs)
            if n < 3:
                p.add_batch_norm(f"norm{n}", outputs)
        noise = {name: p.normal(self.batch, self.latent) for name in ("inner_noise", "outer_noise")}
        return {"images": p.uniform(self.batch, self.channels, 32, 32), **noise}

    def loss(self, net: Adapter, images: Array, inner_noise: Array, outer_noise: Array) -> Array:
        def at(z: Array, noise: Array) -> Array:
            mean, log_variance = net.linear("mean", z), net.linear("log_variance", z)
            x = net.as_pixel(mean + noise * net.exp(0.5 * log_variance))
            for n in range(4):
                x = net.deconv(f"deconv{n}", x, stride=2 if n else 1, padding=1 if n else 0)
                x = net.elu(net.batch_norm(f"norm{n}", x)) if n < 3 else x
            divergence = -0.5 * (1 + log_variance - mean**2 - net.exp(log_variance)).sum()
            return (net.binary_cross_entropy(x, images) + divergence) / images.shape[0]

        return at(-net.grad(lambda z: at(z, inner_noise), net.zeros_like(inner_noise)), outer_noise)


@dataclass
class ResNet(Trained):
    """A stem and three residual blocks. The last two halve the image and double the channels."""

    batch: int = 32
    side: int = 32
    width: int = 16
    classes: int = 10

    small: ClassVar = {"batch": 3, "side": 9, "width": 3, "classes": 5}
    other: ClassVar = {"batch": 21, "side": 28, "width": 24, "classes": 7}
    has_kinks = channels_last = True
    strides: ClassVar = (1, 2, 2)

    def arrays(self, p: Weights) -> Arrays:
        width = self.width
        p.add_normalized_conv("stem", 3, width, 3)
        for n, stride in enumerate(self.strides):
            p.add_normalized_conv(f"block{n}_first", width, width * stride, 3)
            p.add_normalized_conv(f"block{n}_second", width * stride, width * stride, 3)
            if stride > 1:
                p.add_normalized_conv(f"block{n}_shortcut", width, width * stride, 1)
            width *= stride
        p.add_linear("output", width, self.classes)
        images = p.normal(self.batch, 3, self.side, self.side)
        return {"images": images, "labels": p.labels(self.batch, classes=self.classes)}

    def loss(self, net: Adapter, images: Array, labels: Array) -> Array:
        x = net.relu(_normalized_conv(net, "stem", images))
        for n, stride in enumerate(self.strides):
            shortcut = _normalized_conv(net, f"block{n}_shortcut", x, stride, padding=0) if stride > 1 else x
            x = net.relu(_normalized_conv(net, f"block{n}_first", x, stride))
            x = net.relu(_normalized_conv(net, f"block{n}_second", x) + shortcut)
        return net.cross_entropy(net.linear("output", net.mean_pixel(x)), labels)


@dataclass
class MobileNet(Trained):
    """MobileNetV2's inverted residual blocks. Each stage halves the image and widens it."""

    batch: int = 16
    side: int = 96
    width: int = 16
    expansion: int = 6
    stages: int = 3
    depth: int = 2
    classes: int = 100

    small: ClassVar = {"batch": 3, "side": 13, "width": 3, "expansion": 2, "stages": 1, "classes": 5}
    other: ClassVar = {"batch": 11, "side": 75, "width": 20, "expansion": 5, "classes": 37}
    has_kinks = channels_last = True

    def blocks(self) -> Iterator[tuple[str, int, int, int]]:
        """Each one's name, channels in and out, and stride."""
        for stage in range(self.stages):
            inputs, outputs = (stage + 1) * self.width, (stage + 2) * self.width
            for n in range(self.depth):
                yield f"block{stage}_{n}", outputs if n else inputs, outputs, 1 if n else 2

    def arrays(self, p: Weights) -> Arrays:
        p.add_normalized_conv("stem", 3, self.width, 3)
        for name, inputs, outputs, _ in self.blocks():
            wide = self.expansion * inputs
            p.add_normalized_conv(f"{name}_expand", inputs, wide, 1)
            p.add_normalized_conv(f"{name}_depthwise", wide, wide, 3, groups=wide)
            p.add_normalized_conv(f"{name}_project", wide, outputs, 1)
        p.add_normalized_conv("head", outputs, 4 * outputs, 1)
        p.add_linear("output", 4 * outputs, self.classes)
        images = p.normal(self.batch, 3, self.side, self.side)
        return {"images": images, "labels": p.labels(self.batch, classes=self.classes)}

    def loss(self, net: Adapter, images: Array, labels: Array) -> Array:
        x = net.relu6(_normalized_conv(net, "stem", images, stride=2))
        for name, inputs, _, stride in self.blocks():
            y = net.relu6(_normalized_conv(net, f"{name}_expand", x, padding=0))
            y = net.relu6(_normalized_conv(net, f"{name}_depthwise", y, stride, groups=self.expansion * inputs))
            y = _normalized_conv(net, f"{name}_project", y, padding=0)
            x = x + y if stride == 1 else y
        x = net.relu6(_normalized_conv(net, "head", x, padding=0))
        return net.cross_entropy(net.linear("output", net.mean_pixel(x)), labels)


@dataclass
class UNet(Trained):
    """A denoiser with group norm and SiLU. It halves the image `depth` times, so `side` must allow that."""

    batch: int = 4
    side: int = 64
    width: int = 32
    groups: int = 8
    depth: int = 2

    small: ClassVar = {"batch": 3, "side": 6, "width": 6, "groups": 3, "depth": 1}
    other: ClassVar = {"batch": 5, "side": 52, "width": 21, "groups": 7}
    has_kinks = channels_last = True

    def arrays(self, p: Weights) -> Arrays:
        def add_block(name: str, inputs: int, outputs: int) -> None:
            for n in range(2):
                p.add_layer(f"{name}_{n}", outputs, outputs if n else inputs, 3, 3, bias=outputs)
                p.add_layer_norm(f"{name}_{n}_norm", outputs)

        for level in range(self.depth + 1):
            width = self.width * 2**level
            add_block(f"down{level}", width // 2 if level else 3, width)
            if level < self.depth:
                add_block(f"up{level}", 3 * width, width)
        p.add_layer("output", 3, self.width, 1, 1, bias=3)
        shape = (self.batch, 3, self.side, self.side)
        noise = p.normal(*shape)
        return {"images": p.uniform(*shape) + noise, "noise": noise}

    def loss(self, net: Adapter, images: Array, noise: Array) -> Array:
        def block(name: str, x: Array) -> Array:
            for n in range(2):
                x = net.silu(net.group_norm(f"{name}_{n}_norm", net.conv(f"{name}_{n}", x, padding=1), self.groups))
            return x

        x, skipped = block("down0", images), []
        for level in range(self.depth):
            skipped.append(x)
            x = block(f"down{level + 1}", net.max_pool(x))
        for level in reversed(range(self.depth)):
            x = block(f"up{level}", net.concat([net.upsample(x), skipped[level]], net.channel_axis))
        return net.squared_error(net.conv("output", x), noise)
