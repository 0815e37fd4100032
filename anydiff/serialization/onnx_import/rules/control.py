"""Branches and loops."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable
from anydiff.ir.errors import FormatError, ShapeError
from anydiff.serialization.onnx_import.table import Call, rule


@rule("If")
def branch(sd: Builder, node: Call, condition: Variable) -> tuple[Any, ...]:
    def taken(holds: Any) -> tuple[Any, ...]:
        return tuple(node.call(node["then_branch" if holds else "else_branch"], []))

    known = node.peek(condition)
    if known is None:
        try:
            results: tuple[Any, ...] = sd.if_cond(condition, lambda: taken(True), lambda: taken(False))
            return results
        except (ShapeError, FormatError):  # the branches' shapes differ, or one only makes sense when it is taken
            known = node.array(condition)
    return taken(known.item())
