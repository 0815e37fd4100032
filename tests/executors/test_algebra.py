"""Passes that do less arithmetic than the graph says, against NumPy."""

import math
import re

import numpy as np
import pytest

import anydiff as ad
from tests.executors.test_logical_tiling import working_bytes

RNG = np.random.default_rng(0)


def assert_agrees(sd, outputs, feeds, share=1e-11):
    """Returns the plan."""
    function = sd.compile(outputs)
    got, plan, sd.executor = function(feeds), function.explain(feeds), "numpy"
    for name, expected in sd.output(feeds, outputs).items():
        np.testing.assert_allclose(got[name], expected, rtol=0, atol=share * abs(expected).max(), err_msg=name)
    sd.executor = "native"
    return plan


def fed(*placeholders, **sizes):
    return {x: RNG.normal(size=[sizes.get(str(size), size) for size in x.shape]).astype(x.dtype) for x in placeholders}


def test_each_examples_gradient_is_clipped_without_being_stored():
    sd = ad.Graph(0, "native", dtype="float64")
    x, network = (
        sd.placeholder("x", ("n", 200)),
        ad.layers.Sequential(ad.layers.Linear(90), sd.math.tanh, ad.layers.Linear(50)),
    )
    each = sd.vmap(lambda row: sd.grad(sd.math.sin(network(row)).sum(), network.weights))(x)
    norms = sd.math.sqrt(sum((g.flatten(1) ** 2).sum(1) for g in each))
    totals = [sd.einsum("b,b...->...", 1 / norms, g) for g in each]
    means = [(g / norms.reshape((-1, *[1] * (g.ndim - 1)))).mean(0) for g in each]
    assert_agrees(sd, outputs := [norms, *totals, *means], feeds := fed(x, n=100))
    assert working_bytes(sd.compile(outputs), feeds) < 100 * 90 * 50 * 8 / 2


def test_an_outer_products_norm_does_not_overflow_where_its_factors_would():
    sd = ad.Graph(executor="native")
    a, b = sd.placeholder("a", (100, 1)), sd.placeholder("b", (100,))
    assert ((a * b) ** 2).sum().eval({a: np.full((100, 1), 1e30), b: np.full(100, 1e-30)}) == pytest.approx(1e4)


@pytest.mark.parametrize("length", [64, 300, 301, "length"])
@pytest.mark.parametrize("first", [0, 3])
def test_a_few_frequencies_are_a_product(length, first):
    sd = ad.Graph(executor="native", dtype="float64")
    x, w = sd.placeholder("x", (3, 2, length)), sd.placeholder("w", (2, 7))
    low = sd.fft.rfft(x, norm="ortho")[..., first : first + 7] * ad.Complex(w, w[::-1])
    y = sd.math.tanh(sd.fft.irfft(low, x.shape[-1]))
    for size in [260, 499] if length == "length" else [length]:
        plan = assert_agrees(sd, [y, *sd.grad((y * y).sum(), [x, w])], fed(x, w, length=size))
        assert plan.count("fast_dft") <= (first > 0)


def multiply_adds(plan):
    total, repeats = 0, {}
    for indent, kind, over in re.findall(r"^( *)(contraction|tiles|scan) +((?:\S+ )*\S+)", plan, re.MULTILINE):
        numbers = list(map(int, re.findall(r"\d+", over)))
        repeats = {depth: count for depth, count in repeats.items() if depth < len(indent)}
        if kind == "contraction":
            total += math.prod(repeats.values()) * math.prod(numbers) // numbers[-2]
        else:
            repeats[len(indent)] = numbers[0]
    return total


MASKS = {
    "positions": lambda sd, n: sd.arange(n)[:, None] >= sd.arange(n),
    "a constant": lambda sd, n: np.tri(n, dtype=bool),
    "one more column": lambda sd, n: np.tri(n, k=1, dtype=bool),
    "the other triangle": lambda sd, n: sd.arange(n)[:, None] <= sd.arange(n),
}


@pytest.mark.parametrize("mask", MASKS)
def test_what_a_causal_mask_hides_is_not_computed(mask):
    sd, length = ad.Graph(executor="native", dtype="float64"), 1203
    q, k, v = wrt = [sd.placeholder(name, (2, length, 4)) for name in "qkv"]
    y = sd.nn.softmax(sd.where(MASKS[mask](sd, length), q @ k.mT / 2, -np.inf), -1) @ v
    work = multiply_adds(assert_agrees(sd, [y, *sd.grad(sd.math.sin(y).sum(), wrt)], fed(*wrt)))
    assert (work < 0.75 * 6 * 2 * length**2 * 4) == (mask in ("positions", "a constant"))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [((3, 3), 1, 1), ((5, 2), 2, 1), ((3,), 3, 2), ((2, 3, 2), 1, 2)]
)
def test_depthwise_convolutions_to_second_order(kernel, stride, dilation):
    sd = ad.Graph(executor="native", dtype="float64")
    x, w = sd.placeholder("x", ("n", 11, *[13] * len(kernel))), sd.placeholder("w", (11, 1, *kernel))
    y = getattr(sd.cnn, f"conv{len(kernel)}d")(x, w, None, stride, 1, dilation, groups=11)
    first = sd.grad((y * y).sum(), [x, w])
    assert_agrees(sd, [y, *first, sd.grad((first[0] ** 2).sum(), w)], fed(x, w, n=9))
