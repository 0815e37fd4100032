"""Finding fusion groups: launches that are worth running together, one tile of rows at a time.

A group starts from a scan whose rows are independent, and grows both ways. Or it starts from a launch over large
arrays, or from one too small to share between threads, and grows forwards. Launches that cannot join are moved out of
its way if their dependences allow it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.plan import Buffer, Launch
from anydiff.executors.compiler.tiled_axes import (
    FusionGroup,
    GroupMember,
    TiledAxis,
    tiled_axes_following,
    tiled_axes_of,
)
from anydiff.executors.compiler.tiling_costs import MIN_TILES, TilingCosts
from anydiff.ir import dtypes

LaunchOrGroup: TypeAlias = Launch | FusionGroup
_Found: TypeAlias = tuple[list[LaunchOrGroup], FusionGroup]  # what moves before a group, and the group
_Test: TypeAlias = Callable[[TiledAxis], bool]

_TYPICAL_TILES = 32
_MAX_PASSED_OVER = 100
# Contractions, such as weights' gradients, whose operands must last until the group ends. Barriers mean short memory.
_MAX_KEPT_WAITING, _MAX_BESIDE_BARRIERS = 12, 2
_ORDER = Buffer("constant", dtypes.bool_, 0)  # stands for the order of failures and of updates


class _Effects:
    def __init__(self, *launches: Launch) -> None:
        inner = list(p.all_launches(launches))
        self.reads = {view.buffer.storage for launch in inner for view in launch.reads}
        self.writes = {view.buffer.storage for launch in inner for view in launch.writes}
        self.updates = any(buffer.kind == "input" for buffer in self.writes)
        self.writes |= {_ORDER} if self.updates or any(launch.can_fail for launch in launches) else set()

    def add(self, other: _Effects) -> None:
        self.reads |= other.reads
        self.writes |= other.writes

    def commutes_with(self, other: _Effects) -> bool:
        return (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )


class GroupFinder:
    def __init__(self, launches: Sequence[Launch], costs: TilingCosts, uses: Mapping[Buffer, int]) -> None:
        """`uses` are counted over the whole plan."""
        self._costs, self._uses = costs, uses
        self._effects: dict[Launch, _Effects] = {}
        self._max_waiting = _MAX_BESIDE_BARRIERS if any(x.follows_barrier for x in launches) else _MAX_KEPT_WAITING
        self._tried: set[Launch] = set()
        items = self._grouped(self._from_loops(launches), self._from_large_launch)
        self._tried.clear()
        self.items = self._grouped(items, self._from_small_launch)

    def only_inside(self, launches: Sequence[Launch]) -> set[Buffer]:
        """The temporary buffers that no other launch uses."""
        return {b for b, count in p.count_uses(launches).items() if b.kind == "arena" and count == self._uses[b]}

    def _effects_of(self, item: LaunchOrGroup) -> _Effects:
        if isinstance(item, FusionGroup):
            return _Effects(*(member.launch for member in item.members))
        if item not in self._effects:
            self._effects[item] = _Effects(item)
        return self._effects[item]

    def _from_loops(self, launches: Sequence[Launch]) -> list[LaunchOrGroup]:
        pending, done = list[LaunchOrGroup](reversed(launches)), list[LaunchOrGroup]()
        while pending:
            item = pending.pop()
            group = self._with_loop(FusionGroup(), item) if isinstance(item, p.Loop) else None
            if group is None or not self._costs.loop_pays(group):
                done.append(item)
                continue
            if self._costs.can_share_a_group(group.members[0]):
                pending += self._grow(group, done, self._costs.pays, backwards=True)
                before = self._grow(group, pending, self._costs.pays)
                pending += [*self._grow(group, before, self._costs.pays, backwards=True), group, *reversed(before)]
            else:
                done.append(group)
        return done

    def _grouped(
        self, items: Sequence[LaunchOrGroup], group_from: Callable[[Launch, list[LaunchOrGroup]], _Found | None]
    ) -> list[LaunchOrGroup]:
        pending, done = list(reversed(items)), list[LaunchOrGroup]()
        while pending:
            item = pending.pop()
            found = None if isinstance(item, FusionGroup) else group_from(item, pending)
            if found is None:
                done.append(item)
            else:
                pending += [found[1], *reversed(found[0])]
        return done

    def _from_small_launch(self, first: Launch, pending: list[LaunchOrGroup]) -> _Found | None:
        is_fresh = isinstance(first, p.ContractionLaunch) and first not in self._tried
        axes = tiled_axes_of(first) if is_fresh and not self._effects_of(first).updates else ()
        for axis in filter(self._costs.is_light, axes):
            group, rest = FusionGroup([GroupMember(first, [axis])], follows_threads=True), list(pending)
            if not group.admit(axis):
                continue
            before = self._grow(group, rest, self._costs.is_light)
            self._tried.update(member.launch for member in group.members)
            if not self._costs.chain_pays(group):
                return None
            pending[:] = rest
            return before, group
        return None

    def _from_large_launch(self, first: Launch, pending: list[LaunchOrGroup]) -> _Found | None:
        if sum(typical(view.buffer.nbytes) for view in first.reads + first.writes) < self._costs.min_bytes:
            return None
        for axis in () if self._effects_of(first).updates else tiled_axes_of(first):
            is_large = axis.tiled_bytes >= self._costs.target.uncached_bytes
            tiles = max(
                min(axis.tiled_bytes // self._costs.target.tile_bytes, self._costs.max_tiles(axis)), _TYPICAL_TILES
            )
            pays = functools.partial(self._costs.pays_with_no_loop, tiles=int(tiles) if is_large else MIN_TILES)
            if not (is_large or (axis.tiled_bytes >= self._costs.min_bytes and first not in self._tried)):
                continue
            group = FusionGroup([GroupMember(first, [axis])])
            # The others follow its choice of dim, so that had better be the outermost.
            if (axis.dim and isinstance(first, p.FusedLoop)) or not pays(axis) or not group.admit(axis):
                continue
            rest = list(pending)
            before = self._grow(group, rest, pays)
            self._tried.update(member.launch for member in group.members)
            if not (len(group.members) > 1 if is_large else self._costs.is_long(group)):
                return None
            pending[:] = rest
            return before, group
        return None

    def _grow(
        self, group: FusionGroup, pending: list[LaunchOrGroup], pays: _Test, *, backwards: bool = False
    ) -> list[LaunchOrGroup]:
        """Moves into the group the items of `pending` that can join it. The last of `pending` is the nearest.

        Items that lie in between, and are independent of the group, must cross to its other side. They are removed too,
        and returned with the nearest first.
        """
        inside, waiting = self._effects_of(group), _Effects()
        crossing, staying, looked, settled = list[LaunchOrGroup](), list[LaunchOrGroup](), 0, (0, 0, 0)
        kept_waiting = 0
        while looked < len(pending) and looked - settled[0] < _MAX_PASSED_OVER and kept_waiting <= self._max_waiting:
            looked += 1
            item = pending[-looked]
            if isinstance(item, Launch) and item.follows_barrier:
                break
            effects = self._effects_of(item)
            is_free, is_apart = effects.commutes_with(waiting), effects.commutes_with(inside)
            if is_free and not effects.updates and self._join(group, item, pays, backwards):
                inside.add(effects)
                settled = looked, len(crossing), len(staying)
            elif is_free and is_apart:
                crossing.append(item)
            else:
                staying.append(item)
                waiting.add(effects)
                is_contraction = isinstance(item, p.ContractionLaunch) and not backwards
                kept_waiting += is_contraction and any(map(group.periods.get, effects.reads & inside.writes))
        pending[len(pending) - settled[0] :] = reversed(staying[: settled[2]])
        return crossing[: settled[1]]

    def _join(self, group: FusionGroup, item: LaunchOrGroup, pays: _Test, backwards: bool) -> bool:
        if isinstance(item, FusionGroup):
            return False
        views = item.writes if backwards else item.reads
        if isinstance(item, p.Loop):
            shares_data = any(group.periods.get(view.buffer.home) for view in views)
            longer = self._with_loop(group, item) if shares_data and not group.follows_threads else None
            if longer is None or not self._costs.can_share_a_group(longer.members[-1]):
                return False
            member = longer.members[-1]
            vars(group).update(vars(longer), members=group.members)
        else:
            axes = tiled_axes_following(item, views, group.periods)
            axis = next((axis for axis in axes if pays(axis) and group.admit(axis)), None)
            if axis is None:
                return False
            member = GroupMember(item, [axis])
        position, effects = len(group.members), self._effects_of(item)
        if backwards:  # as late as it can be, so that what it writes is soon used
            needing = (n for n, x in enumerate(group.members) if not effects.commutes_with(self._effects_of(x.launch)))
            position = next(needing, position)
        group.members.insert(position, member)
        return True

    def _with_loop(self, group: FusionGroup, loop: p.Loop) -> FusionGroup | None:
        """The group with `loop` added, so that each tile makes all of the trips. None if rows depend on each other."""
        if loop.flag is not None:
            return None
        group, axes, inside = group.copy(), list[TiledAxis](), self.only_inside(loop.body)
        for launch in loop.body:
            written = {view.buffer.storage for view in launch.writes}
            if isinstance(launch, p.FusedLoop) and not launch.shape and written <= inside:
                choices: Iterable[TiledAxis] = (
                    [TiledAxis(launch, None, loop)] if all(b.size == 1 for b in written) else ()
                )
            else:
                following = tiled_axes_following(launch, launch.reads, group.periods, loop)
                choices = itertools.chain(following, tiled_axes_of(launch, loop))
            axis = next((axis for axis in choices if not axis.reductions and group.admit(axis)), None)
            if axis is None:
                return None
            axes.append(axis)
        group.members.append(GroupMember(loop, axes))
        return group if any(axis.length for axis in axes) else None
