"""Models that need L-BFGS, Fourier transforms or an adaptive integrator."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.adapter import Adapter, Array, Named
from benchmarks.models.model import Evaluated, Minimized, Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class BurgersLbfgs(Minimized):
    """A physics-informed network for Burgers' equation, at the sizes of examples/burgers_pinn.py."""

    points: int = 1024
    width: int = 16
    depth: int = 4

    small: ClassVar = {"points": 37, "width": 7, "depth": 2, "iterations": 5, "history": 3}
    other: ClassVar = {"points": 3001, "width": 33, "depth": 4}
    dtype = "float64"
    viscosity: ClassVar = 0.01 / math.pi

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", 2, *[self.width] * self.depth, 1)
        return {"points": np.stack([p.uniform(self.points, low=-1), p.uniform(self.points)], 1)}

    def loss(self, net: Adapter, points: Array) -> Array:
        def solution(points: Array) -> Array:
            x, t = points[:, 0], points[:, 1]
            return t * (1 - x**2) * net.perceptron("layer", points, net.tanh)[:, 0] - (1 - t) * net.sin(math.pi * x)

        def slope_in_x(points: Array) -> tuple[Array, tuple[Array, Array]]:
            u, slopes = net.value_and_grad(solution, points)
            return slopes[:, 0], (u, slopes)

        curvatures, (u, slopes) = net.grad_and_aux(slope_in_x, points)
        return ((slopes[:, 1] + u * slopes[:, 0] - self.viscosity * curvatures[:, 0]) ** 2).mean()


@dataclass
class FourierOperator(Trained):
    """Maps one function on a circle to another, by mixing the channels of the lowest frequencies."""

    batch: int = 20
    points: int = 1024
    width: int = 64
    modes: int = 16
    depth: int = 4

    small: ClassVar = {"batch": 3, "points": 14, "width": 5, "modes": 3, "depth": 2}
    other: ClassVar = {"batch": 13, "points": 750, "width": 45, "modes": 21, "depth": 3}

    def arrays(self, p: Weights) -> Arrays:
        scale = self.width**-0.5
        p.weights |= {name: p.normal(self.width, 1) for name in ("lift", "offset")}
        for n in range(self.depth):
            for part in ("real", "imag"):
                p.weights[f"layer{n}.{part}"] = scale * p.normal(self.width, self.width, self.modes)
            p.weights[f"layer{n}.local"] = scale * p.normal(self.width, self.width)
            p.weights[f"layer{n}.bias"] = scale * p.normal(self.width, 1)
        p.weights["project"] = scale * p.normal(1, self.width)
        waves = np.sin(np.linspace(0, 2 * np.pi, self.points, dtype=p.dtype) + p.uniform(self.batch, 1, 1, high=6))
        return {"start": waves + 0.3 * p.normal(*waves.shape), "end": waves**3}

    def loss(self, net: Adapter, start: Array, end: Array) -> Array:
        w = net.weights
        h = start * w["lift"] + w["offset"]
        for n in range(self.depth):
            mixing = net.complex(w[f"layer{n}.real"], w[f"layer{n}.imag"])
            low = net.einsum("bik,iok->bok", net.rfft(h)[..., : self.modes], mixing)
            h = net.gelu(net.irfft(low, self.points) + net.mix_channels(w[f"layer{n}.local"], h) + w[f"layer{n}.bias"])
        return (net.norm(net.mix_channels(w["project"], h) - end, (1, 2)) / net.norm(end, (1, 2))).mean()


@dataclass
class OdeintGradient(Evaluated):
    """The gradient of a neural ODE's error, through adaptive Dormand-Prince steps."""

    batch: int = 32
    features: int = 8
    width: int = 64
    times: int = 10

    small: ClassVar = {"batch": 3, "features": 2, "width": 7, "times": 3}
    other: ClassVar = {"batch": 21, "features": 5, "width": 50, "times": 25}
    rivals = ("diffrax:checkpoints", "diffrax:backsolve")

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("velocity", self.features, self.width, self.width, self.features)
        p.weights = {name: 2 * weight for name, weight in p.weights.items()}  # or one step would cross each interval
        start, path = p.normal(self.batch, self.features), p.normal(self.times, self.batch, self.features)
        return {"start": start, "times": np.linspace(0, 5, self.times, dtype=p.dtype), "path": path}

    def results(self, net: Adapter, start: Array, times: Array, path: Array) -> Named:
        def velocity(net: Adapter, y: Array) -> Array:
            return net.perceptron("velocity", y, net.tanh)

        return net.weight_gradients(lambda net: net.squared_error(net.odeint(velocity, start, times), path))[1]
