"""A graph's stored values on the device. Each is copied only when the other side needs it and is behind."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from anydiff.executors.cupy.device import cupy
from anydiff.executors.interpreter import NDArray


class Mirror:
    """Arrays are known by the `id` of the host's."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[NDArray, Any]] = {}
        self._newer_on_host: set[int] = set()
        self._newer_on_device: set[int] = set()
        self._device, self._moves = -1, 0
        self._lock = threading.RLock()

    def move_to(self, device: int) -> int:
        """Returns how often the device has changed. Arrays on the device keep their addresses until it next does."""
        if device != self._device:
            with self._lock:
                self.update_host()
                self._pairs, self._device, self._moves = {}, device, self._moves + 1
        return self._moves

    def on_device(self, host: NDArray) -> Any:
        """The array on the device, whose contents may be behind."""
        with self._lock:
            if id(host) not in self._pairs:
                self._newer_on_host.add(id(host))
                self._pairs[id(host)] = host, cupy().empty(host.shape, host.dtype)
            return self._pairs[id(host)][1]

    def changed_on_host(self, arrays: Iterable[NDArray]) -> None:
        with self._lock:
            keys = self._pairs.keys() & map(id, arrays)
            self._newer_on_host |= keys
            self._newer_on_device -= keys

    def hand_over(self, read: set[int], written: set[int]) -> None:
        """Before a run on the device, which reads all that it writes."""
        with self._lock:
            for key in self._newer_on_host & read:
                host, on_device = self._pairs[key]
                on_device.set(host)
                self._newer_on_host.remove(key)
            self._newer_on_device |= written

    def receive(self, arrays: Sequence[NDArray], values: Sequence[NDArray]) -> None:
        with self._lock:
            for host, value in zip(arrays, values, strict=True):
                host[...] = value.reshape(host.shape)
                self._newer_on_device.discard(id(host))

    def update_host(self, arrays: Iterable[NDArray] | None = None) -> None:
        with self._lock:
            for key in self._newer_on_device.intersection(self._pairs if arrays is None else map(id, arrays)):
                host, on_device = self._pairs[key]
                self.receive([host], [on_device.get()])
