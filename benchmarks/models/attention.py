"""Transformers, and higher derivatives of attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import PENALTY_WEIGHT, Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class _Attending(Trained):
    batch: int = 1
    length: int = 2048
    heads: int = 4
    head_size: int = 64

    causal: ClassVar = False

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def attend(self, net: Adapter, name: str, x: Array) -> Array:
        qkv = net.linear(f"{name}_qkv", x).reshape((-1, self.length, 3, self.heads, self.head_size))
        q, k, v = net.unstack(net.transpose(qkv, (2, 0, 3, 1, 4)))
        attended = net.transpose(net.attention(q, k, v, self.causal), (0, 2, 1, 3))
        return net.linear(f"{name}_merge", attended.reshape(x.shape))


@dataclass
class Transformer(_Attending):
    """Pre-norm transformer blocks."""

    batch: int = 8
    length: int = 128
    hidden: int = 1024
    depth: int = 2

    small: ClassVar = {"batch": 3, "length": 5, "heads": 3, "head_size": 7, "hidden": 11}
    other: ClassVar = {"batch": 7, "length": 99, "heads": 5, "head_size": 44, "hidden": 777}

    def add_blocks(self, p: Weights) -> None:
        for n in range(self.depth):
            p.add_transformer_block(f"block{n}", self.width, self.hidden)

    def blocks(self, net: Adapter, x: Array) -> Array:
        x = net.rows(x)
        for n in range(self.depth):
            x = x + self.attend(net, f"block{n}", net.layer_norm(f"block{n}_attention_norm", x))
            wide = net.linear(f"block{n}_expand", net.layer_norm(f"block{n}_forward_norm", x))
            x = x + net.linear(f"block{n}_contract", net.gelu(wide))
        return x

    def arrays(self, p: Weights) -> Arrays:
        self.add_blocks(p)
        return {name: p.normal(self.batch, self.length, self.width) for name in ("x", "target")}

    def loss(self, net: Adapter, x: Array, target: Array) -> Array:
        return net.squared_error(self.blocks(net, x), net.rows(target))


@dataclass
class LongTransformer(Transformer):
    """Causal blocks on one long sequence, where attention is most of the work."""

    batch: int = 1
    length: int = 3072
    heads: int = 3
    hidden: int = 768

    small: ClassVar = {"length": 37, "head_size": 5, "hidden": 11, "depth": 1}
    other: ClassVar = {"length": 2501, "heads": 5, "head_size": 40, "hidden": 555}
    causal = True


@dataclass
class Gpt(Transformer):
    """A language model whose large table of tokens is its output layer too."""

    batch: int = 4
    depth: int = 4
    vocabulary: int = 32_000

    small: ClassVar = {"batch": 3, "length": 5, "heads": 3, "head_size": 3, "hidden": 11, "depth": 1, "vocabulary": 23}
    other: ClassVar = {"batch": 5, "length": 77, "heads": 3, "head_size": 72, "hidden": 700, "vocabulary": 50_257}
    causal = True

    def arrays(self, p: Weights) -> Arrays:
        p.add_embedding("token", self.vocabulary, self.width, scale=0.02)
        p.add_embedding("position", self.length, self.width, scale=0.02)
        self.add_blocks(p)
        p.add_layer_norm("norm", self.width)
        text = p.labels(self.batch, self.length + 1, classes=self.vocabulary)
        return {"x": text[:, :-1].copy(), "target": text[:, 1:].copy()}

    def loss(self, net: Adapter, x: Array, target: Array) -> Array:
        x = self.blocks(net, net.embedding("token", x) + net.weights["position.table"])
        return net.cross_entropy(net.layer_norm("norm", x) @ net.weights["token.table"].T, target)


@dataclass
class _OneLayer(_Attending):
    small: ClassVar = {"batch": 2, "length": 19, "heads": 3, "head_size": 5}
    other: ClassVar = {"length": 1777, "heads": 5, "head_size": 48}

    def add_layer(self, p: Weights) -> None:
        p.add_linear("layer_qkv", self.width, 3 * self.width)
        p.add_linear("layer_merge", self.width, self.width)
        p.weights["layer_qkv.weight"] *= 3  # or attention is almost a mean, and its curvature goes unchecked


@dataclass
class AttentionPenalty(_OneLayer):
    """A critic that scores each token after a layer of attention, with a penalty on its gradient."""

    def arrays(self, p: Weights) -> Arrays:
        self.add_layer(p)
        p.add_linear("score", self.width, 1)
        return {"x": p.normal(self.batch, self.length, self.width)}

    def loss(self, net: Adapter, x: Array) -> Array:
        def critic(x: Array) -> Array:
            return net.linear("score", net.tanh(self.attend(net, "layer", x)))

        scores, slope = net.value_and_grad(critic, net.rows(x))
        return net.softplus(-scores).mean() + PENALTY_WEIGHT * (slope**2).sum(-1).mean()


@dataclass
class AttentionJvp(_OneLayer):
    """A flow model: a layer of attention, trained through its rate of change along a velocity."""

    def arrays(self, p: Weights) -> Arrays:
        self.add_layer(p)
        return {name: p.normal(self.batch, self.length, self.width) for name in ("x", "velocity")}

    def loss(self, net: Adapter, x: Array, velocity: Array) -> Array:
        velocity = net.rows(velocity)
        y, dy = net.jvp(lambda x: self.attend(net, "layer", x), net.rows(x), velocity)
        return net.squared_error(y + dy, velocity)
