"""Linear maps, look-up tables and dropout."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.init import Normal
from anydiff.ir import ArgumentError, Variable, shapes
from anydiff.layers.base import Layer, graph_of, size_of
from anydiff.layers.defaults import as_count, as_init, as_share, told_fans, uniform_for


class Linear(Layer):
    """`x @ weight.T + bias` on the last axis. `weight` is (out, in).

    Both start uniform within `1 / sqrt(in)` of zero, unless `init` and `bias_init` say otherwise.
    """

    def __init__(
        self, out_features: int, *, bias: bool = True, init: Any = None, bias_init: Any = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.out_features, self.has_bias = as_count(out_features, "out_features"), shapes.as_flag(bias, "bias")
        self.init, self.bias_init = as_init(init, "init"), as_init(bias_init, "bias_init")

    def __call__(self, x: Variable) -> Variable:
        fans = size_of(x, -1), self.out_features
        default = uniform_for(fans[0])
        weight = self.var("weight", x, fans[::-1], told_fans(self.init, fans) or default)
        bias = self.var("bias", x, self.out_features, self.bias_init or default) if self.has_bias else None
        return x.graph.nn.linear(x, weight, bias)


class Embedding(Layer):
    """The rows of a `weight` of (count, width) at integer indices. The settings are those of `sd.nn.embedding`.

    The weight starts standard normal, unless `init` says otherwise. The row `padding_idx` starts as zeros.
    """

    def __init__(
        self,
        count: int,
        width: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        *,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.count, self.width, self.init = as_count(count, "count"), as_count(width, "width"), as_init(init, "init")
        if padding_idx is not None and not (shapes.is_int(padding_idx) and -count <= padding_idx < count):
            raise ArgumentError(f"padding_idx must be the number of one of the {count} rows, not {padding_idx!r}")
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, max_norm, norm_type

    def __call__(self, indices: Variable) -> Variable:
        weight = self.var("weight", indices, (self.count, self.width), self._draw)
        return indices.graph.nn.embedding(indices, weight, self.padding_idx, self.max_norm, self.norm_type)

    def _draw(self, shape: tuple[int, ...], generator: np.random.Generator) -> Any:
        table = (told_fans(self.init, (self.width, self.count)) or Normal())(shape, generator)
        if self.padding_idx is not None:
            table = np.array(table)
            table[self.padding_idx] = 0
        return table


class Dropout(Layer):
    """`sd.nn.dropout`: in training, it zeroes each element with probability `p`. Each call draws anew."""

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = as_share(p, "p")

    def __call__(self, x: Variable) -> Variable:
        return graph_of(x).nn.dropout(x, self.p)
