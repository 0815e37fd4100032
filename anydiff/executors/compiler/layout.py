"""Giving each stored tensor a strided view of a buffer, and describing the kernels that fill them.

A kernel writes in the order in which it reads. A convolution puts channels last, so that order spreads through whatever
follows it, and nothing is transposed until a result leaves the plan.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import singledispatchmethod

from anydiff.executors.compiler import fused_loops
from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import typical, typical_product
from anydiff.executors.compiler.fusion import FusedTensors, schedule
from anydiff.executors.compiler.orienting import oriented
from anydiff.executors.compiler.overwriting import commit
from anydiff.executors.compiler.plan import Buffer, Launch, StridedView, dense
from anydiff.executors.compiler.sparse_updates import read_before_updates
from anydiff.executors.compiler.strides import (
    memory_order,
    order_for_reshaping,
    preferred_order,
    reshaped,
    through,
    typical_footprint,
)
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tensors import Block, Tensor, View
from anydiff.executors.requests import CompileRequest
from anydiff.ir.forms import IndexMap

_SHORT_ROW, _MIN_MOVED_ROW = 64, 16
_MIN_REPEATS, _MIN_COPIED_FOR = 16, 8192
_MAX_NESTED = 100  # concats inside each other, since finding a piece's view recurses through them


def lay_out(inputs: Sequence[t.Input], block: Block, request: CompileRequest, target: Target, *, fuses: bool) -> p.Plan:
    stored = inputs[len(inputs) - len(request.stored) :]
    layout = _Layout(target.vector_bytes, request.steady_inputs, range(len(inputs) - len(stored), len(inputs)), fuses)
    for index, tensor in enumerate(inputs):
        layout.strided_views[tensor] = dense(Buffer("input", tensor.dtype, tensor.size, index), tensor.shape)
    for index, output in enumerate(block.outputs[: request.result_count]):
        layout.strided_views[output] = dense(Buffer("output", output.dtype, output.size, index), output.shape)
    targets = [layout.strided_views[stored[index]] for index in request.updated]
    return p.Plan(
        layout.block(block, list(zip(block.outputs[request.result_count :], targets, strict=True)), atomic=True)
    )


def _temporary(tensor: Tensor, order: Sequence[int] | None = None) -> StridedView:
    return dense(Buffer("arena", tensor.dtype, tensor.size), tensor.shape, order)


class _Layout:
    def __init__(
        self, vector_bytes: int, steady_inputs: Container[int], stored_inputs: Container[int], fuses: bool
    ) -> None:
        self._fuses = fuses
        self.strided_views: dict[Tensor, StridedView] = {}
        self._vector_bytes, self._steady_inputs, self._stored_inputs = vector_bytes, steady_inputs, stored_inputs
        self._homes: dict[Tensor, tuple[t.Concat, IndexMap]] = {}  # of tensors that are computed inside a concat
        self._gathers: dict[tuple[Tensor, ...], t.Gather] = {}  # by their indices
        self._reshapes: dict[Tensor, t.Reshaped] = {}  # by the tensor that they show all of
        self._nesting: Counter[Tensor] = Counter()
        self._launches: list[Launch] = []

    def block(
        self, block: Block, updates: Sequence[tuple[t.Concat, StridedView]] = (), *, atomic: bool = False
    ) -> list[Launch]:
        """The block's launches. Its outputs have views already, except `updates`, which replace their targets."""
        outer, self._launches = self._launches, []
        self.strided_views.update((output, _temporary(output)) for output, _ in updates)
        tensors = t.reachable(block)[0]
        for loop in (tensor for tensor in tensors if isinstance(tensor, t.ScanOrWhile)):
            self._assign_carries(loop)
        self._gathers.update((_indices(x), x) for x in reversed(tensors) if isinstance(x, t.Gather))
        reshapes = (x for x in reversed(tensors) if isinstance(x, t.Reshaped) and not x.is_dense)
        self._reshapes.update((x.operands[0].base, x) for x in reshapes if x.operands[0].permutation)
        tensors, stored = read_before_updates(tensors)
        tensors = self._claim_pieces(tensors, block.outputs)
        late = {view.base for output, _ in updates for view in output.operands}
        late = _with_what_only_they_read(late, tensors) if atomic else late
        late.update(x.operands[0].base for x in tensors if isinstance(x, t.Scatter))  # each one's copy
        barriers = set[int]()
        for kernel in schedule(tensors, late, stored if self._fuses else tensors, self._fuses):
            barriers.update([len(self._launches)] if isinstance(kernel, t.Barrier) else ())
            self._emit(kernel)
        for position in barriers - {len(self._launches)}:
            self._launches[position].follows_barrier = True
        commit(self._launches, [(output, self.strided_views[output], target) for output, target in updates], atomic)
        launches, self._launches = self._launches, outer
        return launches

    def _assign_carries(self, loop: t.ScanOrWhile) -> None:
        """Each is a row-major array of its own, so that a trip can write the next one over it, or beside it."""
        for view, result in zip(loop.operands[: len(loop.carries[0])], loop.results, strict=False):
            buffer = Buffer("arena", result.dtype, result.size)
            self.strided_views[result] = dense(buffer, result.shape)
            offset = result.size - view.base.size if loop.reverse else 0
            self.strided_views[view.base] = dense(buffer, view.base.shape)._replace(offset=offset)

    def _claim_pieces(self, tensors: list[Tensor], outputs: Sequence[t.Concat]) -> list[Tensor]:
        """Has each piece of a concat computed straight into its region, or else copied there by a new map."""
        copies: dict[Tensor, list[Tensor]] = {}
        for concat in dict.fromkeys([*outputs, *tensors]):
            if not isinstance(concat, t.Concat):
                continue
            operands = list(concat.operands)
            for position, (piece, where) in enumerate(zip(operands, concat.maps, strict=False)):
                order = piece.permutation if self._can_move_in(piece, where, concat) else None
                if order is None:
                    copy = t.copy_of(piece, concat)
                    copies.setdefault(concat, []).append(copy)
                    operands[position], order = copy.whole, list(range(len(piece.shape)))
                axis_strides = tuple(where.axis_strides[dim] for dim in order)
                self._homes[operands[position].base] = concat, IndexMap(axis_strides, where.starts)
                self._nesting[concat] = max(self._nesting[concat], self._nesting[operands[position].base] + 1)
            concat.operands = tuple(operands)
        return [made for tensor in tensors for made in (*copies.get(tensor, ()), tensor)]

    def _can_move_in(self, view: View, where: IndexMap, concat: t.Concat) -> bool:
        piece, last = view.base, ((len(view.base.shape) - 1, 1), (len(concat.shape) - 1, 1))
        keeps_rows = len(piece.shape) > 1 and last in zip(view.axis_strides, where.axis_strides, strict=True)
        movable = _takes_any_strides(piece) and (keeps_rows or not isinstance(piece, t.Result))
        is_free = piece not in self._homes and piece not in self.strided_views and piece.scope is concat.scope
        return movable and is_free and not concat.overwritten and self._nesting[piece] < _MAX_NESTED

    def _locate(self, view: View) -> StridedView:
        return through(self.strided_views[view.base], view.shape, view.axis_strides, view.starts)

    def _fixed_view(self, tensor: Tensor) -> StridedView | None:
        """Where the tensor must go, if that has been settled."""
        if tensor in self.strided_views or tensor not in self._homes:
            return self.strided_views.get(tensor)
        concat, where = self._homes[tensor]
        outer = self._fixed_view(concat)
        return None if outer is None else through(outer, tensor.shape, *where)

    def _assign(self, tensor: Tensor, order: Sequence[int]) -> StridedView:
        """The tensor's strided view. If that is still open, its dims lie in `order`, as do an enclosing concat's."""
        if tensor not in self.strided_views:
            if tensor in self._homes:
                concat, where = self._homes[tensor]
                axes = [stride[0] for dim in reversed(order) if (stride := where.axis_strides[dim]) is not None]
                outer_order = list(dict.fromkeys([*axes, *reversed(range(len(concat.shape)))]))[::-1]
                self.strided_views[tensor] = through(self._assign(concat, outer_order), tensor.shape, *where)
            else:
                self.strided_views[tensor] = _temporary(tensor, self._reshapeable(tensor, order))
            if isinstance(tensor, t.Concat):
                self._clear_gaps(tensor)
        return self.strided_views[tensor]

    def _reshapeable(self, tensor: Tensor, order: Sequence[int]) -> Sequence[int]:
        """An order that spares a reshape its copy, as when heads are joined, if it leaves the rows as they are."""
        reshape = self._reshapes.get(tensor)
        if reshape is None or not _takes_any_strides(tensor) or typical(tensor.shape[order[-1]]) < _MIN_MOVED_ROW:
            return order
        view = reshape.operands[0]
        seen = through(_temporary(tensor, order), *view[1:])
        if reshaped(seen, reshape.shape):
            return order
        wanted = [stride[0] for dim in order_for_reshaping(seen, reshape.shape) if (stride := view.axis_strides[dim])]
        return wanted if wanted[-1] == order[-1] else order

    def _clear_gaps(self, concat: t.Concat) -> None:
        strided = self.strided_views[concat]
        for shape, starts in _gaps(concat, memory_order(strided)):
            gap = through(strided, shape, concat.whole.axis_strides, starts)
            self._launches.append(fused_loops.zeroing(gap, [] if concat.origin is None else [concat.origin]))

    def _add(
        self, kind: type[Launch], owner: Tensor, reads: list[StridedView], writes: list[StridedView], *more: object
    ) -> None:
        self._launches.append(kind([] if owner.origin is None else [owner.origin], reads, writes, *more))

    @singledispatchmethod
    def _emit(self, kernel: object) -> None:
        assert isinstance(kernel, t.Input | t.Result | t.Concat) and kernel in self.strided_views

    @_emit.register
    def _constant(self, tensor: t.Constant) -> None:
        self.strided_views[tensor] = dense(
            Buffer("constant", tensor.dtype, tensor.size, array=tensor.array), tensor.shape
        )

    @_emit.register
    def _iota(self, tensor: t.Iota) -> None:
        self.strided_views[tensor] = dense(Buffer("iota", tensor.dtype, tensor.size), tensor.shape)

    def _in_memory(self, view: View, owner: Tensor) -> StridedView:
        """Writes an iota to memory, for kernels that cannot compute its values."""
        strided = self._locate(view)
        return self._dense_copy(strided, owner) if strided.buffer.storage.kind == "iota" else strided

    def _dense_copy(self, source: StridedView, owner: Tensor, order: Sequence[int] = ()) -> StridedView:
        order = order or range(len(source.shape))
        target = dense(Buffer("arena", source.dtype, math.prod(source.shape)), source.shape, order)
        self._launches.append(fused_loops.copy(source, target, order, owner))
        return target

    def _reshape(self, source: StridedView, shape: Sequence[int], owner: Tensor) -> StridedView:
        strided = reshaped(source, shape)
        strided = strided or reshaped(self._dense_copy(source, owner, order_for_reshaping(source, shape)), shape)
        assert strided is not None
        return strided

    @_emit.register
    def _reshaped(self, tensor: t.Reshaped) -> None:
        source = self._locate(tensor.operands[0])
        if tensor.is_dense and source.strides != dense(source.buffer, source.shape).strides:
            source = self._dense_copy(source, tensor)
        self.strided_views[tensor] = self._reshape(source, tensor.shape, tensor)

    @_emit.register
    def _barrier(self, tensor: t.Barrier) -> None:
        self.strided_views[tensor] = self._locate(tensor.operands[0])

    @_emit.register
    def _fused(self, kernel: FusedTensors) -> None:
        builder, rank = fused_loops.FusedLoopBuilder(self._locate, self.strided_views), len(kernel.shape)
        values = {
            root: builder.value(root.operands[0] if isinstance(root, t.Reduce) else root.whole) for root in kernel.roots
        }
        stored = [root for root in kernel.roots if root in kernel.stored]
        for root in stored if not any(any(view.strides) for view in builder.reads) else ():
            self._assign_like_gathered(root)
        fixed = [self._fixed_view(root) for root in stored if not isinstance(root, t.Reduce)]
        order = preferred_order([*filter(None, fixed), *builder.reads_as_if_in_order], rank)
        for root in stored:
            if isinstance(root, t.Reduce):
                kept = [dim for dim in range(rank) if dim not in root.axes]
                strided = self._assign(root, [kept.index(dim) for dim in order if dim in kept])
                spread = root.whole.spread(kept, kernel.shape)
                builder.note(root)
                builder.store(through(strided, *spread[1:]), p.Store(values[root], root.combiner))
            else:
                builder.store(self._assign(root, order), p.Store(values[root]))
        fused = builder.finish(order, kernel.axes or ())
        gathered = fused.gathered
        reads = [x if n in gathered else self._vectorisable(x, kernel.roots[0]) for n, x in enumerate(fused.reads)]
        self._launches.append(fused if reads == fused.reads else fused_loops.with_reads(fused, reads))

    def _assign_like_gathered(self, fill: Tensor) -> None:
        """Zeros that are scattered into at a gather's indices are its table's gradient, so they lie as that does."""
        scatter = self._homes.get(fill, (None,))[0]
        gather = self._gathers.get(_indices(scatter)) if isinstance(scatter, t.Scatter) else None
        if scatter is not None and gather is not None and gather.operands[0].base in self.strided_views:
            table = gather.operands[0]
            steps = (*gather.axis_strides, *filter(None, table.axis_strides))
            if len(steps) == len(scatter.shape):
                self._assign(
                    scatter, memory_order(self._locate(table._replace(shape=scatter.shape, axis_strides=steps)))
                )

    def _vectorisable(self, read: StridedView, owner: Tensor) -> StridedView:
        """A small array that a loop goes through again and again is first made contiguous along its inner dim."""
        is_repeated = typical_product(read.shape) >= max(_MIN_REPEATS * typical_footprint(read), _MIN_COPIED_FOR)
        if not is_repeated or read.strides[-1] in (0, 1) or read.buffer.storage.kind == "iota":
            return read
        dims = [dim for dim, stride in enumerate(read.strides) if stride]
        copy = self._dense_copy(read.select(dims), owner)
        steps = dict(zip(dims, copy.strides, strict=True))
        return copy._replace(shape=read.shape, strides=tuple(steps.get(dim, 0) for dim in range(len(read.shape))))

    @_emit.register
    def _scatter(self, tensor: t.Scatter) -> None:
        strided, (_, updates, *indices) = self.strided_views[tensor], tensor.operands
        builder = fused_loops.FusedLoopBuilder(self._locate, self.strided_views)
        rows = through(strided, updates.shape, *tensor.where)
        steps = [strided.strides[axis] for axis in tensor.index_axes]
        target, offsets, in_order = builder.indexed(rows, indices, steps, scatters=True)
        combiner = "max" if tensor.mode == "add" and tensor.dtype == bool else tensor.mode
        store = p.Store(builder.value(updates), None if combiner == "set" else combiner, offsets)  # type: ignore[arg-type]
        builder.note(tensor)
        builder.store(target, store)
        # Updates that may collide keep their order.
        picked = iter(dim for dim, stride in enumerate(target.strides) if not stride)
        order = [dim if target.strides[dim] else next(picked) for dim in memory_order(in_order)]
        self._launches.append(builder.finish(order, scatters=True))

    @_emit.register
    def _contraction(self, tensor: t.Contraction) -> None:
        strided_views = [self._locate(view) for view in tensor.operands]
        packed_once = [
            view.base.scope is not tensor.scope or _is_input(strided, self._steady_inputs)
            for view, strided in zip(tensor.operands, strided_views, strict=True)
        ]
        contraction = oriented(
            strided_views, packed_once, len(tensor.shape), self._fixed_view(tensor), self._vector_bytes
        )
        # The best order changes with the batch size. A layer's result does not follow, or every later kernel would.
        is_layer = any(_is_input(strided, self._stored_inputs) for strided in strided_views)
        result = self._assign(tensor, range(len(tensor.shape)) if is_layer else contraction.result_order)
        self._launches.append(contraction.launch(result, tensor))

    @_emit.register
    def _cumulative(self, tensor: t.Cumulative) -> None:
        shape, axis = tensor.shape, tensor.axis
        three = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        source = self._reshape(self._in_memory(tensor.operands[0], tensor), three, tensor)
        strided = self._assign(tensor, range(len(shape)))
        self._add(p.CumulativeLaunch, tensor, [source], [dense(strided.buffer, three)], tensor.combiner)

    @_emit.register
    def _range_check(self, tensor: t.RangeCheck) -> None:
        ends = [self._in_memory(view, tensor) for view in tensor.operands]
        self._add(p.Check, tensor, ends, [], tensor.limit, tensor.wrap, tensor.unsigned, tensor.message)

    def _assign_results(self, results: Sequence[t.Result]) -> list[StridedView]:
        return [self._assign(result, range(len(result.shape))) for result in results]

    @_emit.register
    def _host_call(self, tensor: t.HostCall) -> None:
        reads = [self._in_memory(view, tensor) for view in tensor.operands]
        results = self._assign_results(tensor.results)
        self._add(p.Interpret, tensor, reads, results, tensor.instruction, tensor.shapes, tensor.wanted)

    @_emit.register
    def _loop(self, loop: t.ScanOrWhile) -> None:
        count, windows = len(loop.carries[0]), []
        carries = [self._locate(view) for view in loop.operands[:count]]
        for group in loop.carries:
            self.strided_views.update(zip(group, carries, strict=True))

        def moving(array: StridedView) -> StridedView:
            step, item = array.strides[0], array.select(range(1, len(array.shape)))
            buffer = Buffer("window", array.dtype, 0, parent=array.buffer)
            last = array.offset + (loop.trips - 1) * step
            windows.append(p.Window(buffer, last, -step) if loop.reverse else p.Window(buffer, array.offset, step))
            return item._replace(buffer=buffer, offset=0)

        sequences = [self._locate(view) for view in loop.operands[count : count + len(loop.items)]]
        self.strided_views.update(zip(loop.items, map(moving, sequences), strict=True))
        stacks = self._assign_results(loop.results[count:])
        for output, stack in zip(loop.body.outputs[count:], loop.results[count:], strict=True):
            self.strided_views[output] = moving(self._locate(t.shaped(stack, (loop.trips, *output.shape))))
        for n in loop.with_history:
            history = self.strided_views[loop.results[n]]
            earlier, later = moving(history), moving(history._replace(offset=history.strides[0]))
            ends = (later, earlier) if loop.reverse else (earlier, later)
            self.strided_views[loop.carries[0][n]], self.strided_views[loop.body.outputs[n]] = ends
        test, flag = [], None
        if loop.test is not None:
            flag = self.strided_views[loop.test.outputs[0]] = _temporary(loop.test.outputs[0])
            test = self.block(loop.test)
        body = self.block(
            loop.body, [(loop.body.outputs[n], carries[n]) for n in range(count) if n not in loop.with_history]
        )
        self._add(p.Loop, loop, sequences, carries + stacks, windows, body, loop.trips, test, flag)

    @_emit.register
    def _tiles(self, tiles: t.Tiles) -> None:
        levels = [list[p.Window]() for _ in tiles.counts]

        def moving(array: StridedView) -> StridedView:
            for windows in levels:
                step, array = array.strides[0], array.select(range(1, len(array.shape)))
                if step:
                    windows.append(p.Window(Buffer("window", array.dtype, 0, parent=array.buffer), 0, step))
                    array = array._replace(buffer=windows[-1].buffer)
            return array

        reads, results = (
            list(map(self._locate, tiles.operands[: len(tiles.items)])),
            self._assign_results(tiles.results),
        )
        self.strided_views.update(zip(tiles.items, map(moving, reads), strict=True))
        self.strided_views.update(zip(tiles.body.outputs, map(moving, map(self._locate, tiles.places)), strict=True))
        body = self.block(tiles.body)
        for count, windows in reversed(list(zip(tiles.counts, levels, strict=True))):
            origins = [] if tiles.origin is None else [tiles.origin]
            body = [p.Loop(origins, reads, results, windows, body, count, [], None, is_parallel=True)]
        self._launches += body

    @_emit.register
    def _conditional(self, conditional: t.Conditional) -> None:
        for inputs in conditional.inputs:
            self.strided_views.update(zip(inputs, map(self._locate, conditional.operands[1:]), strict=False))
        results = self._assign_results(conditional.results)
        for block in conditional.blocks:
            self.strided_views.update(zip(block.outputs, results, strict=True))
        blocks = [self.block(block) for block in conditional.blocks]
        self._add(p.Branch, conditional, [self._locate(conditional.operands[0])], results, blocks)


