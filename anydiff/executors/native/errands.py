"""What each product in a strip fetches into the cache for the launches after it.

A product keeps the multipliers busy and the memory idle, and a sweep over large arrays does the opposite.
Fetching changes no value, and an address past an array's end does no harm.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.strides import footprint

MOST_ERRANDS = 8
_LEAST_BYTES = 1 << 13
_MOST_BYTES = 1 << 19  # for one product, or they would leave the cache before they are used


class Errand(NamedTuple):
    start: p.Strided
    nbytes: int


def errands(strips: p.Strips) -> dict[p.Launch, list[Errand]]:
    """By the product that runs them. Those for a strip's first launches are run in the strip before."""
    body, steps = strips.body, {window.buffer: window.stride for window in strips.windows}
    found, load = defaultdict[p.Launch, list[Errand]](list), Counter[int]()
    for position, place in _first_uses(body):
        nbytes = _span(place) * place.dtype.itemsize
        if place.buffer not in steps or nbytes < _LEAST_BYTES:
            continue
        choices = [n for n in _products_before(body, position) if len(found[body[n]]) < MOST_ERRANDS]
        runner = min(choices, key=lambda n: (load[n % len(body)] + nbytes) / _work(body[n]), default=None)
        if runner is not None and load[runner % len(body)] + nbytes <= _MOST_BYTES:
            load[runner % len(body)] += nbytes
            start = place._replace(offset=place.offset + steps[place.buffer] * (runner < 0))
            found[body[runner]].append(Errand(start, nbytes))
    return found


def _first_uses(body: Sequence[p.Launch]) -> Iterator[tuple[int, p.Strided]]:
    """Of each array, with the launch's position. A loop's are left out."""
    used: set[p.Buffer] = set()
    for position, launch in enumerate(body):
        for place in launch.reads + launch.writes:
            if place.buffer.storage not in used and not launch.blocks:
                yield position, place
            used.add(place.buffer.storage)


def _span(place: p.Strided) -> int:
    """The elements from its first to its last. 0 if they are mostly gaps, or if it goes backwards."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=True))
    return length if min(place.strides, default=0) >= 0 and length <= 2 * footprint(place) else 0


def _work(product: p.Launch) -> int:
    return math.prod(product.reads[0].shape)


def _products_before(body: Sequence[p.Launch], position: int) -> list[int]:
    """The positions of the nearest that follow each other. Negative ones are in the strip before."""
    found: list[int] = []
    for n in range(position - 1, position - len(body), -1):
        if isinstance(body[n], p.Contraction):
            found.append(n)
        elif found:
            break
    return found
