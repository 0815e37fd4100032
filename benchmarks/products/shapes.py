"""The products: in each family, the shapes that models use, and seeded random ones that nothing is tuned to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Product(NamedTuple):
    """An m by k matrix times a k by n one. As in BLAS, a T in `layout` is an operand that is stored transposed."""

    m: int
    k: int
    n: int
    batch: int = 1
    layout: str = "NN"
    dtype: str = "float32"

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.k}x{self.n} {self.layout} {self.dtype}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def stored_shapes(self) -> list[tuple[int, ...]]:
        lead, sizes = (self.batch,) if self.batch > 1 else (), [(self.m, self.k), (self.k, self.n)]
        return [lead + (size[::-1] if letter == "T" else size) for size, letter in zip(sizes, self.layout, strict=True)]


def families() -> dict[str, list[Product]]:
    generator = np.random.default_rng(0)

    def drawn(count: int, *ranges: tuple[int, int]) -> list[list[int]]:
        """Uniform in the logarithm of each size."""
        lows, highs = np.log(ranges).T
        return np.exp(generator.uniform(lows, highs, (count, len(ranges)))).round().astype(int).tolist()

    def laid_out(sizes: Iterable[Iterable[int]], layouts: str, dtype: str = "float32") -> list[Product]:
        turns = itertools.cycle(layouts.split())
        return [Product(*size, layout=next(turns), dtype=dtype) for size in sizes]

    thin, middle, wide, long, tall = (2, 32), (48, 400), (200, 1500), (200, 4000), (1000, 30_000)
    layers = [(256, 768, 3072), (256, 3072, 768), (1024, 256, 1024), (4096, 128, 128), (64, 784, 256)]
    large = [(size,) * 3 for size in (256, 384, 512, 768, 1024)] + layers
    rows = [(1, 768, 768), (1, 768, 3072), (1, 3072, 768), (1, 2048, 2048), (1, 256, 32_000)]
    batches = [(size, size, size, 2**17 // size**2) for size in (2, 3, 4, 8, 16, 32, 64)]
    skinny = [(tall, thin, middle), (tall, middle, thin), (thin, tall, middle), (thin, wide, wide), (thin, tall, thin)]
    every = "NN NT TN TT"
    return {
        "large": laid_out(large + drawn(20, wide, wide, wide), "NN"),
        "medium": laid_out(drawn(32, middle, middle, middle), every),
        "transposed_a": laid_out([(k, m, n) for m, k, n in large] + drawn(20, middle, (500, 8000), middle), "TN"),
        "transposed_b": laid_out(large + drawn(20, wide, middle, wide), "NT"),
        "skinny": laid_out([size for ranges in skinny for size in drawn(12, *ranges)], "NN NT TN"),
        "batched": laid_out(batches + drawn(24, thin, thin, thin, (100, 4000)), "NN NT TN")
        + laid_out(drawn(9, middle, (32, 64), middle, (4, 32)), "NN NT TN"),
        "one_row": laid_out(rows, "NN") + laid_out(rows, "NT") + laid_out(drawn(20, (1, 1), long, long), "NT NN"),
        "float64": laid_out(large[:5] + drawn(15, wide, middle, wide), every, "float64")
        + laid_out([size for ranges in skinny for size in drawn(3, *ranges)] + rows + batches, "NN NT TN", "float64"),
    }
