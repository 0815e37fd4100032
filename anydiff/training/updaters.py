"""Updaters: the rules by which a step turns gradients into new weights.

Each is written in graph ops, so it compiles into the step. The arithmetic and the defaults are
those of `torch.optim`, where it has the updater.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from anydiff.ir import ArgumentError, Builder, Variable, shapes
from anydiff.training.updater import Change, Moments, Rate, Updater

__all__ = [
    "AMSGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Nadam",
    "Nesterovs",
    "RmsProp",
    "Sgd",
]


def _is_decay(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1


def _over(value: float, divisor: float) -> float:
    return value / divisor if divisor > 0 else math.inf


def _share_seen(decay: float, count: Variable) -> Variable:
    """`1 - decay ** count`, in a form that keeps its digits in an exported step's float32."""
    return -count.graph.math.expm1(count * (math.log(decay) if decay else -math.inf))


def _running_mean(old: Variable, value: Variable, decay: float) -> Variable:
    return old + (1 - decay) * (value - old)


def _running_square(old: Variable, value: Variable, decay: float) -> Variable:
    return decay * old + (1 - decay) * value * value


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
        if shapes.as_flag(self.nesterov, "nesterov") and (not self.momentum or self.dampening):
            raise ArgumentError("nesterov needs a momentum above 0 and no dampening")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("count",) if self.momentum and self.dampening else ()

    @property
    def _gain(self) -> float:
        return _over(2, 1 - self.momentum)

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        new = {}
        if self.momentum:
            damped = (
                sd.where(moments["count"] > 1, (1 - self.dampening) * gradient, gradient)
                if self.dampening
                else gradient
            )
            new["velocity"] = self.momentum * moments["velocity"] + damped
            gradient = gradient + self.momentum * new["velocity"] if self.nesterov else new["velocity"]
        return rate.astype(gradient.dtype) * gradient, new


@dataclass(frozen=True, repr=False)
class Nesterovs(Sgd):
    """Gradient descent with Nesterov momentum."""

    momentum: float = 0.9
    nesterov: bool = True


@dataclass(frozen=True, repr=False)
class _AdamFamily(Updater):
    """Updaters that divide a running mean of the gradient by a running measure of its size."""

    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.epsilon, "epsilon", 0)
        if not isinstance(self.betas, tuple) or len(self.betas) != 2 or not all(map(_is_decay, self.betas)):
            raise ArgumentError(f"betas must be two numbers from 0 up to 1, not {self.betas!r}")

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "square"

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("count",)

    @property
    def _gain(self) -> float:
        return _over(2, (1 - self.betas[0]) * self.epsilon)

    def _averages(self, gradient: Variable, moments: Moments) -> Moments:
        return {
            "mean": _running_mean(moments["mean"], gradient, self.betas[0]),
            "square": _running_square(moments["square"], gradient, self.betas[1]),
        }

    def _root(self, sd: Builder, square: Variable, count: Variable) -> Variable:
        """The divisor that a running square gives, without the bias of its start at zero."""
        unbias = sd.math.rsqrt(_share_seen(self.betas[1], count)).astype(square.dtype)
        return sd.math.sqrt(square) * unbias + self.epsilon

    def _quotient(self, mean: Variable, divisor: Variable, rate: Variable, count: Variable) -> Variable:
        return (rate / _share_seen(self.betas[0], count)).astype(mean.dtype) * (mean / divisor)


@dataclass(frozen=True, repr=False)
class Adam(_AdamFamily):
    """Adam (Kingma and Ba, 2015)."""

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        new, count = self._averages(gradient, moments), moments["count"]
        return self._quotient(new["mean"], self._root(sd, new["square"], count), rate, count), new


@dataclass(frozen=True, repr=False)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    _: KW_ONLY
    weight_decay: float = 0.01
    decoupled_weight_decay: bool = True


@dataclass(frozen=True, repr=False)
class AMSGrad(_AdamFamily):
    """Adam that divides by the largest running square so far (Reddi, Kale and Kumar, 2018)."""

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "square", "peak"

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        new, count = self._averages(gradient, moments), moments["count"]
        new["peak"] = sd.math.maximum(moments["peak"], new["square"])
        return self._quotient(new["mean"], self._root(sd, new["peak"], count), rate, count), new


@dataclass(frozen=True, repr=False)
class AdaMax(_AdamFamily):
    """Adam that divides by a decaying maximum of the gradient's size (Kingma and Ba, 2015)."""

    learning_rate: Rate = 2e-3

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "peak"

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        mean = _running_mean(moments["mean"], gradient, self.betas[0])
        peak = sd.math.maximum(self.betas[1] * moments["peak"], sd.math.abs(gradient) + self.epsilon)
        return self._quotient(mean, peak, rate, moments["count"]), {"mean": mean, "peak": peak}


