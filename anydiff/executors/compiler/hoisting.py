"""Taking sums out of a scan. A weight's gradient is then one product over all of the trips, not one in each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import COMBINE, Algebra
from anydiff.executors.compiler.tensors import Tensor, View

_MOST_TERMS = 16
_MOST_GROWTH = 4  # of what is kept for each trip


def summed_terms(
    carries: Sequence[View], results: Sequence[View], checks: Sequence[Tensor], kept: int
) -> dict[int, list[View]]:
    """The carries that a trip only adds products and sums to, with those terms.

    `results` are the next carries and then the stacked values. `kept` counts the elements of a trip's items.
    """
    found = {n: terms for n, carry in enumerate(carries) if (terms := _terms(results[n], carry))}
    if not found:
        return found
    roots = [*checks, *(view.base for n, view in enumerate(results) if n not in found)]
    roots += [term.base for terms in found.values() for term in terms]
    read = set(t.reachable(t.Block(carries[0].base.scope, [], roots))[0])
    limit = _MOST_GROWTH * (kept + sum(view.size for view in results[len(carries) :]))
    return {
        n: terms
        for n, terms in found.items()
        if carries[n].base not in read and all(view.base.size <= limit for term in terms for view in term.base.operands)
    }


def _terms(result: View, carry: View) -> list[View]:
    pending, terms, scope = [result], list[View](), carry.base.scope
    while pending and len(terms) + len(pending) <= _MOST_TERMS:
        view = pending.pop()
        base = view.base
        if isinstance(base, t.Map) and base.scope is scope and base.expression == COMBINE["add"]:
            pending += [operand.reindex(*view[1:]) for operand in base.operands]
        else:
            terms.append(view)
    if pending or terms.count(carry) != 1:
        return []
    terms.remove(carry)
    sums = (isinstance(v.base, t.Product) or (isinstance(v.base, t.Fold) and v.base.combiner == "add") for v in terms)
    return terms if all(sums) and all(term.base.scope is scope for term in terms) else []


def over_trips(algebra: Algebra, term: View, stack_of: Callable[[Tensor], View]) -> View:
    """The sum of `term` over the trips. `stack_of` gives a tensor's values in all of them."""
    base = term.base
    if isinstance(base, t.Fold):
        (view,) = base.operands
        total = algebra.fold("add", widened(view, 0, stack_of(view.base)), [0, *(axis + 1 for axis in base.axes)])
    else:
        a, b = (widened(view, len(base.shape), stack_of(view.base)) for view in base.operands)
        total = algebra.product(a, b, len(a.shape) - len(base.shape))
    return total.reindex(*term[1:])


def widened(view: View, dim: int, stack: View) -> View:
    """`view` in all of the trips, which become its `dim`. `stack` has its base's values."""
    walks = [None if walk is None else (walk[0] + 1, walk[1]) for walk in view.walks]
    shape = (*view.shape[:dim], stack.shape[0], *view.shape[dim:])
    return stack.reindex(shape, [*walks[:dim], (0, 1), *walks[dim:]], (0, *view.starts))
