"""Layers that look a parameter up, or add it."""

from __future__ import annotations

from anydiff.ir import FLOATS, INTEGERS, ArgumentError, Builder, Variable, core, op, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.gathering import in_range
from anydiff.ops.normalization import along


@composite("nn")
def bias_add(sd: Builder, x: Variable, bias: Variable, axis: int = 1) -> Variable:
    """`x` plus `bias`, which has one value for each channel on `axis`."""
    return x + along(sd, bias, x, (shapes.as_axis(axis, x.ndim),), "bias")


@op(inputs={"indices": "I", "weight": "T"}, outputs={"y": "T"}, dtypes={"T": FLOATS, "I": INTEGERS}, namespace="nn")
def embedding(sd: Builder, indices: Variable, weight: Variable, padding_idx: int | None = None) -> Variable:
    """The rows of the matrix `weight` at `indices`, each of which is from 0 to the last row.

    The row `padding_idx` is read like any other, but gets no gradient.
    """
    shapes.require_rank(weight.shape, "weight", 2)
    count = weight.shape[0]
    indices = in_range(sd, indices, count, "indices")
    rows = sd.take(weight, indices, 0)
    if padding_idx is None:
        return rows
    if not shapes.is_int(padding_idx) or (isinstance(count, int) and not -count <= padding_idx < count):
        raise ArgumentError(f"padding_idx must be the number of one of the {count} rows, not {padding_idx!r}")
    is_padding = indices == core(sd).ops.check_index(padding_idx, count)
    return sd.where(is_padding.expand_dims(-1), sd.stop_gradient(rows), rows)
