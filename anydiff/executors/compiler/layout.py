"""Giving each stored tensor its place and strides, and describing the kernels that fill them.

A kernel writes in the order in which it reads. A convolution puts channels last, so that order
spreads through whatever follows it, and nothing is transposed until a result leaves the plan.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import singledispatchmethod

import numpy as np

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler import sweeps
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.fusion import Fused, schedule
from anydiff.executors.compiler.orienting import oriented
from anydiff.executors.compiler.overwriting import commit
from anydiff.executors.compiler.plan import Buffer, Launch, Strided, dense
from anydiff.executors.compiler.strides import memory_order, preferred_order, reshaped, through
from anydiff.executors.compiler.tensors import Block, Tensor, View
from anydiff.executors.jobs import Job
from anydiff.ir.forms import IndexMap

_SHORT_ROW = 64
_MOST_NESTED = 100  # assemblies inside each other: finding a place recurses through them


def lay_out(inputs: Sequence[t.Input], block: Block, job: Job, vector_bytes: int) -> p.Plan:
    stored = inputs[len(inputs) - len(job.stored) :]
    layout = _Layout(vector_bytes, job.steady_inputs, range(len(inputs) - len(stored), len(inputs)))
    for index, tensor in enumerate(inputs):
        layout.places[tensor] = dense(Buffer("input", tensor.dtype, tensor.size, index), tensor.shape)
    for index, output in enumerate(block.outputs[: job.result_count]):
        layout.places[output] = dense(Buffer("output", output.dtype, output.size, index), output.shape)
    targets = [layout.places[stored[place]] for place in job.updated]
    return p.Plan(layout.block(block, list(zip(block.outputs[job.result_count :], targets, strict=True)), atomic=True))


def _temporary(tensor: Tensor, order: Sequence[int] | None = None) -> Strided:
    return dense(Buffer("arena", tensor.dtype, tensor.size), tensor.shape, order)


class _Layout:
    def __init__(self, vector_bytes: int, steady_inputs: Container[int], stored_inputs: Container[int]) -> None:
        self.places: dict[Tensor, Strided] = {}
        self._vector_bytes, self._steady_inputs, self._stored_inputs = vector_bytes, steady_inputs, stored_inputs
        self._homes: dict[Tensor, tuple[t.Assembly, IndexMap]] = {}  # of tensors made inside an assembly
        self._nesting: Counter[Tensor] = Counter()
        self._launches: list[Launch] = []

    def block(
        self, block: Block, updates: Sequence[tuple[t.Assembly, Strided]] = (), *, atomic: bool = False
    ) -> list[Launch]:
        """The block's launches. Its outputs have places already, but for `updates`, which replace their targets."""
        outer, self._launches = self._launches, []
        self.places.update((output, _temporary(output)) for output, _ in updates)
        tensors = t.reachable(block)[0]
        for loop in (tensor for tensor in tensors if isinstance(tensor, t.Repeat)):
            self._place_carries(loop)
        tensors = self._claim_pieces(tensors, block.outputs)
        for kernel in schedule(tensors, {view.base for output, _ in updates for view in output.operands}):
            self._emit(kernel)
        commit(self._launches, [(output, self.places[output], target) for output, target in updates], atomic)
        launches, self._launches = self._launches, outer
        return launches

    def _place_carries(self, loop: t.Repeat) -> None:
        """Each is a row-major array of its own, so that a trip can write the next one over it, or beside it."""
        for view, result in zip(loop.operands[: len(loop.carries[0])], loop.results, strict=False):
            buffer = Buffer("arena", result.dtype, result.size)
            self.places[result] = dense(buffer, result.shape)
            offset = result.size - view.base.size if loop.reverse else 0
            self.places[view.base] = dense(buffer, view.base.shape)._replace(offset=offset)

    def _claim_pieces(self, tensors: list[Tensor], outputs: Sequence[t.Assembly]) -> list[Tensor]:
        """Have each piece of an assembly computed in its place there. One that cannot be gets a copying map."""
        copies: dict[Tensor, list[Tensor]] = {}
        for assembly in dict.fromkeys([*outputs, *tensors]):
            if not isinstance(assembly, t.Assembly):
                continue
            operands = list(assembly.operands)
            for place, (piece, where) in enumerate(zip(operands, assembly.maps, strict=False)):
                order = piece.permutation if self._can_move_in(piece.base, assembly) else None
                if order is None:
                    copy = t.Map(piece.shape, piece.dtype, (piece,), "{0}", 0)
                    copy.scope, copy.origin = assembly.scope, piece.base.origin or assembly.origin
                    copies.setdefault(assembly, []).append(copy)
                    operands[place], order = copy.whole, list(range(len(piece.shape)))
                walks = tuple(where.walks[dim] for dim in order)
                self._homes[operands[place].base] = assembly, IndexMap(walks, where.starts)
                self._nesting[assembly] = max(self._nesting[assembly], self._nesting[operands[place].base] + 1)
            assembly.operands = tuple(operands)
        return [made for tensor in tensors for made in (*copies.get(tensor, ()), tensor)]

    def _can_move_in(self, piece: Tensor, assembly: t.Assembly) -> bool:
        movable = isinstance(piece, t.Map | t.Lookup | t.Fold | t.Product | t.Assembly)
        is_free = piece not in self._homes and piece not in self.places and piece.scope is assembly.scope
        return movable and is_free and not assembly.overwritten and self._nesting[piece] < _MOST_NESTED

    def _locate(self, view: View) -> Strided:
        return through(self.places[view.base], view.shape, view.walks, view.starts)

    def _fixed_place(self, tensor: Tensor) -> Strided | None:
        """Where the tensor must go, if that has been settled."""
        if tensor in self.places or tensor not in self._homes:
            return self.places.get(tensor)
        assembly, where = self._homes[tensor]
        outer = self._fixed_place(assembly)
        return None if outer is None else through(outer, tensor.shape, *where)

    def _place(self, tensor: Tensor, order: Sequence[int]) -> Strided:
        """The tensor's place. If it is free to, it has its dims in `order`, and so has any assembly around it."""
        if tensor not in self.places:
            if tensor in self._homes:
                assembly, where = self._homes[tensor]
                axes = [walk[0] for dim in reversed(order) if (walk := where.walks[dim]) is not None]
                outer_order = list(dict.fromkeys([*axes, *reversed(range(len(assembly.shape)))]))[::-1]
                self.places[tensor] = through(self._place(assembly, outer_order), tensor.shape, *where)
            else:
                self.places[tensor] = _temporary(tensor, order)
            if isinstance(tensor, t.Assembly):
                self._clear_gaps(tensor)
        return self.places[tensor]

    def _clear_gaps(self, assembly: t.Assembly) -> None:
        place = self.places[assembly]
        zero = Buffer("constant", assembly.dtype, 1, array=np.zeros((), assembly.dtype))
        whole = assembly.whole.walks
        for shape, starts in _gaps(assembly, memory_order(place)):
            source = Strided(zero, 0, shape, (0,) * len(shape))
            self._launches.append(
                sweeps.copy(source, through(place, shape, whole, starts), memory_order(place), assembly)
            )

    def _add(
        self, kind: type[Launch], owner: Tensor, reads: list[Strided], writes: list[Strided], *more: object
    ) -> None:
        self._launches.append(kind([] if owner.origin is None else [owner.origin], reads, writes, *more))

    @singledispatchmethod
    def _emit(self, kernel: object) -> None:
        assert isinstance(kernel, t.Input | t.Result | t.Assembly) and kernel in self.places

    @_emit.register
    def _constant(self, tensor: t.Constant) -> None:
        self.places[tensor] = dense(Buffer("constant", tensor.dtype, tensor.size, array=tensor.array), tensor.shape)

    @_emit.register
    def _counting(self, tensor: t.Counting) -> None:
        self.places[tensor] = dense(Buffer("counter", tensor.dtype, tensor.size), tensor.shape)

    def _in_memory(self, view: View, owner: Tensor) -> Strided:
        """For kernels that cannot compute a counter's values."""
        place = self._locate(view)
        return self._dense_copy(place, owner) if place.buffer.kind == "counter" else place

    def _dense_copy(self, source: Strided, owner: Tensor) -> Strided:
        target = dense(Buffer("arena", source.dtype, math.prod(source.shape)), source.shape)
        self._launches.append(sweeps.copy(source, target, range(len(source.shape)), owner))
        return target

    def _reshape(self, source: Strided, shape: Sequence[int], owner: Tensor) -> Strided:
        place = reshaped(source, shape) or reshaped(self._dense_copy(source, owner), shape)
        assert place is not None
        return place

    @_emit.register
    def _reshaped(self, tensor: t.Reshaped) -> None:
        self.places[tensor] = self._reshape(self._locate(tensor.operands[0]), tensor.shape, tensor)

    @_emit.register
    def _fused(self, kernel: Fused) -> None:
        builder, rank = sweeps.SweepBuilder(self._locate, self.places), len(kernel.shape)
        values = {
            root: builder.value(root.operands[0] if isinstance(root, t.Fold) else root.whole) for root in kernel.roots
        }
        stored = [root for root in kernel.roots if root in kernel.stored]
        fixed = [self._fixed_place(root) for root in stored if not isinstance(root, t.Fold)]
        order = preferred_order([*filter(None, fixed), *builder.reads], rank)
        for root in stored:
            if isinstance(root, t.Fold):
                kept = [dim for dim in range(rank) if dim not in root.axes]
                place = self._place(root, [kept.index(dim) for dim in order if dim in kept])
                spread = root.whole.spread(kept, kernel.shape)
                builder.note(root)
                builder.store(through(place, *spread[1:]), p.Store(values[root], root.combiner))
            else:
                builder.store(self._place(root, order), p.Store(values[root]))
        self._launches.append(builder.finish(order, kernel.axes or ()))

    @_emit.register
    def _scattered(self, tensor: t.Scattered) -> None:
        place, (_, updates, *indices) = self.places[tensor], tensor.operands
        builder = sweeps.SweepBuilder(self._locate, self.places)
        offsets = tuple(
            (builder.value(i), place.strides[axis]) for i, axis in zip(indices, tensor.index_axes, strict=True)
        )
        combiner = "max" if tensor.mode == "add" and tensor.dtype == bool else tensor.mode
        store = p.Store(builder.value(updates), None if combiner == "set" else combiner, offsets)  # type: ignore[arg-type]
        builder.note(tensor)
        builder.store(through(place, updates.shape, tensor.walks, (0,) * len(tensor.shape)), store)
        self._launches.append(builder.finish(range(len(updates.shape)), scatters=True))

    @_emit.register
    def _product(self, tensor: t.Product) -> None:
        places = [self._locate(view) for view in tensor.operands]
        packed_once = [
            view.base.scope is not tensor.scope or _is_input(place, self._steady_inputs)
            for view, place in zip(tensor.operands, places, strict=True)
        ]
        product = oriented(places, packed_once, len(tensor.shape), self._fixed_place(tensor), self._vector_bytes)
        # The best order changes with the batch size. A layer's result does not follow, or every later kernel would.
        is_layer = any(_is_input(place, self._stored_inputs) for place in places)
        result = self._place(tensor, range(len(tensor.shape)) if is_layer else product.result_order)
        self._launches.append(product.launch(result, tensor))

    @_emit.register
    def _running(self, tensor: t.Running) -> None:
        shape, axis = tensor.shape, tensor.axis
        three = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        source = self._reshape(self._in_memory(tensor.operands[0], tensor), three, tensor)
        place = self._place(tensor, range(len(shape)))
        self._add(p.Accumulation, tensor, [source], [dense(place.buffer, three)], tensor.combiner)

    @_emit.register
    def _range_check(self, tensor: t.RangeCheck) -> None:
        ends = [self._in_memory(view, tensor) for view in tensor.operands]
        self._add(p.Check, tensor, ends, [], tensor.limit, tensor.wrap, tensor.unsigned, tensor.message)

    def _place_results(self, results: Sequence[t.Result]) -> list[Strided]:
        return [self._place(result, range(len(result.shape))) for result in results]

    @_emit.register
    def _host_call(self, tensor: t.HostCall) -> None:
        reads = [self._in_memory(view, tensor) for view in tensor.operands]
        self._add(p.Interpret, tensor, reads, self._place_results(tensor.results), tensor.step)

    @_emit.register
    def _repeat(self, loop: t.Repeat) -> None:
        count, windows = len(loop.carries[0]), []
        carries = [self._locate(view) for view in loop.operands[:count]]
        for group in loop.carries:
            self.places.update(zip(group, carries, strict=True))

        def moving(array: Strided) -> Strided:
            step, item = array.strides[0], array.select(range(1, len(array.shape)))
            buffer = Buffer("window", array.dtype, 0, parent=array.buffer)
            last = array.offset + (loop.trips - 1) * step
            windows.append(p.Window(buffer, last, -step) if loop.reverse else p.Window(buffer, array.offset, step))
            return item._replace(buffer=buffer, offset=0)

        sequences = [self._in_memory(view, loop) for view in loop.operands[count : count + len(loop.items)]]
        self.places.update(zip(loop.items, map(moving, sequences), strict=True))
        stacks = self._place_results(loop.results[count:])
        for output, stack in zip(loop.body.outputs[count:], stacks, strict=True):
            self.places[output] = moving(dense(stack.buffer, (loop.trips, *output.shape)))
        for n in loop.trailed:
            trail = self.places[loop.results[n]]
            earlier, later = moving(trail), moving(trail._replace(offset=trail.strides[0]))
            ends = (later, earlier) if loop.reverse else (earlier, later)
            self.places[loop.carries[0][n]], self.places[loop.body.outputs[n]] = ends
        test, flag = [], None
        if loop.test is not None:
            flag = self.places[loop.test.outputs[0]] = _temporary(loop.test.outputs[0])
            test = self.block(loop.test)
        body = self.block(
            loop.body, [(loop.body.outputs[n], carries[n]) for n in range(count) if n not in loop.trailed]
        )
        self._add(p.Loop, loop, sequences, carries + stacks, windows, body, loop.trips, test, flag)

    @_emit.register
    def _choice(self, choice: t.Choice) -> None:
        self.places.update((tensor, self._locate(view)) for tensor, view in choice.inputs)
        results = self._place_results(choice.results)
        for block in choice.blocks:
            self.places.update(zip(block.outputs, results, strict=True))
        blocks = [self.block(block) for block in choice.blocks]
        self._add(p.Branch, choice, [self._locate(choice.operands[0])], results, blocks)


