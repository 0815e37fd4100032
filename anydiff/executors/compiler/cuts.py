"""Cutting launches along one dim each, so that a strip of one needs only the same strip of the others."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.plan import Buffer, Launch, Strided
from anydiff.executors.compiler.strides import footprint

LEAST_UNITS = 8

Spans = Mapping[Buffer, int | None]


def over_all_trips(place: Strided, loop: p.Loop | None) -> Strided:
    """The place in its storage. If it moves with the loop, the trips are one more dim, the last."""
    home = place.buffer.home
    if loop is None or home.kind != "window":
        return place if home is place.buffer else place._replace(buffer=home)
    window = next(window for window in loop.windows if window.buffer is home)
    return Strided(
        home.storage, place.offset + window.offset, (*place.shape, loop.trips), (*place.strides, window.stride)
    )


class Cut:
    """With no `dim`, each strip does all of the launch. `loop` is the one whose body it is in."""

    def __init__(self, launch: Launch, dim: int | None, loop: p.Loop | None = None) -> None:
        self.launch, self.dim, self.loop = launch, dim, loop
        self.reads = [over_all_trips(place, loop) for place in launch.reads]
        self.writes = [over_all_trips(place, loop) for place in launch.writes]
        self.length = 0 if dim is None else self.writes[0].shape[dim]
        self.totals = [place for place in self.writes if dim is not None and not place.strides[dim]]
        values = launch.values if isinstance(launch, p.Sweep) else ()
        self._gathered = [self.reads[value.read] for value in values if isinstance(value, p.Load) and value.offsets]

    def travel(self, place: Strided) -> int:
        """How far the place moves over all of the strips."""
        return 0 if self.dim is None else place.strides[self.dim] * self.length

    def span(self, place: Strided) -> int | None:
        """Its travel, if each strip keeps to its own share of every run of that many elements in the buffer."""
        travel = self.travel(place)
        if self.dim is None or travel <= 0 or place in self._gathered:
            return None
        low = high = place.offset % travel
        for dim, (size, stride) in enumerate(zip(place.shape, place.strides, strict=True)):
            if dim != self.dim and stride % travel:
                low, high = low + min((size - 1) * stride, 0), high + max((size - 1) * stride, 0)
        return travel if low >= 0 and high < place.strides[self.dim] else None

    @property
    def writes_apart(self) -> bool:
        """But for its totals, which are the writes that are reduced along the dim."""
        return all(self.span(place) or not self.travel(place) for place in self.writes)

    @property
    def moving_bytes(self) -> int:
        places = (place for place in self.reads + self.writes if self.travel(place))
        return sum({x.buffer: min(footprint(x), x.buffer.size) * x.dtype.itemsize for x in places}.values())

    @property
    def still_bytes(self) -> int:
        return sum(footprint(place) * place.dtype.itemsize for place in self.launch.reads if not self.travel(place))

    def strip(self, units: int, of: int, moved: Callable[[Cut, Strided], Strided]) -> Launch:
        """The launch for `units` out `of` all. `moved` says where each place goes."""
        launch, dim = self.launch, self.dim
        shape = tuple(n * units // of if d == dim else n for d, n in enumerate(launch.writes[0].shape))
        reads, writes = (
            [moved(self, place)._replace(shape=shape) for place in places] for places in (self.reads, self.writes)
        )
        launch = dataclasses.replace(launch, reads=reads, writes=writes, is_in_one_part=True)
        if isinstance(launch, p.Sweep):
            launch.shape = shape
            if dim and launch.reduced[dim - 1] == launch.reduced[dim]:
                _merge_with_outer(launch, dim)
        return launch


def _merge_with_outer(sweep: p.Sweep, dim: int) -> None:
    """If the strip's buffers have no gaps between the runs of `dim`."""
    shape = sweep.shape
    if all(place.strides[dim - 1] == place.strides[dim] * shape[dim] for place in sweep.reads + sweep.writes):
        sweep.shape = (*shape[: dim - 1], shape[dim - 1] * shape[dim], *shape[dim + 1 :])
        sweep.reduced = sweep.reduced[: dim - 1] + sweep.reduced[dim:]
        for places in (sweep.reads, sweep.writes):
            places[:] = [x._replace(shape=sweep.shape, strides=x.strides[: dim - 1] + x.strides[dim:]) for x in places]


