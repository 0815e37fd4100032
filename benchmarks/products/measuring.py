"""The products' times in one framework. Both operands are fed, so none can keep a packed copy of one between calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.measuring import step_seconds
from benchmarks.products.shapes import Product


class Measurement(NamedTuple):
    seconds: float
    digest: NDArray[Any]  # some random sums of the result, which between them hold each element


def _oriented(product: Product, *operands: Any) -> list[Any]:
    return [x.mT if letter == "T" else x for x, letter in zip(operands, product.layout, strict=True)]


def _anydiff(product: Product, *operands: NDArray[Any]) -> Callable[[], Any]:
    import anydiff as ad

    sd, feeds = ad.Graph(), dict(zip("ab", operands, strict=True))
    a, b = _oriented(product, *(sd.placeholder(name, x.shape, x.dtype) for name, x in feeds.items()))
    compiled = sd.compile(c := a @ b)
    return lambda: compiled(feeds)[c]


def _numpy(product: Product, *operands: NDArray[Any]) -> Callable[[], Any]:
    a, b = _oriented(product, *operands)
    return lambda: a @ b


def _torch(product: Product, *operands: NDArray[Any]) -> Callable[[], Any]:
    import torch

    a, b = _oriented(product, *map(torch.from_numpy, operands))
    return lambda: a @ b


FRAMEWORKS = {"anydiff": _anydiff, "numpy": _numpy, "torch": _torch}
_DIGEST_SIZE, _CACHE_LINE = 61, 64


def _aligned(values: NDArray[Any], shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """At the start of a cache line, as PyTorch's own tensors are."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    array = memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype)
    array[:] = values[: array.size]
    return array.reshape(shape)


def measure(framework: str, products: list[Product], seconds: float) -> list[Measurement]:
    most = max(max(each.batch * each.m * each.n, *map(math.prod, each.stored_shapes)) for each in products)
    numbers, found = np.random.default_rng(0).standard_normal(2 * most, "float32"), []
    for product in products:
        operands = (
            _aligned(numbers[::-1] if n else numbers, shape, product.dtype)
            for n, shape in enumerate(product.stored_shapes)
        )
        multiply = FRAMEWORKS[framework](product, *operands)
        result = np.asarray(multiply()).ravel()
        starts = np.arange(0, result.size, -(-result.size // _DIGEST_SIZE))
        digest = np.add.reduceat(result * numbers[: result.size], starts, dtype="float64")
        found.append(Measurement(step_seconds(multiply, seconds), digest))
    return found
