"""First weights and data, as NumPy arrays that every framework starts from.

Weights and images are in PyTorch's layouts. A layer's weights are named `layer.weight` and `layer.bias`.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]


class Weights:
    """Seeded random arrays, and layers of them."""

    def __init__(self, dtype: str = "float32") -> None:
        self.weights: Arrays = {}
        self.moments: Arrays = {}
        self.dtype, self._generator = dtype, np.random.default_rng(0)

    def normal(self, *shape: int) -> NDArray[Any]:
        return self._generator.standard_normal(shape).astype(self.dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> NDArray[Any]:
        return self._generator.uniform(low, high, shape).astype(self.dtype)

    def labels(self, *shape: int, classes: int) -> NDArray[Any]:
        return self._generator.integers(classes, size=shape)

    def add_layer(self, name: str, *shape: int, bias: int | None) -> None:
        bound = math.prod(shape[1:]) ** -0.5
        self.weights[f"{name}.weight"] = self.uniform(*shape, low=-bound, high=bound)
        if bias is not None:
            self.weights[f"{name}.bias"] = self.uniform(bias, low=-bound, high=bound)

    def add_linear(self, name: str, inputs: int, outputs: int) -> None:
        self.add_layer(name, outputs, inputs, bias=outputs)

    def add_perceptron(self, name: str, *widths: int) -> None:
        for n, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            self.add_linear(f"{name}{n}", inputs, outputs)

    def add_embedding(self, name: str, count: int, width: int, scale: float = 1.0) -> None:
        self.weights[f"{name}.table"] = scale * self.normal(count, width)

    def add_lstm(self, name: str, inputs: int, hidden: int) -> None:
        self.add_linear(f"{name}_input", inputs, 4 * hidden)
        self.add_layer(f"{name}_state", 4 * hidden, hidden, bias=None)

    def add_layer_norm(self, name: str, size: int) -> None:
        # Not ones and zeros, which would hide a missing factor from the comparison of gradients.
        self.weights[f"{name}.weight"] = self.uniform(size, low=0.8, high=1.2)
        self.weights[f"{name}.bias"] = self.uniform(size, low=-0.1, high=0.1)

    def add_batch_norm(self, name: str, size: int) -> None:
        self.add_layer_norm(name, size)
        self.moments[f"{name}.mean"] = np.zeros(size, self.dtype)
        self.moments[f"{name}.variance"] = np.ones(size, self.dtype)

    def add_normalized_conv(self, name: str, inputs: int, outputs: int, kernel: int, groups: int = 1) -> None:
        self.add_layer(name, outputs, inputs // groups, kernel, kernel, bias=None)
        self.add_batch_norm(f"{name}_norm", outputs)

    def add_transformer_block(self, name: str, width: int, hidden: int) -> None:
        self.add_layer_norm(f"{name}_attention_norm", width)
        self.add_linear(f"{name}_qkv", width, 3 * width)
        self.add_linear(f"{name}_merge", width, width)
        self.add_layer_norm(f"{name}_forward_norm", width)
        self.add_linear(f"{name}_expand", width, hidden)
        self.add_linear(f"{name}_contract", hidden, width)
