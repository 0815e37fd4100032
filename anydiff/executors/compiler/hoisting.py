"""Taking sums out of a scan. A weight's gradient is then one contraction over all of the trips, not one in each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra, is_widening_sum
from anydiff.executors.compiler.expressions import combination
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.ir import dtypes

_MAX_TERMS = 16
_MAX_GROWTH = 4  # the largest operand that may be stacked, over what a trip reads and stacks already


def summed_terms(
    carries: Sequence[View], results: Sequence[View], checks: Sequence[Tensor], kept: int
) -> dict[int, list[View]]:
    """The carries to which a trip only adds contractions and sums, with those terms.

    `results` are the next carries and then the stacked values. `kept` counts the elements of a trip's items.
    """
    found = {n: terms for n, carry in enumerate(carries) if (terms := _terms(results[n], carry))}
    if not found:
        return found
    roots = [*checks, *(view.base for n, view in enumerate(results) if n not in found)]
    roots += [term.base for terms in found.values() for term in terms]
    read = set(t.reachable(t.Block(carries[0].base.scope, [], roots))[0])
    limit = _MAX_GROWTH * typical(kept + sum(view.size for view in results[len(carries) :]))
    return {
        n: terms
        for n, terms in found.items()
        if carries[n].base not in read
        and all(typical(view.base.size) <= limit for term in terms for view in term.base.operands)
    }


def _terms(result: View, carry: View) -> list[View]:
    pending, terms, scope = [result], list[View](), carry.base.scope
    while pending and len(terms) + len(pending) <= _MAX_TERMS:
        view = pending.pop()
        base = view.base
        if isinstance(base, t.Map) and base.scope is scope and is_widening_sum(base.expression):
            pending += [each.reindex(*view[1:]) for each in base.operands]
        else:
            terms.append(view)
    if pending or terms.count(carry) != 1:
        return []
    terms.remove(carry)
    return terms if all(_is_sum(term.base) and term.base.scope is scope for term in terms) else []


def _is_sum(tensor: Tensor) -> bool:
    """An outer product is a weight's gradient for a batch of one."""
    if isinstance(tensor, t.Map):
        is_product = tensor.expression is combination("mul", tensor.dtype) and dtypes.is_float(tensor.dtype)
        return is_product and not any(all(view.axis_strides) for view in tensor.operands)
    return isinstance(tensor, t.Contraction) or (isinstance(tensor, t.Reduce) and tensor.combiner == "add")


def over_trips(algebra: Algebra, term: View, stack_of: Callable[[Tensor], View]) -> View:
    """The sum of `term` over the trips. `stack_of` gives a tensor's values in all of them."""
    base = term.base
    if isinstance(base, t.Reduce):
        (view,) = base.operands
        summed = algebra.reduce("add", widened(view, 0, stack_of(view.base)), [0, *(axis + 1 for axis in base.axes)])
    else:
        a, b = (widened(view, len(base.shape), stack_of(view.base)) for view in base.operands)
        summed = algebra.contraction(a, b, len(a.shape) - len(base.shape))
    return summed.reindex(*term[1:])


def widened(view: View, dim: int, stack: View) -> View:
    """`view` in all of the trips, which become its `dim`. `stack` has its base's values."""
    axis_strides = [None if stride is None else (stride[0] + 1, stride[1]) for stride in view.axis_strides]
    shape = (*view.shape[:dim], stack.shape[0], *view.shape[dim:])
    return stack.reindex(shape, [*axis_strides[:dim], (0, 1), *axis_strides[dim:]], (0, *view.starts))
