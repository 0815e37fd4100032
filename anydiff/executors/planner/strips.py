"""Running consecutive launches, or a whole loop, a strip of rows at a time.

What one launch writes is then still in the cache when the next reads it, and threads do not meet in between. This
fuses a product with the work before and after it, and the passes of a softmax or a layer norm with each other.

Whether there are strips, and where a total is cut, depends on the shapes alone. So the bits do too.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from anydiff.executors.planner import plan as p
from anydiff.executors.planner.cuts import Chain, Cut, cuts_of
from anydiff.executors.planner.memory import allocate
from anydiff.executors.planner.plan import Buffer, Launch, Strided, dense
from anydiff.executors.planner.strides import footprint, memory_order
from anydiff.executors.planner.sweeps import SweepBuilder
from anydiff.ir import dtypes

PRIVATE_BYTES = 1 << 20  # for each thread
_CACHED_BYTES = 1 << 18  # what one launch may touch in a strip
_LEAST_BYTES = 1 << 22  # of a chain's first launch: less stays near enough without strips
_LEAST_LOOP_BYTES = 1 << 17  # over all of its trips
_LEAST_ROWS = 48  # of a product in a strip, which reads all of its other operand
_LEAST_LOOP_ROWS = 8
_LONG_ROW = 1024  # of a sweep, for it to be cut
_FEWEST_STRIPS, _STRIPS_OF_A_TOTAL = 8, 32
_MOST_PASSED_OVER = 40
_ORDER = Buffer("constant", dtypes.bool_, 0)  # stands for the order of failures and of updates


def in_strips(launches: Sequence[Launch], threads: int) -> list[Launch]:
    return _in_strips(launches, _uses(p.all_launches(launches)), threads)


def _in_strips(launches: Sequence[Launch], uses: Counter[Buffer], threads: int) -> list[Launch]:
    pending, result = list(reversed(launches)), list[Launch]()
    while pending:
        launch = pending.pop()
        if isinstance(launch, p.Loop):
            result.append(_loop_in_strips(launch, uses, threads) or launch)
        elif found := _chain_from(launch, pending):
            before, chain = found
            result += [*_in_strips(before, uses, threads), *_chain_in_strips(chain, uses, threads)]
        else:
            result.append(launch)
    return result


def _uses(launches: Iterable[Launch]) -> Counter[Buffer]:
    return Counter(place.buffer.storage for launch in launches for place in launch.reads + launch.writes)


class _Effects:
    def __init__(self, *launches: Launch) -> None:
        inner = list(p.all_launches(launches))
        self.reads = {place.buffer.storage for launch in inner for place in launch.reads}
        self.writes = {place.buffer.storage for launch in inner for place in launch.writes}
        self.updates = any(buffer.kind == "input" for buffer in self.writes)
        self.writes |= {_ORDER} if self.updates or any(launch.can_fail for launch in launches) else set()

    def add(self, other: _Effects) -> None:
        self.reads |= other.reads
        self.writes |= other.writes

    def commutes_with(self, other: _Effects) -> bool:
        return self.writes.isdisjoint(other.reads | other.writes) and self.reads.isdisjoint(other.writes)


def _pays(cut: Cut) -> bool:
    launch = cut.launch
    partial_bytes = sum(footprint(place) * place.dtype.itemsize for place in cut.totals) * _STRIPS_OF_A_TOTAL
    if 3 * partial_bytes > cut.moving_bytes:
        return False
    if isinstance(launch, p.Contraction):
        # Weights that are cut could not stay packed.
        cuts_weights = cut.dim in launch.columns and launch.reads[1].buffer.kind == "input"
        return not cuts_weights and _rows(cut) >= _FEWEST_STRIPS * _LEAST_ROWS
    return cut.dim == 0 or cut.length >= _LONG_ROW


def _can_lead(cut: Cut) -> bool:
    """The others follow its choice of dim, so that had better be the outermost."""
    return cut.moving_bytes >= _LEAST_BYTES and (cut.dim == 0 or isinstance(cut.launch, p.Contraction)) and _pays(cut)


def _rows(cut: Cut) -> int:
    """The extent of the group of a product's dims that is cut. Each of a batch counts as enough rows."""
    launch = cut.launch
    assert isinstance(launch, p.Contraction)
    group = next(dims for dims in (launch.batch, launch.rows, launch.columns, launch.inner) if cut.dim in dims)
    return launch.extent(group) * (_LEAST_ROWS if group is launch.batch else 1)


