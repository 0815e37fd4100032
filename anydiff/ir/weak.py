"""Floats that are made only of Python numbers, such as `sd.math.log(2)` or `mask * 0.1`.

Such a *weak* variable is float32, but is computed again in float64 when it meets a float64, or decides a comparison or
an integer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anydiff.ir import dtypes
from anydiff.ir.node import Node, Slots, map_slots, present, upstream
from anydiff.ir.record import Op
from anydiff.ir.registry import find_op
from anydiff.ir.variable import Variable

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder


@dataclass
class Twins:
    """A weak variable's values in float64. Only `widened` stands for it in derivatives and substitutions."""

    exact: Variable | None = None  # None until its node has been built again
    widened: Variable | None = None


def marked(variable: Variable, exact: Variable | None = None) -> Variable:
    if variable.graph._core.frame.keeps_precision:
        variable._twins = Twins(exact)
    return variable


def rounded(exact: Variable) -> Variable:
    return marked(exact.astype(dtypes.float32), exact)


def _are_weak(arguments: Slots) -> bool:
    return all(value._twins is not None for value in present(arguments) if dtypes.is_float(value.dtype))


def decides(op: Op, attributes: dict[str, Any]) -> bool:
    """Whether rounding its operands could change the result by more than the rounding of its own dtype."""
    is_cast = op.name == "cast" and (attributes["dtype"] == dtypes.float64 or not dtypes.is_float(attributes["dtype"]))
    return op._spec.builtin and (is_cast or (op._spec.traits.elementwise and list(op.outputs.values()) == ["bool"]))


def widened_if_weak(sd: Builder, arguments: Slots) -> Slots:
    if not _are_weak(arguments):
        return arguments
    return map_slots(arguments, lambda _, value: value if value._twins is None else widened(sd, value))


def mark_outputs(node: Node) -> None:
    """For a node whose dtype was not chosen by its caller."""
    is_repeatable = node.spec.builtin and node.key is None and not node.regions and not node.new_symbols
    if is_repeatable and _are_weak(node.arguments):
        for output in node.outputs:
            if output.dtype == dtypes.float32:
                marked(output)


def widened(sd: Builder, variable: Variable) -> Variable:
    def is_waiting(node: Node) -> bool:
        return any(output._twins is not None and output._twins.exact is None for output in node.outputs)

    for node in upstream([variable], within=is_waiting):
        with sd._core.unlisted(), sd._core.setting(frame=node.outputs[0]._frame):
            arguments = map_slots(node.arguments, lambda _, value: _standing_for(sd, value) if value._twins else value)
            attributes = node.attributes | ({"dtype": dtypes.float64} if "dtype" in node.attributes else {})
            for output, exact in zip(
                node.outputs, sd._core.add_node(node.op, arguments, attributes).outputs, strict=True
            ):
                if output._twins is not None:
                    output._twins.exact = _in_float64(sd, exact)
    return _standing_for(sd, variable)


def _in_float64(sd: Builder, value: Variable) -> Variable:
    if value.dtype == dtypes.float64:
        return value
    return sd._core.add_node(find_op("cast"), {"x": value}, {"dtype": dtypes.float64}).outputs[0]


def _standing_for(sd: Builder, variable: Variable) -> Variable:
    """The exact value, but with the variable's gradient, and following it if it is replaced."""
    twins, node = variable._twins, variable._node
    assert twins is not None and twins.exact is not None
    if variable._is_literal:
        return twins.exact
    if twins.widened is None:
        with sd._core.unlisted(), sd._core.setting(frame=variable._frame):
            now = original = _in_float64(sd, variable)
            if node is not None:
                again = sd._core.add_node(node.op, node.arguments, node.attributes, like=node).outputs
                original = _in_float64(sd, next(b for a, b in zip(node.outputs, again, strict=True) if a is variable))
            zero = sd.where(sd.math.isfinite(now), sd.stop_gradient(now) - now, 0)
            twins.widened = sd.where(
                (now == original) | (original != original), sd.stop_gradient(twins.exact) - zero, now
            )
    return twins.widened
