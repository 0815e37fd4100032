"""Tiling on logical axes, several at once, before any buffer exists. `regions` finds what to tile.

Tiles along axes that no sink reduces are independent. If those leave a tile too large, one more axis, the *rows*, is
gone through a block at a time, and what is reduced along it is accumulated. So attention takes memory in proportion to
its length, at every order of derivative, however it was written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra, identity_of
from anydiff.executors.compiler.causal import hidden_part
from anydiff.executors.compiler.extents import Number, divides, least, minimum, typical, typical_product
from anydiff.executors.compiler.regions import (
    Axes,
    Component,
    Regions,
    axes_of_base,
    components,
    expanded_tensors,
    kept_dims,
    operand_shape,
    totals_of,
)
from anydiff.executors.compiler.residuals import SavedResiduals
from anydiff.executors.compiler.scans import Scan
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tensors import Block, Scope, Tensor, View, shaped
from anydiff.ir import dtypes
from anydiff.ir.forms import Combiner, IndexMap

_MIN_ROWS = 96  # of a block, since each block reads all of a contraction's other operand
_WHOLE_VECTORS = 16  # elements, on any CPU
_MIN_TASKS = 8
_MAX_BANDS = 8
_LARGE_BYTES = 1 << 22  # of one array in a block. From here, memory matters more than the last tenth of the speed
_MIN_SIZE_BESIDE_STORED = 4  # elements for each of `uncached_bytes`, if an array as large is read from memory anyway
# The longest sum that a later region may do again for each element. Storing the element would cost about as much.
_MAX_REPEATED_DEPTH = 256


class _Span(NamedTuple):
    """Along one axis, `count` tiles from `start`. Each is `trips` blocks of `height`."""

    count: Number
    height: Number
    trips: Number = 1
    start: Number = 0


_Spans = Mapping[int, _Span]  # by axis


def tile_logical_axes(block: Block, algebra: Algebra, target: Target, skips_hidden: bool) -> bool:
    """Returns whether it changed anything."""
    tensors, is_changed = t.reachable(block)[0], False
    for tensor in tensors:
        for inner in t.blocks_of(tensor):
            if tile_logical_axes(inner, algebra, target, skips_hidden):  # it may read new tensors of outer scopes
                tensor.operands += tuple(outer.whole for outer in t.reachable(inner)[1])
                is_changed = True
    if is_changed:
        t.redirect(block, {})
        tensors = t.reachable(block)[0]
    expanded = expanded_tensors(tensors)
    for component in list(components(tensors, expanded, target.uncached_bytes)):
        is_one_loop = len(component.sinks) < 2 and not any(isinstance(x, t.Contraction) for x in component.axes)
        size = math.prod(component.shape)
        stored = (view.base for x in component.axes for view in x.operands if view.base not in expanded)
        is_stored_anyway = any(x.size == size and not isinstance(x, t.Iota) for x in stored)
        if is_one_loop or (is_stored_anyway and typical(size) < _MIN_SIZE_BESIDE_STORED * target.uncached_bytes):
            continue
        regions, spans = _chosen_tiles(tensors, component, target, skips_hidden)
        made = (x for x in component.axes if isinstance(x, t.Contraction) and x not in component.sinks)
        depth = max((typical(x.operands[0].size) // typical(x.size) for x in made), default=0)
        if not spans[0] or (len(regions.sinks) > 1 and depth > _MAX_REPEATED_DEPTH):
            continue
        algebra.scope, is_changed = block.scope, True
        for number in sorted(regions.sinks):
            results = _RegionTiler(algebra, regions, number, expanded, t.reachable(block)[0]).results(spans)
            t.redirect(block, {sink: algebra.as_tensor(view) for sink, view in results.items()})
        tensors = t.reachable(block)[0]
    return is_changed


def _chosen_tiles(
    tensors: Sequence[Tensor], component: Component, target: Target, skips_hidden: bool
) -> tuple[Regions, list[_Spans]]:
    """Also the spans of the whole tiles and, if rows are left over, of those."""
    shape, reduced = component.shape, set[int]().union(*map(component.reduced_axes, component.sinks))
    free = [axis for axis in range(len(shape)) if axis not in reduced]
    itemsize = max(sink.dtype.itemsize for sink in component.sinks)
    elements = target.tile_bytes // itemsize
    long = [axis for axis in sorted(reduced) if least(shape[axis]) >= 2 * _MIN_ROWS]

    def wanted_height(rows: int, tiled: Collection[int]) -> int:
        others = typical_product(size for axis, size in enumerate(shape) if axis not in tiled)
        fewest = _MIN_ROWS // 3 if _MIN_ROWS * others * itemsize > _LARGE_BYTES else _MIN_ROWS
        return max(elements // others, 1 if component.is_batch(rows) else fewest)

    if long and typical_product(shape[axis] for axis in reduced) > elements:
        choices = ((Regions(tensors, component, [*free, axis]), axis) for axis in long)
        regions, rows = min(choices, key=lambda choice: len(choice[0].sinks))
        # Each part has totals of its own. Their number is a power of two, so that most pools get equal shares.
        totals = sum(typical(sink.size) for sink in component.sinks if rows in component.reduced_axes(sink))
        tasks = _MIN_TASKS // (1 + (totals * itemsize > 16 * _LARGE_BYTES))
        parts = 1 << ((tasks - 1) // typical_product(shape[axis] for axis in free)).bit_length()
    else:
        while free and least(shape[free[-1]]) < 2 * wanted_height(free[-1], free):
            free.pop()
        regions, parts = Regions(tensors, component, free), None
        if not free:
            return regions, [{}]
        rows = free[-1]
    height, whole = wanted_height(rows, regions.tiled), {axis: _Span(shape[axis], 1) for axis in free}
    shortest = least(shape[rows])
    bands = min(shortest // (2 * _MIN_ROWS), _MAX_BANDS)
    hidden = hidden_part(component, rows) if skips_hidden and bands > 1 else None
    if hidden is None or hidden.columns in regions.tiled:
        return regions, [whole | {rows: span} for span in _row_spans(shape[rows], shortest, height, parts)]
    # Each band of rows stops at the last column that it can see.
    regions.cut, spans = hidden.columns, list[_Spans]()
    step = _MIN_ROWS * max(n for n in (1, 2, 4, 8) if n <= (parts or 1) and bands * n * _MIN_ROWS <= shortest)
    starts = [shape[rows] * band // (bands * step) * step for band in range(bands)]
    for start, end in itertools.pairwise([*starts, shape[rows]]):
        seen = _Span(1, minimum(end + hidden.lead, shape[hidden.columns]))
        for span in _row_spans(
            end - start, max(shortest // (bands * step) * step, least(end - start)), min(height, _MIN_ROWS), parts
        ):
            spans.append(whole | {rows: span._replace(start=start + span.start), hidden.columns: seen})
    return regions, spans


def _row_spans(length: Number, shortest: int, wanted: int, parts: int | None) -> list[_Span]:
    """Blocks near the height `wanted`, in up to `parts` tiles. With None, each is a tile."""
    wanted = min(wanted, max(shortest // 2, 1))
    nearby = range(wanted * 2 // 3 + 1, wanted * 3 // 2 + 1)
    fitting = [n for n in nearby if divides(n, length) and (n % _WHOLE_VECTORS == 0 or shortest // n < _MIN_TASKS // 2)]
    rounded = wanted - wanted % _WHOLE_VECTORS or wanted
    height = min(fitting, key=lambda n: (bool(n % _WHOLE_VECTORS), abs(n - wanted)), default=rounded)
    if parts is not None:
        blocks = max(shortest // height, 1)
        parts = next(
            n
            for n in range(min(parts, max(blocks - (not divides(height, length)), 1)), 0, -1)
            if blocks % n <= blocks // 8
        )
    step = height * (parts or 1)
    left = 0 if divides(step, length) else (length - 1) % step + 1  # so that a symbolic remainder is never empty
    count = length // step if left == 0 else (length - 1) // step
    whole = _Span(count, height) if parts is None else _Span(parts, height, count)
    return [whole, _Span(1, left, 1, count * step)] if left else [whole]


class _RegionTiler:
    def __init__(
        self, algebra: Algebra, regions: Regions, number: int, expanded: Collection[Tensor], tensors: Sequence[Tensor]
    ) -> None:
        self._algebra, self._regions, self._sinks = algebra, regions, regions.sinks[number]
        # What a tile computes, with the axes of its operands, in order; and what it reads from outside.
        self._inside: dict[tuple[Tensor, Axes], Axes] = {}
        self._reads: dict[tuple[View, Axes], View] = {}
        pending, factors = [(sink, regions.axes_of(sink)) for sink in self._sinks], []
        for tensor, axes in pending:
            key = tensor, tuple(axes[dim] for dim in kept_dims(tensor))
            if key in self._inside:
                continue
            self._inside[key] = axes
            for view in tensor.operands:
                base, own = view.base, axes_of_base(view, axes)
                is_member = base in regions.component.axes and base not in regions.component.sinks
                is_cheap = base in expanded and isinstance(base, t.Map) and base.scope is tensor.scope
                if own is not None and (is_member or is_cheap or regions.waits_for.get(base, -1) >= number):
                    pending.append((base, regions.axes_of(base) if base in regions.component.axes else own))
                else:
                    self._reads[view, axes] = view
                    factors += [(view, axes, tensor)] if isinstance(tensor, t.Contraction) else []
        self._compact(factors)
        # Sinks that are only added together are added in the tile, and the first of them stands for all.
        self._terms: dict[Tensor, list[Tensor]] = {}
        firsts, inside = dict[Hashable, Tensor](), {tensor for tensor, _ in self._inside}
        for sink, total in totals_of(self._sinks, tensors, inside).items():
            alike = total if _combiner(sink) == "add" else sink, self._result_axes(sink), self._is_accumulated(sink)
            self._terms.setdefault(firsts.setdefault(alike, sink), []).append(sink)
        self._sinks = list(self._terms)

    def _compact(self, factors: Sequence[tuple[View, Axes, Tensor]]) -> None:
        """Every block goes through all of the keys and values, which a copy spares from lying among other heads'.

        Queries that lie in the same array are copied too, so that it need not be kept.
        """
        tiled, members = self._regions.tiled, self._regions.component.axes

        def is_repeated(view: View, reader: Tensor) -> bool:
            axes = members.get(reader, ())
            return tiled[-1] in axes and any(view.axis_strides) and not view.axis_strides[axes.index(tiled[-1])]

        copied = {view.base for view, _, reader in factors if is_repeated(view, reader)}
        for view, own, reader in factors:
            if view.base in copied and reader in members:
                axes, self._algebra.origin = members[reader], reader.origin
                order = sorted(range(len(axes)), key=lambda d: (axes[d] is None, axes[d] not in tiled[:-1]))
                self._reads[view, own] = self._algebra.dense(view, order)

    def results(self, all_spans: Sequence[_Spans]) -> dict[Tensor, View]:
        algebra, totals, pieces = self._algebra, dict[Tensor, View](), {sink: list[View]() for sink in self._sinks}
        for spans in all_spans:  # each waits for the totals so far, or all of their terms would be held at once
            for sink, piece in zip(self._sinks, self._tiled(spans, list(totals.values())), strict=True):
                algebra.origin = sink.origin
                pieces[sink].append(piece)
                if self._is_accumulated(sink):
                    terms = [_padded(algebra, totals[sink], piece.shape), piece] if sink in totals else [piece]
                    totals[sink] = algebra.combine(_combiner(sink), terms)
        results = {x: algebra.filled(x.shape, 0, x.dtype) for terms in self._terms.values() for x in terms[1:]}
        for sink in self._sinks:
            algebra.origin, axes = sink.origin, self._result_axes(sink)
            if sink in totals:
                results[sink] = _padded(algebra, totals[sink], sink.shape)
                continue
            starts = [tuple(0 if axis is None else spans[axis].start for axis in axes) for spans in all_spans]
            maps = [IndexMap(sink.whole.axis_strides, start) for start in starts]
            results[sink] = algebra.concat(sink.shape, sink.dtype, list(zip(pieces[sink], maps, strict=True)))
        return results

    def _result_axes(self, sink: Tensor) -> Axes:
        axes = self._regions.axes_of(sink)
        return tuple(axes[dim] for dim in kept_dims(sink))

    def _is_accumulated(self, sink: Tensor) -> bool:
        return not self._regions.component.reduced_axes(sink).isdisjoint(self._regions.tiled)

    def _tiled(self, spans: _Spans, after: Sequence[View]) -> list[View]:
        """Each sink's part that these spans cover."""
        algebra, counts = self._algebra, tuple(span.count for span in spans.values())
        trips = math.prod(span.trips for span in spans.values())
        sliced = [_sliced(view, axes, spans) for (_, axes), view in self._reads.items()]
        outer, algebra.scope = algebra.scope, Scope(algebra.scope.depth + 1)
        items, reads = dict[View, t.Input](), []
        for view in sliced:
            dims = [dim for dim in range(len(counts), len(view.shape)) if view.axis_strides[dim]]
            core = view.select([*range(len(counts)), *dims])
            if not any(view.axis_strides[: len(counts)]):
                reads.append(view.select(range(len(counts), len(view.shape))))
                continue
            if core not in items:
                items[core] = algebra.input(core.shape[len(counts) :], view.dtype)
            reads.append(items[core].whole.spread([dim - len(counts) for dim in dims], view.shape[len(counts) :]))
        outputs = self._blocks(reads, spans, trips)
        body = Block(algebra.scope, list(map(algebra.output, outputs)), [])
        algebra.scope, algebra.origin = outer, self._sinks[0].origin
        captured = (tensor.whole for tensor in t.reachable(body)[1])
        loop = t.Tiles((), dtypes.bool_, (*items, *captured, *after), counts, list(items.values()), body)
        algebra.fresh(loop, pinned=True)
        pieces = []
        for sink, output in zip(self._sinks, outputs, strict=True):
            algebra.origin = sink.origin
            pieces.append(self._gathered(loop, sink, output, spans))
        return pieces

    def _blocks(self, reads: Sequence[View], spans: _Spans, trips: Number) -> list[View]:
        """What one tile gives. The first dim of each read is the trips, as is that of each sink not accumulated."""
        algebra, outer = self._algebra, self._algebra.scope
        items = [view.select(range(1, len(view.shape))) for view in reads]
        accumulated = [sink for sink in self._sinks if self._is_accumulated(sink)]
        if trips == 1:
            found = self._computed(items, spans)
            return [x if sink in accumulated else x.broadcast((1, *x.shape)) for sink, x in found.items()]
        moving = {
            n: [d for d, step in enumerate(view.axis_strides) if step]
            for n, view in enumerate(reads)
            if view.axis_strides[0]
        }
        sequences = list(dict.fromkeys(reads[n].select(dims) for n, dims in moving.items()))
        first = [
            algebra.filled(
                _tile_shape(sink.shape, self._result_axes(sink), spans),
                identity_of(_combiner(sink), sink.dtype),
                sink.dtype,
            )
            for sink in accumulated
        ]
        algebra.scope = Scope(outer.depth + 1)
        scan, residuals = Scan(algebra, first, sequences, trips), SavedResiduals(algebra)
        for n, dims in moving.items():
            item = scan.arguments[len(first) + sequences.index(reads[n].select(dims))]
            items[n] = item.spread([dim - 1 for dim in dims[1:]], items[n].shape)
        found = self._computed(items, spans)
        totals = [
            algebra.combine(_combiner(x), [total, found.pop(x)])
            for x, total in zip(accumulated, scan.arguments, strict=False)
        ]
        scan.close([*totals, *found.values()], [], residuals, ("hoisting", "residuals"))
        algebra.scope = outer
        results = dict(zip([*accumulated, *found], scan.finish(False, residuals)[1], strict=True))
        return [results[sink] for sink in self._sinks]

    def _computed(self, reads: Sequence[View], spans: _Spans) -> dict[Tensor, View]:
        """The sinks of one block."""
        algebra, given = self._algebra, dict(zip(self._reads, reads, strict=True))
        made, innermost = dict[tuple[Tensor, Axes | None], View](), self._innermost_axis(spans)
        for key, axes in sorted(self._inside.items(), key=lambda item: item[0][0].serial):
            tensor, shape = key[0], _tile_shape(operand_shape(key[0]), axes, spans)
            operands = [
                given.get((view, axes)) or made[view.base, axes_of_base(view, axes)].reindex(shape, view.axis_strides)
                for view in tensor.operands
            ]
            order, algebra.origin = list(range(len(shape))), tensor.origin
            if innermost in key[1] and not isinstance(tensor, t.Reduce) and tensor not in self._regions.component.sinks:
                order.insert(len(tensor.shape) - 1, order.pop(axes.index(innermost)))
            result = algebra.like(tensor, [view.select(order) for view in operands])
            made[key] = result.select([order.index(dim) for dim in range(len(result.shape))])
        return {
            sink: algebra.combine("add", [made[term, self._result_axes(term)] for term in terms])
            for sink, terms in self._terms.items()
        }

    def _innermost_axis(self, spans: _Spans) -> int:
        """The rows, if a wide block is better stored transposed. Otherwise -1.

        Its contractions then go through memory in order, and only their small operands are packed.
        """
        component, rows = self._regions.component, self._regions.tiled[-1]
        block = [spans[axis].height if axis in spans else size for axis, size in enumerate(component.shape)]
        is_wide = divides(_WHOLE_VECTORS, block[rows]) and typical_product(block) >= 2 * typical(block[rows]) ** 2
        has_product = any(isinstance(x, t.Contraction) and x not in component.sinks for x in component.axes)
        stored = (
            [axis for axis, step in zip(axes, view.axis_strides, strict=True) if step]
            for (tensor, _), axes in self._inside.items()
            for view in tensor.operands
            if isinstance(tensor, t.Map) and (view, axes) in self._reads and not isinstance(view.base, t.Iota)
        )
        reads_across = any(rows in axes[:-1] for axes in stored)  # a mask or a bias in memory
        return rows if is_wide and has_product and not component.is_batch(rows) and not reads_across else -1

    def _gathered(self, loop: t.Tiles, sink: Tensor, output: View, spans: _Spans) -> View:
        """A sink's part, from what all of the tiles give."""
        algebra, axes, numbers = self._algebra, self._result_axes(sink), list(spans)
        # Each tile writes among the others, so that the result has the sink's own shape.
        is_accumulated = self._is_accumulated(sink)
        apart = [n for n, axis in enumerate(numbers) if axis not in axes]
        shape = [loop.counts[n] for n in apart] + [
            size if axis is None else spans[axis].count * spans[axis].trips * spans[axis].height
            for size, axis in zip(sink.shape, axes, strict=True)
        ]
        result = shaped(algebra.fresh(t.Result(t.squeeze(shape), sink.dtype, (loop.whole,))), shape)
        own = result.select(range(len(apart), len(shape)))
        whole = _sliced(own, axes, {axis: span._replace(start=0) for axis, span in spans.items()})
        strides = [result.axis_strides[apart.index(n)] if n in apart else x for n, x in enumerate(whole.axis_strides)]
        dims = [
            dim for dim in range(len(whole.shape)) if dim < len(numbers) or not (is_accumulated and dim == len(numbers))
        ]
        place = whole._replace(axis_strides=tuple(strides)).select(
            [d for d in dims if d < len(numbers) or whole.shape[d] != 1]
        )
        assert place.shape[len(numbers) :] == t.squeeze(output.shape)
        loop.results.append(result.base)  # type: ignore[arg-type]
        loop.places.append(place)
        return algebra.reduce(_combiner(sink), result, range(len(apart))) if apart else result