def _chain_from(first: Launch, pending: list[Launch]) -> tuple[list[Launch], Chain] | None:
    """A chain, and the launches that can go before it. Both are taken from `pending`, whose next launch is last."""
    if sum(place.buffer.nbytes for place in first.reads + first.writes) < _LEAST_BYTES:
        return None
    cut = next(filter(_can_lead, cuts_of(first)), None)
    chain, inside, waiting = Chain(), _Effects(first), _Effects()
    if cut is None or inside.updates or not chain.add(cut):
        return None
    before, after, looked, settled = list[Launch](), list[Launch](), 0, (0, 0, 0)
    while looked < len(pending) and looked - settled[0] < _MOST_PASSED_OVER:
        looked += 1
        launch = pending[-looked]
        effects = _Effects(launch)
        is_free = effects.commutes_with(waiting)
        cuts = cuts_of(launch) if is_free and not effects.updates else ()
        if any(chain.shares_data(cut) and _pays(cut) and chain.add(cut) for cut in cuts):
            inside.add(effects)
            settled = looked, len(before), len(after)
        elif is_free and effects.commutes_with(inside):
            before.append(launch)
        else:
            after.append(launch)
            waiting.add(effects)
    if not settled[0]:
        return None
    pending[-settled[0] :] = reversed(after[: settled[2]])
    return before[: settled[1]], chain


