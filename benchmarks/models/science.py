"""Models from physics and statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class Pinn(Trained):
    """A physics-informed network, fitted through its Laplacian."""

    points: int = 1024
    width: int = 64
    depth: int = 4

    small: ClassVar = {"points": 13, "width": 7}
    other: ClassVar = {"points": 1501, "width": 50}

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("hidden", 2, *[self.width] * self.depth)
        p.add_layer("output", 1, self.width, bias=None)  # a bias here would not change the Laplacian
        xy = p.uniform(self.points, 2, low=-1)
        return {"points": xy, "source": np.sin(np.pi * xy).prod(1)}

    def loss(self, net: Adapter, points: Array, source: Array) -> Array:
        def u(x: Array) -> Array:
            return net.linear("output", net.tanh(net.perceptron("hidden", x, net.tanh)))

        return net.squared_error(net.plane_laplacian(u, points), source)


@dataclass
class Siren(Trained):
    """A sine network, fitted to the distance from a sphere and to that distance's gradient."""

    points: int = 4096
    width: int = 128
    depth: int = 4

    small: ClassVar = {"points": 13, "width": 7, "depth": 2}
    other: ClassVar = {"points": 3001, "width": 150}
    dtype = "float64"
    frequency: ClassVar = 30.0

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("layer", 3, *[self.width] * self.depth, 1)
        for n in range(1, self.depth + 1):
            p.weights[f"layer{n}.weight"] *= math.sqrt(6) / self.frequency
        points = p.uniform(self.points, 3, low=-1)
        radius = np.linalg.norm(points, axis=1, keepdims=True)
        return {"points": points, "distances": radius - 0.5, "normals": points / radius}

    def loss(self, net: Adapter, points: Array, distances: Array, normals: Array) -> Array:
        def field(x: Array) -> Array:
            return net.perceptron("layer", x, lambda h: net.sin(self.frequency * h))

        values, slopes = net.value_and_grad(field, points)
        return net.squared_error(values, distances) + net.squared_error(slopes, normals)


@dataclass
class GaussianProcess(Trained):
    """The marginal likelihood under a squared exponential kernel, with a length scale for each feature."""

    points: int = 1024
    features: int = 8

    small: ClassVar = {"points": 19, "features": 3}
    other: ClassVar = {"points": 1301, "features": 5}

    def arrays(self, p: Weights) -> Arrays:
        p.weights["log_scales"] = p.uniform(self.features, high=0.5)
        p.weights["log_signal"], p.weights["log_noise"] = p.uniform(1), p.uniform(1, low=-2, high=-1)
        x = p.normal(self.points, self.features)
        return {"x": x, "y": np.sin(x).sum(1, keepdims=True) + 0.1 * p.normal(self.points, 1)}

    def loss(self, net: Adapter, x: Array, y: Array) -> Array:
        x = x * net.exp(-net.weights["log_scales"])
        half_squares = 0.5 * (x**2).sum(1)
        kernel = net.exp(net.weights["log_signal"] + x @ x.T - half_squares[:, None] - half_squares)
        factor = net.cholesky(kernel + net.exp(net.weights["log_noise"]) * net.eye(self.points, x))
        return (0.5 * (net.solve_lower(factor, y) ** 2).sum() + net.log(factor.diagonal()).sum()) / self.points


@dataclass
class NeuralOde(Trained):
    """Fits trajectories with a small network as the velocity, in classical Runge-Kutta steps."""

    batch: int = 32
    features: int = 8
    width: int = 64
    trips: int = 200

    small: ClassVar = {"batch": 3, "features": 2, "width": 7, "trips": 5}
    other: ClassVar = {"batch": 21, "features": 5, "width": 50, "trips": 301}
    has_long_scan = True

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("velocity", self.features, self.width, self.width, self.features)
        return {"start": p.normal(self.batch, self.features), "path": p.normal(self.trips, self.batch, self.features)}

    def loss(self, net: Adapter, start: Array, path: Array) -> Array:
        dt = 4 / self.trips

        def advance(y: Array) -> Array:
            k1 = net.perceptron("velocity", y, net.tanh)
            k2 = net.perceptron("velocity", y + dt / 2 * k1, net.tanh)
            k3 = net.perceptron("velocity", y + dt / 2 * k2, net.tanh)
            k4 = net.perceptron("velocity", y + dt * k3, net.tanh)
            return y + dt / 6 * (k1 + 2 * (k2 + k3) + k4)

        return net.squared_error(net.scan(advance, start, self.trips), path)


@dataclass
class ForceField(Trained):
    """A SchNet with a Bessel basis, over each atom's nearest neighbours, trained on energies and forces."""

    molecules: int = 32
    atoms: int = 21
    neighbours: int = 16
    waves: int = 20
    width: int = 64
    depth: int = 3

    small: ClassVar = {"molecules": 2, "atoms": 5, "neighbours": 3, "waves": 5, "width": 7, "depth": 2}
    other: ClassVar = {"molecules": 19, "atoms": 37, "neighbours": 13, "waves": 15, "width": 75}
    elements: ClassVar = 10
    cutoff: ClassVar = 7.0  # no two atoms are farther apart

    def arrays(self, p: Weights) -> Arrays:
        p.add_embedding("element", self.elements, self.width)
        for n in range(self.depth):
            p.add_perceptron(f"filter{n}_", self.waves, self.width, self.width)
            p.add_layer(f"send{n}", self.width, self.width, bias=None)
            p.add_perceptron(f"update{n}_", self.width, self.width, self.width)
        p.add_perceptron("energy", self.width, self.width // 2, 1)
        count, positions = self.molecules * self.atoms, p.uniform(self.molecules, self.atoms, 3, high=4)
        distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1)
        nearest = distances.argsort(-1)[..., 1 : self.neighbours + 1]
        return {
            "positions": positions.reshape(count, 3),
            "elements": p.labels(count, classes=self.elements),
            "senders": (nearest + self.atoms * np.arange(self.molecules)[:, None, None]).ravel(),
            "receivers": np.arange(count).repeat(nearest.shape[-1]),
            "frequencies": np.pi / self.cutoff * np.arange(1, self.waves + 1, dtype=positions.dtype),
            "energies": 0.1 * p.normal(self.molecules),
            "forces": p.normal(count, 3),
        }

    def loss(self, net: Adapter, positions: Array, energies: Array, forces: Array, **graph: Array) -> Array:
        found, slopes = net.value_and_grad(lambda positions: self.atom_energies(net, positions, **graph), positions)
        per_atom = found.reshape((-1, self.atoms)).mean(1)
        return 0.01 * net.squared_error(per_atom, energies) + net.squared_error(-slopes, forces)

    def atom_energies(
        self, net: Adapter, positions: Array, elements: Array, senders: Array, receivers: Array, frequencies: Array
    ) -> Array:
        distances = net.norm(net.take(positions, senders) - net.take(positions, receivers), (1,))[:, None]
        basis = net.sin(frequencies * distances) / distances
        envelope = 0.5 + 0.5 * net.cos(math.pi / self.cutoff * distances)
        x = net.embedding("element", elements)
        for n in range(self.depth):
            filters = net.perceptron(f"filter{n}_", basis, net.silu) * envelope
            messages = net.take(net.linear(f"send{n}", x), senders) * filters
            x = x + net.perceptron(f"update{n}_", net.segment_sum(messages, receivers, x.shape[0]), net.silu)
        return net.perceptron("energy", x, net.silu)
