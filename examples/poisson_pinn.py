"""Solve Poisson's equation on the unit square with a physics-informed network.

    -Δu = 5π² sin(πx) sin(2πy) inside, and u = 0 on the edge

The network never sees the solution, sin(πx) sin(2πy). Its loss is how far its own Laplacian is from
the equation, so each training step takes a third derivative.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import anydiff as ad

POINTS, WIDTH, LEARNING_RATE = 256, 32, 1e-2


def network(sd: ad.Graph, points: ad.Variable) -> ad.Variable:
    hidden = [item for _ in range(3) for item in (ad.layers.Linear(WIDTH, init=ad.init.Xavier()), sd.math.tanh)]
    x, y = sd.unstack(points, axis=1)
    edge = 16 * x * (1 - x) * y * (1 - y)  # 0 on the edge, so that condition holds exactly
    return edge * ad.layers.Sequential(*hidden, ad.layers.Linear(1))(2 * points - 1)[:, 0]


def laplacian(sd: ad.Graph, u: ad.Variable, points: ad.Variable) -> ad.Variable:
    du_dx, du_dy = sd.unstack(sd.grad(u, points), axis=1)
    return sd.math.add(sd.grad(du_dx, points)[:, 0], sd.grad(du_dy, points)[:, 1])


def plot(found: NDArray[Any], exact: NDArray[Any], path: Path) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    panels = {"network": found, "exact solution": exact, "network - exact": found - exact}
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limit = np.abs(image).max()
        figure.colorbar(axes.imshow(image, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)))
        axes.set(title=title, xlabel="x", ylabel="y")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(steps: int, path: Path) -> None:
    sd = ad.Graph(seed=0)
    points = sd.placeholder("points", ("count", 2))
    u = network(sd, points)
    source = 5 * np.pi**2 * sd.math.sin(np.pi * points[:, 0]) * sd.math.sin(2 * np.pi * points[:, 1])
    adam = ad.Adam(lambda count: LEARNING_RATE * 0.01 ** (count / steps))
    step = sd.train_step(((laplacian(sd, u, points) + source) ** 2).mean(), adam)

    generator = np.random.default_rng(0)
    for number in range(steps):
        loss = step({points: generator.random((POINTS, 2))}).loss
        if number % 500 == 0:
            print(f"step {number:5}  mean squared residual {loss:.2e}")

    x, y = np.meshgrid(np.linspace(0, 1, 101), np.linspace(0, 1, 101))
    found = u.eval({points: np.column_stack([x.ravel(), y.ravel()])}).reshape(x.shape)
    exact = np.sin(np.pi * x) * np.sin(2 * np.pi * y)
    plot(found, exact, path)
    print(f"largest error {np.abs(found - exact).max():.1e}; wrote {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=Path("out/poisson_pinn.png"))
    options = parser.parse_args()
    main(options.steps, options.out)
