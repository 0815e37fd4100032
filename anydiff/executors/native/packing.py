"""Packing a contraction's second operand ahead of it: once for a loop, for several contractions, or for many runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from typing import Any

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.extents import Extent, typical
from anydiff.executors.compiler.target import Target
from anydiff.executors.native.blocking import gains_from_packing_ahead, is_interleaved, panel_width
from anydiff.executors.native.contraction_code import FEW_ROWS, PackedContraction, Packing, UnpackedContraction
from anydiff.support.alignment import aligned_empty
from anydiff.support.machine import memory_limit

_MAX_BYTES = 1 << 22  # of an operand that is packed in each run: beyond, it would be far from the cache when used
_NEARBY = 400  # launches, within which a packed operand is kept for another contraction
_MANY_TRIPS, _MAX_RECURRENT_BYTES = 8, 1 << 27
_SHARE_OF_MEMORY = 8


class PackedWeightCache:
    """Packed weights, which the plans of one request share. They are packed again when a stored value changes."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, p.Buffer] = {}
        self._bytes = 0

    def buffer(self, key: Hashable, like: p.Buffer) -> p.Buffer | None:
        """None if they take too much memory already."""
        if key not in self._buffers and self._bytes + like.nbytes <= memory_limit() // _SHARE_OF_MEMORY:
            array = aligned_empty((like.size,), like.dtype)
            self._buffers[key] = p.Buffer("constant", like.dtype, like.size, array=array)
            self._bytes += like.nbytes
        return self._buffers.get(key)


def pack_ahead(plan: p.Plan, target: Target, steady_inputs: Container[int], weight_cache: PackedWeightCache) -> None:
    packer = _Packer(target, steady_inputs, weight_cache, plan.launches)
    plan.launches = packer.block(plan.launches)
    plan.preparation += packer.preparation.values()


def _key(contraction: p.ContractionLaunch) -> tuple[Any, ...]:
    b = contraction.reads[1]
    return (
        b.buffer,
        b.offset,
        *(b.select(dims)[2:] for dims in (contraction.batch, contraction.columns, contraction.inner)),
    )


