"""Layers that look a parameter up, add it or rescale it."""

from __future__ import annotations

from typing import Any

from anydiff.ir import FLOATS, INTEGERS, ArgumentError, Builder, Variable, core, op, shapes
from anydiff.ops.common.families import Declare, composite
from anydiff.ops.gathering import in_range
from anydiff.ops.normalization import along

_RENORM_EPSILON = 1e-7  # as in PyTorch


@composite("nn")
def bias_add(sd: Builder, x: Variable, bias: Variable, axis: int = 1) -> Variable:
    """`x` plus `bias`, which has one value for each channel on `axis`."""
    return x + along(sd, bias, x, (shapes.as_axis(axis, x.ndim),), "bias")


def _lookup(namespace: str, **traits: Any) -> Declare:
    families = {"T": FLOATS, "I": INTEGERS}
    return op(
        inputs={"indices": "I", "weight": "T"}, outputs={"y": "T"}, dtypes=families, namespace=namespace, **traits
    )


def _within_norm(sd: Builder, rows: Variable, max_norm: float, norm_type: float) -> Variable:
    norms = sd.linalg.norm(rows, norm_type, -1, keepdims=True)
    return sd.where(norms > max_norm, rows * (max_norm / (norms + _RENORM_EPSILON)), rows)


def _renormed_table(sd: Builder, indices: Variable, weight: Variable, **limit: float) -> dict[str, Variable]:
    uses = sd.zeros(weight.shape[:1], "int64").at[indices].add(1)
    return {"weight": sd.where(uses[:, None] > 0, _within_norm(sd, weight, **limit), weight)}


@_lookup("internal", updates=_renormed_table)
def renormed_rows(sd: Builder, indices: Variable, weight: Variable, max_norm: float, norm_type: float) -> Variable:
    """The rows at `indices`, scaled to a norm of at most `max_norm`. The gradient passes straight through that."""
    shapes.require_range(max_norm, "max_norm", 0)
    shapes.require_range(norm_type, "norm_type", 0)
    rows = sd.take(weight, indices, 0)
    held = sd.stop_gradient(rows)
    return _within_norm(sd, held, max_norm, norm_type) + (rows - held)


@_lookup("nn")
def embedding(
    sd: Builder,
    indices: Variable,
    weight: Variable,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
) -> Variable:
    """The rows of the matrix `weight` at `indices`, each of which is from 0 to the last row.

    The row `padding_idx` is read like any other, but gets no gradient. A row whose norm of order `norm_type` is above
    `max_norm` is scaled down to that. As in PyTorch, the gradient is that at the scaled row, and a step that trains
    `weight` stores the row so before it updates it.
    """
    shapes.require_rank(weight.shape, "weight", 2)
    count = weight.shape[0]
    indices = in_range(sd, indices, count, "indices")
    if max_norm is None:
        rows = sd.take(weight, indices, 0)
    else:
        rows = core(sd).ops.renormed_rows(indices, weight, max_norm, norm_type)
    if padding_idx is None:
        return rows
    if not shapes.is_int(padding_idx) or (isinstance(count, int) and not -count <= padding_idx < count):
        raise ArgumentError(f"padding_idx must be the number of one of the {count} rows, not {padding_idx!r}")
    is_padding = indices == core(sd).ops.check_index(padding_idx, count)
    return sd.where(is_padding.expand_dims(-1), sd.stop_gradient(rows), rows)


def _power_iterations(
    sd: Builder, matrix: Variable, u: Variable, v: Variable, iterations: int, epsilon: float
) -> dict[str, Variable]:
    def unit(vector: Variable) -> Variable:
        return vector / sd.math.maximum(sd.linalg.norm(vector), epsilon)

    for _ in range(iterations):
        u = unit(matrix @ v)
        v = unit(u @ matrix)
    return {"u": u, "v": v}


@composite("internal", updates=_power_iterations)
def largest_singular_value(
    sd: Builder, matrix: Variable, u: Variable, v: Variable, iterations: int, epsilon: float
) -> Variable:
    """`u @ matrix @ v`, for estimates of the singular vectors. In training, power iterations improve those first."""
    improved = _power_iterations(sd, matrix, u, v, iterations, epsilon)
    u, v = (sd.stop_gradient(sd.where(sd.training, improved[key], old)) for key, old in (("u", u), ("v", v)))
    return u @ (matrix @ v)
