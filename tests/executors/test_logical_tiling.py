"""Arrays that are far larger than what they are made from, and than what is made from them, never exist whole."""

import random
import re

import numpy as np
import pytest

import anydiff as ad
from anydiff.executors.compiler import logical_tiling
from anydiff.executors.compiler.target import Target
from tests.test_random_graphs import assert_close, for_random_seeds


def working_bytes(function, feeds=None):
    """On two threads."""
    summary = function.explain(feeds).splitlines()[-1]
    arena, _, *tile = (int(number.replace(",", "")) for number in re.findall(r"[\d,]*\d", summary.split("Memory")[1]))
    return arena + 2 * sum(tile)


def orders(sd, loss, wrt):
    """The loss, its gradient, the gradient of a penalty on that, and its derivative along a direction."""
    first = sd.grad(loss, wrt)
    penalty = sum((gradient**2).sum() for gradient in first)
    return [[loss], first, sd.grad(penalty, wrt), [sd.jvp(loss, wrt, [sd.math.cos(x) for x in wrt])]]


def fused(sd, q, k, v):
    return sd.nn.dot_product_attention(q, k, v, is_causal=True)


def with_dropout(sd, q, k, v):
    return sd.nn.dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)


def written_out(sd, q, k, v):
    return sd.nn.dropout(sd.nn.softmax(q @ k.mT / 8, -1), 0.1) @ v


@pytest.mark.parametrize("attend", [fused, with_dropout, written_out])
@pytest.mark.parametrize("shape", [(1, 4, 16384, 64), (5, "length", 64), (6, 4096, 64), (8191, 64)])
def test_attention_needs_memory_in_proportion_to_its_length(attend, shape):
    sd = ad.Graph(0, "native")
    q, k, v = wrt = [sd.placeholder(name, shape) for name in "qkv"]
    feeds = dict.fromkeys(wrt, np.empty([4099 if size == "length" else size for size in shape], "float32"))
    for outputs in orders(sd, sd.math.tanh(attend(sd, q, k, v)).sum(), wrt):
        one_array, block = feeds[q].nbytes, 4 * 128 * feeds[q].shape[-2]
        assert working_bytes(sd.compile(outputs, training=True), feeds) < 24 * one_array + 200 * block


def test_a_penalty_through_projected_heads_keeps_no_second_copy_of_them():
    """At most 14 arrays of x's size are needed at once, and each thread's blocks are under 3."""
    sd = ad.Graph(0, "native")
    x, w, merge = sd.placeholder("x", (16384, 256)), sd.placeholder("w", (256, 768)), sd.placeholder("m", (256, 256))
    heads = (x @ w).reshape((16384, 3, 4, 64)).transpose((1, 2, 0, 3))
    y = sd.nn.dot_product_attention(heads[0], heads[1], heads[2]).transpose((1, 0, 2)).reshape(x.shape)
    (slope,) = sd.grad(sd.math.tanh(y @ merge).sum(), [x])
    assert working_bytes(sd.compile(sd.grad((slope**2).sum(), [w, merge]))) < 20 * 16384 * 256 * 4


