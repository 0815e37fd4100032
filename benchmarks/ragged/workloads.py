"""Each workload's first weights and its batches, no two of which have the same shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.weights import Arrays, Weights

WARM_UP, TIMED = 40, 100  # batches
CUTOFF, CENTRES, INTERACTIONS = 5.0, np.linspace(0, 5, 25, dtype="float32"), 3
HEADS, BLOCKS = 4, 2
# Those of distilgpt2.
GPT_WIDTH, GPT_HEADS, GPT_BLOCKS, GPT_VOCABULARY = 768, 12, 6, 50257


class Workload(NamedTuple):
    weights: Arrays
    shapes: dict[str, tuple[Any, ...]]  # with a name for each dim that varies
    batches: list[Arrays]


def _without_repeats(draw: Callable[[], Arrays]) -> list[Arrays]:
    by_shapes: dict[Any, Arrays] = {}
    while len(by_shapes) < WARM_UP + TIMED:
        batch = draw()
        by_shapes.setdefault(tuple(array.shape for array in batch.values()), batch)
    return list(by_shapes.values())


def force_field(molecules: int = 8, width: int = 64, species: int = 10) -> Workload:
    """SchNet, trained on energies and on the forces that are their gradients."""
    w, numbers = Weights(), np.random.default_rng(1)
    w.weights["species"] = w.normal(species, width)
    for n in range(INTERACTIONS):
        w.add_linear(f"block{n}_filter", len(CENTRES), width)
        for layer in ("filter_out", "source", "update", "update_out"):
            w.add_linear(f"block{n}_{layer}", width, width)
    w.add_linear("head", width, width // 2)
    w.add_linear("energy", width // 2, 1)

    def draw() -> Arrays:
        molecule = np.repeat(np.arange(molecules), numbers.integers(5, 25, molecules))
        positions = w.uniform(len(molecule), 3, high=6)
        near = np.linalg.norm(positions[:, None] - positions, axis=-1) < CUTOFF
        source, target = np.nonzero(near & (molecule[:, None] == molecule) & ~np.eye(len(molecule), dtype=bool))
        atoms = {"positions": positions, "kinds": w.labels(len(molecule), classes=species), "molecule": molecule}
        edges = {"source": source.copy(), "target": target.copy()}
        return atoms | edges | {"energies": w.normal(molecules), "forces": w.normal(len(molecule), 3)}

    atoms, edges = ("atoms",), ("edges",)
    shapes = {"positions": ("atoms", 3), "kinds": atoms, "molecule": atoms, "source": edges, "target": edges}
    return Workload(w.weights, shapes | {"energies": (molecules,), "forces": ("atoms", 3)}, _without_repeats(draw))


def text_classifier(width: int = 128, vocabulary: int = 8000, longest: int = 200, classes: int = 4) -> Workload:
    """A transformer over batches of sentences, each batch padded with token 0 to its longest."""
    w, numbers = Weights(), np.random.default_rng(1)
    w.weights |= {"tokens": w.normal(vocabulary, width), "positions": w.normal(longest, width)}
    for n in range(BLOCKS):
        w.add_transformer_block(f"block{n}", width, 4 * width)
    w.add_linear("output", width, classes)

    def draw() -> Arrays:
        batch, length = numbers.integers(8, 16), numbers.integers(20, longest)
        lengths = np.append(length, numbers.integers(length // 2, length, batch - 1))
        tokens = (1 + w.labels(batch, length, classes=vocabulary - 1)) * (np.arange(length) < lengths[:, None])
        return {"words": tokens, "labels": w.labels(batch, classes=classes)}

    return Workload(w.weights, {"words": ("batch", "length"), "labels": ("batch",)}, _without_repeats(draw))


def generation() -> Workload:
    """A decoder of distilgpt2's size, which reads one token and a cache of keys and values that grows by it."""
    w = Weights()
    w.weights |= {"tokens": w.normal(GPT_VOCABULARY, GPT_WIDTH) / 30, "positions": w.normal(1024, GPT_WIDTH) / 30}
    for n in range(GPT_BLOCKS):
        w.add_transformer_block(f"block{n}", GPT_WIDTH, 4 * GPT_WIDTH)
    w.add_layer_norm("norm", GPT_WIDTH)
    cache = {f"past{n}": (1, GPT_HEADS, "past", GPT_WIDTH // GPT_HEADS) for n in range(2 * GPT_BLOCKS)}

    numbers, longest = np.random.default_rng(1), w.normal(1, GPT_HEADS, 256, GPT_WIDTH // GPT_HEADS)

    def draw() -> Arrays:
        past = longest[:, :, : numbers.integers(16, 256)].copy()
        return {"word": w.labels(1, 1, classes=GPT_VOCABULARY), **{name: past + n / 10 for n, name in enumerate(cache)}}

    return Workload(w.weights, {"word": (1, 1), **cache}, _without_repeats(draw))


WORKLOADS: dict[str, Callable[..., Workload]] = {
    each.__name__: each for each in (force_field, text_classifier, generation)
}