def _split(launch: Launch, dim: int, inner: int) -> Launch:
    """The same launch, with runs of `inner` along `dim` as a dim of their own."""
    shape = launch.writes[0].shape
    shape = (*shape[:dim], shape[dim] // inner, inner, *shape[dim + 1 :])
    reads, writes = (
        [x._replace(shape=shape, strides=(*x.strides[:dim], x.strides[dim] * inner, *x.strides[dim:])) for x in places]
        for places in (launch.reads, launch.writes)
    )
    launch = dataclasses.replace(launch, reads=reads, writes=writes)
    if isinstance(launch, p.Sweep):
        launch.shape, launch.reduced = shape, launch.reduced[: dim + 1] + launch.reduced[dim:]
    elif isinstance(launch, p.Contraction):
        launch.batch, launch.rows, launch.columns, launch.inner = (
            range(dims.start + (dims.start > dim), dims.stop + (dims.stop > dim))
            for dims in (launch.batch, launch.rows, launch.columns, launch.inner)
        )
    return launch


def _can_be_cut(launch: Launch) -> bool:
    return isinstance(launch, p.Contraction) or (isinstance(launch, p.Sweep) and not launch.scatters)


def cuts_of(launch: Launch, loop: p.Loop | None = None) -> list[Cut]:
    """Those with no totals come first."""
    shape = launch.writes[0].shape if _can_be_cut(launch) else ()
    cuts = (Cut(launch, dim, loop) for dim, size in enumerate(shape) if size >= LEAST_UNITS)
    return sorted((cut for cut in cuts if cut.writes_apart), key=lambda cut: bool(cut.totals))


def cuts_following(
    launch: Launch, places: Sequence[Strided], spans: Spans, loop: p.Loop | None = None
) -> Iterator[Cut]:
    """Those that give one of the launch's `places` the span that its buffer has already."""
    tried: set[tuple[int, int]] = set()
    for place in places if _can_be_cut(launch) else ():
        span = spans.get(place.buffer.storage)
        for dim, (size, stride) in enumerate(zip(place.shape, place.strides, strict=True)):
            if not span or not 0 < stride < span or span % stride or size * stride % span:
                continue
            length = span // stride
            if (dim, length) not in tried:
                tried.add((dim, length))
                cut = Cut(launch, dim, loop) if size == length else Cut(_split(launch, dim, length), dim + 1, loop)
                if cut.writes_apart and any(cut.span(x) == span for x in cut.reads + cut.writes):
                    yield cut


class Link(NamedTuple):
    """A launch and its one cut, or a loop and those of its body."""

    launch: Launch
    cuts: Sequence[Cut]


@dataclasses.dataclass
class Chain:
    """Cut launches, in order. All of their lengths are multiples of `units`."""

    links: list[Link] = dataclasses.field(default_factory=list)
    units: int = 0
    spans: dict[Buffer, int | None] = dataclasses.field(default_factory=dict)  # None unless all uses have the same
    written: set[Buffer] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, links: Sequence[Link]) -> Chain:
        """From consecutive links of another."""
        chain = cls(list(links))
        for cut in chain.cuts:
            chain.admit(cut)
        return chain

    def copy(self) -> Chain:
        return Chain(list(self.links), self.units, dict(self.spans), set(self.written))

    @property
    def cuts(self) -> list[Cut]:
        return [cut for link in self.links for cut in link.cuts]

    def admit(self, cut: Cut) -> bool:
        """Note the cut's buffers. False, and nothing is changed, if a strip would need another's results."""
        if cut.dim is None:  # what it writes is each strip's own
            if any(place.buffer in self.written for place in cut.reads):
                return False
            self.spans |= dict.fromkeys(place.buffer for place in cut.reads + cut.writes)
            return True
        spans, places = dict[Buffer, int | None](), cut.reads + cut.writes
        for place in places:
            buffer, span = place.buffer, cut.span(place)
            spans[buffer] = span if spans.get(buffer, self.spans.get(buffer, span)) == span else None
        totals = [place.buffer for place in cut.totals]
        if any(buffer in self.spans or sum(place.buffer is buffer for place in places) > 1 for buffer in totals):
            return False
        written = {place.buffer for place in cut.writes}
        shared = (buffer for buffer in spans if (buffer in written or buffer in self.written) and buffer not in totals)
        units = math.gcd(self.units, cut.length)
        if units < LEAST_UNITS or any(spans[buffer] is None for buffer in shared):
            return False
        self.units = units
        self.spans |= spans
        self.written |= written
        return True
