"""3x3 convolutions with many channels, against sums over their taps in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.executors.native import packing, toolchain

TOLERANCES = {"float32": 2e-6, "float64": 4e-15}


def normal(dtype, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def expected(x, weight, dy):
    """The result and both gradients, with the channels last and a padding of 1."""
    x, weight, dy = (each.astype("float64") for each in (x, weight, dy))
    padded = np.pad(x, [(0, 0), *[(1, 1)] * (x.ndim - 2), (0, 0)])
    y, dx, dw, outer = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(weight), list(range(x.ndim - 1))
    for tap in np.ndindex(weight.shape[2:]):
        window = (slice(None), *(slice(start, start + size) for start, size in zip(tap, x.shape[1:], strict=False)))
        y += padded[window] @ weight[:, :, *tap].T
        dx[window] += dy @ weight[:, :, *tap]
        dw[:, :, *tap] = np.tensordot(dy, padded[window], (outer, outer))
    return y, dx[:, *[slice(1, -1)] * (x.ndim - 2)], dw


def convolved(sd, x, weight):
    convolve = sd.cnn.conv2d if x.ndim == 4 else sd.cnn.conv3d
    return convolve(x.transpose(0, -1, *range(1, x.ndim - 1)), weight, padding=1).transpose(0, *range(2, x.ndim), 1)


def compiled(shape, weight):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (*shape, weight.shape[1]), weight.dtype)
    dy = sd.placeholder("dy", (*shape, weight.shape[0]), weight.dtype)
    w = sd.var("w", weight)
    y = convolved(sd, x, w)
    dx, dw = sd.grad((y * dy).sum(), [x, w])
    return sd.compile([y, dx, -dw])


def feeds_for(shape, weight):
    return {"x": normal(weight.dtype, *shape, weight.shape[1]), "dy": normal(weight.dtype, *shape, weight.shape[0])}


def checked(function, feeds, weight):
    y, dx, negated = function(feeds).values()
    for got, wanted in zip((y, dx, -negated), expected(feeds["x"], weight, feeds["dy"]), strict=True):
        assert_allclose(got, wanted, rtol=0, atol=TOLERANCES[got.dtype.name] * abs(wanted[np.isfinite(wanted)]).max())
    return y.tobytes() + dx.tobytes() + negated.tobytes()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "channels", "filters"),
    [
        ((2, 16, 16), 32, 32),
        ((3, 27, 29), 50, 70),
        ((1, 21, 20), 139, 25),
        ((9, 7, 5), 24, 161),
        ((2, 4, 9, 8), 32, 48),
    ],
    ids=str,
)
def test_the_result_and_both_gradients(shape, channels, filters, dtype, monkeypatch):
    weight, bits = normal(dtype, filters, channels, *[3] * (len(shape) - 1)), set()
    feeds = feeds_for(shape, weight)
    for threads in (1, 2, 40):
        monkeypatch.setattr(toolchain, "thread_count", lambda threads=threads: threads)
        function = compiled(shape, weight)
        bits.add(checked(function, feeds, weight))
    assert len(bits) == 1
    assert function.explain(feeds).count("winograd") == 3


def test_named_sizes():
    weight = normal("float32", 40, 32, 3, 3)
    function = compiled(("batch", "height", "width"), weight)
    for shape in [(2, 16, 16), (3, 31, 17), (2, 19, 30), (1, 64, 33), (2, 1, 300), (3, 3, 3)]:
        checked(function, feeds_for(shape, weight), weight)
    assert "winograd" in function.explain(feeds_for((2, 19, 30), weight))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("name", ["x", "dy"])
def test_an_infinity_stays_one(name, value):
    weight, shape = normal("float32", 32, 32, 3, 3), (2, 24, 24)
    feeds = feeds_for(shape, weight)
    feeds[name][1, 5, 6, 7] = value
    checked(compiled(shape, weight), feeds, weight)


def test_a_plain_background_keeps_its_zeros_and_its_ties():
    """Or ReLUs and max pools would pass gradients on by rounding."""
    weight, shape = normal("float32", 32, 32, 3, 3), (2, 24, 24)
    feeds = feeds_for(shape, weight)
    feeds["x"][0, 5:14, 4:13], feeds["x"][1, 5:14, 4:13] = 0, normal("float32", 32)
    y = next(iter(compiled(shape, weight)(feeds).values()))[:, 6:13, 5:12]
    assert_array_equal(y, np.broadcast_to(y[:, :1, :1], y.shape))
    assert not y[0].any()


def test_a_masked_tap_lets_nothing_through():
    weight, shape = normal("float32", 32, 32, 3, 3), (2, 24, 24)
    weight[:, :, 2], weight[:, :, 1, 1:] = 0, 0
    function, feeds = compiled(shape, weight), feeds_for(shape, weight)
    feeds["dy"][:, 11:] = 0
    y, dx, _ = function(feeds).values()
    feeds["x"][:, 11:] = 1e9
    assert_array_equal(next(iter(function(feeds).values()))[:, :11], y[:, :11])
    assert not dx[:, 11:].any()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("sparse", [1, 40], ids=["one channel", "all"])
def test_a_gradient_that_is_zero_is_exactly_so(sparse, dtype):
    """Adam would scale noise up to whole steps."""
    weight, shape = normal(dtype, 32, 40, 3, 3), (8, 23, 24)
    function, feeds = compiled(shape, weight), feeds_for(shape, weight)
    feeds["x"][:, 1:, :, :sparse] = 0  # so the last row of taps sees nothing
    checked(function, feeds, weight)
    assert not list(function(feeds).values())[2][:, :sparse, 2].any()


def test_filters_are_transformed_again_when_they_change(monkeypatch):
    def results():
        sd, x = ad.Graph(executor="native"), normal("float32", 1, 14, 14, 32)
        weight = sd.var("w", normal("float32", 48, 32, 3, 3))
        y = convolved(sd, sd.placeholder("x", x.shape), weight)
        function = sd.compile(y)
        first = function({"x": x})[y]
        assert "winograd" in function.explain({"x": x})
        weight.value = -2 * normal("float32", 48, 32, 3, 3)
        assert_array_equal(function({"x": x})[y], -2 * first)
        return first.tobytes()

    with_room = results()
    monkeypatch.setattr(packing, "memory_limit", lambda: 0)
    assert results() == with_room
