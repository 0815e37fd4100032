"""A deep copy of a graph. Nothing is traced again, so the copy computes exactly what the original does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from anydiff.ir import Variable, core
from anydiff.ir.frame import Frame
from anydiff.ir.node import Function, Node, map_slots, upstream
from anydiff.ir.tracing import cache_body, has_cached_body, new_frame
from anydiff.ir.variable import (
    frame_of,
    holds_state,
    is_fixed,
    is_literal,
    producer,
    serials,
    set_holds_state,
    set_producer,
    source_of,
    stored_array,
    type_of,
)
from anydiff.runtime.graph import BaseGraph
from anydiff.support.alignment import aligned_empty
from anydiff.training.step import TrainStep, state_of


def copy_into(new: BaseGraph, old: BaseGraph) -> None:
    new.tf32, core(new).forks = old.tf32, core(old).forks
    core(new).derivatives = dict(core(old).derivatives)
    core(new).runs, core(new).root.streams = core(old).runs, core(old).root.streams
    twins = _Twins(new, old)
    for leaf in (variable for variable in core(old).names if producer(variable) is None):
        twins.variable(leaf)
    twins.add_nodes(upstream(core(old).names))
    for variable in core(old).names:
        core(new).names.add(twins.variable(variable), generated=not core(old).names.was_chosen(variable))
    core(new).nodes = [twins.nodes[node] for node in core(old).nodes]
    sources = core(old).root.size_sources.items()
    core(new).root.size_sources = {symbol: twins.variable(v) for symbol, v in sources if producer(v) in twins.nodes}
    core(new).losses = [twins.variable(loss) for loss in core(old).losses]
    core(new).outputs = [twins.variable(output) for output in core(old).outputs]
    for name, step in core(old).steps.items():
        core(new).steps[name] = TrainStep(state_of(step).copy(new, twins.variable))


class _Twins:
    def __init__(self, new: BaseGraph, old: BaseGraph) -> None:
        self._new, self._old = new, old
        self.nodes: dict[Node, Node] = {}
        self._variables = {core(old).training: core(new).training, core(old).run_key: core(new).run_key}
        self._functions: dict[Function, Function] = {}
        self._frames: dict[Frame | None, Frame | None] = {None: None, core(old).root: core(new).root}

    def variable(self, old: Variable) -> Variable:
        if old not in self._variables:
            if frame_of(old) not in self._frames:
                self._frames[frame_of(old)] = new_frame(self._new)
            array, frame = stored_array(old), self._frames[frame_of(old)]
            if array is not None and not is_literal(old):
                given, array = array, aligned_empty(array.shape, old.dtype)
                array[...] = given
                array.flags.writeable = not is_fixed(old)
            twin = Variable(self._new, old.name, old.kind, type_of(old), frame, array=array, source=source_of(old))
            set_holds_state(twin, holds_state(old))
            self._variables[old] = twin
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
            arguments=map_slots(old.arguments, lambda _, variable: self.variable(variable)),
            key=None if old.key is None else self.variable(old.key),
            body=None if old.body is None else self._function(old.body),
            sized_by=tuple(map(self.variable, old.sized_by)),
            serves=self.nodes.get(old.serves) if isinstance(old.serves, Node) else None,
            serial=next(serials),
        )
        twin.outputs = tuple(map(self.variable, old.outputs))
        twin.results = map_slots(old.results, lambda _, variable: self.variable(variable))
        for output in twin.outputs:
            set_producer(output, twin)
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
