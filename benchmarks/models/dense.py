"""Dense layers over features and embeddings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from benchmarks.adapter import Adapter, Array
from benchmarks.models.model import Trained
from benchmarks.weights import Arrays, Weights


@dataclass
class Mlp(Trained):
    """A classifier with two hidden layers."""

    batch: int = 64
    features: int = 784
    first: int = 256
    second: int = 128
    classes: int = 10

    small: ClassVar = {"batch": 5, "features": 19, "first": 11, "second": 7, "classes": 3}
    other: ClassVar = {"batch": 50, "features": 601, "first": 300, "second": 100, "classes": 7}
    has_kinks = True

    def arrays(self, p: Weights) -> Arrays:
        p.add_perceptron("hidden", self.features, self.first, self.second)
        p.add_linear("output", self.second, self.classes)
        return {"x": p.normal(self.batch, self.features), "labels": p.labels(self.batch, classes=self.classes)}

    def loss(self, net: Adapter, x: Array, labels: Array) -> Array:
        return net.cross_entropy(net.linear("output", net.relu(net.perceptron("hidden", x, net.relu))), labels)


@dataclass
class BnTagger(Trained):
    """A tagging head with batch norm on the last axis."""

    batch: int = 32
    length: int = 128
    width: int = 768
    classes: int = 9

    small: ClassVar = {"batch": 3, "length": 5, "width": 19, "classes": 7}
    other: ClassVar = {"batch": 27, "length": 101, "width": 555, "classes": 13}

    def arrays(self, p: Weights) -> Arrays:
        p.add_batch_norm("norm", self.width)
        p.add_linear("output", self.width, self.classes)
        x = p.normal(self.batch, self.length, self.width)
        return {"x": x, "labels": p.labels(self.batch, self.length, classes=self.classes)}

    def loss(self, net: Adapter, x: Array, labels: Array) -> Array:
        return net.cross_entropy(net.linear("output", net.tanh(net.batch_norm("norm", net.rows(x)))), labels)


@dataclass
class Recommender(Trained):
    """Predicts a click from a user, an item and the items seen before. Adam updates every row of the tables."""

    batch: int = 2048
    users: int = 100_000
    items: int = 50_000
    history: int = 20
    width: int = 64
    hidden: int = 256

    small: ClassVar = {"batch": 13, "users": 11, "items": 17, "history": 3, "width": 5, "hidden": 7}
    other: ClassVar = {"batch": 1500, "users": 70_001, "items": 90_001, "history": 13, "width": 50, "hidden": 200}
    has_kinks = True

    def arrays(self, p: Weights) -> Arrays:
        p.add_embedding("user", self.users, self.width, scale=0.3)
        p.add_embedding("item", self.items, self.width, scale=0.3)
        p.add_perceptron("top", 4 * self.width, self.hidden, self.hidden // 2, 1)
        return {
            "users": p.labels(self.batch, classes=self.users),
            "items": p.labels(self.batch, classes=self.items),
            "seen": p.labels(self.batch, self.history, classes=self.items),
            "clicks": p.uniform(self.batch, 1).round(),
        }

    def loss(self, net: Adapter, users: Array, items: Array, seen: Array, clicks: Array) -> Array:
        user, item = net.embedding("user", users), net.embedding("item", items)
        features = net.concat([user, item, user * item, net.mean_embedding("item", seen)], 1)
        return net.binary_cross_entropy(net.perceptron("top", features, net.relu), clicks) / clicks.shape[0]
