"""Each model's sizes, first weights and data, as NumPy arrays that every framework starts from.

Weights and images are in PyTorch's layouts. A layer's weights are named `layer.weight` and `layer.bias`.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]

LEARNING_RATE, BETAS, ADAM_EPSILON = 1e-3, (0.9, 0.999), 1e-8
NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.1
PENALTY_WEIGHT = 0.3
RESNET_STRIDES = (1, 2, 2)

# For tests. None is a multiple of a vector's width.
SMALL_SIZES = {
    "gon": {"batch": 3, "latent": 5, "width": 3},
    "wgan_lstm": {"time": 5, "batch": 3, "features": 7, "hidden": 9},
    "bn_tagger": {"batch": 3, "length": 5, "width": 19, "classes": 7},
    "pinn": {"points": 13, "width": 7},
    "mlp": {"batch": 5, "features": 19, "first": 11, "second": 7, "classes": 3},
    "resnet": {"batch": 3, "side": 9, "width": 3, "classes": 5},
    "transformer": {"batch": 3, "length": 5, "heads": 3, "head_size": 7, "hidden": 11},
}
# To show that nothing is tuned to the default sizes.
OTHER_SIZES = {
    "gon": {"batch": 45, "latent": 37, "width": 27},
    "wgan_lstm": {"time": 23, "batch": 75, "features": 19, "hidden": 45},
    "bn_tagger": {"batch": 27, "length": 101, "width": 555, "classes": 13},
    "pinn": {"points": 1501, "width": 50},
    "mlp": {"batch": 50, "features": 601, "first": 300, "second": 100, "classes": 7},
    "resnet": {"batch": 21, "side": 28, "width": 24, "classes": 7},
    "transformer": {"batch": 7, "length": 99, "heads": 5, "head_size": 44, "hidden": 777},
}


class Trainer(Protocol):
    """One framework's training step for a problem."""

    def step(self) -> float:
        """Forward, backward and an Adam update. Returns the loss before the update."""

    def gradient_averages(self) -> Arrays:
        """Adam's first moment for each weight, in the problem's layout."""

    def running_moments(self) -> Arrays:
        """Batch norm's statistics, named as in `Problem.moments`."""


def first_gradients(trainer: Trainer) -> Arrays:
    """The gradients of a trainer's first and only step.

    They are read from Adam's state, so they come from the very code that is timed.
    """
    return {name: average / (1 - BETAS[0]) for name, average in trainer.gradient_averages().items()}


