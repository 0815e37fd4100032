"""Models that the compiler is never tuned on, so that they estimate the speed of a user's own.

One that is profiled or tuned for moves to another suite, and a new kind takes its place.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class Mixer(Trained):
    """An MLP-Mixer over an image's patches."""

    batch: int = 32
    patches: int = 64
    pixels: int = 48
    width: int = 128
    depth: int = 4
    classes: int = 10

    small: ClassVar = {"batch": 3, "patches": 5, "pixels": 7, "width": 6, "depth": 1, "classes": 3}
    other: ClassVar = {"batch": 21, "patches": 49, "width": 150}

    def arrays(self, p: Weights) -> Arrays:
        p.add_linear("embed", self.pixels, self.width)
        for n in range(self.depth):
            p.add_layer_norm(f"token_norm{n}", self.width)
            p.add_perceptron(f"token{n}_", self.patches, self.width // 2, self.patches)
            p.add_layer_norm(f"channel_norm{n}", self.width)
            p.add_perceptron(f"channel{n}_", self.width, 4 * self.width, self.width)
        p.add_linear("output", self.width, self.classes)
        x = p.normal(self.batch, self.patches, self.pixels)
        return {"x": x, "labels": p.labels(self.batch, classes=self.classes)}

    def loss(self, net: Adapter, x: Array, labels: Array) -> Array:
        x = net.linear("embed", x)
        for n in range(self.depth):
            x = x + net.perceptron(f"token{n}_", net.layer_norm(f"token_norm{n}", x).mT, net.gelu).mT
            x = x + net.perceptron(f"channel{n}_", net.layer_norm(f"channel_norm{n}", x), net.gelu)
        return net.cross_entropy(net.linear("output", x.mean(1)), labels)


@dataclass
class GraphAttention(Trained):
    """Classifies the nodes of one graph, with a softmax over each node's edges."""

    nodes: int = 5000
    edges: int = 40_000
    features: int = 128
    heads: int = 8
    width: int = 8
    depth: int = 2
    classes: int = 7

    small: ClassVar = {"nodes": 7, "edges": 19, "features": 5, "heads": 2, "width": 3, "classes": 3}
    other: ClassVar = {"nodes": 3001, "edges": 50_001, "features": 101, "heads": 3, "width": 21}

    def arrays(self, p: Weights) -> Arrays:
        hidden = self.heads * self.width
        for n in range(self.depth):
            p.add_linear(f"project{n}", hidden if n else self.features, hidden)
            p.add_layer(f"send{n}", self.heads, hidden, bias=None)
            p.add_layer(f"receive{n}", self.heads, hidden, bias=None)
        p.add_linear("output", hidden, self.classes)
        senders, receivers = (np.r_[: self.nodes, p.labels(self.edges, classes=self.nodes)] for _ in range(2))
        x, labels = p.normal(self.nodes, self.features), p.labels(self.nodes, classes=self.classes)
        return {"x": x, "senders": senders, "receivers": receivers, "labels": labels}

    def loss(self, net: Adapter, x: Array, senders: Array, receivers: Array, labels: Array) -> Array:
        for n in range(self.depth):
            x = net.linear(f"project{n}", x)
            scores = net.take(net.linear(f"send{n}", x), senders) + net.take(net.linear(f"receive{n}", x), receivers)
            scores = net.exp(net.elu(scores))
            shares = scores / net.take(net.segment_sum(scores, receivers, self.nodes), receivers)
            messages = net.take(x, senders).reshape((-1, self.heads, self.width)) * shares[:, :, None]
            x = net.elu(net.segment_sum(messages.reshape((-1, self.heads * self.width)), receivers, self.nodes))
        return net.cross_entropy(net.linear("output", x), labels)


@dataclass
class Flow(Trained):
    """A RealNVP of affine couplings, by maximum likelihood."""

    batch: int = 512
    half: int = 21
    width: int = 128
    depth: int = 8

    small: ClassVar = {"batch": 5, "half": 3, "width": 7, "depth": 2}
    other: ClassVar = {"batch": 301, "half": 50, "width": 201, "depth": 5}

    def arrays(self, p: Weights) -> Arrays:
        for n in range(self.depth):
            p.add_perceptron(f"coupling{n}_", self.half, self.width, self.width, 2 * self.half)
        return {"x": p.normal(self.batch, 2 * self.half)}

    def loss(self, net: Adapter, x: Array) -> Array:
        kept, moved, log_volume = x[:, : self.half], x[:, self.half :], 0.0
        for n in range(self.depth):
            both = net.perceptron(f"coupling{n}_", kept, net.silu)
            log_scale = net.tanh(both[:, : self.half])
            kept, moved = moved * net.exp(log_scale) + both[:, self.half :], kept
            log_volume = log_volume + log_scale.sum(1)
        return (0.5 * (kept**2 + moved**2).sum(1) - log_volume).mean()


@dataclass
class TwoTowers(Trained):
    """Matches feature vectors with bags of words, by a symmetric contrastive loss."""

    batch: int = 1024
    features: int = 512
    words: int = 20_000
    length: int = 16
    width: int = 256
    shared: int = 128

    small: ClassVar = {"batch": 7, "features": 5, "words": 11, "length": 3, "width": 9, "shared": 4}
    other: ClassVar = {"batch": 1501, "features": 301, "words": 9001, "width": 200, "shared": 75}
    temperature: ClassVar = 0.07

    def arrays(self, p: Weights) -> Arrays:
        p.add_embedding("word", self.words, self.width)
        p.add_perceptron("image", self.features, self.width, self.shared)
        p.add_perceptron("text", self.width, self.width, self.shared)
        texts = p.labels(self.batch, self.length, classes=self.words)
        return {"images": p.normal(self.batch, self.features), "texts": texts, "pairs": np.arange(self.batch)}

    def loss(self, net: Adapter, images: Array, texts: Array, pairs: Array) -> Array:
        a = net.perceptron("image", images, net.gelu)
        b = net.perceptron("text", net.mean_embedding("word", texts), net.gelu)
        logits = (a / net.norm(a, (1,))[:, None]) @ (b / net.norm(b, (1,))[:, None]).T / self.temperature
        return (net.cross_entropy(logits, pairs) + net.cross_entropy(logits.T, pairs)) / 2


@dataclass
class RadianceField(Trained):
    """A small NeRF: a network of encoded positions, composited along each ray."""

    rays: int = 256
    samples: int = 64
    octaves: int = 10
    width: int = 64
    depth: int = 4

    small: ClassVar = {"rays": 3, "samples": 5, "octaves": 2, "width": 7, "depth": 2}
    other: ClassVar = {"rays": 301, "samples": 45, "octaves": 7, "width": 75}
    has_kinks = True

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("field", 6 * self.octaves, *[self.width] * self.depth, 4)
        points = p.uniform(self.rays, self.samples, 3, low=-1)
        frequencies = 2 ** np.arange(self.octaves, dtype=points.dtype)
        return {"points": points, "frequencies": frequencies, "colours": p.uniform(self.rays, 3)}

    def loss(self, net: Adapter, points: Array, frequencies: Array, colours: Array) -> Array:
        phases = (points[..., None] * frequencies).reshape((self.rays, self.samples, -1))
        field = net.perceptron("field", net.concat([net.sin(phases), net.cos(phases)], 2), net.relu)
        depths = net.softplus(field[..., 0]) * (4 / self.samples)
        shares = net.exp(depths - depths.cumsum(1)) * (1 - net.exp(-depths))
        return net.squared_error((shares[..., None] * net.sigmoid(field[..., 1:])).sum(1), colours)
