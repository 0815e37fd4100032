"""Places for the boxes of a directed acyclic graph, in rows from top to bottom, and routes for its edges.

An edge moves sideways only in the gaps between rows, and passes rows in a straight lane that no box
touches. So it takes the same work and the same four points however many rows it passes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Point: TypeAlias = tuple[int, int]
Neighbours: TypeAlias = Sequence[Sequence[int]]

_BOX_GAP, _ROW_GAP, _LANE_WIDTH, _MARGIN = 24, 32, 6, 8
_SWEEPS = 5  # odd, so that the last goes down and hangs each box under its sources


class Drop(NamedTuple):
    """A vertical stretch of an edge."""

    x: int
    top: int
    bottom: int


class Layout(NamedTuple):
    size: Point
    corners: list[Point]  # top left
    routes: list[list[Drop]]  # each from its source's lower side to its target's upper side


def lay_out(sizes: Sequence[Point], sources: Neighbours) -> Layout:
    """`sources[box]` lists the boxes with an edge to `box`, which must all come before it."""
    targets: list[list[int]] = [[] for _ in sizes]
    for box, its_sources in enumerate(sources):
        for source in its_sources:
            targets[source].append(box)
    ranks = _ranks(sources, targets)
    rows: list[list[int]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for box, rank in enumerate(ranks):
        rows[rank].append(box)
    widths = [width for width, _ in sizes]
    centres = _centres(rows, ranks, widths, sources, targets)
    lanes = _lanes(ranks, centres, widths, targets)

    lefts = [centre - width // 2 for centre, width in zip(centres, widths, strict=True)]
    xs = [*lefts, *map(int.__add__, lefts, widths), *lanes.values()] or [0]
    shift = _MARGIN - min(xs)
    tops = list(itertools.accumulate((max(sizes[b][1] for b in row) + _ROW_GAP for row in rows), initial=_MARGIN))
    routes = []
    for box, rank in enumerate(ranks):
        arriving = []
        for source in sources[box]:
            start = ranks[source]
            route = [Drop(centres[source] + shift, tops[start] + sizes[source][1], tops[start + 1] - _ROW_GAP)]
            if rank > start + 1:
                route.append(Drop(lanes[source] + shift, tops[start + 1], tops[rank] - _ROW_GAP))
            arriving.append(route)
        arriving.sort(key=lambda route: route[-1].x)
        for place, route in enumerate(arriving, 1):
            x = lefts[box] + shift + widths[box] * place // (len(arriving) + 1)
            routes.append([*route, Drop(x, tops[rank], tops[rank])])
    corners = [(left + shift, tops[rank]) for left, rank in zip(lefts, ranks, strict=True)]
    return Layout((max(xs) + shift + _MARGIN, max(tops[-1] - _ROW_GAP, 0) + _MARGIN), corners, routes)


def _ranks(sources: Neighbours, targets: Neighbours) -> list[int]:
    """Each box's row: as high as it can be, then lowered where that makes the edges no longer in all."""
    ranks: list[int] = []
    for its_sources in sources:
        ranks.append(max((ranks[source] + 1 for source in its_sources), default=0))
    for box in reversed(range(len(ranks))):
        if targets[box] and len(targets[box]) >= len(sources[box]):
            ranks[box] = min(ranks[target] for target in targets[box]) - 1
    return ranks


def _centres(
    rows: list[list[int]], ranks: list[int], widths: list[int], sources: Neighbours, targets: Neighbours
) -> list[int]:
    """Sweep down and up, moving each box towards the barycentre of its nearest neighbours."""
    centres = [0.0] * len(ranks)

    def wish(box: int, neighbours: Sequence[int]) -> float:
        nearest = min(abs(ranks[other] - ranks[box]) for other in neighbours)
        places = [centres[other] for other in neighbours if abs(ranks[other] - ranks[box]) == nearest]
        return sum(places) / len(places)

    for sweep in range(_SWEEPS):
        order, behind = (reversed(rows), targets) if sweep % 2 else (iter(rows), sources)
        for row in order:
            wishes = {box: wish(box, behind[box]) for box in row if behind[box]}
            drift = sum(place - centres[box] for box, place in wishes.items()) / max(len(wishes), 1)
            wishes |= {box: centres[box] + drift for box in row if not behind[box]}  # these keep up with their row
            row.sort(key=wishes.__getitem__)
            for box, centre in zip(row, _spread([wishes[b] for b in row], [widths[b] for b in row]), strict=True):
                centres[box] = centre
    return [round(centre) for centre in centres]


def _spread(wishes: list[float], widths: list[int]) -> list[float]:
    """The centres nearest to `wishes` that keep their order and do not overlap, by pooling adjacent violators."""
    ends = itertools.accumulate(width + _BOX_GAP for width in widths)
    packed = [end - width / 2 for end, width in zip(ends, widths, strict=True)]
    pools: list[tuple[float, int]] = []  # the sum of the shifts that its boxes wish for, and their count
    for wish, place in zip(wishes, packed, strict=True):
        total, count = wish - place, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            total, count = total + pools[-1][0], count + pools.pop()[1]
        pools.append((total, count))
    shifts = (total / count for total, count in pools for _ in range(count))
    return [place + shift for place, shift in zip(packed, shifts, strict=True)]


def _lanes(ranks: list[int], centres: list[int], widths: list[int], targets: Neighbours) -> dict[int, int]:
    """The x of one lane for all the long edges of a box. Short lanes choose first, so nested edges do not cross."""
    taken: defaultdict[int, int] = defaultdict(int)  # for each lane, a bit for each row where it is in use
    for rank, centre, width in zip(ranks, centres, widths, strict=True):
        reach = width // 2 + _LANE_WIDTH
        for lane in range((centre - reach) // _LANE_WIDTH, (centre + reach) // _LANE_WIDTH + 2):
            taken[lane] |= 1 << rank
    lasts = {box: max(its_targets, key=ranks.__getitem__) for box, its_targets in enumerate(targets) if its_targets}
    lanes = {}
    for passed, box in sorted((ranks[last] - ranks[box] - 1, box) for box, last in lasts.items()):
        if passed:
            needed = ((1 << passed) - 1) << (ranks[box] + 1)
            middle = (centres[box] + centres[lasts[box]]) // (2 * _LANE_WIDTH)
            outwards = (lane for step in itertools.count() for lane in (middle + step, middle - step))
            lane = next(lane for lane in outwards if not taken[lane] & needed)
            taken[lane] |= needed
            lanes[box] = lane * _LANE_WIDTH
    return lanes
