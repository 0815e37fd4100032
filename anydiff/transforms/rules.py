"""Adding one `_bp` node, and checking what it gives before anything else can trip over it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from anydiff.ir import Builder, Op, Variable, core, dtypes, shapes
from anydiff.ir.node import Node, Position, Request, Slots, describe_slots, map_slots, positions
from anydiff.ir.record import spec
from anydiff.ir.variable import type_of
from anydiff.support.errors import Error, GradientError, details, located


def apply_rule(
    sd: Builder,
    node: Node,
    rule: Op,
    arguments: Slots,
    arriving: Mapping[Position, Variable],
    wanted: frozenset[Position],
    usage: Callable[[Variable], Variable | None] = lambda _: None,
) -> dict[Position, Variable]:
    """The `wanted` gradients of `node`'s `arguments`, given those `arriving` at its outputs."""
    try:
        picked = {name: _pick(sd, node, rule, name, arguments, arriving, usage) for name in rule.inputs}
        attributes = {name: node.attributes[name] for name in rule.attributes}
        request = Request(wanted, node.elementwise, node.request)
        results = core(sd).add_node(rule, picked, attributes, key=node.key, request=request).results
        if not spec(rule).builtin and not spec(rule).derived:
            _check_counts(rule, arguments, results)
        gradients = {(spec(rule).gradient_of[port], place): value for (port, place), value in positions(results)}
        inputs = dict(positions(arguments))
        for at in () if spec(rule).builtin or spec(rule).derived else sorted(wanted - set(gradients)):
            raise GradientError(f"it gave no gradient for input {_label(node, at)}, which is {type_of(inputs[at])}")
        return {at: _checked(sd, node, rule, at, inputs[at], gradient) for at, gradient in gradients.items()}
    except Error as error:
        if isinstance(error, GradientError) and details(error).subject is not None:
            raise  # an inner op's rule is at fault, and has been named
        reason = str(error).replace("\n", "\n  ")
        subject = f'{rule.name}, the derivative of {node.op.name} "{node.name}"'
        raise located(GradientError(reason), subject, describe_slots(node.arguments), core(sd).source) from None


def _pick(
    sd: Builder,
    node: Node,
    rule: Op,
    name: str,
    arguments: Slots,
    arriving: Mapping[Position, Variable],
    usage: Callable[[Variable], Variable | None],
) -> Any:
    role, port = spec(rule).picks[name]
    if role == "usage":
        return usage(node.results[port]) if (port, 0) in arriving else None
    if role != "gradient":
        return (arguments if role == "input" else node.results)[port]
    declared = rule.inputs[name]
    takes_absent = declared.optional or (declared.variadic and (spec(rule).builtin or spec(rule).derived))

    def gradient(at: Position, output: Variable) -> Variable | None:
        if at in arriving or takes_absent or not dtypes.is_float(output.dtype):
            return arriving.get(at)
        return sd.zeros_like(output)

    return map_slots({port: node.results[port]}, gradient)[port]


def _check_counts(rule: Op, arguments: Slots, results: Slots) -> None:
    for name, port in spec(rule).gradient_of.items():
        if type(results[name]) is tuple and len(results[name]) != len(arguments[port]):
            raise GradientError(
                f"expected {len(arguments[port])} gradients for input {port}, but got {len(results[name])}"
            )


def _label(node: Node, at: Position) -> str:
    return f"{at[0]}[{at[1]}]" if node.op.inputs[at[0]].variadic else at[0]


def _checked(sd: Builder, node: Node, rule: Op, at: Position, x: Variable, gradient: Variable) -> Variable:
    if type_of(gradient) == type_of(x):
        return gradient
    # Dims in the wrong order might happen to be fed equal sizes, and then nothing would notice.
    transposed = not spec(rule).builtin and not spec(rule).derived and Counter(gradient.shape) == Counter(x.shape)
    if gradient.dtype != x.dtype or transposed or shapes.shapes_differ(gradient.shape, x.shape):
        raise GradientError(
            f"the gradient of input {_label(node, at)} must be {type_of(x)}, but is {type_of(gradient)}"
        )
    return sd.ensure_shape(gradient, x.shape, f"the gradient that {rule.name} gives for input {_label(node, at)}")
