"""Weights that are computed from others, as in `torch.nn.utils.parametrizations`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from anydiff.ir import Shape, Variable, core, shapes
from anydiff.layers.base import Layer, reparametrize
from anydiff.layers.convolution import Convolution
from anydiff.layers.defaults import as_count

AnyLayer = TypeVar("AnyLayer", bound=Layer)

_FIRST_ITERATIONS = 15  # as in PyTorch


@dataclass(frozen=True)
class _WeightNorm:
    magnitude: str
    direction: str
    axis: int | None

    def __call__(self, layer: Layer, like: Variable, shape: Shape, init: Any) -> Variable:
        kept = None if self.axis is None else shapes.as_axis(self.axis, len(shape))
        axes, keepdims = tuple(axis for axis in range(len(shape)) if axis != kept), kept is not None
        direction = layer.var(self.direction, like, shape, init)

        def first_norms(*_: object) -> Any:
            return np.sqrt(np.square(direction.value, dtype="float64").sum(axes, keepdims=keepdims))

        magnitude = layer.var(self.magnitude, like, shapes.reduced_shape(shape, axes, keepdims), first_norms)
        return direction * (magnitude * like.graph.math.rsqrt((direction * direction).sum(axes, keepdims=keepdims)))


@dataclass(frozen=True)
class _SpectralNorm:
    original: str
    vectors: str  # their names, but for the last letter
    axis: int
    iterations: int
    epsilon: float
    legacy: bool

    def __call__(self, layer: Layer, like: Variable, shape: Shape, init: Any) -> Variable:
        sd, weight = like.graph, layer.var(self.original, like, shape, init)
        if len(shape) == 1 and not self.legacy:
            return weight / sd.math.maximum(sd.linalg.norm(weight), self.epsilon)
        axis = shapes.as_axis(self.axis, len(shape))

        def unit(vector: Any) -> Any:
            return vector / max(np.linalg.norm(vector), self.epsilon)

        def first_matrix() -> Any:
            return np.moveaxis(weight.value.astype("float64"), axis, 0).reshape(int(shape[axis]), -1)

        def first_u(size: tuple[int], generator: np.random.Generator) -> Any:
            first, vector = first_matrix(), generator.standard_normal(size)
            for _ in range(_FIRST_ITERATIONS):
                vector = unit(first @ unit(vector @ first))
            return vector

        matrix = sd.moveaxis(weight, axis, 0).reshape(shape[axis], -1)
        u = layer.state(f"{self.vectors}u", like, matrix.shape[0], first_u)
        v = layer.state(f"{self.vectors}v", like, matrix.shape[1], lambda *_: unit(u.value @ first_matrix()))
        operands = (matrix.T, v, u) if self.legacy else (matrix, u, v)  # they differ in which vector moves first
        return weight / core(sd).ops.largest_singular_value(*operands, self.iterations, self.epsilon)


def weight_norm(layer: AnyLayer, name: str = "weight", axis: int | None = 0, *, legacy: bool = False) -> AnyLayer:
    """`layer`, changed to compute its weight `name` as `g * v / norm(v)`, with a norm for each position on `axis`.

    `g` and `v` are `parametrizations.weight.original0` and `original1`. With `legacy` they are `weight_g` and
    `weight_v`, as `torch.nn.utils.weight_norm` has them. With `axis=None` there is one norm.
    """
    stem, ends = (f"{name}_", "gv") if shapes.as_flag(legacy, "legacy") else (f"parametrizations.{name}.original", "01")
    reparametrize(layer, name, _WeightNorm(stem + ends[0], stem + ends[1], axis))
    return layer


def spectral_norm(
    layer: AnyLayer,
    name: str = "weight",
    n_power_iterations: int = 1,
    epsilon: float = 1e-12,
    axis: int | None = None,
    *,
    legacy: bool = False,
) -> AnyLayer:
    """`layer`, changed to divide its weight `name` by its largest singular value, as a matrix whose rows are `axis`.

    That is the output's axis by default. The weight is `parametrizations.weight.original`, and each step improves the
    singular vectors in the states `parametrizations.weight.0._u` and `_v`. With `legacy` these are `weight_orig`,
    `weight_u` and `weight_v`, as `torch.nn.utils.spectral_norm` has them.
    """
    shapes.require_range(epsilon, "epsilon", 0)
    iterations, stem = as_count(n_power_iterations, "n_power_iterations"), f"parametrizations.{name}"
    names = (f"{name}_orig", f"{name}_") if shapes.as_flag(legacy, "legacy") else (f"{stem}.original", f"{stem}.0._")
    rows = int(isinstance(layer, Convolution) and layer.is_transposed) if axis is None else axis
    reparametrize(layer, name, _SpectralNorm(*names, rows, iterations, epsilon, legacy))
    return layer
