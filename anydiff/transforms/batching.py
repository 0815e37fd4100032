"""Batching: from nodes that work on one example to nodes that work on all at once, along a new first axis.

There is a rule for each form of primitive (`batching_rules`) and for loops and branches (`batching_control`). A
composite is batched through its body.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from anydiff.ir import Builder, Shape, ShapeError, Size, Variable, core, forms, tracing
from anydiff.ir.attributes import substitute_sizes
from anydiff.ir.cloning import Cloner
from anydiff.ir.dims import Symbol
from anydiff.ir.node import Function, Node, refill, symbols_in
from anydiff.ir.record import spec, undifferentiated
from anydiff.ir.variable import holds_state, type_of
from anydiff.ops import batched
from anydiff.ops.control import WHILE_LOOP
from anydiff.ops.conversion import with_shape
from anydiff.ops.layers import renormed_rows
from anydiff.support.errors import details
from anydiff.transforms import batching_control, batching_rules
from anydiff.transforms.examples import Examples, Value, aligned


def batch(
    sd: Builder, function: Function, operands: Sequence[Variable], mapped: Iterable[bool], size: Size
) -> list[Variable]:
    """`function` for each of `size` examples, which lie along the first axis of each `mapped` operand and result."""
    batcher = Batcher(sd, size)
    return list(map(batcher.spread, batcher.call(function, list(map(Value, operands, mapped)))))


class _NotBatchable(ShapeError):
    pass


class Batcher(Examples):
    def __init__(self, sd: Builder, size: Size) -> None:
        super().__init__(sd, size)
        self._sizes: dict[Symbol, Size] = {}  # for those that copied nodes find in their data
        self._depth_in_loop_derivatives = 0

    def call(self, function: Function, values: Sequence[Value]) -> list[Value]:
        known = dict(zip(function.parameters, values, strict=True))
        for node in function.nodes:
            with core(self.sd).setting(source=node.source or core(self.sd).source):
                try:
                    results = self.apply(node, [known.get(x) or Value(x) for x in node.inputs])
                except _NotBatchable as error:
                    if node.source is None and core(self.sd).source is not None:
                        raise  # it is part of an op that the user wrote
                    raise node.blame(ShapeError(details(error).reason)) from None
            known.update(zip(node.outputs, results, strict=True))
        return [known.get(x) or Value(x) for x in function.results]

    def attributes(self, node: Node) -> dict[str, Any]:
        return substitute_sizes(node.attributes, self._sizes) if self._sizes else node.attributes

    def shape_of(self, old: Variable) -> Shape:
        return type_of(old).substitute(self._sizes).shape

    def apply(self, node: Node, values: Sequence[Value]) -> list[Value]:
        form, is_ragged = node.spec.traits.form, not self.lengths.keys().isdisjoint(self._symbols(node))
        if not any(value.is_mapped for value in values) and not (is_ragged and _reads_lengths(node)):
            return list(map(Value, self.copied(node, [value.variable for value in values])))
        if node.body is not None:
            return self._composite(node, values)
        if isinstance(form, forms.Control):
            return batching_control.RULES[form.kind](self, node, values)
        if isinstance(form, forms.Fill):
            return [self.length_as_value(node)]
        if node.new_symbols:
            return [self._counted_up(node, values)]
        return self.primitive(node, values)

    def _symbols(self, node: Node) -> frozenset[Symbol]:
        if not self.lengths:
            return frozenset()
        used = symbols_in(tuple(node.attributes.values())).union(*(type_of(x).symbols for x in node.inputs))
        return symbols_in(tuple(self._sizes.get(symbol, symbol.dim()) for symbol in used))

    def copied(self, node: Node, inputs: Sequence[Variable]) -> Sequence[Variable]:
        cloner = Cloner(self.sd, dict(zip(node.inputs, inputs, strict=True)), self._sizes)
        outputs = cloner.copy(node).outputs
        self._sizes = cloner.sizes
        return outputs

    def primitive(self, node: Node, values: Sequence[Value]) -> list[Value]:
        return self._conformed(node, batching_rules.apply(self, node, values))

    def _conformed(self, node: Node, results: Sequence[Variable]) -> list[Value]:
        shapes = ((self.size, *self.shape_of(old)) for old in node.outputs)
        return [Value(with_shape(self.sd, y, shape, node.name), True) for y, shape in zip(results, shapes, strict=True)]

    def _composite(self, node: Node, values: Sequence[Value]) -> list[Value]:
        assert node.body is not None
        sd, forward = self.sd, undifferentiated(node.op)
        keeps_states = spec(forward).traits.updates is not None
        if can_be_inlined(sd, node):
            self._depth_in_loop_derivatives += forward is WHILE_LOOP
            try:
                return self.call(node.body, values)
            finally:
                self._depth_in_loop_derivatives -= forward is WHILE_LOOP
        if node.spec.traits.elementwise and node.key is None and not keeps_states:
            rank = node.outputs[0].ndim
            return self._conformed(node, self.reapplied(node, [aligned(value, rank) for value in values]))
        if node.op is renormed_rows and not values[1].is_mapped:  # all the examples' rows are stored, not their mean
            return self._conformed(node, self.reapplied(node, [value.variable for value in values]))
        # One node in a function of its own, since an attribute cannot be an op.
        frame = tracing.new_frame(sd, parent=core(sd).frame)
        parameters = [
            tracing.parameter(sd, frame, x.name, type_of(x).substitute(self._sizes), holds_state=holds_state(new))
            for x, (new, _) in zip(node.inputs, values, strict=True)
        ]
        with core(sd).setting(frame=frame):
            use = self.node_like(node, parameters, key=parameters[-1] if node.key else None)
        attributes = {
            "use": Function(tuple(parameters), (use,), use.outputs),
            "mapped": tuple(value.is_mapped for value in values),
            "size": self.size,
        }
        wrapper = batched.batched_with_states if keeps_states else batched.batched
        operands = {"operands": tuple(value.variable for value in values)}
        return [Value(y, True) for y in core(sd).add_node(wrapper, operands, attributes).outputs]

    def node_like(self, node: Node, inputs: Sequence[Variable], key: Variable | None = None, **changes: Any) -> Node:
        attributes = self.attributes(node)
        if node.regions and self._sizes:
            attributes = substitute_sizes(node.attributes, self._sizes, Cloner(self.sd, {}, self._sizes).copy_function)
        arguments = refill(node.arguments, inputs)
        return core(self.sd).add_node(node.op, arguments, attributes | changes, key=key, request=node.request)

    def _counted_up(self, node: Node, values: Sequence[Value]) -> Value:
        """A while loop's derivative makes as many trips as the loop did. Here, the most that any example did."""
        if not self._depth_in_loop_derivatives or node.op.name != "count_up":
            raise _NotBatchable("vmap cannot batch it, since its shape depends on each example's data")
        counts = values[0].variable
        (positions,) = self.copied(node, [self.sd.pad(counts, (0, 1)).max()])
        self.lengths[positions.shape[0].symbol] = counts  # type: ignore[union-attr, index]
        return Value(positions)


def can_be_inlined(sd: Builder, node: Node) -> bool:
    """Whether a composite's body can stand in its place, in derivatives too."""
    rule, keeps_states = core(sd).derivative_of(node.op), spec(undifferentiated(node.op)).traits.updates is not None
    return not keeps_states and (rule is None or spec(rule).derived or not rule.outputs)


def _reads_lengths(node: Node) -> bool:
    return node.body is not None or isinstance(node.spec.traits.form, forms.Control | forms.Fill)
