"""Attention."""

from __future__ import annotations

import math

from anydiff.ir import ALL_DTYPES, FLOATS, Builder, ShapeError, Variable, core, dims, dtypes, op, shapes
from anydiff.ops.common.families import Declare, composite
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.exponentials import finite_peak
from anydiff.ops.normalization import part_size


@composite("internal")
def attention_weights(sd: Builder, scores: Variable) -> Variable:
    """The softmax along the last axis, except that a row of -inf gives zeros."""
    weights = sd.math.exp(scores - finite_peak(sd, scores, (-1,)))
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / sd.where(total == 0, 1, total))


def _attention(**projections: str) -> Declare:
    inputs = {"q": "T", "k": "T", "v": "T", **projections, "mask": "M?"}
    return op(inputs=inputs, outputs={"y": "T"}, dtypes={"T": FLOATS, "M": ALL_DTYPES}, namespace="nn")


def _require_sequences(q: Variable, k: Variable, v: Variable) -> None:
    for what, x in (("q", q), ("k", k), ("v", v)):
        shapes.require_rank(x.shape, what, 2, or_more=True)
    shapes.same_size(k.shape[-2], v.shape[-2], "the lengths of k and v")


def _masked(sd: Builder, scores: Variable, mask: Variable) -> Variable:
    mask = sd.broadcast_to(mask, scores.shape)
    if dtypes.is_float(mask.dtype):
        return scores + sd.as_variable(mask, scores.dtype)
    return sd.where(sd.as_variable(mask, "bool"), scores, -math.inf)


@_attention()
def dot_product_attention(
    sd: Builder,
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Variable:
    """`softmax(scale * q @ k.mT) @ v`, where `scale` is `1 / sqrt(features)` by default.

    `q` is (..., queries, features), `k` is (..., keys, features) and `v` is (..., keys, values).
    `mask` broadcasts to (..., queries, keys). A boolean or integer mask is true where a query may
    attend, and a float mask is added to the scores. `is_causal` also hides from query `i` the keys
    after key `i`. A query with every key hidden gives 0, and adds nothing to any gradient.
    While `sd.training`, each of the softmax's weights is dropped with probability `dropout_p`.
    """
    _require_sequences(q, k, v)
    shapes.same_size(q.shape[-1], k.shape[-1], "the features of q and k")
    shapes.as_flag(is_causal, "is_causal")
    shapes.require_range(dropout_p, "dropout_p", 0, 1)
    scores = sd.matmul(q, k, trans_b=True)
    if scale is None:
        scores = scores * sd.math.rsqrt(sd.as_variable(dims.maximum(q.shape[-1], 1), q.dtype))
    else:
        if not isinstance(scale, dims.Symbolic):
            shapes.require_range(scale, "scale", -math.inf)
        scores = scores * scale
    if mask is not None:
        scores = _masked(sd, scores, mask)
    if is_causal:
        visible = positions_along(sd, k.shape[-2], 1, 2) <= positions_along(sd, q.shape[-2], 0, 2)
        scores = sd.where(visible, scores, -math.inf)
    weights = core(sd).ops.attention_weights(scores)
    return (sd.nn.dropout(weights, dropout_p) if dropout_p else weights) @ v


def _projected(sd: Builder, x: Variable, weight: Variable, bias: Variable | None, letter: str) -> Variable:
    shapes.require_rank(weight.shape, f"w_{letter}", 2)
    weight = with_shape(sd, weight, (weight.shape[0], x.shape[-1]), f"w_{letter}")
    return sd.nn.linear(x, weight, None if bias is None else with_shape(sd, bias, weight.shape[:1], f"b_{letter}"))


@_attention(w_q="T", w_k="T", w_v="T", w_o="T", b_q="T?", b_k="T?", b_v="T?", b_o="T?")
def multi_head_attention(
    sd: Builder,
    q: Variable,
    k: Variable,
    v: Variable,
    num_heads: int,
    w_q: Variable,
    w_k: Variable,
    w_v: Variable,
    w_o: Variable,
    b_q: Variable | None = None,
    b_k: Variable | None = None,
    b_v: Variable | None = None,
    b_o: Variable | None = None,
    *,
    mask: Variable | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Variable:
    """`dot_product_attention` of `num_heads` slices of projections of `q`, `k` and `v`, joined and projected by `w_o`.

    `q`, `k` and `v` are (..., length, features), and each weight is (out, in), as for `linear`.
    `mask` is (queries, keys), or has all the axes of (..., heads, queries, keys), any of them of
    size 1. It is true where a query may attend, the opposite of `torch.nn.MultiheadAttention`'s.
    """
    _require_sequences(q, k, v)

    def heads(x: Variable) -> Variable:
        size = part_size(x.shape[-1], "projected features", num_heads, "num_heads")
        return sd.swapaxes(x.reshape((*x.shape[:-1], num_heads, size)), -2, -3)

    rank = max(q.ndim, k.ndim) + 1
    if mask is not None and mask.ndim not in (2, rank):  # its batch axis would be taken for the heads
        raise ShapeError(f"mask must have rank 2, or rank {rank} with an axis for the heads, not {mask.ndim}")
    q, k, v = _projected(sd, q, w_q, b_q, "q"), _projected(sd, k, w_k, b_k, "k"), _projected(sd, v, w_v, b_v, "v")
    attended = sd.nn.dot_product_attention(
        heads(q), heads(k), heads(v), mask, is_causal=is_causal, scale=scale, dropout_p=dropout_p
    )
    return _projected(sd, sd.swapaxes(attended, -2, -3).flatten(-2), w_o, b_o, "o")
