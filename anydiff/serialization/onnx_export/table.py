"""The table of export rules. An op with no rule that applies is written as its body.

For inference, an op is the standard nodes that runtimes fuse, with others only where a finite input needs them. For
training, nodes are added that keep NaN and infinities, which a step must see, and the digits of small values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from anydiff.ir import Op, tracing
from anydiff.ir.node import Function, Node
from anydiff.ir.record import Traits, spec, variant, with_lists
from anydiff.ir.registry import find_op
from anydiff.serialization.onnx_export.precision import cancels
from anydiff.serialization.onnx_export.wires import draft_of

if TYPE_CHECKING:
    from anydiff.serialization.onnx_export.writer import Writer

Condition = Callable[..., bool]


class Rule(NamedTuple):
    since: int
    when: Condition | None
    write: Callable[..., Any] | None = None
    stand_in: Op | None = None  # the op, with another body


_RULES: dict[Op, list[Rule]] = defaultdict(list)


def writes(*ops: str, since: int = 0, when: Condition | None = None) -> Callable[[Any], Any]:
    """Register `f(onnx, *inputs, **attributes)`, which adds ONNX nodes and returns the outputs' wires.

    It applies from the opset `since`, where `when(onnx, *inputs, **attributes)` holds. That sees only the
    inputs' `dtype`, `shape` and `ndim`. The first rule that applies is used.
    """

    def register(write: Callable[..., Any]) -> Callable[..., Any]:
        for name in ops:
            _RULES[find_op(name)].append(Rule(since, when, write))
        return write

    return register


def lowers(name: str, *, when: Condition | None = None) -> Callable[[Any], Any]:
    """Register a body of our own ops, `f(sd, *inputs, **attributes)`, to be written in the op's place."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        op = find_op(name)
        stand_in = variant(op, body=body, kernel=None, traits=Traits(), takes_wanted=False)
        _RULES[op].append(Rule(0, when, stand_in=stand_in))
        return body

    return register


def rule_for(onnx: Writer, node: Node) -> Rule | None:
    theirs = node.spec.onnx_rule or (node.spec.original and spec(node.spec.original).onnx_rule)
    if theirs:
        return Rule(0, None, theirs)
    inputs = with_lists(node.arguments).values()
    for rule in _RULES.get(node.op, ()):
        if rule.since <= onnx.opset and (rule.when is None or rule.when(onnx, *inputs, **node.attributes)):
            return rule
    return None


def body_to_write(onnx: Writer, node: Node) -> Function | None:
    """What takes the node's place, or None if it is written as it is."""
    draft_of(onnx).root.has_float64 |= cancels(node)
    rule = rule_for(onnx, node)
    if rule is None or rule.stand_in is None:
        return node.body if rule is None else None
    sd = node.outputs[0].graph
    return tracing.body_of(sd, rule.stand_in, node.arguments, node.attributes, node.request).function
