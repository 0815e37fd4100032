"""Reductions."""

from __future__ import annotations

from anydiff.ir import Builder, Variable
from anydiff.serialization.onnx_import.rules.shapes import axes_of, length_of
from anydiff.serialization.onnx_import.table import Call, rule


def _reduced_rank(node: Call, x: Variable, axes: Variable | None) -> int | None:
    count = length_of(axes)
    if node["keepdims"] or (count == 0 and node["noop_with_empty_axes"]):
        return x.ndim
    return None if count is None else x.ndim - (count or x.ndim)


def _reduced_axes(node: Call, x: Variable, axes: Variable | None) -> tuple[int, ...]:
    given = axes_of(node, None if length_of(axes) == 0 else axes)
    return given or (() if node["noop_with_empty_axes"] else tuple(range(x.ndim)))


@rule("ReduceSum", rank=_reduced_rank)
def reduce_sum(sd: Builder, node: Call, x: Variable, axes: Variable | None) -> Variable:
    return sd.as_variable(x.sum(_reduced_axes(node, x, axes), bool(node["keepdims"])), x.dtype)
