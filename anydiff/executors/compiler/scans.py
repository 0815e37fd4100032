"""A scan as a `ScanOrWhile` that stacks no value twice, and leaves out what can be done before or after it."""

from __future__ import annotations

from collections.abc import Container, Sequence

from anydiff.executors.compiler import hoisting
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.residuals import SavedResiduals
from anydiff.executors.compiler.tensors import Block, Tensor, View, long_dims, shaped, squeeze
from anydiff.ir import dtypes


class Scan:
    """It is made and closed in its body's scope, and finished in the scope outside."""

    def __init__(self, algebra: Algebra, first: Sequence[View], sequences: Sequence[View], trips: int) -> None:
        self._algebra, self._scope, self._first, self._trips = algebra, algebra.scope, first, trips
        shapes = [*(view.shape for view in first), *(view.shape[1:] for view in sequences)]
        inputs = [algebra.input(shape, view.dtype) for shape, view in zip(shapes, [*first, *sequences], strict=True)]
        self.arguments = list(map(shaped, inputs, shapes))
        self._carries = inputs[: len(first)]
        # A tensor's stack has its values in all of the trips.
        self._items: dict[Tensor, View] = {
            item: view.select([0, *(dim + 1 for dim in long_dims(view.shape[1:]))])
            for item, view in zip(inputs[len(first) :], sequences, strict=True)
        }

    def close(
        self, results: Sequence[View], checks: list[Tensor], residuals: SavedResiduals, skipped: Container[str]
    ) -> None:
        """`results` are the next carries, and then the values to stack."""
        count = len(self._first)
        self._results = results = results if "residuals" in skipped else residuals.reuse(results, checks, self._items)
        carries = [] if "hoisting" in skipped else self.arguments[:count]
        self._sums = hoisting.summed_terms(carries, results, checks, sum(x.size for x in self._items))
        self._kept = [n for n in range(count) if n not in self._sums]
        factors = [view.base.whole for terms in self._sums.values() for term in terms for view in term.base.operands]
        wanted = [v for v in (*results[count:], *factors) if v.base.scope is self._scope and v.base not in self._items]
        whole = {view.base for view in wanted if view.permutation is not None}
        self._with_history = [n for n in self._kept if not whole.isdisjoint(self._ends(n))]
        covered, self._stacked = {base for n in self._with_history for base in self._ends(n)}, list[View]()
        for view in wanted:
            if view.base not in covered and view not in self._stacked:
                self._stacked.append(view)
                covered.update([view.base] if view.permutation is not None else ())
        outputs = [*(results[n] for n in self._kept), *self._stacked]
        self._body = Block(self._scope, list(map(self._algebra.output, outputs)), checks)

    def _ends(self, n: int) -> list[Tensor]:
        """The tensors whose values a carry's history holds: the carry, and its next value."""
        after = self._results[n]
        return [self._carries[n], *([after.base] if after.permutation is not None else ())]

    def finish(self, reverse: bool, residuals: SavedResiduals) -> tuple[t.ScanOrWhile, list[View]]:
        algebra, trips, count = self._algebra, self._trips, len(self._first)
        inner, outer = t.reachable(self._body)
        items = [item for item in inner if isinstance(item, t.Input) and item in self._items]
        starts = algebra.own_copies([self._first[n] for n in self._kept])
        operands = (*starts, *(self._items[item] for item in items), *(tensor.whole for tensor in outer))
        carries = [self._carries[n] for n in self._kept]
        loop = t.ScanOrWhile((), dtypes.bool_, operands, [carries], items, self._body, None, trips, reverse)
        loop.with_history = [self._kept.index(n) for n in self._with_history]
        algebra.fresh(loop, pinned=True)

        def result(like: View, *rows: int) -> View:
            loop.results.append(algebra.fresh(t.Result(squeeze((*rows, *like.shape)), like.dtype, (loop.whole,))))
            return shaped(loop.results[-1], (*rows, *like.shape))

        found, stacks = dict[int, View](), dict[View, View]()
        for n in self._kept:
            carry = self.arguments[n]
            if n not in self._with_history:
                found[n] = result(carry)
                continue
            history = result(carry, trips + 1)
            stacks[carry] = _rows(history, int(reverse), trips)
            stacks[self._results[n]] = _rows(history, int(not reverse), trips)
            found[n] = _rows(history, 0 if reverse else trips, 1).select(range(1, len(history.shape)))
        stacks.update((view, result(view, trips)) for view in self._stacked)
        own = {
            view.base: stack.select([0, *(dim + 1 for dim in order)])
            for view, stack in stacks.items()
            if view.base.scope is self._scope and (order := view.permutation) is not None
        }
        residuals.record(loop, own)

        def stack_of(tensor: Tensor) -> View:
            if tensor.scope is not self._scope:
                return tensor.whole.broadcast((trips, *tensor.shape))
            return self._items.get(tensor) or own[tensor]

        for n, terms in self._sums.items():
            first = self._first[n]  # it may be wider than the terms
            summed = algebra.combine("add", [hoisting.over_trips(algebra, term, stack_of) for term in terms])
            summed = algebra.convert(summed, first.dtype)
            found[n] = summed if first.scalar == 0 else algebra.combine("add", [first, summed])
        ys = [stacks.get(view) or hoisting.widened(view, 0, stack_of(view.base)) for view in self._results[count:]]
        return loop, [found[n] for n in range(count)] + ys


def _rows(view: View, first: int, count: int) -> View:
    dims = range(len(view.shape))
    return view.reindex((count, *view.shape[1:]), [(dim, 1) for dim in dims], [first])
