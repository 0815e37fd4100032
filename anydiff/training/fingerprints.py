"""Telling whether data is the same as before, from a few values of each example."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np

from anydiff.executors.interpreter import NDArray

_VALUES_OF_AN_EXAMPLE = 32
_MAX_EXAMPLES = 1_000  # of one array, which may be a large file

Digest = dict[str, int]  # for each array. It does not depend on the examples' order, or on how they are batched


def sample(array: NDArray, axis: int | None) -> NDArray:
    """As unsigned integers, with the examples first."""
    rows = array[None] if axis is None else np.moveaxis(array, axis, 0) if axis else array
    along = max(round(_VALUES_OF_AN_EXAMPLE ** (1 / max(rows.ndim - 1, 1))), 2)
    steps = [len(rows) // _MAX_EXAMPLES + 1, *(size // along + 1 for size in rows.shape[1:])]
    return np.ascontiguousarray(rows[tuple(slice(step // 2, None, step) for step in steps)]).view(f"u{array.itemsize}")


class Fingerprint:
    """Of the batches so far. The upper half of `value` is the first batch's, so other data can be told at once."""

    def __init__(self, length: int) -> None:
        self.digest: Digest = {"<examples>": 0}
        self.value, self._crc = 0, length % 2**32

    def add(self, samples: Mapping[str, NDArray], examples: int) -> None:
        self.digest["<examples>"] += examples
        for name in sorted(samples):
            self._crc = zlib.crc32(samples[name].tobytes(), self._crc)
            self.digest[name] = (self.digest.get(name, 0) + int(samples[name].sum(dtype=np.uint64))) % 2**64
        self.value = (self.value >> 32 if self.value else self._crc | 1) << 32 | self._crc

    def begins_like(self, value: int) -> bool:
        return self.value >> 32 == value >> 32
