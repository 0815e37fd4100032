"""Changing how a graph's variables are computed, while they stay the objects and keep the names that users hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from anydiff.ir import Builder, Variable, core, forms, tracing
from anydiff.ir.cloning import Cloner
from anydiff.ir.node import Function, Node, free_variables, refill, upstream
from anydiff.ir.variable import holds_state, producer, serials, set_producer, twins_of, type_of
from anydiff.runtime.graph import BaseGraph
from anydiff.support.errors import UnsupportedOpError
from anydiff.training.step import state_of, steps_of


class Rewriter(ABC):
    """A pass over nodes, which builds new ones and leaves the old as they are."""

    def __init__(self, sd: Builder) -> None:
        self.sd = sd

    @abstractmethod
    def visit(self, node: Node) -> Sequence[Variable] | None:
        """What takes the place of the node's outputs, or None if they stay."""

    @abstractmethod
    def enter(self, parameters: Mapping[Variable, Variable]) -> None:
        """Learn which parameter of a loop's or branch's new body stands for each outer variable."""

    def leave(self, result: Variable) -> Variable:
        """What such a body returns for one of its results."""
        return result

    def replacements(self, nodes: Sequence[Node]) -> dict[Variable, Variable]:
        found: dict[Variable, Variable] = {}
        for node in nodes:
            with core(self.sd).unlisted(), core(self.sd).setting(source=node.source):
                if (outputs := self.visit(node)) is None:
                    continue
            if node.new_symbols:
                raise node.blame(UnsupportedOpError("it finds a size in its data, so it cannot be changed in place"))
            found.update(zip(node.outputs, outputs, strict=True))
        return found

    def through(self, body: Function, inputs: Sequence[Variable]) -> list[Variable]:
        """The results of a rewritten copy of `body`."""
        cloner = Cloner(self.sd, dict(zip(body.parameters, inputs, strict=True)))
        for node in body.nodes:
            cloner.values.update(zip(node.outputs, self.visit(cloner.copy(node)) or (), strict=False))
        return list(map(cloner, body.results))

    def through_regions(self, node: Node, added: Sequence[Variable] = ()) -> Sequence[Variable]:
        """A loop or branch with rewritten bodies, which may also read `added`."""
        sd, port = self.sd, shared_port(node)
        outer, bodies = (*added, *node.arguments[port]), {}
        for name, body in node.attributes.items():
            if isinstance(body, Function):
                frame = tracing.new_frame(sd, parent=core(sd).frame)
                own = [
                    tracing.parameter(sd, frame, old.name, type_of(old), holds_state=holds_state(old))
                    for old in (*added, *body.parameters)
                ]
                with core(sd).setting(frame=frame):
                    self.enter(dict(zip(outer, own, strict=False)))
                    bodies[name] = own, tuple(map(self.leave, self.through(body, own[len(added) :])))
        read = {v for _, results in bodies.values() for v in free_variables(results, upstream(results))}
        kept = [place for place in range(len(outer)) if any(own[place] in read for own, _ in bodies.values())]
        regions = {
            name: Function((*(own[place] for place in kept), *own[len(outer) :]), tuple(upstream(results)), results)
            for name, (own, results) in bodies.items()
        }
        arguments = node.arguments | {port: tuple(outer[place] for place in kept)}
        return core(sd).add_node(node.op, arguments, node.attributes | regions).outputs


def shared_port(node: Node) -> str:
    """Of a loop or branch: the inputs that its bodies read as they are."""
    return "operands" if node.spec.traits.form == forms.Control("branch") else "constants"


def _ends(sd: BaseGraph) -> list[Variable]:
    """What is in use, whether or not it has a name."""
    steps = map(state_of, steps_of(sd).values())
    of_steps = [
        v
        for step in steps
        for v in (*step.losses, *step.outputs, *step.updates, *step.updates.values(), *step.gradients.values())
    ]
    return [*core(sd).losses, *core(sd).outputs, *of_steps]


def all_nodes(sd: BaseGraph) -> list[Node]:
    ends = [*core(sd).names, *_ends(sd)]
    twins = filter(None, (twins_of(output) for node in upstream(ends) for output in node.outputs))
    return upstream([*ends, *(v for twin in twins for v in (twin.exact, twin.widened) if v is not None)])


def replace(sd: BaseGraph, replacements: Mapping[Variable, Variable]) -> None:
    """Compute each variable as its replacement from now on. A node's outputs are all replaced, or none is."""
    graph, before = core(sd), all_nodes(sd)
    placed, listed = dict[Node, None](), set(graph.nodes)
    for node in before:
        if not node.outputs or node.outputs[0] not in replacements:
            placed[node] = None
            continue
        for old in node.outputs:
            with graph.unlisted(), graph.setting(source=node.source):
                copy = sd.identity(replacements[old])
            *new, last = upstream([copy], within=lambda other: other not in placed)
            last.outputs, last.results = (old,), refill(last.results, [old])
            set_producer(old, last)
            placed.update(dict.fromkeys([*new, last]))
            if node in listed:
                listed.update([*new, last])
                for output in (output for other in new for output in other.outputs):
                    graph.names.add_unnamed(output)
    for node in placed:  # serials are the topological order, and the new nodes stand among the old
        node.serial = next(serials)
    graph.nodes = [node for node in placed if node in listed]
    graph.outdate()


def drop_unused(sd: BaseGraph, candidates: Collection[Variable]) -> None:
    """Remove those that nothing else is computed from, and the steps' moments for them."""
    graph = core(sd)
    ends = [*(variable for variable in graph.names if variable not in candidates), *_ends(sd)]
    nodes = set(upstream(ends))
    unused = {v for v in candidates if producer(v) not in nodes}.difference(free_variables(ends, nodes))
    for step in map(state_of, steps_of(sd).values()):
        for weight in unused.intersection(step.moments):
            del step.groups[weight]
            unused.update(step.moments.pop(weight).values())
    graph.names.remove(unused)
    graph.nodes = [node for node in graph.nodes if node in nodes]
    graph.outdate()
