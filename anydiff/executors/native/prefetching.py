"""Software prefetching: while a contraction in a tile multiplies, it fetches what later launches will touch.

A contraction keeps the multipliers busy and the memory idle, and a fused loop over large arrays does the opposite. A
prefetch changes no value, and an address past an array's end does no harm.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import typical, typical_product
from anydiff.executors.compiler.strides import typical_footprint

MAX_PREFETCHES = 8
_MIN_BYTES = 1 << 13
_MAX_BYTES = 1 << 19  # for one contraction, or they would leave the cache before they are used


class Prefetch(NamedTuple):
    start: p.StridedView
    nbytes: int


def plan_prefetches(tile_loop: p.TileLoop) -> dict[p.Launch, list[Prefetch]]:
    """By the contraction that issues them. The previous tile issues those for a tile's first launches."""
    body, steps = tile_loop.body, {window.buffer: window.stride for window in tile_loop.axes[-1].windows}
    found, load = defaultdict[p.Launch, list[Prefetch]](list), Counter[int]()
    for position, view in _first_uses(body):
        nbytes = _span(view) * view.dtype.itemsize
        if view.buffer not in steps or nbytes < _MIN_BYTES:
            continue
        choices = [n for n in _contractions_before(body, position) if len(found[body[n]]) < MAX_PREFETCHES]
        runner = min(choices, key=lambda n: (load[n % len(body)] + nbytes) / _work(body[n]), default=None)
        if runner is not None and load[runner % len(body)] + nbytes <= _MAX_BYTES:
            load[runner % len(body)] += nbytes
            start = view._replace(offset=view.offset + steps[view.buffer] * (runner < 0))
            found[body[runner]].append(Prefetch(start, nbytes))
    return found


def _first_uses(body: Sequence[p.Launch]) -> Iterator[tuple[int, p.StridedView]]:
    """Of each array, with the launch's position. A loop's are left out."""
    used: set[p.Buffer] = set()
    for position, launch in enumerate(body):
        for view in launch.reads + launch.writes:
            if view.buffer.storage not in used and not launch.blocks:
                yield position, view
            used.add(view.buffer.storage)


def _span(view: p.StridedView) -> int:
    """The elements from its first to its last. 0 if they are mostly gaps, or if it goes backwards."""
    strides = list(map(typical, view.strides))
    length = 1 + sum((typical(size) - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
    return length if min(strides, default=0) >= 0 and length <= 2 * typical_footprint(view) else 0


def _work(contraction: p.Launch) -> int:
    return typical_product(contraction.reads[0].shape)


def _contractions_before(body: Sequence[p.Launch], position: int) -> list[int]:
    """The positions of the nearest consecutive contractions. Negative ones are in the previous tile."""
    found: list[int] = []
    for n in range(position - 1, position - len(body), -1):
        if isinstance(body[n], p.ContractionLaunch):
            found.append(n)
        elif found:
            break
    return found