@dataclass(frozen=True, repr=False)
class Nadam(_AdamFamily):
    """Adam with Nesterov momentum (Dozat, 2016), which rises towards `betas[0]` at the pace `momentum_decay`."""

    learning_rate: Rate = 2e-3
    momentum_decay: float = 4e-3

    @property
    def scalars(self) -> tuple[str, ...]:
        return "count", "correction"  # one minus the product of the momenta so far, so that it starts as zero

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.momentum_decay, "momentum_decay", 0)

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        count = moments["count"]
        now, ahead = (self.betas[0] * (1 - 0.5 * 0.96 ** (self.momentum_decay * n)) for n in (count, count + 1))
        product = (1 - moments["correction"]) * now
        new = self._averages(gradient, moments) | {"correction": 1 - product}
        of_gradient = (rate * (1 - now) / (1 - product)).astype(gradient.dtype)
        of_mean = (rate * ahead / (1 - product * ahead)).astype(gradient.dtype)
        return (of_gradient * gradient + of_mean * new["mean"]) / self._root(sd, new["square"], count), new


@dataclass(frozen=True, repr=False)
class AdaBelief(_AdamFamily):
    """Adam that divides by the gradient's spread about its running mean (Zhuang and others, 2020).

    As in the paper, `epsilon` is added both to the running variance, at every update, and to its root.
    """

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "variance"

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        mean, count = _running_mean(moments["mean"], gradient, self.betas[0]), moments["count"]
        variance = _running_square(moments["variance"], gradient - mean, self.betas[1]) + self.epsilon
        return self._quotient(mean, self._root(sd, variance, count), rate, count), {"mean": mean, "variance": variance}


@dataclass(frozen=True, repr=False)
class AdaGrad(Updater):
    """Divides by the root of the sum of all squared gradients so far (Duchi, Hazan and Singer, 2011)."""

    learning_rate: Rate = 1e-2
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    epsilon: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr_decay", "initial_accumulator_value", "epsilon"):
            shapes.require_range(getattr(self, name), name, 0)

    @property
    def moments(self) -> tuple[str, ...]:
        return ("sum",)

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("count",)

    @property
    def _gain(self) -> float:
        return _over(1, self.epsilon)

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        total = moments["sum"] + gradient * gradient
        step_size = (rate / (1 + (moments["count"] - 1) * self.lr_decay)).astype(gradient.dtype)
        root = sd.math.sqrt(total + self.initial_accumulator_value) + self.epsilon
        return step_size * (gradient / root), {"sum": total}


@dataclass(frozen=True, repr=False)
class AdaDelta(Updater):
    """Scales the gradient by the size of recent changes over the size of recent gradients (Zeiler, 2012)."""

    learning_rate: Rate = 1.0
    rho: float = 0.9
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.rho, "rho", 0, 1)
        shapes.require_range(self.epsilon, "epsilon", 0)

    @property
    def moments(self) -> tuple[str, ...]:
        return "square", "change_square"

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        square = _running_square(moments["square"], gradient, self.rho)
        change = sd.math.sqrt(moments["change_square"] + self.epsilon) / sd.math.sqrt(square + self.epsilon) * gradient
        new = {"square": square, "change_square": _running_square(moments["change_square"], change, self.rho)}
        return rate.astype(gradient.dtype) * change, new


@dataclass(frozen=True, repr=False)
class RmsProp(Updater):
    """Divides by the root of the gradient's running square or, if `centered`, of its running variance."""

    learning_rate: Rate = 1e-2
    alpha: float = 0.99
    epsilon: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes.require_range(self.alpha, "alpha", 0, 1)
        shapes.require_range(self.epsilon, "epsilon", 0)
        shapes.require_range(self.momentum, "momentum", 0)
        shapes.as_flag(self.centered, "centered")

    @property
    def moments(self) -> tuple[str, ...]:
        return (("mean", "variance") if self.centered else ("square",)) + (("velocity",) if self.momentum else ())

    @property
    def _gain(self) -> float:
        return _over(_over(1, self.epsilon), 1 - self.momentum)

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        if self.centered:
            # This equals the running square less the squared mean, but rounding cannot make it negative.
            deviation = gradient - moments["mean"]
            spread = self.alpha * (moments["variance"] + (1 - self.alpha) * deviation * deviation)
            new = {"mean": _running_mean(moments["mean"], gradient, self.alpha), "variance": spread}
        else:
            spread = _running_square(moments["square"], gradient, self.alpha)
            new = {"square": spread}
        change = gradient / (sd.math.sqrt(spread) + self.epsilon)
        if self.momentum:
            change = new["velocity"] = self.momentum * moments["velocity"] + change
        return rate.astype(gradient.dtype) * change, new