def random_pairwise_model(seed, sd):
    """Its outputs, and feeds of two sizes."""
    choose, numbers = random.Random(seed).choice, np.random.default_rng(seed)
    batch, width = choose([(), (1,), (3,), (2, 3), ("batch", 2), (9,)]), choose([1, 2, 3])
    queries, keys = choose([(24, 24), (37, 29), ("rows", "rows"), ("rows", 32), (17, "columns"), (13, 64)])
    shared = choose([batch, batch, (*batch[:-1], 1)]) if batch else ()
    shapes = {"q": (*batch, queries, width), "k": (*shared, keys, width), "v": (*shared, keys, width), "gate": (keys,)}
    q, k, v, gate = wrt = [sd.placeholder(name, shape, "float64") for name, shape in shapes.items()]

    def attention(q):
        mask = choose([None, gate > -1, gate, sd.cumsum(q[..., :1] * gate, -1)])
        return sd.nn.dot_product_attention(q, k, v, mask, is_causal=choose([True, False]), dropout_p=choose([0, 0.2]))

    def kernel_sums(q):
        weights = sd.math.exp(-((q[..., None, :] - k[..., None, :, :]) ** 2).sum(-1))
        return weights @ v / (weights.sum(-1, keepdims=True) + 1) + weights.max(-2).mean()

    def balanced(q):
        """Each axis is reduced in turn, as in Sinkhorn's iteration."""
        weights = sd.nn.softmax(q @ k.mT + gate, -1)
        return (weights / weights.sum(-2, keepdims=True)) @ v

    layer = choose([attention, attention, kernel_sums, balanced, lambda q: written_out(sd, q, k, v)])
    y = choose([layer, lambda q: layer(layer(q)), lambda q: sd.scan(lambda x, _: (layer(x), None), q, length=2)[0]])(q)
    outputs = [x for each in orders(sd, sd.math.sin(y).sum(), wrt[:3])[: 2 + seed % 2] for x in each]
    feeds = [
        {name: numbers.standard_normal([sizes.get(n, n) for n in shape]) for name, shape in shapes.items()}
        for sizes in (
            {"batch": 2, "rows": 32, "columns": 63},
            {"batch": 3, "rows": choose(range(33, 64)), "columns": 32},
        )
    ]
    return [y, *outputs], feeds


@for_random_seeds(5)
def test_random_pairwise_models_in_small_tiles(seed):
    def run(executor):
        sd = ad.Graph(seed, executor)
        outputs, all_feeds = random_pairwise_model(seed, sd)
        compiled = sd.compile(outputs, training=True)
        return [compiled(feeds) for feeds in all_feeds]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logical_tiling, "_MIN_ROWS", 4)
        patch.setattr(logical_tiling, "_WHOLE_VECTORS", 2)
        patch.setattr(Target, "tile_bytes", 1 << 9 + seed % 5)
        patch.setattr(Target, "uncached_bytes", 2048)
        for actual, expected in zip(run("native"), run("numpy"), strict=True):
            assert_close(actual, expected, "float64")


def test_tiles_on_every_executor(sd, monkeypatch):
    monkeypatch.setattr(logical_tiling, "_MIN_ROWS", 4)
    monkeypatch.setattr(Target, "tile_bytes", 512)
    monkeypatch.setattr(Target, "uncached_bytes", 2048)
    q, k, v = arrays = np.random.default_rng(0).standard_normal((3, 2, 19, 2))
    wrt = [sd.var(name, array, dtype="float64") for name, array in zip("qkv", arrays, strict=True)]
    y = fused(sd, *wrt)
    weights = np.tril(np.exp(q @ k.mT / 2**0.5))
    weights /= weights.sum(-1, keepdims=True)
    compiled = sd.compile(y, dv := sd.grad(y.sum(), wrt[2]))
    np.testing.assert_allclose(compiled()[y], weights @ v, atol=1e-12)
    np.testing.assert_allclose(compiled()[dv], weights.mT @ np.ones_like(v), atol=1e-12)
    assert sd.executor == "numpy" or ("trips" in compiled.explain() and "float64[722]" not in compiled.explain())


@pytest.mark.parametrize("length", [768, 1000])
def test_long_causal_attention_with_dropout(length):
    """With the identity for values, the result is the weights, which shows the ones that were dropped."""
    sd = ad.Graph(0, "native")
    q, k, dy = np.random.default_rng(0).standard_normal((3, 4, length, 16))
    picked = np.broadcast_to(np.eye(length)[:, -16:], dy.shape)
    v = sd.var("v", picked, dtype="float64")
    y = with_dropout(sd, sd.constant("q", q, "float64"), sd.constant("k", k, "float64"), v)
    compiled = sd.compile(y, dv := sd.grad((y * dy).sum(), v), training=True)
    found, weights = compiled(), np.tril(np.exp(q @ k.mT / 4))
    weights = (weights / weights.sum(-1, keepdims=True) / 0.9)[..., -16:]
    assert "tiles" in compiled.explain() and 0.8 < np.count_nonzero(found[y]) / np.count_nonzero(weights) < 0.97
    np.testing.assert_allclose(found[y], weights * (found[y] != 0), atol=1e-14)
    np.testing.assert_allclose(found[dv][:, -16:], found[y].mT @ dy, atol=1e-13)
