"""Making tensors. Each is simplified and merged with its equals as it is made, so no later pass has to."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import Number, gcd, is_extent, surely_less, typical, typical_product
from anydiff.executors.compiler.tensors import Extents, Scope, Tensor, View, long_dims, shaped, squeeze
from anydiff.executors.program import Instruction
from anydiff.ir import dtypes, scalars
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner, IndexMap
from anydiff.ir.scalars import Expression, Scalar

Made = TypeVar("Made", bound=Tensor)

_ORDERED = (t.Map, t.Gather, t.Contraction, t.Concat)
_FEW = 4  # terms, for which a reduction's accumulators cost more than the sum
_MAX_UNROLLED, _MAX_REPEATED = 16, 6  # taps, and tensors that are computed for each
_MAX_TINY = 32  # multiply-adds of a matrix product that takes less time than calling the microkernel does
_MAX_ADDED_PIECES = 16  # or a long sum would take quadratic time to plan
_MIN_ROW = 8  # elements that fill a vector
_MAX_BYTES_COMPARED = 4096


def is_sum(expression: Scalar) -> bool:
    """Whether it is that of two different operands."""
    return expression is scalars.operand(0, expression.dtype) + scalars.operand(1, expression.dtype)


def is_widening_sum(expression: Scalar) -> bool:
    """The same, or a total in float64 and a narrower term."""
    a = scalars.operand(0, expression.dtype)
    return is_sum(expression) or expression is a + scalars.operand(1, dtypes.float32).astype(a.dtype)


def identity_of(combiner: Combiner, dtype: DType) -> Any:
    """What a reduction of nothing gives."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if dtypes.is_float(dtype):
        return math.inf if combiner == "min" else -math.inf
    low, high = (0, 1) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if combiner == "min" else low


@functools.lru_cache(4096)
def _renumbered(expression: Scalar, firsts: tuple[int, ...]) -> tuple[Scalar, tuple[int, ...]]:
    """The expression of its distinct operands in order of use, and those. `firsts` has each operand's first equal."""
    numbers = [node.value for node in expression.nodes() if node.op == "operand"]
    used = tuple(dict.fromkeys(firsts[number] for number in numbers))
    return expression.renumbered({number: used.index(firsts[number]) for number in numbers}), used


