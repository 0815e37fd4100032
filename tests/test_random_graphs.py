"""Random graphs: the native executor against NumPy, and gradients against finite differences.

`ANYDIFF_EXAMPLES=500` tries that many graphs in each test, and `ANYDIFF_SEED=1` tries other graphs. A failure names
the seed that builds its graph.
"""

import functools
import os
import random
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import anydiff as ad
from anydiff.executors.native import toolchain
from tests.random_graphs import RaggedGraph, RandomGraph, random_product

pytestmark = pytest.mark.optimised

TOLERANCES = {"float64": 1e-9, "float32": 2e-4}
CACHES = [(16 << 10, 64 << 10), (32 << 10, 256 << 10), (32 << 10, 1 << 20), (48 << 10, 1280 << 10), (64 << 10, 2 << 20)]


def with_random_caches(test):
    @functools.wraps(test)
    def run(seed):
        with mock.patch.object(toolchain, "cache_sizes", return_value=random.Random(seed).choice(CACHES)):
            test(seed)

    return run


def for_random_seeds(examples):
    chosen = settings(
        max_examples=int(os.environ.get("ANYDIFF_EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a smaller seed does not give a smaller graph
        suppress_health_check=list(HealthCheck),
    )
    seeded = hypothesis.seed(int(os.environ["ANYDIFF_SEED"])) if "ANYDIFF_SEED" in os.environ else lambda test: test
    return lambda test: seeded(chosen(given(seed=st.integers(0, 2**32))(with_random_caches(test))))


def assert_close(actual, expected, dtype):
    for name, array in expected.items():
        assert np.isfinite(array).all(), name
        tolerance = TOLERANCES[dtype] * np.abs(array).max(initial=1)
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name, strict=True)


def loss_of(graph, outputs):
    return sum(graph.sd.math.sin(output).sum() / max(np.prod(graph.shape_of(output)), 1) ** 0.5 for output in outputs)


def compare_outputs(seed, order, dtype="float64", **options):
    def run(executor):
        graph = RandomGraph(seed, executor=executor, dtype=dtype, **options)
        outputs = latest = graph.outputs
        for _ in range(order):
            latest = graph.sd.grad(loss_of(graph, latest), graph.leaves)
            outputs = outputs + latest
        return graph.sd.output(graph.feeds, outputs)

    assert_close(run("native"), run("numpy"), dtype)


@for_random_seeds(6)
def test_small_graphs_match_numpy(seed):
    order = seed % 3
    compare_outputs(seed, order, steps=(16, 8, 4)[order])


@for_random_seeds(3)
def test_large_graphs_match_numpy(seed):
    order = seed % 2
    compare_outputs(seed, order, "float32" if seed % 4 < 2 else "float64", steps=(10, 5)[order], large=True)


def compare_at_several_sizes(seed, order, dtype="float64", **options):
    def run(executor):
        graph = RaggedGraph(seed, executor=executor, dtype=dtype, **options)
        outputs = latest = graph.outputs
        for _ in range(order):
            latest = graph.sd.grad(loss_of(graph, latest), graph.leaves)
            outputs = outputs + latest
        compiled = graph.sd.compile(outputs)
        yield compiled(graph.feeds)
        for sizes in graph.other_sizes():
            try:
                yield compiled(graph.feeds_at(sizes))
            except (ad.ShapeError, ad.IndexRangeError):  # a slice or a window may not fit
                yield None

    for actual, expected in zip(run("native"), run("numpy"), strict=True):
        assert (actual is None) == (expected is None)
        assert_close(actual, expected or {}, dtype)


@for_random_seeds(4)
def test_small_graphs_match_numpy_at_several_sizes(seed):
    order = seed % 3
    compare_at_several_sizes(seed, order, steps=(12, 6, 3)[order])


@for_random_seeds(2)
def test_large_graphs_match_numpy_at_several_sizes(seed):
    order = seed % 2
    compare_at_several_sizes(seed, order, "float32" if seed % 4 < 2 else "float64", steps=(8, 4)[order], large=True)


@for_random_seeds(3)
def test_large_products_match_numpy(seed):
    def run(executor):
        sd = ad.Graph(executor=executor)
        y, operands = random_product(sd, seed, dtype)
        return sd.output({}, y, sd.grad(y, operands, sd.math.sin(y)))

    dtype = "float32" if seed % 2 else "float64"
    assert_close(run("native"), run("numpy"), dtype)


@for_random_seeds(3)
def test_training_matches_numpy(seed):
    def train(executor):
        graph = RandomGraph(seed, executor=executor, steps=6, large=seed % 4 == 0)
        sd, choice = graph.sd, graph.random.choice
        shape = graph.shape_of(graph.pick())
        first, second, third = (sd.state(f"state{n}", np.full(shape, n / 3)) for n in range(3))
        mixed = first @ graph.value_of_shape(shape[-1:] * 2) if shape and shape[-1] < 100 else -first
        updates = {
            first: choice((second, mixed, sd.flip(first), graph.value_of_shape(shape))),
            second: choice((first, sd.flip(first) + third, 0.9 * second + graph.value_of_shape(shape))),
            third: graph.value_of_shape(shape) + first.sum() / max(first.size, 1),
        }
        loss = loss_of(graph, [*graph.outputs, *graph.stored, first * graph.value_of_shape(shape)])
        # Small steps: training that diverges magnifies rounding.
        updater = choice((ad.Sgd(1e-3), ad.Sgd(1e-3, momentum=0.9), ad.Adam(1e-3, epsilon=1e-2)))
        step = sd.train_step(loss, updater, outputs=[*graph.outputs, second], updates=updates)
        results = {f"{name} in step {n}": array for n in range(3) for name, array in step(graph.feeds).items()}
        return results | {stored.name: stored.value for stored in sd.variables("variable") + sd.variables("state")}

    assert_close(train("native"), train("numpy"), "float64")


@pytest.mark.filterwarnings("ignore:there is a kink")
@for_random_seeds(14)
def test_gradients_match_finite_differences(seed):
    order = 3 if seed % 4 == 0 else 2
    graph = RandomGraph(seed, steps=4 if order == 3 else 8)
    ad.check_gradients(graph.outputs, graph.leaves, graph.feeds, order)
