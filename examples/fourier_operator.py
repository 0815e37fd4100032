"""Learn the solution operator of Burgers' equation on a coarse grid, and run it on a fine one.

    u_t + u u_x = 0.02 u_xx on a circle, from u at time 0 to u at time 0.5

A Fourier operator's weights belong to frequencies and not to grid points, so one graph serves every resolution. The
data comes from `sd.odeint`, with derivatives in space taken by Fourier transforms too.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import anydiff as ad
from anydiff.layers import Conv1d, Layer, Sequential

VISCOSITY, END = 0.02, 0.5
COARSE, FINE = 64, 256
EXAMPLES, TESTS, BATCH = 320, 20, 20
WIDTH, MODES, DEPTH = 24, 16, 3


def solved(count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Random waves on the fine grid, and what becomes of them."""
    sd = ad.Graph(seed=0)
    amplitudes = ad.Complex(sd.random.normal((count, 6)), sd.random.normal((count, 6))) * [0, 1, 0.5, 0.3, 0.2, 0.1]
    start = sd.fft.irfft(0.2 * amplitudes, FINE, norm="forward")
    d_dx = 2j * np.pi * sd.fft.rfftfreq(FINE, 1 / FINE)

    # Diffusion is stiff, so each short step applies it exactly, around an ordinary solve for the rest.
    def diffused(u: ad.Complex, time: float) -> ad.Complex:
        return u * (VISCOSITY * time * d_dx**2).exp()

    def advance(u: ad.Complex, _: None) -> tuple[ad.Complex, None]:
        dt = END / 200
        carried = sd.odeint(
            lambda t, v: -d_dx * sd.fft.rfft(sd.fft.irfft(v) ** 2 / 2), diffused(u, dt / 2), [0, dt], method="rk4"
        )
        return diffused(carried[-1], dt / 2), None

    end = sd.fft.irfft(sd.scan(advance, sd.fft.rfft(start), length=200)[0])
    values = sd.output(None, start, end)
    return values[start], values[end]


class FourierLayer(Layer):
    """On (batch, channels, points), for any number of points from `2 * MODES` on."""

    def __init__(self) -> None:
        self.local = Conv1d(WIDTH, 1)

    def __call__(self, h: ad.Variable) -> ad.Variable:
        sd, mixing = h.graph, self.var("spectral", h, (2, WIDTH, WIDTH, MODES), ad.init.Normal(std=1 / WIDTH))
        low = sd.einsum("bik,iok->bok", sd.fft.rfft(h, norm="forward")[..., :MODES], ad.Complex(*mixing))
        return sd.nn.gelu(sd.fft.irfft(low, h.shape[2], norm="forward") + self.local(h))


def plot(starts: NDArray[Any], exact: NDArray[Any], found: NDArray[Any], path: Path) -> None:
    figure, x = Figure(figsize=(12, 3.5), layout="constrained"), np.arange(FINE) / FINE
    for axes, start, truth, guess in zip(figure.subplots(1, 3, sharey=True), starts, exact, found, strict=False):
        axes.plot(x, start, color="0.75", label="at time 0")
        axes.plot(x, truth, color="black", label=f"solver, at time {END}")
        axes.plot(x, guess, "--", color="tab:orange", label=f"operator, on {FINE} points")
        axes.set(xlabel="x")
    figure.axes[0].set(ylabel="u")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Unseen waves, after training on {COARSE} points")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(steps: int, path: Path) -> None:
    starts, ends = solved(EXAMPLES + TESTS)
    sd = ad.Graph(seed=0)
    start, end = (sd.placeholder(name, ("batch", "points")) for name in ("start", "end"))
    operator = Sequential(Conv1d(WIDTH, 1), *(FourierLayer() for _ in range(DEPTH)), Conv1d(1, 1))
    found = operator(start[:, None])[:, 0]
    error = (sd.linalg.norm(found - end, axis=1) / sd.linalg.norm(end, axis=1)).mean()
    step = sd.train_step(error, ad.Adam(ad.schedules.Cosine(1e-2, steps)))

    generator = np.random.default_rng(0)
    for number in range(steps):
        picked = generator.choice(EXAMPLES, BATCH), slice(None, None, FINE // COARSE)
        loss = step({start: starts[picked], end: ends[picked]}).loss
        if number % 250 == 0:
            print(f"step {number:5}  relative error {loss:.3f}")

    for points in (COARSE, FINE):
        unseen = np.s_[EXAMPLES:, :: FINE // points]
        print(f"relative error on {points} points: {error.eval({start: starts[unseen], end: ends[unseen]}):.4f}")
    plot(starts[EXAMPLES:], ends[EXAMPLES:], found.eval({start: starts[EXAMPLES:]}), path)
    print(f"wrote {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default=Path("out/fourier_operator.png"))
    options = parser.parse_args()
    main(options.steps, options.out)
