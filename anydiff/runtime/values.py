"""Reading and writing a graph's stored values, wherever the newest ones are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Variable
from anydiff.ir.variable import is_fixed
from anydiff.runtime.storage import new_value, require_stored
from anydiff.support.locks import Result, ValueLock

if TYPE_CHECKING:
    from anydiff.executors.cupy import Gpu


class StoredValues:
    def __init__(self) -> None:
        self.lock = ValueLock()
        self.gpu: Gpu | None = None  # once the executor has been "cupy"
        self.writes = 0  # counts the changes that no step made

    def use_gpu(self) -> None:
        if self.gpu is None:
            from anydiff.executors.cupy import Gpu  # slow to import

            self.gpu = Gpu()

    def on_host(self, action: Callable[..., Result], *args: Any, arrays: Iterable[NDArray] | None = None) -> Result:
        """Call `action` while no step runs, with the stored `arrays`, or all, brought back from the GPU."""

        def with_values() -> Result:
            if self.gpu is not None:
                self.gpu.mirror.update_host(arrays)
            return action(*args)

        return self.lock.reading(with_values)

    def read(self, variable: Variable) -> NDArray:
        array = require_stored(variable)
        return self.on_host(np.array, array, arrays=[array])

    def write(self, values: Mapping[Variable, Any]) -> None:
        """All or nothing."""
        self.store({variable: new_value(variable, value) for variable, value in values.items()})

    def store(self, arrays: Mapping[Variable, NDArray]) -> None:
        """For arrays that have been checked."""
        self.writes += bool(arrays)
        self.lock.writing(self._store_now, arrays)

    def _store_now(self, arrays: Mapping[Variable, NDArray]) -> None:
        for variable, array in arrays.items():
            if not is_fixed(variable):
                require_stored(variable)[...] = array  # in place, because compiled plans hold the address
        if self.gpu is not None:
            self.gpu.mirror.changed_on_host(map(require_stored, arrays))
