"""Fused loops whose short rows are joined into long ones, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.executors.native import fused_loop_calls, toolchain

RNG = np.random.default_rng(0)


@pytest.fixture
def periods(monkeypatch):
    """The lengths of the rows that have been joined."""
    found, real = set(), fused_loop_calls.joined_rows

    def spy(*arguments):
        rows = real(*arguments)
        found.add(rows and rows.period)
        return rows

    monkeypatch.setattr(fused_loop_calls, "joined_rows", spy)
    return found


def layer(shape, dtype, results):
    sd = ad.Graph(executor="native")
    x, bias = sd.placeholder("x", shape, dtype), sd.placeholder("bias", shape[-1:], dtype)
    function = sd.compile(results(x, bias, sd.math.tanh))
    return lambda *arrays: [*function(dict(zip((x, bias), arrays, strict=True))).values()]


def of_floats(x, bias, tanh):
    y = tanh(x * bias + 1)
    return [y, y > bias, (y * x).sum(-2), (x - bias).max(-2), (x + bias).min(-2), (y / 4096 + 1).prod(-2)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [("rows", 3), ("rows", 10), (3, "rows", 5)], ids=str)
def test_maps_and_reductions_at_any_number_of_rows(shape, dtype, periods):
    function = layer(shape, dtype, of_floats)
    for rows in 16, 17, 31, 2048, 2731, 4095, 1:
        x = RNG.normal(size=[rows if size == "rows" else size for size in shape]).astype(dtype)
        bias = RNG.normal(size=shape[-1]).astype(dtype)
        x[..., -1, 1] = np.nan
        for got, right in zip(function(x, bias), of_floats(x.astype("float64"), bias, np.tanh), strict=True):
            assert_allclose(got, right, 1000 * np.finfo(dtype).eps, 100 * np.finfo(dtype).eps)
    assert shape[-1] in periods


def of_integers(x, bias, _):
    return [x * bias - 1, (x * bias).sum(-2), (x - bias).max(-2), (x > bias).any(-2), (x > bias - 99).all(-2)]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_and_bools(dtype, periods):
    function = layer(("rows", 3), dtype, of_integers)
    for rows in 17, 1500:
        x, bias = RNG.integers(-50, 50, (rows, 3)).astype(dtype), np.array([49, 7, -3], dtype)
        for got, right in zip(function(x, bias), of_integers(x, bias, None), strict=True):
            assert_array_equal(got, right)
    assert 3 in periods


def test_the_same_bits_on_any_number_of_threads(periods, monkeypatch):
    x, found = RNG.normal(size=(50_001, 10)).astype("float32"), []
    for threads in 1, 2, 5:
        monkeypatch.setattr(toolchain, "thread_count", lambda threads=threads: threads)
        sd = ad.Graph(0, "native")
        network = ad.layers.Sequential(*(part for _ in range(3) for part in (ad.layers.Linear(10), sd.math.tanh)))
        loss = (network(sd.var("x", x)) ** 2).mean()
        found.append([*sd.output({}, sd.grad(loss, sd.variables("variable"))).values()])
    for first, *others in zip(*found, strict=True):
        assert all(first.tobytes() == other.tobytes() for other in others)
    assert 10 in periods
