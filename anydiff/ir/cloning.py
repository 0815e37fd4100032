"""Copying nodes onto other inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anydiff.ir import tracing
from anydiff.ir.attributes import substitute_sizes
from anydiff.ir.dims import Size, Symbol
from anydiff.ir.node import Function, Node, Request, Slots, map_slots, present, refill, symbols_in
from anydiff.ir.record import Op
from anydiff.ir.registry import find_op
from anydiff.ir.variable import Variable

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder


class Cloner:
    """Maps old variables and sizes to new ones as it copies nodes into `sd`'s current frame."""

    def __init__(
        self, sd: Builder, values: Mapping[Variable, Variable], sizes: Mapping[Symbol, Size] | None = None
    ) -> None:
        self._sd = sd
        self.values = dict(values)
        self.sizes = dict(sizes or {})

    def __call__(self, old: Variable) -> Variable:
        return self.values.get(old, old)

    def resizes(self, node: Node) -> bool:
        return bool(self.sizes) and not symbols_in(tuple(node.attributes.values())).isdisjoint(self.sizes)

    def _silenced(self, node: Node) -> Node:
        if node.spec.traits.prints:
            return self._sd._core.add_node(find_op("identity"), node.arguments, {})
        attributes = substitute_sizes(node.attributes, {}, Cloner(self._sd, {}).copy_function)
        return replace(node, attributes=attributes, body=node.body and Cloner(self._sd, {}).copy_function(node.body))

    def copy(self, node: Node) -> Node:
        outputs = node.outputs
        if self._sd._core.frame.visible[-1].request is not None and node.prints:  # in a derivative's body
            node = self._silenced(node)
        arguments = map_slots(node.arguments, lambda _, old: self(old))
        attributes = node.attributes
        if self.resizes(node) or (node.regions and node.new_symbols):
            attributes = substitute_sizes(attributes, self.sizes, self.copy_function)
        same_types = all(new._type == old._type for new, old in zip(present(arguments), node.inputs, strict=False))
        reusable = same_types and attributes is node.attributes and not node.new_symbols
        new = self._sd._core.add_node(
            node.op,
            arguments,
            attributes,
            key=None if node.key is None else self(node.key),
            request=node.request,
            like=node if reusable else None,
        )
        for old, output in zip(outputs, new.outputs, strict=True):
            self.values.setdefault(old, output)
        self.sizes.update(zip(node.new_symbols, (symbol.dim() for symbol in new.new_symbols), strict=True))
        return new

    def copy_all(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.copy(node) for node in nodes]

    def copy_function(self, function: Function) -> Function:
        sd = self._sd
        frame = tracing.new_frame(sd, parent=sd._core.frame)
        parameters = tuple(
            tracing.parameter(sd, frame, old.name, old._type.substitute(self.sizes), holds_state=old._holds_state)
            for old in function.parameters
        )
        inner = Cloner(sd, dict(zip(function.parameters, parameters, strict=True)), self.sizes)
        with sd._core.setting(frame=frame):
            nodes = inner.copy_all(function.nodes)
        return Function(parameters, tuple(nodes), tuple(map(inner, function.results)))


def expand(sd: Builder, function: Function, arguments: Sequence[Variable]) -> tuple[list[Node], list[Variable]]:
    """Copy `function`'s nodes into the current frame. Returns the copies and the results."""
    cloner = Cloner(sd, dict(zip(function.parameters, arguments, strict=True)))
    nodes = []
    for node in function.nodes:
        with sd._core.setting(source=node.source or sd._core.source):
            nodes.append(cloner.copy(node))
    return nodes, [cloner(result) for result in function.results]


def call(sd: Builder, function: Function, arguments: Sequence[Variable]) -> list[Variable]:
    return expand(sd, function, arguments)[1]


def inline(sd: Builder, op: Op, arguments: Slots, attributes: Mapping[str, Any], request: Request | None) -> Slots:
    """A composite's results, computed by a copy of its body that draws with the current frame's key."""
    body = tracing.body_of(sd, op, arguments, attributes, request)
    key = [sd._core.frame.need_key()] if body.is_random else []
    return refill(body.types, call(sd, body.function, [*present(arguments), *key]))
