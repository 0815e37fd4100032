"""Summing an outer product without forming it.

A dense layer's gradient for one example is `x[:, None] * dy`. Its squared norm is then that of `x` times that of `dy`,
and a weighted sum over the examples is one matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import typical, typical_product
from anydiff.executors.compiler.tensors import AxisStride, View
from anydiff.ir import dtypes

_MIN_EXPANSION, _MIN_SIZE = 8, 4096
_MAX_FACTORS = 8


def factorised(algebra: Algebra, result: View) -> View:
    """`result`, in a cheaper way if it is such a sum."""
    total = result.base
    if not (isinstance(total, t.Reduce) and total.combiner == "add" and dtypes.is_float(total.dtype)):
        return result
    (terms,), factors = total.operands, list[View]()
    summed = [dim in total.axes for dim in range(len(terms.shape))]
    pending = [terms] * (typical(terms.size) >= _MIN_SIZE)
    while pending and len(factors) + len(pending) <= _MAX_FACTORS:
        view = pending.pop()
        if parts := _unmerged_sizes(view):
            summed = [flag for flag, sizes in zip(summed, parts, strict=True) for _ in sizes]
            factors, pending = ([_split(each, parts) for each in group] for group in (factors, [*pending, view]))
        elif own := _factors_of(algebra, view):
            pending += own
        else:
            factors.append(view)
    if pending or not factors or _MIN_EXPANSION * max(map(_footprint, factors)) > typical(terms.size):
        return result
    found = _summed(algebra, factors, {dim for dim, flag in enumerate(summed) if flag})
    if found is None:
        return result
    return algebra.reshape(algebra.convert(found, total.dtype), total.shape).reindex(*result[1:])


def _dims(view: View) -> frozenset[int]:
    return frozenset(dim for dim, stride in enumerate(view.axis_strides) if stride)


def _footprint(view: View) -> int:
    return typical_product(view.shape[dim] for dim in _dims(view))


def _factors_of(algebra: Algebra, view: View) -> list[View]:
    if not isinstance(view.base, t.Map):
        return []
    expression, operands = view.base.expression, [each.reindex(*view[1:]) for each in view.base.operands]
    if any(argument.op != "operand" for argument in expression.arguments):
        return []
    own = [operands[argument.value] for argument in expression.arguments]
    if expression.op == "/" and _MIN_EXPANSION * _footprint(own[1]) <= _footprint(own[0]):
        return [own[0], algebra.map(lambda x: 1 / x, view.shape, own[1:])]
    return own if expression.op == "*" else []


def _unmerged_sizes(view: View) -> list[Sequence[int]]:
    """For each dim, the sizes that it was merged from, if the view shows all of a reshaped map. Otherwise nothing."""
    base = view.base
    if not isinstance(base, t.Reshaped) or not isinstance(base.operands[0].base, t.Map):
        return []
    runs, left = list[list[int]](), list(base.operands[0].shape)
    for size in base.shape:
        runs.append([])
        while left and typical_product(runs[-1]) < typical(size):
            runs[-1].append(left.pop(0))
        if math.prod(runs[-1]) != size:
            return []
    if view.select(sorted(_dims(view))).permutation is None:
        return []
    return [runs[step[0]] if step else [size] for size, step in zip(view.shape, view.axis_strides, strict=True)]


def _split(view: View, parts: Sequence[Sequence[int]]) -> View:
    shape = [size for sizes in parts for size in sizes]
    if _unmerged_sizes(view) == parts:
        firsts = {step[0]: sum(map(len, parts[:dim])) for dim, step in enumerate(view.axis_strides) if step}
        lengths = {step[0]: len(parts[dim]) for dim, step in enumerate(view.axis_strides) if step}
        dims = [firsts[axis] + n for axis in sorted(firsts) for n in range(lengths[axis])]
        return view.base.operands[0].spread(dims, shape)
    steps: list[AxisStride] = [(dim, math.prod(x[n + 1 :])) for dim, x in enumerate(parts) for n in range(len(x))]
    return view.reindex(shape, steps)


def _summed(algebra: Algebra, factors: Sequence[View], summed: set[int]) -> View | None:
    """Factors that share no summed dim are summed apart. Their totals are float64, so that they cannot overflow."""
    shape = factors[0].shape
    kept, groups = [dim for dim in range(len(shape)) if dim not in summed], list[list[View]]()
    for factor in factors:
        joined = [group for group in groups if any(_dims(factor) & _dims(other) & summed for other in group)]
        groups = [group for group in groups if group not in joined] + [[factor, *(x for g in joined for x in g)]]
    totals = []
    for group in groups:
        spans = {span for span in map(_dims, group) if not any(span < other for other in map(_dims, group))}
        inner = sorted(summed & frozenset[int]().union(*spans))
        views, (first, *others) = [view.select(kept + inner) for view in group], sorted(spans, key=sorted)
        if not others:
            terms = algebra.combine("mul", [algebra.convert(view, dtypes.float64) for view in views])
            totals.append(algebra.reduce("add", terms, range(len(kept), len(terms.shape))))
            continue
        sides = [[x for x, old in zip(views, group, strict=True) if (_dims(old) <= first) == side] for side in (1, 0)]
        if len(others) > 1 or not first & others[0] >= set(inner):
            return None
        a, b = (algebra.combine("mul", side) for side in sides)
        totals.append(algebra.contraction(a, b, len(inner)))
    if len(totals) == 1:
        return totals[0]
    return algebra.combine("mul", [algebra.convert(total, dtypes.float64) for total in totals])
