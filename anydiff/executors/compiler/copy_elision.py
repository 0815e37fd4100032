"""Copy elision: an array that is copied only to be changed in a few places is changed where it lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.plan import Buffer, Launch


def elide_copies(plan: p.Plan) -> None:
    plan.launches = _block(plan.launches, p.count_uses(plan.launches))


def _whole_copy(launch: Launch) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if the launch only copies all of one temporary array to another."""
    if not isinstance(launch, p.FusedLoop) or len(launch.reads) != 1 or len(launch.writes) != 1 or launch.scatters:
        return None
    is_copy = launch.stores[0].combiner is None and all(
        not value.offsets if isinstance(value, p.Load) else value.expression.op == "operand" for value in launch.values
    )
    ends = [(view.buffer.home, view) for view in (*launch.reads, *launch.writes)]
    is_whole = all(home.kind == "arena" and view[1:] == (0, (home.size,), (1,)) for home, view in ends)
    return (ends[0][0], ends[1][0]) if is_copy and is_whole else None


def _block(launches: Sequence[Launch], uses: Counter[Buffer]) -> list[Launch]:
    local = {buffer for buffer, count in p.count_uses(launches).items() if count == uses[buffer]}
    launches = [launch for launch in launches if not (ends := _whole_copy(launch)) or ends[0] is not ends[1]]
    touched = [p.count_uses([launch]) for launch in launches]
    first_use = {buffer: position for position in reversed(range(len(launches))) for buffer in touched[position]}
    last_use = {buffer: position for position, buffers in enumerate(touched) for buffer in buffers}
    last_write = {
        view.buffer.storage: position
        for position, outer in enumerate(launches)
        for launch in p.all_launches([outer])
        for view in launch.writes
    }
    copies = list(map(_whole_copy, launches))
    next_use, merged, dropped = dict[Buffer, int](), dict[Buffer, Buffer](), set[int]()

    def is_copied_back(position: int, source: Buffer, target: Buffer) -> bool:
        """As a loop's carry is. Its old value is then no more needed than a dead one's."""
        latest, destination = copies[position] or (None, None)
        while latest in merged:
            latest = merged[latest]
        if (latest, destination) != (target, source):
            return False
        return last_use[target] == position or last_write[target] < position == last_write[source]

    for position in reversed(range(len(launches))):
        source, target = copies[position] or (None, None)
        if source and target in local and first_use[target] == position:
            following = next_use.get(source)
            if source in local if following is None else is_copied_back(following, source, target):
                dropped.update({position, position if following is None else following})
                merged[target] = source
                for last in (last_use, last_write):
                    last[source] = max(last.get(source, -1), last[target])
        next_use.update(dict.fromkeys(touched[position], position))
    for launch in launches:
        for block in launch.blocks:
            block[:] = _block(block, uses)
    for target, source in reversed(merged.items()):
        target.parent = source.home
    return [launch for position, launch in enumerate(launches) if position not in dropped]
