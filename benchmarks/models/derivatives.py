"""Jacobians, Hessians and tangents, and models that are trained through them or over `vmap`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.adapter import Adapter, Array, Named
from benchmarks.models.model import PENALTY_WEIGHT, Evaluated, OwnGradients, Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class TallJacobian(Evaluated):
    """Of a network with few inputs and many outputs."""

    inputs: int = 10
    width: int = 256
    outputs: int = 1000

    small: ClassVar = {"inputs": 3, "width": 7, "outputs": 19}
    other: ClassVar = {"inputs": 7, "width": 201, "outputs": 1501}
    rivals = ("jax:forward",)

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.inputs, self.width, self.width, self.outputs)
        return {"x": p.normal(self.inputs)}

    def results(self, net: Adapter, x: Array) -> Named:
        return {"jacobian": net.jacobian(lambda x: net.perceptron("layer", x, net.tanh), x)}


@dataclass
class BatchJacobian(TallJacobian):
    """A square one for each example."""

    width: int = 128
    outputs: int = 10
    batch: int = 128

    small: ClassVar = {"inputs": 3, "width": 7, "outputs": 3, "batch": 5}
    other: ClassVar = {"inputs": 13, "width": 101, "outputs": 13, "batch": 99}
    rivals = ("jax:forward", "jax:reverse")

    def arrays(self, p: Weights) -> Arrays:
        return super().arrays(p) | {"x": p.normal(self.batch, self.inputs)}


@dataclass
class WeightJacobian(Evaluated):
    """Of each residual of a regression by every weight, as Gauss-Newton needs."""

    residuals: int = 1000
    inputs: int = 2
    width: int = 32

    small: ClassVar = {"residuals": 11, "width": 5}
    other: ClassVar = {"residuals": 777, "inputs": 3, "width": 45}

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.inputs, self.width, self.width, 1)
        return {"x": p.normal(self.residuals, self.inputs), "y": p.normal(self.residuals)}

    def results(self, net: Adapter, x: Array, y: Array) -> Named:
        return net.weight_jacobian(lambda net, x, y: net.perceptron("layer", x, net.tanh)[..., 0] - y, x, y)


@dataclass
class Hessian(Evaluated):
    """Of a network's one output by its inputs."""

    inputs: int = 200
    width: int = 512

    small: ClassVar = {"inputs": 5, "width": 7}
    other: ClassVar = {"inputs": 151, "width": 401}
    rivals = ("jax:forward", "jax:reverse")

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.inputs, self.width, self.width, 1)
        return {"x": p.normal(self.inputs)}

    def results(self, net: Adapter, x: Array) -> Named:
        return {"hessian": net.hessian(lambda x: net.perceptron("layer", x, net.tanh)[0], x)}


@dataclass
class DenseForward(Evaluated):
    """A pass through dense layers."""

    batch: int = 256
    width: int = 512
    depth: int = 4

    small: ClassVar = {"batch": 3, "width": 7}
    other: ClassVar = {"batch": 201, "width": 401}

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", *[self.width] * (self.depth + 1))
        return {name: p.normal(self.batch, self.width) for name in (("x", "dx") if self.forward_pass else ("x",))}

    def forward(self, net: Adapter, x: Array) -> Array:
        return net.perceptron("layer", x, net.tanh)

    def results(self, net: Adapter, x: Array, dx: Array = None) -> Named:
        if dx is None:
            return {"y": self.forward(net, x)}
        return dict(zip(("y", "dy"), net.jvp(lambda x: self.forward(net, x), x, dx), strict=True))


@dataclass
class ScanForward(DenseForward):
    """Euler steps with a small network as the velocity."""

    batch: int = 32
    width: int = 64
    depth: int = 2
    trips: int = 500

    small: ClassVar = {"batch": 3, "width": 7, "trips": 5}
    other: ClassVar = {"batch": 21, "width": 75, "trips": 701}

    def forward(self, net: Adapter, x: Array) -> Array:
        return net.scan(lambda y: y + 4 / self.trips * net.perceptron("layer", y, net.tanh), x, self.trips)


class DenseJvp(DenseForward):
    """The same, with its rate of change along a direction of the input."""

    forward_pass = "dense_forward"


class ScanJvp(ScanForward):
    """The same, with its rate of change along a direction of the start."""

    forward_pass = "scan_forward"


