"""The legality of tiling: one axis of each launch, such that a tile needs only the same tile of other launches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import divides, gcd, least, surely_less, typical
from anydiff.executors.compiler.plan import Buffer, Launch, StridedView
from anydiff.executors.compiler.strides import typical_footprint

MIN_UNITS = 8

Periods = Mapping[Buffer, int | None]


def over_all_trips(view: StridedView, loop: p.Loop | None) -> StridedView:
    """The view from outside the loop. If it moves with the loop, the trips become one more dim, the last."""
    home = view.buffer.home
    window = next((x for x in loop.windows if x.buffer is home), None) if loop and home.kind == "window" else None
    if loop is None or window is None or home.parent is None:
        return view if home is view.buffer else view._replace(buffer=home)
    return StridedView(
        home.parent.home, view.offset + window.offset, (*view.shape, loop.trips), (*view.strides, window.stride)
    )


class TiledAxis:
    """A launch, and the `dim` along which it is tiled. With no `dim`, every tile repeats the whole launch.

    `loop` is the loop whose body holds the launch. `reductions` are the writes that are reduced along `dim`: each tile
    gives a partial reduction of those.
    """

    def __init__(self, launch: Launch, dim: int | None, loop: p.Loop | None = None) -> None:
        self.launch, self.dim, self.loop = launch, dim, loop
        self.reads = [over_all_trips(view, loop) for view in launch.reads]
        self.writes = [over_all_trips(view, loop) for view in launch.writes]
        self.length = 0 if dim is None else self.writes[0].shape[dim]
        self.reductions = [view for view in self.writes if dim is not None and not view.strides[dim]]
        self._gathered = [self.reads[read] for read in launch.gathered] if isinstance(launch, p.FusedLoop) else []

    def advance(self, view: StridedView) -> int:
        """How many elements the view moves over the whole axis. 0 if every tile sees the same part of the buffer."""
        return 0 if self.dim is None else view.strides[self.dim] * self.length

    def period(self, view: StridedView) -> int | None:
        """The period with which the tiles divide the view's buffer, or None if they may touch the same elements.

        Take a row-major [T, B, C] array that is tiled along B. Its period is B * C: in each stretch of that many
        elements, tile i touches only the i-th share. Two launches whose views of a buffer have the same period
        therefore agree on which tile owns each element.
        """
        advance = self.advance(view)
        if self.dim is None or least(advance) <= 0 or view in self._gathered:
            return None
        low = high = view.offset % advance
        for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if dim != self.dim and not divides(advance, stride):
                reach = (size - 1) * stride
                low, high = (low + reach, high) if stride < 0 else (low, high + reach)
        return advance if least(low) >= 0 and surely_less(high, view.strides[self.dim]) else None

    @property
    def writes_are_disjoint(self) -> bool:
        """Whether no two tiles write the same element. Reductions do not count, since each tile gets a copy."""
        return all(self.period(view) or not self.advance(view) for view in self.writes)

    @property
    def tiled_bytes(self) -> int:
        views = (view for view in self.reads + self.writes if self.advance(view))
        return sum(
            {x.buffer: min(typical_footprint(x), typical(x.buffer.size)) * x.dtype.itemsize for x in views}.values()
        )

    @property
    def invariant_bytes(self) -> int:
        return sum(
            typical_footprint(view) * view.dtype.itemsize for view in self.launch.reads if not self.advance(view)
        )

    def tile(self, units: int, of: int, moved: Callable[[TiledAxis, StridedView], StridedView]) -> Launch:
        """The launch for a tile that is `units / of` of the axis. `moved` redirects each view to that tile."""
        launch, dim = self.launch, self.dim
        shape = tuple(n * units // of if d == dim else n for d, n in enumerate(launch.writes[0].shape))
        reads, writes = (
            [moved(self, view)._replace(shape=shape) for view in views] for views in (self.reads, self.writes)
        )
        launch = dataclasses.replace(launch, reads=reads, writes=writes, is_in_one_part=True)
        if isinstance(launch, p.FusedLoop):
            launch.shape, launch.reduces_tile = shape, bool(self.reductions)
            if dim and launch.reduced[dim - 1] == launch.reduced[dim]:
                _merge_with_outer(launch, dim)
        return launch


def _merge_with_outer(fused: p.FusedLoop, dim: int) -> None:
    """Coalesces `dim` with the dim outside it, if the tile's buffers make the two contiguous."""
    shape = fused.shape
    if all(view.strides[dim - 1] == view.strides[dim] * shape[dim] for view in fused.reads + fused.writes):
        fused.shape = (*shape[: dim - 1], shape[dim - 1] * shape[dim], *shape[dim + 1 :])
        fused.reduced = fused.reduced[: dim - 1] + fused.reduced[dim:]
        for views in (fused.reads, fused.writes):
            views[:] = [x._replace(shape=fused.shape, strides=x.strides[: dim - 1] + x.strides[dim:]) for x in views]


