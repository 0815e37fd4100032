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
from anydiff.runtime.graph_core import GraphCore
from anydiff.support.alignment import aligned_empty
from anydiff.training.step import TrainStep, state_of


def copy_into(sd: BaseGraph, original: BaseGraph) -> None:
    new, old = core(sd), core(original)
    new.tf32, new.forks = old.tf32, old.forks
    new.derivatives = dict(old.derivatives)
    new.runs, new.root.streams = old.runs, old.root.streams
    twins = _Twins(new, old)
    for leaf in (variable for variable in old.names if producer(variable) is None):
        twins.variable(leaf)
    twins.add_nodes(upstream(old.names))
    for variable in old.names:
        new.names.add(twins.variable(variable), generated=not old.names.was_chosen(variable))
    new.names.frozen = set(map(twins.variable, old.names.frozen))
    new.nodes = [twins.nodes[node] for node in old.nodes]
    sources = old.root.size_sources.items()
    new.root.size_sources = {symbol: twins.variable(v) for symbol, v in sources if producer(v) in twins.nodes}
    new.unscaled.restore(sd, old.unscaled.by_name())
    new.losses = [twins.variable(loss) for loss in old.losses]
    new.outputs = [twins.variable(output) for output in old.outputs]
    for name, step in old.steps.items():
        new.steps[name] = TrainStep(state_of(step).copy(sd, twins.variable))


class _Twins:
    def __init__(self, new: GraphCore, old: GraphCore) -> None:
        self._new, self._old = new, old
        self.nodes: dict[Node, Node] = {}
        self._variables = {old.training: new.training, old.run_key: new.run_key}
        self._functions: dict[Function, Function] = {}
        self._frames: dict[Frame | None, Frame | None] = {None: None, old.root: new.root}

    def variable(self, old: Variable) -> Variable:
        if old not in self._variables:
            if frame_of(old) not in self._frames:
                self._frames[frame_of(old)] = new_frame(self._new.sd)
            array, frame = stored_array(old), self._frames[frame_of(old)]
            if array is not None and not is_literal(old):
                given, array = array, aligned_empty(array.shape, old.dtype)
                array[...] = given
                array.flags.writeable = not is_fixed(old)
            twin = Variable(self._new.sd, old.name, old.kind, type_of(old), frame, array=array, source=source_of(old))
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
        if has_cached_body(self._old.sd, old):
            cache_body(self._new.sd, twin)
        return twin

    def _function(self, old: Function) -> Function:
        if old not in self._functions:
            parameters = tuple(map(self.variable, old.parameters))
            self.add_nodes(old.nodes)
            nodes = tuple(self.nodes[node] for node in old.nodes)
            self._functions[old] = Function(parameters, nodes, tuple(map(self.variable, old.results)))
        return self._functions[old]
