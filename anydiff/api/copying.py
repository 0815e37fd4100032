"""A deep copy of a graph. Nothing is traced again, so the copy computes exactly what the original does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

from anydiff.ir import Variable
from anydiff.ir.frame import Frame
from anydiff.ir.node import Function, Node, map_slots, upstream
from anydiff.ir.tracing import cache_body, has_cached_body, new_frame
from anydiff.ir.variable import serials
from anydiff.runtime.storage import aligned_empty

if TYPE_CHECKING:
    from anydiff.api.graph import Graph


def copy_into(new: Graph, old: Graph) -> None:
    new.tf32, new._forks = old.tf32, old._forks
    new._derivatives = dict(old._derivatives)
    new._runs, new._root.streams = old._runs, old._root.streams
    twins = _Twins(new, old)
    for leaf in (variable for variable in old._names if variable._node is None):
        twins.variable(leaf)
    twins.add_nodes(upstream(old._names))
    for variable in old._names:
        new._names.add(twins.variable(variable), generated=not old._names.was_chosen(variable))
    new._nodes = [twins.nodes[node] for node in old._nodes]
    sources = old._root.size_sources.items()
    new._root.size_sources = {symbol: twins.variable(v) for symbol, v in sources if v._node in twins.nodes}
    new._losses = [twins.variable(loss) for loss in old._losses]
    new._outputs = [twins.variable(output) for output in old._outputs]
    for name, step in old._steps.items():
        new._steps[name] = step._copy(new, twins.variable)


class _Twins:
    def __init__(self, new: Graph, old: Graph) -> None:
        self._new, self._old = new, old
        self.nodes: dict[Node, Node] = {}
        self._variables = {old._training: new._training, old._run_key: new._run_key}
        self._functions: dict[Function, Function] = {}
        self._frames: dict[Frame | None, Frame | None] = {None: None, old._root: new._root}

    def variable(self, old: Variable) -> Variable:
        if old not in self._variables:
            if old._frame not in self._frames:
                self._frames[old._frame] = new_frame(self._new)
            twin = self._variables[old] = Variable(self._new, old._name, old._kind, old._type, self._frames[old._frame])
            twin._source, twin._holds_state, twin._array = old._source, old._holds_state, old._array
            if old._array is not None and not old._is_literal:
                twin._array = aligned_empty(old._array.shape, old.dtype)
                twin._array[...] = old._array
                twin._array.flags.writeable = not old._is_fixed
        return self._variables[old]

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        for old in nodes:
            if old not in self.nodes:
                self.nodes[old] = self._node(old)

    def _node(self, old: Node) -> Node:
        twin = dataclasses.replace(
            old,
            inputs=tuple(map(self.variable, old.inputs)),
            attributes={
                name: self._function(v) if isinstance(v, Function) else v for name, v in old.attributes.items()
            },
            _arguments=map_slots(old._arguments, lambda _, variable: self.variable(variable)),
            _key=None if old._key is None else self.variable(old._key),
            _body=None if old._body is None else self._function(old._body),
            _sized_by=tuple(map(self.variable, old._sized_by)),
            _serves=self.nodes.get(old._serves) if isinstance(old._serves, Node) else None,
            _serial=next(serials),
        )
        twin.outputs = tuple(map(self.variable, old.outputs))
        twin._results = map_slots(old._results, lambda _, variable: self.variable(variable))
        for output in twin.outputs:
            output._node = twin
        if has_cached_body(self._old, old):
            cache_body(self._new, twin)
        return twin

    def _function(self, old: Function) -> Function:
        if old not in self._functions:
            parameters = tuple(map(self.variable, old.parameters))
            self.add_nodes(old.nodes)
            nodes = tuple(self.nodes[node] for node in old.nodes)
            self._functions[old] = Function(parameters, nodes, tuple(map(self.variable, old.results)))
        return self._functions[old]
