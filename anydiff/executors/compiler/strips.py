"""Running a chain of launches, loops included, a strip of rows at a time.

What one launch writes is then still in the cache when the next reads it, and threads neither meet in between nor
fetch each other's rows. This fuses a product with the work before and after it, the passes of a softmax or a layer
norm with each other, and a recurrent layer with its derivatives.

Whether there are strips, and where a total is cut, depends on the shapes alone. So the bits do too.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.chains import CACHED_BYTES, FEWEST_STRIPS, Chains, most_strips
from anydiff.executors.compiler.cuts import Chain, Cut, Link
from anydiff.executors.compiler.memory import allocate
from anydiff.executors.compiler.plan import Buffer, Launch, Strided, dense
from anydiff.executors.compiler.strides import footprint, memory_order
from anydiff.executors.compiler.sweeps import SweepBuilder

PRIVATE_BYTES = 1 << 22  # for each thread
_LEAST_LOOP_UNITS = 8
_TILE_ROWS = 6  # a product in a loop has so few rows that a part of a tile would be a large waste


def in_strips(launches: Sequence[Launch], threads: int) -> list[Launch]:
    chains = Chains(launches)
    stages = (_chain_in_strips(x, chains, threads) if isinstance(x, Chain) else [x] for x in chains.stages)
    return [launch for stage in stages for launch in stage]


class _Stripper:
    """Moves a chain's places into windows, private buffers and partial totals."""

    def __init__(self, chain: Chain, height: int, private: Container[Buffer]) -> None:
        self._chain, self._height, self._private = chain, height, private
        self._shared: dict[object, Buffer] = {}
        self.count = -(-chain.units // height)
        self.windows: list[p.Window] = []
        self.combining: list[p.Sweep] = []

    def body(self, units: int) -> list[Launch]:
        """The launches for a strip of this height."""
        self._units, self._own = units, dict[Buffer, Buffer]()
        return [self._link(link) for link in self._chain.links] if units else []

    def _link(self, link: Link) -> Launch:
        self._trip_windows: dict[tuple[Buffer, int], p.Window] = {}
        self._lasting: dict[Buffer, Strided] = {}  # by the storage that it stands for
        body = [cut.strip(self._units, self._chain.units, self._moved) for cut in link.cuts]
        loop = link.launch
        if not isinstance(loop, p.Loop):
            return body[0]
        reads, writes = (
            [self._lasting[place.buffer.storage] for place in places if place.buffer.storage in self._lasting]
            for places in (loop.reads, loop.writes)
        )
        return dataclasses.replace(loop, reads=reads, writes=writes, windows=[*self._trip_windows.values()], body=body)

    def _moved(self, cut: Cut, place: Strided) -> Strided:
        new = self._lasting[place.buffer] = self._in_strip(cut, place)
        if len(place.shape) == len(cut.launch.writes[0].shape):
            return new
        *strides, step = new.strides
        if (new.buffer, step) not in self._trip_windows:
            window = Buffer("window", new.dtype, 0, parent=new.buffer)
            self._trip_windows[new.buffer, step] = p.Window(window, 0, step)
        return Strided(self._trip_windows[new.buffer, step].buffer, new.offset, new.shape[:-1], tuple(strides))

    def _in_strip(self, cut: Cut, place: Strided) -> Strided:
        buffer, each = place.buffer, cut.travel(place) // self._chain.units
        if place in cut.totals:
            return self._partial(cut.launch, place)
        if buffer not in self._private:
            return place._replace(buffer=self._window(buffer, each * self._height))
        # A stride must not shrink to 1: that could choose a kernel which rounds differently.
        span, share = self._chain.spans[buffer], max(each * self._units, 2)
        if buffer not in self._own:
            size = buffer.size if span is None else -(-buffer.size // span) * share
            self._own[buffer] = Buffer("private", buffer.dtype, size)
        if span is None:
            return place._replace(buffer=self._own[buffer])
        strides = tuple(stride if stride % span else stride // span * share for stride in place.strides)
        return Strided(self._own[buffer], place.offset // span * share + place.offset % span, place.shape, strides)

    def _window(self, buffer: Buffer, step: int) -> Buffer:
        if step and (buffer, step) not in self._shared:
            self._shared[buffer, step] = Buffer("window", buffer.dtype, 0, parent=buffer)
            self.windows.append(p.Window(self._shared[buffer, step], 0, step))
        return self._shared[buffer, step] if step else buffer

    def _partial(self, launch: Launch, total: Strided) -> Strided:
        dims = [dim for dim in memory_order(total) if total.strides[dim]]
        size, target = footprint(total), total.select(dims)
        is_new = total not in self._shared
        buffer = self._shared.setdefault(total, Buffer("arena", total.dtype, self.count * size))
        parts = dense(buffer, (self.count, *target.shape))
        if is_new:
            written = [place.buffer.storage for place in launch.writes]
            combiner = launch.stores[written.index(total.buffer)].combiner if isinstance(launch, p.Sweep) else "add"
            builder = SweepBuilder(lambda view: parts, ())
            builder.store(
                target._replace(shape=parts.shape, strides=(0, *target.strides)), p.Store(builder.load(parts), combiner)
            )
            self.combining.append(builder.finish(range(len(parts.shape)), [0]))
            self.combining[-1].origins, self.combining[-1].combines_strips = launch.origins, True
        strides = dict(zip(dims, parts.strides[1:], strict=True))
        return Strided(
            self._window(buffer, size), 0, total.shape, tuple(strides.get(d, 0) for d in range(len(total.shape)))
        )


def _stripped(chain: Chain, height: int, private: Container[Buffer]) -> list[Launch] | None:
    """The strips, and what combines their totals. None if the private buffers do not fit."""
    stripper = _Stripper(chain, height, private)
    body, last = stripper.body(height), stripper.body(chain.units % height)
    private_bytes = max(allocate(launches, "private")[1] for launches in (body, last))
    if private_bytes > PRIVATE_BYTES:
        return None
    # Strips run at once, so every shared buffer is in use throughout.
    inner = list(p.all_launches(body))
    reads, writes = (
        [place for launch in inner for place in getattr(launch, side) if place.buffer.storage.kind != "private"]
        for side in ("reads", "writes")
    )
    origins = chain.links[0].launch.origins
    strips = p.Strips(origins, reads, writes, stripper.windows, body, last, stripper.count, private_bytes)
    return [strips, *stripper.combining]


def _height(chain: Chain) -> int:
    """Of a strip, in the chain's units."""
    cuts = chain.cuts
    count = max(-(-max(cut.moving_bytes for cut in cuts) // CACHED_BYTES), FEWEST_STRIPS)
    count = int(min([count, *map(most_strips, cuts)]))
    height = -(-chain.units // (count + -count % 4))
    if height > _TILE_ROWS and any(cut.loop and isinstance(cut.launch, p.Contraction) for cut in cuts):
        return round(height / _TILE_ROWS) * _TILE_ROWS
    return height + -height % 16 * (height > 32)  # whole vectors, and whole lines of the cache


def _chain_in_strips(chain: Chain, chains: Chains, threads: int) -> list[Launch]:
    launches = [link.launch for link in chain.links]
    if len(launches) == 1:
        return _loop_in_strips(chain, chains, threads) if isinstance(launches[0], p.Loop) else launches
    found = _stripped(chain, _height(chain), chains.only_inside(launches))
    if found is None:
        middle = len(launches) // 2
        halves = Chain.of(chain.links[:middle]), Chain.of(chain.links[middle:])
        return [launch for half in halves for launch in _chain_in_strips(half, chains, threads)]
    strips, *combining = found
    assert isinstance(strips, p.Strips)
    if strips.count < threads and not combining and not any(launch.blocks for launch in launches):
        # The launches themselves can keep more threads busy.
        return [dataclasses.replace(launch, is_in_one_part=True) for launch in launches]
    return found


def _loop_in_strips(chain: Chain, chains: Chains, threads: int) -> list[Launch]:
    """A loop alone has no totals, so each thread can have one strip."""
    loop = chain.links[0].launch
    height = math.ceil(chain.units / max(min(threads, chain.units // _LEAST_LOOP_UNITS), 1))
    scalars = {place.buffer for cut in chain.cuts if cut.dim is None for place in cut.writes}
    return _stripped(chain, height, chains.only_inside(loop.blocks[1])) or _stripped(chain, height, scalars) or [loop]