def _takes_any_strides(tensor: Tensor) -> bool:
    """Whether what writes it can. Of a scan's results, only the stacks do."""
    maker = tensor.operands[0].base if isinstance(tensor, t.Result) else tensor
    if isinstance(maker, t.ScanOrWhile):
        return maker.test is None and tensor in maker.results[len(maker.carries[0]) :]
    return isinstance(maker, t.Map | t.Gather | t.Reduce | t.Contraction | t.Concat | t.Tiles)


def _with_what_only_they_read(late: set[Tensor], tensors: Sequence[Tensor]) -> set[Tensor]:
    """Or an updater's moments would be computed beside the check of the gradient, and stored twice."""
    found, read_early = set(late), set[Tensor]()
    for tensor in reversed(tensors):
        is_late = tensor in late or (isinstance(tensor, t.Map) and tensor not in read_early and bool(late))
        found.update([tensor] if is_late else ())
        bases = (view.base for view in tensor.operands if not (is_late and view.is_whole))
        read_early.update(bases)
    return found


def _gaps(concat: t.Concat, order: Sequence[int]) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Boxes, as (shape, starts), that hold all that the pieces leave uncovered."""
    pieces, shape = concat.operands[: len(concat.maps)], list(concat.shape)
    if sum(piece.size for piece in pieces) == concat.size:
        return
    axis_strides = [stride for stride in concat.maps[0].axis_strides if stride is not None]
    starts = [0] * len(shape)
    if len(pieces) > 1 or any(step != 1 for _, step in axis_strides) or len(dict(axis_strides)) < len(axis_strides):
        yield concat.shape, starts
        return
    extents = {stride[0]: size for stride, size in zip(axis_strides, pieces[0].shape, strict=True)}
    last = max(position for position, axis in enumerate(order) if extents.get(axis, 1) != shape[axis])
    if (
        typical_product(shape[axis] for axis in order[last:]) <= _SHORT_ROW
    ):  # one pass is quicker than many short fragments
        yield concat.shape, starts
        return
    for axis in order:
        first = concat.maps[0].starts[axis]
        end = first + extents.get(axis, 1)
        for low, high in ((0, first), (end, shape[axis])):
            shape[axis], starts[axis] = high - low, low
            if high > low:
                yield tuple(shape), list(starts)
        shape[axis], starts[axis] = end - first, first


def _indices(tensor: t.Gather | t.Scatter) -> tuple[Tensor, ...]:
    return tuple(view.base for view in tensor.operands[1 if isinstance(tensor, t.Gather) else 2 :])


def _is_input(strided: StridedView, numbers: Container[int]) -> bool:
    return strided.buffer.kind == "input" and strided.buffer.index in numbers
