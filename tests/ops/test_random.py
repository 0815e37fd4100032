"""Random draws at the ends of their ranges."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad

BOUNDS = [(1, 2), (-2, -1), (100, 101), (0.1, 0.7), (-1, 0), (-3, 0.001), (2, 1), (-1, -2)]


def draws(sd, bounds, dtype, bounds_dtype=None):
    low, high = (sd.placeholder(name, (), bounds_dtype or dtype) for name in ("low", "high"))
    f = sd.compile(y := sd.random.uniform((5000,), low, high, dtype))
    return [f({low: first, high: last})[y].astype("float64") for first, last in bounds]


@pytest.mark.parametrize("dtype", ad.FLOATS, ids=str)
def test_uniform_never_draws_high(sd, dtype):
    limits = ml_dtypes.finfo(dtype)
    unit, least, most = float(limits.eps), float(limits.smallest_subnormal), float(limits.max)
    bounds = [*BOUNDS, (1, 1 + unit), (1 - unit, 1), (-2 * least, 0), (0, least), (-most, most), (most, -most)]
    for (low, high), found in zip(np.array(bounds).astype(dtype).astype(float), draws(sd, bounds, dtype), strict=True):
        assert ((low <= found) & (found < high) if low < high else (high < found) & (found <= low)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_uniform_never_draws_a_high_that_is_finer_than_its_dtype(sd, dtype):
    bounds = [(1, 2 - 1e-9), (1, 2 + 1e-9), (1, 1.003), (1 - 1e-2, 1 + 1e-7)]
    for (low, high), found in zip(bounds, draws(sd, bounds, dtype, "float64"), strict=True):
        assert found.max() < high and (found.max() < float(np.array(high).astype(dtype)) or found.max() == low)


def test_uniform_moves_only_the_draws_that_round_to_high(executor_name):
    def draw(low, high):
        return ad.Graph(0, executor_name).random.uniform((5000,), low, high, "bfloat16").eval()

    rounded = (1 + draw(0, 1).astype("float64")).astype("bfloat16").astype("float64")
    assert (rounded == 2).any()
    assert_array_equal(draw(1, 2).astype("float64"), np.minimum(rounded, 2 - 2**-7))


def test_uniform_between_equal_bounds_and_the_farthest(sd):
    equal, spread = draws(sd, [(3, 3), (-3e38, 3e38)], "float32")
    assert_array_equal(equal, 3)
    assert_allclose(np.quantile(spread / 3e38, [0.25, 0.5, 0.75]), [-0.5, 0, 0.5], atol=0.05)


def test_a_draw_that_was_moved_keeps_its_derivatives(sd):
    low, high = sd.var("low", 100.0), sd.var("high", 101.0)
    y = sd.random.uniform((5000,), low, high, "bfloat16")
    assert_allclose([slope.eval() / 5000 for slope in sd.grad(y, [low, high])], 0.5, atol=0.02)