def _split(launch: Launch, dim: int, inner: int) -> Launch:
    """The same launch, with runs of `inner` along `dim` as a dim of their own."""
    shape = launch.writes[0].shape
    shape = (*shape[:dim], shape[dim] // inner, inner, *shape[dim + 1 :])
    reads, writes = (
        [x._replace(shape=shape, strides=(*x.strides[:dim], x.strides[dim] * inner, *x.strides[dim:])) for x in views]
        for views in (launch.reads, launch.writes)
    )
    launch = dataclasses.replace(launch, reads=reads, writes=writes)
    if isinstance(launch, p.FusedLoop):
        launch.shape, launch.reduced = shape, launch.reduced[: dim + 1] + launch.reduced[dim:]
    elif isinstance(launch, p.ContractionLaunch):
        launch.batch, launch.rows, launch.columns, launch.inner = (
            range(dims.start + (dims.start > dim), dims.stop + (dims.stop > dim))
            for dims in (launch.batch, launch.rows, launch.columns, launch.inner)
        )
    return launch


def _can_be_tiled(launch: Launch) -> bool:
    return isinstance(launch, p.ContractionLaunch) or (isinstance(launch, p.FusedLoop) and not launch.scatters)


def tiled_axes_of(launch: Launch, loop: p.Loop | None = None) -> list[TiledAxis]:
    """The axes along which the launch can be tiled. Those that need no partial reduction come first."""
    shape = launch.writes[0].shape if _can_be_tiled(launch) else ()
    axes = (TiledAxis(launch, dim, loop) for dim, size in enumerate(shape) if typical(size) >= MIN_UNITS)
    return sorted((axis for axis in axes if axis.writes_are_disjoint), key=lambda axis: bool(axis.reductions))


def tiled_axes_following(
    launch: Launch, views: Sequence[StridedView], periods: Periods, loop: p.Loop | None = None
) -> Iterator[TiledAxis]:
    """The axes that tile one of `views` as its buffer is tiled already. A dim is split in two if that is needed."""
    tried: set[tuple[int, int]] = set()
    for view in views if _can_be_tiled(launch) else ():
        period = periods.get(over_all_trips(view, loop).buffer)
        for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if not period or not 0 < typical(stride) < typical(period) or not divides(stride, period):
                continue
            if not divides(period, size * stride):
                continue
            length = period // stride
            if (dim, length) not in tried:
                tried.add((dim, length))
                axis = (
                    TiledAxis(launch, dim, loop)
                    if size == length
                    else TiledAxis(_split(launch, dim, length), dim + 1, loop)
                )
                if axis.writes_are_disjoint and any(axis.period(x) == period for x in axis.reads + axis.writes):
                    yield axis


class GroupMember(NamedTuple):
    """A launch and its one tiled axis, or a loop and one for each launch of its body."""

    launch: Launch
    axes: Sequence[TiledAxis]


@dataclasses.dataclass
class FusionGroup:
    """Launches that run together, one tile at a time.

    Every tiled axis divides into `units` equal parts, and a tile takes the same parts of each.
    """

    members: list[GroupMember] = dataclasses.field(default_factory=list)
    units: int = 0
    periods: dict[Buffer, int | None] = dataclasses.field(default_factory=dict)  # None if the uses disagree
    written: set[Buffer] = dataclasses.field(default_factory=set)
    windows: frozenset[Buffer] = frozenset()
    follows_threads: bool = False  # with a tile for each. It must then have no partial reductions

    @classmethod
    def of(cls, members: Sequence[GroupMember]) -> FusionGroup:
        """From consecutive members of another group."""
        group = cls(list(members))
        for axis in group.axes:
            group.admit(axis)
        return group

    def copy(self) -> FusionGroup:
        return FusionGroup(list(self.members), self.units, dict(self.periods), set(self.written), self.windows)

    @property
    def axes(self) -> list[TiledAxis]:
        return [axis for member in self.members for axis in member.axes]

    def admit(self, axis: TiledAxis) -> bool:
        """Records the launch's buffers. False, and nothing is changed, if a tile would need another tile's results."""
        if axis.dim is None:  # each tile has its own copy of what it writes
            if any(view.buffer in self.written or view.buffer.kind == "window" for view in axis.reads):
                return False
            self.periods |= dict.fromkeys(view.buffer for view in axis.reads + axis.writes)
            return True
        periods, views = dict[Buffer, int | None](), axis.reads + axis.writes
        for view in views:
            buffer, period = view.buffer, axis.period(view)
            periods[buffer] = period if periods.get(buffer, self.periods.get(buffer, period)) == period else None
        reductions = [view.buffer for view in axis.reductions]
        if any(buffer in self.periods or sum(view.buffer is buffer for view in views) > 1 for buffer in reductions):
            return False
        written = {view.buffer for view in axis.writes}
        # An outer loop's windows show one array at different places, so their periods cannot be compared.
        windows = self.windows | {buffer for buffer in periods if buffer.kind == "window"}
        for window in windows:
            alike = {x for x in (*windows, window.storage) if x.storage is window.storage}
            alike = {x for x in alike if x in periods or x in self.periods}
            if len(alike) > 1 and any(x in written or x in self.written for x in alike):
                return False
        shared = (
            buffer for buffer in periods if (buffer in written or buffer in self.written) and buffer not in reductions
        )
        units = gcd(self.units, axis.length)
        if typical(units) < MIN_UNITS or any(periods[buffer] is None for buffer in shared):
            return False
        self.units = units
        self.periods |= periods
        self.written |= written
        self.windows = windows
        return True
