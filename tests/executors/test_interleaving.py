"""Fused loops that compute several vectors together, at lengths on either side of a whole group, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad

RNG = np.random.default_rng(0)


def results(x, bias, math):
    y = math.tanh(x + bias)
    return [y, y > bias, (y * x).sum(0), math.exp(x).sum(1), math.log1p(x * x).max(1), math.exp(x / 64).prod(1)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [28, 64, 75, "length"])
def test_maps_and_reductions(length, dtype):
    sd = ad.Graph(executor="native")
    fed = sd.placeholder("x", (5, length), dtype), sd.placeholder("bias", (length,), dtype)
    function = sd.compile(results(*fed, sd.math))
    for size in [*range(64, 128), 1024, 1100] if length == "length" else [length]:
        x, bias = RNG.normal(size=(5, size)).astype(dtype), RNG.normal(size=size).astype(dtype)
        x[3, RNG.integers(size)] = np.nan
        found = function({"x": x, "bias": bias}).values()
        for got, right in zip(found, results(x.astype("float64"), bias, np), strict=True):
            assert_allclose(got, right, 200 * np.finfo(dtype).eps, 20 * np.finfo(dtype).eps)


def test_a_value_has_the_same_bits_wherever_it_lies_in_a_row():
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (50, 91), "float32")
    function = sd.compile([sd.nn.gelu(x + sd.placeholder("bias", (91,), "float32"))])
    column = RNG.normal(size=(50, 1)).astype("float32")
    (y,) = function({"x": column.repeat(91, 1), "bias": np.full(91, 0.3, "float32")}).values()
    assert_array_equal(y, y[:, :1].repeat(91, 1))