def _combiner(sink: Tensor) -> Combiner:
    return sink.combiner if isinstance(sink, t.Reduce) else "add"


def _padded(algebra: Algebra, view: View, shape: Sequence[int]) -> View:
    """A band's part of a sink stops at the last column that it sees."""
    return algebra.pad(view, [(0, size - own) for size, own in zip(shape, view.shape, strict=True)])


def _tile_shape(shape: Sequence[int], axes: Axes, spans: _Spans) -> tuple[int, ...]:
    return tuple(size if axis is None else spans[axis].height for size, axis in zip(shape, axes, strict=True))


def _sliced(view: View, axes: Axes, spans: _Spans) -> View:
    """As (*the counts of tiles, trips, *a block's shape)."""
    dims = {axis: dim for dim, axis in enumerate(axes) if axis is not None}
    tiles = [(dims[axis], span.trips * span.height) if axis in dims else None for axis, span in spans.items()]
    trips = [
        (span.trips, (dims[axis], span.height) if axis in dims else None)
        for axis, span in spans.items()
        if span.trips != 1
    ]
    ((count, stride),) = trips or [(1, None)]
    return view.reindex(
        (*(span.count for span in spans.values()), count, *_tile_shape(view.shape, axes, spans)),
        [*tiles, stride, *((dim, 1) for dim in range(len(axes)))],
        [0 if axis is None else spans[axis].start for axis in axes],
    )
