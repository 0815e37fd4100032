"""What a loss ignores counts for nothing at any order, whatever numbers stand there.

Each loss is compared with itself on a batch that does not have the ignored example at all.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

ROWS = np.array([[0.2, 0.7, 0.4], [0.9, 0.1, 0.6]])
TARGETS = np.array([[0.0, 1, 0], [1, 0, 0]])
JUNK = [[bad] * 3 for bad in (np.nan, np.inf, -np.inf)] + [[bad, 0.5, 0.5] for bad in (np.nan, np.inf, -np.inf)]
JUNK += [[1e308, -1e308, 0]]


def derivatives(sd, y, xs):
    found = [y]
    for _ in range(3):
        found += sd.grad(y, xs)
        y = sum(sd.math.sin(slope).sum() for slope in found[-len(xs) :])
    return found


def assert_ignores_last_row(sd, loss, *arrays):
    """`loss(count, *variables)` takes `count` rows, and is to ignore a third. Each array gets its turn at junk."""
    kept = [sd.var(f"kept{n}", array) for n, array in enumerate(arrays)]
    expected = derivatives(sd, loss(2, *kept), kept)
    expected = list(map(sd.output({}, expected).__getitem__, expected))
    assert all(np.isfinite(array).all() for array in expected)
    padded = [sd.placeholder(f"padded{n}", (3, 3), "float64") for n in range(len(arrays))]
    found = derivatives(sd, loss(3, *padded), padded)
    run = sd.compile(found)
    for spoiled, junk in ((x, junk) for x in padded for junk in JUNK):
        results = run({x: [*a, junk if x is spoiled else a[0]] for x, a in zip(padded, arrays, strict=True)})
        assert_allclose(results[found[0]], expected[0], rtol=1e-12)
        for ours, theirs in zip(found[1:], expected[1:], strict=True):
            assert_allclose(results[ours][:2], theirs, rtol=1e-9, atol=1e-12, err_msg=f"{spoiled.name} {junk}")
            assert_array_equal(results[ours][2], 0, err_msg=f"{spoiled.name} {junk}")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mean_squared_error", {"reduction": "mean"}),
        ("absolute_difference", {}),
        ("huber", {"delta": 0.5}),
        ("l2", {}),
        ("mean_pairwise_squared_error", {"reduction": "mean"}),
        ("log_poisson", {"full": True}),
        ("log_poisson", {"log_input": False}),
        ("hinge", {}),
        ("cosine_distance", {}),
        ("sigmoid_cross_entropy", {}),
        ("weighted_cross_entropy", {"pos_weight": 2.0}),
        ("log_loss", {}),
        ("kl_divergence", {}),
        ("kl_divergence", {"log_target": True}),
    ],
)
def test_a_weight_of_zero(sd, name, options):
    def loss(count, prediction, target):
        weights = np.array([1, 2, 0.0][:count])
        weights = weights if name in ("mean_pairwise_squared_error", "cosine_distance") else weights[:, None]
        return getattr(sd.loss, name)(prediction, target, weights=weights, **{"reduction": "sum", **options})

    assert_ignores_last_row(sd, loss, ROWS, TARGETS)


def test_a_weight_of_zero_still_has_its_derivatives(sd):
    x, weights = sd.var("x", [3.0, np.nan]), sd.var("weights", [0.0, 0.0])
    slope = sd.grad(sd.loss.l2(x, weights=weights, reduction="sum"), weights)
    assert slope.eval().tolist() == [4.5, 0] and sd.grad(slope, x).eval().tolist() == [3, 0]


def ctc(sd, logs, count, **options):
    return sd.loss.ctc(logs, [[1]] * count, reduction="sum", **options)


LOSSES = {
    "ignore_index": lambda sd, n, x: sd.loss.sparse_softmax_cross_entropy(x, [1, 0, -100][:n]),
    "ignore_index, smoothed": lambda sd, n, x: sd.loss.sparse_softmax_cross_entropy(
        x, [1, 0, 7][:n], ignore_index=7, weights=[1, 2, 3], label_smoothing=0.1
    ),
    "class weight": lambda sd, n, x: sd.loss.sparse_softmax_cross_entropy(x, [1, 0, 2][:n], weights=[1, 2, 0]),
    "dense class weight": lambda sd, n, x: sd.loss.softmax_cross_entropy(
        x, np.eye(3)[:n], weights=[1, 2, 0], reduction="sum"
    ),
    "target of zeros": lambda sd, n, x: sd.loss.softmax_cross_entropy(x, np.diag([1, 1, 0.0])[:n], reduction="sum"),
    "divergence from zeros": lambda sd, n, x: sd.loss.kl_divergence(
        sd.nn.log_softmax(x), np.diag([1, 1, 0.0])[:n], reduction="sum"
    ),
    "ctc's length": lambda sd, n, x: ctc(sd, x[:, None], 1, input_lengths=[2]),
    "ctc's length, of logits": lambda sd, n, x: ctc(sd, sd.nn.log_softmax(x)[:, None], 1, input_lengths=[2]),
    "ctc's weight": lambda sd, n, x: ctc(sd, sd.stack([x, x / 2]), n, weights=[1, 2, 0][:n]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_ignored_example(sd, name):
    assert_ignores_last_row(sd, lambda count, x: LOSSES[name](sd, count, x), ROWS)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_target_that_counts_still_shows_its_nan(sd, bad):
    x = sd.var("x", [[bad, 0], [0, 0]])
    y = sd.loss.sparse_softmax_cross_entropy(x, [1, 1], reduction="sum")
    assert np.isnan(y.eval())
    assert_array_equal(sd.grad(y, x).eval(), [[np.nan, np.nan], [0.5, -0.5]])
