"""A graph's stored values on the device. Each is copied only when the other side needs it and is behind."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anydiff.executors.cupy.device import cupy
from anydiff.executors.interpreter import NDArray


@dataclass
class _Pair:
    host: NDArray
    device: Any  # it keeps its address, like the host's
    ahead: str | None  # "host", "device" or neither


class Mirror:
    def __init__(self) -> None:
        self._pairs: dict[int, _Pair] = {}
        self._lock = threading.Lock()

    def twin(self, host: NDArray) -> Any:
        """The array on the device, whose contents may be behind."""
        with self._lock:
            if id(host) not in self._pairs:
                self._pairs[id(host)] = _Pair(host, cupy().empty(host.shape, host.dtype), "host")
            return self._pairs[id(host)].device

    def _known(self, arrays: Iterable[NDArray] | None) -> list[_Pair]:
        keys = self._pairs if arrays is None else map(id, arrays)
        return [self._pairs[key] for key in keys if key in self._pairs]

    def mark(self, arrays: Iterable[NDArray], ahead: str) -> None:
        with self._lock:
            for pair in self._known(arrays):
                pair.ahead = ahead

    def update_device(self, arrays: Iterable[NDArray]) -> None:
        with self._lock:
            for pair in self._known(arrays):
                if pair.ahead == "host":
                    pair.device.set(pair.host)
                    pair.ahead = None

    def update_host(self, arrays: Iterable[NDArray] | None = None) -> None:
        with self._lock:
            for pair in self._known(arrays):
                if pair.ahead == "device":
                    pair.host[...] = pair.device.get()
                    pair.ahead = None
