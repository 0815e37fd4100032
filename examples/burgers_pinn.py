"""Solve Burgers' equation with a physics-informed network, in float64: first with Adam, and then with L-BFGS.

    du/dt + u du/dx = (0.01 / π) d²u/dx², with u = -sin(πx) at t = 0, and u = 0 at x = ±1

The wave steepens into a shock at x = 0. The network sees only the equation, and is then compared with the exact
solution. The problem is that of Raissi, Perdikaris and Karniadakis (2019).
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import special, stats

import anydiff as ad
from anydiff.layers import Linear, Sequential

VISCOSITY = 0.01 / np.pi
POINTS, WIDTH, DEPTH = 1024, 16, 4
ADAM_STEPS, ITERATIONS, TARGET = 300, 5000, 1e-3


def build(sd: ad.Graph) -> tuple[ad.Variable, ad.Variable]:
    """The solution at the placeholders "x" and "t", and the equation's mean squared residual there."""
    x, t = sd.placeholder("x", ("points",)), sd.placeholder("t", ("points",))
    hidden = [item for _ in range(DEPTH) for item in (Linear(WIDTH, init=ad.init.Xavier()), sd.math.tanh)]
    network = Sequential(*hidden, Linear(1))
    here, mirrored = (network(sd.stack([4 * side, 2 * t - 1], 1))[:, 0] for side in (x, -x))
    # In this form, the conditions at t = 0 and at x = ±1 hold exactly, and u is odd in x, as the problem is.
    u = t * (1 - x**2) * (here - mirrored) - (1 - t) * sd.math.sin(np.pi * x)
    u_x, u_t = sd.grad(u, [x, t])
    return u, ((u_t + u * u_x - VISCOSITY * sd.grad(u_x, x)) ** 2).mean()


def collocation_points() -> dict[str, NDArray[Any]]:
    """Spread evenly in time, and closer together near the shock. By symmetry, one side of it is enough."""
    across, t = stats.qmc.Sobol(2, seed=0).random(POINTS).T
    return {"x": np.sinh(4 * across) / np.sinh(4), "t": t}


def exact_solution(x: NDArray[Any], t: NDArray[Any]) -> NDArray[Any]:
    """By the Cole-Hopf transformation, whose two integrals are taken by Gauss-Hermite quadrature."""
    nodes, weights = special.roots_hermite(200)
    angle = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    shares = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return -(shares * np.sin(angle)).sum(-1) / shares.sum(-1)


def plot(x: NDArray[Any], found: NDArray[Any], exact: NDArray[Any], losses: list[float], adam: int, path: Path) -> None:
    figure = Figure(figsize=(15, 3.5), layout="constrained")
    *images, profiles, curve = figure.subplots(1, 4)
    for axes, title, image in zip(images, ("network", "network - exact"), (found, found - exact), strict=True):
        limit = np.abs(image).max()
        shown = axes.imshow(
            image.T, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, -1, 1), aspect=0.4
        )
        figure.colorbar(shown)
        axes.set(title=title, xlabel="t", ylabel="x")
    for row in (25, 50, 100):
        profiles.plot(x, found[row], linewidth=3, label=f"t = {row / 100}")
        profiles.plot(x, exact[row], "k--", linewidth=1)
    profiles.set(title="network, and exact (dashed)", xlabel="x", ylabel="u")
    profiles.legend()
    curve.semilogy(losses[:adam], label="Adam")
    curve.semilogy(range(adam, len(losses)), losses[adam:], label="L-BFGS")
    curve.set(title="mean squared residual", xlabel="step")
    curve.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(steps: int | None, path: Path) -> int:
    sd = ad.Graph(seed=0, dtype="float64")
    u, loss = build(sd)
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    points, exact, losses = collocation_points(), exact_solution(x, t), []

    for updater, count in ((ad.Adam(5e-3), steps or ADAM_STEPS), (ad.LBFGS(history=100), steps or ITERATIONS)):
        step = sd.train_step(loss, updater)
        for number in range(1, count + 1):
            losses.append(step(points).loss)
            if number % 500 == 0 or number == count:
                found = u.eval({"x": x.ravel(), "t": t.ravel()}).reshape(x.shape)
                error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
                print(
                    f"{type(updater).__name__:5} {number:5}  loss {losses[-1]:.2e}  relative L2 error {error:.2e}",
                    flush=True,
                )

    plot(x[0], found, exact, losses, steps or ADAM_STEPS, path)
    print(f"Wrote {path}")
    return 0 if steps or error <= TARGET else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, help="of each updater, for a short run that need not reach the target")
    parser.add_argument("--out", type=Path, default=Path("out/burgers_pinn.png"))
    options = parser.parse_args()
    sys.exit(main(options.steps, options.out))
