"""Normalisation layers. Each `weight` starts as ones, and each `bias` as zeros."""

from __future__ import annotations

from anydiff.init import Constant
from anydiff.ir import Ints, Variable, shapes
from anydiff.layers.base import Layer, graph_of, size_of
from anydiff.layers.defaults import as_count, as_share

_Pair = tuple[Variable | None, Variable | None]


def _sizes(x: Variable, axis: Ints) -> list[int]:
    return [size_of(x, each) for each in sorted(shapes.as_axes(axis, x.ndim))]


def _affine(layer: Layer, x: Variable, axis: Ints, has_weight: bool, has_bias: bool = True) -> _Pair:
    if not has_weight:
        return None, None
    shape = _sizes(x, axis)
    return layer.var("weight", x, shape, Constant(1)), layer.var("bias", x, shape) if has_bias else None


def _running(layer: Layer, x: Variable, axis: Ints, is_tracked: bool) -> _Pair:
    if not is_tracked:
        return None, None
    shape = _sizes(x, axis)
    return layer.state("running_mean", x, shape), layer.state("running_var", x, shape, Constant(1))


class BatchNorm(Layer):
    """`sd.nn.batch_norm` of the channels on `axis`, for any rank.

    It uses the batch's statistics in training, and otherwise the states `running_mean` and `running_var`. Without
    `track_running_stats`, it always uses the batch's.
    """

    def __init__(
        self,
        *,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        axis: Ints = 1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.epsilon, self.momentum, self.axis = epsilon, as_share(momentum, "momentum"), axis
        self.affine = shapes.as_flag(affine, "affine")
        self.track_running_stats = shapes.as_flag(track_running_stats, "track_running_stats")

    def __call__(self, x: Variable) -> Variable:
        sd, training = graph_of(x), None if self.track_running_stats else True
        affine = _affine(self, x, self.axis, self.affine)
        running = _running(self, x, self.axis, self.track_running_stats)
        return sd.nn.batch_norm(
            x, *running, *affine, self.epsilon, self.axis, training=training, momentum=self.momentum
        )


class InstanceNorm(Layer):
    """`sd.nn.instance_norm` of (batch, channels, ...). By default it has no weights and keeps no statistics."""

    def __init__(
        self,
        *,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.affine, self.momentum = shapes.as_flag(affine, "affine"), as_share(momentum, "momentum")
        self.track_running_stats, self.epsilon = shapes.as_flag(track_running_stats, "track_running_stats"), epsilon

    def __call__(self, x: Variable) -> Variable:
        sd = graph_of(x)
        affine = _affine(self, x, 1, self.affine)
        mean, variance = _running(self, x, 1, self.track_running_stats)
        return sd.nn.instance_norm(x, *affine, self.epsilon, mean=mean, variance=variance, momentum=self.momentum)


class GroupNorm(Layer):
    """`sd.nn.group_norm` of (batch, channels, ...), in `groups` runs of channels."""

    def __init__(self, groups: int, *, epsilon: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.groups, self.epsilon, self.affine = as_count(groups, "groups"), epsilon, shapes.as_flag(affine, "affine")

    def __call__(self, x: Variable) -> Variable:
        return graph_of(x).nn.group_norm(x, self.groups, *_affine(self, x, 1, self.affine), self.epsilon)


class LayerNorm(Layer):
    """`sd.nn.layer_norm` over `axis` (or axes), which takes the place of PyTorch's `normalized_shape`."""

    def __init__(
        self,
        *,
        epsilon: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        axis: Ints = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.elementwise_affine = shapes.as_flag(elementwise_affine, "elementwise_affine")
        self.epsilon, self.has_bias, self.axis = epsilon, shapes.as_flag(bias, "bias"), axis

    def __call__(self, x: Variable) -> Variable:
        sd = graph_of(x)
        affine = _affine(self, x, self.axis, self.elementwise_affine, self.has_bias)
        return sd.nn.layer_norm(x, *affine, self.epsilon, self.axis)


class RmsNorm(Layer):
    """`sd.nn.rms_norm` over `axis` (or axes). It has a `weight` and no bias."""

    def __init__(
        self, *, epsilon: float | None = None, elementwise_affine: bool = True, axis: Ints = -1, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.elementwise_affine = shapes.as_flag(elementwise_affine, "elementwise_affine")
        self.epsilon, self.axis = epsilon, axis

    def __call__(self, x: Variable) -> Variable:
        sd = graph_of(x)
        weight, _ = _affine(self, x, self.axis, self.elementwise_affine, has_bias=False)
        return sd.nn.rms_norm(x, weight, self.epsilon, self.axis)
