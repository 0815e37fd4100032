"""Reverse-mode differentiation: the work that every `_bp` op would otherwise repeat.

The driver prunes to what was asked, accumulates, undoes broadcasts and carries guards. A guard
is a boolean that says where a gradient is live. Outside it the gradient is exactly 0, and stays
0 through elementwise ops, so the NaN of a branch that `where` did not select goes no further.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anydiff.ir import Builder, Op, Variable, core, dtypes
from anydiff.ir.cloning import expand
from anydiff.ir.node import Node, Position, Slots, map_slots, positions, upstream
from anydiff.ir.record import spec, with_lists
from anydiff.ir.variable import describe, is_literal, producer, serial_of
from anydiff.support.collector import collector_paused
from anydiff.support.errors import ArgumentError, GradientError
from anydiff.transforms.rules import apply_rule
from anydiff.transforms.usage import Usage, anywhere


class _Flow(NamedTuple):
    gradient: Variable
    live: Variable | None  # broadcasts to the gradient's shape; None is live everywhere


@collector_paused()
def backpropagate(
    sd: Builder, seeds: Sequence[tuple[Variable, Variable]], wrt: Sequence[Variable]
) -> list[Variable | None]:
    """The gradients at `wrt`, given (variable, its gradient) pairs. None where nothing arrives."""
    if not wrt:
        return []
    for literal in (x for x in wrt if is_literal(x)):  # equal ones are shared, and bodies read them directly
        raise ArgumentError(f"{describe(literal)} is a literal, which has no gradient; wrap it in sd.identity first")
    oldest = min(serial_of(x) for x in wrt)
    backward = _BackwardPass(sd, wrt)
    backward.add_nodes(upstream((y for y, _ in seeds), within=lambda node: node.serial > oldest))
    for y, dy in seeds:
        backward.accumulate(y, _Flow(dy, None))
        backward.usage.add(y, None)
    backward.run()
    return [backward.flows[x].gradient if x in backward.flows else None for x in wrt]


class _BackwardPass:
    def __init__(self, sd: Builder, wrt: Sequence[Variable]) -> None:
        self._sd = sd
        self._active = set(wrt)  # the variables that depend on `wrt`
        self._pending: list[Node] = []
        self._wanted: dict[Node, dict[Position, Variable]] = {}
        self.flows: dict[Variable, _Flow] = {}
        self._wide_sums: dict[Variable, Variable] = {}
        self.usage = Usage(sd)

    def add_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            ports = core(self._sd).gradient_ports(node.op)
            wanted = {at: x for at, x in positions(node.arguments) if x in self._active and at[0] in ports}
            if wanted:
                self._active.update(y for y in node.outputs if dtypes.is_float(y.dtype))
                self._wanted[node] = wanted
                self._pending.append(node)

    def accumulate(self, x: Variable, flow: _Flow) -> None:
        earlier = self.flows.get(x)
        if earlier is not None:
            flow = _Flow(self._added(x, earlier.gradient, flow.gradient), _either(earlier.live, flow.live))
        if x in self._active:
            self.flows[x] = flow

    def _added(self, x: Variable, earlier: Variable, gradient: Variable) -> Variable:
        """A narrow float would stall: in bfloat16, 256 + 1 is 256."""
        if not dtypes.is_narrow(x.dtype):
            return earlier + gradient
        wide = self._wide_sums[x] if x in self._wide_sums else earlier.astype(dtypes.float32)
        self._wide_sums[x] = wide + gradient
        return self._wide_sums[x].astype(x.dtype)

    def run(self) -> None:
        while self._pending:
            node = self._pending.pop()
            arriving = {at: self.flows[y] for at, y in positions(node.results) if y in self.flows}
            if arriving:
                with (
                    core(self._sd).setting(source=node.source or core(self._sd).source),
                    core(self._sd).setting(serving=node),
                ):
                    self._visit(node, arriving)

    def _visit(self, node: Node, arriving: dict[Position, _Flow]) -> None:
        rule = core(self._sd).derivative_of(node.op)
        if rule is None:
            reason = f"{node.op.name} has no derivative; declare {node.op.name}_bp with ad.derivative"
            raise node.blame(GradientError(reason))
        guarded = any(flow.live is not None for flow in arriving.values())
        if spec(rule).derived and (_is_see_through(node, guarded) or self._hides_usage(node)):
            self._visit_body(node)
        elif node.elementwise:
            self._visit_elementwise(node, rule, arriving)
        else:
            gradients = self._apply(node, rule, node.arguments, arriving)
            live = next(iter(arriving.values())).live if node.spec.traits.guard else None
            for at, gradient in gradients.items():
                self._deliver(node, rule, at, gradient, live)

    def _hides_usage(self, node: Node) -> bool:
        """Whether a rule within a user's body asks what is used, and only a part of the body's results is."""
        if node.spec.builtin or node.new_symbols or not _asks_usage_within(node):
            return False
        return any(self.usage.of(y) is not None for y in node.outputs if y in self.flows)

    def _visit_body(self, node: Node) -> None:
        """Differentiate a copy of the node's body in its place, so that guards and usage pass through."""
        assert node.body is not None
        copies, results = expand(self._sd, node.body, node.inputs)
        self.add_nodes(copies)
        for y, result in zip(node.outputs, results, strict=True):
            if y in self.flows:
                self.accumulate(result, self.flows[y])
                self.usage.add(result, y)

    def _visit_elementwise(self, node: Node, rule: Op, arriving: dict[Position, _Flow]) -> None:
        sd, shape, wanted = self._sd, node.outputs[0].shape, self._wanted[node]
        arguments = map_slots(
            node.arguments,
            lambda at, x: sd.broadcast_to(x, shape) if at in wanted and x.shape != shape else x,
        )
        groups: dict[Variable | None, dict[Position, _Flow]] = {}
        for at, flow in arriving.items():
            groups.setdefault(flow.live, {})[at] = flow
        for live, group in groups.items():
            for at, gradient in self._apply(node, rule, arguments, group).items():
                if live is not None and not _keeps_zeros(node, rule):
                    gradient = sd.where(live, gradient, 0)
                if wanted[at].shape != shape:
                    gradient = sd.sum_to(gradient, wanted[at].shape)
                self._deliver(node, rule, at, gradient, live)

    def _apply(
        self, node: Node, rule: Op, arguments: Slots, arriving: dict[Position, _Flow]
    ) -> dict[Position, Variable]:
        gradients = {at: flow.gradient for at, flow in arriving.items()}
        return apply_rule(self._sd, node, rule, arguments, gradients, frozenset(self._wanted[node]), self.usage.of)

    def _deliver(self, node: Node, rule: Op, at: Position, gradient: Variable, live: Variable | None) -> None:
        x = self._wanted[node][at]
        self.usage.add(x, (node, at))
        maker = producer(x)
        if maker is None or maker not in self._wanted or not _can_use_guard(maker):
            live = None
        elif _keeps_zeros(node, rule):
            assert node.spec.traits.guard is not None
            arguments = with_lists(node.arguments).values()
            live = node.spec.traits.guard(self._sd, live, at[0], *arguments, **node.attributes)
        elif not node.elementwise:
            live = None
        self.accumulate(x, _Flow(gradient, None if live is None else anywhere(self._sd, live, x.shape)))


def _keeps_zeros(node: Node, rule: Op) -> bool:
    """Whether the op says how guards pass through it. That holds for its own derivative only."""
    return node.spec.traits.guard is not None and rule is node.spec.default_derivative


def _is_see_through(node: Node, guarded: bool) -> bool:
    """The `_bp` of a `where`, a sum or a broadcast is itself one. A user's body may be made of such ops too."""
    forward = node.spec.forward
    if forward is not None and spec(forward).traits.guard is not None and node.spec.builtin:
        return guarded or spec(forward).traits.elementwise
    return guarded and not node.spec.builtin and not node.elementwise


def _asks_usage_within(node: Node) -> bool:
    for inner in node.body.nodes if node.body is not None else ():
        rule = inner.spec.default_derivative
        if rule is not None and any(pick.role == "usage" for pick in spec(rule).picks.values()):
            return True
        if not inner.spec.builtin and _asks_usage_within(inner):
            return True
    return False


def _can_use_guard(node: Node) -> bool:
    return node.elementwise or node.spec.traits.guard is not None or _is_see_through(node, guarded=True)


def _either(a: Variable | None, b: Variable | None) -> Variable | None:
    return None if a is None or b is None else a if a is b else a | b
