"""onnxruntime's attention ops. Inside, queries, keys and values are (batch, heads, length, features)."""

from __future__ import annotations

import math
from typing import Any

from anydiff.ir import Builder, Size, Variable, core, dims, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.normalization import part_size
from anydiff.serialization.onnx_common import MICROSOFT
from anydiff.serialization.onnx_import.rules.activations import widened
from anydiff.serialization.onnx_import.rules.attention import rotated, scaled, shared, unpacked
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule

_MASKING: dict[str, Any] = {"num_heads": None, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}


def _by_head(x: Variable, heads: int) -> Variable:
    return x.graph.swapaxes(unpacked(x, heads, "heads"), 1, 2)


def _merged(y: Variable, like: Variable) -> Variable:
    return y.graph.as_variable(y.graph.swapaxes(y, 1, 2).flatten(2), like.dtype)


def _visible(sd: Builder, node: OnnxNode, mask: Variable, batch: Size, keys: Size) -> Variable:
    """From flags for each key or for each pair, or from each sample's end and maybe its start."""
    if mask.ndim in (2, 3):
        return (mask > 0).expand_dims((1, 2) if mask.ndim == 2 else 1)
    if mask.ndim != 1 or mask.shape[0] == 3 * batch + 2:
        node.refuse(f"a mask of shape {shapes.show(mask.shape)}")
    bounds, key = mask.reshape((-1, batch, 1, 1, 1)), positions_along(sd, keys, 3, 4)
    count = sd.size(bounds, 0)
    checked = in_range(sd, count, 3, "the number of bounds for each sample")
    return (key < bounds[0]) & ((checked == 1) | (key >= bounds[-1]))


def _attended(
    sd: Builder, node: OnnxNode, q: Variable, k: Variable, v: Variable, mask: Variable | None, bias: Variable | None
) -> Variable:
    """A masked score is lowered by `mask_filter_value`, so a query with no visible key still has a result."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    q, k, v = widened(q), widened(k), widened(v)
    added = None if bias is None else widened(bias)
    if mask is not None:
        lowered = sd.as_variable(sd.where(_visible(sd, node, mask, batch, keys), 0, node["mask_filter_value"]), q.dtype)
        added = lowered if added is None else added + lowered
    if node["unidirectional"]:
        is_past = positions_along(sd, keys, 3, 4) <= positions_along(sd, queries, 2, 4) + (keys - queries)
        added = sd.where(is_past, sd.zeros((), q.dtype) if added is None else added, -math.inf)
    return sd.nn.dot_product_attention(q, k, v, added, scale=node["scale"] or None)


@foreign_rule(MICROSOFT, "Attention", qkv_hidden_sizes=None, do_rotary=0, past_present_share_buffer=0, **_MASKING)
def attention(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    weights: Variable,
    bias: Variable | None = None,
    mask: Variable | None = None,
    past: Variable | None = None,
    scores_bias: Variable | None = None,
) -> tuple[Variable, Variable | None]:
    for name in ("do_rotary", "past_present_share_buffer"):
        node.choice(name, 0)
    projected = x @ weights if bias is None else x @ weights + bias
    sizes = node["qkv_hidden_sizes"] or [part_size(weights.shape[1], "columns", 3, "the count of projections")] * 3
    q, k, v = (_by_head(part, node["num_heads"]) for part in sd.split(projected, [sizes[0], sizes[0] + sizes[1]], 2))
    if past is not None:
        k, v = sd.concat([past[0], k], 2), sd.concat([past[1], v], 2)
    return _merged(_attended(sd, node, q, k, v, mask, scores_bias), x), sd.stack([k, v]) if node.wants(1) else None


@foreign_rule(MICROSOFT, "MultiHeadAttention", **_MASKING)
def multi_head_attention(
    sd: Builder,
    node: OnnxNode,
    query: Variable,
    key: Variable | None = None,
    value: Variable | None = None,
    bias: Variable | None = None,
    mask: Variable | None = None,
    scores_bias: Variable | None = None,
    past_k: Variable | None = None,
    past_v: Variable | None = None,
) -> tuple[Variable, ...]:
    heads, is_projected = node["num_heads"], key is not None and key.ndim == 4
    if key is None:
        q, k, v = sd.unstack(sd.swapaxes(query, 1, 2), 3)
    elif value is None:
        q, (k, v) = _by_head(query, heads), sd.unstack(sd.swapaxes(key, 1, 2), 3)
    else:
        q, k, v = (x if x.ndim == 4 else _by_head(x, heads) for x in (query, key, value))
    if bias is not None:
        width = heads * q.shape[3]
        q_bias, k_bias, v_bias = (part.reshape((heads, 1, -1)) for part in sd.split(bias, [width, 2 * width]))
        q, k, v = (q + q_bias, k, v) if is_projected else (q + q_bias, k + k_bias, v + v_bias)
    if past_k is not None and past_v is not None:
        k, v = sd.concat([past_k, k], 2), sd.concat([past_v, v], 2)
    elif node["unidirectional"]:
        k = with_shape(sd, k, shapes.with_size(k.shape, 2, q.shape[2]), "the key of causal attention")
    return _merged(_attended(sd, node, q, k, v, mask, scores_bias), query), k, v


def _turned(sd: Builder, x: Variable, places: Variable, cos: Variable, sin: Variable, is_interleaved: bool) -> Variable:
    """`places` are (batch, length)."""
    places = in_range(sd, places, cos.shape[0], "the positions")
    cos, sin = (widened(sd.take(cache, places, 0)).expand_dims(1) for cache in (cos, sin))
    return sd.as_variable(rotated(widened(x), cos, sin, is_interleaved), x.dtype)


@foreign_rule(
    MICROSOFT, "RotaryEmbedding", num_heads=0, rotary_embedding_dim=0, interleaved=0, is_packed_batching=0, scale=1.0
)
def rotary_embedding(
    sd: Builder, node: OnnxNode, x: Variable, places: Variable, cos: Variable, sin: Variable
) -> Variable:
    node.choice("scale", 1.0)
    if x.ndim == 3:
        heads = node["num_heads"] if node["rotary_embedding_dim"] else x.shape[2] // (2 * cos.shape[1])
    data = _by_head(x, heads) if x.ndim == 3 else x
    if node["rotary_embedding_dim"]:
        cos, sin = (cache[:, : node["rotary_embedding_dim"] // 2] for cache in (cos, sin))
    if places.ndim < 2:  # the first token's
        places = places.reshape(()) + positions_along(sd, data.shape[2], 1, 2)
    y = _turned(sd, data, places, cos, sin, bool(node["interleaved"]))
    return _merged(y, x) if x.ndim == 3 else y


def _cache(sd: Builder, past: Variable | None, new: Variable, starts: Variable, length: Size) -> Variable:
    """Each sample's first `starts` rows of `past`, then `new`, and then zeros."""
    whole, held = (new, 0) if past is None else (sd.concat([past, new], 2), past.shape[2])
    row = positions_along(sd, length, 2, 4)
    is_filled = row < starts + new.shape[2]
    sources = sd.where(is_filled, sd.where(row < starts, row, row - starts + held), 0)
    return sd.where(is_filled, sd.take_along_axis(whole, sources, 2), 0)


