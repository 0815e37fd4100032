"""Finding the launches that are worth running a strip of rows at a time, and bringing them together.

A chain grows both ways from a scan whose rows never meet, or else forwards from a launch over large arrays.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.cuts import Chain, Cut, Link, cuts_following, cuts_of
from anydiff.executors.compiler.plan import Buffer, Launch
from anydiff.executors.compiler.strides import footprint
from anydiff.ir import dtypes

Stage: TypeAlias = Launch | Chain
_Test: TypeAlias = Callable[[Cut], bool]

CACHED_BYTES = 1 << 18  # what one launch may touch in a strip
FEWEST_STRIPS = 8
_LEAST_BYTES = 1 << 22  # of one launch, or else of a long chain: less stays near enough without strips
_LEAST_LINK_BYTES, _LEAST_LINKS = 1 << 17, 16  # of a long chain's first launch, and its length
_LEAST_LOOP_BYTES = 1 << 17  # over all of its trips
_LEAST_ROWS = 48  # of a product in a strip, which reads all of its other operand
_LEAST_LOOP_ROWS = 12  # the same in a loop, if that operand stays in the first cache
_FIRST_CACHE_BYTES = 1 << 15
_LEAST_RUN = 1024  # elements, of an inner dim of a large array, for it to be cut
_STRIPS_OF_A_TOTAL = 32
_TOTAL_OVERHEAD = 3  # how often a partial total passes through the cache
_MOST_PASSED_OVER = 100
_ORDER = Buffer("constant", dtypes.bool_, 0)  # stands for the order of failures and of updates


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
        return (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )


def most_strips(cut: Cut) -> float:
    """How many it can be cut into before a product's rows are too few."""
    launch = cut.launch
    if not isinstance(launch, p.Contraction):
        return math.inf
    group = next(dims for dims in (launch.batch, launch.rows, launch.columns, launch.inner) if cut.dim in dims)
    if group is launch.batch:
        return launch.extent(group)
    if cut.loop is None or cut.still_bytes > 2 * CACHED_BYTES:
        return launch.extent(group) // _LEAST_ROWS
    return launch.extent(group) // (_LEAST_LOOP_ROWS * (1 if cut.still_bytes <= _FIRST_CACHE_BYTES else 2))


def _pays(cut: Cut, strips: int) -> bool:
    """`strips` is about how many the chain will have."""
    launch = cut.launch
    if _TOTAL_OVERHEAD * strips * sum(footprint(x) * x.dtype.itemsize for x in cut.totals) > cut.moving_bytes:
        return False
    if not isinstance(launch, p.Contraction):
        return True
    # Weights that are cut could not stay packed.
    cuts_weights = cut.dim in launch.columns and launch.reads[1].buffer.kind == "input"
    return not cuts_weights and most_strips(cut) >= FEWEST_STRIPS


def _pays_by_a_loop(cut: Cut) -> bool:
    """Slivers cannot be helped: each trip's rows lie apart from the next one's."""
    return _pays(cut, FEWEST_STRIPS)


def _pays_with_no_loop(cut: Cut, strips: int) -> bool:
    def is_in_slivers(place: p.Strided) -> bool:
        travel, is_large = cut.travel(place), footprint(place) * place.dtype.itemsize > _LEAST_LINK_BYTES
        return is_large and 0 < travel < _LEAST_RUN and any(step and not step % travel for step in place.strides)

    return _pays(cut, strips) and not any(map(is_in_slivers, cut.reads + cut.writes))