class Algebra:
    def __init__(self) -> None:
        self.top = self.scope = Scope(0)
        self.origin: Instruction | None = None
        self._made: dict[Hashable, Any] = {}

    def fresh(self, tensor: Made, *, pinned: bool = False) -> Made:
        """Unless `pinned` to the current scope, it goes in the outermost one that it can: out of any loop."""
        tensor.scope = self.scope if pinned else self.top
        for view in () if pinned else tensor.operands:
            if view.base.scope.depth > tensor.scope.depth:
                tensor.scope = view.base.scope
        tensor.origin = self.origin
        return tensor

    def _merged(self, kind: Callable[..., Made], *fields: Any) -> Made:
        made: Made | None = self._made.get((kind, fields))
        if made is None:
            made = self._made[kind, fields] = self.fresh(kind(*fields))
        return made

    def input(self, shape: Sequence[int], dtype: DType) -> t.Input:
        return self.fresh(t.Input(squeeze(shape), dtype, ()), pinned=True)

    def constant(self, array: Any) -> View:
        if not array.size:
            return self.filled(array.shape, 0, array.dtype)
        key = (array.dtype, squeeze(array.shape), array.tobytes()) if array.nbytes <= _MAX_BYTES_COMPARED else id(array)
        if key not in self._made:
            stored = np.array(array, order="C", copy=None).reshape(squeeze(array.shape))
            self._made[key] = self.fresh(t.Constant(stored.shape, array.dtype, (), stored)), array
        return shaped(self._made[key][0], array.shape)

    def filled(self, shape: Sequence[int], value: Any, dtype: DType) -> View:
        return self.constant(np.asarray(value, dtype)).broadcast(shape)

    def number(self, size: Number) -> View:
        """An int64 scalar. An extent is an element of an iota, and so reaches a kernel as an address does."""
        if not is_extent(size):
            return self.filled((), size, dtypes.int64)
        if size < 0:
            return self.map(Scalar.__neg__, (), [self.number(-size)])
        return self.iota((size + 2,)).reindex((), (), (size,))

    def iota(self, shape: Sequence[int]) -> View:
        return shaped(self._merged(t.Iota, squeeze(shape), dtypes.int64, ()), shape)

    def map(self, build: Expression, shape: Sequence[int], operands: Sequence[View]) -> View:
        """An expression of the operands. It is computed once along a dim that they all broadcast."""
        expression = build(*[scalars.operand(number, view.dtype) for number, view in enumerate(operands)])
        expression, used = _renumbered(expression, tuple(map(operands.index, operands)))
        views, dtype = [self._unstored(operands[number]).broadcast(shape) for number in used], expression.dtype
        if expression.op == "operand":
            return views[0]
        if expression.op == "constant":
            return self.filled(shape, expression.value, dtype)
        if is_sum(expression) and (merged := self._added_by_pieces(dtype, *views)):
            return merged
        dims = _varying_dims(views)
        if dims == list(range(len(shape))):
            return self._merged(t.Map, tuple(shape), dtype, tuple(views), expression).whole
        core = tuple(view.select(dims) for view in views)
        return self._merged(t.Map, tuple(shape[d] for d in dims), dtype, core, expression).whole.spread(dims, shape)

    def _added_by_pieces(self, dtype: DType, a: View, b: View) -> View | None:
        """The sum of two concats as one, if they fill different regions, as the gradients of an array's slices do."""
        left, right = _pieces_by_region(a.base), _pieces_by_region(b.base)
        if not (left and right) or left.keys() == right.keys() or len(left | right) > _MAX_ADDED_PIECES:
            return None
        if a[1:] != b[1:] or a.permutation is None or b.permutation is None or not a.dtype == b.dtype == dtype:
            return None
        regions = ([a.base.whole.reindex(shape, *where) for shape, where in side] for side in (left, right))
        if not all(x == y or _are_disjoint(x, y) for x, y in itertools.product(*regions)):
            return None
        sums = {
            region: self.combine("add", [piece, right[region]]) for region, piece in left.items() if region in right
        }
        pieces = [(piece, where) for (_, where), piece in (left | right | sums).items()]
        return self.concat(a.base.shape, dtype, pieces).reindex(*a[1:])

    def _unstored(self, view: View) -> View:
        """Moves a slice of a cheap map onto the map's operands, so that the map need not be written to memory."""
        base = view.base
        if not isinstance(base, t.Map) or base.expression.cost > 1 or typical(view.size) >= typical(base.size):
            return view
        if view.squeezed().axis_strides.count(None) or any(isinstance(v.base, t.Map | t.Gather) for v in base.operands):
            return view
        operands = [operand.reindex(*view[1:]) for operand in base.operands]
        return self.like(base, operands)

    def convert(self, view: View, dtype: DType) -> View:
        source = view.dtype
        if source == dtype:
            return view
        if view.scalar is not None:
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(view.scalar).astype(dtype)).broadcast(view.shape)
        base = view.base
        is_widened = isinstance(base, t.Map) and base.expression.op == "cast" and source == dtypes.float64
        if is_widened and base.operands[0].dtype == dtype == dtypes.float32:  # there and back changes nothing
            return base.operands[0].reindex(*view[1:])
        if dtypes.is_narrow(source):
            return self.convert(self._called(f"from_{source.name}", view, dtypes.float32), dtype)
        if dtypes.is_narrow(dtype):
            return self._called(f"to_{dtype.name}", self.convert(view, dtypes.float32), dtype)
        return self.map(lambda x: x.astype(dtype), view.shape, [view])

    def _called(self, function: str, view: View, dtype: DType) -> View:
        return self.map(lambda x: scalars.call(function, x, dtype=dtype), view.shape, [view])

    def combine(self, combiner: str, views: Sequence[View]) -> View:
        while len(views) > 1:  # as a balanced tree
            pairs = [views[position : position + 2] for position in range(0, len(views), 2)]
            views = [self.map(scalars.COMBINERS[combiner], p[0].shape, p) if len(p) == 2 else p[0] for p in pairs]
        return views[0]

    def reduce(self, combiner: Combiner, view: View, axes: Sequence[int]) -> View:
        """A reduction, without the reduced dims."""
        kept = [dim for dim in range(len(view.shape)) if dim not in axes]
        shape, dtype = [view.shape[dim] for dim in kept], view.dtype
        if not view.size:
            return self.filled(shape, identity_of(combiner, dtype), dtype)
        dims = _varying_dims([view]) + [
            a for a in axes if combiner == "mul" and not view.axis_strides[a] and view.shape[a] != 1
        ]
        core = view.select(dims)
        reduced = tuple(position for position, dim in enumerate(dims) if dim in axes)
        rest = [position for position in range(len(dims)) if position not in reduced]
        extents = [core.shape[position] for position in reduced]
        count = math.prod(extents)
        is_short, is_computed = type(count) is int and count <= _MAX_UNROLLED, _is_computed(core)
        parts = _cheap_parts(core.base) if is_short and is_computed else []
        is_window = any(_has_windows(part, reduced) for part in parts) or not core.is_whole
        if not reduced or (is_short and (parts or not is_computed) and (is_window or count <= _FEW)):
            taps = [dict(zip(reduced, tap, strict=True)) for tap in np.ndindex(*extents)]
            axis_strides = [(position, 1) for position in range(len(dims))]
            starts = [[tap.get(position, 0) for position in range(len(dims))] for tap in taps]
            terms = [core.reindex(core.shape, axis_strides, start).select(rest) for start in starts]
            result = self.combine(combiner, list(map(self._part, terms)) if reduced and is_computed else terms)
        else:
            result = self._merged(t.Reduce, tuple(core.shape[p] for p in rest), dtype, (core,), combiner, reduced).whole
        repeats = math.prod(view.shape[axis] for axis in axes if axis not in dims)
        if combiner == "add" and repeats != 1:
            factor = self.convert(self.number(repeats), dtype)  # wraps, as the sum itself would
            result = self.combine("mul", [result, factor.broadcast(result.shape)])
        return result.spread([kept.index(dims[position]) for position in rest], shape)

    def _part(self, view: View) -> View:
        """A slice of a map or a gather, computed from slices of its operands."""
        base = view.base
        parts = ((x.reindex(*view[1:]), _is_inlined(x, base)) for x in base.operands)
        operands = [self._part(part) if is_inlined else part for part, is_inlined in parts]
        return self._gathered(operands, base.axis_strides) if isinstance(base, t.Gather) else self.like(base, operands)

    def contraction(self, a: View, b: View, summed: int) -> View:
        """The sum of `a * b` over their last `summed` dims. The result lies in memory in the order of its dims."""
        rank, dtype = len(a.shape) - summed, dtypes.widened(a.dtype)
        dims = [dim for dim in range(rank) if a.axis_strides[dim] or b.axis_strides[dim]]
        inner = [dim for dim in long_dims(a.shape) if dim >= rank]
        sides = {(a.axis_strides[dim] is None, b.axis_strides[dim] is None) for dim in dims}
        own = math.prod(a.shape[dim] for dim in dims if not (a.axis_strides[dim] and b.axis_strides[dim]))
        each = own * math.prod(a.shape[rank:])  # multiply-adds for an item of the batch
        is_tiny = type(each) is int and each <= _MAX_TINY and each <= _FEW * own
        if is_tiny or not (dtypes.is_float(a.dtype) and a.size and inner and sides >= {(True, False), (False, True)}):
            terms = self.combine("mul", [self.convert(a, dtype), self.convert(b, dtype)])
            return self.reduce("add", terms, range(rank, len(a.shape)))
        operands = a.select(dims + inner), b.select(dims + inner)
        core = self._merged(t.Contraction, tuple(a.shape[dim] for dim in dims), dtype, operands)
        return core.whole.spread(dims, a.shape[:rank])

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        view = view.squeezed()
        if isinstance(view.base, t.Reshaped) and view.is_whole:
            view = view.base.operands[0]
        if not any(view.axis_strides):
            return view.select([]).broadcast(shape)
        if view.shape == squeeze(shape):
            return view.spread(long_dims(shape), shape)
        if view.is_whole and isinstance(view.base, t.Iota):
            return self.iota(shape)
        return shaped(self._merged(t.Reshaped, squeeze(shape), view.dtype, (view,)), shape)

    def dense(self, view: View, order: Sequence[int]) -> View:
        """The same values, which lie without gaps along the dims that it moves along, in this order."""
        dims = [dim for dim in order if view.axis_strides[dim]]
        core = view.select(dims)
        return self._merged(t.Reshaped, core.shape, view.dtype, (core,), True).whole.spread(dims, view.shape)

    def barrier(self, view: View, *after: View) -> View:
        if isinstance(view.base, t.Constant | t.Iota):
            return view
        base, waited_for = view.base, tuple(each.base.whole for each in after)
        return view._replace(base=self._merged(t.Barrier, base.shape, base.dtype, (base.whole, *waited_for)))

    def cumulative(self, combiner: Combiner, view: View, axis: int) -> View:
        if view.shape[axis] == 1:
            return view
        core, position = view.squeezed(), long_dims(view.shape).index(axis)
        return shaped(self._merged(t.Cumulative, core.shape, view.dtype, (core,), combiner, position), view.shape)

    def concat(self, shape: Sequence[int], dtype: DType, pieces: Sequence[tuple[View, IndexMap]]) -> View:
        """Zeros of `shape`, with each piece where its map says."""
        pieces = [piece for piece in pieces if piece[0].size]
        if not pieces:
            return self.filled(shape, 0, dtype)
        target = shaped(Tensor(squeeze(shape), dtype, ()), shape)
        regions = [target.reindex(view.shape, *where).squeezed() for view, where in pieces]
        if regions[0].is_whole:
            return pieces[0][0].squeezed().spread(long_dims(shape), shape)
        views = tuple(view.squeezed() for view, _ in pieces)
        maps = tuple(IndexMap(region.axis_strides, region.starts) for region in regions)
        return shaped(self._merged(t.Concat, squeeze(shape), dtype, views, maps), shape)

    def pad(self, view: View, widths: Sequence[tuple[int, int]]) -> View:
        shape = [size + before + after for size, (before, after) in zip(view.shape, widths, strict=True)]
        where = IndexMap(tuple((dim, 1) for dim in range(len(shape))), tuple(before for before, _ in widths))
        return self.concat(shape, view.dtype, [(view, where)])

    def gather(self, table: View, indices: Sequence[View]) -> View:
        """`table[indices]`, for indices of one shape that are known to be in range."""
        count, picked = len(indices), indices[0].shape
        shape, row = picked + table.shape[count:], squeeze(table.shape[count:])
        reads, width = typical_product(picked), typical_product(row)
        if len(row) == 1 and _MIN_ROW <= width <= reads / 16 and reads * width >= 2 * typical(table.size):
            # Narrow rows that are read again and again, such as a pixel's channels, are first laid side by side.
            table = self.dense(table, range(len(table.shape)))
        rows = table.select([None] * len(picked) + list(range(count, len(table.shape))), shape)
        moving = [
            (stride, index) for stride, index in zip(table.axis_strides, indices, strict=False) if stride is not None
        ]
        if not moving:
            return rows
        views = [rows] + [index.spread(range(len(picked)), shape) for _, index in moving]
        return self._gathered(views, tuple(stride for stride, _ in moving))

    def _gathered(self, views: Sequence[View], axis_strides: tuple[t.AxisStride, ...]) -> View:
        dims, rows = sorted(_varying_dims(views)), views[0]
        core = tuple(view.select(dims) for view in views)
        return self._merged(t.Gather, core[0].shape, rows.dtype, core, axis_strides).whole.spread(dims, rows.shape)

    def scatter(self, x: View, indices: Sequence[View], updates: View, mode: str) -> View:
        count, picked = len(indices), indices[0].shape
        if not updates.size:
            return x
        target = shaped(Tensor(squeeze(x.shape), x.dtype, ()), x.shape)
        rows = target.select([None] * len(picked) + list(range(count, len(x.shape))), updates.shape).squeezed()
        moving = [
            (stride[0], index)
            for stride, index in zip(target.axis_strides, indices, strict=False)
            if stride is not None
        ]
        spread = [index.spread(range(len(picked)), updates.shape).squeezed() for _, index in moving]
        everything = IndexMap(target.base.whole.axis_strides, target.starts)
        fields = (
            (x.squeezed(), updates.squeezed(), *spread),
            (everything,),
            mode,
            IndexMap(rows.axis_strides, rows.starts),
            tuple(a for a, _ in moving),
        )
        return shaped(self._merged(t.Scatter, squeeze(x.shape), x.dtype, *fields), x.shape)

    def update(self, x: View, part: View, like: Tensor, mode: str) -> View:
        """A copy of `x`, with `part` where `like`, a scatter or a concat of one piece, has its own."""
        assert isinstance(like, t.Concat)
        where, axes = (like.where, like.index_axes) if isinstance(like, t.Scatter) else (like.maps[0], ())
        everything = IndexMap(like.whole.axis_strides, like.whole.starts)
        return self._merged(
            t.Scatter, x.shape, x.dtype, (x, part, *like.operands[2:]), (everything,), mode, where, axes
        ).whole

    def like(self, tensor: Tensor, operands: Sequence[View]) -> View:
        """A map, a reduction or a contraction, of other operands."""
        if isinstance(tensor, t.Map):
            return self.map(lambda *_: tensor.expression, operands[0].shape, operands)
        if isinstance(tensor, t.Reduce):
            return self.reduce(tensor.combiner, operands[0], tensor.axes)
        return self.contraction(operands[0], operands[1], len(operands[0].shape) - len(tensor.shape))

    def as_tensor(self, view: View) -> Tensor:
        """`view` has no dims of size 1."""
        return view.base if view.is_whole else self._merged(t.Reshaped, view.shape, view.dtype, (view,))

    def output(self, view: View) -> t.Concat:
        core = view.squeezed()
        everything = IndexMap(tuple((dim, 1) for dim in range(len(core.shape))), (0,) * len(core.shape))
        pieces = ((core,), (everything,)) if view.size else ((), ())
        return self.fresh(t.Concat(core.shape, view.dtype, *pieces), pinned=True)

    def own_copies(self, views: Sequence[View]) -> list[View]:
        """Arrays that a loop may overwrite."""
        copies = list(map(self.output, views))
        for copy in copies:
            copy.overwritten = True
        return [copy.whole for copy in copies]