class Weights:
    """Seeded random arrays, and layers of them."""

    def __init__(self, dtype: str = "float32") -> None:
        self.weights: Arrays = {}
        self.moments: Arrays = {}
        self._dtype, self._generator = dtype, np.random.default_rng(0)

    def normal(self, *shape: int) -> NDArray[Any]:
        return self._generator.standard_normal(shape).astype(self._dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> NDArray[Any]:
        return self._generator.uniform(low, high, shape).astype(self._dtype)

    def labels(self, *shape: int, classes: int) -> NDArray[Any]:
        return self._generator.integers(classes, size=shape)

    def add_layer(self, name: str, *shape: int, bias: int | None) -> None:
        bound = math.prod(shape[1:]) ** -0.5
        self.weights[f"{name}.weight"] = self.uniform(*shape, low=-bound, high=bound)
        if bias is not None:
            self.weights[f"{name}.bias"] = self.uniform(bias, low=-bound, high=bound)

    def add_linear(self, name: str, inputs: int, outputs: int) -> None:
        self.add_layer(name, outputs, inputs, bias=outputs)

    def add_layer_norm(self, name: str, size: int) -> None:
        # Not ones and zeros, which would hide a missing factor from the comparison of gradients.
        self.weights[f"{name}.weight"] = self.uniform(size, low=0.8, high=1.2)
        self.weights[f"{name}.bias"] = self.uniform(size, low=-0.1, high=0.1)

    def add_batch_norm(self, name: str, size: int) -> None:
        self.add_layer_norm(name, size)
        self.moments[f"{name}.mean"] = np.zeros(size, self._dtype)
        self.moments[f"{name}.variance"] = np.ones(size, self._dtype)

    def add_normalized_conv(self, name: str, inputs: int, outputs: int, kernel: int) -> None:
        self.add_layer(name, outputs, inputs, kernel, kernel, bias=None)
        self.add_batch_norm(f"{name}_norm", outputs)

    def add_transformer_block(self, name: str, width: int, hidden: int) -> None:
        self.add_layer_norm(f"{name}_attention_norm", width)
        self.add_linear(f"{name}_qkv", width, 3 * width)
        self.add_linear(f"{name}_merge", width, width)
        self.add_layer_norm(f"{name}_forward_norm", width)
        self.add_linear(f"{name}_expand", width, hidden)
        self.add_linear(f"{name}_contract", hidden, width)


class Problem(Weights):
    """The model `name`, with any of its default sizes replaced. `device` is "cpu" or "gpu"."""

    def __init__(self, name: str, dtype: str = "float32", device: str = "cpu", **sizes: int) -> None:
        super().__init__(dtype)
        self.name, self.device, self.sizes = name, device, default_sizes(name) | sizes
        self.data = MODELS[name](self, **self.sizes)


def gon(p: Problem, batch: int = 64, latent: int = 48, width: int = 32, channels: int = 1) -> Arrays:
    """A variational Gradient Origin Network: its code for an image is a gradient of its own loss."""
    p.add_linear("mean", latent, latent)
    p.add_linear("log_variance", latent, latent)
    for n, (inputs, outputs) in enumerate(itertools.pairwise([latent, 4 * width, 2 * width, width, channels])):
        p.add_layer(f"deconv{n}", inputs, outputs, 4, 4, bias=outputs)
        if n < 3:
            p.add_batch_norm(f"norm{n}", outputs)
    noise = {name: p.normal(batch, latent) for name in ("inner_noise", "outer_noise")}
    return {"images": p.uniform(batch, channels, 32, 32), **noise}


def wgan_lstm(p: Problem, time: int = 32, batch: int = 100, features: int = 14, hidden: int = 28) -> Arrays:
    """A Wasserstein GAN's critic, an LSTM that scores every time step, with a gradient penalty."""
    p.add_linear("embed", features, features)
    p.add_linear("lstm_input", features, 4 * hidden)
    p.add_layer("lstm_state", 4 * hidden, hidden, bias=None)
    p.add_linear("score", hidden, 1)
    shape = (time, batch, features)
    return {"real": p.normal(*shape), "fake": p.uniform(*shape), "share": p.uniform(1, batch, 1)}


def bn_tagger(p: Problem, batch: int = 32, length: int = 128, width: int = 768, classes: int = 9) -> Arrays:
    """A tagging head with batch norm on the last axis."""
    p.add_batch_norm("norm", width)
    p.add_linear("output", width, classes)
    return {"x": p.normal(batch, length, width), "labels": p.labels(batch, length, classes=classes)}


def pinn(p: Problem, points: int = 1024, width: int = 64, depth: int = 4) -> Arrays:
    """A physics-informed network, fitted through its Laplacian."""
    for n in range(depth):
        p.add_linear(f"hidden{n}", width if n else 2, width)
    p.add_layer("output", 1, width, bias=None)  # a bias here would not change the Laplacian
    xy = p.uniform(points, 2, low=-1)
    return {"points": xy, "source": np.sin(np.pi * xy).prod(1)}


def mlp(
    p: Problem, batch: int = 64, features: int = 784, first: int = 256, second: int = 128, classes: int = 10
) -> Arrays:
    """A classifier with two hidden layers."""
    p.add_linear("hidden0", features, first)
    p.add_linear("hidden1", first, second)
    p.add_linear("output", second, classes)
    return {"x": p.normal(batch, features), "labels": p.labels(batch, classes=classes)}


def resnet(p: Problem, batch: int = 32, side: int = 32, width: int = 16, classes: int = 10) -> Arrays:
    """A stem and three residual blocks. The last two halve the image and double the channels."""
    p.add_normalized_conv("stem", 3, width, 3)
    for n, stride in enumerate(RESNET_STRIDES):
        p.add_normalized_conv(f"block{n}_first", width, width * stride, 3)
        p.add_normalized_conv(f"block{n}_second", width * stride, width * stride, 3)
        if stride > 1:
            p.add_normalized_conv(f"block{n}_shortcut", width, width * stride, 1)
        width *= stride
    p.add_linear("output", width, classes)
    return {"images": p.normal(batch, 3, side, side), "labels": p.labels(batch, classes=classes)}


def transformer(
    p: Problem,
    batch: int = 8,
    length: int = 128,
    heads: int = 4,
    head_size: int = 64,
    hidden: int = 1024,
    depth: int = 2,
) -> Arrays:
    """Pre-norm transformer blocks."""
    width = heads * head_size
    for n in range(depth):
        p.add_transformer_block(f"block{n}", width, hidden)
    return {"x": p.normal(batch, length, width), "target": p.normal(batch, length, width)}


MODELS: dict[str, Callable[..., Arrays]] = {
    "gon": gon,
    "wgan_lstm": wgan_lstm,
    "bn_tagger": bn_tagger,
    "pinn": pinn,
    "mlp": mlp,
    "resnet": resnet,
    "transformer": transformer,
}


def default_sizes(model: str) -> dict[str, int]:
    _, *sizes = inspect.signature(MODELS[model]).parameters.values()
    return {size.name: size.default for size in sizes}