def _gaps(assembly: t.Assembly, order: Sequence[int]) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Boxes, as (shape, starts), that hold all that the pieces leave uncovered."""
    pieces, shape = assembly.operands[: len(assembly.maps)], list(assembly.shape)
    if sum(piece.size for piece in pieces) == assembly.size:
        return
    walks = [walk for walk in assembly.maps[0].walks if walk is not None]
    starts = [0] * len(shape)
    if len(pieces) > 1 or any(step != 1 for _, step in walks) or len(dict(walks)) < len(walks):
        yield assembly.shape, starts
        return
    extents = {walk[0]: size for walk, size in zip(walks, pieces[0].shape, strict=True)}
    last = max(place for place, axis in enumerate(order) if extents.get(axis, 1) < shape[axis])
    if math.prod(shape[axis] for axis in order[last:]) <= _SHORT_ROW:  # one pass is quicker than many slivers
        yield assembly.shape, starts
        return
    for axis in order:
        first = assembly.maps[0].starts[axis]
        end = first + extents.get(axis, 1)
        for low, high in ((0, first), (end, shape[axis])):
            shape[axis], starts[axis] = high - low, low
            if high > low:
                yield tuple(shape), list(starts)
        shape[axis], starts[axis] = end - first, first


def _is_input(place: Strided, numbers: Container[int]) -> bool:
    return place.buffer.kind == "input" and place.buffer.index in numbers
