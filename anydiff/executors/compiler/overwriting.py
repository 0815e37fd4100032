"""Storing a block's updates (new weights, a loop's next carries) over the old values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from anydiff.executors.compiler import fused_loops
from anydiff.executors.compiler.plan import Buffer, FusedLoop, Launch, Load, StridedView, all_launches
from anydiff.executors.compiler.tensors import Tensor


def commit(launches: list[Launch], updates: Sequence[tuple[Tensor, StridedView, StridedView]], atomic: bool) -> None:
    """Have each (owner, new, old) written in place if that is safe, and otherwise copied at the end.

    With `atomic`, nothing is stored until the last launch that can fail has passed.
    """
    first_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = defaultdict(lambda: -1)
    for position, outer in enumerate(launches):
        for launch in all_launches([outer]):
            last_read.update((view.buffer.storage, position) for view in launch.reads)
            for view in launch.writes:
                first_write.setdefault(view.buffer, position)
    last_risk = max((n for n, launch in enumerate(launches) if atomic and launch.can_fail), default=-1)
    for owner, new, old in updates:
        if not new.buffer.size:
            continue
        written, read = first_write[new.buffer], last_read[old.buffer.storage]
        if written > last_risk and (
            read < written or (read == written and reads_before_writing(launches[read], new.buffer, old.buffer))
        ):
            new.buffer.parent = old.buffer
        else:
            launches.append(fused_loops.copy(new, old, range(len(new.shape)), owner))


def reads_before_writing(launch: Launch, new: Buffer, old: Buffer) -> bool:
    """Whether the launch reads each old element only just before it writes the new one."""
    if not isinstance(launch, FusedLoop) or launch.scatters:
        return False
    writes = [(view, store) for view, store in zip(launch.writes, launch.stores, strict=True) if view.buffer is new]
    loads = [(launch.reads[value.read], value) for value in launch.values if isinstance(value, Load)]
    return (
        len(writes) == 1
        and writes[0][1].combiner is None
        and all(
            view.buffer is old and view[1:] == writes[0][0][1:] and not load.offsets
            for view, load in loads
            if view.buffer.storage is old.storage and view.buffer is not new
        )
    )
