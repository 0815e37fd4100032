"""Derivatives of `ops.reductions`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, derivative, no_derivative
from anydiff.ops import reductions as ops
from anydiff.ops.normalization import other_axes
from anydiff.ops.reductions import count_over, spread
from anydiff.ops_bp.common.families import float_derivative

_FEW_FACTORS = 4  # as in a box's area. Multiplying them out for each is quicker than two running products

no_derivative(ops.any, ops.all, ops.argmax, ops.argmin)


@float_derivative(ops.sum, "dx")
def sum_bp(sd: Builder, x: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    return sd.broadcast_to(spread(sd, dy, x, axis), x.shape)


@float_derivative(ops.mean, "dx")
def mean_bp(sd: Builder, x: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    return sd.broadcast_to(spread(sd, dy, x, axis) / count_over(x, axis), x.shape)


@float_derivative(ops.sum_to, "dx")
def sum_to_bp(sd: Builder, x: Variable, dy: Variable) -> Variable:
    return sd.broadcast_to(dy, x.shape)


@derivative(ops.accumulate, inputs={"term": "T", "dy": "float64"}, outputs={"dtotal": "float64", "dterm": "T"})
def accumulate_bp(sd: Builder, term: Variable, dy: Variable) -> tuple[Variable, Variable]:
    return dy, sd.as_variable(dy, term.dtype)


@float_derivative(ops.prod, "dx")
def prod_bp(sd: Builder, x: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    # The product of the other factors is multiplied out: dividing would fail at 0.
    order = (*other_axes(x, axis), *axis)
    moved, count = x.transpose(order), count_over(x, axis)
    rows = moved.reshape((*moved.shape[: x.ndim - len(axis)], count))
    if isinstance(count, int) and count <= _FEW_FACTORS:
        others = sd.where(sd.eye(count, dtype="bool"), 1, rows.expand_dims(-2)).prod(-1)
    else:
        others = sd.cumprod(rows, -1, exclusive=True) * sd.cumprod(rows, -1, exclusive=True, reverse=True)
    return others.reshape(moved.shape).transpose([order.index(a) for a in range(x.ndim)]) * spread(sd, dy, x, axis)


def _shared_among_ties(sd: Builder, x: Variable, y: Variable, dy: Variable, axis: tuple[int, ...]) -> Variable:
    wins = (x == spread(sd, y, x, axis)) | (x != x)
    return sd.where(wins, spread(sd, dy, x, axis) / wins.sum(axis, keepdims=True), 0)


@float_derivative(ops.max, "dx")
def max_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    return _shared_among_ties(sd, x, y, dy, axis)


@float_derivative(ops.min, "dx")
def min_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    return _shared_among_ties(sd, x, y, dy, axis)


@float_derivative(ops.reduce_max, "dx")
def reduce_max_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, *, axis: tuple[int, ...]) -> Variable:
    return _shared_among_ties(sd, x, y, dy, axis)
