"""Storing new values, such as updated weights and a loop's next carries, over old ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from anydiff.executors.compiler import fused_loops
from anydiff.executors.compiler.extents import least, surely_less
from anydiff.executors.compiler.plan import (
    Buffer,
    ContractionLaunch,
    FusedLoop,
    Launch,
    Load,
    StridedView,
    TileLoop,
    all_launches,
)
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


def tiles_read_before_writing(loop: TileLoop, new: Buffer, old: Buffer) -> bool:
    """Whether each tile keeps to the same stretch of both, and is done with the old when it writes the new."""
    news, olds = ([window for window in loop.windows if window.buffer.storage is buffer] for buffer in (new, old))
    if (
        not len(loop.axes) == len(news) == len(olds) == 1
        or {*news, *olds} & {*loop.run_windows}
        or news[0][1:] != olds[0][1:]
    ):
        return False
    (to, _, stride), (source, _, _) = *news, *olds
    for body in loop.blocks:
        is_begun = False
        for launch in body:
            views = [view for x in all_launches([launch]) for view in x.reads + x.writes]
            own = [view for view in views if view.buffer.storage in (new, old)]
            if not all(view.buffer in (to, source) and _is_within(launch, view, stride) for view in own):
                return False
            used = {view.buffer for view in own}
            is_written = any(view.buffer is source for view in launch.writes)
            if source in used and (
                is_begun or (to in used and (is_written or not reads_before_writing(launch, to, source)))
            ):
                return False
            is_begun |= to in used
    return True


def _is_within(launch: Launch, view: StridedView, length: int) -> bool:
    if isinstance(launch, FusedLoop):
        is_plain = not launch.scatters and all(launch.reads[read] != view for read in launch.gathered)
    else:
        is_plain = isinstance(launch, ContractionLaunch)
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return is_plain and all(least(x) >= 0 for x in (view.offset, *view.strides)) and surely_less(last, length)
