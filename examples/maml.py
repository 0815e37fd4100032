"""MAML: weights from which three gradient steps on ten points fit any sine wave (Finn et al., arXiv 1703.03400)."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import anydiff as ad

TASKS, SHOTS, INNER_STEPS, INNER_RATE = 25, 10, 3, 0.01


def waves(generator: np.random.Generator, tasks: int) -> dict[str, Any]:
    """Of each task's points, the first half is to adapt on, and the second to be scored on."""
    amplitude, phase = generator.uniform(0.1, 5, (tasks, 1, 1)), generator.uniform(0, np.pi, (tasks, 1, 1))
    x = generator.uniform(-5, 5, (tasks, 2 * SHOTS, 1))
    return {"x": x, "y": amplitude * np.sin(x + phase)}


def main(steps: int) -> None:
    sd = ad.Graph(seed=0)
    linear, relu = ad.layers.Linear, sd.nn.relu
    network = ad.layers.Sequential(linear(40), relu, linear(40), relu, linear(1))

    def adapted_error(x: ad.Variable, y: ad.Variable) -> ad.Variable:
        errors = (network(x) - y) ** 2
        seen, unseen, own = errors[:SHOTS].mean(), errors[SHOTS:].mean(), network.weights
        for _ in range(INNER_STEPS):
            loss = sd.substitute(seen, dict(zip(network.weights, own, strict=True)))
            own = [weight - INNER_RATE * slope for weight, slope in zip(own, sd.grad(loss, own), strict=True)]
        return sd.substitute(unseen, dict(zip(network.weights, own, strict=True)))

    error = sd.vmap(adapted_error)(*(sd.placeholder(name, ("tasks", 2 * SHOTS, 1)) for name in "xy")).mean()
    step, generator = sd.train_step(error, ad.Adam(1e-3, clip_norm=10)), np.random.default_rng(0)
    held_out = waves(generator, 500)
    print(f"error on new waves after adapting, at first: {error.eval(held_out):.3f}")
    for _ in range(steps):
        step(waves(generator, TASKS))
    print(f"after {steps} steps: {error.eval(held_out):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    main(parser.parse_args().steps)