class _Stripper:
    """Moves a chain's places into windows, private buffers and partial totals."""

    def __init__(self, chain: Chain, height: int, private: Container[Buffer]) -> None:
        self._chain, self._height, self._private = chain, height, private
        self._buffers: dict[object, Buffer] = {}
        self.count = -(-chain.units // height)
        self.windows: list[p.Window] = []
        self.loop_windows: dict[Buffer, Buffer] = {}  # each new one's original
        self.combining: list[Launch] = []

    def window(self, buffer: Buffer, step: int) -> Buffer:
        if not step and buffer.kind != "window":
            return buffer
        if (buffer, step) not in self._buffers:
            window = self._buffers[buffer, step] = Buffer("window", buffer.dtype, 0, parent=buffer)
            if buffer.kind == "window":
                assert buffer.parent is not None
                window.parent, self.loop_windows[window] = self.window(buffer.parent.home, step), buffer
            else:
                self.windows.append(p.Window(window, 0, step))
        return self._buffers[buffer, step]

    def moved(self, cut: Cut, place: Strided) -> Strided:
        buffer, step = place.buffer.home, cut.travel(place) // self._chain.units * self._height
        if place in cut.totals:
            return self._partial(cut.launch, place)
        if buffer not in self._private:
            return place._replace(buffer=self.window(buffer, step))
        span = self._chain.spans[buffer]
        size = buffer.size if span is None else -(-buffer.size // span) * step
        own = self._buffers.setdefault(buffer, Buffer("private", buffer.dtype, size))
        if span is None:
            return place._replace(buffer=own)
        strides = tuple(stride if stride % span else stride // span * step for stride in place.strides)
        return Strided(own, place.offset // span * step + place.offset % span, place.shape, strides)

    def _partial(self, launch: Launch, total: Strided) -> Strided:
        dims = [dim for dim in memory_order(total) if total.strides[dim]]
        size, target = footprint(total), total.select(dims)
        is_new = total not in self._buffers
        buffer = self._buffers.setdefault(total, Buffer("arena", total.dtype, self.count * size))
        parts = dense(buffer, (self.count, *target.shape))
        if is_new:
            combiner = launch.stores[launch.writes.index(total)].combiner if isinstance(launch, p.Sweep) else "add"
            builder = SweepBuilder(lambda view: parts, ())
            builder.store(
                target._replace(shape=parts.shape, strides=(0, *target.strides)), p.Store(builder.load(parts), combiner)
            )
            self.combining.append(builder.finish(range(len(parts.shape)), [0]))
            self.combining[-1].origins = launch.origins
        strides = dict(zip(dims, parts.strides[1:], strict=True))
        return Strided(
            self.window(buffer, size), 0, total.shape, tuple(strides.get(d, 0) for d in range(len(total.shape)))
        )

    def bodies(self) -> list[list[Launch]]:
        units, rest = self._chain.units, self._chain.units % self._height
        return [[cut.strip(n, units, self.moved) for cut in self._chain.cuts if n] for n in (self._height, rest)]


def _stripped(chain: Chain, height: int, private: Container[Buffer]) -> tuple[_Stripper, list[list[Launch]]] | None:
    """None if the private buffers do not fit."""
    stripper = _Stripper(chain, height, private)
    bodies = stripper.bodies()
    return (stripper, bodies) if allocate(bodies[0], "private")[1] <= PRIVATE_BYTES else None


def _strips(origins: Launch, stripper: _Stripper, body: list[Launch], last: list[Launch]) -> p.Strips:
    # Strips run at once, so every shared buffer is in use throughout.
    inner = list(p.all_launches(body))
    reads, writes = (
        [place for launch in inner for place in getattr(launch, side) if place.buffer.storage.kind != "private"]
        for side in ("reads", "writes")
    )
    return p.Strips(origins.origins, reads, writes, stripper.windows, body, last, stripper.count)


def _only_inside(launches: Iterable[Launch], uses: Counter[Buffer]) -> set[Buffer]:
    return {buffer for buffer, count in _uses(launches).items() if buffer.kind == "arena" and count == uses[buffer]}


def _height(chain: Chain) -> int:
    """Of a strip, in the chain's units."""
    cuts = chain.cuts
    count = max(-(-max(cut.moving_bytes for cut in cuts) // _CACHED_BYTES), _FEWEST_STRIPS)
    count = min([count, *(_rows(cut) // _LEAST_ROWS for cut in cuts if isinstance(cut.launch, p.Contraction))])
    height = -(-chain.units // (count + -count % 4))
    return height + -height % 16 * (height > 32)  # whole vectors, and whole lines of the cache


def _chain_in_strips(chain: Chain, uses: Counter[Buffer], threads: int) -> list[Launch]:
    launches = [cut.launch for cut in chain.cuts]
    if len(launches) == 1:
        return launches
    private = _only_inside(launches, uses)
    found = _stripped(chain, _height(chain), private)
    if found is None:
        middle = len(launches) // 2
        halves = Chain(chain.cuts[:middle]), Chain(chain.cuts[middle:])
        return [launch for half in halves for launch in _chain_in_strips(half, uses, threads)]
    stripper, (body, last) = found
    if stripper.count < threads and not stripper.combining:  # the launches themselves can keep more threads busy
        return [dataclasses.replace(launch, is_in_one_part=True) for launch in launches]
    return [_strips(launches[0], stripper, body, last), *stripper.combining]


def _loop_in_strips(loop: p.Loop, uses: Counter[Buffer], threads: int) -> p.Strips | None:
    """Each thread makes all of the trips for its own rows, if the rows never meet."""
    if loop.flag is not None:
        return None
    chain, inside, scalars = Chain(), _only_inside(loop.body, uses), set[Buffer]()
    for launch in loop.body:
        read, written = ({place.buffer.home for place in places} for places in (launch.reads, launch.writes))
        if isinstance(launch, p.Sweep) and not launch.shape and written <= inside and read.isdisjoint(chain.written):
            if any(buffer.size > 1 for buffer in written):
                return None
            chain.cuts.append(Cut(launch, None))
            chain.spans |= dict.fromkeys(read | written)
            scalars |= written
        elif not any(not cut.totals and chain.add(cut) for cut in cuts_of(launch)):
            return None
    if not chain.units or loop.trips * sum(cut.moving_bytes for cut in chain.cuts) < _LEAST_LOOP_BYTES:
        return None
    products = (cut for cut in chain.cuts if isinstance(cut.launch, p.Contraction))
    if any(cut.still_bytes > 2 * _CACHED_BYTES and _rows(cut) < 2 * _LEAST_ROWS for cut in products):
        return None  # it is better that each thread keeps a part of the weights in its cache
    height = math.ceil(chain.units / min(threads, chain.units // _LEAST_LOOP_ROWS))
    found = _stripped(chain, height, inside) or _stripped(chain, height, scalars)
    if found is None:
        return None
    stripper, bodies = found
    steps = {window.buffer: window for window in loop.windows}
    windows = [steps[old]._replace(buffer=new) for new, old in stripper.loop_windows.items()]
    body, last = ([dataclasses.replace(loop, windows=windows, body=each)] if each else [] for each in bodies)
    return _strips(loop, stripper, list(body), list(last))
