"""A graph as a table of text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from anydiff.ir.node import Node, present
from anydiff.ir.variable import Variable

_MAX_PADDING = 40  # one long name must not widen every row


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [min(max(map(len, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _label(variable: Variable) -> str:
    if variable._is_literal:
        return str(variable._type if variable.shape else variable._array)
    return printable(variable.name)


def show_call(node: Node) -> str:
    defaults = node.spec.signature.parameters
    parts = [_label(variable) for variable in present(node.arguments)]
    for name, value in node.attributes.items():
        if repr(value) != repr(defaults[name].default):
            parts.append(f"{name}={getattr(value, 'name', None) or repr(value):.60}")
    return f"{node.op.name}({', '.join(parts)})"


def summary(variables: Iterable[Variable], op_count: int, losses: Sequence[Variable]) -> str:
    rows = [("name", "kind", "type", "computed by")]
    trainable = 0
    for variable in variables:
        call = "" if variable._node is None else show_call(variable._node)
        rows.append((printable(variable.name), variable.kind, printable(str(variable._type)), call))
        if variable.kind == "variable":
            trainable += math.prod(map(int, variable.shape))
    lines = [
        table(rows),
        "",
        f"{len(rows) - 1} variables, {op_count} ops, {trainable:,} trainable parameters",
    ]
    if losses:
        lines.append(f"loss: {' + '.join(printable(loss.name) for loss in losses)}")
    return "\n".join(lines)
