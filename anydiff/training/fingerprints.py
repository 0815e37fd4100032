"""Telling whether data is the same as before, from a few values of each example."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from anydiff.executors.interpreter import NDArray

_VALUES_OF_AN_EXAMPLE = 32
_MAX_EXAMPLES = 100_000  # of one array, which may be a large file
_SKETCH_SIZE = 64
_MIN_OVERLAP = 0.75  # a loader that shuffles and drops its last batch gives other examples each epoch
_MAX_STANDARD_ERRORS = 6
_MAX_WAITING = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
EXAMPLES = "<examples>"  # stands for all arrays together

# For each array: its count of examples, the lowest of their hashes (a MinHash sketch), and sums of their moments.
# None of that depends on the examples' order, or on how they are batched.
Digest = dict[str, Any]


def sample(array: NDArray, axis: int | None) -> NDArray:
    """A matrix with a row for each example."""
    rows = array[None] if axis is None else np.moveaxis(array, axis, 0) if axis else array
    along = max(round(_VALUES_OF_AN_EXAMPLE ** (1 / max(rows.ndim - 1, 1))), 2)
    steps = [len(rows) // _MAX_EXAMPLES + 1, *(size // along + 1 for size in rows.shape[1:])]
    picked = np.array(rows[tuple(slice(step // 2, None, step) for step in steps)], order="C")
    return picked.reshape(len(picked), picked.size // max(len(picked), 1))


def checksum(samples: Mapping[str, NDArray], start: int = 0) -> int:
    for name in sorted(samples):
        start = zlib.crc32(samples[name].tobytes(), start)
    return start


class Fingerprint:
    """Of the batches so far. The upper half of `value` is the first batch's, so other data can be told at once."""

    def __init__(self, length: int) -> None:
        self.value, self._crc = 0, length % 2**32
        self._waiting: list[Mapping[str, NDArray]] = []
        self._digest: Digest = {}

    def add(self, samples: Mapping[str, NDArray]) -> None:
        self._crc = checksum(samples, self._crc)
        self.value = (self.value >> 32 if self.value else self._crc | 1) << 32 | self._crc
        self._waiting.append(samples)
        if len(self._waiting) >= _MAX_WAITING:
            self.digest()

    def begins_like(self, value: int) -> bool:
        return self.value >> 32 == value >> 32

    def digest(self) -> Digest:
        alike: dict[Any, list[Mapping[str, NDArray]]] = {}  # small batches are quicker to sum up together
        for samples in self._waiting:
            alike.setdefault(tuple((name, x.shape[1], x.dtype) for name, x in samples.items()), []).append(samples)
        self._waiting = []
        for batches in alike.values():
            joined = {name: np.concatenate([samples[name] for samples in batches]) for name in sorted(batches[0])}
            hashes = {name: _hashes(rows.view(f"u{rows.itemsize}")) for name, rows in joined.items()}
            count = max(map(len, hashes.values()), default=0)
            together = [own for own in hashes.values() if len(own) == count]
            for name, rows in joined.items():
                self._merge(name, hashes[name], _moments(rows))
            if together:
                self._merge(EXAMPLES, _hashes(np.stack(together, 1)), np.zeros(4))
        return dict(self._digest)

    def _merge(self, name: str, hashes: NDArray, moments: NDArray) -> None:
        count, sketch, sums = self._digest.get(name, (0, (), 0.0))
        lowest = np.unique(np.concatenate([np.array(sketch, np.uint64), hashes]))[:_SKETCH_SIZE]
        self._digest[name] = count + len(hashes), tuple(lowest.tolist()), tuple((moments + sums).tolist())


def _hashes(rows: NDArray) -> NDArray:
    hashes = np.ones(len(rows), np.uint64)
    for column in rows.T:
        hashes = (hashes ^ column.astype(np.uint64)) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes >> np.uint64(1)


@np.errstate(all="ignore")
def _moments(rows: NDArray) -> NDArray:
    """The sums, and the sums of squares, of each example's mean and mean magnitude."""
    values = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    means = np.stack([values.sum(1), np.abs(values).sum(1)]) / max(rows.shape[1], 1)
    return np.concatenate([means.sum(1), np.square(means).sum(1)])


def differing(a: Digest, b: Digest) -> set[str]:
    """The arrays that do not hold about the same examples in both."""

    def overlaps(first: Any, second: Any) -> bool:
        both, lowest = set(first[1]) & set(second[1]), sorted({*first[1], *second[1]})[:_SKETCH_SIZE]
        return bool(first[0] == second[0] and len(both.intersection(lowest)) >= _MIN_OVERLAP * len(lowest))

    return {name for name in a.keys() | b.keys() if name not in a or name not in b or not overlaps(a[name], b[name])}


def are_distributed_alike(a: Digest, b: Digest, name: str) -> bool:
    """Whether the array could be two draws of the same augmented or generated data."""
    if name not in a or name not in b:
        return False
    means, variances = [], []
    for count, _, sums in (a[name], b[name]):
        mean, square = np.array(sums).reshape(2, 2) / count
        means.append(mean)
        variances.append(np.maximum(square - mean**2, 0) / count)
    return bool(np.all(abs(means[0] - means[1]) <= _MAX_STANDARD_ERRORS * np.sqrt(sum(variances)) + 1e-9))