_GROUPED: dict[str, Any] = {"num_heads": None, "kv_num_heads": None, "scale": 0.0, "softcap": 0.0, "do_rotary": 0}
_GROUPED |= {"rotary_interleaved": 0, "local_window_size": -1, "smooth_softmax": 0}


@foreign_rule(MICROSOFT, "GroupQueryAttention", **_GROUPED)
def group_query_attention(
    sd: Builder,
    node: OnnxNode,
    query: Variable,
    key: Variable | None,
    value: Variable | None,
    past_k: Variable | None,
    past_v: Variable | None,
    lasts: Variable,
    total: Variable,
    cos: Variable | None = None,
    sin: Variable | None = None,
    position_ids: Variable | None = None,
    bias: Variable | None = None,
    sinks: Variable | None = None,
) -> tuple[Variable, ...]:
    """`lasts` has the position of each sample's last token. A first prompt is padded on the right."""
    heads, own = node["num_heads"], node["kv_num_heads"]
    if key is None or value is None:
        q, k, v = sd.split(_by_head(query, heads + 2 * own), [heads, heads + own], 1)
    else:
        q, k, v = _by_head(query, heads), _by_head(key, own), _by_head(value, own)
    batch, _, queries, features = q.shape
    ends, is_first = lasts.astype("int64").reshape((batch, 1, 1, 1)) + 1, total.reshape(()) == sd.size(q, 2)
    held = 0 if past_k is None else past_k.shape[2]
    starts = in_range(sd, sd.where(is_first, 0, ends - queries), held + 1, "the number of cached tokens")
    places = starts + positions_along(sd, queries, 2, 4)
    if node["do_rotary"] and cos is not None and sin is not None:
        at = places.reshape((batch, queries))
        if position_ids is not None:
            at = sd.where(is_first, position_ids.flatten()[0] + at, position_ids)
        q, k = (_turned(sd, x, at, cos, sin, bool(node["rotary_interleaved"])) for x in (q, k))
    # The past may be a buffer with room to spare.
    length = queries if past_k is None else dims.maximum(node.sizes(total.reshape(1))[0], held)
    k, v = _cache(sd, past_k, k, starts, length), _cache(sd, past_v, v, starts, length)
    keys, values = (shared(widened(x), heads, 1) for x in (k, v))
    scores = scaled(sd.matmul(widened(q), keys, trans_b=True), node["scale"] or None, features)
    scores = sd.math.tanh(scores / node["softcap"]) * node["softcap"] if node["softcap"] else scores
    if bias is not None:
        scores = scores + sd.pad(widened(bias), [(0, 0)] * 3 + [(0, length - bias.shape[3])])
    key_places = positions_along(sd, length, 3, 4)
    visible = (key_places <= places) & (key_places < ends)
    if node["local_window_size"] >= 0:
        visible = visible & (places - key_places < node["local_window_size"])
    scores = sd.where(visible, scores, -math.inf)
    if sinks is not None or node["smooth_softmax"] == 1:  # one more key, whose value is 0
        sink = sd.zeros((), scores.dtype) if sinks is None else widened(sinks).reshape((heads, 1, 1))
        scores = sd.concat([scores, sd.broadcast_to(sink, (batch, heads, queries, 1))], 3)
    return _merged(core(sd).ops.attention_weights(scores)[..., :length] @ values, query), k, v