def _is_computed(view: View) -> bool:
    return view.is_whole and isinstance(view.base, t.Map | t.Gather)


def _is_inlined(view: View, reader: Tensor) -> bool:
    return _is_computed(view) and not (isinstance(reader, t.Gather) and view is reader.operands[0])


def _cheap_parts(tensor: Tensor) -> list[Tensor]:
    """The maps and gathers of its expression, if that could as well be computed apart for each tap. Else nothing."""
    parts = [tensor]
    for part in parts:
        if len(parts) > _MAX_REPEATED or (isinstance(part, t.Map) and part.expression.cost > 1):
            return []
        parts += [view.base for view in part.operands if _is_inlined(view, part)]
    return parts


def _has_windows(part: Tensor, taps: Sequence[int]) -> bool:
    """Whether the taps pick what it gathers, or go along the same axes of an operand as other dims do."""
    if isinstance(part, t.Gather):
        return not any(part.operands[0].axis_strides[dim] for dim in taps)
    axes = ([step and step[0] for step in view.axis_strides] for view in part.operands)
    return any(all(own[dim] is not None and own.count(own[dim]) > 1 for dim in taps) for own in axes)


def _varying_dims(views: Sequence[View]) -> list[int]:
    """The dims along which any view moves. They follow a computed operand's own order, so that it can be fused."""
    dims = [
        dim
        for dim, axis_strides in enumerate(zip(*[view.axis_strides for view in views], strict=True))
        if any(axis_strides)
    ]
    for view in views:
        if len(view.base.shape) == len(dims) > 1 and isinstance(view.base, _ORDERED):
            if view.is_whole:
                break
            order = view.select(dims).permutation
            if order is not None:
                return [dims[position] for position in order]
    return dims


def _pieces_by_region(tensor: Tensor) -> dict[tuple[Extents, IndexMap], View]:
    """Nothing, unless it is a concat."""
    if type(tensor) is not t.Concat:
        return {}
    return {(piece.shape, where): piece for piece, where in zip(tensor.operands, tensor.maps, strict=True)}


def _are_disjoint(a: View, b: View) -> bool:
    """Whether, along some axis of their base, one surely ends before the other begins, or they take turns."""
    for axis in range(len(a.base.shape)):
        (a_low, a_high), (b_low, b_high) = a.reach(axis), b.reach(axis)
        period = functools.reduce(gcd, (step for view in (a, b) for _, step in view.steps_along(axis)), 0)
        take_turns = type(period) is int and type(shift := a_low - b_low) is int and period and shift % period
        if take_turns or surely_less(a_high, b_low) or surely_less(b_high, a_low):
            return True
    return False
