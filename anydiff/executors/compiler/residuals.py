"""Saved residuals: a scan stacks its costly values for a later scan that would recompute them, as derivatives do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.ir.attributes import key_of

_MIN_COST = 12  # of computing an element, for saving it to be cheaper
_MAX_GROWTH = 2  # of what the later scan reads and stacks in each trip
_COMPUTED = (t.Map, t.Gather, t.Reduce, t.Contraction, t.Reshaped, t.Cumulative, t.Concat, t.HostCall, t.Result)


class SavedResiduals:
    """The scans of one scope. A value's *original* is the first tensor that is equal to it at every index."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._originals: dict[Tensor, Tensor] = {}
        self._by_recipe: dict[Hashable, Tensor] = {}
        self._makers: dict[Tensor, tuple[t.ScanOrWhile, Tensor]] = {}  # these two by original
        self._stacks: dict[Tensor, View] = {}

    def reuse(self, results: Sequence[View], checks: Sequence[Tensor], items: dict[Tensor, View]) -> list[View]:
        """The results of the body that is being lowered, with new `items` in place of what it need not compute."""
        for item, stack in items.items():
            self._originals[item] = self._by_recipe.setdefault(stack, item)
        tensors = t.reachable(t.Block(self._algebra.scope, [], [*checks, *(view.base for view in results)]))[0]
        for tensor in tensors:
            if isinstance(tensor, _COMPUTED):
                self._originals[tensor] = self._by_recipe.setdefault(self._recipe(tensor), tensor)
        if any(map(t.blocks_of, tensors)):  # those read these tensors too
            return list(results)
        chosen = self._worth_keeping(tensors, results)
        added = sum(tensor.size for tensor in chosen if self._originals[tensor] not in self._stacks)
        if typical(added) > _MAX_GROWTH * typical(
            sum(item.size for item in items) + sum(view.size for view in results)
        ):
            return list(results)
        stand_ins = {tensor: self._algebra.input(tensor.shape, tensor.dtype) for tensor in chosen}
        for tensor, item in stand_ins.items():
            self._originals[item] = self._originals[tensor]
            items[item] = self._stack(self._originals[tensor])

        def replaced(view: View) -> View:
            return view._replace(base=stand_ins[view.base]) if view.base in stand_ins else view

        for tensor in tensors:
            tensor.operands = tuple(map(replaced, tensor.operands))
        return list(map(replaced, results))

    def record(self, loop: t.ScanOrWhile, stacks: Mapping[Tensor, View]) -> None:
        """Offer a finished scan's values to later ones. It has `stacks` of some already."""
        for tensor in t.reachable(loop.body)[0]:
            if isinstance(tensor, _COMPUTED) and tensor in self._originals:
                self._makers.setdefault(self._originals[tensor], (loop, tensor))
        for tensor, stack in stacks.items():
            self._note_stack(self._originals.get(tensor, tensor), stack)

    def _note_stack(self, original: Tensor, stack: View) -> None:
        self._by_recipe[stack] = original
        self._stacks.setdefault(original, stack)

    def _stack(self, original: Tensor) -> View:
        if original not in self._stacks:
            loop, tensor = self._makers[original]
            output = self._algebra.output(tensor.whole)
            output.scope, output.origin = loop.body.scope, tensor.origin
            result = self._algebra.fresh(t.Result(t.squeeze((loop.trips, *tensor.shape)), tensor.dtype, (loop.whole,)))
            loop.body.outputs.append(output)
            loop.results.append(result)
            self._note_stack(original, t.shaped(result, (loop.trips, *tensor.shape)))
        return self._stacks[original]

    def _recipe(self, tensor: Tensor) -> Hashable:
        operands = tuple(view._replace(base=self._originals.get(view.base, view.base)) for view in tensor.operands)
        if isinstance(tensor, t.Result):
            return operands, tensor.operands[0].base.results.index(tensor)  # type: ignore[attr-defined]
        if isinstance(tensor, t.HostCall):
            node = tensor.instruction.node
            is_pure = node.spec.builtin and not node.regions and not node.spec.traits.runs_programs
            return (node.op, operands, key_of(tuple(node.attributes.values()))) if is_pure else tensor
        names = (field.name for field in dataclasses.fields(tensor) if field.init and field.name != "operands")
        return type(tensor), operands, *(getattr(tensor, name) for name in names)

    def _worth_keeping(self, tensors: Sequence[Tensor], results: Sequence[View]) -> list[Tensor]:
        recomputed = {x for x in tensors if isinstance(x, _COMPUTED) and self._originals[x] in self._makers}
        needed = {view.base for x in tensors if x not in recomputed for view in x.operands}
        needed.update(view.base for view in results)
        costs, chosen = dict[Tensor, float](), list[Tensor]()
        for tensor in (x for x in tensors if x in recomputed):
            cost = _cost(tensor) + sum(costs.get(base, 0) for base in {view.base for view in tensor.operands})
            if isinstance(tensor, t.Gather | t.Map):  # saving a few elements may make the whole's stack needless
                cost += sum(typical(x.base.size) for x in tensor.operands if _is_mostly_unread(x, tensor))
            min_cost = 1 if self._originals[tensor] in self._stacks else _MIN_COST
            if tensor in needed and not isinstance(tensor, t.HostCall) and cost > min_cost * typical(tensor.size):
                chosen.append(tensor)
            else:
                costs[tensor] = cost
        return chosen


def _is_mostly_unread(view: View, reader: Tensor) -> bool:
    is_item = isinstance(view.base, t.Input) and view.base.scope is reader.scope
    return is_item and typical(view.base.size) > _MIN_COST * typical(reader.size)


def _cost(tensor: Tensor) -> float:
    if isinstance(tensor, t.HostCall):
        return math.inf
    if isinstance(tensor, t.Map):
        return tensor.expression.cost * typical(tensor.size)
    return 0 if isinstance(tensor, t.Reshaped) else max((typical(view.size) for view in tensor.operands), default=0)
