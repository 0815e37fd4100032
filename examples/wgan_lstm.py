"""Learn to draw sine waves with a Wasserstein GAN whose critic is an LSTM.

The gradient penalty (Gulrajani et al., 2017) is a function of the critic's gradient at its input, so
training the critic differentiates the LSTM twice.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import anydiff as ad
from anydiff.layers import LSTM, Layer, Linear, Sequential

TIME, BATCH, LATENT, HIDDEN = 16, 32, 4, 32
CYCLES = 2  # of each wave, over its TIME steps
LEARNING_RATE, PENALTY_WEIGHT, CRITIC_STEPS = 4e-3, 1.0, 5


def waves(sd: ad.Graph) -> ad.Variable:
    """New real sequences at every run, (time, batch), each with its own phase and amplitude."""
    angle = np.linspace(0, 2 * np.pi * CYCLES, TIME, endpoint=False)[:, None]
    return sd.random.uniform((BATCH,), 0.5, 1.0) * sd.math.sin(sd.random.uniform((BATCH,), 0, 2 * np.pi) + angle)


class Critic(Layer):
    def __init__(self) -> None:
        self.lstm, self.score = LSTM(HIDDEN), Linear(1, bias=False)

    def __call__(self, sequences: ad.Variable) -> ad.Variable:
        """A score for each sequence."""
        y, _ = self.lstm(sequences[:, :, None])
        return self.score(y).sum((0, 2))


def plot(panels: dict[str, NDArray[Any]], distances: list[float], path: Path) -> None:
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    *top, last = figure.subplots(1, len(panels) + 1)
    for axes, (title, sequences) in zip(top, panels.items(), strict=True):
        axes.plot(sequences[:, :5], marker=".")
        axes.set(title=title, xlabel="time", ylim=(-1.3, 1.3))
    last.plot(distances, linewidth=0.6)
    last.set(title="distance, by the critic", xlabel="generator step")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def share_at_true_frequency(sequences: NDArray[Any]) -> float:
    power = np.abs(np.fft.fft(sequences, axis=0)) ** 2
    return float(2 * power[CYCLES].sum() / power.sum())


def main(steps: int, path: Path) -> None:
    sd = ad.Graph(seed=0)
    generator, critic = Sequential(Linear(HIDDEN), sd.math.tanh, Linear(TIME)), Critic()
    real, fake = waves(sd), generator(sd.random.normal((BATCH, LATENT))).T
    fake_score = critic(fake).mean()
    distance = critic(real).mean() - fake_score

    mix = fake + sd.random.uniform((BATCH,)) * (real - fake)
    slope = sd.linalg.norm(sd.grad(critic(mix), mix), axis=0)
    penalty = ((slope - 1) ** 2).mean()

    adam = ad.Adam(LEARNING_RATE, betas=(0.5, 0.9))
    critic_step = sd.train_step(PENALTY_WEIGHT * penalty - distance, adam, critic.weights, [distance])
    generator_step = sd.train_step(-fake_score, adam, generator.weights)

    untrained, distances = fake.eval(), []
    for number in range(steps):
        generator_step.learning_rate = LEARNING_RATE * (1 - number / steps)
        distances.append(float(np.mean([critic_step()[distance] for _ in range(CRITIC_STEPS)])))
        generator_step()
        if number % 25 == 0:
            print(f"step {number:4}  distance {distances[-1]:.3f}")

    trained = fake.eval()
    plot({"real": real.eval(), "generated, before training": untrained, "generated, after": trained}, distances, path)
    before, after = map(share_at_true_frequency, (untrained, trained))
    print(f"power at the true frequency: {before:.0%} before training, {after:.0%} after; wrote {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="of the generator")
    parser.add_argument("--out", type=Path, default=Path("out/wgan_lstm.png"))
    options = parser.parse_args()
    main(options.steps, options.out)
