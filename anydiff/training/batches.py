"""Data sets as batches of feeds: arrays that we cut up, or an iterable that someone else has."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Builder, Variable, dtypes, shapes
from anydiff.ir.operands import exact_cast, host_array
from anydiff.runtime.feeds import about, find_placeholder
from anydiff.support.errors import Error, FeedError
from anydiff.training.batch_dims import BATCH_NAMES, dim_names, example_axes
from anydiff.training.fingerprints import Digest, Fingerprint, sample

Key = Variable | str  # a placeholder, or the name of an array that is not fed


class Batch(NamedTuple):
    arrays: dict[Key, NDArray]
    size: int
    start: int  # positions in the epoch
    end: int
    fingerprint: int  # of the data up to `end`


class Columns:
    """Arrays that run over the same examples: along the dim named "batch", or the one that all share, or their first.

    Those that will not be cut may differ in length where their dims' names allow it, as nodes and edges do.
    """

    def __init__(self, sd: Builder, data: Any, what: str, unfed: Collection[str], is_cut: bool = True) -> None:
        if not hasattr(data, "items"):
            raise FeedError(f"each batch of {what} must be a dict from placeholders' names to arrays, not {data!r:.60}")
        self.arrays: dict[Key, NDArray] = {}
        for name, value in data.items():
            key = name if isinstance(name, str) and name in unfed else find_placeholder(sd, name)
            if key in self.arrays:
                raise FeedError(f'{what} gives "{_name(key)}" twice, by name and as a variable')
            try:
                self.arrays[key] = host_array(value)
                if isinstance(key, Variable) and key.dtype in dtypes.INTEGERS and not isinstance(value, np.ndarray):
                    self.arrays[key] = exact_cast(self.arrays[key], key.dtype, value)  # while it has all its digits
            except Error as error:
                raise FeedError(f'"{_name(key)}" in {what} cannot be used: {error}') from None
            if isinstance(key, Variable) and self.arrays[key].ndim != key.ndim:
                raise about(key, f"in {what} it has shape {shapes.show(self.arrays[key].shape)}")
        self.axes = self._example_axes()
        lengths = {_name(key): self.arrays[key].shape[axis] for key, axis in self.axes.items()}
        names = {_name(key): (_dim_names(key) or [None])[axis] for key, axis in self.axes.items()}
        may_differ = not is_cut and all(names.values()) and len(set(names.values())) > 1
        if len(set(lengths.values())) > 1 and not may_differ:
            listed = ", ".join(f'"{name}" has {length}' for name, length in lengths.items())
            raise FeedError(f"the arrays in {what} differ in length: {listed}")
        self.count = next(iter([lengths[key] for key in names if names[key] in BATCH_NAMES] or lengths.values()), 1)

    def _example_axes(self) -> dict[Key, int]:
        keys = [key for key, array in self.arrays.items() if array.ndim]
        # One that is given at its whole declared size, beside others that are cut up, is a setting such as a mask.
        keys = [key for key in keys if isinstance(key, str) or key.shape != self.arrays[key].shape] or keys
        fed = [key for key in keys if isinstance(key, Variable)]
        return dict.fromkeys(keys, 0) | dict(zip(fed, example_axes([key.shape for key in fed]), strict=True))

    def by_name(self) -> dict[str, NDArray]:
        return {_name(key): array for key, array in self.arrays.items()}

    def samples(self) -> dict[str, NDArray]:
        return {_name(key): sample(array, self.axes.get(key)) for key, array in self.arrays.items()}

    def declared_size(self) -> int | None:
        sizes = (key.shape[axis] for key, axis in self.axes.items() if isinstance(key, Variable))
        return next((size for size in sizes if isinstance(size, int)), None)

    def take(self, rows: slice | NDArray) -> dict[Key, NDArray]:
        # `take` would first copy all of an array that is not in row-major order.
        return self.arrays | {key: self.arrays[key][(slice(None),) * axis + (rows,)] for key, axis in self.axes.items()}


def _dim_names(key: Key) -> list[str | None]:
    return [] if isinstance(key, str) else dim_names(key.shape)


def _name(key: Key) -> str:
    return key if isinstance(key, str) else key.name


class Share(NamedTuple):
    """This process's rank, and the number of them. `agreed` gives all the same batches from their own iterables."""

    rank: int
    ranks: int
    agreed: Callable[[Iterator[Columns]], Iterator[Columns]]


ALONE = Share(0, 1, iter)


