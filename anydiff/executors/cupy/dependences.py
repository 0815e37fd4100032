"""Which launches must wait for which, from the memory that they touch."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from anydiff.executors.compiler.plan import Buffer, Launch, StridedView, all_launches
from anydiff.executors.cupy.subkernels import STATUS

_MAX_WRITES_COMPARED = 64  # to one buffer, so that time stays linear
_MAX_OVERLAP_WORK: Any = 1000


def dependences(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the numbers of earlier ones that must come first."""
    writers: dict[Buffer, list[tuple[int, StridedView | None]]] = defaultdict(list)  # None stands for anywhere
    readers: dict[Buffer, list[int]] = defaultdict(list)
    result = []
    for number, outer in enumerate(launches):
        inside, needs = list(all_launches([outer])), set[int]()
        status = [STATUS] * outer.can_fail  # errors keep their order, and nothing is stored before the last
        read = {view.buffer.storage for launch in inside for view in launch.reads + status}
        for storage in read:
            needs.update(writer for writer, _ in writers[storage])
        for view in (view for launch in inside for view in launch.writes + status):
            storage = view.buffer.storage
            if storage in read or readers[storage] or len(writers[storage]) >= _MAX_WRITES_COMPARED:
                needs.update(readers.pop(storage, ()), (writer for writer, _ in writers[storage]))
                writers[storage] = [(number, None)]
            else:
                needs.update(writer for writer, other in writers[storage] if other is None or _overlap(view, other))
                writers[storage].append((number, None if outer.blocks else view))
        for storage in read:
            readers[storage].append(number)
        result.append(needs - {number})
    return result


def _overlap(first: StridedView, second: StridedView) -> bool:
    """False for a padded array's border and middle, or the phases of a strided convolution's gradient."""
    try:
        same = first.buffer is second.buffer
        return not same or np.shares_memory(_as_array(first), _as_array(second), max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


def _as_array(view: StridedView) -> Any:
    """Of one byte for each element, at an address that is never read."""
    layout = {
        "shape": view.shape,
        "strides": view.strides,
        "data": (view.buffer.storage.size + 1 + view.offset, True),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__={**layout, "typestr": "|u1", "version": 3}))