class _Packer:
    def __init__(
        self,
        target: Target,
        steady_inputs: Container[int],
        weight_cache: PackedWeightCache,
        launches: Sequence[p.Launch],
    ) -> None:
        self._target, self._steady_inputs, self._weight_cache = target, steady_inputs, weight_cache
        self._uses = Counter(
            _key(launch) for launch in p.all_launches(launches) if isinstance(launch, p.ContractionLaunch)
        )
        self.preparation: dict[p.Buffer, p.Launch] = {}

    def block(self, launches: Sequence[p.Launch], is_tile: bool = False) -> list[p.Launch]:
        result: list[p.Launch] = []
        packed: dict[p.Buffer, dict[Hashable, tuple[p.Buffer, int]]] = {}  # by the storage that they were made from

        def visit(launch: p.Launch, changing: set[p.Buffer], repeats: bool, trips: int = 1) -> p.Launch:
            trips *= max(typical(launch.trips), 1) if isinstance(launch, p.Loop) else 1
            for block in launch.blocks:
                if isinstance(launch, p.Loop | p.TileLoop):
                    changing.update(window.buffer for window in launch.windows)
                    block[:] = [visit(inner, changing, True, trips) for inner in block]
                if not isinstance(launch, p.Loop):
                    block[:] = self.block(block, isinstance(launch, p.TileLoop))
            if type(launch) is not p.ContractionLaunch:
                return launch
            source = launch.reads[1].buffer
            # A recurrent layer's few rows go through all of its weights on each trip, which is quickest in order.
            is_recurrent = trips >= _MANY_TRIPS and launch.typical_extent(launch.rows) <= FEW_ROWS
            is_recurrent &= not (source.kind == "input" and source.index in self._steady_inputs)
            if not gains_from_packing_ahead(launch, self._target, is_recurrent):
                return launch
            panels, key = self._panels(launch), _key(launch)
            if self._is_worth_caching(launch, panels):
                if (cached := self._weight_cache.buffer((source.index, *key[1:]), panels)) is not None:
                    self.preparation.setdefault(cached, _packing(launch, cached))
                    return _using(launch, cached)
                launch = UnpackedContraction(**vars(launch))
            if _changes(source, changing) if repeats else is_tile:
                return launch
            is_large = typical(panels.nbytes) > (_MAX_RECURRENT_BYTES if is_recurrent else _MAX_BYTES)
            is_reused = not is_large and (repeats or self._uses[key] > 1 or _is_tall(launch))
            # Packed a block at a time, an interleaved operand would be fetched again for each block.
            if not (is_reused or (is_interleaved(launch) and _is_compact(panels, source))):
                return launch
            known = packed.setdefault(source.storage, {})
            if key in known and len(result) - known[key][1] < _NEARBY:
                panels = known[key][0]
            else:
                result.append(_packing(launch, panels))
            known[key] = panels, len(result)
            return _using(launch, panels)

        for launch in launches:
            written = {view.buffer.storage for inner in p.all_launches([launch]) for view in inner.writes}
            result.append(visit(launch, set(written), False))
            for storage in written:
                packed.pop(storage, None)
        return result

    def _panels(self, contraction: p.ContractionLaunch) -> p.Buffer:
        width = panel_width(contraction, self._target)
        batches, n, k = map(contraction.extent, (contraction.batch, contraction.columns, contraction.inner))
        return p.Buffer("arena", contraction.reads[1].dtype, batches * ((n + width - 1) // width) * width * k)

    def _is_worth_caching(self, contraction: p.ContractionLaunch, panels: p.Buffer) -> bool:
        source = contraction.reads[1].buffer
        if source.kind != "input" or source.index not in self._steady_inputs:
            return False
        if Extent in map(type, (panels.size, contraction.reads[1].offset)):  # each size would need its own
            return False
        is_costly = contraction.typical_extent(contraction.rows) <= FEW_ROWS or is_interleaved(contraction)
        return is_costly and _is_compact(panels, source)


def _changes(buffer: p.Buffer, changing: Container[p.Buffer]) -> bool:
    return buffer in changing or (buffer.parent is not None and _changes(buffer.parent, changing))


def _is_compact(panels: p.Buffer, source: p.Buffer) -> bool:
    """Overlapping windows are not, and nor are panels that are mostly padding."""
    return typical(panels.size) <= 2 * typical(source.size)


def _is_tall(contraction: p.ContractionLaunch) -> bool:
    """Then threads share out its rows, and each would pack all of the operand."""
    batches, m, n, k = map(
        contraction.typical_extent, (contraction.batch, contraction.rows, contraction.columns, contraction.inner)
    )
    return batches == 1 and m >= 2 * n and m >= k and n * k >= 8192


def _in_panels(contraction: p.ContractionLaunch, panels: p.Buffer) -> p.StridedView:
    shape, count = contraction.reads[1].shape, len(contraction.batch)
    strides = p.dense(panels, (*shape[:count], panels.size // contraction.extent(contraction.batch))).strides[:count]
    return p.StridedView(panels, 0, shape, strides + (0,) * (len(shape) - count))


def _packing(contraction: p.ContractionLaunch, panels: p.Buffer) -> Packing:
    return Packing(contraction.origins, [contraction.reads[1]], [_in_panels(contraction, panels)], contraction)


def _using(contraction: p.ContractionLaunch, panels: p.Buffer) -> PackedContraction:
    reads, groups = (
        [contraction.reads[0], _in_panels(contraction, panels)],
        (contraction.batch, contraction.rows, contraction.columns),
    )
    return PackedContraction(
        contraction.origins,
        reads,
        contraction.writes,
        *groups,
        contraction.inner,
        is_in_one_part=contraction.is_in_one_part,
        adds=contraction.adds,
    )
