"""Derivatives of `ops.segments`."""

from __future__ import annotations

from anydiff.ir import FLOATS, Builder, Op, Variable, derivative, derived_from_body
from anydiff.ops import segments as ops
from anydiff.ops.common.families import Declare

derived_from_body(ops.segment_sum, ops.segment_mean, ops.segment_prod)


def _extreme_derivative(forward: Op) -> Declare:
    inputs = {"x": "T", "segment_ids": "I", "y": "T", "dy": "T"}
    return derivative(forward, inputs=inputs, outputs={"dx": "T"}, dtypes={"T": FLOATS})


def _to_the_winners(sd: Builder, x: Variable, segment_ids: Variable, y: Variable, dy: Variable) -> Variable:
    # Not the body's derivative: there, an infinite item would tie with the value that a segment starts from.
    wins = (x == y[segment_ids]) | (x != x)
    winners = sd.segment_sum(wins.astype("int64"), segment_ids, y.shape[0])
    return sd.ensure_shape(sd.where(wins, dy[segment_ids] / winners[segment_ids], 0), x.shape)


@_extreme_derivative(ops.segment_min)
def segment_min_bp(sd: Builder, x: Variable, segment_ids: Variable, y: Variable, dy: Variable) -> Variable:
    return _to_the_winners(sd, x, segment_ids, y, dy)


@_extreme_derivative(ops.segment_max)
def segment_max_bp(sd: Builder, x: Variable, segment_ids: Variable, y: Variable, dy: Variable) -> Variable:
    return _to_the_winners(sd, x, segment_ids, y, dy)
