"""Updaters: the rules by which a step turns gradients into new weights.

Each is written in graph ops, so it compiles into the step. The arithmetic and the defaults are
those of `torch.optim`.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

from anydiff.ir import ArgumentError, Builder, Variable, shapes
from anydiff.training.updater import Moments, Updater


def _is_decay(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < 1


@dataclass(frozen=True, repr=False)
class Sgd(Updater):
    """Gradient descent, with momentum if asked."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.momentum, "momentum", 0)
        shapes.require_range(self.dampening, "dampening", 0, 1)
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("nesterov needs a momentum above 0 and no dampening")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _change(
        self, sd: Builder, gradient: Variable, moments: Moments, rate: Variable, count: Variable
    ) -> tuple[Variable, Moments]:
        if self.momentum:
            share = sd.where(count > 1, sd.as_variable(1 - self.dampening, gradient.dtype), 1)
            moments = {"velocity": self.momentum * moments["velocity"] + share * gradient}
            gradient = gradient + self.momentum * moments["velocity"] if self.nesterov else moments["velocity"]
        return rate.astype(gradient.dtype) * gradient, moments


@dataclass(frozen=True, repr=False)
class Adam(Updater):
    """Adam (Kingma and Ba, 2015)."""

    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.epsilon, "epsilon", 0)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2 or not all(map(_is_decay, self.betas)):
            raise ArgumentError(f"betas must be two numbers from 0 up to 1, not {self.betas!r}")

    @property
    def _moments(self) -> tuple[str, ...]:
        return "mean", "square"

    def _change(
        self, sd: Builder, gradient: Variable, moments: Moments, rate: Variable, count: Variable
    ) -> tuple[Variable, Moments]:
        first, second = self.betas
        mean = moments["mean"] + (1 - first) * (gradient - moments["mean"])
        square = second * moments["square"] + (1 - second) * gradient * gradient
        step_size = (rate / (1 - first**count)).astype(gradient.dtype)
        unbias = sd.math.rsqrt(1 - second**count).astype(gradient.dtype)
        return step_size * (mean / (sd.math.sqrt(square) * unbias + self.epsilon)), {
            "mean": mean,
            "square": square,
        }
