"""A real Fourier transform of which only the lowest frequencies are read, or are not 0, as a small matrix product."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import Number, least, most
from anydiff.executors.compiler.tensors import Block, Tensor, View
from anydiff.ir import dtypes, scalars
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import IndexMap
from anydiff.ir.scalars import Scalar

_MAX_FREQUENCIES = 32  # beyond, the product costs more than the fast transform
_MAX_DEPTH = 8  # of the maps and concats that are looked through

_Readers = Mapping[Tensor, Sequence[tuple[Tensor, View]]]


def prune_transforms(block: Block, algebra: Algebra) -> None:
    calls = [x for x in t.reachable(block)[0] if isinstance(x, t.HostCall) and _kind(x) in ("rfft", "irfft")]
    for call in calls:
        algebra.scope, algebra.origin = block.scope, call.origin
        if call.results[0].size and not dtypes.is_narrow(call.results[0].dtype):
            found = _few_read(block, algebra, call) if _kind(call) == "rfft" else _few_given(algebra, call)
            if found:
                t.redirect(block, {old: algebra.as_tensor(new.squeezed()) for old, new in found.items()})


def _kind(call: t.HostCall) -> str | None:
    node = call.instruction.node
    return node.attributes["kind"] if node.spec.builtin and node.op.name == "fast_dft" else None


def _are_few(frequencies: float, length: Number) -> bool:
    return frequencies <= min(_MAX_FREQUENCIES, least(length) // 4)


def _waves(algebra: Algebra, count: int, length: Number, dtype: DType) -> View:
    """The transform's matrix, as (frequencies, 2, points)."""
    shape = (count, 2, length)
    places = [algebra.iota((size,)).spread([dim], shape) for dim, size in enumerate(shape)]

    def wave(k: Scalar, part: Scalar, j: Scalar, n: Scalar, turn: Scalar) -> Scalar:
        angle = (k * j % n).astype(dtypes.float64) / n.astype(dtypes.float64) * turn
        return scalars.select(part.equals(0), scalars.call("cos", angle), -scalars.call("sin", angle)).astype(dtype)

    return algebra.map(wave, shape, [*places, algebra.number(length), algebra.filled((), math.tau, dtypes.float64)])


def _first(view: View, dim: int, count: int) -> View:
    shape = [count if each == dim else size for each, size in enumerate(view.shape)]
    return view.select(range(len(shape)), shape)


def _dim_along(view: View, axis: int) -> int | None:
    """The view's one dim that goes along the base's `axis` from its start."""
    dims = [dim for dim, step in enumerate(view.axis_strides) if step and step[0] == axis]
    is_plain = len(dims) == 1 and view.axis_strides[dims[0]] == (axis, 1) and view.starts[axis] == 0
    return dims[0] if is_plain else None


def _few_read(block: Block, algebra: Algebra, call: t.HostCall) -> dict[Tensor, View]:
    (x,), (result,), readers = call.operands, call.results, defaultdict[Tensor, list[tuple[Tensor, View]]](list)
    for tensor in t.reachable(block)[0]:
        for view in tensor.operands:
            readers[view.base].append((tensor, view))
    *batch, length, _ = x.shape
    axes: dict[Tensor, int] = {result: len(result.shape) - 2}
    count = max(_read_along(result, readers, axes, _MAX_DEPTH), 2)
    if not _are_few(count, length):
        return {}
    shape, rank = (*batch, int(count), 2, length), len(batch)
    rows = x.select([*range(rank), None, None, rank], shape)
    waves = _waves(algebra, int(count), length, x.dtype).broadcast(shape)
    found: dict[Tensor, View] = {result: algebra.contraction(rows, waves, 1).squeezed()}
    for tensor in t.in_order(axes.keys() - {result}):
        operands = [_first(view, axes[tensor], int(count)) for view in tensor.operands]
        moved = [found[view.base].reindex(*view[1:]) if view.base in found else view for view in operands]
        found[tensor] = algebra.like(tensor, moved)
    return found


