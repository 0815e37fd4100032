"""Cutting launches along one dim each, so that a strip of one needs only the same strip of those before it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from anydiff.executors.planner import plan as p
from anydiff.executors.planner.plan import Buffer, Launch, Strided
from anydiff.executors.planner.strides import footprint

LEAST_UNITS = 8
LEAST_RUN = 1024  # of an inner dim, for it to be cut


class Cut(NamedTuple):
    """With no `dim`, each strip does all of the launch."""

    launch: Launch
    dim: int | None

    @property
    def length(self) -> int:
        return 0 if self.dim is None else self.launch.writes[0].shape[self.dim]

    def travel(self, place: Strided) -> int:
        """How far the place moves over all of the strips."""
        return 0 if self.dim is None else place.strides[self.dim] * self.length

    def span(self, place: Strided) -> int | None:
        """Its travel, if each strip keeps to its own share of every run of that many elements in the buffer."""
        travel = self.travel(place)
        if self.dim is None or travel <= 0 or place in _gathered(self.launch):
            return None
        others = [
            (n, step) for dim, (n, step) in enumerate(zip(place.shape, place.strides, strict=True)) if dim != self.dim
        ]
        reach = [(size - 1) * stride for size, stride in others if stride % travel]
        low, high = (place.offset % travel + sum(end(step, 0) for step in reach) for end in (min, max))
        is_sliver = travel < LEAST_RUN and any(stride and not stride % travel for _, stride in others)
        return travel if low >= 0 and high < place.strides[self.dim] and not is_sliver else None

    @property
    def totals(self) -> list[Strided]:
        """The writes that are reduced along the dim."""
        return [place for place in self.launch.writes if self.dim is not None and not place.strides[self.dim]]

    @property
    def moving_bytes(self) -> int:
        places = (place for place in self.launch.reads + self.launch.writes if self.travel(place))
        return sum(
            {
                x.buffer.home: min(footprint(x), x.buffer.size or footprint(x)) * x.dtype.itemsize for x in places
            }.values()
        )

    @property
    def still_bytes(self) -> int:
        return sum(footprint(place) * place.dtype.itemsize for place in self.launch.reads if not self.travel(place))

    def strip(self, units: int, of: int, moved: Callable[[Cut, Strided], Strided]) -> Launch:
        """The launch for `units` out `of` all. `moved` says where each place goes."""
        shape = tuple(n * units // of if dim == self.dim else n for dim, n in enumerate(self.launch.writes[0].shape))
        reads, writes = (
            [moved(self, place)._replace(shape=shape) for place in places]
            for places in (self.launch.reads, self.launch.writes)
        )
        launch = dataclasses.replace(self.launch, reads=reads, writes=writes, is_in_one_part=True)
        if isinstance(launch, p.Sweep):
            launch.shape = shape
        return launch


def _gathered(launch: Launch) -> list[Strided]:
    values = launch.values if isinstance(launch, p.Sweep) else ()
    return [launch.reads[value.read] for value in values if isinstance(value, p.Load) and value.offsets]


def cuts_of(launch: Launch) -> Iterator[Cut]:
    """Those in which strips write apart, but for totals. Those with no totals come first."""
    if isinstance(launch, p.Contraction) or (isinstance(launch, p.Sweep) and not launch.scatters):
        cuts = (Cut(launch, dim) for dim, size in enumerate(launch.writes[0].shape) if size >= LEAST_UNITS)
        apart = (cut for cut in cuts if all(cut.span(place) or not cut.travel(place) for place in launch.writes))
        yield from sorted(apart, key=lambda cut: bool(cut.totals))


class Chain:
    """Cut launches, in order. All of their lengths are multiples of `units`."""

    def __init__(self, cuts: Iterable[Cut] = ()) -> None:
        self.cuts: list[Cut] = []
        self.units = 0
        self.spans: dict[Buffer, int | None] = {}  # None unless all uses of the buffer have the same
        self.written: set[Buffer] = set()
        for cut in cuts:
            self.add(cut)

    def shares_data(self, cut: Cut) -> bool:
        return any((span := cut.span(x)) and self.spans.get(x.buffer.home) == span for x in cut.launch.reads)

    def add(self, cut: Cut) -> bool:
        """False, and nothing is changed, if a strip would need another's results."""
        launch, spans = cut.launch, dict[Buffer, int | None]()
        for place in launch.reads + launch.writes:
            buffer, span = place.buffer.home, cut.span(place)
            spans[buffer] = span if spans.get(buffer, self.spans.get(buffer, span)) == span else None
        totals = [place.buffer.home for place in cut.totals]
        uses = [place.buffer.home for place in launch.reads + launch.writes]
        if any(buffer in self.spans or uses.count(buffer) > 1 for buffer in totals):
            return False
        written = {place.buffer.home for place in launch.writes}
        shared = (buffer for buffer in spans if (buffer in written or buffer in self.written) and buffer not in totals)
        units = math.gcd(self.units, cut.length)
        if units < LEAST_UNITS or any(spans[buffer] is None for buffer in shared):
            return False
        self.cuts.append(cut)
        self.units = units
        self.spans |= spans
        self.written |= written
        return True
