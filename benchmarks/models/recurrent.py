"""LSTMs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import PENALTY_WEIGHT, Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class WganLstm(Trained):
    """A Wasserstein GAN's critic, an LSTM that scores every time step, with a gradient penalty."""

    time: int = 32
    batch: int = 100
    features: int = 14
    hidden: int = 28

    small: ClassVar = {"time": 5, "batch": 3, "features": 7, "hidden": 9}
    other: ClassVar = {"time": 23, "batch": 75, "features": 19, "hidden": 45}

    def arrays(self, p: Weights) -> Arrays:
        p.add_linear("embed", self.features, self.features)
        p.add_lstm("lstm", self.features, self.hidden)
        p.add_linear("score", self.hidden, 1)
        shape = (self.time, self.batch, self.features)
        return {"real": p.normal(*shape), "fake": p.uniform(*shape), "share": p.uniform(1, self.batch, 1)}

    def loss(self, net: Adapter, real: Array, fake: Array, share: Array) -> Array:
        def critic(x: Array) -> Array:
            return net.sigmoid(net.linear("score", net.lstm("lstm", net.linear("embed", x))))

        slope = net.norm(net.grad(critic, share * real + (1 - share) * fake), (0, 2))
        return critic(fake).mean() - critic(real).mean() + PENALTY_WEIGHT * ((slope - 1) ** 2).mean()


@dataclass
class LstmLanguageModel(Trained):
    """Predicts each next word with stacked LSTMs."""

    time: int = 35
    batch: int = 20
    vocabulary: int = 10_000
    hidden: int = 384
    depth: int = 2

    small: ClassVar = {"time": 5, "batch": 3, "vocabulary": 13, "hidden": 7}
    other: ClassVar = {"time": 27, "batch": 33, "vocabulary": 7001, "hidden": 300}

    def arrays(self, p: Weights) -> Arrays:
        p.add_embedding("word", self.vocabulary, self.hidden)
        for n in range(self.depth):
            p.add_lstm(f"lstm{n}", self.hidden, self.hidden)
        p.add_linear("output", self.hidden, self.vocabulary)
        text = p.labels(self.time + 1, self.batch, classes=self.vocabulary)
        return {"words": text[:-1], "labels": text[1:]}

    def loss(self, net: Adapter, words: Array, labels: Array) -> Array:
        x = net.embedding("word", words)
        for n in range(self.depth):
            x = net.lstm(f"lstm{n}", x)
        return net.cross_entropy(net.linear("output", net.rows(x)), labels)