def _read_along(tensor: Tensor, readers: _Readers, axes: dict[Tensor, int], depth: int) -> float:
    """How far along its axis in `axes` the tensor is read. Maps that only hand all of it on are added to those."""
    axis, furthest = axes[tensor], 0.0
    for reader, view in readers[tensor]:
        end, dim = most(view.reach(axis)[1] + 1), _dim_along(view, axis)
        if end > _MAX_FREQUENCIES and depth and isinstance(reader, t.Map) and dim is not None:
            is_agreed = axes.setdefault(reader, dim) == dim
            furthest = max(furthest, _read_along(reader, readers, axes, depth - 1) if is_agreed else math.inf)
        else:
            furthest = max(furthest, end)
    return furthest


def _few_given(algebra: Algebra, call: t.HostCall) -> dict[Tensor, View]:
    (x,), (*batch, length, _) = call.operands, call.shapes[0]
    rank = len(batch)
    count = max(_support(x, rank, _MAX_DEPTH), 2)
    if not _are_few(count, length):
        return {}
    given = _truncated(algebra, x, rank, int(count), _MAX_DEPTH)
    frequencies = algebra.iota((int(count),)).spread([rank], given.shape)
    mirrored = algebra.map(lambda v, k: scalars.select(k.equals(0), v, v + v), given.shape, [given, frequencies])
    shape = (*batch, length, int(count), 2)
    waves = _waves(algebra, int(count), length, x.dtype).select([2, 0, 1]).broadcast(shape)
    return {
        call.results[0]: algebra.contraction(mirrored.select([*range(rank), None, rank, rank + 1], shape), waves, 2)
    }


def _pieces(concat: t.Concat, axis: int) -> list[tuple[View, IndexMap, int]] | None:
    """Each with its dim along `axis`, if all begin at the start of that."""
    dims = [
        _dim_along(View(concat, x.shape, *where), axis) for x, where in zip(concat.operands, concat.maps, strict=True)
    ]
    return None if None in dims else list(zip(concat.operands, concat.maps, dims, strict=True))  # type: ignore[arg-type]


def _axis_of(view: View, dim: int) -> int | None:
    step = view.axis_strides[dim]
    return step[0] if step and _dim_along(view, step[0]) == dim else None


def _support(view: View, dim: int, depth: int) -> float:
    """From here on along `dim`, the view is 0."""
    base, axis, whole = view.base, _axis_of(view, dim), most(view.shape[dim])
    if axis is None or not depth:
        return 0 if view.scalar == 0 else whole
    if type(base) is t.Concat and (pieces := _pieces(base, axis)):
        return min(whole, max(_support(piece, own, depth - 1) for piece, _, own in pieces))
    if isinstance(base, t.Map) and all(argument.op == "operand" for argument in base.expression.arguments):
        parts = [_support(base.operands[argument.value], axis, depth - 1) for argument in base.expression.arguments]
        found = {"+": max(parts), "-": max(parts), "*": min(parts), "/": parts[0]}
        return min(whole, found.get(base.expression.op, whole))
    return whole


def _truncated(algebra: Algebra, view: View, dim: int, count: int, depth: int) -> View:
    """The first `count` along `dim`, without the rest being made."""
    base, axis = view.base, _axis_of(view, dim)
    if least(view.shape[dim]) <= count:
        return view
    first = _first(view, dim, count)
    if axis is not None and depth and isinstance(base, t.Map):
        return algebra.like(base, [_truncated(algebra, x, axis, count, depth - 1) for x in base.operands]).reindex(
            *first[1:]
        )
    pieces = _pieces(base, axis) if axis is not None and depth and type(base) is t.Concat else None
    if axis is None or not pieces or any(least(x.shape[own]) <= count < most(x.shape[own]) for x, _, own in pieces):
        return first
    kept = [(_truncated(algebra, piece, own, count, depth - 1), where) for piece, where, own in pieces]
    return algebra.concat(_first(base.whole, axis, count).shape, base.dtype, kept).reindex(*first[1:])