class DataSet:
    """`unfed` are names in the data that are not placeholders'. `passes` is how often it will be read."""

    def __init__(
        self, sd: Builder, data: Any, batch_size: int | None, what: str, passes: int, unfed: Collection[str] = ()
    ) -> None:
        self._sd, self._data, self._what, self._unfed = sd, data, what, unfed
        self._columns: Columns | None = None
        self._has_been_read = False
        self._latest_pass: Fingerprint | None = None
        if batch_size is not None and (not shapes.is_int(batch_size) or batch_size < 1):
            raise ArgumentError(f"batch_size must be an integer of at least 1, not {batch_size!r}")
        if holds_arrays(data):
            self._columns = Columns(sd, data, what, unfed)
            self._size, self._fingerprint = self._checked_size(self._columns, batch_size), Fingerprint(0)
            self._fingerprint.add(self._columns.samples())
            self._latest_pass = self._fingerprint
        elif batch_size is not None:
            raise ArgumentError(f"batch_size is for a dict of arrays, but {what} is already in batches")
        elif isinstance(data, str | bytes | np.ndarray) or not (_is_iterable(data) or callable(data)):
            raise ArgumentError(f"{what} must be a dict of arrays or an iterable of feeds, not {data!r:.60}")
        elif isinstance(data, Iterator) and passes > 1:
            raise FeedError(
                f"{what} is a generator or an iterator, which would be used up after one epoch; "
                "pass a list, or a function that makes a new one"
            )

    def _checked_size(self, columns: Columns, batch_size: int | None) -> int:
        if not columns.count or not columns.arrays:
            raise FeedError(f"{self._what} is empty")
        declared = columns.declared_size()
        size = int(batch_size or declared or columns.count)
        if declared is not None and (min(size, columns.count) != declared or columns.count % declared):
            raise FeedError(
                f"the placeholders take batches of exactly {declared}, which {columns.count} examples in batches of "
                f'{size} do not make; declare that dim as "batch"'
            )
        return size

    @property
    def examples(self) -> int:
        """0 for an iterable."""
        return self._columns.count if self._columns else 0

    @property
    def batch_size(self) -> int | None:
        return self._size if self._columns else None

    @property
    def checksum(self) -> int | None:
        return self._fingerprint.value if self._columns else None

    def batches_left(self, position: int) -> int | None:
        if self._columns:
            return len(range(position, self._columns.count, self._size))
        try:
            return max(len(self._data) - position, 0) if isinstance(self._data, Sized) else None
        except TypeError:  # a loader over a stream has `__len__`, but no length
            return None

    def digest(self, *, anew: bool = False) -> Digest:
        """That of the latest whole pass. With `anew`, or if there has been none, the data is read if it can be."""
        if (anew or self._latest_pass is None) and self._columns is None and not isinstance(self._data, Iterator):
            deque(self.batches(), 0)
        return {} if self._latest_pass is None else self._latest_pass.digest()

    def batches(
        self, position: int = 0, fingerprint: int = 0, shuffle_seed: Any = None, share: Share = ALONE
    ) -> Iterator[Batch]:
        """One pass: from `position` if the data up to there has that `fingerprint`, and otherwise from the start.

        Each batch holds only this rank's examples. A rank that has none is given one, so
        that it can take the step like the others.
        """
        if self._columns is None:
            yield from self._from_iterable(position, fingerprint, share)
            return
        position = position if fingerprint in (0, self._fingerprint.value) else 0
        count = self._columns.count
        is_shuffled = shuffle_seed is not None and self._size < count
        order = np.random.default_rng(shuffle_seed).permutation(count) if is_shuffled else None
        for start in range(position, count, self._size):
            size = min(self._size, count - start)
            rows = _rows(start, size, share)
            arrays = self._columns.take(rows if order is None else order[rows])
            yield Batch(arrays, size, start, start + size, self._fingerprint.value)

    def _from_iterable(self, position: int, fingerprint: int, share: Share) -> Iterator[Batch]:
        end, had_been_read, seen = 0, self._has_been_read, Fingerprint(self.batches_left(0) or 0)
        source = self._data if _is_iterable(self._data) else self._data()
        read = (Columns(self._sd, feeds, self._what, self._unfed, is_cut=share.ranks > 1) for feeds in source)
        for end, columns in enumerate(share.agreed(read), 1):
            self._has_been_read = True
            if not columns.count:
                raise FeedError(f"batch {end} of {self._what} is empty")
            seen.add(columns.samples())
            position = 0 if end == 1 and fingerprint and not seen.begins_like(fingerprint) else position
            if end == position and fingerprint not in (0, seen.value):
                break
            if end > position:
                arrays = columns.take(_rows(0, columns.count, share)) if share.ranks > 1 else columns.arrays
                yield Batch(arrays, columns.count, end - 1, end, seen.value)
        else:
            if end >= position:
                self._latest_pass, position = seen, 0
        if end and position:  # it is other data after all
            if isinstance(self._data, Iterator):
                raise FeedError(
                    f"{self._what} began like that of the unfinished epoch, so {end} batches were skipped, but it is "
                    "not the same; pass a list, or a function that makes a new iterator"
                )
            yield from self._from_iterable(0, 0, share)
        if not end:
            used_up = " this time: it was used up after one epoch" if had_been_read else ", or has been used up"
            raise FeedError(f"{self._what} is empty{used_up}")


def holds_arrays(data: Any) -> bool:
    return isinstance(data, Mapping) or (hasattr(data, "items") and hasattr(data, "keys"))


def _is_iterable(data: Any) -> bool:
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def share_size(size: int, rank: int, ranks: int) -> int:
    return size * (rank + 1) // ranks - size * rank // ranks


def _rows(start: int, size: int, share: Share) -> slice:
    first = start + size * share.rank // share.ranks
    return slice(first, first + max(share_size(size, share.rank, share.ranks), 1))
