"""What every model declares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from benchmarks.adapter import Array, Named
from benchmarks.weights import Arrays, Weights

PENALTY_WEIGHT = 0.3


class Model(ABC):
    """A dataclass whose fields are its sizes."""

    small: ClassVar[dict[str, int]]  # for tests: few are multiples of a vector's width
    other: ClassVar[dict[str, int]]  # to show that nothing is tuned to the default sizes
    dtype: ClassVar[str] = "float32"
    rivals: ClassVar[tuple[str, ...]] = (
        "torch",
        "compile",
        "jax",
    )  # `framework:form` where several forms might be fastest
    has_kinks: ClassVar[bool] = False  # like ReLU's, where rounding can change a gradient
    has_long_scan: ClassVar[bool] = False  # too long for `torch.compile` to unroll
    channels_last: ClassVar[bool] = False  # whether that is PyTorch's faster layout

    @abstractmethod
    def arrays(self, p: Weights) -> Arrays:
        """Adds the weights to `p`, and returns the data. Data with four axes are images."""


class Trained(Model):
    """A step is forward, backward and an Adam update."""

    loss: Callable[..., Array]  # of an adapter, and the data by name


class OwnGradients(Model):
    """A step is an Adam update from gradients that the model works out."""

    loss_and_gradients: Callable[..., tuple[Array, Named]]


@dataclass
class Minimized(Model):
    """A step is some iterations of L-BFGS with a strong Wolfe line search."""

    iterations: int = 20
    history: int = 100

    rivals = ("torch", "compile")
    loss: ClassVar[Callable[..., Array]]


class Evaluated(Model):
    """A step computes some arrays, and changes nothing."""

    rivals = ("jax",)
    forward_pass: ClassVar[str | None] = None  # the model that this one adds a derivative to
    results: Callable[..., Named]