class Chains:
    def __init__(self, launches: Sequence[Launch]) -> None:
        self._uses = p.count_uses(launches)
        self._effects: dict[Launch, _Effects] = {}
        self._tried: set[Launch] = set()
        self.stages = self._from_large_launches(self._from_loops(launches))

    def only_inside(self, launches: Sequence[Launch]) -> set[Buffer]:
        """The temporary buffers that no other launch uses."""
        return {b for b, count in p.count_uses(launches).items() if b.kind == "arena" and count == self._uses[b]}

    def _effects_of(self, stage: Stage) -> _Effects:
        if isinstance(stage, Chain):
            return _Effects(*(link.launch for link in stage.links))
        if stage not in self._effects:
            self._effects[stage] = _Effects(stage)
        return self._effects[stage]

    def _from_loops(self, launches: Sequence[Launch]) -> list[Stage]:
        pending, done = list[Stage](reversed(launches)), list[Stage]()
        while pending:
            stage = pending.pop()
            chain = self._with_loop(Chain(), stage) if isinstance(stage, p.Loop) else None
            if chain is None or not _loop_pays(chain):
                done.append(stage)
                continue
            if _can_share_a_chain(chain.links[0]):
                pending += self._grow(chain, done, _pays_by_a_loop, backwards=True)
                before = self._grow(chain, pending, _pays_by_a_loop)
                pending += [*self._grow(chain, before, _pays_by_a_loop, backwards=True), chain, *reversed(before)]
            else:
                done.append(chain)
        return done

    def _from_large_launches(self, stages: Sequence[Stage]) -> list[Stage]:
        pending, done = list(reversed(stages)), list[Stage]()
        while pending:
            stage = pending.pop()
            found = None if isinstance(stage, Chain) else self._chain_from(stage, pending)
            if found is None:
                done.append(stage)
            else:
                pending += [found[1], *reversed(found[0])]
        return done

    def _chain_from(self, first: Launch, pending: list[Stage]) -> tuple[list[Stage], Chain] | None:
        if sum(place.buffer.nbytes for place in first.reads + first.writes) < _LEAST_LINK_BYTES:
            return None
        for cut in () if self._effects_of(first).updates else cuts_of(first):
            is_large = cut.moving_bytes >= _LEAST_BYTES
            pays = functools.partial(_pays_with_no_loop, strips=_STRIPS_OF_A_TOTAL if is_large else FEWEST_STRIPS)
            if not (is_large or (cut.moving_bytes >= _LEAST_LINK_BYTES and first not in self._tried)):
                continue
            chain = Chain([Link(first, [cut])])
            # The others follow its choice of dim, so that had better be the outermost.
            if (cut.dim and isinstance(first, p.Sweep)) or not pays(cut) or not chain.admit(cut):
                continue
            rest = list(pending)
            before = self._grow(chain, rest, pays)
            self._tried.update(link.launch for link in chain.links)
            if not (len(chain.links) > 1 if is_large else _is_long(chain)):
                return None
            pending[:] = rest
            return before, chain
        return None

    def _grow(self, chain: Chain, pending: list[Stage], pays: _Test, *, backwards: bool = False) -> list[Stage]:
        """Take what can join the chain from `pending`, whose nearest stage is last.

        Those in between that need not keep their side of the chain are taken too, and returned, the nearest first.
        """
        inside, waiting = self._effects_of(chain), _Effects()
        crossing, staying, looked, settled = list[Stage](), list[Stage](), 0, (0, 0, 0)
        while looked < len(pending) and looked - settled[0] < _MOST_PASSED_OVER:
            looked += 1
            stage = pending[-looked]
            effects = self._effects_of(stage)
            is_free, is_apart = effects.commutes_with(waiting), effects.commutes_with(inside)
            if is_free and not effects.updates and self._join(chain, stage, pays, backwards):
                inside.add(effects)
                settled = looked, len(crossing), len(staying)
            elif is_free and is_apart:
                crossing.append(stage)
            else:
                staying.append(stage)
                waiting.add(effects)
        pending[len(pending) - settled[0] :] = reversed(staying[: settled[2]])
        return crossing[: settled[1]]

    def _join(self, chain: Chain, stage: Stage, pays: _Test, backwards: bool) -> bool:
        if isinstance(stage, Chain):
            return False
        places = stage.writes if backwards else stage.reads
        if isinstance(stage, p.Loop):
            shares_data = any(chain.spans.get(place.buffer.storage) for place in places)
            longer = self._with_loop(chain, stage) if shares_data else None
            if longer is None or not _can_share_a_chain(longer.links[-1]):
                return False
            link, chain.units, chain.spans, chain.written = longer.links[-1], longer.units, longer.spans, longer.written
        else:
            cuts = cuts_following(stage, places, chain.spans)
            cut = next((cut for cut in cuts if pays(cut) and chain.admit(cut)), None)
            if cut is None:
                return False
            link = Link(stage, [cut])
        place, effects = len(chain.links), self._effects_of(stage)
        if backwards:  # as late as it can be, so that what it writes is soon used
            needing = (n for n, x in enumerate(chain.links) if not effects.commutes_with(self._effects_of(x.launch)))
            place = next(needing, place)
        chain.links.insert(place, link)
        return True

    def _with_loop(self, chain: Chain, loop: p.Loop) -> Chain | None:
        """A longer chain, in which each strip makes all of the trips. None if its rows meet."""
        if loop.flag is not None:
            return None
        chain, cuts, inside = chain.copy(), list[Cut](), self.only_inside(loop.body)
        for launch in loop.body:
            written = {place.buffer.storage for place in launch.writes}
            if isinstance(launch, p.Sweep) and not launch.shape and written <= inside:
                choices: Iterable[Cut] = [Cut(launch, None, loop)] if all(b.size == 1 for b in written) else ()
            else:
                following = cuts_following(launch, launch.reads, chain.spans, loop)
                choices = itertools.chain(following, cuts_of(launch, loop))
            cut = next((cut for cut in choices if not cut.totals and chain.admit(cut)), None)
            if cut is None:
                return None
            cuts.append(cut)
        chain.links.append(Link(loop, cuts))
        return chain if any(cut.length for cut in cuts) else None


def _loop_pays(chain: Chain) -> bool:
    """With large weights and few rows, it is better that each thread keeps a part of the weights in its cache."""
    cuts = chain.cuts
    if any(cut.still_bytes > 2 * CACHED_BYTES and most_strips(cut) < 2 for cut in cuts):
        return False
    loop = chain.links[0].launch
    assert isinstance(loop, p.Loop)
    each_trip = (x for cut in cuts for x in cut.launch.reads + cut.launch.writes if cut.travel(x))
    return loop.trips * sum(footprint(x) * x.dtype.itemsize for x in each_trip) >= _LEAST_LOOP_BYTES


def _can_share_a_chain(loop: Link) -> bool:
    """A chain's totals fix how many strips it has, however many threads there are. Few will do only for light work."""
    weight_bytes = max(cut.still_bytes for cut in loop.cuts)
    fewest = FEWEST_STRIPS // 2 if weight_bytes <= _FIRST_CACHE_BYTES else FEWEST_STRIPS
    return weight_bytes <= 2 * CACHED_BYTES and min(map(most_strips, loop.cuts)) >= fewest


def _is_long(chain: Chain) -> bool:
    return len(chain.links) >= _LEAST_LINKS and sum(cut.moving_bytes for cut in chain.cuts) >= _LEAST_BYTES
