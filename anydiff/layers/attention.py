"""Attention, and the transformer's block."""

from __future__ import annotations

import math
from collections.abc import Callable

from anydiff.init import Constant, XavierUniform
from anydiff.ir import ArgumentError, DTypeError, Operand, ShapeError, Variable, dtypes, shapes
from anydiff.layers.base import Layer, graph_of, size_of
from anydiff.layers.defaults import as_count, as_share
from anydiff.layers.dense import Linear
from anydiff.layers.normalization import LayerNorm
from anydiff.ops.conversion import with_shape
from anydiff.ops.normalization import part_size


class MultiHeadAttention(Layer):
    """Attention in `num_heads` heads, between projections that keep the query's width.

    Its weights are `in_proj_weight`, `in_proj_bias` and the `Linear` `out_proj`. Where the keys or the values have
    another width, `q_proj_weight`, `k_proj_weight` and `v_proj_weight` take the place of the first.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        batch_first: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.num_heads, self.dropout = as_count(num_heads, "num_heads"), as_share(dropout, "dropout")
        self.has_bias, self.batch_first = shapes.as_flag(bias, "bias"), shapes.as_flag(batch_first, "batch_first")
        self.out_proj = Linear(1, bias=bias, bias_init=Constant(0))  # a call sets its width

    def __call__(
        self,
        query: Variable,
        key: Variable | None = None,
        value: Variable | None = None,
        *,
        mask: Operand | None = None,
        key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Variable:
        """The output alone, for inputs of (..., length, features). `key` defaults to `query`, and `value` to `key`.

        `mask` is as for `sd.nn.multi_head_attention`: true where a query may attend, or floats to add to the scores.
        `key_padding_mask` is (..., keys), and is true at the keys that are padding.
        """
        sd = graph_of(query)
        key = query if key is None else sd.as_variable(key)
        inputs = [query, key, key if value is None else sd.as_variable(value)]
        shapes.require_rank(query.shape, "query", 2, or_more=True)
        width = self.out_proj.out_features = size_of(query, -1)
        size = part_size(width, "features", self.num_heads, "num_heads")
        q, k, v = (
            x.reshape((*x.shape[:-1], self.num_heads, size)).swapaxes(-2, -3)
            for x in map(self._swapped, self._projected(inputs, width))
        )
        allowed = _joined_masks(q, k, mask, key_padding_mask)
        attended = sd.nn.dot_product_attention(q, k, v, allowed, is_causal=is_causal, dropout_p=self.dropout)
        return self._swapped(self.out_proj(attended.swapaxes(-2, -3).flatten(-2)))

    def _swapped(self, x: Variable) -> Variable:
        return x if self.batch_first or x.ndim == 2 else x.swapaxes(0, -2)

    def _projected(self, inputs: list[Variable], width: int) -> list[Variable]:
        sd, query, init = inputs[0].graph, inputs[0], XavierUniform(in_axis=1)
        widths = [size_of(x, -1) for x in inputs]
        is_fused = len(set(widths)) == 1
        if hasattr(self, "q_proj_weight" if is_fused else "in_proj_weight") and self.weights:
            raise ShapeError(f"the inputs' widths, {shapes.show(widths)}, are not those of its first call")
        if is_fused:
            matrices = sd.split(self.var("in_proj_weight", query, (3 * width, width), init), 3)
        else:
            matrices = [
                self.var(f"{of}_proj_weight", query, (width, n), init) for of, n in zip("qkv", widths, strict=True)
            ]
        biases = sd.split(self.var("in_proj_bias", query, 3 * width), 3) if self.has_bias else [None] * 3
        return list(map(sd.nn.linear, inputs, matrices, biases))


def _joined_masks(q: Variable, k: Variable, mask: Operand | None, padding: Operand | None) -> Variable | None:
    sd, rank = q.graph, max(q.ndim, k.ndim)
    given = None if mask is None else sd.as_variable(mask)
    if given is not None and given.ndim not in (2, rank):  # its batch axis would be taken for the heads
        raise ShapeError(f"mask must have rank 2, or rank {rank} with an axis for the heads, not {given.ndim}")
    if padding is None:
        return given
    padding = with_shape(sd, sd.as_variable(padding), (*k.shape[:-3], k.shape[-2]), "key_padding_mask")
    if padding.dtype != dtypes.bool_:  # a tokenizer's integer mask means the opposite
        raise DTypeError(f"key_padding_mask must be bool, and true at the padding, but is {padding.dtype}")
    is_real = ~padding[..., None, None, :]
    if given is None:
        return is_real
    return sd.where(is_real, given, -math.inf) if dtypes.is_float(given.dtype) else is_real & given.astype("bool")


class TransformerBlock(Layer):
    """PyTorch's `TransformerEncoderLayer`, or with `cross_attention` its `TransformerDecoderLayer`.

    `activation` is "relu", "gelu" or a function. With `norm_first`, each residual branch begins with its layer norm.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Variable], Variable] = "relu",
        epsilon: float = 1e-5,
        norm_first: bool = False,
        bias: bool = True,
        batch_first: bool = True,
        cross_attention: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not callable(activation):
            shapes.require_choice(activation, "activation", "relu", "gelu")
        self.activation, self.dropout, self.norm_first = activation, dropout, shapes.as_flag(norm_first, "norm_first")
        self.cross_attention = shapes.as_flag(cross_attention, "cross_attention")
        for key in ["self_attn", "multihead_attn"][: 1 + cross_attention]:
            setattr(self, key, MultiHeadAttention(num_heads, dropout=dropout, bias=bias, batch_first=batch_first))
        self.linear1 = Linear(as_count(dim_feedforward, "dim_feedforward"), bias=bias)
        self.linear2 = Linear(1, bias=bias)  # a call sets its width
        for number in range(1, 3 + cross_attention):
            setattr(self, f"norm{number}", LayerNorm(epsilon=epsilon, bias=bias))

    def __call__(
        self,
        x: Variable,
        memory: Variable | None = None,
        *,
        mask: Operand | None = None,
        key_padding_mask: Operand | None = None,
        is_causal: bool = False,
        memory_mask: Operand | None = None,
        memory_key_padding_mask: Operand | None = None,
    ) -> Variable:
        """The masks are as for `MultiHeadAttention`. `memory` is what cross-attention reads."""
        sd = graph_of(x)
        if self.cross_attention and memory is None:
            raise ArgumentError("with cross_attention, it needs memory")
        if not self.cross_attention and any(v is not None for v in (memory, memory_mask, memory_key_padding_mask)):
            raise ArgumentError("only a block with cross_attention=True reads memory; give a mask as mask=")
        self.linear2.out_features = size_of(x, -1)
        activation = self.activation if callable(self.activation) else getattr(sd.nn, self.activation)

        def dropped(h: Variable) -> Variable:
            return sd.nn.dropout(h, self.dropout) if self.dropout else h

        branches: list[Callable[[Variable], Variable]] = [
            lambda h: self.self_attn(h, mask=mask, key_padding_mask=key_padding_mask, is_causal=is_causal),
            lambda h: self.multihead_attn(h, memory, mask=memory_mask, key_padding_mask=memory_key_padding_mask),
            lambda h: self.linear2(dropped(activation(self.linear1(h)))),
        ]
        for number, branch in enumerate(branches if self.cross_attention else branches[::2], 1):
            norm = getattr(self, f"norm{number}")
            x = x + dropped(branch(norm(x))) if self.norm_first else norm(x + dropped(branch(x)))
        return x
