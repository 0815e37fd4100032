"""Keeping an update to a small part of an array as cheap as that part, so that indexing in a loop takes linear time.

The gradient of an element or a slice is an array of zeros but for that part, and it is then added to a total. Here that
becomes a scatter into the total, which `copy_elision` does in place once the other readers of the old total have run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra, is_widening_sum
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.ir import dtypes, scalars
from anydiff.ir.scalars import Expression

_MIN_SPARSITY = 8  # the whole's size over the part's
_MAX_PARTS = 32  # of a term, or adding two long sums again and again would take quadratic time to plan


def _is_small(part: View | Tensor, whole: Tensor) -> bool:
    return _MIN_SPARSITY * typical(part.size) <= typical(whole.size)


def as_scatter(algebra: Algebra, build: Expression, shape: Sequence[int], operands: Sequence[View]) -> View | None:
    """The same as `algebra.map`, if it only adds or selects a small part."""
    if not any(isinstance(view.base, t.Concat) for view in operands):
        return None
    views = [view.broadcast(shape) for view in operands]
    expression = build(*[scalars.operand(number, view.dtype) for number, view in enumerate(views)])
    if is_widening_sum(expression) and dtypes.is_float(expression.dtype):
        total, term = views
        added = _added(algebra, total, term)
        return added or (_added(algebra, term, total) if total.dtype == term.dtype else None)
    return _selected(algebra, *views) if build is scalars.select else None


def _selected(algebra: Algebra, mask: View, chosen: View, other: View) -> View | None:
    """`where(mask, chosen, other)`, if the mask is true in one small box."""
    box = mask.base
    if mask.permutation is None or not _is_one_piece(box) or not box.operands[0].scalar:
        return None
    whole = _as_base_of(chosen, mask)
    if whole.is_whole and _is_one_piece(whole.base) and _region(whole.base) == _region(box):
        part = whole.base.operands[0]
    else:
        part = whole.reindex(box.operands[0].shape, *box.maps[0])
    if other.scalar is not None and other.scalar == 0 and not np.signbit(other.scalar):
        return algebra.concat(box.shape, part.dtype, [(part, box.maps[0])]).reindex(*mask[1:])
    return algebra.update(_as_base_of(other, mask), part, box, "set").reindex(*mask[1:])


def as_piece(view: View) -> View:
    """If it shows just the part of an array of zeros that holds something, what was put there."""
    box = view.base
    if not _is_one_piece(box) or view.squeezed()[1:] != (box.operands[0].shape, *box.maps[0]):
        return view
    return box.operands[0].spread(t.long_dims(view.shape), view.shape)


def _is_one_piece(tensor: Tensor) -> TypeGuard[t.Concat]:
    return type(tensor) is t.Concat and len(tensor.operands) == 1 and _is_small(tensor.operands[0], tensor)


def _region(concat: t.Concat) -> object:
    return concat.operands[0].shape, concat.maps


def _as_base_of(view: View, model: View) -> View:
    """With its dims in the order of the base of `model`, which has the same shape."""
    return view.select(model.permutation or ())


def _added(algebra: Algebra, total: View, term: View) -> View | None:
    """`total + term`, if the term is zeros with some small parts added."""
    parts, rest = list[tuple[View, View]](), term
    while isinstance(base := rest.base, t.Scatter) and rest.permutation is not None and len(parts) < _MAX_PARTS:
        if base.mode != "add" or not _is_small(base.operands[1], base):
            return None
        parts.append((rest, base.operands[1]))
        rest = base.operands[0].reindex(*rest[1:])
    if _is_one_piece(rest.base) and rest.permutation is not None:
        parts.append((rest, rest.base.operands[0]))
    elif not parts or rest.scalar != 0:
        return None
    for where, part in reversed(parts):
        updated = algebra.update(_as_base_of(total, where), algebra.convert(part, total.dtype), where.base, "add")
        total = updated.reindex(*where[1:])
    return total


def read_before_updates(tensors: Sequence[Tensor]) -> tuple[list[Tensor], set[Tensor]]:
    """Has small reads of an array that a scatter replaces be stored, so that none is left until after the scatter.

    Returns the tensors with the copies that this takes, and those to store.
    """
    replaced = {x.operands[0].base for x in tensors if isinstance(x, t.Scatter) and _is_small(x.operands[1], x)}
    result, stored, copies = list[Tensor](), set[Tensor](), dict[View, View]()
    for tensor in tensors:
        operands = list(tensor.operands)
        for position, view in enumerate(operands):
            if view.base not in replaced or isinstance(tensor, t.Compound | t.Barrier):
                continue
            dims = [dim for dim, stride in enumerate(view.axis_strides) if stride]
            core = view.select(dims)
            if isinstance(tensor, t.Gather) and position == 0:
                stored.update([tensor] if _is_small(tensor, view.base) else ())
            elif _is_small(core, view.base):
                if core not in copies:
                    result.append(t.copy_of(core, tensor))
                    stored.add(result[-1])
                    copies[core] = result[-1].whole
                operands[position] = copies[core].spread(dims, view.shape)
        tensor.operands = tuple(operands)
        result.append(tensor)
    return result, stored
