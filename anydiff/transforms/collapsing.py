"""A sum over the examples, taken as early as it can be: before each op that is linear in what differs between them.

In a Laplacian the examples are the directions. A linear layer then does one product for the sum of all second
derivatives, and not one for each (Li et al., arXiv 2307.08214; Dangel et al., arXiv 2505.13644).
"""

from __future__ import annotations

from collections.abc import Sequence

from anydiff.ir import Builder, Size, Variable, dtypes, forms
from anydiff.ir.node import Node
from anydiff.ir.variable import is_literal, serial_of, stored_array
from anydiff.transforms.batching import Batcher
from anydiff.transforms.examples import Value

# The inputs in which each is linear, all together. The others must be shared.
_LINEAR: dict[str, list[Sequence[int]]] = {"add": [(0, 1)], "subtract": [(0, 1)], "negative": [(0,)], "where": [(1, 2)]}
_LINEAR |= {"multiply": [(0,), (1,)], "divide": [(0,)], "solve": [(1,)], "triangular_solve": [(1,)], "fast_dft": [(0,)]}


def _linear_inputs(node: Node) -> Sequence[Sequence[int]]:
    form = node.spec.traits.form
    if isinstance(form, forms.MatMul | forms.Convolution):
        return [(0,), (1,)]
    if isinstance(form, forms.Place):
        return [range(len(node.inputs))]
    if isinstance(form, forms.Scatter) and node.attributes["mode"] in ("set", "add"):
        return [(0, len(node.inputs) - 1)]
    is_sum = isinstance(form, forms.Reduce | forms.Cumulative) and form.combiner == "add"
    if is_sum or isinstance(form, forms.View | forms.Reshape | forms.Gather | forms.OverlapAdd):
        return [(0,)]
    return _LINEAR.get(node.op.name, ()) if node.spec.builtin else ()


class Collapser(Batcher):
    def __init__(self, sd: Builder, size: Size) -> None:
        super().__init__(sd, size)
        self._recipes: dict[Variable, tuple[Node, Sequence[Value], Sequence[int]]] = {}

    def primitive(self, node: Node, values: Sequence[Value]) -> list[Value]:
        results, mapped = super().primitive(node, values), {n for n, value in enumerate(values) if value.is_mapped}
        for linear in _linear_inputs(node) if dtypes.is_float(node.outputs[0].dtype) else ():
            if mapped.issubset(linear):
                self._recipes[results[0].variable] = node, values, linear
        return results

    def total(self, result: Value) -> Variable:
        needed, pending = {result}, [result]
        for value in pending:
            if value.is_mapped and value.variable in self._recipes:
                _, values, linear = self._recipes[value.variable]
                pending += (new := {values[n] for n in linear} - needed)
                needed |= new
        totals: dict[Value, Variable] = {}
        for value in sorted(needed, key=lambda value: serial_of(value.variable)):
            x = value.variable
            if not value.is_mapped:
                is_zero = is_literal(x) and not stored_array(x).any()  # type: ignore[union-attr]
                totals[value] = x if is_zero else x * self.size
            elif x in self._recipes:
                node, values, linear = self._recipes[x]
                inputs = [totals[each] if n in linear else each.variable for n, each in enumerate(values)]
                (totals[value],) = self.reapplied(node, inputs)
            else:
                totals[value] = x.sum(0)
        return totals[result]