@dataclass
class Maml(Trained):
    """Learns weights from which a few gradient steps fit any sine wave. Each task takes its own steps."""

    tasks: int = 25
    shots: int = 10
    width: int = 40
    inner_steps: int = 3

    small: ClassVar = {"tasks": 3, "shots": 5, "width": 7, "inner_steps": 2}
    other: ClassVar = {"tasks": 19, "shots": 15, "width": 55, "inner_steps": 2}
    has_kinks = True
    inner_rate: ClassVar = 0.01

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", 1, self.width, self.width, 1)
        amplitude, phase = p.uniform(self.tasks, 1, 1, low=0.1, high=5), p.uniform(self.tasks, 1, 1, high=np.pi)
        x, query = (p.uniform(self.tasks, self.shots, 1, low=-5, high=5) for _ in range(2))
        return {"x": x, "y": amplitude * np.sin(x + phase), "query": query, "answer": amplitude * np.sin(query + phase)}

    def loss(self, net: Adapter, x: Array, y: Array, query: Array, answer: Array) -> Array:
        def error(net: Adapter, x: Array, y: Array) -> Array:
            return ((net.perceptron("layer", x, net.relu) - y) ** 2).mean()

        def adapted_error(x: Array, y: Array, query: Array, answer: Array) -> Array:
            own = net
            for _ in range(self.inner_steps):
                _, gradients = own.weight_gradients(error, x, y)
                own = own.with_weights({n: w - self.inner_rate * gradients[n] for n, w in own.weights.items()})
            return error(own, query, answer)

        return net.vmap(adapted_error)(x, y, query, answer).mean()


@dataclass
class Clipping(OwnGradients):
    """A classifier whose gradient is the mean of each example's own, clipped in norm, as in private training."""

    batch: int = 128
    features: int = 784
    width: int = 128
    classes: int = 10

    small: ClassVar = {"batch": 5, "features": 19, "width": 7, "classes": 3}
    other: ClassVar = {"batch": 99, "features": 601, "width": 150, "classes": 7}
    max_norm: ClassVar = 1.5

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.features, self.width, self.width, self.classes)
        # Examples of many scales, so that each is clipped by another factor.
        x = p.normal(self.batch, self.features) * p.uniform(self.batch, 1)
        return {"x": x, "labels": p.labels(self.batch, classes=self.classes)}

    def loss_and_gradients(self, net: Adapter, x: Array, labels: Array) -> tuple[Array, Named]:
        def loss(net: Adapter, x: Array, label: Array) -> Array:
            return net.cross_entropy(net.perceptron("layer", x[None], net.tanh), label[None])

        losses, gradients = net.vmap(lambda x, label: net.weight_gradients(loss, x, label))(x, labels)
        norms = net.sqrt(sum((g * g).sum(tuple(range(1, len(g.shape)))) for g in gradients.values()))
        shares = 1 / (1 + net.relu(norms / self.max_norm - 1)) / self.batch
        return losses.mean(), {name: net.einsum("b,b...->...", shares, g) for name, g in gradients.items()}


@dataclass
class Poisson(Trained):
    """Solves Poisson's equation in a cube of many dimensions, through the network's Laplacian."""

    dimensions: int = 32
    points: int = 256
    width: int = 128
    depth: int = 3

    small: ClassVar = {"dimensions": 5, "points": 11, "width": 7, "depth": 2}
    other: ClassVar = {"dimensions": 45, "points": 201, "width": 100}
    rivals = ("torch:forward", "torch:reverse", "compile:forward", "jax:forward", "jax:reverse", "folx")

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.dimensions, *[self.width] * self.depth, 1)
        inside, boundary = (p.uniform(self.points, self.dimensions, low=-1) for _ in range(2))
        boundary /= np.abs(boundary).max(1, keepdims=True)
        # The solution is the sum of the coordinates' sines.
        return {"inside": inside, "source": -np.sin(inside).sum(1), "boundary": boundary, "u": np.sin(boundary).sum(1)}

    def loss(self, net: Adapter, inside: Array, source: Array, boundary: Array, u: Array) -> Array:
        def solution(x: Array) -> Array:
            return net.perceptron("layer", x, net.tanh)[..., 0]

        residual = net.squared_error(net.laplacian(solution, inside), source)
        return residual + 0.01 * net.squared_error(solution(boundary), u)


@dataclass
class JacobianPenalty(Trained):
    """A decoder, with a penalty on the Frobenius norm of each example's Jacobian."""

    batch: int = 64
    latent: int = 16
    width: int = 256
    pixels: int = 784

    small: ClassVar = {"batch": 5, "latent": 3, "width": 7, "pixels": 19}
    other: ClassVar = {"batch": 45, "latent": 11, "width": 300, "pixels": 601}

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", self.latent, self.width, self.width, self.pixels)
        return {"codes": p.normal(self.batch, self.latent), "images": p.uniform(self.batch, self.pixels)}

    def loss(self, net: Adapter, codes: Array, images: Array) -> Array:
        def decoded(z: Array) -> Array:
            return net.sigmoid(net.perceptron("layer", z, net.tanh))

        penalty = (net.jacobian(decoded, codes) ** 2).sum() / self.batch
        return net.squared_error(decoded(codes), images) + PENALTY_WEIGHT * penalty
