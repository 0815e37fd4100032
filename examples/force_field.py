"""Learn a force field, export it to ONNX, and run molecular dynamics with it on onnxruntime.

The network gives the energy of a flat cluster of atoms, and the forces are minus that energy's gradient. So training
on forces takes a second derivative, and the exported file holds the first as ordinary ONNX nodes. The data come from
Gupta's many-body potential, which stands in for a costly quantum calculation.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from matplotlib.figure import Figure
from numpy.typing import NDArray

import anydiff as ad
from anydiff.layers import Layer, Linear, Sequential

Array = NDArray[Any]
Field = Callable[[Array], tuple[Array, Array]]  # from positions of (batch, atoms, 2) to energies and forces

ROWS, TIME_STEP, SIMULATED_STEPS = (3, 4, 3), 0.02, 1000
CUTOFF, CENTERS = 3.5, np.linspace(0.6, 3.0, 16)
BATCH, STEPS = 32, 3000


class Energy(Layer):
    """A sum over atoms, each of which sees only the distances to its neighbours. So rotations change nothing."""

    def __init__(self, sd: ad.Graph) -> None:
        self.pair = Sequential(Linear(24), sd.nn.silu)
        self.atom = Sequential(Linear(24), sd.nn.silu, Linear(1, bias=False))

    def __call__(self, positions: ad.Variable) -> ad.Variable:
        sd, atoms = positions.graph, positions.graph.arange(positions.shape[1])
        squares = ((positions[:, :, None] - positions[:, None]) ** 2).sum(-1, keepdims=True)
        distances = sd.math.sqrt(sd.where((atoms[:, None] == atoms)[..., None], CUTOFF**2, squares))
        fading = sd.nn.relu(1 - (distances / CUTOFF) ** 2) ** 2  # 0 from the cutoff on, and so for an atom itself
        messages = self.pair(sd.math.exp(-16 * (distances - CENTERS) ** 2)) * fading
        return self.atom(messages.sum(2)).sum((1, 2))


def gupta(positions: Array) -> tuple[Array, Array]:
    offsets = positions[:, :, None] - positions[:, None]
    distances = np.linalg.norm(offsets, axis=-1) + 1e3 * np.eye(positions.shape[1])
    repulsion, density = 0.1 * np.exp(-10 * (distances - 1)), np.exp(-5 * (distances - 1))
    cohesion = np.sqrt(density.sum(2))
    pushes = 20 * repulsion - 2.5 * density * (1 / cohesion[:, :, None] + 1 / cohesion[:, None])
    return repulsion.sum((1, 2)) - cohesion.sum(1), ((pushes / distances)[..., None] * offsets).sum(2)


def simulate(field: Field, speeds: Array, steps: int, seed: int) -> tuple[Array, Array, Array]:
    """A cluster for each typical speed, by velocity Verlet: its positions, potential and kinetic energy over time."""
    lattice = [(column - size / 2, 0.87 * row) for row, size in enumerate(ROWS) for column in range(size)]
    positions = np.tile(lattice, (len(speeds), 1, 1))
    velocities = speeds[:, None, None] * np.random.default_rng(seed).standard_normal(positions.shape)
    velocities -= velocities.mean(1, keepdims=True)
    forces, frames = field(positions)[1], []
    for _ in range(steps):
        velocities += TIME_STEP / 2 * forces
        positions = positions + TIME_STEP * velocities
        potential, forces = field(positions)
        velocities += TIME_STEP / 2 * forces
        frames.append((positions, potential, (velocities**2).sum((1, 2)) / 2))
    return tuple(map(np.array, zip(*frames, strict=True)))


def train(steps: int, path: Path) -> None:
    sd = ad.Graph(seed=0)
    positions, true_forces = (sd.placeholder(name, ("batch", "atoms", 2)) for name in ("positions", "true_forces"))
    energy = Energy(sd)(positions)
    forces = -sd.grad(energy, positions)
    step = sd.train_step(((forces - true_forces) ** 2).mean(), ad.Adam(ad.schedules.OneCycle(1e-2, steps)))

    examples = np.concatenate(simulate(gupta, np.linspace(0.1, 0.45, 64), 500, seed=0)[0][::10])
    labels, generator = gupta(examples)[1], np.random.default_rng(0)
    for number in range(steps):
        chosen = generator.integers(len(examples), size=BATCH)
        loss = step({positions: examples[chosen], true_forces: labels[chosen]}).loss
        if number % 500 == 0:
            print(f"step {number:5}  mean squared error of the forces {loss:.2e}")
    sd.to_onnx(path, [energy.rename("energy"), forces.rename("forces")])


def plot(paths: Array, potential: Array, kinetic: Array, forces: tuple[Array, Array], path: Path) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    cluster, energies, parity = figure.subplots(1, 3)
    cluster.plot(paths[..., 0], paths[..., 1], linewidth=0.6)
    cluster.scatter(*paths[-1].T, s=120, color="gray", zorder=3)
    cluster.set(title="the atoms' paths, on onnxruntime", aspect="equal", adjustable="datalim")
    for label, curve in {"potential": potential, "kinetic": kinetic, "total": potential + kinetic}.items():
        energies.plot(TIME_STEP * np.arange(len(curve)), curve - curve[0], label=label)
    energies.set(title="change in energy", xlabel="time")
    energies.legend()
    parity.plot(*(each[::5].ravel() for each in forces), ".", markersize=2)
    parity.set(title="forces along the way", xlabel="Gupta's", ylabel="the network's", aspect="equal")
    figure.savefig(path)


def main(steps: int | None, path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    train(steps or STEPS, model := path.with_suffix(".onnx"))
    session = onnxruntime.InferenceSession(model)

    def learned(positions: Array) -> tuple[Array, Array]:
        return tuple(session.run(["energy", "forces"], {"positions": positions.astype("float32")}))

    paths, potential, kinetic = (each[:, 0] for each in simulate(learned, np.array([0.3]), SIMULATED_STEPS, seed=1))
    true, found = gupta(paths)[1], learned(paths)[1]
    error, drift = np.linalg.norm(found - true) / np.linalg.norm(true), np.ptp(potential + kinetic) / kinetic.mean()
    plot(paths, potential, kinetic, (true, found), path)
    print(f"Over {SIMULATED_STEPS} steps on onnxruntime, the forces were within {error:.1%} of Gupta's,")
    print(f"and the total energy stayed within {drift:.1%} of the mean kinetic one. Wrote {model} and {path}")
    return 0 if steps or (error < 0.05 and drift < 0.05) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, help="of training, for a short run that need not be accurate")
    parser.add_argument("--out", type=Path, default=Path("out/force_field.png"))
    options = parser.parse_args()
    sys.exit(main(options.steps, options.out))
