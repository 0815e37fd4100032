"""Attention, and the other layers of language models."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from anydiff.ir import Builder, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.normalization import part_size
from anydiff.serialization.onnx_import.rules.activations import widened
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError


def unpacked(x: Variable, heads: int, what: str) -> Variable:
    """(batch, length, heads * features) as (batch, length, heads, features)."""
    shapes.require_rank(x.shape, f"an operand that is split into {what}", 3)
    return x.reshape((*x.shape[:2], heads, part_size(x.shape[2], "features", heads, what)))


def shared(x: Variable, heads: Size, axis: int) -> Variable:
    """Each head on `axis` repeated, so that there are `heads` of them."""
    before, own, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if own == heads:
        return x
    if shapes.differ(heads % own, 0):
        raise FormatError(f"{own} heads cannot be shared among {heads}")
    repeated = x.graph.broadcast_to(x.expand_dims(axis + 1), (*before, own, heads // own, *after))
    return repeated.reshape((*before, heads, *after))


def scaled(x: Variable, scale: float | None, features: Size) -> Variable:
    sd = x.graph
    return x * (sd.math.rsqrt(sd.as_variable(dims.maximum(features, 1), x.dtype)) if scale is None else scale)


def _with_mask(sd: Builder, node: OnnxNode, scores: Variable, mask: Variable) -> Variable:
    is_flags, keys = mask.dtype == dtypes.bool_, scores.shape[-1]
    mask = mask if is_flags else sd.as_variable(mask, scores.dtype)
    own = mask.shape[-1] if mask.ndim else keys
    if own != keys and (node.opset >= 24 or (isinstance(own, int) and own != 1)):  # it hides the keys that it omits
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, keys - own)]
        mask = sd.pad(mask, widths, constant_values=False if is_flags else -math.inf)
    mask = sd.broadcast_to(mask, scores.shape)
    return sd.where(mask, scores, -math.inf) if is_flags else scores + mask


def _within_reach(
    sd: Builder, node: OnnxNode, scores: Variable, cached: Size | None, lengths: Variable | None
) -> Variable:
    """`scores` with -inf for the keys that are padding, in the future, or outside the window."""
    batch, _, queries, keys = scores.shape
    key, query, rules = positions_along(sd, keys, 3, 4), positions_along(sd, queries, 2, 4), []
    if lengths is not None:
        lengths = with_shape(sd, lengths, (batch,), "nonpad_kv_seqlen").expand_dims((1, 2, 3))
        rules.append(key < lengths)
    query = query + (cached if cached is not None else 0 if lengths is None else lengths - queries)
    if node["is_causal"]:
        rules.append(key <= query)
    for side, distance in (("left", query - key), ("right", key - query)):
        if node.get(f"{side}_window_size", -1) >= 0:
            rules.append(distance <= node[f"{side}_window_size"])
    return sd.where(functools.reduce(operator.and_, rules), scores, -math.inf) if rules else scores


@rule("Attention")
def attention(
    sd: Builder,
    node: OnnxNode,
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None,
    past_k: Variable | None,
    past_v: Variable | None,
    lengths: Variable | None,
) -> tuple[Variable | None, ...]:
    is_packed = q.ndim == 3
    if is_packed:
        q, k, v = (
            sd.swapaxes(unpacked(x, node[heads], heads), 1, 2)
            for x, heads in ((q, "q_num_heads"), (k, "kv_num_heads"), (v, "kv_num_heads"))
        )
    for what, x in (("Q", q), ("K", k), ("V", v)):
        shapes.require_rank(x.shape, what, 4)
    if past_k is not None and past_v is not None:
        k, v = sd.concat([past_k, k], 2), sd.concat([past_v, v], 2)
    elif past_k is not None or past_v is not None:
        raise FormatError("it has only one of past_key and past_value")
    keys, values = (shared(widened(x), q.shape[1], 1) for x in (k, v))
    product = scaled(sd.matmul(widened(q), keys, trans_b=True), node["scale"], q.shape[3])
    capped = sd.math.tanh(product / node["softcap"]) * node["softcap"] if node["softcap"] else product
    scores = capped if mask is None else _with_mask(sd, node, capped, mask)
    scores = _within_reach(sd, node, scores, None if past_k is None else past_k.shape[2], lengths)
    precision = dtypes.common_dtype([scores.dtype, node.dtype("softmax_precision", scores.dtype)])
    weights = sd.as_variable(core(sd).ops.attention_weights(sd.as_variable(scores, precision)), values.dtype)
    y = sd.as_variable(weights @ values, q.dtype)
    shown = (product, capped, scores, weights)[node.choice("qk_matmul_output_mode", 0, 1, 2, 3)]
    return sd.swapaxes(y, 1, 2).flatten(2) if is_packed else y, k, v, sd.as_variable(shown, q.dtype)


@rule("RotaryEmbedding")
def rotary_embedding(
    sd: Builder, node: OnnxNode, x: Variable, cos: Variable, sin: Variable, positions: Variable | None
) -> Variable:
    data = widened(unpacked(x, node["num_heads"], "num_heads") if x.ndim == 3 else x)
    shapes.require_rank(data.shape, "X", 4)
    turned = node["rotary_embedding_dim"] or data.shape[3]
    half = part_size(turned, "rotated features", 2, "the size of a pair")

    def for_each_head(cache: Variable, what: str) -> Variable:
        if positions is not None:
            cache = sd.take(cache, in_range(sd, positions, cache.shape[0], "position_ids"), 0)
        return widened(with_shape(sd, cache, (*cache.shape[:2], half), what)).expand_dims(2 if x.ndim == 3 else 1)

    y = rotated(data, for_each_head(cos, "cos_cache"), for_each_head(sin, "sin_cache"), bool(node["interleaved"]))
    return sd.as_variable(y.reshape(x.shape), x.dtype)


def rotated(x: Variable, cos: Variable, sin: Variable, is_interleaved: bool) -> Variable:
    """`x`, of rank 4, with its first features turned in pairs: one pair for each angle."""
    sd, half, pair_axis, outer = x.graph, cos.shape[-1], 4 if is_interleaved else 3, x.shape[:3]
    pairs = x[..., : 2 * half].reshape((*outer, *((half, 2) if is_interleaved else (2, half))))
    real, imaginary = sd.unstack(pairs, pair_axis)
    turned = sd.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], pair_axis)
    return sd.concat([turned.reshape((*outer, 2 * half)), x[..., 2 * half :]], 3)


@rule("LinearAttention")
def linear_attention(
    sd: Builder,
    node: OnnxNode,
    query: Variable,
    key: Variable,
    value: Variable,
    past: Variable | None,
    decay: Variable | None,
    beta: Variable | None,
) -> tuple[Variable | None, ...]:
    update = node.choice("update_rule", "gated_delta", "linear", "gated", "delta")
    for what, operand, is_needed in (("decay", decay, "gated" in update), ("beta", beta, "delta" in update)):
        if (operand is not None) != is_needed:
            raise FormatError(f'the update rule "{update}" {"needs" if is_needed else "takes no"} {what}')
    heads = node["v_num_heads"] or node["kv_num_heads"]
    outputs = node["v_num_heads"] or node["q_num_heads"]
    q = shared(unpacked(widened(query), node["q_num_heads"], "q_num_heads"), outputs, 2)
    k = shared(unpacked(widened(key), node["kv_num_heads"], "kv_num_heads"), heads, 2)
    v = unpacked(widened(value), heads, "the heads of value")
    kept = None if decay is None else sd.math.exp(unpacked(widened(decay), heads, "the heads of decay"))
    rates = None if beta is None else widened(beta).expand_dims(3)
    shape, state_dtype = (q.shape[0], heads, k.shape[3], v.shape[3]), query.dtype if past is None else past.dtype

    def advance(state: Variable, token: Any) -> tuple[Variable, tuple[Variable, Variable | None]]:
        q, k, v, kept, rate = token
        state = state if kept is None else state * kept.expand_dims(3)
        v = v if rate is None else rate * (v - (state * k.expand_dims(3)).sum(2))
        state = state + k.expand_dims(3) * v.expand_dims(2)
        return state, ((shared(state, outputs, 1) * q.expand_dims(3)).sum(2), state if node.wants(2) else None)

    start = (
        sd.zeros(shape, q.dtype) if past is None else sd.as_variable(with_shape(sd, past, shape, "past_state"), q.dtype)
    )
    tokens = [None if x is None else sd.swapaxes(x, 0, 1) for x in (q, k, v, kept, rates)]
    last, (y, states) = sd.scan(advance, start, tokens)
    y = sd.swapaxes(scaled(y, node["scale"] or None, k.shape[3]), 0, 1).flatten(2)
    states = None if states is None else sd.as_variable(sd.swapaxes(states, 0, 1), state_dtype)
    return sd.as_variable(y, query.dtype), sd.as_variable(last, state_dtype), states


@rule("CausalConvWithState")
def causal_convolution(
    sd: Builder, node: OnnxNode, x: Variable, weight: Variable, bias: Variable | None, past: Variable | None
) -> tuple[Variable, Variable]:
    for what, operand in (("input", x), ("weight", weight)):
        shapes.require_rank(operand.shape, what, 3)
    (batch, channels, length), dilation = x.shape, node.get("dilation", 1)
    shapes.require_range(dilation, "dilation", 1)
    history = (batch, channels, (weight.shape[2] - 1) * dilation)
    whole = sd.concat(
        [sd.zeros(history, x.dtype) if past is None else with_shape(sd, past, history, "past_state"), x], 2
    )
    # One more sample keeps the kernel inside the input when the length is 0.
    padded = sd.pad(widened(whole), [(0, 0), (0, 0), (0, 1)])
    groups = channels if isinstance(channels, int) else node.ints(sd.shape(weight))[0]
    y = sd.cnn.conv1d(padded, weight, bias, dilation=dilation, groups=groups)[:, :, :length]
    y = y if node.choice("activation", "none", "silu", "swish") == "none" else sd.nn.silu(y)
    return with_shape(sd, sd.as_variable(y, x.dtype), x.shape, "output"), with_shape(
        sd, whole[:, :, length:], history, "present_state"
    )


@rule("GroupedMatMul")
def grouped_product(
    sd: Builder, node: OnnxNode, x: Variable, weights: Variable, chosen: Variable, bias: Variable | None
) -> Variable:
    """Every group's product is taken, since a copy of the chosen matrix for each row would not fit in memory."""
    products = sd.einsum("mk,gnk->mgn" if node["transB"] else "mk,gkn->mgn", widened(x), widened(weights))
    rows, groups, columns = products.shape
    products = products if bias is None else products + with_shape(sd, bias, (groups, columns), "bias")
    chosen = in_range(sd, with_shape(sd, chosen, (rows, chosen.shape[-1]), "group_indices"), groups, "group_indices")
    return sd.as_variable(sd.take_along_axis(products, chosen.expand_dims(2), 1), x.dtype)
